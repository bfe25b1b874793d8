"""Accesses under other strides, against real tensors."""

import itertools
import math

import torch
from hypothesis import given
from hypothesis import strategies as st

from torch_mma_backend.ir.indexing import Access, spread
from torch_mma_backend.ir.relayout import restrided
from torch_mma_backend.ir.sizes import Symbol


@given(st.lists(st.integers(1, 4), min_size=1, max_size=3), st.data())
def test_a_restrided_access_finds_the_same_elements(shape, data):
    old = torch.arange(math.prod(shape)).view(shape)
    storage = torch.empty_permuted([size + 2 for size in shape], data.draw(st.permutations(range(len(shape)))))
    new = storage[tuple(map(slice, shape))].copy_(old)
    # Any matrix within the old storage.
    offset = data.draw(st.integers(0, old.numel() - 1))
    n = data.draw(st.integers(1, old.numel() - offset))
    pitch = data.draw(st.integers(n, old.numel()))
    m = data.draw(st.integers(1, (old.numel() - offset - n) // pitch + 1))
    access = Access.of(spread("m", m) + spread("n", n), (pitch, 1), offset)
    moved = restrided(access, shape, old.stride(), new.stride())
    assert moved or m * n < old.numel(), "the whole tensor can always be followed"
    for i, j in itertools.product(range(m), range(n)) if moved else ():
        point = {"m": i, "n": j}
        assert storage.as_strided([storage.numel()], [1])[moved.at(point)] == access.at(point)


def test_dynamic_rows_that_span_two_dimensions():
    batch = Symbol("s0", 2)
    tokens = Symbol("s1", 2)
    access = Access.of(spread("m", batch * tokens) + spread("n", 8), (8, 1))
    moved = restrided(access, (batch, tokens, 8), (8 * tokens, 8, 1), (20 * tokens, 20, 1))
    assert (moved.stride("m"), moved.stride("n")) == (20, 1)
