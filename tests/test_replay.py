"""The replay tells a change of source from a change of machine code."""

import copy

import pytest

from tests import replay


@pytest.fixture(scope="module")
def recorded():
    ranges = replay.record("gpu-check:gemv", ["gfx942"])
    return dict([next(iter(ranges.items()))])


def kinds_after(recorded, change):
    after = copy.deepcopy(recorded)
    (candidates,) = after.values()
    change(candidates, candidates[replay._planned(candidates)]["kernels"][0])
    return {kind for kind, _, _ in replay.compare(recorded, after)}


def rewriting(old, new):
    def change(candidates, kernel):
        assert old in kernel["source"]
        kernel["source"] = kernel["source"].replace(old, new)

    return change


def test_another_name_leaves_the_machine_code_as_it_is(recorded):
    assert kinds_after(recorded, rewriting("acc", "sums")) == {"same source", "same machine code"}


def test_another_instruction_shows(recorded):
    assert "other machine code" in kinds_after(recorded, rewriting("tl.sum(", "tl.max("))


def test_another_plan_shows(recorded):
    assert "other plan" in kinds_after(recorded, lambda candidates, kernel: candidates.pop(replay._planned(candidates)))
