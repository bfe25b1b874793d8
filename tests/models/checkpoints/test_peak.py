"""Loading holds little more than the checkpoint, by the benchmark's own measure."""

import json

import pytest

from torch_mma_backend.tools.cli import main

pytest.importorskip("transformers")


@pytest.mark.slow
@pytest.mark.full
def test_experts_are_stacked_with_no_second_copy(tmp_path):
    assert main(["bench", "--suite", "loading", "--filter", "experts.load.awq", "--json", str(tmp_path / "out")]) == 0
    (row,) = json.loads((tmp_path / "out").read_text())["problems"]
    assert 0.95 < row["peak_bytes"] / row["checkpoint_bytes"] < 1.3 and row["checkpoint_bytes"] > 1e8


def test_the_suite_runs_alone(capsys):
    assert main(["bench", "--suite", "loading", "small"]) != 0
    assert "runs alone" in capsys.readouterr().err
