"""Reductions of a product that is never stored, against eager. Whole numbers make sums exact, and ties common."""

import pytest
import torch

from tests.support import AMD, DEVICE, NVIDIA, assert_same, check, compiled, launches, rand, regions, whole
from torch_mma_backend.analysis.work import only_reduces

pytestmark = [pytest.mark.numeric, pytest.mark.compilers(machine_code=False, loops="aten")]
BF16 = torch.bfloat16
INF = float("inf")
NAN = float("nan")


def check_reduced(fn, *args, exact=True, **options):
    kernels = check(fn, *args, exact=exact, **options)
    assert kernels
    assert all(only_reduces(kernel.context.region) for kernel in kernels)
    return kernels


def awkward(m, n):
    """A bias with NaNs and infinities: alone, several in a row, in the last column, and filling a run or a row."""
    bias = whole(m, n, dtype=BF16)
    bias[0, 140] = bias[0, 7] = bias[1, -1] = bias[2, 130] = NAN
    bias[2, 3] = bias[3, 135] = bias[3, 150] = INF
    bias[4] = -INF
    bias[5, :128] = -INF
    bias[6, 9] = -INF
    return bias


@pytest.mark.parametrize(("dim", "target"), [(1, AMD), (0, NVIDIA)])
def test_extremes_follow_eager_in_nan_and_give_the_first_of_equals(dim, target):
    def fn(x, w, bias):
        y = x @ w + bias if dim else w.T @ x.T + bias.T
        return y.amax(dim), y.argmin(dim, keepdim=True), *y.max(dim), y.min(dim).values

    args = whole(20, 16, dtype=BF16), whole(16, 300, dtype=BF16), awkward(20, 300)
    assert len(check_reduced(fn, *args, target=target)) == 1


def test_logsumexp_with_infinities():
    def fn(x, w, bias):
        return (x @ w + bias).float().logsumexp(-1)

    check_reduced(fn, whole(20, 16, dtype=BF16), whole(16, 300, dtype=BF16), awkward(20, 300), exact=False)


SPELLINGS = {
    "sums along both axes": lambda y: (y.sum(0), y.sum(1), (y > 0).sum(-1), y.abs().sum()),
    "means": lambda y: (y.mean(0), y.mean(), y.sum(1, dtype=torch.float64)),
    "everything": lambda y: (y.max(), y.amin((0, 1), keepdim=True)),
    "transposed and viewed": lambda y: (y.T.argmax(0), y.view(2, 68, -1).argmin(-1)),
    "integers": lambda y: y.int().max(1),
    "shifted": lambda y: (y - y.amax(1, keepdim=True)).exp().sum(1),
    "scaled": lambda y: (y / 4).log_softmax(1).sum(1),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_spellings(name):
    check_reduced(lambda x, w: SPELLINGS[name](x @ w), whole(136, 16), whole(16, 150), exact=False)


def test_runs_divide_a_part_of_the_columns():
    """ColBERT's score: for each document, the best of its tokens."""
    check_reduced(lambda q, d: (q @ d.T).view(9, 3, 160).amax(-1).sum(0), whole(9, 16), whole(480, 16))


def test_batches_and_k_means():
    def fn(x, c):
        return (x.square().sum(-1, keepdim=True) + c.square().sum(-1)[:, None] - 2 * x @ c.mT).argmin(-1)

    (kernel,) = check_reduced(fn, whole(2, 30, 16), whole(2, 140, 16))
    assert all(buffer.shape[1:] != (30, 140) for buffer in kernel.context.region.buffers)


def test_dynamic_sizes_share_one_graph():
    def fn(x, w):
        return (x @ w.T).argmax(1), (x @ w.T * 2).mean(1)

    run = compiled(fn, dynamic=True)
    for i, (m, n) in enumerate([(5, 300), (18, 140), (3, 513)]):
        args = whole(m, 16), whole(n, 16)
        with launches() as kernels, torch.compiler.set_stance("fail_on_recompile" if i else "default"):
            assert_same(run(*args), fn(*args))
        assert kernels
        assert all(only_reduces(kernel.context.region) for kernel in regions(kernels))


@pytest.mark.parametrize(
    ("k", "dim", "largest", "dtype", "target"),
    [
        (1, 1, True, BF16, AMD),
        (5, 1, False, torch.float32, NVIDIA),
        (32, 1, True, torch.float16, NVIDIA),
        (3, 0, True, BF16, AMD),
    ],
)
def test_top_k_is_a_stable_sort(k, dim, largest, dtype, target):
    def scores(x, w, bias):
        return x @ w + bias if dim else w.T @ x.T + bias.T

    args = whole(10, 16, dtype=dtype), whole(16, 2100, dtype=dtype), awkward(10, 2100).to(dtype)
    with launches() as kernels:
        got = compiled(lambda *args: scores(*args).topk(k, dim, largest), target)(*args)
    want = scores(*args).sort(dim=dim, descending=largest, stable=True)
    assert_same(tuple(got), tuple(tensor.narrow(dim, 0, k).contiguous() for tensor in want), exact=True)
    assert [bool(kernel.context.region.carried) for kernel in kernels] == [True, True]


@pytest.mark.parametrize(("largest", "target"), [(True, NVIDIA), (False, AMD)])
def test_no_threshold_hides_a_better_score_in_a_late_tile(largest, target):
    """Each row is constant, but for one late score. No two of those share a tile, so each must pass the test alone."""
    better = 1 if largest else -1
    rows = [(1.0, 1 + better / 64), (-better * 0.0, better * 0.0), (-better * INF, 0.0), (3.0, better * INF)]
    rows.append((INF, NAN) if largest else (NAN, INF))
    scores = torch.tensor([[usual] * 1500 for usual, _ in rows])
    late = [800 + 135 * row for row in range(len(rows))]
    scores[range(len(rows)), late] = torch.tensor([best for _, best in rows])
    scores[0, 700] = 1 + better / 1024  # it is no better, once it is rounded

    def fn(x, w, scores):
        return ((x @ w) * scores).to(BF16).topk(2, largest=largest).indices

    x = torch.eye(16, device=DEVICE)[: len(rows)]
    with launches() as kernels:
        got = compiled(fn, target)(x, torch.ones(16, 1500, device=DEVICE), scores.to(DEVICE))
    assert got.tolist() == [[position, 0] for position in late]
    assert "threshold" in kernels[0].source


@pytest.mark.slow
def test_top_k_with_batches_dynamic_sizes_and_gradients():
    def fn(q, docs):
        return (q @ docs.mT).topk(4)

    run = compiled(fn, dynamic=True)
    for m, n in (3, 300), (7, 140):
        args = rand(2, m, 16).requires_grad_(), rand(2, n, 16).requires_grad_()
        with launches() as kernels:
            got = run(*args)
            want = fn(*args)
        assert kernels[0].context.region.carried
        assert_same(tuple(got), tuple(want))
        torch.testing.assert_close(*(torch.autograd.grad(best.values.square().sum(), args) for best in (got, want)))


NEEDED_WHOLE = {
    "returned": lambda y: (y, y.amax(1)),
    "softmax": lambda y: y.softmax(1),
    "a late maximum": lambda y: y.softmax(1).amax(0),
    "more than 32": lambda y: y.topk(33).values,
    "flat positions": lambda y: y.argmax(),
    "beyond an epilogue": lambda y: y.lgamma().amin(1),
}


@pytest.mark.parametrize("name", NEEDED_WHOLE)
def test_a_product_that_is_needed_whole_is_stored(name):
    (kernel,) = check(lambda x, w: NEEDED_WHOLE[name](x @ w), whole(8, 16), whole(16, 150))
    assert not any(op.reduction for op in kernel.context.region.ops())
