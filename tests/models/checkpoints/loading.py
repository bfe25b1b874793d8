"""Loads small checkpoints beside their wide models. Without Transformers, importing this skips the test file."""

import torch

import torch_mma_backend as mma
from tests.models.zoo import example, small
from tests.support import DEVICE, regions
from torch_mma_backend.analysis.work import bytes_read
from torch_mma_backend.models.checkpoints.modules import packed_modules
from torch_mma_backend.runtime import history

from tests.models.checkpoints.writers import FORMATS, edit_json, write  # isort: skip

UP = "model.layers.0.mlp.up_proj"
EXPERT = "model.layers.0.block_sparse_moe.experts.2"
SIZES = {"hidden_size": 64, "intermediate_size": 192}  # so a group or a block of 128 is followed by a short one
EXPERTS = {"qwen3_moe": {"moe_intermediate_size": 96}, "mixtral": {}, "gpt_oss": {"intermediate_size": 96}}


def loaded(folder, name, kind="llama", dtype=torch.float32, **changes):
    reference = write(small(kind, dtype, **SIZES | EXPERTS.get(kind, {}) | changes), folder, name)
    return mma.load_quantised(folder, device=DEVICE), reference


def packed_products(kernels):
    """Counts the products whose weights take under two bytes each, once sure that no wide weight was written."""
    assert not [note for finding in history.findings() for note in finding.notes if "dequantised weight" in note]
    products = (product for kernel in regions(kernels) for product in kernel.context.region.products)
    return sum(bytes_read(product.rhs, "kn") < 2 or any(map(_reads_codes, product.rhs)) for product in products)


def _reads_codes(op):
    return op.kind == "load" and (not op.dtype.is_float or op.dtype.is_fp8)


def assert_loads_as(folder, reference, packed=7, **kwargs):
    model = mma.load_quantised(folder, device=DEVICE, **kwargs)
    inputs = example(model)
    with torch.no_grad():
        torch.testing.assert_close(model(**inputs).logits, reference(**inputs).logits)
    assert len(list(packed_modules(model))) == packed
    return model


def configure(folder, name="gptq", **changes):
    edit_json(folder / "config.json", quantization_config=FORMATS[name][1] | changes)
