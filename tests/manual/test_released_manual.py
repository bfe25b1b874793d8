"""What the manual of version 0.1.0 shows still works."""

import re
import shlex
from pathlib import Path

import pytest

import torch_mma_backend as mma
from tests.manual.test_docs import ROOT, examples
from torch_mma_backend.tools.cli.arguments import make_parser

RELEASED = Path(__file__).with_name("manual-0.1.0.txt").read_text()
PAGES = dict(re.findall(r"^## (\S+\.md)\n(.*?)(?=^## )", RELEASED, re.DOTALL | re.MULTILINE))


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES)
def test_examples(page, tmp_path, monkeypatch):
    released = examples(PAGES[page])
    today = examples((ROOT / page).read_text()) if (ROOT / page).exists() else []
    if released == today[: len(released)]:
        pytest.skip("today's page starts with the same examples, and its own test runs them")
    monkeypatch.chdir(tmp_path)
    exec(compile("\n".join(released), page, "exec"), {"__name__": "__main__"})


@pytest.mark.parametrize("line", re.findall(r"^torch-mma (.*)", RELEASED, re.MULTILINE))
def test_commands_are_understood(line):
    words = shlex.split(line, comments=True)
    assert make_parser().parse_args(words).command == words[0]


def test_public_names_are_functions_and_not_modules():
    """Importing a submodule of the same name would replace one of them."""
    for name in "compare", "enable", "explain", "inductor_options", "intrinsics", "plan", "warm_up", "what_ran":
        assert callable(getattr(mma, name)), name
