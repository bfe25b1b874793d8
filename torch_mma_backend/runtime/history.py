"""Records what became of each matmul, in the graphs that have run in this process."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, replace

from ..ir import Size, codec
from .spec import Spec


@dataclass(frozen=True)
class Finding:
    """What the passes did with one launch's worth of matmuls, or why they left one alone."""

    op: str
    batch: Size
    m: Size
    n: Size
    k: Size
    dtype: str
    claimed: bool
    reason: str
    modules: tuple[str, ...] = ()
    fused: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    spec: Spec | None = None
    kind: str = "matmul"  # or "convolution" or "attention", which we never take, and report beside the matmuls
    is_gradient: bool = False
    products: int = 1  # as the program has them, however the kernel cuts or pairs their columns


_graphs: dict[str, None] = {}
note = _graphs.setdefault  # a compiled graph passes its `summary` on each call, so this has to be quick
forget = _graphs.clear


def summary(findings: Iterable[Finding], calls: Iterable[str] = ()) -> str:
    """Returns a graph's findings as a line for its wrapper to carry into other processes. Equal layers share a spec.

    The names of its `calls` of nested graphs tell it from one of those that has the same findings.
    """
    specs: dict[Spec | None, int] = {}
    rows = [(codec.to_data(replace(found, spec=None)), specs.setdefault(found.spec, len(specs))) for found in findings]
    return json.dumps([rows, list(map(codec.to_data, specs)), list(calls)], separators=(",", ":"))


def findings() -> list[Finding]:
    """Returns the findings of every graph that has run, in order."""
    found = []
    for rows, data, _ in (json.loads(line) for text in list(_graphs) for line in text.splitlines()):
        specs = [codec.from_data(Spec, spec) for spec in data]
        found += [replace(codec.from_data(Finding, row), spec=specs[index]) for row, index in rows]
    return found
