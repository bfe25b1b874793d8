"""What the steps of `gpu-check` have written, and the table that sums it up."""

import json
import platform
import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from ... import __version__
from ...compat import require_triton
from ..bench.summary import speed_up
from ..text import printable
from ..trial import Trial
from .cases import FAMILIES, PLANNED
from .judge import Verdict

CASES_FILE = "cases.jsonl"
BENCH_FILE = "bench.json"
TESTS_FILE = "tests.log"
TABLE_FILE = "summary.md"

_MOST_FAILURES = 20  # that the table lists, of the cases and of the tests
_LONGEST_CELL = 160
_OUTCOMES = "PASSED|FAILED|ERROR|SKIPPED"
# A line of `pytest -v`, and one of pytest-xdist's.
_TEST_LINES = (
    rf"^(?P<test>\S+::.+?) (?P<outcome>{_OUTCOMES})\b",
    rf"^\[gw\d+\] (?:\[ *\d+%\] )?(?P<outcome>{_OUTCOMES}) (?P<test>.+?) *$",
)

Row = tuple[str, str, str]  # what, its result, and details


@dataclass(frozen=True)
class Results:
    cases: dict[tuple[str, str | int], Verdict]  # by name and candidate
    problems: list[dict[str, Any]]  # the benchmark's rows
    tests: dict[str, str]  # each one's outcome

    @staticmethod
    def read(out: Path) -> "Results":
        """Reads the steps' files. A step that has not run, or was cut short, adds what it had got to."""

        def text(name: str) -> str:
            return (out / name).read_text(encoding="utf-8", errors="replace") if (out / name).exists() else ""

        rows = map(json.loads, text(CASES_FILE).splitlines())
        cases = {(row.pop("case"), row.pop("candidate")): Verdict(**row) for row in rows}
        lines = (line for pattern in _TEST_LINES for line in re.finditer(pattern, text(TESTS_FILE), re.MULTILINE))
        tests = {line["test"]: line["outcome"].lower() for line in lines}
        return Results(cases, json.loads(text(BENCH_FILE) or "{}").get("problems", []), tests)

    @property
    def failed_tests(self) -> list[str]:
        return [test for test, outcome in self.tests.items() if outcome in ("failed", "error")]

    @property
    def is_bad(self) -> bool:
        """Says whether anything went wrong, or the time ran out before any case had run."""
        verdicts = self.cases.values()
        is_empty = {verdict.status for verdict in verdicts} == {"not run"}
        has_wrong_problem = any("mma" in problem.get("errors", ()) for problem in self.problems)
        return is_empty or has_wrong_problem or bool(self.failed_tests) or any(verdict.is_bad for verdict in verdicts)

    def table(self, trial: Trial, broken_steps: dict[str, int]) -> str:
        """Sums up in Markdown, for a bug report. `broken_steps` has the exit status of each process that failed."""
        rows = [("Check", "Result", "Details"), *_setting(trial), *self._families(), *map(_timing, self.problems)]
        rows += self._other_cases() + self._tests()
        rows += [(name, "failed", f"exit status {status}") for name, status in broken_steps.items()]
        rows.append(("gpu-check", "FAILED" if self.is_bad or broken_steps else "passed", ""))
        cells = [[_cell(text) for text in row] for row in rows]
        widths = [max(len(row[i]) for row in cells) for i in range(2)] + [len(cells[0][2])]
        cells.insert(1, ["-" * width for width in widths])
        return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in cells)

    def _families(self) -> list[Row]:
        verdicts = {family: self.cases.get((name, PLANNED)) for family, name in FAMILIES.items()}
        return [_case(f"{family}: {FAMILIES[family]}", verdict) for family, verdict in verdicts.items() if verdict]

    def _other_cases(self) -> list[Row]:
        listed = {(name, PLANNED) for name in FAMILIES.values()}
        bad = [(job, verdict) for job, verdict in self.cases.items() if verdict.is_bad and job not in listed]
        rows = [_case(f"{name}, candidate {candidate}", verdict) for (name, candidate), verdict in bad[:_MOST_FAILURES]]
        return [*rows, ("all cases", _counted([verdict.status for verdict in self.cases.values()]), "")]

    def _tests(self) -> list[Row]:
        rows = [("test", self.tests[test], test) for test in self.failed_tests[:_MOST_FAILURES]]
        return [*rows, ("numeric tests", _counted(list(self.tests.values())), "")]


def _setting(trial: Trial) -> list[Row]:
    target = trial.target
    gpu = "none: the interpreter ran"
    if trial.on_gpu:
        gpu = getattr(torch.cuda.get_device_properties(), "name", target.chip)
    runtime = f"ROCm {torch.version.hip}" if torch.version.hip else f"CUDA {torch.version.cuda}"
    return [
        ("GPU", gpu, f"{target.name}, taken for {target.chip} with {target.units} units"),
        ("torch", str(torch.__version__), runtime),
        ("Triton", require_triton(), ""),
        ("torch-mma-backend", __version__, f"Python {platform.python_version()} on {platform.machine()}"),
    ]


def _case(name: str, verdict: Verdict) -> Row:
    error = "" if verdict.error is None else f"{verdict.error:.0%} of the error allowed"
    return name, verdict.status, "; ".join(filter(None, [" ".join(verdict.reached), error, verdict.detail]))


def _timing(problem: dict[str, Any]) -> Row:
    times = problem["times_us"]
    if "mma" not in times:
        return problem["name"], "failed", problem.get("errors", {}).get("mma", "")
    ratio = speed_up(problem)
    others = ", ".join(f"{name} {time:.1f}" for name, time in times.items() if name != "mma")
    ran = next(iter(problem.get("ran", ())), "Inductor's")
    return problem["name"], f"{times['mma']:.1f} us" + (f", {ratio:.2f}x" if ratio else ""), f"{others}; {ran}"


def _counted(outcomes: list[str]) -> str:
    return ", ".join(f"{count} {outcome}" for outcome, count in Counter(outcomes).most_common()) or "not run"


def _cell(text: str) -> str:
    """Escapes an error's words, so that they stay text in Markdown, and in one cell."""
    text = printable(" ".join(text.split()))[:_LONGEST_CELL]
    return re.sub(r"([\\|`<*\[])", r"\\\1", text)
