"""The README's figures are those that `python -m benchmarks.jobs` gives, as are their rows in the manual."""

from pathlib import Path

import pytest

from tests.support import GPU

ROOT = Path(__file__).parents[2]
FIGURES = "Launches", "MB moved", "Peak MB"
# The job behind each row of the README's table, in order.
JOBS = (
    "decode, Llama 8B, 1 x 512",
    "decode, Llama 8B, 16 x 4,096",
    "prefill, gpt-oss-20b, full, 1 x 4,096",
    "train, Llama 1B, 8 x 2,048, loss_only",
)


def headlines():
    table = (ROOT / "README.md").read_text().partition("| Job | Figure |")[2].partition("\n\n")[0]
    return [line.strip("| ").split(" | ")[1:] for line in table.splitlines()[2:]]


@pytest.mark.slow
@pytest.mark.full
@pytest.mark.skipif(bool(GPU), reason="it stands in for a GPU")
@pytest.mark.parametrize("name", JOBS)
def test_a_headline_is_its_jobs_figure(name):
    pytest.importorskip("transformers")
    from benchmarks import jobs

    figure, *stated = dict(zip(JOBS, headlines(), strict=True))[name]
    (row,) = (row for row in jobs.ROWS if row.name == name)
    cells = jobs.cells(row)
    start = 2 * FIGURES.index(figure)
    assert cells[start : start + 2] == stated
    assert f"| {' | '.join([name, *cells])} |" in (ROOT / "docs" / "performance.md").read_text()
