"""Writes to caches, and stores through a permutation."""

import pytest
import torch

from tests.harness.fusing import fused
from tests.support import AMD, DEVICE, GPU, NVIDIA, compiled, whole
from torch_mma_backend.errors import MmaError

pytestmark = pytest.mark.numeric
BATCH = 2
TOKENS = 3
HEADS = 2
HEAD = 16
CONTEXT = 7
WIDTH = 32


def heads(x, w):
    return (x @ w).unflatten(-1, (HEADS, HEAD))


def assigned(x, w, cache, at):
    cache[:, :, at] = heads(x, w).transpose(1, 2)
    return cache


def copied_by_index(x, w, cache, at):
    return cache.index_copy_(2, at % CONTEXT, heads(x, w).transpose(1, 2)).sum()


def counted(x, w, cache, at):
    cache[:, :, torch.arange(x.shape[1], device=x.device) + at[0]] = heads(x, w).transpose(1, 2)


def sliced(x, w, cache, at):
    cache[:1, :, 2:5] = heads(x[:1], w).transpose(1, 2)


def one_position(x, w, cache, at):
    cache[:, :, 4] = heads(x[:, 0], w)


def one_layer(x, w, cache, at):
    cache[1][:, at] = heads(x[0], w).transpose(0, 1)


def each_sequence(x, w, cache, at):
    cache[torch.arange(BATCH, device=x.device)[:, None], :, torch.stack([at, at.flip(0)])] = heads(x, w)


def paged(x, w, cache, at):
    cache.view(-1, HEADS, HEAD)[at] = heads(x[0], w)


WRITES = assigned, copied_by_index, counted, sliced, one_position, one_layer, each_sequence, paged


def example(at=(4, -1, 0), tokens=TOKENS):
    shapes = (BATCH, tokens, WIDTH), (WIDTH, HEADS * HEAD), (BATCH, HEADS, CONTEXT, HEAD)
    return *(whole(*shape, dtype=torch.float16) for shape in shapes), torch.tensor(at, device=DEVICE)


@pytest.mark.parametrize("write", WRITES)
def test_a_cache_is_written_in_place(write):
    ran = fused(write, example(), exact=True)
    assert [output.mutated for output in ran.regions[0].outputs] == [True]
    assert ran.left <= {"sum", "remainder", "rev", "flip", "cat"}
    assert not ran.copies


@pytest.mark.parametrize(("target", "candidate"), [(AMD, "vendor"), (NVIDIA, 0)])
def test_with_the_compilers_at_any_number_of_tokens(target, candidate):
    calls = example(), example((1, 2, 3, 5, 6), 5), example((6,), 1)
    assert not fused(assigned, *calls, target=target, candidate=candidate, dynamic=True, machine_code=True).left


def test_a_slice_may_start_anywhere():
    def write(x, w, cache, start):
        cache[:, :, start : start + x.shape[1]] = heads(x, w).transpose(1, 2)

    assert not fused(write, *((*example()[:3], start) for start in (2, 4)), dynamic=True, exact=True).left


def test_rows_past_the_last_token_are_not_out_of_range():
    x, w, cache, at = example((CONTEXT - TOKENS,))
    assert not fused(counted, (x[:1], w, cache[:1], at), exact=True).left


@pytest.mark.skipif(GPU, reason="a trap ends the GPU's context")
@pytest.mark.parametrize(
    ("write", "at"),
    [
        (assigned, (0, 1, CONTEXT)),
        (each_sequence, (0, 1, -CONTEXT - 1)),
        (lambda x, w, cache, at: cache.index_copy_(2, at, heads(x, w).transpose(1, 2)), (0, 1, -1)),
    ],
)
def test_an_index_out_of_range_is_an_error(write, at):
    with pytest.raises((IndexError, RuntimeError)):
        write(*example(at))
    with torch.no_grad(), pytest.raises(MmaError, match="index out of bounds"):
        compiled(write)(*example(at))


def kept_for_later(x, w, cache, at):
    new = heads(x, w).transpose(1, 2)
    old = cache[:, :, :TOKENS] * new
    cache[:, :, at] = new
    return old


def not_in_place(x, w, cache, at):
    return cache.index_put((at[:1] // 4,), heads(x[:1].repeat(1, 3, 1)[:, :CONTEXT], w).transpose(1, 2))


def from_itself(x, w, cache, at):
    cache[:, :, at] = cache[:, :, :TOKENS] @ w[:HEAD, :HEAD]


def accumulated(x, w, cache, at):
    cache.index_add_(2, at % CONTEXT, heads(x, w).transpose(1, 2))


def snapshot(x, w, cache, at):
    cache[:, :, at] = heads(x, w).transpose(1, 2)
    first = cache.clone()
    cache[:, :, at[:1] + 1] = heads(x[:, :1] + 1, w).transpose(1, 2)
    return first


@pytest.mark.parametrize("write", [kept_for_later, not_in_place, from_itself, accumulated, snapshot])
def test_old_values_survive_for_whoever_reads_them(write):
    assert not fused(write, example(), exact=True).copies


def by_argsort(rows, order):
    return rows[order.argsort()]


def by_inverse(rows, order):
    inverse = torch.empty_like(order)
    inverse[order] = torch.arange(len(order), device=order.device)
    return rows[inverse]


def by_copy(rows, order):
    return torch.empty_like(rows).index_copy_(0, order, rows)


@pytest.mark.parametrize(
    ("unsort", "candidate"), [(by_argsort, 0), (by_inverse, 0), (by_copy, 0), (by_argsort, "vendor")]
)
def test_experts_are_two_kernels_between_the_routing_and_the_sum(unsort, candidate):
    def experts(x, chosen, weights, ends, gate_up, bias, down):
        sorted_experts, order = chosen.flatten().sort(stable=True)
        both = torch._grouped_mm(x[order // 2], gate_up, ends) + bias[sorted_experts]
        hidden = both[:, ::2].clamp(max=3) * (both[:, 1::2].clamp(-2, 2) + 1)
        rows = torch._grouped_mm(hidden, down, ends) * weights.flatten()[order, None]
        return unsort(rows, order).view(len(x), 2, -1).sum(1)

    chosen = torch.randint(3, (9, 2), device=DEVICE)
    ends = chosen.flatten().bincount(minlength=4).cumsum(0).int()
    x, weights, *parameters = (
        whole(*shape, dtype=torch.bfloat16, low=-1, high=1)
        for shape in [(9, 16), (9, 2), (4, 16, 32), (4, 32), (4, 16, 16)]
    )
    ran = fused(experts, (x, chosen, weights, ends, *parameters), candidate=candidate, exact=True)
    assert ran.left == {"sort", "div", "sum"}
    assert len(ran.operators) == 2
