"""Decides where a fusion group's kernel ends: at the cut across which the fewest bytes are written.

What a library call or the caller needs has to be written by someone, so the kernel goes that far. What only
Inductor's own loops need, such as the square before a norm, they can compute as cheaply as we can.
"""

from collections import Counter
from dataclasses import replace
from typing import Any

import networkx
from torch.fx import Node

from ...ir.program import Builder, Op, Program
from ...ir.region import Section, Store
from ..graph.nodes import fake, needs_memory
from .group import FusionGroup

_MAX_STORES = 6


def kept_members(group: FusionGroup) -> list[Node]:
    """The members that the kernel computes, in the graph's order."""
    members = group.members
    if all(not member.parents for member in members.values()):
        return list(members)
    kept = _minimum_cut(group)
    while len(escaping(group, kept)) > _MAX_STORES and members[kept[-1]].parents:
        kept.pop()
    return kept


def _minimum_cut(group: FusionGroup) -> list[Node]:
    """The members on the kernel's side of the cheapest cut between the kernel and Inductor.

    Each member is two vertices, "computed" and "written", and the edge between them costs its bytes for each element.
    The other edges have no capacity, so they can't be cut. For `(x @ w).float().square().sum(-1)` in bf16:

        kernel -> [mm 2] -> [float 4] -> [square 4] -> Inductor

    The cheapest edge is mm's, so the kernel writes the product and Inductor's reduction does the rest. In
    `(x @ w > 0).any(-1)` the comparison costs 1, so the kernel keeps it.
    """
    network, flow = networkx.DiGraph(), group.flow
    network.add_node("inductor")
    for node, member in group.members.items():
        computed, written = f"compute {node.name}", f"write {node.name}"
        outside = [user for user in flow.consumers(node) if user not in group.members]
        if not member.parents or any(map(needs_memory, outside)) or any(memory.tiles for _, memory in member.stores):
            network.add_edge("kernel", computed)
        network.add_edge(computed, written, capacity=fake(node).element_size())
        if outside:
            network.add_edge(written, "inductor")
        for parent in member.parents:
            network.add_edge(f"write {parent.name}", computed)  # if Inductor computes it, its parents are written
            network.add_edge(computed, f"compute {parent.name}")  # if the kernel does, it computes them too
        # A tensor that Inductor would never have written costs as much as one that we write.
        forced = [each for each in member.side_inputs if not flow.is_born_in_memory(each) and not flow.is_written(each)]
        if forced:
            network.add_edge(computed, "inductor", capacity=sum(fake(each).element_size() for each in forced))
    _, (inside, _) = networkx.minimum_cut(network, "kernel", "inductor")
    return flow.in_order(node for node in group.members if f"compute {node.name}" in inside)


def escaping(group: FusionGroup, kept: list[Node]) -> list[Node]:
    """The kept members that something else uses, and that the kernel therefore writes."""
    inside = set(kept)
    return [node for node in kept if any(user not in inside for user in group.flow.consumers(node))]


def epilogue_saves(group: FusionGroup, kept: list[Node]) -> bool:
    """Whether fewer bytes cross memory than if the products were written, and Inductor's loops read them back."""
    members, flow, inside = group.members, group.flow, set(kept)
    if not any(members[node].parents for node in kept):
        return False
    saved = 2 * sum(fake(node).element_size() for node in kept if not members[node].parents)
    side_inputs = {each for node in kept for each in members[node].side_inputs}
    loads_tiles = any(access.axes >= {"m", "n"} for node, access in group.loaded() if node in side_inputs)
    for node in escaping(group, kept):
        outside = flow.in_order(user for user in flow.consumers(node) if user not in inside)
        loops = [user for user in outside if not needs_memory(user)]
        if loads_tiles and loops and any(map(needs_memory, flow.between(loops[0], loops[-1]))):
            return True  # a library call parts Inductor's loops, and each would read all the terms, as of a residual
        written_anyway = members[node].parents and len(loops) < len(outside)
        if not written_anyway:
            saved -= fake(node).element_size()
        if loops:
            saved -= fake(node).element_size()  # they read it back
    return saved > 0


def section_of(group: FusionGroup, kept: list[Node]) -> Section:
    stores = [store for node in escaping(group, kept) for store in group.members[node].stores]
    program, results = group.builder.finish([result for result, _ in stores])
    program, results, merged = _fold_sums(program, results, group)
    products = tuple(replace(seed.product, accumulator=merged[seed.product.accumulator]) for seed in group.seeds)
    written = tuple(Store(result, memory) for result, (_, memory) in zip(results, stores, strict=True))
    return Section(group.seeds[0].n, products, program, written)


def _fold_sums(program: Program, results: list[int], group: FusionGroup) -> tuple[Program, list[int], list[int]]:
    """Let products that are only added share an accumulator. Also returns each product's accumulator."""
    uses = Counter([*(arg for op in program for arg in op.args), *results])
    rounding = group.seeds[0].contraction.types.result
    merged: list[Any] = list(range(len(group.seeds)))
    builder, values = Builder(), []
    bare: dict[int, Op] = {}  # a value with one use that is just a product, perhaps rounded
    for i, op in enumerate(program):
        source = op if op.kind == "product" else None
        if op.kind == "cast" and op.args[0] in bare and op.dtype in (rounding, bare[op.args[0]].dtype):
            source = bare[op.args[0]]
        if op.kind == "add" and all(arg in bare for arg in op.args) and op.dtype is bare[op.args[0]].dtype:
            source, other = (bare[arg] for arg in op.args)
            merged = [source.index if each == other.index else each for each in merged]
            values.append(builder.add(source))
        else:
            values.append(builder.add(replace(op, args=tuple(values[arg] for arg in op.args))))
        if source and uses[i] == 1:
            bare[i] = source
    program, results = builder.finish([values[result] for result in results])
    return program, results, merged
