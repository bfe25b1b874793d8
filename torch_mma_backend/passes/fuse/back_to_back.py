"""Back-to-back GEMM: joins regions that have been formed already, where one reads what another writes.

The joined region, a *chain*, runs where the writer did.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

from torch.fx import Node

from ...analysis.ranges import Sizes, sizes_near
from ...families.back_to_back.layout import chain_refusal, link_refusal
from ...ir import Access, Buffer, Builder, DType, Memory, Op, Region, Section, guesses
from ...ir.chains import forwarding_problems, loaded, renamed
from ...ir.indexing import spread
from ...ir.program import loads
from ...ir.sizes import normal, typical
from ...ir.verify import verify_region
from ...planning.payoffs import chain_pays, partners_pay
from ...targets import Target
from ..custom_ops.region import REGION
from ..graph.nodes import example_elements
from ..graph.scope import Scope
from .form import Claimed, Decisions
from .regions import MAX_PRODUCTS, FusedRegion, fold_sums, numbered

_BY_VALUE = ".value"  # no node's name has a dot


def fuse_back_to_back(scope: Scope, decisions: Decisions) -> None:
    """Join regions in the graph's order, so that a chain grows by one region at a time."""
    options = scope.settings.options
    if options.batch_invariant or not options.cross_region:
        return  # the number of rows decides what is joined, and with that the order of summation
    links = Links(scope, decisions)
    links.join_all(partners_across_a_batch)
    links.join_all(chained)


@dataclass(frozen=True)
class WriterAndReader:
    """Two regions, of which one reads what the other writes. Both call each tensor by the name of its node."""

    writer: Region
    reader: Region
    private: frozenset[str]  # the writer's outputs that only the reader uses
    finished: frozenset[str]  # those whose last use comes before the reader
    rows: int | None  # over the whole batch, in the call that is being compiled
    target: Target

    def sizes(self, region: Region) -> Sizes:
        """Return the sizes to judge by. Dynamic rows are taken to be as many as in this call, which adds no guard."""
        sizes = sizes_near(region, guesses.LARGE)
        return sizes if self.rows is None else replace(sizes, m=typical(region.m, self.rows // sizes.batch))

    def with_buffers(self, region: Region) -> Region:
        """Give `region` the buffers that the two read from outside and write for others."""
        written = {output.name for output in self.writer.outputs}
        inputs = dict.fromkeys(read for read in (*self.writer.inputs, *self.reader.inputs) if read.name not in written)
        outputs = (buffer for buffer in (*self.writer.outputs, *self.reader.outputs) if buffer.name not in self.private)
        return replace(region, inputs=tuple(inputs), outputs=tuple(outputs))


Rule = Callable[[WriterAndReader], tuple[Region, str] | None]  # the region that stands for both, and the reason for it


class Links:
    """The regions that may be joined, each under its call in the dataflow.

    A bare product that was left to the vendor is one too, as LoRA's second is. Its node is the product itself.
    """

    def __init__(self, scope: Scope, decisions: Decisions) -> None:
        self.flow = scope.flow
        self.effects = scope.effects
        self.decisions = decisions
        found = {call: claimed.fused for call, claimed in decisions.claimed.items()}
        for node, refused in decisions.refused.items():
            if refused.fused and refused.fused.outputs == [node] and not refused.fused.operators:
                found[node] = refused.fused
        self._links = {
            node: fused
            for node, fused in found.items()
            if all(needed in self.flow for needed in (node, *fused.inputs))
            and not link_refusal(fused.region, fused.first.target)
        }

    def join_all(self, rule: Rule) -> None:
        """Try to join each region to the writers of its inputs, the latest first."""
        for reader in self.flow.in_order(self._links):
            writers = {self.flow.producer(node) or node for node in self._links[reader].inputs} & self._links.keys()
            for writer in reversed(self.flow.in_order(writers)):
                if self._join(writer, reader, rule):
                    break

    def _join(self, first: Node, second: Node, rule: Rule) -> bool:
        writer, reader = self._links[first], self._links[second]
        if writer.region.types != reader.region.types or reader.region.statistics:
            return False
        needs = [tensor for tensor in reader.inputs if tensor not in writer.outputs]
        hoisted = self.effects.to_hoist(needs, first, {first, second}) if self.effects.may_move(second, first) else None
        if hoisted is None or (joined := rule(self._pair(writer, reader, second))) is None:
            return False
        region, reason = joined
        nodes = {node.name: node for part in (writer, reader) for node in (*part.inputs, *part.outputs)}
        fused = replace(
            writer,
            region=verify_region(_with_telling_names(region)),
            roots=[*writer.roots, *reader.roots],
            inputs=[nodes[buffer.name.removesuffix(_BY_VALUE)] for buffer in region.inputs],
            outputs=[nodes[buffer.name] for buffer in region.outputs],
            operators=tuple(dict.fromkeys([*writer.operators, *reader.operators])),
            notes=tuple(dict.fromkeys([*writer.notes, *reader.notes])),
            saves=True,
            halved=writer.halved + reader.halved,
        )
        call = self.flow.add_call(REGION, first, hoisted)
        self.flow.connect(call, fused.inputs, fused.outputs)
        for node in first, second:
            del self._links[node]
            self.decisions.claimed.pop(node, None)
            self.decisions.refused.pop(node, None)
        self._links[call], self.decisions.claimed[call] = fused, Claimed(fused, reason)
        return True

    def _pair(self, writer: FusedRegion, reader: FusedRegion, second: Node) -> WriterAndReader:
        flow, elements = self.flow, example_elements(writer.first.node)
        users = {output.name: set(flow.consumers(output)) for output in writer.outputs}
        return WriterAndReader(
            _with_node_names(writer),
            _with_node_names(reader),
            frozenset(name for name in users if users[name] == {second}),
            frozenset(name for name in users if all(flow.place(user) < flow.place(second) for user in users[name])),
            None if elements is None else elements // typical(writer.first.n, 1),
            writer.first.target,
        )


def _with_node_names(fused: FusedRegion) -> Region:
    nodes = (*fused.inputs, *fused.outputs)
    names = {
        buffer.name: node.name + (_BY_VALUE if buffer.on_host else "")
        for buffer, node in zip(fused.region.buffers, nodes, strict=True)
    }
    return renamed(fused.region, names | {name: f".{name}" for name in fused.region.on_chip})


def _with_telling_names(region: Region) -> Region:
    """Name the buffers as in any region: a and b are operands, and c is read by an epilogue."""
    stems = {buffer.name: "c" for buffer in region.inputs}
    for stem, side in ("b", 1), ("a", 0):
        stems |= dict.fromkeys(loaded(*(product.operands[side] for product in region.products)), stem)
    stems |= {buffer.name: "hidden" for buffer in region.intermediates}
    stems |= {buffer.name: "out" for buffer in region.outputs}
    return renamed(region, numbered(stems))


def chained(pair: WriterAndReader) -> tuple[Region, str] | None:
    """Fuse a region with the writer of its left operand, as a back-to-back GEMM, if the rows fit on chip and it pays.

    An intermediate that anything else reads, as a backward pass does, is stored as well.
    """
    writer, reader = pair.writer, pair.reader
    sections, operands = (*writer.sections, *reader.sections), loaded(*(product.lhs for product in reader.products))
    feeds_operand = any(output.name in operands for output in writer.outputs)
    if (writer.batch, writer.m) != (reader.batch, reader.m) or not feeds_operand or any(forwarding_problems(sections)):
        return None
    # A stored intermediate that is done with before the reader runs would now be live beside the reader's results.
    # A backward pass would hold the gradients of all its layers at once.
    if any(buffer.name in pair.finished for buffer in writer.intermediates):
        return None
    intermediates = dict.fromkeys([*writer.intermediates, *filter(reader.inputs.__contains__, writer.outputs)])
    chain = pair.with_buffers(replace(writer, sections=sections, intermediates=tuple(intermediates)))
    chain = _with_dense_intermediates(chain)
    if chain_refusal(chain) or not chain_pays(chain, writer, reader, pair.sizes(chain), pair.target):
        return None
    return chain, f"{len(chain.products)} products are chained, so rows pass between them on chip"


def _with_dense_intermediates(region: Region) -> Region:
    """Make the intermediates dense. Only the layer-by-layer strategy allocates them, with strides of its own."""
    widths = {store.memory.tensor: section.n for section in region.sections for store in section.stores}
    batch = {} if region.batch == 1 else {"b": region.batch}
    dense = {
        name: Buffer.dense(name, region.buffer(name).dtype, *batch.values(), region.m, widths[name])
        for name in region.on_chip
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
        intermediates=tuple(dense.get(buffer.name, buffer) for buffer in region.intermediates),
    )


def partners_across_a_batch(pair: WriterAndReader) -> tuple[Region, str] | None:
    """Fuse horizontally a product over all rows and a batched product that meets it in an epilogue.

    With an adapter for each sequence, `x @ w + (x @ a) @ b` has one `mm` of batch * length rows, and two `bmm`. Cut
    into the same batch, the `mm` shares its tiles with the last `bmm`, whose result then never reaches memory.
    """
    flat, batched = sorted((pair.writer, pair.reader), key=lambda region: region.batch != 1)
    if flat.batch != 1 or batched.batch == 1 or flat.m != normal(batched.batch * batched.m) or pair.writer.statistics:
        return None
    if len(flat.sections) + len(batched.sections) > 2 or len(flat.products) + len(batched.products) > MAX_PRODUCTS:
        return None
    accesses = [op.memory.access for program in flat.sections[0].programs for op in program if op.memory]
    accesses += (store.memory.access for store in flat.sections[0].stores)
    if not all(access.batched(batched.m) for access in accesses):
        return None
    cut = flat.sections[0].map_memory(lambda old: replace(old, access=old.access.batched(batched.m) or old.access))
    sections = cut, batched.sections[0]
    section = _merged(*(sections if flat is pair.writer else sections[::-1]), pair.private, flat.types.result)
    if section is None:
        return None
    region = pair.with_buffers(replace(batched, sections=(section,)))
    if not partners_pay(region, flat, batched, pair.sizes(region), pair.target):
        return None
    return region, f"{len(region.products)} products share one launch"


def _merged(writer: Section, reader: Section, private: frozenset[str], result_type: DType) -> Section | None:
    """Merge two sections, if only the reader's epilogue reads the writer's one result, and where it is made."""
    store, *others = writer.stores
    name, operands = store.memory.tensor, (program for product in reader.products for program in product.programs)
    reads = {memory for _, memory in loads(reader.epilogue) if memory.tensor == name}
    if others or name not in private or name in loaded(*operands) or reads != {store.memory} or writer.n != reader.n:
        return None
    builder, shift = Builder(), 1 + max(product.accumulator for product in writer.products)
    result = builder.splice(writer.epilogue)[store.value]

    def stand_in(op: Op) -> int | None:
        if op.kind == "product":
            return builder.add(replace(op, index=shift + (op.index or 0)))
        return result if op.memory == store.memory else None

    values, used = builder.splice(reader.epilogue, stand_in), [kept.value for kept in reader.stores]
    epilogue, places = builder.finish([values[value] for value in used])
    later = (replace(product, accumulator=shift + product.accumulator) for product in reader.products)
    products = (*writer.products, *later)
    epilogue, places, shared = fold_sums(epilogue, places, 2 * MAX_PRODUCTS, result_type)
    products = tuple(replace(product, accumulator=shared[product.accumulator]) for product in products)
    stores = (kept.renumbered(dict(zip(used, places, strict=True))) for kept in reader.stores)
    return replace(reader, products=products, epilogue=epilogue, stores=tuple(stores))
