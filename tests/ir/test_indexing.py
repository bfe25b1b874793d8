"""Placements and accesses, against real tensors; and records, against their text."""

import itertools
import math

import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.harness.built import spec_for
from tests.programs.regions import ROWS, product
from torch_mma_backend.ir import codec
from torch_mma_backend.ir.indexing import Access, reshape, spread
from torch_mma_backend.ir.sizes import Symbol, bounds
from torch_mma_backend.runtime.spec import Spec
from torch_mma_backend.targets import TARGETS

factors = st.lists(st.integers(1, 4), min_size=1, max_size=3)


@given(factors, factors, st.data())
def test_an_access_finds_each_element_through_any_views(rows, columns, data):
    m = math.prod(rows)
    n = math.prod(columns)
    order = data.draw(st.permutations(range(len(rows) + len(columns))))
    index_map = reshape(spread("m", m) + spread("n", n), rows + columns)
    viewed = torch.arange(m * n).view(rows + columns).permute(order).contiguous()
    access = Access.of(tuple(index_map[dim] for dim in order), viewed.stride())
    for i, j in itertools.product(range(m), range(n)):
        assert viewed.flatten()[access.at({"m": i, "n": j})] == i * n + j
    assert access.span == m * n


def test_a_reshape_across_digits_is_refused():
    assert reshape(spread("m", 6) + spread("n", 4), (8, 3)) is None


@given(st.lists(st.integers(-5, 5), min_size=4, max_size=4), st.integers(2, 9), st.integers(0, 3))
def test_bounds_hold(coefficients, x, y):
    a = Symbol("s0", 2, 9)
    b = Symbol("s1", 0, 3)
    size = sum(c * term for c, term in zip(coefficients, (1, a, a * b, b * b), strict=True))
    low, high = bounds(size if size.free_symbols else int(size))
    assert low <= size.xreplace({a: x, b: y}) <= high


@given(
    st.sampled_from([1, 77, ROWS, 3 * ROWS + 1]),
    st.sampled_from(["off", "weights", "full"]),
    st.sampled_from(list(TARGETS)),
)
def test_a_spec_survives_as_text(m, tiling, target):
    spec = spec_for(
        product(m, 40, 24, epilogue=("bias", "gelu"), tiling=tiling, target=TARGETS[target]), target, tuned=True
    )
    assert codec.loads(Spec, codec.dumps(spec)) == spec
