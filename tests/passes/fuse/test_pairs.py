"""Epilogues that pair columns or reduce over a head."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from tests.harness.fusing import fused
from tests.models.decoders import rotate_halves, rotate_neighbours
from tests.support import DEVICE, rand, whole
from torch_mma_backend.ir.indexing import Access, spread
from torch_mma_backend.ir.pairs import half_of, whole_of
from torch_mma_backend.ir.program import Memory

pytestmark = pytest.mark.numeric
TOKENS = 5
WIDTH = 32
HEAD = 16


@given(st.integers(1, 4), st.sampled_from([1, 2, 3, 8, 12]), st.integers(2, 6), st.integers(1, 40), st.integers(0, 1))
def test_a_half_has_the_elements_of_its_columns(runs, gap, minor, stride, half):
    n = 2 * runs * gap * minor
    for access in Access.of(spread("n", n), (stride,), 3), Access.of(spread("n", n // minor, minor), (stride, 0)):
        if own := half_of(Memory("w", access), gap, half):
            for j in range(n // 2):
                assert own.access.at({"n": j}) == access.at({"n": j // gap * 2 * gap + half * gap + j % gap})
    even = Memory("w", Access.of(spread("n", n), (stride,), 3))
    assert whole_of(*(half_of(even, gap, side) for side in range(2)), n // 2) == (even, gap)


def halves(x, table):
    return rotate_halves(x, table[..., 0], table[..., 1])


def rotated_apart(x, table):
    first, second = x.split(HEAD // 2, -1)
    cos, sin = table[:, : HEAD // 2].unbind(-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


def rolled(x, table):
    return x * table[..., 0] + x.roll(HEAD // 2, -1) * table[..., 1]


def flipped(x, table):
    return x * table[..., 0] + x.unflatten(-1, (2, -1)).flip(-2).flatten(-2) * table[..., 1]


def neighbours(x, table):
    return rotate_neighbours(x, *table[:, : HEAD // 2].unbind(-1))


def every_two(x, table):
    cos, sin = (tensor.repeat_interleave(2, -1) for tensor in table[:, : HEAD // 2].unbind(-1))
    return x * cos + torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2) * sin


def by_matrices(x, table):
    pairs = x.reshape(*x.shape[:-1], -1, 1, 2)
    matrices = table.view(len(table), -1, 2, 2)
    return (matrices[..., 0] * pairs[..., 0] + matrices[..., 1] * pairs[..., 1]).flatten(-2)


def as_complex(x, table):
    pairs = torch.view_as_complex(x.float().unflatten(-1, (-1, 2)))
    turns = torch.view_as_complex(table[:, : HEAD // 2].float())
    return torch.view_as_real(pairs * turns).flatten(-2).type_as(x)


def rotating(rotate):
    def fn(x, w, bias, table, at):
        return rotate(F.linear(x, w, bias).unflatten(-1, (-1, HEAD)).transpose(1, 2), table[at])

    return fn


def example(tokens=TOKENS, heads=3):
    shapes = (2, tokens, WIDTH), (heads * HEAD, WIDTH), (heads * HEAD,), (9, HEAD, 2)
    return *(whole(*shape, dtype=torch.float16) for shape in shapes), torch.randint(9, (tokens,), device=DEVICE)


@pytest.mark.parametrize("rotate", [halves, rotated_apart, rolled, flipped, neighbours, every_two, by_matrices])
def test_a_rotary_embedding_is_an_epilogue(rotate):
    ran = fused(rotating(rotate), example(), exact=True)
    assert not ran.left
    assert [len(region.products) for region in ran.regions] == [2]


def test_complex_numbers_are_left_to_inductor():
    assert "view_as_complex" in fused(rotating(as_complex), example(), exact=True).left


@pytest.mark.parametrize(("tokens", "heads"), [(1, 3), (TOKENS, 1)])
def test_one_token_or_one_head(tokens, heads):
    assert not fused(rotating(halves), example(tokens, heads), exact=True).left


@pytest.mark.parametrize("rotate", [halves, neighbours])
def test_the_vendor_multiplies_both_halves_at_once_and_copies_no_weight(rotate):
    assert len(fused(rotating(rotate), example(), candidate="vendor", exact=True).kernels) == 1


CUTS = {
    "columns": lambda y: [tensor.unflatten(-1, (-1, HEAD)) for tensor in y.split([4 * HEAD, HEAD, HEAD], -1)],
    "heads": lambda y: y.unflatten(-1, (-1, HEAD)).split([4, 1, 1], -2),
    "thirds": lambda y: y.unflatten(-1, (3, 2, HEAD)).permute(2, 0, 1, 3, 4),
}


@pytest.mark.parametrize("cut", CUTS)
def test_q_k_and_v_from_one_weight(cut):
    def fn(x, w, bias, table, at):
        q, k, v = CUTS[cut](F.linear(x, w, bias))
        q, k = (halves(F.rms_norm(tensor, [HEAD], bias[:HEAD]).transpose(1, 2), table[at]) for tensor in (q, k))
        return q, k, v.relu()

    ran = fused(fn, example(heads=6))
    assert not ran.left
    assert [section.accumulators for section in ran.regions[0].sections] == [2, 2, 1]


REDUCTIONS = {
    "rms": lambda y: F.rms_norm(y, [HEAD]),
    "layer": lambda y: F.layer_norm(y, [HEAD]),
    "layer, rotated": lambda y: rotate_halves(F.layer_norm(y, [HEAD]), 0.6, 0.8),
    "unit length": lambda y: F.normalize(y, dim=-1),
    "deviation": lambda y: y.std(-1),
    "extremes": lambda y: y.max(-1).values - y.amin(-1),
}


@pytest.mark.parametrize("name", REDUCTIONS)
def test_reductions_over_each_head(name):
    def fn(x, w):
        return REDUCTIONS[name]((x @ w).unflatten(-1, (-1, HEAD)))

    assert not fused(fn, (rand(TOKENS, WIDTH), rand(WIDTH, 3 * HEAD))).left


@pytest.mark.parametrize("head", [12, 512])
def test_a_head_that_no_tile_holds_is_left_to_inductor(head):
    def fn(x, w):
        return F.rms_norm((x @ w).unflatten(-1, (-1, head)), [head])

    assert "mean" in fused(fn, (rand(TOKENS, WIDTH), rand(WIDTH, 2 * head))).left
