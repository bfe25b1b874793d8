"""The report on what the backend does with each matmul of a program, and why: `explain` and `what_ran`."""

import contextvars
import hashlib
import os
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from ...backend import read_options
from ...compat import dynamo
from ...options import with_target
from ...runtime import history
from ...runtime.check import compile_soon
from ...runtime.history import Finding
from ..measure import Step
from ..text import Subject, paragraph
from . import page, table
from .comparison import Comparison, count_both
from .counts import Chosen
from .entry import Entry
from .summary import Summary
from .survey import Survey
from .tracing import target_for, trace

_MATMULS = Subject("Matmuls")


class Report:
    """A report, whose `str()` is the answer and then each kernel. `to_dict()` has all, with sources and assembly."""

    def __init__(
        self,
        target: str | None,
        findings: Iterable[Finding],
        *,
        as_run: bool = False,
        compare: Callable[[Chosen], Comparison | str] | None = None,
        subject: Subject = _MATMULS,
        graph_breaks: bool = False,
    ) -> None:
        self.target = target
        self._subject = subject
        self._as_run = as_run
        self._compare = compare
        self._graph_breaks = graph_breaks
        self._entries = [Entry(finding, as_run) for finding in findings]
        for entry in self._entries:
            for variant in entry.spec.plan.variants if entry.spec and not as_run else ():
                compile_soon(entry.spec, variant)
        self._kernels = [kernel for entry in self._entries for kernel in entry.row["kernels"]]

    def to_dict(self) -> dict[str, Any]:
        def of_kind(kind: str) -> list[dict[str, Any]]:
            return [entry.to_dict() for entry in self._entries if entry.finding.kind == kind]

        summary = Summary(self._subject, self._entries)
        return {
            "model": self._subject.model,
            "step": self._subject.step,
            "target": self.target,
            "graph_breaks": self._graph_breaks,
            "flop_share": summary.flop_share,
            "flop_share_includes": summary.share_includes,
            "matmuls": of_kind("matmul"),
            "convolutions": of_kind("convolution"),
            "attention": of_kind("attention"),
        }

    @cached_property
    def _summary(self) -> Summary:
        """Makes the summary only once someone reads the report, since its comparison has Inductor write wrappers."""
        chosen = {
            (entry.spec.region, variant.limits): choice.schedule
            for entry in self._entries
            if entry.spec
            for variant, choice in entry.choices
            if not choice.by_reference
        }
        has_ours = any(entry.spec for entry in self._entries)
        comparison = self._compare(chosen) if self._compare and has_ours else None
        return Summary(self._subject, self._entries, comparison, self._graph_breaks, self._as_run)

    def first_screen(self) -> str:
        """Returns the answer with which `str()` starts, in at most 100 columns."""
        return table.first_screen(self._title, self._summary)

    def to_html(self) -> str:
        """Returns one self-contained page, with the answer, each kernel's source and assembly, and each encoding."""
        return page.render(self._title, self._summary)

    def save_html(self, path: str | os.PathLike[str]) -> None:
        Path(path).write_text(self.to_html(), encoding="utf-8")

    def save_kernels(self, folder: str | os.PathLike[str]) -> list[Path]:
        """Writes each generated file. It needs only torch and Triton, and runs as a script on random inputs."""
        Path(folder).mkdir(parents=True, exist_ok=True)
        paths: dict[str, Path] = {}
        for kernel in self._kernels:
            if (source := kernel["source"]) and source not in paths:
                paths[source] = Path(folder, f"{kernel['name']}_{hashlib.sha256(source.encode()).hexdigest()[:8]}.py")
                paths[source].write_text(source, encoding="utf-8")
        return list(paths.values())

    @property
    def _title(self) -> str:
        what = ": ".join(filter(None, [self._subject.model, self._subject.step]))
        return f"{what} on {self.target}" if self.target else what

    def __str__(self) -> str:
        blocks = self.first_screen(), table.details("Kernels, the largest first", self._summary)
        return "\n\n".join(filter(None, blocks))

    def __repr__(self) -> str:
        return str(self)


class PlanReport(Report):
    """The report on one product. `to_dict()` is its entry."""

    def to_dict(self) -> dict[str, Any]:
        return self._entries[0].to_dict()

    def __str__(self) -> str:
        return f"{table.details(self._title, self._summary)}\n\n{paragraph(self._summary.totals)}"


def what_ran() -> Report:
    """Reports on the graphs that `backend="mma"` has run since `torch.compiler.reset()`, cache hits included.

    Its kernels are those that were called, with the times that autotuning measured.
    """
    return report_on_run(Subject("What ran"))


def report_on_run(
    subject: Subject, compare: Callable[[Chosen], Comparison | str] | None = None, *, graph_breaks: bool = False
) -> Report:
    findings = history.findings()
    targets = dict.fromkeys(finding.spec.chip.name for finding in findings if finding.spec)
    target = ", ".join(targets) or None
    return Report(target, findings, as_run=True, compare=compare, subject=subject, graph_breaks=graph_breaks)


def explain(
    fn: Callable[..., Any],
    *args: Any,
    target: str | None = None,
    dynamic: bool | None = None,
    options: Mapping[str, Any] | None = None,
    **kwargs: Any,
) -> Report:
    """Reports what `torch.compile(fn, backend="mma")` does with the matmuls of `fn(*args, **kwargs)` on `target`.

    Tensors may be on the CPU or the meta device. No kernel runs, and neither does `fn`, unless it has graph
    breaks: then it runs once, eagerly, to reach its later graphs.
    """
    subject = Subject.of(dynamo.uncompiled(fn), "a forward pass")
    return explain_step(Step(fn, args, kwargs), subject, with_target(options, target), dynamic)


def explain_step(
    step: Step, subject: Subject, options: Mapping[str, Any], dynamic: bool | None, *, compares: bool = True
) -> Report:
    ours, patches = read_options(options)
    target, _ = target_for(step, ours)
    survey = Survey(target, ours, patches, step.backward)
    broken = trace(step.fn, step.args, step.kwargs, dynamic, survey.add, target)
    findings = survey.findings()
    context = contextvars.copy_context()  # torch's config lives there, so the comparison sees it as it is now

    def compare(chosen: Chosen) -> Comparison | str:
        """Returns the comparison, or why Inductor can't write its wrapper without the device."""
        try:
            return context.run(count_both, survey.recording, target, patches, ours, step.backward, broken, chosen)
        except (RuntimeError, AssertionError) as error:
            return f"There is no comparison with Inductor. {str(error).strip().partition(chr(10))[0]}"

    return Report(target.name, findings, compare=compare if compares else None, subject=subject, graph_breaks=broken)
