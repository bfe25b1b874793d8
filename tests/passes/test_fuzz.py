import pytest

from tests.passes import fuzz
from tests.support import slow_or_full


@pytest.mark.sampled
@pytest.mark.numeric
@pytest.mark.parametrize(
    "batch", [3, 5, *(pytest.param(i, marks=slow_or_full(i != 16)) for i in (10, 11, 12, 14, 16, 18, 19))]
)
def test_random_programs_agree_with_eager(batch):
    fuzz.check_batch(batch)


def test_the_command_goes_on_after_a_failure_and_prints_the_program(monkeypatch, capsys):
    def check(programs, setup, with_compilers):
        assert all(program.seed != 8 for program in programs)

    monkeypatch.setattr(fuzz, "check", check)
    assert fuzz.main(7, 5)
    printed = capsys.readouterr().out
    assert "def fn(p8_0" in printed
    assert "p7_0" not in printed
    assert "programs 10 to 11 agree" in printed
    assert "1 of 5 programs failed" in printed
