"""Sizes that are too large for `plan` and the commands."""

import pytest

import torch_mma_backend as mma
from torch_mma_backend.tools.cli import main


@pytest.mark.parametrize(
    "sizes",
    [(10**400, 8, 8), (8, 10**5000, 8), (8, 8, -(10**5000)), (0, 0, 2**63), (2**32, 2**31, 1), (None, 2**40, 2**40)],
    ids=range(6),
)
def test_plan_refuses_what_64_bit_offsets_cannot_reach(sizes):
    with pytest.raises(mma.OptionError, match=r"2\*\*63") as error:
        mma.plan(*sizes, "float16", "sm_90")
    assert len(str(error.value)) < 200


@pytest.mark.parametrize("digits", [20, 400, 5000])
@pytest.mark.parametrize(
    "words",
    ["plan 8 {} 8", "explain m --batch {}", "run m --length {}", "bench --seconds {}", "gpu-check --seconds {}"],
)
def test_a_long_number_is_one_short_line(words, digits, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(words.format("9" * digits).split())
    line = capsys.readouterr().err.splitlines()[-1]
    assert "is too large" in line
    assert len(line) < 200


def test_a_long_number_in_an_option(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["plan", "8", "8", "8", "-o", "mma.candidate=" + "9" * 5000])
    assert "too many digits" in capsys.readouterr().err


@pytest.mark.parametrize("words", [f"plan {2**40} {2**40} 1", f"explain m --batch {2**30} --length {2**30}"])
def test_a_large_product_is_one_line(words, capsys):
    assert main([*words.split(), "--target", "sm_90"]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert "is too large" in line
