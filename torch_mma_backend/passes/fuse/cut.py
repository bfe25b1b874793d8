"""Decides where a grown section ends: at the cut across which the fewest bytes are written.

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
from ..graph.nodes import consumers, fake, is_born_in_memory, needs_memory
from .group import FusionGroup

_MAX_STORES = 6


def kept_members(group: FusionGroup) -> list[Node]:
    """The members that the kernel computes, in the graph's order."""
    members = group.members
    if all(not member.parents for member in members.values()):
        return list(members)
    kept = _minimum_cut(group)
    while len(escaping(kept)) > _MAX_STORES and members[kept[-1]].parents:
        kept.pop()
    return kept


def _minimum_cut(group: FusionGroup) -> list[Node]:
    # An edge with no capacity can't be cut. A member is kept if its name ends up on the kernel's side.
    network = networkx.DiGraph()
    network.add_node("inductor")
    for node, member in group.members.items():
        outside = [user for user in consumers(node) if user not in group.members]
        if not member.parents or any(map(needs_memory, outside)) or any(memory.tiles for _, memory in member.stores):
            network.add_edge("kernel", node.name + "!")
        network.add_edge(node.name + "!", node.name, capacity=fake(node).element_size())
        if outside:
            network.add_edge(node.name, "inductor")
        for parent in member.parents:
            network.add_edge(parent.name, node.name + "!")
            network.add_edge(node.name + "!", parent.name + "!")
        # A tensor that Inductor would never have written costs as much as one that we write.
        forced = [
            side
            for side in member.side_inputs
            if not is_born_in_memory(side) and not any(map(needs_memory, consumers(side)))
        ]
        if forced:
            network.add_edge(node.name + "!", "inductor", capacity=sum(fake(side).element_size() for side in forced))
    _, (inside, _) = networkx.minimum_cut(network, "kernel", "inductor")
    return sorted(node for node in group.members if node.name + "!" in inside)


def escaping(kept: list[Node]) -> list[Node]:
    inside = set(kept)
    return [node for node in kept if any(user not in inside for user in consumers(node))]


def epilogue_saves(group: FusionGroup, kept: list[Node]) -> bool:
    """Whether fewer bytes cross memory than if the products were written, and Inductor's loops read them back."""
    members, inside = group.members, set(kept)
    if not any(members[node].parents for node in kept):
        return False
    saved = 2 * sum(fake(node).element_size() for node in kept if not members[node].parents)
    tiles = any(access.axes >= {"m", "n"} for side, access in group.loaded() if _is_side(side, group, kept))
    for node in escaping(kept):
        outside = sorted(user for user in consumers(node) if user not in inside)
        loops = [user for user in outside if not needs_memory(user)]
        if tiles and loops and _library_call_between(loops[0], loops[-1]):
            return True  # each of Inductor's kernels would read all the terms again, as of a residual
        written_anyway = members[node].parents and len(loops) < len(outside)
        saved -= fake(node).element_size() * ((not written_anyway) + bool(loops))
    return saved > 0


def _is_side(side: Node, group: FusionGroup, kept: list[Node]) -> bool:
    return any(side in group.members[node].side_inputs for node in kept)


def _library_call_between(first: Node, last: Node) -> bool:
    while first is not last and not needs_memory(first):
        first = first.next
    return first is not last


def section_of(group: FusionGroup, kept: list[Node]) -> Section:
    stores = [store for node in escaping(kept) for store in group.members[node].stores]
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
