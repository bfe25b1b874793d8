"""Models from configs, against a float64 run. The quick ones are the README's part of the suite."""

import pytest
from torch import bfloat16, float16, float32

from tests.models.zoo import example, small
from tests.support import options_for, runnable
from torch_mma_backend.testing import assert_accurate

pytestmark = pytest.mark.numeric
QUICK, SLOW, FULL = [], [pytest.mark.slow], [pytest.mark.slow, pytest.mark.full]


def case(name, dtype, target, shapes, marks):
    (target,) = runnable(target)
    label = f"{name}-{str(dtype).removeprefix('torch.')}-{target}-{shapes}"
    return pytest.param(name, dtype, target, shapes == "dynamic", marks=marks, id=label)


def assert_all_ours(name, matmuls):
    # ResNet's 3x3 and 7x7 convolutions are no matmuls, and the gradient of a convolution is one operator.
    left = {"resnet": {"convolution", "convolution_backward"}, "vit": {"convolution_backward"}}.get(name, set())
    assert set(matmuls.vendor_flops) <= left


@pytest.mark.parametrize(
    ("name", "dtype", "target", "dynamic"),
    [
        case("llama", bfloat16, "gfx942", "static", QUICK),
        case("gpt2", float16, "sm_90", "dynamic", QUICK),
        case("qwen2", float16, "sm_80", "dynamic", FULL),
        case("resnet", float32, "gfx90a", "static", SLOW),
        case("vit", bfloat16, "gfx1201", "static", SLOW),
        case("llama", float32, "sm_100", "dynamic", FULL),
        case("qwen2", bfloat16, "gfx950", "static", FULL),
        case("gemma", bfloat16, "sm_120", "static", FULL),
        case("bert", float16, "gfx1100", "dynamic", FULL),
        case("resnet", float16, "sm_89", "dynamic", FULL),
    ],
)
def test_inference(name, dtype, target, dynamic, report):
    model = small(name, dtype)
    result = report(assert_accurate(model, **example(model), dynamic=dynamic, options=options_for(target)))
    assert_all_ours(name, result.matmuls)


@pytest.mark.parametrize(
    ("name", "dtype", "target", "dynamic"),
    [
        case("llama", bfloat16, "sm_90", "static", SLOW),
        case("gpt2", float32, "gfx908", "dynamic", FULL),
        case("bert", bfloat16, "gfx942", "static", FULL),
        case("vit", float16, "sm_86", "static", FULL),
    ],
)
def test_gradients(name, dtype, target, dynamic, report):
    model = small(name, dtype).train()
    result = assert_accurate(model, **example(model), dynamic=dynamic, backward=True, options=options_for(target))
    assert {f"{each}.grad" for each, _ in model.named_parameters()} <= set(result.errors)
    assert_all_ours(name, report(result).matmuls)
