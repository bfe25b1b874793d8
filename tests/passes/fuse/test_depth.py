"""Long chains of operators or of views fuse as far as the stated limits, and never exhaust Python's stack."""

import pytest
import torch

from tests.passes.graphs import scope_of
from tests.support import check, whole
from torch_mma_backend.passes.fuse.form import form_regions
from torch_mma_backend.passes.fuse.reader import MAX_DEPTH


def chain(x, length, step=torch.sigmoid):
    for _ in range(length):
        x = step(x)
    return x


PLACES = {
    "prologue": lambda x, w, c, then: then(x) @ w,
    "epilogue": lambda x, w, c, then: then(x @ w),
    "side input": lambda x, w, c, then: x @ w + then(c),
}


def arguments(dtype=torch.bfloat16):
    return [whole(16, 16, dtype=dtype) for _ in range(3)]


def formed(place, length, step=torch.sigmoid):
    def fn(x, w, c):
        return PLACES[place](x, w, c, lambda y: chain(y, length, step))

    (claimed,) = form_regions(scope_of(fn, *arguments()), failed={}).claimed.values()
    return claimed.fused


def depth_of(program):
    depths = []
    for op in program:
        depths.append(1 + max((depths[arg] for arg in op.args), default=0))
    return max(depths)


@pytest.mark.parametrize("length", [30, 90, pytest.param(2000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("place", PLACES)
def test_no_program_passes_the_limit(place, length):
    fused = formed(place, length)
    assert max(map(depth_of, fused.region.programs)) <= MAX_DEPTH
    if place != "side input":
        assert any(place in note and "operations deep" in note for note in fused.notes)


@pytest.mark.parametrize("place", PLACES)
def test_a_chain_within_the_limit_is_fused(place):
    fused = formed(place, 15)
    assert [op.kind for op in fused.region.ops()].count("exp") == 15
    assert not fused.notes


@pytest.mark.slow
@pytest.mark.parametrize("place", ["prologue", "epilogue"])
def test_a_long_chain_of_views_is_followed(place):
    fused = formed(place, 1, lambda y: chain(y.relu(), 1100, lambda y: y.permute(1, 0)).relu())
    assert "relu" in fused.operators
    assert all(node.op == "placeholder" for node in fused.inputs)


@pytest.mark.slow
@pytest.mark.numeric
def test_90_sigmoids_agree_with_eager():
    def fn(x, w, c):
        return chain(x @ w, 90), chain(c, 90) @ w, w @ x + chain(x, 90), chain(c @ x, 20)

    kernels = check(fn, *arguments())
    assert any(op.kind == "exp" for kernel in kernels for op in kernel.context.region.ops())
