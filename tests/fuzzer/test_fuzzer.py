from unittest import mock

import pytest

from tests.fuzzer import __main__ as command
from tests.fuzzer.calls import Call
from tests.fuzzer.check import Case, Setup, Verdict, check, draw, fuzzing
from tests.fuzzer.shrink import shrink
from tests.fuzzer.steps import ROWS, Argument, Step
from torch_mma_backend.passes.graph.effects import Effects

SEEDS = [range(4), *(pytest.param(range(first, first + 12), marks=pytest.mark.slow) for first in (4, 16, 28))]


@pytest.mark.numeric
@pytest.mark.seam
@pytest.mark.no_twin(reason="a share of the steps is autotuned anyway")
@pytest.mark.parametrize("seeds", SEEDS, ids=lambda seeds: f"{seeds[0]} to {seeds[-1]}")
def test_random_steps_agree_with_eager(seeds):
    with fuzzing():
        judged = [command.judge(seed) for seed in seeds]
    assert not [f"{verdict.fault}\n{case}" for outcome, case, verdict in judged if not outcome.startswith("agree")]
    assert any(verdict.launches for _, _, verdict in judged)


def test_a_seed_always_gives_the_same_case():
    assert draw(5) == draw(5) != draw(6)


def test_it_finds_a_write_in_place_that_has_no_proof():
    shapes = {"data1": (ROWS, 16), "weight2": (16, 16), "state3": (24, 16)}
    arguments = tuple(Argument(name, shape, name[:-1]) for name, shape in shapes.items())
    lines = "h4 = (data1 @ weight2).relu()", "out5 = state3[:4].T @ h4", "state3[:4] = h4"
    case = Case(Step(arguments, lines, ("out5",)), Setup(), (Call(0, 4),))
    with fuzzing():
        assert check(case).fault is None
        with mock.patch.multiple(Effects, may_overwrite=lambda *args: True, shares_memory=lambda *args: False):
            assert check(case).fault.startswith("wrong: out5 is off by")


def test_a_failure_shrinks_to_the_lines_that_it_needs():
    def fails_on_a_cat(case):
        return Verdict("wrong: on purpose" if any("torch.cat" in line for line in case.step.lines) else None)

    case = next(case for case in map(draw, range(50)) if fails_on_a_cat(case).fault and len(case.step.lines) > 6)
    small, _ = shrink(case, "wrong: on purpose", fails_on_a_cat)
    assert "torch.cat" in small.step.lines[-1]
    assert len(small.step.lines) <= 4
    assert (small.setup, len(small.calls)) == (Setup(), 1)


def test_the_command_goes_on_after_a_failure_and_prints_the_step(capsys):
    verdicts = [Verdict("wrong: on purpose"), Verdict(launches=1)]
    with mock.patch.object(command, "check", side_effect=verdicts):
        assert command.main(["0", "2", "--no-shrink"])
    printed = capsys.readouterr().out
    assert all(text in printed for text in ("0: FAIL: wrong: on purpose", "def step(", "1: agree"))
