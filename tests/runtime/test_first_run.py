"""What autotuning would meet only on a GPU: traps, the vendor's assertions, other GPUs and other ranks."""

import itertools
import threading
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import torch_mma_backend as mma
from tests.runtime.test_autotune import setting, ticking
from tests.support import DEVICE, GPU, NVIDIA, assert_same, check, compiled, whole
from torch_mma_backend.runtime import autotune, clocks, numeric_check, tuning
from torch_mma_backend.runtime.check import choices
from torch_mma_backend.strategies.vendor import VENDOR
from torch_mma_backend.testing import autotuning

pytestmark = [
    pytest.mark.numeric,
    pytest.mark.no_twin("it autotunes by itself"),
    pytest.mark.seam,
    pytest.mark.compilers(machine_code=False),
]
BF16 = {"dtype": torch.bfloat16}


def assert_is_autotuned(fn, *args, dynamic=(), warm=False):
    """The interpreter raises where a GPU would trap, which would drop a candidate with a warning, and so fail."""
    for i in dynamic:
        torch._dynamo.mark_dynamic(args[i], 0, min=2, max=256)
    want = fn(*(tensor.clone() for tensor in args))
    with autotuning():
        assert_same(compiled(fn, NVIDIA, dynamic=None, coverage="auto")(*args), want)
        assert not warm or mma.warm_up() > 0
    assert choices
    for choice in choices.values():
        assert choice.checked and choice.schedule != VENDOR and "took" in choice.notes[-1]


def linear(rows=8):
    return whole(rows, 64, **BF16), whole(64, 64, **BF16)


def test_an_index_that_is_made_from_a_float():
    def with_time_step(x, w, table, t):
        return F.linear(x, w) + F.embedding((t * 99).long(), table)

    assert_is_autotuned(with_time_step, *linear(16), whole(100, 64, **BF16), torch.rand(16, device=DEVICE))


def test_a_warm_up_finds_valid_values_for_a_computed_index():
    def with_last_position(x, w, table, lengths):
        return F.linear(x, w) + F.embedding(lengths - 1, table)

    args = *linear(), whole(300, 64, **BF16), torch.randint(1, 300, (8,), device=DEVICE)
    assert_is_autotuned(with_last_position, *args, dynamic=(0, 3), warm=True)


@pytest.mark.slow
def test_with_no_valid_index_to_be_found_a_warm_up_launches_nothing():
    def shifted(x, w, table, ids):
        return F.linear(x, w) + F.embedding(ids - 5000, table)

    x, w, table, ids = *linear(), whole(9, 64, **BF16), torch.arange(5000, 5008, device=DEVICE)
    for tensor in x, ids:
        torch._dynamo.mark_dynamic(tensor, 0, min=2, max=256)
    with autotuning():
        compiled(shifted, NVIDIA, dynamic=None)(x, w, table, ids)
        with mock.patch.object(numeric_check, "build", return_value=mock.Mock(side_effect=AssertionError("it ran"))):
            assert mma.warm_up() > 0
    assert any("no indices could be found" in choice.notes[-1] for choice in choices.values())


@pytest.mark.parametrize("positions", ["distinct", "half are padding"])
def test_stores_that_meet_drop_no_kernel(positions):
    def into_the_cache(x, w, positions, cache):
        cache[positions] = F.linear(x, w)
        return cache[:32].clone()

    slots = torch.arange(64, device=DEVICE)
    slots = slots if positions == "distinct" else slots.clamp(max=32)
    assert_is_autotuned(into_the_cache, *linear(64), slots, whole(100, 64, **BF16), dynamic=(0, 2), warm=True)


@pytest.mark.parametrize("cut", ["rows", "K on the left", "K on the right"])
def test_the_vendor_gets_no_layout_whose_contiguous_axis_the_groups_cut(cut):
    """ATen's GroupMMCommon.cuh asserts on the device that such a group starts at a multiple of 16 bytes."""
    grouped_mm = torch.ops.aten._grouped_mm
    calls = []
    fn, a, b = {
        "rows": (lambda a, b, ends: grouped_mm(a.T.contiguous(), b.mT, ends), (32, 64), (4, 16, 32)),
        "K on the left": (lambda a, b, ends: grouped_mm(a.T.contiguous().T, b, ends), (32, 64), (64, 16)),
        "K on the right": (lambda a, b, ends: grouped_mm(a.T, b.T.contiguous(), ends), (64, 32), (16, 64)),
    }[cut]

    def spy(a, b, offs):
        calls.append([a.stride(0)] if b.dim() == 3 else [a.stride(1), b.stride(0)])
        return grouped_mm(a, b, offs)

    args = whole(*a, **BF16), whole(*b, **BF16), torch.tensor([3, 20, 41, 64], dtype=torch.int32, device=DEVICE)
    with mock.patch.object(torch, "_grouped_mm", spy):
        assert_same(compiled(fn, NVIDIA, candidate="vendor")(*args), fn(*args), exact=True)
    assert calls and not any(1 in strides for strides in calls)


def test_a_vendor_that_raises_a_value_error_is_dropped():
    run = compiled(lambda x, w: F.linear(x, w), NVIDIA, coverage="auto")
    args = linear()
    want = run(*args)
    with (
        autotuning(lambda kind: 1.0 if kind == "vendor" else 2.0),
        mock.patch.object(torch, "mm", side_effect=ValueError("Invalid scaling configuration")),
        pytest.warns(UserWarning, match="dropped the vendor's GEMM: Invalid scaling"),
    ):
        assert_same(run(*args), want, exact=True)
    assert [choice.schedule.kind for choice in choices.values()] == ["tiled"]


def test_the_launches_of_autotuning_are_not_counted():
    with autotuning():
        assert len(check(lambda x, w: (x @ w).relu(), *linear(), target=NVIDIA)) == 1


@pytest.mark.skipif(bool(GPU), reason="it models the CUDA runtime")
def test_a_rank_touches_only_its_own_gpu(monkeypatch):
    """torch's own guards run over a model of the runtime, in which a new thread starts on GPU 0."""
    rank = 3
    state = threading.local()
    touched = set()
    state.device = rank

    def current():
        return getattr(state, "device", 0)

    def index(device=None, *unused, **options):
        return current() if device is None else rank if getattr(device, "type", "") == "cpu" else device.index

    def switch(device):
        state.device = device
        touched.add(device)

    runtime = {
        "_get_device_index": index,
        "current_device": current,
        "current_stream": lambda device=None: SimpleNamespace(device=torch.device("cuda", index(device))),
        "set_device": lambda device: switch(index(device)),
        "set_stream": lambda stream: switch(stream.device.index),
    }
    monkeypatch.setattr(autotune, "_SHORT", 0)
    arguments = setting()
    with mock.patch.multiple(torch.cuda, **runtime), mock.patch.object(torch.Tensor, "is_cuda", True):
        autotune.decide(*arguments, lambda call: touched.add(current()) or 5.0)
    assert touched == {rank}


def test_timings_take_turns_so_that_a_drift_or_a_spike_decides_nothing():
    spec, variant, planned, args = setting()
    schedules = autotune.candidates(spec, variant, planned.schedule)
    order = []
    ticks = itertools.count()

    def clock(call):
        """The GPU speeds up as it wakes, and the best candidate's first turn meets other work."""
        is_best = call.schedule == schedules[1]
        spike = 100 * (is_best and call.schedule not in order)
        order.append(call.schedule)
        return (9 if is_best else 10) * (1 + 0.5 ** (1 + next(ticks) / 2)) + spike

    assert autotune.decide(spec, variant, planned, args, clock).schedule == schedules[1]
    rounds = [order[i : i + len(schedules)] for i in range(0, len(order), len(schedules))]
    assert len(rounds) == clocks._ROUNDS > 2
    assert all(set(turns) == set(schedules) for turns in rounds)
    assert {turns[0] for turns in rounds} == set(schedules)


@pytest.mark.parametrize(("ours", "vendor_wins"), [(10.0, True), (9.9, True), (9.7, False)])
def test_the_vendor_keeps_a_tie_and_so_does_the_file(ours, vendor_wins):
    for clock in ticking(10, ours), None:
        assert (autotune.decide(*setting(), clock).schedule == VENDOR) == vendor_wins


def test_ranks_that_time_side_by_side_end_up_with_the_same_kernel():
    spec, variant, planned, args = setting()
    schedules = autotune.candidates(spec, variant, planned.schedule)
    ours, theirs = (tuning.TuningFile(tuning.default_path()) for _ in range(2))
    slow = ticking(9, 1)
    finished = []

    def while_another_rank_finishes(call):
        if not finished:
            with mock.patch.object(tuning, "store", lambda: theirs):
                finished.append(autotune.decide(spec, variant, planned, args, ticking(9, 8, 2)))
        return slow(call)

    with mock.patch.object(tuning, "store", lambda: ours):
        late = autotune.decide(spec, variant, planned, args, while_another_rank_finishes)
    assert late.schedule == finished[0].schedule == schedules[2]
    assert autotune.decide(spec, variant, planned, args, None).schedule == schedules[2]


def test_a_record_that_dropped_all_of_our_kernels_is_timed_anew():
    spec, variant, planned, args = setting()
    dropped = dict.fromkeys(autotune.candidates(spec, variant, planned.schedule)) | {VENDOR: 5.0}
    tuning.store().put(replace(tuning.key_of(spec, variant), method=clocks.Method.ALONE), dropped)
    assert autotune.decide(spec, variant, planned, args, ticking(5, 1)).schedule == planned.schedule
