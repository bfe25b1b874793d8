import pytest
import torch


@pytest.fixture
def switches():
    """Puts torch's precision switches back after the test."""
    matmul = torch.backends.cuda.matmul
    convolution = torch.backends.cudnn.conv
    before = matmul.fp32_precision, matmul.allow_fp16_accumulation, convolution.fp32_precision
    yield
    matmul.fp32_precision, matmul.allow_fp16_accumulation, convolution.fp32_precision = before


@pytest.fixture
def tf32(switches):
    torch.backends.cuda.matmul.fp32_precision = "tf32"
