"""Splits a region into its products and its epilogue, with a workspace between them.

Split-K needs that, so that the epilogue runs once, on the whole sum. So does the vendor's GEMM, which also
needs its operands written out.
"""

from collections.abc import Callable
from dataclasses import replace

from ..ir.indexing import Access, spread
from ..ir.plan import Kind, Schedule
from ..ir.program import Builder, Memory, Op, Program, map_memory
from ..ir.region import Buffer, Region, Section, Store, plain
from ..ir.sizes import Size, is_static, next_power_of_two, normal, typical
from ..planning.vendor import is_strided

_FINISH_ELEMENTS = 512


def split_k(region: Region, splits: int) -> tuple[Region, Region, Buffer]:
    """The region that writes partial sums, the one that adds them up, and their workspace."""
    dtype = next(op.dtype for op in region.ops() if op.kind == "product")
    columns = {}
    width = 0
    for i, section in enumerate(region.sections):
        for accumulator in sorted({each.accumulator for each in section.products}):
            columns[i, accumulator] = width
            width = normal(width + (section.n + -section.n % 4 if is_static(section.n) else section.n))
    workspace = Buffer.dense("partials", dtype, splits, region.batch, region.m, width)

    def memory(i: int, accumulator: int) -> Memory:
        extents = splits, region.batch, region.m, region.sections[i].n
        placement = tuple(spread(axis, extent)[0] for axis, extent in zip("sbmn", extents, strict=True))
        return Memory(workspace.name, Access.of(placement, workspace.strides, columns[i, accumulator]))

    sections = []
    for i, section in enumerate(region.sections):
        own = [accumulator for j, accumulator in columns if j == i]
        sums = tuple(Op("product", dtype, value=accumulator) for accumulator in own)
        stores = tuple(Store(value, memory(i, accumulator)) for value, accumulator in enumerate(own))
        sections.append(replace(section, epilogue=sums, stores=stores))
    first = replace(region, sections=tuple(sections), outputs=(workspace,))
    second = _epilogue(region, [workspace], lambda i, a, b: b.add(Op("partials", dtype, memory=memory(i, a))))
    return first, second, workspace


def before_vendor(region: Region) -> tuple[list[Region], Region]:
    """A region that writes out each operand that is no strided matrix, and the region that reads those instead."""
    written: dict[Program, Region] = {}

    def matrix(operand: Program, axis: str, rows: Size, k: Size) -> Program:
        if is_strided(plain(operand)):
            return operand
        if operand not in written:
            buffer = Buffer.dense(f"operand{len(written)}", operand[-1].dtype, region.batch, rows, k)
            program = map_memory(operand, lambda memory: memory.renamed({axis: "m", "k": "n"}))
            section = Section(k, (), program, (Store(len(program) - 1, _whole(buffer, "bmn")),))
            written[operand] = replace(region, m=rows, sections=(section,), outputs=(buffer,))
        (buffer,) = written[operand].outputs
        return (Op("load", buffer.dtype, memory=_whole(buffer, f"b{axis}k")),)

    def reading(section: Section) -> Section:
        products = (
            replace(p, lhs=matrix(p.lhs, "m", region.m, p.k), rhs=matrix(p.rhs, "n", section.n, p.k))
            for p in section.products
        )
        return replace(section, products=tuple(products))

    rest = replace(region, sections=tuple(map(reading, region.sections)))
    return list(written.values()), rest


def _whole(buffer: Buffer, axes: str) -> Memory:
    placement = tuple(spread(axis, extent)[0] for axis, extent in zip(axes, buffer.shape, strict=True))
    return Memory(buffer.name, Access.of(placement, buffer.strides))


def after_vendor(region: Region) -> tuple[Region, dict[tuple[int, int], Buffer]]:
    """The epilogue of a region, and the buffer from which it reads each section's accumulators."""
    buffers = {
        (i, each.accumulator): Buffer.dense(
            f"product{i}_{each.accumulator}", region.types.result, region.batch, region.m, s.n
        )
        for i, s in enumerate(region.sections)
        for each in s.products
    }
    dtype = next(op.dtype for op in region.ops() if op.kind == "product")

    def load(i: int, accumulator: int, builder: Builder) -> int:
        buffer = buffers[i, accumulator]
        return builder.cast(builder.add(Op("load", buffer.dtype, memory=_whole(buffer, "bmn"))), dtype)

    return _epilogue(region, list(buffers.values()), load), buffers


def epilogue_schedule(region: Region, rows: int, first: Schedule) -> Schedule:
    """Small tiles, since the second pass is all traffic and has few elements to spread over the chip."""
    elements = _FINISH_ELEMENTS * (4 if first.kind is Kind.VENDOR else 1)
    columns = min(next_power_of_two(max(typical(section.n, 4096) for section in region.sections)), elements // 4)
    rows = min(next_power_of_two(rows), elements // columns)
    tile = max(rows, region.packed_extent("m")), max(columns, region.packed_extent("n")), 1
    return Schedule(Kind.TILED, tile, dependent_launch=first.dependent_launch)


def _epilogue(region: Region, inputs: list[Buffer], read: Callable[[int, int, Builder], int]) -> Region:
    sections = tuple(_reading(i, section, read) for i, section in enumerate(region.sections))
    return replace(region, sections=sections, inputs=(*region.inputs, *inputs))


def _reading(i: int, section: Section, read: Callable[[int, int, Builder], int]) -> Section:
    builder = Builder()

    def stand_in(op: Op) -> int | None:
        if op.kind == "product":
            assert isinstance(op.value, int)
            return read(i, op.value, builder)
        return builder.cast(op.args[0], op.dtype) if op.kind == "cast" else None

    values = builder.splice(section.epilogue, stand_in)
    program, results = builder.finish([values[store.value] for store in section.stores])
    stores = (Store(value, store.memory) for value, store in zip(results, section.stores, strict=True))
    return Section(section.n, (), program, tuple(stores))
