"""Results that are written where they are needed, operands that are read from their parts, and unrolled loops."""

import pytest
import torch
import torch.nn.functional as F

from tests.support import AMD, NVIDIA, assert_same, both_vendors, compiled, findings, launches, regions, whole

pytestmark = [pytest.mark.numeric, pytest.mark.compilers(machine_code=False)]
HALF = {"dtype": torch.float16}
# The tiled kernel on each vendor's chip, and the vendor's path.
WAYS = [(AMD, 0), (NVIDIA, "vendor"), pytest.param(NVIDIA, 1, marks=pytest.mark.slow)]
ways = pytest.mark.parametrize(("target", "candidate"), WAYS)


def run_both(fn, *calls, target=AMD, dynamic=False, **options):
    """Assert that results and inputs end up as in eager. Returns the regions that ran in the last call."""
    run = compiled(fn, target, dynamic, **options)
    for args in calls:
        ours, eager = ([tensor.clone() for tensor in args] for _ in range(2))
        with torch.no_grad(), launches() as kernels:
            assert_same((run(*ours), ours), (fn(*eager), eager), exact=True)
    assert kernels or options.get("candidate") == "vendor", "no generated kernel ran"
    return [kernel.context.region for kernel in regions(kernels)]


def towers(x, y, a, b, c):
    h = (x @ a).relu()
    joined = torch.cat([h, y, F.linear(x, b.T) * 2, y + 1, h @ c], -1)
    return joined, h.sum(-1)


def tower_args(*rows):
    return [whole(*shape, **HALF) for shape in [(*rows, 16), (*rows, 5), (16, 24), (16, 7), (24, 8)]]


@ways
def test_results_are_written_in_their_slices_of_a_cat_and_read_there(target, candidate):
    found = run_both(towers, tower_args(3, 6), target=target, candidate=candidate, cross_region=False)
    if candidate != "vendor":
        assert [output.strides for region in found for output in region.outputs] == [(294, 49, 1)] * 3
        assert (294, 49, 1) in [buffer.strides for buffer in found[-1].inputs]


def test_a_cat_with_dynamic_rows_and_a_dynamic_piece():
    def fn(x, y, w):
        return torch.cat([y, (x @ w).relu()], 1), torch.cat([x @ w.T, x], 0)

    calls = [[whole(m, 16), whole(m, n), whole(16, 16)] for m, n in [(9, 3), (21, 10)]]
    assert any(region.outputs[0].strides[0] != 16 for region in run_both(fn, *calls, dynamic=True))


@pytest.mark.parametrize(("dim", "placed"), [(0, True), (1, True), (2, False)])
def test_a_stack_is_written_in_place_unless_that_would_scatter_its_elements(dim, placed):
    def fn(x, w):
        return torch.stack([(x @ tensor).relu() for tensor in w], dim)

    args = whole(9, 16), whole(3, 16, 24)
    run_both(fn, args)
    assert ("cat" in findings(fn, *args)[0].fused) is placed


def test_channels_last_branches_are_written_in_their_channels():
    def fn(x, a, b):
        return torch.cat([F.conv2d(x, a).relu(), F.conv2d(x, b)], 1)

    x, a, b = (whole(*shape) for shape in [(2, 8, 3, 5), (12, 8, 1, 1), (4, 8, 1, 1)])
    args = x.contiguous(memory_format=torch.channels_last), a, b
    run_both(fn, args)
    assert all("cat" in finding.fused for finding in findings(fn, *args))


def test_a_piece_that_is_needed_elsewhere_never_aliases_the_cat():
    def fn(x, w, rows):
        returned, twice, changed, kept = ((x @ tensor).relu() for tensor in w)
        first = torch.cat([returned, twice, twice, changed], 1)
        second = torch.cat([kept, x], 1).index_put([rows], x.new_tensor(7.0))
        return first, returned, changed.index_put([rows], first[0, 0] + 9), second, (second[:, :16] + kept).sum(0)

    run_both(fn, [whole(9, 16), whole(4, 16, 16), torch.tensor([1, 4], device=whole(1).device)])


def test_a_product_writes_the_aligned_copy_that_the_next_one_reads():
    def fn(x, a, b):
        return (x @ a).relu() @ b

    args = [whole(*shape, low=0, high=1, **HALF) for shape in [(256, 4), (4, 257), (257, 512)]]
    first, second = run_both(fn, args, cross_region=False)
    assert first.outputs[0].strides == (264, 1)
    assert second.inputs[0].shape == (256, 264)


@ways
def test_an_uneven_cat_along_k_is_read_from_its_parts(target, candidate):
    def fn(a, b, c, w, bias, v):
        return F.linear(torch.cat([a, b.relu(), c], -1), w, bias).relu(), v @ torch.cat([a[0].T, c[0].T], 0)

    shapes = [(2, 7, 19), (2, 7, 3), (2, 7, 40), (24, 62), (24,), (10, 59)]
    found = run_both(fn, [whole(*shape, **HALF) for shape in shapes], target=target, candidate=candidate)
    if candidate != "vendor":
        assert sorted([product.k for product in region.products] for region in found) == [[19, 3, 40], [19, 40]]
        assert all(region.sections[0].accumulators == 1 for region in found)


@pytest.mark.parametrize("candidate", [0, "vendor"])
def test_parts_are_rounded_once(candidate):
    """Each part's sum is beyond f16, and the whole is not."""
    a = torch.full_like(whole(4, 8, **HALF), 200)
    w = torch.full_like(whole(16, 8, **HALF), 100)
    run_both(lambda a, b, w: torch.cat([a, b], 1) @ w, [a, 1 - a, w], candidate=candidate)


def test_the_report_gives_the_whole_k_of_an_operand_in_parts():
    (found,) = findings(lambda a, b, w: torch.cat([a, b], 1) @ w, whole(8, 24), whole(8, 8), whole(32, 16))
    assert (found.k, found.fused) == (32, ("cat",))


def updates(a, p, t, o, g, m):
    a.lerp_(g @ g.T, 0.5)
    p.sub_(2 * (g @ m))
    t.add_(g @ m.flip(0))
    o.copy_(g.relu() @ m)
    return a @ g


@ways
def test_in_place_updates_write_their_inputs(target, candidate):
    a, p, t, o, g, m = (whole(*shape) for shape in [(20, 20), (20, 24), (24, 20), (20, 24), (20, 16), (16, 24)])
    found = run_both(updates, [a, p, t.T, o, g, m], target=target, candidate=candidate, cross_region=False)
    if candidate != "vendor":
        assert sum(output.mutated for region in found for output in region.outputs) == 4


@both_vendors
@pytest.mark.parametrize(
    "update",
    [
        lambda x, g, w: x.add_(x @ w),
        lambda x, g, w: x.copy_(w @ x),
        lambda x, g, w: x.copy_(x.T + g @ w),
        lambda x, g, w: x.copy_(x[:1] + g @ w),
        lambda x, g, w: (x.clone(), x.add_(g @ w) @ w)[0] @ x,
        lambda x, g, w: (y := x + g @ w, x.copy_(y), y)[2],
    ],
    ids=["left operand", "right operand", "transposed", "broadcast", "old value", "returned"],
)
def test_an_update_stays_right_where_its_destination_is_still_needed(target, update):
    """There are several tiles, so one that overwrote x would spoil the others."""
    found = run_both(update, list(whole(3, 160, 160, low=-1, high=1)), target=target, candidate=0)
    assert not any(output.mutated for region in found for output in region.outputs)


def test_two_arguments_that_are_one_tensor():
    def fn(x, y, w):
        x.add_(y @ w)

    x = whole(160, 160)
    w = whole(160, 160)
    want = x + x @ w
    with launches() as kernels:
        compiled(fn)(x, x.view(160, 160), w)
    assert kernels
    assert_same(x, want, exact=True)


def recurrence(xs, h, w):
    states = []
    for x in xs.unbind(1):
        h = (x + h @ w).clamp(-2, 2)
        states.append(h)
    return torch.stack(states)


@ways
@pytest.mark.parametrize("width", [16, 7])
def test_the_steps_of_an_unrolled_loop_share_one_kernel(target, candidate, width):
    args = whole(5, 6, width), whole(5, width), whole(width, width)
    found = run_both(recurrence, args, target=target, candidate=candidate, cross_region=False)
    assert candidate == "vendor" or (len(found), len(set(found))) == (6, 1)


def test_steps_with_dynamic_rows_share_one_kernel():
    def fn(xs, h, w):
        for t in range(3):
            h = (xs[t] + h @ w[t]).relu()
        return h

    run = compiled(fn, dynamic=None, cross_region=False)
    for rows in 5, 9, 12:
        args = whole(3, rows, 16), whole(rows, 16), whole(3, 16, 16)
        with launches() as kernels:
            assert_same(run(*args), fn(*args), exact=True)
    assert len({kernel.context.region for kernel in regions(kernels)}) == 1


def test_gradients_flow_through_slices_and_parts():
    def fn(x, y, a, b, w):
        return torch.cat([x @ a, (x @ b).relu()], 1).square().sum() + (torch.cat([x, y], 1) @ w).sum()

    args = [whole(*shape).requires_grad_() for shape in [(9, 16), (9, 5), (16, 8), (16, 24), (21, 8)]]
    with launches() as kernels:
        assert_same(*(torch.autograd.grad(function(*args), args) for function in (compiled(fn), fn)), exact=True)
    assert kernels
