"""`explain`: the report on a program, for any target, with no GPU."""

import contextvars
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch.fx import Graph, GraphModule

from ...backend import compile_with_passes, devices_of
from ...compat import dynamo, inductor
from ...options import KEYS, split_options, with_target
from ...runtime.history import Finding
from ..measure import Step
from .comparison import Comparison, count_both
from .counts import Recording
from .report import Report
from .tracing import resolve_target, trace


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
    return explain_step(Step(fn, args, kwargs), with_target(options, target), dynamic)


def explain_step(step: Step, options: Mapping[str, Any], dynamic: bool | None, *, compares: bool = True) -> Report:
    ours, theirs = split_options(options)
    target = resolve_target(ours)
    patches = inductor.patches_for(None, theirs, KEYS)
    findings: list[Finding] = []
    recording = Recording()

    def record(graph: Graph, found: list[Finding]) -> None:
        findings.extend(found)

    def on_graph(gm: GraphModule, inputs: Sequence[Any]) -> Callable[..., None]:
        on_call = recording.add(gm, inputs)
        targets = dict.fromkeys(devices_of(gm, inputs), target)
        patched = patches | (dynamo.as_on_a_device(gm) if torch.device("meta") in targets else {})
        compile_with_passes(gm, inputs, ours, patched, targets, record, inner_compile=dynamo.passes_only)
        return on_call

    broken = trace(step.fn, step.args, step.kwargs, dynamic, recording.add if step.backward else on_graph)
    if step.backward:
        recording.run_passes(target, patches, ours, record)
    if inductor.needs_native_wrapper(patches):
        findings = [replace(found, claimed=False, reason=inductor.NATIVE_WRAPPER, fused=()) for found in findings]
    count = partial(count_both, recording, target, patches, ours, step.backward, broken)
    # torch's config lives in context variables, so the comparison sees it as it is now, whenever it is made.
    compare = partial(contextvars.copy_context().run, _or_why_not, count)
    return Report(target.name, findings, compare=compare if compares else None)


def _or_why_not(count: Callable[[], Comparison]) -> Comparison | str:
    """Returns the comparison, or why Inductor can't write its wrapper without the device. The report still holds."""
    try:
        return count()
    except (RuntimeError, AssertionError) as error:
        return f"There is no comparison with Inductor. {str(error).strip().partition(chr(10))[0]}"
