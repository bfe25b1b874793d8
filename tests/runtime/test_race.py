"""The race, with an injected clock. Its kernels are interpreted where there is no GPU."""

import itertools
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.machine_code.built import spec_for
from tests.planning.regions import product
from tests.quantised.test_weight_only import Quantised
from tests.support import AMD, DEVICE, GPU, NVIDIA, assert_same, both_vendors, compiled, findings, rand, whole
from torch_mma_backend.ir.plan import VENDOR
from torch_mma_backend.planning.vendor import vendor_can_run
from torch_mma_backend.runtime import loader, race
from torch_mma_backend.runtime.history import Choice
from torch_mma_backend.runtime.program import program_for

pytestmark = pytest.mark.numeric
BF16 = {"dtype": torch.bfloat16}


def setting(target=NVIDIA, **flags):
    region = product(24, 64, 256, epilogue=("bias", "gelu"))
    spec = spec_for(region, target, interpreted=not GPU, **{"tuned": True, "race_vendor": True} | flags)
    (variant,) = spec.plan.variants
    args = rand(24, 256, **BF16), rand(64, 256, **BF16), rand(64, **BF16), rand(24, 64, **BF16)
    return spec, variant, Choice(variant.schedule), args


def ticking(*times):
    remaining = itertools.chain(times, itertools.repeat(99.0))
    return mock.Mock(side_effect=lambda call: (call(), next(remaining))[1])


@pytest.mark.parametrize("vendor_wins", [True, False])
def test_the_faster_is_kept_and_raced_once(vendor_wins):
    spec, variant, planned, args = setting()
    before, state, clock = [each.clone() for each in args], torch.get_rng_state(), ticking(4 if vendor_wins else 6, 5)
    choices = [race.decide(spec, variant, planned, args, clock) for _ in range(2)]
    assert [choice.schedule for choice in choices] == [VENDOR if vendor_wins else variant.schedule] * 2
    assert clock.call_count == 2
    assert "took 5.0 us" in choices[0].notes[-1]
    assert all(map(torch.equal, args, before))
    assert torch.equal(state, torch.get_rng_state())


@both_vendors
def test_max_autotune_races_the_best_few_and_the_default_mode_reuses_the_result(target, capsys):
    spec, variant, planned, args = setting(target, race_candidates=True)
    field = race.contenders(spec, variant, planned.schedule)
    with mock.patch.dict("os.environ", FORCE_COLOR="1", TERM="xterm"):
        assert race.decide(spec, variant, planned, args, ticking(5, 5, 1)).schedule == field[2]
    assert "Tuning mma_bf16" in capsys.readouterr().err
    assert any(schedule.dependent_launch for schedule in field) == spec.target.arch.has_pdl
    assert race.decide(*setting(target), clock=None).schedule == field[2]


def test_stored_timings_never_bring_in_the_vendor_where_it_is_ruled_out():
    assert race.decide(*setting(), ticking(1, 5)).schedule == VENDOR
    for flags in {"race_vendor": False}, {"tuned": False}:
        spec, variant, planned, args = setting(**flags)
        assert (
            race.decide(spec, variant, planned, args, mock.Mock(side_effect=AssertionError)).schedule
            == planned.schedule
        )


@pytest.mark.parametrize("broken", [lambda a, b, c, out: out.fill_(3), mock.Mock(side_effect=RuntimeError("no"))])
def test_a_candidate_that_disagrees_or_fails_is_dropped_with_a_warning(broken):
    build = race._build
    with (
        mock.patch.object(race, "_build", lambda *args: build(*args) if args[2] == VENDOR else broken),
        pytest.warns(UserWarning, match="dropped tiled"),
    ):
        assert race.decide(*setting(), ticking(9, 1)).schedule == VENDOR


def test_with_no_memory_for_a_race_the_plan_stands():
    spec, variant, planned, args = setting()
    choice = race.decide(spec, variant, planned, args, mock.Mock(side_effect=torch.OutOfMemoryError))
    assert choice.schedule == planned.schedule
    assert "memory" in choice.notes[-1]


@pytest.mark.parametrize(
    ("options", "deterministic", "races"),
    [({}, False, True), ({}, True, False), ({"batch_invariant": True}, False, False)],
)
def test_determinism_and_batch_invariance_turn_racing_off(options, deterministic, races):
    torch.use_deterministic_algorithms(deterministic)
    try:
        (found,) = findings(
            torch.mm, rand(8, 64), rand(64, 32), coverage="auto", inductor={"max_autotune": True}, **options
        )
    finally:
        torch.use_deterministic_algorithms(False)
    assert (found.spec.tuned, found.spec.race_vendor, found.spec.race_candidates) == (races,) * 3


def siblings():
    def fn(x, q, k, bias):
        return F.linear(x, q, bias), F.linear(x, k)

    return fn, whole(2, 9, 40), whole(24, 40), whole(17, 40), whole(24)


def gated():
    return (
        lambda x, w, y, v: (lambda g, u: g.relu() * u + (x @ v + y @ v))(*(x @ w).chunk(2, -1)),
        whole(9, 16),
        whole(16, 24),
        whole(9, 16),
        whole(16, 12),
    )


def batched():
    return (
        lambda c, a, b: (torch.baddbmm(c, a, b), torch.bmm(a * 2, b).tanh()),
        whole(3, 1, 7),
        whole(3, 5, 8),
        whole(3, 8, 7),
    )


def gathered():
    return (
        lambda table, rows, w: table[rows] @ w.half().float(),
        whole(9, 16),
        whole(30, dtype=torch.int64),
        whole(16, 8),
    )


def patches():
    return lambda x, w: F.conv2d(x, w, stride=4), whole(2, 3, 8, 12), whole(10, 3, 4, 4)


def int4():
    return Quantised("int4, group, zero", 128, torch.float32), whole(5, 128)


def linear():
    return nn.Sequential(nn.Linear(40, 24), nn.ReLU()).to(DEVICE), whole(5, 40)


def int8():
    return lambda a, b: torch._int_mm(a, b.T) * 0.5, *whole(2, 24, 32, dtype=torch.int8)


@pytest.mark.parametrize(
    ("case", "tiling"),
    [
        *((case, "auto") for case in (siblings, gated, batched, gathered, patches, int4, int8)),
        (int4, "weights"),
        (linear, "weights"),
        (linear, "full"),
    ],
)
def test_the_vendor_computes_every_kind_of_region(case, tiling):
    fn, *args = case()
    ran = []

    def vendor(text):
        spec = loader.codec.loads(loader.Spec, text)
        ran.append(vendor_can_run(spec.region))
        return program_for(spec, spec.plan.variants[0], VENDOR).launch(VENDOR)

    with torch.no_grad(), mock.patch.object(loader, "load", vendor):
        # A wrapper of its own, since one that another test has loaded would keep its kernels.
        assert_same(
            compiled(fn, AMD, data_tiling=tiling, coverage="all", inductor={"max_autotune_gemm": True})(*args),
            fn(*args),
        )
    assert set(ran) == {True}
