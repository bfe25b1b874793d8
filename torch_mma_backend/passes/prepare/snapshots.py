"""Keeps apart the tensors that the program has apart, so that changing one changes no other.

    cache[i] = a;  before = cache.clone();  cache[j] = b;  return before

Inductor drops the clone, makes the first write in place, and returns the cache, which the second write has changed.
So whatever would be read after its memory has changed gets a snapshot, which is a copy that Inductor keeps.
"""

from typing import Any

import torch
from torch.fx import Graph, Node

from ..custom_ops.region import SNAPSHOT
from ..graph.dataflow import Dataflow
from ..graph.edits import call_beside
from ..graph.effects import Effects, is_write_back, update_source
from ..graph.nodes import fake, is_backward, is_input
from ..graph.views import alias_source, lineage, storage_owner, view_source

_OWNERS = "mma_owners"  # in the output's meta, between the two functions


def name_changed_inputs(graph: Graph) -> None:
    """Where the program means a changed input itself, use the `copy_` that writes it. Any other use means a value.

    Autograd spells `return cache[0]` as a view of the cache's new value, and likewise what it saves of the cache. Once
    Inductor has dropped the clone, `return cache.clone()[0]` is spelled in the same way, so this runs before that.
    """
    write_backs: dict[Node, Node] = {}  # by the input, and by its new value
    for node in filter(is_write_back, graph.nodes):
        changed = node.all_input_nodes[0]
        if changed in write_backs:
            node.update_arg(0, write_backs[changed])  # the backward pass changes it too
        else:
            write_backs |= dict.fromkeys(node.all_input_nodes, node)
    if not write_backs:
        return

    def source_of(view: Node) -> Node | None:
        return None if view in write_backs or is_write_back(view) else view_source(view)

    backward = [node for node in graph.nodes if is_backward(node) and node.op == "call_function"]
    for user in *(node for node in backward if not view_source(node)), graph.output_node():
        for tensor in user.all_input_nodes:
            views = lineage(tensor, source_of)
            if (write_back := write_backs.get(views[-1])) is None:
                continue
            if user.op != "output":
                if not update_source(views[-1]) or views[-1] > backward[0]:
                    continue  # the old value, or a new one in memory of its own
                backward[0].prepend(write_back)
            _redirect(user, views, write_back)


def keep_snapshots(graph: Graph) -> None:
    flow = Dataflow(graph)
    snapshots: dict[Node, Node] = {}
    for tensor, user, writer, is_operand in list(Effects(flow).exposures()):
        aliases = [tensor]
        while flow.place(aliases[-1]) > flow.place(writer) and (source := alias_source(aliases[-1])):
            aliases.append(source)
        if (kept := aliases[-1]) not in snapshots or snapshots[kept] > writer:
            # As early as its stream is known, so that a kernel which starts before the writer can stand for that.
            with graph.inserting_before(writer if is_input(kept) else kept.next):
                snapshots[kept] = call_beside(writer if is_input(kept) else kept, SNAPSHOT, kept)
        destination = user.args[0]
        _redirect(user, aliases, snapshots[kept])
        if is_operand:
            user.update_arg(0, destination)


def _redirect(user: Node, aliases: list[Node], replacement: Node) -> None:
    """Make `aliases` anew from `replacement`. The user takes the first of them, and each is made from the next."""
    for alias, source in zip(aliases[-2::-1], aliases[::-1], strict=False):
        with user.graph.inserting_before(user):
            copy = user.graph.node_copy(alias)
        copy.replace_input_with(source, replacement)
        replacement = copy
    user.replace_input_with(aliases[0], replacement)


def note_results(graph: Graph) -> None:
    """Note whose memory each result has, before Inductor's passes."""
    graph.output_node().meta[_OWNERS] = [result and storage_owner(result) for result in results_of(graph)]


def separate_results(graph: Graph) -> None:
    """Snapshot each result that has come to share an input's memory, or another result's.

    Inductor's passes on the joint graph return `x` itself for `x * 1`, and one tensor for `h.clone(), h.clone()`.
    """
    output = graph.output_node()
    inputs = graph.find_nodes(op="placeholder")
    holders = {node: node for node in inputs}  # for each owner, the earlier owner that it stands for
    for position, (before, result) in enumerate(zip(output.meta.pop(_OWNERS, ()), results_of(graph), strict=False)):
        if before and result and holders.setdefault(storage_owner(result), before) is not before:
            outputs: Any = output.args[0]
            with graph.inserting_after(inputs[-1] if result.op == "placeholder" else result):
                snapshot = call_beside(result, SNAPSHOT, result)
            output.update_arg(0, (*outputs[:position], snapshot, *outputs[position + 1 :]))


def results_of(graph: Graph) -> list[Node | None]:
    """Return the graph's outputs, with None for each that is not a tensor of the forward pass."""
    outputs = graph.output_node().args[0]
    return [
        output if isinstance(output, Node) and torch.is_tensor(fake(output)) and not is_backward(output) else None
        for output in (outputs if isinstance(outputs, list | tuple) else ())
    ]
