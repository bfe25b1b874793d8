"""State that a step changes: what is written in place, and what must keep its old values."""

from contextlib import contextmanager
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from tests.passes.effects.running import as_shipped, check_step, in_place, largest_allocation
from tests.support import DEVICE, assert_same, launches, whole
from torch_mma_backend.compat import lowering
from torch_mma_backend.passes.prepare import snapshots as snapshot_pass

pytestmark = [pytest.mark.numeric, pytest.mark.seam, pytest.mark.compilers(machine_code=False)]


@contextmanager
def snapshots():
    """Yields a mock, which is called for each snapshot that is taken."""
    with (
        torch._inductor.config.patch(fx_graph_cache=False),
        mock.patch.object(snapshot_pass, "call_beside", wraps=snapshot_pass.call_beside) as taken,
    ):
        yield taken


def rolled(history, backup):
    total = history.sum(1)
    history.copy_(history.roll(-1, 1))
    return total


def reordered(history, backup):
    history.copy_(history[torch.tensor([2, 0, 0], device=history.device)])


def shifted(history, backup):
    history[1:] = history[:-1].clone()


def rolled_aside(history, backup):
    old = history.roll(1, 1)
    history.mul_(2)
    return old


def backed_up(history, backup):
    backup.copy_(history)
    history.mul_(2)


def exchanged(history, backup):
    old = backup.clone()
    backup.copy_(history)
    history.copy_(old)


def exchanged_and_changed(history, backup):
    exchanged(history, backup)
    history[0] += 1


def returned(history, backup):
    return history.clone(), history[0].clone(), history[1]


def transposed(history, backup):
    history.copy_(history.transpose(0, 1).clone())


@pytest.mark.parametrize(
    "then",
    [rolled, reordered, shifted, rolled_aside, backed_up, exchanged, exchanged_and_changed, returned, transposed],
)
def test_what_follows_a_write_in_place(then):
    def step(history, backup, x, w):
        history[:, -1] = x @ w
        return then(history, backup)

    assert in_place(check_step(step, whole(3, 3, 48), whole(3, 3, 48), whole(3, 16), whole(16, 48))) == 1


def test_results_that_eager_has_apart_stay_apart():
    def step(x, w):
        h = (x @ w).relu()
        return x * 1, h.clone(), h.clone(), h[1:]

    args = whole(9, 16), whole(16, 16)
    with launches() as kernels:
        results = as_shipped(step)(*args)
    assert kernels
    assert_same(results, step(*args), exact=True)
    assert len({tensor.untyped_storage().data_ptr() for tensor in (args[0], *results)}) == 5


def test_a_slice_that_is_added_to_takes_no_snapshot():
    def step(cache, x, w):
        cache[2:5] += x @ w

    with snapshots() as taken:
        check_step(step, whole(24, 16), whole(3, 16), whole(16, 16))
    assert not taken.called


def test_keys_and_values_of_one_allocation_stay_in_place():
    def decode(x, wk, wv, keys, values, at):
        keys[at] = F.linear(x, wk)
        values[at] = F.linear(x, wv)

    keys, values = whole(2, 16384, 16)
    args = whole(3, 16), whole(16, 16), whole(16, 16), keys, values, torch.tensor([1, 5, 2], device=DEVICE)
    with torch.no_grad(), launches() as kernels:
        assert largest_allocation(as_shipped(decode), *args) < keys.nbytes / 4
    assert in_place([kernels[-1].context.region]) == 2
    assert_same([keys[args[-1]], values[args[-1]]], [F.linear(args[0], w) for w in args[1:3]], exact=True)


def after_inductors_write(cache, x, w, at):
    cache[at * 0, at + 1] = 0
    cache[at * 0, at] = x @ w


def keys_then_values(cache, x, w, at):
    cache[0, at] = x @ w
    cache[1, at] = x @ w.T


def saved_for_backward(cache, x, w, at):
    y = x @ w
    cache[at * 0, at] = y.detach()
    return (y @ cache[0, :32].T).sum()


@pytest.mark.parametrize("step", [after_inductors_write, keys_then_values, saved_for_backward])
def test_no_part_of_a_cache_is_copied(step):
    cache = whole(2, 16384, 16)
    at = torch.tensor([1, 5], device=DEVICE)
    x = whole(2, 16)
    w = whole(16, 16).requires_grad_(step is saved_for_backward)
    want = cache.clone()
    with launches() as kernels:
        assert largest_allocation(as_shipped(step), cache, x, w, at) < cache.nbytes / 4
    step(want, x, w, at)
    assert_same(cache, want, exact=True)
    assert in_place(kernel.context.region for kernel in kernels)


def test_two_transposes_that_cancel_take_no_snapshot():
    def step(cache, x, w, at):
        cache.transpose(0, 1)[at] = (x @ w).relu().view(2, 2, 8)

    with snapshots() as taken:
        check_step(step, whole(2, 24, 8), whole(2, 16), whole(16, 16), torch.tensor([1, 5], device=DEVICE))
    assert not taken.called


def test_a_cache_that_is_kept_as_another_type_gets_the_bits():
    def step(cache, x, w, at):
        cache.view(torch.float32)[at] = x @ w

    at = torch.tensor([1, 5], device=DEVICE)
    check_step(step, whole(24, 16, dtype=torch.int32), whole(2, 16), whole(16, 16), at)


def test_rows_that_are_permuted_onto_themselves():
    def step(x, w, order):
        y = (x @ w).relu()
        y[order] = y.clone()
        return y

    check_step(step, whole(24, 16), whole(16, 16), torch.randperm(24, device=DEVICE))


def test_a_returned_view_of_a_cache_is_still_a_view_and_no_copy():
    def decode(x, w, cache, at):
        return cache.index_copy_(0, at, x @ w), cache[1:]

    args = whole(3, 16), whole(16, 16), whole(16384, 16), torch.tensor([1, 5, 2], device=DEVICE)
    with torch.no_grad(), launches() as kernels:
        assert largest_allocation(run := as_shipped(decode), *args) < args[2].nbytes / 4
        assert [tensor.data_ptr() for tensor in run(*args)] == [args[2].data_ptr(), args[2][1:].data_ptr()]
    assert kernels


def read_by_the_same_kernel(cache, x, w):
    old = cache[:9] * 2
    cache[4:13] = x @ w + old


def read_by_a_later_kernel(cache, x, w):
    old = cache[:9] * 2
    cache[4:13] = x.clamp(max=old.amax()) @ w
    return (old @ w).relu()


@pytest.mark.parametrize(("step", "written"), [(read_by_the_same_kernel, 0), (read_by_a_later_kernel, 1)])
def test_no_prologue_or_epilogue_reads_what_was_overwritten(step, written):
    with mock.patch.object(lowering, "copy_of", wraps=lowering.copy_of) as copy_of:
        regions = check_step(step, whole(24, 16), whole(9, 16), whole(16, 16), inductor={"fx_graph_cache": False})
    assert (in_place(regions), copy_of.called) == (written, False)


def test_a_reader_that_a_later_pass_moves_past_the_write_gets_the_old_values():
    def step(cache, x, w):
        old = cache.neg()
        cache[4:13] = (x @ w).relu()
        return old

    def sink_the_reader(graph):
        (reader,) = graph.find_nodes(op="call_function", target=torch.ops.aten.neg.default)
        (region,) = graph.find_nodes(op="call_function", target=torch.ops.mma.region.default)
        region.append(reader)

    with torch._inductor.config.patch(post_grad_custom_post_pass=sink_the_reader):
        assert in_place(check_step(step, whole(24, 16), whole(9, 16), whole(16, 16))) == 1


def test_a_piece_of_a_cat_outlives_the_cat():
    def towers(x, left, right, first, second, out):
        a = F.linear(x, left).relu()
        b = F.linear(x, right).relu()
        h = F.linear(torch.cat([a, b], 1), first).clamp(-2, 2)
        h = F.linear(h, second).clamp(-2, 2)  # as large as the cat, so it could take the cat's memory
        return F.linear(h, out) + a

    shapes = (24, 16), (16, 16), (24, 16), (40, 40), (40, 40), (16, 40)
    regions = check_step(towers, *(whole(*shape) for shape in shapes))
    assert [output.strides for output in regions[0].outputs] == [(40, 1)] * 2


def test_a_piece_of_a_cat_is_not_overwritten_under_the_cat():
    def step(x, y, w, at):
        piece = y.cumsum(0)
        joined = torch.cat([(x @ w).relu(), piece], 1)
        piece[at] = x[:2] @ w
        return joined @ w.repeat(2, 1), piece

    check_step(step, whole(9, 16), whole(9, 16), whole(16, 16), torch.tensor([1, 5], device=DEVICE))


def test_rows_sliced_at_bounds_that_are_data():
    def window(x, w, bounds):
        start, end = bounds.tolist()
        return F.linear(x[start:end], w).relu()

    with torch._dynamo.config.patch(capture_scalar_outputs=True):
        check_step(window, whole(20, 16), whole(24, 16), torch.tensor([3, 14], device=DEVICE))
