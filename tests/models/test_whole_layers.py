"""Decoder layers with a static cache: their calls at real sizes, and their errors at small ones."""

import pytest
import torch

import torch_mma_backend as mma
from tests.models.decoders import Layer
from tests.support import AMD, DEVICE, GPU, NVIDIA, options_for, runnable
from torch_mma_backend.testing import assert_accurate

SLOW = pytest.mark.slow


@pytest.mark.sampled
@pytest.mark.skipif(bool(GPU), reason="it stands in for a GPU")
@pytest.mark.parametrize(
    ("tokens", "target", "changes", "most"),
    [
        (1, "sm_90", {}, 5),
        pytest.param(8, "gfx942", {}, 5, marks=SLOW),
        pytest.param(8, "sm_90", {"head_norms": True}, 5, marks=SLOW),
        pytest.param(1, "sm_90", {"one_weight": True, "neighbours": True}, 5, marks=SLOW),
        pytest.param(2048, "sm_90", {}, 7, marks=SLOW),
        pytest.param(256, "sm_90", {}, 6, marks=SLOW),
        pytest.param(2048, "gfx942", {"head_norms": True}, 6, marks=SLOW),
    ],
)
def test_a_llama_8b_layer_is_four_kernels_and_attention(tokens, target, changes, most):
    """With many rows, the norm of the layer's own input has no kernel before it, and stays with Inductor."""
    with torch.device("meta"), torch.no_grad():
        layer = Layer(4096, 14336, 32, 8, 128, **changes).bfloat16()
        calls = mma.compare(layer, *layer.example(1, tokens, 2048), target=target).to_dict()["mma"]["calls"]
    names = [call["name"] for call in calls]
    ours = [name for name in names if name.startswith("mma_")]
    assert len(names) <= most, names
    assert ["attention" in name for name in ours] == [False, *[True] * (tokens <= 16), False, False, False], names


@pytest.mark.numeric
@pytest.mark.parametrize(
    ("values", "tokens", "target", "changes"),
    [
        ("outlier", 3, AMD, {}),
        ("tiny", 3, NVIDIA, {"head_norms": True}),
        pytest.param("outlier", 40, *runnable("sm_80"), {"one_weight": True, "head_norms": True}, marks=SLOW),
        pytest.param("tiny", 40, AMD, {"neighbours": True}, marks=SLOW),
    ],
)
def test_f16_is_as_accurate_as_eagers_and_so_are_the_caches(values, tokens, target, changes):
    layer = Layer(128, 160, 4, 2, 32, **changes).to(DEVICE, torch.float16)
    x, *rest = layer.example(2, tokens, 48)
    if values == "outlier":
        x[..., 5] = 30_000
    else:
        x *= 0.003

    class WithCaches(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = layer

        def forward(self, *args):
            return self.layer(*args), args[-2].clone(), args[-1].clone()

    assert_accurate(WithCaches(), x, *rest, options=options_for(target))
