"""`explain`: the report on a program, for any target, with no GPU."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch.fx import Graph, GraphModule

from ..backend import compile_with_passes, devices_of
from ..compat import dynamo, inductor
from ..options import KEYS, split_options, with_target
from ..runtime.history import Finding
from .report import Report
from .tracing import resolve_target


class _Traced(Exception):
    """The whole program was one graph, so there is no need to run it."""


def explain(
    fn: Callable[..., Any],
    *args: Any,
    target: str | None = None,
    dynamic: bool | None = None,
    options: Mapping[str, Any] | None = None,
    **kwargs: Any,
) -> Report:
    """What `torch.compile(fn, backend="mma")` does with the matmuls of `fn(*args, **kwargs)` on `target`.

    Tensors may be on the CPU or the meta device. No kernel runs, and neither does `fn`, unless it has graph
    breaks: then it runs once, eagerly, to reach its later graphs.
    """
    ours, theirs = split_options(with_target(options, target))
    chosen, patches = resolve_target(ours), inductor.patches_for(None, theirs, KEYS)
    findings: list[Finding] = []
    broken: list[bool] = []

    def record(graph: Graph, found: list[Finding]) -> None:
        findings.extend(found)

    def trace(gm: GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        broken.append(dynamo.ends_in_break(gm))
        targets = dict.fromkeys(devices_of(gm, inputs), chosen)
        patched = patches | (dynamo.as_on_a_device(gm) if torch.device("meta") in targets else {})
        run = compile_with_passes(gm, inputs, ours, patched, targets, record, inner_compile=dynamo.passes_only)
        return run if any(broken) else _stop

    def entry(*args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            broken.append(True)
        return inner(*args, **kwargs)

    inner = dynamo.uncompiled(fn)
    with dynamo.uncached(), torch.random.fork_rng(devices=[]), suppress(_Traced):
        torch.compile(dynamo.fresh_copy(entry), backend=trace, dynamic=dynamic)(*args, **kwargs)
    if inductor.needs_native_wrapper(patches):
        findings = [replace(each, claimed=False, reason=inductor.NATIVE_WRAPPER, fused=()) for each in findings]
    return Report(chosen.name, findings)


def _stop(*args: Any) -> None:
    raise _Traced
