"""Inductor's passes over collectives, which run after ours and look for matmuls."""

from typing import Any, NamedTuple

import torch
from torch._inductor import config
from torch.fx import Graph, GraphModule, Node

# These count a matmul as the work that hides a collective, or rewrite one beside it. torch 2.11 has only the first.
_READING_EVERY_MATMUL = "enable_overlap_scheduling", "enable_low_contention_collectives", "allow_comms_decompositions"


class AsyncTp(NamedTuple):
    """What async tensor parallelism would take from a graph."""

    matmuls: set[Node]
    replaced: set[Node]  # the collectives, and the views and `cat`s between them and the matmuls


def has_collectives(graph: Graph) -> bool:
    wait = getattr(torch.ops._c10d_functional, "wait_tensor", None)
    return wait is not None and bool(graph.find_nodes(op="call_function", target=wait.default))


def option_needing_every_matmul(graph: Graph) -> str | None:
    """Name an option in force whose pass would not know a region of ours for a matmul, if the graph concerns it."""
    names = (name for name in _READING_EVERY_MATMUL if getattr(config.aten_distributed_optimizations, name, False))
    return next(names, None) if has_collectives(graph) else None


def runs_async_tp(graph: Graph) -> bool:
    return bool(config._micro_pipeline_tp) and has_collectives(graph)


def rehearse_async_tp(graph: Graph, weights: dict[Node, int]) -> AsyncTp:
    """Run Inductor's own pass on a copy of the graph, after those that prepare its patterns, and see what it takes.

    `weights` gives the position of each matmul's right operand. That identifies an `addmm` whose `mm` is a new node.
    """
    from torch._inductor.fx_passes import post_grad
    from torch._inductor.fx_passes.micro_pipeline_tp import micro_pipeline_tp_pass

    copy = Graph()
    twins: dict[Node, Any] = {}
    copy.output(copy.graph_copy(graph, twins))
    assert graph.owning_module
    module = GraphModule(graph.owning_module, copy)
    if config.pattern_matcher:
        post_grad.remove_noop_ops(copy)
        post_grad.remove_assert_ops(copy)
    right = {node: twins[node].args[position] for node, position in weights.items()}
    for patterns in post_grad.pass_patterns if config.pattern_matcher else ():
        patterns.apply(module)
    before = set(copy.nodes)
    micro_pipeline_tp_pass(copy)
    after = set(copy.nodes)
    operands = {operand for fused in after - before for operand in fused.all_input_nodes}
    matmuls = {node for node in weights if twins[node] not in after and right[node] in operands}
    gone = before - after
    return AsyncTp(matmuls, {node for node, twin in twins.items() if twin in gone})
