"""The regions that may be joined, and how a writer and its reader become one. That runs where the writer did."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace

from torch.fx import Node

from ....analysis.ranges import Sizes, sizes_near
from ....families.back_to_back.layout import link_refusal
from ....ir import guesses
from ....ir.chains import loaded, renamed
from ....ir.region import Region
from ....ir.sizes import typical
from ....ir.verify import verify_region
from ....targets import Target
from ...custom_ops.region import REGION
from ...graph.nodes import example_elements
from ...graph.scope import Scope
from ..form import Claimed, Decisions
from ..regions import FusedRegion

_BY_VALUE = ".value"  # no node's name has a dot


@dataclass(frozen=True)
class Pair:
    """A writer and its reader. Each tensor has its node's name, so that both mean the same by one name."""

    writer: Region
    reader: Region
    private: frozenset[str]  # the writer's outputs that only the reader uses
    finished: frozenset[str]  # those whose last use comes before the reader
    rows: int | None  # over the whole batch, in the call that is being compiled
    target: Target

    def sizes(self, region: Region) -> Sizes:
        """Dynamic rows are taken to be as many as in this call. That adds no guard."""
        sizes = sizes_near(region, guesses.LARGE)
        return sizes if self.rows is None else replace(sizes, m=typical(region.m, self.rows // sizes.batch))

    def with_buffers(self, region: Region) -> Region:
        """`region`, with what the two read from outside and write for others."""
        written = {each.name for each in self.writer.outputs}
        inputs = dict.fromkeys(each for each in (*self.writer.inputs, *self.reader.inputs) if each.name not in written)
        outputs = (each for each in (*self.writer.outputs, *self.reader.outputs) if each.name not in self.private)
        return replace(region, inputs=tuple(inputs), outputs=tuple(outputs))


Rule = Callable[[Pair], tuple[Region, str] | None]  # the region that stands for both, and the reason for it


class Links:
    """By their nodes in the dataflow.

    A bare product that was left to the vendor is one too, as LoRA's second is. Its node is the product itself.
    """

    def __init__(self, scope: Scope, decisions: Decisions) -> None:
        self.flow, self.effects, self.decisions = scope.flow, scope.effects, decisions
        found = {call: each.fused for call, each in decisions.claimed.items()}
        for node, each in decisions.refused.items():
            if each.fused and each.fused.outputs == [node] and not each.fused.fused:
                found[node] = each.fused
        self._links = {
            node: each
            for node, each in found.items()
            if all(needed in self.flow for needed in (node, *each.inputs))
            and not link_refusal(each.region, each.first.target)
        }

    def join_all(self, rule: Rule) -> None:
        """Each region tries the writers of its inputs, the latest first."""
        for reader in self.flow.in_order(self._links):
            writers = {self.flow.producer(each) or each for each in self._links[reader].inputs} & self._links.keys()
            for writer in reversed(self.flow.in_order(writers)):
                if self._join(writer, reader, rule):
                    break

    def _join(self, first: Node, second: Node, rule: Rule) -> bool:
        flow, writer, reader = self.flow, self._links[first], self._links[second]
        if writer.region.types != reader.region.types or reader.region.statistics:
            return False
        needs = [each for each in reader.inputs if each not in writer.outputs]
        hoisted = self.effects.to_hoist(needs, first, {first, second}) if self.effects.may_move(second, first) else None
        if hoisted is None or (joined := rule(self._pair(writer, reader, second))) is None:
            return False
        region, reason = joined
        nodes = {node.name: node for each in (writer, reader) for node in (*each.inputs, *each.outputs)}
        fused = replace(
            writer,
            region=verify_region(_with_telling_names(region)),
            roots=[*writer.roots, *reader.roots],
            inputs=[nodes[each.name.removesuffix(_BY_VALUE)] for each in region.inputs],
            outputs=[nodes[each.name] for each in region.outputs],
            fused=tuple(dict.fromkeys([*writer.fused, *reader.fused])),
            notes=tuple(dict.fromkeys([*writer.notes, *reader.notes])),
            saves=True,
            halved=writer.halved + reader.halved,
        )
        call = flow.add_call(REGION, first, hoisted)
        flow.connect(call, fused.inputs, fused.outputs)
        for node in first, second:
            del self._links[node]
            self.decisions.claimed.pop(node, None)
            self.decisions.refused.pop(node, None)
        self._links[call], self.decisions.claimed[call] = fused, Claimed(fused, reason)
        return True

    def _pair(self, writer: FusedRegion, reader: FusedRegion, second: Node) -> Pair:
        flow, elements = self.flow, example_elements(writer.first.node)
        users = {each.name: set(flow.consumers(each)) for each in writer.outputs}
        return Pair(
            _with_node_names(writer),
            _with_node_names(reader),
            frozenset(name for name in users if users[name] == {second}),
            frozenset(name for name in users if all(flow.place(each) < flow.place(second) for each in users[name])),
            None if elements is None else elements // typical(writer.first.n, 1),
            writer.first.target,
        )


def _with_node_names(fused: FusedRegion) -> Region:
    region, nodes = fused.region, (*fused.inputs, *fused.outputs)
    names = {
        buffer.name: node.name + (_BY_VALUE if buffer.on_host else "")
        for buffer, node in zip(region.buffers, nodes, strict=True)
    }
    return renamed(region, names | {name: f".{name}" for name in region.on_chip})


def _with_telling_names(region: Region) -> Region:
    """As in any region, a and b are operands and c is read by an epilogue."""
    stems = {each.name: "c" for each in region.inputs}
    for stem, side in ("b", 1), ("a", 0):
        stems |= dict.fromkeys(loaded(*(each.operands[side] for each in region.products)), stem)
    stems |= {each.name: "hidden" for each in region.intermediates} | {each.name: "out" for each in region.outputs}
    totals, counts, names = Counter(stems.values()), Counter[str](), {}
    for tensor, stem in stems.items():
        names[tensor] = f"{stem}{counts[stem] if totals[stem] > 1 else ''}"
        counts[stem] += 1
    return renamed(region, names)
