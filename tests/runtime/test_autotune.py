"""Autotuning, with an injected clock. Its kernels are interpreted where there is no GPU."""

import itertools
from unittest import mock

import pytest
import torch

from tests.harness.built import spec_for
from tests.harness.schedules import changed
from tests.programs.regions import product
from tests.support import GPU, NVIDIA, both_vendors, findings, rand
from torch_mma_backend.runtime import autotune, clocks, numeric_check
from torch_mma_backend.runtime.check import Choice
from torch_mma_backend.strategies.vendor import VENDOR

pytestmark = pytest.mark.numeric
BF16 = {"dtype": torch.bfloat16}


def setting(target=NVIDIA, **flags):
    region = product(24, 64, 256, epilogue=("bias", "gelu"))
    spec = spec_for(region, target, interpreted=not GPU, **{"tuned": True, "autotune_vendor": True} | flags)
    (variant,) = spec.plan.variants
    args = rand(24, 256, **BF16), rand(64, 256, **BF16), rand(64, **BF16), rand(24, 64, **BF16)
    return spec, variant, Choice(variant.schedule), args


def ticking(*times):
    """The candidates take these times, in the order in which they are first timed."""
    remaining = itertools.chain(times, itertools.repeat(99.0))
    known = {}

    def clock(call):
        if call.schedule not in known:
            call()
            known[call.schedule] = next(remaining)
        return known[call.schedule]

    return mock.Mock(side_effect=clock)


@pytest.mark.parametrize("vendor_wins", [True, False])
def test_the_faster_is_kept_and_timed_once(vendor_wins):
    spec, variant, planned, args = setting()
    before = [tensor.clone() for tensor in args]
    state = torch.get_rng_state()
    clock = ticking(4 if vendor_wins else 6, 5)
    choices = [autotune.decide(spec, variant, planned, args, clock) for _ in range(2)]
    assert [choice.schedule for choice in choices] == [VENDOR if vendor_wins else variant.schedule] * 2
    assert clock.call_count == (4 + spec.target.arch.has_pdl) * clocks._ROUNDS
    assert "took 5.0 us" in choices[0].notes[-1]
    assert all(map(torch.equal, args, before))
    assert torch.equal(state, torch.get_rng_state())


@both_vendors
def test_max_autotune_times_the_best_few_and_the_default_mode_reuses_the_result(target, capsys):
    spec, variant, planned, args = setting(target, max_autotune=True)
    candidates = autotune.candidates(spec, variant, planned.schedule)
    with mock.patch.dict("os.environ", FORCE_COLOR="1", TERM="xterm"):
        assert autotune.decide(spec, variant, planned, args, ticking(5, 5, 1)).schedule == candidates[2]
    assert "Tuning mma_bf16" in capsys.readouterr().err
    assert (
        any(config.dependent_launch for schedule in candidates for config in schedule.configs)
        == spec.target.arch.has_pdl
    )
    assert autotune.decide(*setting(target), clock=None).schedule == candidates[2]


@pytest.mark.parametrize(
    ("target", "rows", "refinements"),
    [
        ("sm_80", 16, []),
        ("gfx942", 16, []),
        ("sm_90", 16, ["dependent_launch"]),
        ("sm_90", 4096, ["dependent_launch"]),
        ("sm_100", 16, ["dependent_launch"]),
        ("sm_100", 4096, ["warp_specialize", "dependent_launch"]),
    ],
)
def test_the_default_mode_times_the_plans_refinements_among_four_kernels_at_most(target, rows, refinements):
    spec = spec_for(product(rows, 4096, 4096), target)
    (variant,) = spec.plan.variants
    timed = autotune.candidates(spec, variant, variant.schedule)
    refined = [changed(variant.schedule, **{field: True}) for field in refinements]
    assert timed == [variant.schedule, *variant.alternatives[: 1 if len(refined) == 2 else 2], *refined]


def test_stored_timings_never_bring_in_the_vendor_where_it_is_ruled_out():
    assert autotune.decide(*setting(), ticking(1, 5)).schedule == VENDOR
    for flags in {"autotune_vendor": False}, {"tuned": False}:
        spec, variant, planned, args = setting(**flags)
        assert (
            autotune.decide(spec, variant, planned, args, mock.Mock(side_effect=AssertionError)).schedule
            == planned.schedule
        )


@pytest.mark.parametrize("broken", [lambda a, b, c, out: out.fill_(3), mock.Mock(side_effect=RuntimeError("no"))])
def test_a_candidate_that_disagrees_or_fails_is_dropped_with_a_warning(broken):
    build = numeric_check.build
    with (
        mock.patch.object(numeric_check, "build", lambda *args: build(*args) if args[2] == VENDOR else broken),
        pytest.warns(UserWarning, match="dropped tiled"),
    ):
        assert autotune.decide(*setting(), ticking(9, 1)).schedule == VENDOR


def test_with_no_memory_for_autotuning_the_plan_stands():
    spec, variant, planned, args = setting()
    choice = autotune.decide(spec, variant, planned, args, mock.Mock(side_effect=torch.OutOfMemoryError))
    assert choice.schedule == planned.schedule
    assert "memory" in choice.notes[-1]


@pytest.mark.parametrize(
    ("options", "deterministic", "tuned"),
    [({}, False, True), ({}, True, False), ({"batch_invariant": True}, False, False)],
)
def test_determinism_and_batch_invariance_turn_autotuning_off(options, deterministic, tuned):
    torch.use_deterministic_algorithms(deterministic)
    try:
        (found,) = findings(
            torch.mm, rand(8, 64), rand(64, 32), coverage="auto", inductor={"max_autotune": True}, **options
        )
    finally:
        torch.use_deterministic_algorithms(False)
    assert (found.spec.tuned, found.spec.autotune_vendor, found.spec.max_autotune) == (tuned,) * 3
