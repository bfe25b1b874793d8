"""No program takes more launches than under Inductor, or over 1.02 times its bytes."""

import pytest
import torch

from tests.passes.traffic import judge, judge_of
from tests.support import assert_same, causes, compiled, findings, launches, meta, regions, whole
from torch_mma_backend.errors import Cause
from torch_mma_backend.tools.bench.problems import select

ON_CHIP = ("retrieval.max", "retrieval.argmax", "retrieval.top-10", "k-means", "clip.loss", "mlp.64-wide")


def repeated_piece(x, a, b):
    y = (x @ a).relu()
    z = (x @ b).relu()
    return torch.cat([y, z, z], 1).mT.contiguous().to(torch.int8)


def overwritten(x, a, c, b):
    return (x @ a).relu().copy_(c.clone()), c @ b


@pytest.mark.parametrize(
    ("fn", "shapes"),
    [
        pytest.param(lambda x, v: (x - x.amax(-1, True)) @ v, [(4096, 1024), (1024,)], id="mv after a reduction"),
        pytest.param(lambda v: (v - v.amax()) @ (v - v.amax()), [(1000,)], id="dot after a reduction"),
        pytest.param(repeated_piece, [(512, 64), (64, 256), (64, 512)], id="a piece twice in a cat"),
        pytest.param(overwritten, [(512, 64), (64, 256), (512, 256), (256, 64)], id="an overwritten product"),
        pytest.param(lambda x, a, b: ((x @ a).relu() @ b, x + 1), [(512, 64), (64, 256), (256, 0)], id="into nothing"),
    ],
)
def test_what_inductor_fuses_is_not_torn_apart(fn, shapes):
    found = judge(fn, *(meta(*shape) for shape in shapes))
    assert not found.is_worse, found


@pytest.mark.numeric
@pytest.mark.parametrize("candidate", ["vendor", 0])
def test_a_product_that_the_program_overwrites_is_never_computed(candidate):
    args = whole(14, 32), whole(32, 24), whole(24, 14).T, whole(24, 8)
    with launches() as kernels:
        assert_same(compiled(overwritten, candidate=candidate)(*args), overwritten(*args))
    assert len(regions(kernels)) == (candidate == 0)
    with causes() as seen:
        dropped, last = findings(overwritten, *args)
    assert seen == [Cause.COST]
    assert "never reads its values" in dropped.reason and last.claimed


@pytest.mark.numeric
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_product_with_a_vector_that_inductor_sums_is_right(dtype):
    def fn(a, b, v):
        y = a @ b
        return (y - y.amax(-1, True)) @ v

    args = whole(200, 16, dtype=dtype), whole(16, 24, dtype=dtype), whole(24, dtype=dtype)
    with launches() as kernels:
        assert_same(compiled(fn, coverage="auto")(*args), fn(*args))
    assert [kernel.context.region.n for kernel in regions(kernels)] == [24]


@pytest.mark.sampled
@pytest.mark.parametrize("seed", [pytest.param(seed, marks=[pytest.mark.slow] * (seed > 2)) for seed in range(14)])
def test_random_programs(seed):
    found = judge_of(seed).outcome()
    assert not found.is_worse or found.excuse, found


@pytest.mark.sampled
@pytest.mark.slow
@pytest.mark.parametrize("problem", select(["other-models"], ["*"]), ids=lambda problem: problem.name)
def test_other_models(problem):
    program = problem.program("meta")
    found = judge(program.function, *program.tensors)
    assert not found.is_worse, found
    if problem.name in ON_CHIP:
        assert found.ours["bytes"] <= found.theirs["bytes"] / 4
