"""`testing.autotuning`, and what `torch.compiler.reset` forgets."""

import pytest
import torch

import torch_mma_backend as mma
from tests.support import GPU, NVIDIA, assert_same, compiled, kernel_that_ran, launches, whole
from torch_mma_backend.compat.interpreter.builder import BUILDER
from torch_mma_backend.runtime import loader, tuning
from torch_mma_backend.runtime.check import choices
from torch_mma_backend.testing import autotuning

pytestmark = [pytest.mark.numeric, pytest.mark.no_twin("it autotunes by itself"), pytest.mark.seam]


def layer(x, w):
    return (x @ w).relu()


def arguments():
    return whole(16, 64, dtype=torch.bfloat16), whole(64, 128, dtype=torch.bfloat16)


def test_the_clock_decides_inside_the_block_and_the_users_file_is_left_alone():
    run = compiled(layer, NVIDIA, coverage="auto")
    args = arguments()
    path = tuning.default_path()
    path.write_text("not to be read")
    kinds = []
    for clock, winner in (None, "tiled"), (lambda kind: kinds.append(kind) or len(kind) ** -1, "vendor"):
        with autotuning(clock), launches() as kernels:
            assert_same(run(*args), layer(*args), exact=True)
        assert (kernel_that_ran()["kind"], len(kernels)) == (winner, 1)
        assert "took" in kernel_that_ran()["notes"][-1]
    assert set(kinds) == {"vendor", "tiled"}
    assert (tuning.default_path(), path.read_text()) == (path, "not to be read")
    path.unlink()
    run(*args)
    assert kernel_that_ran()["kind"] == "tiled"


@pytest.mark.parametrize("clock", [3.0, lambda kind: "fast", lambda kind: float("nan")])
def test_a_bad_clock_is_an_error(clock):
    with pytest.raises(mma.OptionError, match="microseconds"), autotuning(clock):
        compiled(layer, NVIDIA, coverage="auto")(*arguments())


@pytest.mark.skipif(bool(GPU), reason="it watches the interpreter")
def test_each_launch_has_an_order_of_its_own():
    def order():
        BUILDER.set_grid_dim(8, 1, 1)
        return [BUILDER.set_grid_idx(x, 0, 0) or BUILDER.grid_idx[0] for x in range(8)]

    with autotuning(), autotuning():
        first = order()
        second = order()
    assert first != second
    assert sorted(first) == sorted(second) == order()


def test_a_reset_forgets_the_regions_and_a_cached_wrapper_finds_its_own_again():
    for _ in range(2):
        compiled(layer, NVIDIA)(*arguments())
        (region,) = loader.loaded.values()
        assert kernel_that_ran()["kind"] == "tiled"
        torch.compiler.reset()
        assert not (loader.loaded or choices or region.chosen or region.example)
