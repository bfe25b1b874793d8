"""The findings of a `nested_compile_region`, whose body goes through the passes once, before its callers."""

from dataclasses import replace

from torch.fx import Graph, Node

from ...compat import graph as ops
from ...runtime.history import Finding
from .origin import module_of

_FINDINGS, _FIRST_CALL = "mma_findings", "mma_first_call"


def keep(graph: Graph, findings: list[Finding]) -> None:
    """For the graph's callers, if it has any."""
    graph.output_node().meta.setdefault(_FINDINGS, findings)


def findings_of_call(node: Node) -> list[Finding]:
    """The body's, under the name of the module that makes this call."""
    if (body := ops.nested_region(node)) is None:
        return []
    kept, caller = body.graph.output_node().meta, module_of(node)
    _, first = kept.setdefault(_FIRST_CALL, (node.name, caller))

    def moved(module: str) -> str:
        return caller + module.removeprefix(first) if first and f"{module}.".startswith(f"{first}.") else module

    return [replace(each, modules=tuple(map(moved, each.modules))) for each in kept.get(_FINDINGS, ())]


def is_first_call(node: Node) -> bool:
    """Whether the node makes the call that its body has already recorded."""
    body = ops.nested_region(node)
    return body is not None and body.graph.output_node().meta[_FIRST_CALL][0] == node.name
