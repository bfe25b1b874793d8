import operator

from hypothesis import given, settings
from hypothesis import strategies as st

from tests.harness import reference
from torch_mma_backend.analysis.intrinsic import fitting, select
from torch_mma_backend.families.gemm.distribution import Budget, Distribution, distribute
from torch_mma_backend.ir.dtype import DType
from torch_mma_backend.ir.region import Types
from torch_mma_backend.targets import intrinsics, lookup

F16 = DType.F16
F32 = DType.F32
F64 = DType.F64
IREE = Budget(subgroups=4, mn_tiles=8, k_tiles=2)


def offered(accumulator):
    """The planner's instructions for f16 on gfx942, less the 4x4 blocks, which IREE's table lacks."""
    selection = select(Types(F16, F16, accumulator, F16), lookup("gfx942"))
    return {f"F16_{i.m}x{i.n}x{i.k}_{i.c.name}": i.shape for i in selection.intrinsics if i.blocks == 1}


def test_the_worked_example():
    distribution = distribute((256, 256, 256), (16, 16, 16), IREE)
    assert distribution == Distribution((2, 2), (2, 4, 2))
    assert distribution.tile((16, 16, 16)) == (64, 128, 32)


def test_every_schedule_of_iree():
    """IREE takes the first instruction that divides the problem, where our planner ranks them all."""
    table = reference.load("schedules.json")
    assert len(table["rows"]) == 183
    for sizes, accumulator, instruction, subgroups, tiles in table["rows"]:
        shapes = offered(reference.IREE_TYPES[accumulator])
        dividing = [name for name, shape in shapes.items() if not any(map(operator.mod, sizes, shape))]
        assert next(iter(dividing), None) == instruction, sizes
        if instruction:
            found = distribute(sizes, shapes[instruction], Budget(*table["seeds"]))
            assert found == Distribution(tuple(subgroups), tuple(tiles)), sizes


def test_an_exact_accumulator_comes_before_a_wider_one():
    assert [i.c for i in fitting(intrinsics("sm_80"), F16, F16, F16)] == [F16, F32]
    assert select(Types(F16, F16, F16, F16), lookup("gfx942")).accumulator is F32


def test_an_accumulator_is_never_narrowed_nor_an_integer_widened():
    assert [i.c for i in fitting(intrinsics("sm_80"), F16, F16, F32)] == [F32]
    assert fitting(intrinsics("gfx942"), F32, F32, F64) == []
    assert fitting(intrinsics("gfx942"), DType.I8, DType.I8, DType.I16) == []


def test_a_ragged_size_is_rounded_up():
    assert distribute((95, 64, 16), (16, 16, 16), IREE) == distribute((96, 64, 16), (16, 16, 16), IREE)


@settings(derandomize=True, deadline=None, database=None)
@given(st.tuples(*[st.integers(1, 512)] * 3), st.builds(Budget, *[st.sampled_from([1, 2, 4, 8, 16])] * 3))
def test_a_distribution_divides_the_problem_and_keeps_its_budget(counts, budget):
    found = distribute(counts, (1, 1, 1), budget)
    assert all(count % side == 0 for count, side in zip(counts, found.tile((1, 1, 1)), strict=True))
    assert found.subgroups[0] * found.subgroups[1] <= budget.subgroups
    assert found.tiles[0] * found.tiles[1] <= budget.mn_tiles
    assert found.tiles[2] <= budget.k_tiles
