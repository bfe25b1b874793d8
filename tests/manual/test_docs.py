"""The manual's examples run, its links lead somewhere, and its table is the data's."""

import re
from pathlib import Path

import pytest

from torch_mma_backend.targets.support import support_rows

ROOT = Path(__file__).parents[2]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]
RECIPES = ROOT / "docs" / "recipes.md"  # test_recipes.py runs these


def examples(text):
    """Blocks marked `py` are fragments."""
    return re.findall(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [page for page in PAGES if examples(page.read_text()) and page != RECIPES], ids=lambda page: page.name
)
@pytest.mark.compilers(loops="optimised")
def test_examples(page, tmp_path, monkeypatch, capsys):
    """A block marked `output` is part of what they print."""
    monkeypatch.chdir(tmp_path)
    exec(compile("\n".join(examples(page.read_text())), page.name, "exec"), {"__name__": "__main__"})
    printed = capsys.readouterr().out
    for block in re.findall(r"^```output\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE):
        assert block in printed, printed


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_source_files_exist(page):
    text = page.read_text()
    assert all((page.parent / link).exists() for link in re.findall(r"\]\(([\w./-]+)\)", text))
    for name in re.findall(r"`([\w/]+\.py)`", text):
        assert [*ROOT.glob(name), *ROOT.glob(f"torch_mma_backend/**/{name}")], name


def test_the_support_table():
    rows = support_rows()
    lines = [f"| {' | '.join(cells)} |" for cells in (rows[0], *(row.values() for row in rows))]
    table = "\n".join([lines[0], "|" + "---|" * len(rows[0]), *lines[1:]])
    assert table in (ROOT / "docs" / "targets.md").read_text(), f"It should read:\n{table}"
