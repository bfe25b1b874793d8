"""Shares an RMSNorm of many rows between the region before it and the region after it.

    h = x + a @ wo                        the writer also stores `h * gain`, and sums of `h * h` over runs of columns
    y = (h * rsqrt(mean(h * h)) * gain) @ w       the reader adds those up, and scales `(h * gain) @ w` row by row

Both keep plain operands, so TMA still serves them. With few rows the norm is the reader's prologue instead.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from torch.fx import Graph, Node

from ...ir.factoring import WIDE_RANGE, Factors, factor_row_scale, reading_statistics
from ...ir.indexing import Access, SubAxis, spread
from ...ir.moved_scales import rescaled
from ...ir.program import Builder, Combine, Memory, Op, Program, Reduction, loads, map_memory
from ...ir.region import Buffer, Region, Section, Statistic, Store, plain
from ...ir.sizes import cdiv, is_static
from ...ir.verify import verify_region
from ...planning.payoffs import HANDOFF_RUNS, handoff_pays
from ..graph.nodes import fake, faking
from ..graph.scope import Scope
from .form import Decisions
from .reader import Reader
from .reductions import has_two_results, name_of
from .regions import FusedRegion

_ROWS = "unscaled_rows"
_K_AS_N = {"m": "m", "k": "n"}


@dataclass(frozen=True)
class _Norm:
    """What a reader's left operand is made of. Its programs have the graph's names for tensors and statistics."""

    factors: Factors
    statistics: dict[int, Statistic]
    operators: tuple[str, ...]  # their names, for the report

    @property
    def programs(self) -> list[Program]:
        return [self.factors.rows, *(statistic.program for statistic in self.statistics.values())]

    @property
    def scale(self) -> Program:
        """The rows' scale, with its statistics numbered from 0."""
        numbers: dict[int | None, int] = {number: i for i, number in enumerate(self.statistics)}
        return tuple(replace(op, index=numbers.get(op.index)) for op in self.factors.scale)


@dataclass(frozen=True)
class Handoff:
    """A norm that two regions share. `rows` and `sums` name the writer's outputs, and `scale` reads the totals."""

    writer: Node
    reader: Node
    rows: str
    sums: tuple[str, ...]
    scale: Program


def hand_over_norms(scope: Scope, decisions: Decisions) -> list[Handoff]:
    flow = scope.flow
    handoffs: list[Handoff] = []
    if scope.settings.options.batch_invariant or not scope.settings.options.cross_region:
        return handoffs  # the number of rows would decide where the operand is rounded
    for call in list(decisions.claimed):
        reader = decisions.claimed[call].fused
        if call not in flow or (norm := _norm_before(reader, call, scope)) is None:
            continue
        tensors = {m.tensor: scope.tensors[m.tensor] for program in norm.programs for _, m in loads(program)}
        earlier = flow.in_order(filter(None, map(flow.producer, tensors.values())))
        if not earlier or not scope.effects.may_move(call, earlier[-1]):
            continue
        others = [node for node in tensors.values() if flow.producer(node) is not earlier[-1]]
        if scope.effects.to_hoist(others, earlier[-1], set()) != []:
            continue
        if pair := _handed(decisions.claimed[earlier[-1]].fused, reader, norm, scope):
            for changed, fused in zip((earlier[-1], call), pair, strict=True):
                decisions.claimed[changed] = replace(decisions.claimed[changed], fused=fused)
                flow.connect(changed, fused.arguments, fused.outputs)
            rows, *sums = (buffer.name for buffer in pair[1].region.inputs[: 1 + len(norm.statistics)])
            handoffs.append(Handoff(earlier[-1], call, rows, tuple(sums), norm.scale))
    return handoffs


def _is_flat(region: Region) -> bool:
    is_special = region.groups or region.is_chain or region.carried or any(memory.tiles for memory in region.memories())
    return region.batch == 1 and is_static(region.m) and not is_special


def _norm_before(fused: FusedRegion, call: Node, scope: Scope) -> _Norm | None:
    """Return the norm whose result is the left operand of all the region's products, if nothing else needs that."""
    region, lhs = fused.region, fused.region.products[0].lhs
    if not _is_flat(region) or region.statistics or not is_static(region.k) or (memory := plain(lhs)) is None:
        return None
    if lhs[0].dtype not in WIDE_RANGE or scope.flow.is_realized(fused.first.lhs.node):
        return None
    uses = sum(access.tensor == memory.tensor for access in region.memories())
    if any(product.lhs != lhs for product in region.products) or uses > len(region.products):
        return None
    reader = Reader(
        scope, Builder(), fused.first.node, lambda user: user is call, in_prologue=True, row_length=region.k
    )
    operand, _ = reader.builder.finish([reader.read(fused.first.lhs.node, fused.first.lhs.index_map)])
    statistics = {i: scope.statistics[i] for i in scope.statistics.used_by([operand])}
    if not statistics or (factors := factor_row_scale(operand)) is None or any(op.memory for op in factors.scale):
        return None
    are_sums = all(statistic.reduction.combine is Combine.SUM for statistic in statistics.values())
    if not are_sums or any(reading_statistics(statistic.program) for statistic in statistics.values()):
        return None
    computed, scaled = {node for node, _ in reader.computed}, reading_statistics(tuple(reader.builder.ops))
    users = (user for (node, _), i in reader.computed.items() if i in scaled for user in scope.flow.consumers(node))
    if not all(user is call or user in computed or has_two_results(user) for user in users):
        return None
    norm = _Norm(factors, statistics, tuple(map(name_of, scope.flow.in_order(computed))))
    ops = [op for program in norm.programs for op in program]
    return None if any(op.kind == "scalar" or (op.memory and op.memory.tiles) for op in ops) else norm


def _handed(
    writer: FusedRegion, reader: FusedRegion, norm: _Norm, scope: Scope
) -> tuple[FusedRegion, FusedRegion] | None:
    """Return the writer and the reader with the norm shared between them, or None if they cannot or it does not pay."""
    before = (writer.region, reader.region)
    m = reader.region.m
    k = reader.region.k
    if not _is_flat(writer.region) or (writer.region.m, [section.n for section in writer.region.sections]) != (m, [k]):
        return None
    if any(output.name.endswith(_ROWS) for output in writer.region.outputs):
        return None
    # A region between two norms reads one set of these buffers, and writes another.
    taken = {buffer.name for region in before for buffer in (*region.inputs, *region.outputs)}
    prefix = next(stem for stem in ("", "next_", "third_") if stem + _ROWS not in taken)
    for run in HANDOFF_RUNS:
        buffers = [Buffer.dense(prefix + _ROWS, norm.factors.rows[-1].dtype, m, k)]
        for i, statistic in enumerate(norm.statistics.values()):
            buffers.append(Buffer.dense(f"{prefix}row_sums{i}", statistic.program[-1].dtype, m, cdiv(k, run)))
        nodes = [_new_tensor(buffer, writer.outputs[0]) for buffer in buffers]
        if (writing := _writing(writer, norm, buffers, run, scope)) is None:
            return None
        writing, reading = replace(writing, outputs=[*writer.outputs, *nodes]), _reading(reader, norm, buffers, nodes)
        if handoff_pays(before, (writing.region, reading.region), reader.first.target):
            return writing, reading
    return None


def _new_tensor(buffer: Buffer, like: Node) -> Node:
    node = Graph().placeholder(buffer.name)
    with faking(fake(like)):
        node.meta["val"] = fake(like).new_empty(buffer.shape, dtype=buffer.dtype.torch)
    return node


def _matrix(buffer: Buffer, axis: str, step: int = 1) -> Memory:
    rows, columns = buffer.shape
    along = () if columns == 1 else (SubAxis(axis, step, columns),)
    return Memory(buffer.name, Access.of((*spread("m", rows), along), buffer.strides))


def _writing(writer: FusedRegion, norm: _Norm, buffers: Sequence[Buffer], run: int, scope: Scope) -> FusedRegion | None:
    """Have the writer also store `buffers`: the unscaled rows, then each statistic's sums over `run` columns.

    Where the norm loads a result of the writer, it takes that from the tile. None if it wants other elements.
    """
    region = writer.region
    (section,) = writer.region.sections
    builder = Builder()
    values = builder.splice(section.epilogue)
    stores = [store.renumbered(values) for store in section.stores]
    written = {node: buffer.name for node, buffer in zip(writer.outputs, region.outputs, strict=True)}
    inputs = dict(zip(region.inputs, writer.inputs, strict=True))

    def renamed(memory: Memory) -> Memory:
        node = scope.tensors.get(memory.tensor)
        if node and node not in written and node not in inputs.values():
            inputs[scope.buffer(f"norm{len(inputs)}", node)] = node
        names = written | {tensor: buffer.name for buffer, tensor in inputs.items()}
        return replace(memory.renamed(_K_AS_N), tensor=names[node] if node else "")

    programs = [map_memory(program, renamed) for program in norm.programs]
    held: dict[Memory | None, int] = {store.memory: store.value for store in stores if store.index is None}
    if any(m.tensor in written.values() and m not in held for program in programs for _, m in loads(program)):
        return None
    rows, *terms = (builder.splice(program, lambda op: held.get(op.memory))[-1] for program in programs)
    stores.append(Store(rows, _matrix(buffers[0], "n")))
    for term, buffer in zip(terms, buffers[1:], strict=True):
        sums = builder.add(Op("reduce", buffer.dtype, (term,), reduction=Reduction(Combine.SUM, "n", run)))
        stores.append(Store(sums, _matrix(buffer, "n", run)))
    section = replace(section, epilogue=tuple(builder.ops), stores=tuple(stores))
    region = replace(region, sections=(section,), inputs=tuple(inputs), outputs=(*region.outputs, *buffers))
    notes = (*writer.notes, "it also writes the next norm's unscaled rows and partial sums")
    return replace(writer, region=verify_region(region), inputs=list(inputs.values()), notes=notes)


def _reading(reader: FusedRegion, norm: _Norm, buffers: Sequence[Buffer], nodes: Sequence[Node]) -> FusedRegion:
    """Have the reader multiply the unscaled rows, add up the partial sums, and scale each row of its products."""
    region, (rows, *sums) = reader.region, buffers
    (old,) = region.products[0].lhs
    assert old.memory
    lhs = (replace(old, memory=_matrix(rows, "k")),)

    def scaled(section: Section) -> Section:
        builder = Builder()
        factor = builder.splice(norm.scale)[-1]
        values = builder.splice(
            section.epilogue, lambda op: rescaled(builder, builder.add(op), factor, 0) if op.kind == "product" else None
        )
        products = tuple(replace(product, lhs=lhs) for product in section.products)
        return Section(section.n, products, tuple(builder.ops), tuple(s.renumbered(values) for s in section.stores))

    kept = {b: node for b, node in zip(region.inputs, reader.inputs, strict=True) if b.name != old.memory.tensor}
    totals = (
        Statistic((Op("load", b.dtype, memory=_matrix(b, "k")),), Reduction(Combine.SUM, "k", b.shape[1])) for b in sums
    )
    sections = tuple(map(scaled, region.sections))
    region = replace(region, sections=sections, inputs=(*buffers, *kept), statistics=tuple(totals))
    operators = tuple(dict.fromkeys((*norm.operators, *reader.operators)))
    return replace(reader, region=verify_region(region), inputs=[*nodes, *kept.values()], operators=operators)
