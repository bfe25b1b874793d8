"""Attention that a program writes out becomes one region, however it is spelled, or is left with a reason."""

import math

import pytest
import torch
import torch.nn.functional as F

from tests.passes.attention import spellings
from tests.passes.attention.running import attention_in, ran, tensors
from tests.passes.attention.spellings import REPEATS, WRITTEN_OUT, expanded, plain, positions
from tests.support import DEVICE, NVIDIA, assert_same, compiled, launches, meta, regions, slow_or_full
from torch_mma_backend.ir.attention import parts_of
from torch_mma_backend.runtime import history

SCORES = 2 * 4 * 19 * 37
QUICK = spellings.sink_after, spellings.window_and_soft_cap
IN_CI = spellings.divided_last, spellings.math_kernel


def cases(quick, in_ci):
    marks = {fn: [] if fn in quick else slow_or_full(fn in in_ci) for fn in WRITTEN_OUT}
    return [pytest.param(fn, marks=marks[fn], id=fn.__name__) for fn in WRITTEN_OUT]


@pytest.mark.parametrize("fn", cases(QUICK, IN_CI))
@pytest.mark.seam
def test_a_spelling_stores_neither_scores_nor_mask(fn):
    result = ran(fn, tensors(dtype=torch.bfloat16))
    assert result.region.keys == 37
    assert {buffer.name for buffer in result.region.inputs} <= {"q", "k", "v", "c"}
    assert result.largest <= 2 * 4 * 19 * 16


@pytest.mark.parametrize("fn", cases((), [spellings.sink_after]))
def test_a_spelling_takes_dynamic_lengths(fn):
    result = ran(fn, tensors(), tensors(23, 41), tensors(9, 50), dynamic=True)
    assert not isinstance(result.region.keys, int)
    assert result.graphs == 1


@pytest.mark.parametrize("name", [pytest.param(name, marks=slow_or_full(name == "repeat")) for name in REPEATS])
def test_repeated_heads_become_rows(name):
    def attend(q, k, v):
        return spellings.sink_after(q, REPEATS[name](k), REPEATS[name](v))

    result = ran(attend, tensors(kv_heads=2))
    assert (result.region.batch, result.region.m) == (2 * 2, 2 * 19)
    assert result.largest == 2 * 4 * 19 * 16


@pytest.mark.slow
@pytest.mark.full
def test_keys_and_values_that_repeat_differently_are_read_in_place():
    result = ran(lambda q, k, v: plain(q, expanded(k), v.repeat(1, 2, 1, 1)), tensors(kv_heads=2))
    assert (result.region.batch, result.region.m, result.largest) == (2 * 4, 19, 2 * 4 * 19 * 16)


@pytest.mark.slow
@pytest.mark.full
def test_a_broadcast_product_shares_its_keys():
    result = ran(lambda q, k, v: plain(q.unflatten(1, (2, 2)), k[:, :, None], v[:, :, None]), tensors(kv_heads=2))
    assert (result.region.batch, result.region.m) == (2 * 2, 2 * 19)


@pytest.mark.slow
@pytest.mark.full
def test_a_group_that_is_a_quotient_of_dynamic_sizes_is_made_static():
    def attend(q, k, v):
        group = q.shape[1] // k.shape[1]
        return (q @ expanded(k, group).mT * q.shape[-1] ** -0.5).softmax(-1) @ expanded(v, group)

    def call(queries, keys):
        return [torch.randn(3, heads, length, 16).to(DEVICE) for heads, length in [(4, queries), *[(2, keys)] * 2]]

    result = ran(attend, call(19, 37), call(5, 70), dynamic=True)
    assert (result.graphs, result.region.k, result.largest) == (1, 16, 3 * 4 * 19 * 16)


@pytest.mark.slow
@pytest.mark.full
def test_a_head_size_that_is_marked_as_dynamic_stays_so():
    args = tensors()
    for tensor in args:
        torch._dynamo.mark_dynamic(tensor, 3)
    (finding,) = ran(spellings.sink_after, args, dynamic=None).findings
    assert not finding.claimed


@pytest.mark.parametrize(
    ("dtype", "least"),
    [
        (torch.bfloat16, -math.inf),
        pytest.param(torch.bfloat16, None, marks=pytest.mark.slow),
        pytest.param(torch.float16, None, marks=slow_or_full(False)),
    ],
)
def test_a_wholly_masked_row_is_as_in_eager(dtype, least):
    def attend(q, k, v, present):
        query, key = positions(q, k)
        seen = (key <= query) & present[torch.arange(2, device=q.device)[:, None, None, None], key]
        mask = torch.zeros((), dtype=q.dtype, device=q.device).masked_fill(~seen, least or torch.finfo(q.dtype).min)
        return (q @ k.mT * 0.25 + mask).softmax(-1) @ v

    present = torch.arange(37, device=DEVICE) >= torch.tensor([[25], [0]], device=DEVICE)
    assert ran(attend, [*tensors(dtype=dtype), present]).largest < SCORES


@pytest.mark.slow
@pytest.mark.full
def test_a_softmax_with_no_maximum_keeps_the_nan_of_a_row_that_underflows():
    def attend(q, k, v):
        query, key = positions(q, k)
        weights = (q @ k.mT * 0.25).masked_fill(key >= query - 20, -1e9).exp()
        return weights / weights.sum(-1, keepdim=True) @ v

    assert ran(attend, tensors()).region


@pytest.mark.slow
@pytest.mark.full
def test_large_scores_and_a_scale_that_keeps_f16_finite():
    q, k, v = tensors(dtype=torch.float16)
    for candidate in 0, "vendor":
        assert ran(
            lambda q, k, v: ((q * 2**-9) @ k.mT).softmax(-1) @ v, [q * 200, k * 200, v], candidate=candidate
        ).region


@pytest.mark.slow
@pytest.mark.full
def test_layers_share_a_mask_that_is_never_stored_and_a_region():
    def layers(q, k, v):
        query, key = positions(q, k)
        mask = torch.where(key <= query, 0, torch.finfo(torch.float32).min).to(q.dtype)
        for _ in range(3):
            q = (q @ k.mT * 0.25 + mask).softmax(-1) @ v
        return q

    result = ran(layers, tensors())
    assert len(result.findings) == 3
    assert len({finding.spec for finding in result.findings[1:]}) == 1
    assert len(result.findings[0].spec.region.inputs) == 3


@pytest.mark.slow
@pytest.mark.full
def test_a_bias_that_lies_head_by_head_is_asked_for_key_by_key():
    def attend(q, k, v, pairs, weight):
        return (q @ k.mT * 0.25 + (pairs @ weight).permute(2, 0, 1)).softmax(-1) @ v

    result = ran(attend, [*tensors(), torch.randn(19, 37, 8).to(DEVICE), torch.randn(8, 4).to(DEVICE)])
    (load,) = (op for op in parts_of(result.region).scores if op.kind == "load")
    assert load.memory.access.contiguous_axis() == "n"


@pytest.mark.slow
def test_a_cache_is_written_before_and_after():
    def step(q, k, v, new, at):
        k[:, :, at] = new
        v[:, :, at] = -new
        result = plain(q, expanded(k), expanded(v))
        k[:, :, at + 1] = 7
        at += 1
        return result

    assert ran(
        step, [*tensors(1, kv_heads=2), torch.randn(2, 2, 1, 16).to(DEVICE), torch.tensor([5]).to(DEVICE)]
    ).region


@pytest.mark.slow
@pytest.mark.full
def test_keys_are_read_as_they_were_when_the_program_copied_them():
    def step(q, k, v, at):
        keys = expanded(k)
        k[:, :, at] = 7
        return plain(q, keys, expanded(v))

    assert ran(step, [*tensors(kv_heads=2), torch.tensor([5]).to(DEVICE)]).region


@pytest.mark.slow
@pytest.mark.full
@pytest.mark.compilers(machine_code=False)
def test_a_cached_graph_keeps_its_guard_on_the_head_size():
    for head_size in 16, 32, 16:
        torch.compiler.reset()
        args = tensors(head_size=head_size)
        with torch.no_grad(), launches() as kernels:
            assert_same(compiled(spellings.sink_after, NVIDIA, dynamic=True)(*args), spellings.sink_after(*args))
        assert [kernel.context.region.k for kernel in regions(kernels)] == [head_size]


@pytest.mark.slow
@pytest.mark.full
@pytest.mark.compilers(machine_code=False)
def test_freezing_folds_the_attention_of_weights_alone():
    class Latents(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.q, self.k, self.v = map(torch.nn.Parameter, tensors())

        def forward(self, k, v):
            return spellings.sink_after(spellings.sink_after(self.q, self.k, self.v), k, v)

    model = Latents().eval()
    args = tensors()[1:]
    with torch.no_grad(), torch._inductor.config.patch(freezing=True), launches() as kernels:
        assert_same(compiled(model, NVIDIA)(*args), model(*args))
    assert sum(bool(kernel.context.region.softmax) for kernel in kernels) == 1


@pytest.mark.slow
@pytest.mark.full
def test_a_softmax_that_only_weighs_a_layers_rows_is_no_attention():
    def pooled(x, scoring, head):
        return (x * (x @ scoring).softmax(0)).relu() @ head

    assert not attention_in(pooled, meta(64, 32), meta(32, 1), meta(32, 16))


@pytest.mark.slow
@pytest.mark.full
@pytest.mark.parametrize("candidate", [0, "vendor"])
def test_the_two_products_may_differ_in_type(candidate):
    def wide_values(q, k, v):
        wide = torch.promote_types(q.dtype, torch.float32)
        return (q @ k.mT * 0.25).softmax(-1, dtype=wide) @ v.to(wide)

    for fn in wide_values, spellings.upcast_scores:
        assert ran(fn, tensors(dtype=torch.bfloat16), candidate=candidate).region


@pytest.mark.slow
@pytest.mark.full
@pytest.mark.parametrize(("steps", "is_ours"), [(30, True), (45, False)])
def test_long_programs_stop_at_a_limit(steps, is_ours):
    def attend(q, k, v):
        query, key = positions(q, k)
        bias = (query - key).to(q.dtype)
        for _ in range(43):
            bias = bias.cos()
        scores = q @ k.mT + bias
        for _ in range(steps):
            scores = scores.sin()
        return scores.softmax(-1) @ v

    assert [finding.claimed for finding in ran(attend, tensors()).findings] == [is_ours]


@pytest.mark.slow
@pytest.mark.full
def test_shared_queries_one_key_and_a_temperature_on_the_host():
    q, k, v = tensors()
    assert ran(lambda q, k, v: plain(q[:1, :1, :1].expand_as(q), k, v), [q, k, v]).region
    assert ran(lambda q, k, v: plain(q, k[:, :, :1], v[:, :, :1]), [q, k, v]).region
    assert ran(lambda q, k, v, heat: (q @ k.mT / heat).softmax(-1) @ v, [q, k, v, torch.tensor(3.0)]).region


def returns_probabilities(q, k, v):
    probabilities = (q @ k.mT * 0.25).softmax(-1)
    return probabilities @ v, probabilities.mean(1)


def over_queries(q, k, v):
    return (q @ k.mT * 0.25).softmax(-2) @ v


def with_epsilon(q, k, v):
    scores = q @ k.mT
    weights = (scores - scores.amax(-1, keepdim=True)).exp()
    return weights / (weights.sum(-1, keepdim=True) + 0.5) @ v


def other_sum(q, k, v):
    scores = q @ k.mT * 0.25
    return scores.exp() / (scores * 0.5).exp().sum(-1, keepdim=True) @ v


def squared(q, k, v):
    return (q @ k.mT * 0.25).softmax(-1).square() @ v


def drops_a_key(q, k, v):
    return (q @ k.mT * 0.25).softmax(-1)[..., 1:] @ v[:, :, 1:]


def keys_change_midway(q, k, v):
    probabilities = (q @ k.mT * 0.25).tanh().softmax(-1)
    k[:, :, 3] = 1
    return probabilities @ (v + k)


@pytest.mark.parametrize(
    ("fn", "reason"),
    [
        pytest.param(fn, reason, marks=slow_or_full(fn in (returns_probabilities, over_queries)))
        for fn, reason in [
            (returns_probabilities, "elsewhere"),
            (over_queries, "not over the keys"),
            (with_epsilon, "their own sum"),
            (other_sum, "their own sum"),
            (squared, "more than a cast"),
            (drops_a_key, "more of the first product"),
            (keys_change_midway, "may change"),
        ]
    ],
)
def test_what_is_no_attention_of_ours_is_left_with_a_reason(fn, reason):
    (finding,) = ran(fn, tensors(19, 19)).findings
    assert not finding.claimed
    assert reason in finding.reason


@pytest.mark.slow
@pytest.mark.full
def test_dropout_a_wide_head_and_the_switch_leave_it():
    def reason(fn, head_size=64, **options):
        (finding,) = attention_in(fn, *[meta(2, 4, 128, head_size)] * 3, **options)
        assert not finding.claimed
        return finding.reason

    assert "dropout" in reason(lambda q, k, v: F.dropout((q @ k.mT).tanh().softmax(-1), 0.1) @ v)
    assert "256" in reason(spellings.sink_after, 512)
    assert "cross_region" in reason(spellings.sink_after, cross_region=False)


@pytest.mark.slow
@pytest.mark.compilers(machine_code=False, loops="aten")
def test_training_keeps_its_path_and_attention_that_needs_no_gradient_does_not():
    def loss(q, k, v, gain):
        frozen = spellings.sink_after(q, k, v)
        return spellings.window_and_soft_cap(frozen * gain, k, v).square().sum()

    args = tensors()
    gradients = []
    for fn in compiled(loss, NVIDIA), loss:
        gain = torch.ones(16, device=DEVICE, requires_grad=True)
        gradients.append(torch.autograd.grad(fn(*args, gain), gain))
    assert_same(*gradients)
    frozen, trained = (finding for finding in history.findings() if finding.kind == "attention")
    assert frozen.claimed
    assert not trained.claimed
    assert "gradient" in trained.reason
