"""Joins a region to the one that writes its left operand, where the rows can stay on chip and that pays.

It goes through the regions in order, so a chain grows by one region at a time. The chain runs where its first region
did. An intermediate that anything else reads, as a backward pass does, is stored as well.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from torch.fx import Node

from ...ir.chains import forwarding_problems, loaded, renamed
from ...ir.indexing import Access, spread
from ...ir.plan import Sizes
from ...ir.program import Memory
from ...ir.region import Buffer, Region
from ...ir.sizes import typical
from ...ir.verify import verify_region
from ...planning.chains.layout import link_refusal, refusal
from ...planning.chains.planner import chain_pays
from ...planning.ranges import LARGE, sizes_near
from ..custom_ops.region import REGION
from ..graph.nodes import example_elements
from ..graph.scope import Scope
from .form import Claimed, Decisions
from .regions import FusedRegion


def form_chains(scope: Scope, decisions: Decisions) -> None:
    options = scope.settings.options
    if options.batch_invariant or not options.cross_region:
        return  # the number of rows decides what is chained, and with that the order of summation
    chainer = _Chainer(scope, decisions)
    for node in scope.flow.in_order(chainer.links):
        chainer.extend(node)


class _Chainer:
    """`links` are the regions that could be chained, by their nodes in the dataflow.

    A plain product that was left to the vendor is one too, as LoRA's second is. Its node is the product itself.
    """

    def __init__(self, scope: Scope, decisions: Decisions) -> None:
        self.flow, self.decisions = scope.flow, decisions
        found = {call: each.fused for call, each in decisions.claimed.items()}
        for node, each in decisions.refused.items():
            if each.fused and each.fused.outputs == [node] and not each.fused.fused:
                found[node] = each.fused
        self.links = {
            node: each
            for node, each in found.items()
            if all(needed in self.flow for needed in (node, *each.inputs))
            and not link_refusal(each.region, each.first.target)
        }

    def extend(self, node: Node) -> None:
        """Try the writers of the region's left operands, the latest first."""
        reader = self.links[node]
        operands = loaded(*(each.lhs for each in reader.region.products))
        sources = (
            each for each, buffer in zip(reader.inputs, reader.region.inputs, strict=True) if buffer.name in operands
        )
        writers = {self.flow.producer(each) or each for each in sources} & self.links.keys()
        for writer in reversed(self.flow.in_order(writers)):
            if self._join(writer, node):
                return

    def _join(self, first: Node, second: Node) -> bool:
        flow, writer, reader = self.flow, self.links[first], self.links[second]
        alike = all(getattr(writer.region, name) == getattr(reader.region, name) for name in ("batch", "m", "types"))
        if not alike or reader.region.statistics or not flow.no_write_between(first, second):
            return False
        users = {each: set(flow.consumers(each)) for each in writer.outputs if each in flow}
        # A stored intermediate that is done with before the reader runs would now be live beside the reader's
        # results. A backward pass would hold the gradients of all its layers at once.
        for node, buffer in zip(writer.outputs, writer.region.outputs, strict=True):
            last_use = max(map(flow.place, users.get(node, ())), default=())
            if buffer in writer.region.intermediates and last_use < flow.place(second):
                return False
        hoisted = flow.to_hoist([each for each in reader.inputs if each not in writer.outputs], first, {first, second})
        chain = _chained(writer, reader, [each for each in users if users[each] == {second}])
        if hoisted is None or chain is None or refusal(chain.region):
            return False
        verdict = chain_pays(chain.region, writer.region, reader.region, _example_sizes(chain), chain.first.target)
        if not verdict.taken:
            return False
        call = flow.add_call(REGION, first, hoisted)
        flow.connect(call, chain.inputs, chain.outputs)
        for node in first, second:
            del self.links[node]
            self.decisions.claimed.pop(node, None)
            self.decisions.refused.pop(node, None)
        self.links[call], self.decisions.claimed[call] = chain, Claimed(chain, verdict.reason)
        return True


def _example_sizes(chain: FusedRegion) -> Sizes:
    """Dynamic rows are taken to be as many as in the call that is being compiled. That adds no guard."""
    sizes, first = sizes_near(chain.region, LARGE), chain.first
    elements = example_elements(first.node)
    if elements is None:
        return sizes
    return replace(sizes, m=typical(chain.region.m, elements // typical(first.n, 1) // sizes.batch))


def _chained(writer: FusedRegion, reader: FusedRegion, unwritten: Sequence[Node]) -> FusedRegion | None:
    """`unwritten` are the writer's outputs that only the reader uses. None if it doesn't read them row for row."""
    first, second = _with_unique_names(writer), _with_unique_names(reader)
    sections = (*first.sections, *second.sections)
    written = {each.name for each in first.outputs}
    by_value = (each.name.removesuffix(_BY_VALUE) for each in second.inputs if each.on_host)
    if any(forwarding_problems(sections)) or not written.isdisjoint(by_value):
        return None
    dropped, read = {each.name for each in unwritten}, {each.name for each in second.inputs}
    inputs = {each.name: each for each in (*first.inputs, *second.inputs) if each.name not in written}
    intermediates = dict.fromkeys([*first.intermediates, *(each for each in first.outputs if each.name in read)])
    outputs = tuple(each for each in (*first.outputs, *second.outputs) if each.name not in dropped)
    region = replace(
        first, sections=sections, inputs=tuple(inputs.values()), outputs=outputs, intermediates=tuple(intermediates)
    )
    nodes = {node.name: node for each in (writer, reader) for node in (*each.inputs, *each.outputs)}
    return replace(
        writer,
        region=verify_region(_with_telling_names(_with_dense_intermediates(region))),
        roots=[*writer.roots, *reader.roots],
        inputs=[nodes[name.removesuffix(_BY_VALUE)] for name in inputs],
        outputs=[nodes[each.name] for each in outputs],
        fused=tuple(dict.fromkeys([*writer.fused, *reader.fused])),
        notes=tuple(dict.fromkeys([*writer.notes, *reader.notes])),
        saves=True,
    )


_BY_VALUE = ".value"  # no node's name has a dot


def _with_unique_names(fused: FusedRegion) -> Region:
    """Each tensor under its node's name, so that two regions mean the same by one name."""
    region, nodes = fused.region, (*fused.inputs, *fused.outputs)
    names = {
        buffer.name: node.name + (_BY_VALUE if buffer.on_host else "")
        for buffer, node in zip(region.buffers, nodes, strict=True)
    }
    return renamed(region, names | {name: f".{name}" for name in region.on_chip})


def _with_dense_intermediates(region: Region) -> Region:
    """Only the unchained form allocates them, so the graph's own shapes and strides no longer matter."""
    widths = {
        s.memory.tensor: each.n for each in region.sections for s in each.stores if s.memory.tensor in region.on_chip
    }
    batch = {} if region.batch == 1 else {"b": region.batch}
    dense = {
        name: Buffer.dense(name, region.buffer(name).dtype, *batch.values(), region.m, n) for name, n in widths.items()
    }

    def relaid(memory: Memory) -> Memory:
        if (buffer := dense.get(memory.tensor)) is None:
            return memory
        axes = (*batch, "m", "k" if memory.access.along("k") else "n")
        index_map = tuple(spread(axis, size)[0] for axis, size in zip(axes, buffer.shape, strict=True))
        return Memory(buffer.name, Access.of(index_map, buffer.strides))

    return replace(
        region,
        sections=tuple(section.map_memory(relaid) for section in region.sections),
        intermediates=tuple(dense.get(each.name, each) for each in region.intermediates),
    )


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
