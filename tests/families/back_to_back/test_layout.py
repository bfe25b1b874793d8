"""Properties of how rows are cut up, and of what the verifier lets a chain read."""

from dataclasses import replace
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.programs.back_to_back import mlp, mlp_arguments, specs_of
from tests.programs.regions import product
from torch_mma_backend.families.back_to_back.layout import MAX_HELD, pieces
from torch_mma_backend.ir.indexing import Access, spread
from torch_mma_backend.ir.verify import MalformedIR, verify_region
from torch_mma_backend.targets import TARGETS


@given(st.integers(1, MAX_HELD), st.sampled_from(list(TARGETS.values())))
def test_pieces_are_aligned_powers_of_two_that_cover_the_row(width, target):
    found = pieces(width, product(16, 16, 16), target)
    assert all(size >= 16 and size.bit_count() == 1 and first % size == 0 and first < width for first, size in found)
    assert found[0].first == 0
    assert all(before.first + before.size == after.first for before, after in pairwise(found))
    assert width <= sum(size for _, size in found) < max(2 * width, 17)


@given(st.lists(st.integers(2, 4), min_size=2, max_size=4), st.data())
def test_cutting_m_into_a_batch_keeps_every_offset(extents, data):
    total = spread("m", *extents)[0][0].step * extents[0]
    rows = data.draw(st.sampled_from([width for width in range(2, total) if total % width == 0]))
    strides = [data.draw(st.sampled_from([0, 1, 2, 4, 6, 12, 100])) for _ in extents]
    access = Access.of(spread("m", *extents), strides, 5)
    if cut := access.batched(rows):
        assert all(cut.at({"b": m // rows, "m": m % rows}) == access.at({"m": m}) for m in range(total))
    dense = Access.of(spread("m", total), [3]).batched(rows)
    assert dense == Access.of((*spread("b", total // rows), *spread("m", rows)), [3 * rows, 3])


def test_the_verifier_refuses_a_chain_that_reads_out_of_order_or_other_rows():
    (spec,) = specs_of(mlp, *mlp_arguments(2**20, (64, 64, 64)))
    first, second = spec.region.sections
    with pytest.raises(MalformedIR, match="hidden is read before it is written"):
        verify_region(replace(spec.region, sections=(second, first)))
    shifted = second.map_memory(lambda memory: replace(memory, access=replace(memory.access, offset=64)))
    with pytest.raises(MalformedIR, match="hidden is not read in whole rows"):
        verify_region(replace(spec.region, sections=(first, shifted)))
