"""A tuning file that the first release wrote: it opens whole, and its winners still run."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from tests.runtime.tuned_programs import PROGRAMS, example
from tests.support import GPU, check, findings, whole
from torch_mma_backend.runtime import autotune, tuning
from torch_mma_backend.runtime.check import Choice

RELEASED = Path(__file__).with_name("tuning_released.json")
pytestmark = pytest.mark.skipif(bool(GPU), reason="its records are for the catalogue's chips")


@pytest.fixture(autouse=True)
def as_the_users_file(monkeypatch):
    monkeypatch.setattr(tuning, "require_triton", lambda: "3.8.0")
    tuning.default_path().write_bytes(RELEASED.read_bytes())


def winner(spec, variant):
    times = tuning.read(RELEASED)[
        replace(tuning.key_of(spec, variant), problem=tuning.migration.problem_name(spec.region, variant.limits))
    ]
    return min(times, key=times.get)


def test_it_opens_whole():
    written = json.loads(RELEASED.read_text())["records"]
    assert [len(times) for times in tuning.read(RELEASED).values()] == [len(record["times"]) for record in written]


@pytest.mark.parametrize("target", ["sm_90", pytest.param("gfx942", marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", PROGRAMS)
def test_each_winner_is_chosen_with_no_timing(name, target):
    fn, args = example(name, lambda *shape, dtype: torch.empty(shape, dtype=dtype, device="meta"))
    (found,) = findings(fn, *args, target=target, coverage="all" if name == "prefill" else "auto")
    winners = {min(times, key=times.get) for times in tuning.read(RELEASED).values()}
    for variant in found.spec.plan.variants:
        choice = autotune.decide(found.spec, variant, Choice(variant.schedule), (), None)
        assert choice.schedule in winners and "took 1.0 us" in choice.notes[-1], variant.limits


@pytest.mark.numeric
@pytest.mark.parametrize(("name", "target"), [("swiglu", "gfx942"), ("int8 weights", "sm_90"), ("long K", "sm_90")])
def test_a_winner_runs(name, target):
    fn, args = example(name, lambda *shape, dtype: whole(*shape, dtype=dtype, low=-1, high=1))
    (found,) = findings(fn, *args, target=target)
    (kernel,) = check(fn, *args, target=target)
    assert kernel.context.config == winner(found.spec, found.spec.plan.variants[0]).config
