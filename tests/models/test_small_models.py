"""Models from configs, against a float64 run. The quick ones are the README's part of the suite."""

import pytest
import torch
from torch import bfloat16, float16, float32

from tests.models.zoo import example, small
from tests.support import AMD, DEVICE, NVIDIA, options_for, rand, runnable
from torch_mma_backend.testing import assert_accurate

pytestmark = pytest.mark.numeric
QUICK = []
SLOW = [pytest.mark.slow]
FULL = [pytest.mark.slow, pytest.mark.full]
OPTIMISED = [pytest.mark.compilers(loops="optimised")]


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
        case("gpt2", float16, "sm_90", "dynamic", SLOW),
        case("qwen2", float16, "sm_80", "dynamic", FULL),
        case("resnet", float32, "gfx90a", "static", SLOW + OPTIMISED),
        case("vit", bfloat16, "gfx1201", "static", FULL),
        case("qwen3", float16, "sm_90", "static", FULL),
        case("gpt_oss", bfloat16, "gfx942", "static", SLOW),
        case("qwen3_moe", bfloat16, "sm_90", "static", FULL),
        case("gemma3_text", bfloat16, "gfx950", "dynamic", FULL),
        case("deepseek_v3", bfloat16, "sm_90", "static", FULL),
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
    assert {f"{parameter_name}.grad" for parameter_name, _ in model.named_parameters()} <= set(result.errors)
    assert_all_ours(name, report(result).matmuls)


@pytest.mark.full
@pytest.mark.slow
@pytest.mark.parametrize("target", [AMD, pytest.param(NVIDIA, marks=pytest.mark.full)])
def test_a_diffusion_transformer(target, report):
    diffusers = pytest.importorskip("diffusers")
    model = diffusers.DiTTransformer2DModel(4, 16, num_layers=1, sample_size=8, num_embeds_ada_norm=10)
    steps, labels = torch.tensor([[3, 7], [1, 2]], device=DEVICE)
    args = rand(2, 4, 8, 8, dtype=bfloat16), steps, labels
    result = report(assert_accurate(model.to(DEVICE, bfloat16).eval(), *args, options=options_for(target)))
    assert_all_ours("dit", result.matmuls)
