"""The report: what the backend does with each matmul of a program, and why."""

import hashlib
import os
from collections.abc import Callable, Iterable
from functools import cached_property
from pathlib import Path
from typing import Any

from ...runtime import history
from ...runtime.check import compile_soon
from ...runtime.history import Finding
from . import page, table
from .comparison import Comparison
from .entry import Entry
from .summary import Summary


class Report:
    """A report, whose `str()` is the answer and then a table. `to_dict()` has all, with sources and assembly."""

    def __init__(
        self,
        target: str | None,
        findings: Iterable[Finding],
        *,
        as_run: bool = False,
        compare: Callable[[], Comparison | str] | None = None,
    ) -> None:
        self.target = target
        self._compare = compare
        self._entries = [Entry(finding, as_run) for finding in findings]
        for entry in self._entries:
            for variant in entry.spec.plan.variants if entry.spec and not as_run else ():
                compile_soon(entry.spec, variant)
        self._rows = [entry.row for entry in self._entries]

    def to_dict(self) -> dict[str, Any]:
        def of_kind(kind: str) -> list[dict[str, Any]]:
            return [entry.to_dict() for entry in self._entries if entry.finding.kind == kind]

        return {
            "target": self.target,
            "flop_share": Summary(self._entries).flop_share,
            "matmuls": of_kind("matmul"),
            "convolutions": of_kind("convolution"),
            "attention": of_kind("attention"),
        }

    @cached_property
    def _summary(self) -> Summary:
        """Makes the summary only once someone reads the report, since its comparison has Inductor write wrappers."""
        has_ours = any(entry.spec for entry in self._entries)
        return Summary(self._entries, self._compare() if self._compare and has_ours else None)

    def to_html(self) -> str:
        """Returns one self-contained page, with the answer, each kernel's source and assembly, and each encoding."""
        return page.render(self._title, self._summary)

    def save_html(self, path: str | os.PathLike[str]) -> None:
        Path(path).write_text(self.to_html(), encoding="utf-8")

    def save_kernels(self, folder: str | os.PathLike[str]) -> list[Path]:
        """Writes each generated file. It needs only torch and Triton, and runs as a script on random inputs."""
        Path(folder).mkdir(parents=True, exist_ok=True)
        paths: dict[str, Path] = {}
        for kernel in (kernel for row in self._rows for kernel in row["kernels"]):
            if (source := kernel["source"]) and source not in paths:
                paths[source] = Path(folder, f"{kernel['name']}_{hashlib.sha256(source.encode()).hexdigest()[:8]}.py")
                paths[source].write_text(source, encoding="utf-8")
        return list(paths.values())

    @property
    def _title(self) -> str:
        return f"Matmuls on {self.target}" if self.target else "Matmuls"

    def __str__(self) -> str:
        return table.render(self._title, self._summary)

    __repr__ = __str__


class PlanReport(Report):
    """The report on one product. `to_dict()` is its entry."""

    def to_dict(self) -> dict[str, Any]:
        return self._entries[0].to_dict()

    def __str__(self) -> str:
        return f"{table.details(self._title, self._summary)}\n{self._summary.totals}"

    __repr__ = __str__


def what_ran() -> Report:
    """Reports on the graphs that `backend="mma"` has run since `torch.compiler.reset()`, cache hits included.

    Its kernels are those that were called, with the times that autotuning measured.
    """
    findings = history.findings()
    targets = dict.fromkeys(finding.spec.chip.name for finding in findings if finding.spec)
    return Report(", ".join(targets) or None, findings, as_run=True)
