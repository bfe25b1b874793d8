"""Options, and what happens where we can't help."""

import warnings
from types import SimpleNamespace

import pytest
import torch

import torch_mma_backend as mma
from tests.harness.fake_cuda import H100, launch_count, wrapper
from tests.support import AMD, GPU, check, compiled, launches, rand

pytestmark = pytest.mark.seam
stands_in = pytest.mark.skipif(bool(GPU), reason="it stands in for a GPU")


@pytest.mark.parametrize(
    ("options", "suggestion"),
    [
        ({"mma.coverge": "all"}, "mma.coverage"),
        ({"mma.target": "gfx943"}, "gfx942"),
        ({"mma.data_tiling": "weight"}, "weights"),
        ({"mma.batch_invariant": "yes"}, "True"),
        ({"max_autotunes": True}, "max_autotune"),
        ({"target": "sm_90"}, "mma.target"),
    ],
)
def test_a_mistake_names_the_nearest_choice(options, suggestion):
    with pytest.raises(RuntimeError, match=suggestion):
        torch.compile(lambda x: x @ x, backend="mma", options=options)(rand(4, 4))
    with pytest.raises(mma.OptionError, match=suggestion):
        mma.plan(4, 4, 4, torch.float16, options={"mma.target": "sm_90"} | options)


def test_cpu_tensors_with_no_target_go_to_inductor_with_one_notice():
    x = torch.randn(4, 4)
    with warnings.catch_warnings(record=True) as seen, launches() as kernels:
        warnings.simplefilter("always")
        for fn in lambda x: x @ x, lambda x: x.T @ x:
            torch.testing.assert_close(torch.compile(fn, backend="mma")(x), fn(x))
    assert not kernels
    assert len([warning for warning in seen if "mma.target" in str(warning.message)]) == 1


@pytest.mark.slow
def test_a_cpp_wrapper_is_left_to_inductor():
    x = rand(4, 4)
    with pytest.warns(UserWarning, match="can't call our launcher"):
        torch.testing.assert_close(compiled(lambda x: x @ x, inductor={"cpp_wrapper": True})(x), x @ x)


@pytest.mark.numeric
def test_inductors_options_pass_through():
    assert check(lambda x: x @ x, rand(8, 8), target=AMD, inductor={"epilogue_fusion": False, "max-autotune": True})


def two_layers():
    x, w, b = (torch.empty(shape, dtype=torch.bfloat16, device="cuda") for shape in [(64, 128), (128, 128), (128,)])
    return lambda x, w, b: (torch.addmm(b, x, w).relu() @ w).softmax(-1), (x, w, b)


@stands_in
@pytest.mark.parametrize("mode", [None, "reduce-overhead", "max-autotune"])
def test_the_cuda_wrapper_calls_our_launcher_directly(mode):
    text, _ = wrapper(two_layers, backend="mma", mode=mode, dynamic=True)
    assert launch_count(text) == 3
    assert "extern_kernels.mm" not in text
    assert "torch.ops.mma.region.default(" not in text
    assert '"name":"sm_90"' in text
    assert ('"max_autotune":true' in text) == (mode == "max-autotune")
    if mode:
        assert "mma_region_0(" in text.partition("def partition_0")[2].partition("class Runner")[0]


@stands_in
def test_an_unknown_gpu_goes_to_inductor_with_a_notice():
    with pytest.warns(UserWarning, match="no description of its GPU, Thor"):
        text, _ = wrapper(two_layers, SimpleNamespace(**vars(H100) | {"name": "Thor", "major": 11}), backend="mma")
    assert "mma_region" not in text


@stands_in
def test_a_target_that_the_gpu_cannot_run_is_an_error():
    with pytest.raises(RuntimeError, match="can't run its code"):
        wrapper(two_layers, backend="mma", options={"mma.target": "gfx942"})
