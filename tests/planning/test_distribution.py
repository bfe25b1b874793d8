from hypothesis import given, settings
from hypothesis import strategies as st

from tests import reference
from torch_mma_backend.ir.dtype import DType
from torch_mma_backend.planning.distribution import Budget, Distribution, distribute, fitting, schedule
from torch_mma_backend.targets import intrinsics

F16, F32, F64 = DType.F16, DType.F32, DType.F64
IREE = Budget(subgroups=4, mn_tiles=8, k_tiles=2)
MFMA = [i for i in intrinsics("gfx942") if i.a is F16 and i.blocks == 1]


def test_the_worked_example():
    intrinsic, distribution = schedule((256, 256, 256), MFMA, F16, F16, F32, IREE)
    assert distribution == Distribution((2, 2), (2, 4, 2))
    assert distribution.tile(intrinsic.shape) == (64, 128, 32)


def test_every_schedule_of_iree():
    table = reference.load("schedules.json")
    assert len(table["rows"]) == 183
    for sizes, accumulator, *expected in table["rows"]:
        found = schedule(sizes, MFMA, F16, F16, reference.IREE_TYPES[accumulator], Budget(*table["seeds"]))
        actual = [None] * 3
        if found:
            i, distribution = found
            actual = [f"F16_{i.m}x{i.n}x{i.k}_F32", list(distribution.subgroups), list(distribution.tiles)]
        assert actual == expected, sizes


def test_an_exact_accumulator_comes_before_a_wider_one():
    assert [i.c for i in fitting(intrinsics("sm_80"), F16, F16, F16)] == [F16, F32]
    assert schedule((96, 64, 16), MFMA, F16, F16, F16, IREE)[0].c is F32


def test_an_accumulator_is_never_narrowed_nor_an_integer_widened():
    assert [i.c for i in fitting(intrinsics("sm_80"), F16, F16, F32)] == [F32]
    assert fitting(intrinsics("gfx942"), F32, F32, F64) == []
    assert fitting(intrinsics("gfx942"), DType.I8, DType.I8, DType.I16) == []


def test_a_ragged_size_has_no_schedule_but_can_be_distributed():
    assert schedule((95, 64, 16), MFMA, F16, F16, F32, IREE) is None
    assert distribute((95, 64, 16), (16, 16, 16), IREE) == distribute((96, 64, 16), (16, 16, 16), IREE)


@settings(derandomize=True, deadline=None, database=None)
@given(st.tuples(*[st.integers(1, 512)] * 3), st.builds(Budget, *[st.sampled_from([1, 2, 4, 8, 16])] * 3))
def test_a_distribution_divides_the_problem_and_keeps_its_budget(counts, budget):
    found = distribute(counts, (1, 1, 1), budget)
    assert all(count % side == 0 for count, side in zip(counts, found.tile((1, 1, 1)), strict=True))
    assert found.subgroups[0] * found.subgroups[1] <= budget.subgroups
    assert found.tiles[0] * found.tiles[1] <= budget.mn_tiles
    assert found.tiles[2] <= budget.k_tiles
