"""Decides where a fusion group's kernel ends: which members it writes, for others to go on from.

The products alone are always a choice, and are what Inductor would do. No other cut is taken if the whole graph would
then launch more or move more. `cut_cost.py` counts that, and this file proposes the few cuts that are worth counting.
"""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Set
from dataclasses import dataclass, replace
from typing import Any

import networkx
from torch.fx import Node

from ...ir.dtype import DType
from ...ir.program import Builder, Op, Program
from ...ir.region import Section
from ..graph.nodes import BAND
from .cut_cost import CutCost
from .group import FusionGroup
from .runs import is_reduction

_MAX_STORES = 6


@dataclass(frozen=True)
class Cut:
    kept: list[Node]  # the members that the kernel computes, in the graph's order
    written: list[Node]  # those of them that it writes
    saves: bool  # whether that is faster than writing the products


def choose_cut(group: FusionGroup) -> Cut:
    members, cost = group.members, CutCost(group)
    # Nothing but the product's own kernel can write packed tiles, or reduce the runs within a tile.
    # An update spares a kernel, or the inverse of a permutation.
    special = {node for node, each in members.items() if is_reduction(node) or each.update}
    # Inductor would add up the bands' sums in one loop, and hold them all until then.
    special |= {node for node in members if any(_is_in_later_band(user, node) for user in group.flow.users(node))}
    required = special | {node for node, each in members.items() if any(s.memory.tiles for s in each.stores)}
    cost.wanted |= dict.fromkeys(required)
    cost.loops = [loop for loop in cost.loops if loop.member not in required]
    bare = cost.completed(required)
    cuts = dict.fromkeys(tuple(cost.completed(offered | required)) for offered in _proposals(cost))
    counted = {cut: cost.traffic(list(cut)) for cut in (tuple(bare), *cuts) if _fits(cut) or list(cut) == bare}
    before = counted[tuple(bare)]

    def rank(cut: tuple[Node, ...]) -> tuple[float, int, int]:
        """The fastest cut. Of equals, the one that loads the fewest large side inputs, then the one that fuses most."""
        kept, tile = cost.kept(cut), min(cost.bytes[node] for node, each in members.items() if not each.parents) / 8
        return counted[cut].seconds, sum(cost.bytes[each] > tile for each in cost.side_inputs(kept)), -len(kept)

    if group.scope.settings.options.batch_invariant:
        best = next((cut for cut in cuts if cut in counted), tuple(bare))  # the cost would depend on the rows
    else:
        # The kernels that prepare a band's side inputs serve all the other bands too.
        most = math.inf if BAND in group.anchor.meta else before.launches
        best = min(
            (cut for cut, its in counted.items() if its.launches <= most and its.bytes <= before.bytes), key=rank
        )
    return Cut(cost.kept(best), list(best), counted[best].seconds < before.seconds or bool(special))


def _is_in_later_band(user: Node, node: Node) -> bool:
    return BAND in node.meta and BAND in user.meta and node.meta[BAND] != user.meta[BAND]


def _fits(written: Iterable[Node]) -> bool:
    return sum(not is_reduction(node) for node in written) <= _MAX_STORES


def _proposals(cost: CutCost) -> Iterator[set[Node]]:
    """Sets of members that the kernel might write. There are up to three:

    1. every member that something outside the kernel uses;
    2. those that must end up in memory, and the cheapest from which Inductor can compute what its loops use;
    3. the cheapest from which Inductor can compute both.

    They are proposed for the whole group, and again for its `cheap` members alone: those that need no strided access,
    and no side input that Inductor would have to write for them.
    """
    members = cost.members
    cheap: set[Node] = set()
    for node, member in members.items():
        strided = any(cost.sectors[each] > cost.bytes[each] for each in (node, *member.side_inputs))
        if not member.parents or (
            cheap >= {*member.parents} and not strided and not any(map(cost.is_forced, member.side_inputs))
        ):
            cheap.add(node)
    for allowed in (
        [list(members)] if len(cheap) == len(members) else [list(members), [n for n in members if n in cheap]]
    ):
        while not _fits(_escaping(cost, set(allowed))) and members[allowed[-1]].parents:
            allowed.pop()
        inside = set(allowed)
        yield (escaping := _escaping(cost, inside))
        if len(inside) > 1 and (read := _read_by_loops(cost, inside)):
            wanted = escaping & cost.wanted.keys()
            yield wanted | _minimum_cut(cost, inside, read, wanted)
            if wanted:
                yield _minimum_cut(cost, inside, escaping, set())


def _read_by_loops(cost: CutCost, inside: Set[Node]) -> set[Node]:
    parents = (parent for node, member in cost.members.items() if node not in inside for parent in member.parents)
    return {each for each in (*parents, *(loop.member for loop in cost.loops)) if each in inside}


def _escaping(cost: CutCost, inside: Set[Node]) -> set[Node]:
    return _read_by_loops(cost, inside) | (cost.wanted.keys() & inside)


def _minimum_cut(cost: CutCost, inside: Set[Node], read: Set[Node], written: Set[Node]) -> set[Node]:
    """The cheapest members from which Inductor can compute all of `read`. Those in `written` need only be read.

    Each member is two vertices, and the edge between them costs writing it and reading it back. The other edges are
    unlimited, so they can't be cut. For `(x @ w).float().square().sum(-1)` in bf16, with the bytes of each element:

        kernel -> [mm 2] -> [float 4] -> [square 4] -> Inductor

    The cheapest edge is mm's, so the kernel writes the product and Inductor's reduction does the rest. In
    `(x @ w > 0).any(-1)` the comparison costs 1, so the kernel keeps it.
    """
    network = networkx.DiGraph()
    for node in cost.flow.in_order(inside):
        capacity = round(cost.bytes[node] + (0 if node in written else cost.sectors[node]))
        network.add_edge(f"compute {node.name}", f"write {node.name}", capacity=capacity)
        for source in [f"write {parent.name}" for parent in cost.members[node].parents] or ["kernel"]:
            network.add_edge(source, f"compute {node.name}")
        if node in read:
            network.add_edge(f"write {node.name}", "inductor")
    _, (ours, _) = networkx.minimum_cut(network, "kernel", "inductor")
    return {node for node in inside if f"compute {node.name}" in ours and f"write {node.name}" not in ours}


def section_of(group: FusionGroup, cut: Cut) -> Section:
    stores = [store for node in cut.written for store in group.members[node].stores]
    used = [value for store in stores for value in store.values]
    rounding = group.seeds[0].contraction.types.result
    program, results, merged = fold_sums(*group.builder.finish(used), len(group.seeds), rounding)
    products = tuple(
        replace(each, accumulator=merged[seed.product.accumulator]) for seed in group.seeds for each in seed.products
    )
    places = dict(zip(used, results, strict=True))
    return Section(group.seeds[0].n, products, program, tuple(store.renumbered(places) for store in stores))


def fold_sums(
    program: Program, results: list[int], count: int, rounding: DType
) -> tuple[Program, list[int], list[int]]:
    """Let products that are only added share an accumulator.

    For `a @ b + c @ d`, the epilogue `add(acc0, acc1)` becomes `acc0`, into which both K loops sum. The products are
    then no longer rounded to `rounding` one by one. Returns the new program, the places of `results` in it, and the
    accumulator of each of the `count` products, here [0, 0].
    """
    uses = Counter([*(arg for op in program for arg in op.args), *results])
    merged: list[Any] = list(range(count))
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
