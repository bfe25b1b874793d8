"""Splits a region into several, with workspaces between them.

Split-K needs that, so that the epilogue runs once, on the whole sum. So does the vendor's path, whose GEMM takes
its operands from memory and leaves its product there. So does a norm that is cheaper outside the K loops.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

from ..ir.dtype import DType
from ..ir.indexing import Access, spread
from ..ir.plan import Kind, Schedule
from ..ir.program import Builder, Memory, Op, Program, map_memory
from ..ir.region import Buffer, Region, Section, Store
from ..ir.sizes import Size, is_static, next_power_of_two, normal, typical

_FINISH_ELEMENTS = 512
_ROW_ELEMENTS = 2048, 8192  # the least and the most in a tile of whole rows

StandIn = Callable[[Builder], int]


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
        index_map = tuple(spread(axis, extent)[0] for axis, extent in zip("sbmn", extents, strict=True))
        return Memory(workspace.name, Access.of(index_map, workspace.strides, columns[i, accumulator]))

    def summing(partials: Memory) -> StandIn:
        return lambda builder: builder.add(Op("partials", dtype, memory=partials))

    writing, reading = [], []
    for i, section in enumerate(region.sections):
        own = [accumulator for j, accumulator in columns if j == i]
        sums = tuple(Op("product", dtype, index=accumulator) for accumulator in own)
        stores = tuple(Store(value, memory(i, accumulator)) for value, accumulator in enumerate(own))
        writing.append(replace(section, epilogue=sums, stores=stores))
        stand_ins = {value: summing(memory(i, each)) for each, value in section.accumulator_values.items()}
        reading.append(epilogue_alone(section, stand_ins))
    first = with_sections(region, writing, outputs=(workspace,))
    return first, with_sections(region, reading, inputs=(*region.inputs, workspace)), workspace


def with_sections(region: Region, sections: Iterable[Section], **changes: Any) -> Region:
    """A part of the region, which keeps the statistics only if it reads one."""
    part = replace(region, sections=tuple(sections), statistics=(), **changes)
    return replace(part, statistics=region.statistics) if any(map(_reads_statistics, part.programs)) else part


def unfuse(region: Region) -> tuple[Region, Region] | None:
    """The region that normalises the rows, and the one that multiplies them. None if no operand has statistics.

    The first's outputs are workspaces: each such operand, and each statistic that an epilogue reads.
    """
    operands = {each.lhs: each.k for each in region.products if _reads_statistics(each.lhs)}
    if not operands or region.is_chain:
        return None
    wanted = dict.fromkeys(op for section in region.sections for op in section.epilogue if op.kind == "statistic")
    buffers: list[Buffer] = []

    def workspace(name: str, dtype: DType, **extents: Size) -> Op:
        buffers.append(Buffer.dense(name, dtype, *extents.values()))
        index_map = tuple(spread(axis, extent)[0] for axis, extent in extents.items())
        return Op("load", dtype, memory=Memory(name, Access.of(index_map, buffers[-1].strides)))

    rows = {"b": region.batch, "m": region.m}
    loads = {lhs: workspace(f"rows{i}", lhs[-1].dtype, **rows, k=k) for i, (lhs, k) in enumerate(operands.items())}
    numbers = {op: workspace(f"statistic{op.index}", op.dtype, **rows) for op in wanted}
    writing = []
    for i, (lhs, k) in enumerate(operands.items()):
        builder, results = Builder(), [(lhs, loads[lhs]), *(((op,), numbers[op]) for op in numbers if i == 0)]
        values = [builder.splice(map_memory(program, _along_n))[-1] for program, _ in results]
        memories = [_along_n(load.memory) for _, load in results if load.memory]
        writing.append(Section(k, (), tuple(builder.ops), tuple(map(Store, values, memories))))
    reading = (
        replace(
            section,
            products=tuple(replace(p, lhs=(loads[p.lhs],)) if p.lhs in loads else p for p in section.products),
            epilogue=tuple(numbers.get(op, op) for op in section.epilogue),
        )
        for section in region.sections
    )
    first = with_sections(region, writing, outputs=tuple(buffers))
    return first, with_sections(region, reading, inputs=(*region.inputs, *buffers))


def _reads_statistics(program: Program) -> bool:
    return any(op.kind == "statistic" for op in program)


def _along_n(memory: Memory) -> Memory:
    return memory.renamed({"m": "m", "k": "n"})


def epilogue_alone(section: Section, stand_ins: Mapping[int, StandIn]) -> Section:
    """A section with no products, whose epilogue gets some of its values from elsewhere."""
    builder = Builder()
    values: list[int] = []
    for i, op in enumerate(section.epilogue):
        if i in stand_ins:
            values.append(stand_ins[i](builder))
        elif op.kind == "cast":
            values.append(builder.cast(values[op.args[0]], op.dtype))
        else:
            values.append(builder.add(replace(op, args=tuple(values[arg] for arg in op.args))))
    used = [value for store in section.stores for value in store.values]
    program, results = builder.finish([values[value] for value in used])
    stores = (store.renumbered(dict(zip(used, results, strict=True))) for store in section.stores)
    return Section(section.n, (), program, tuple(stores))


def pointwise_schedule(region: Region, rows: int, beside: Schedule) -> Schedule:
    """For a region with no products. Small tiles, since it is all traffic and has few elements to spread."""
    elements = _FINISH_ELEMENTS * (4 if beside.kind is Kind.VENDOR else 1)
    columns = min(next_power_of_two(max(typical(section.n, 4096) for section in region.sections)), elements // 4)
    rows = min(next_power_of_two(rows), elements // columns)
    tile = max(rows, region.tile_multiple("m")), max(columns, region.tile_multiple("n")), 1
    return Schedule(Kind.TILED, tile, dependent_launch=beside.dependent_launch)


def row_schedule(region: Region, rows: int, beside: Schedule) -> Schedule:
    """For a region that only normalises. A tile has whole rows, so that each row's statistics are taken once."""
    least, most = _ROW_ELEMENTS
    columns = min(next_power_of_two(max(typical(section.n, 4096) for section in region.sections)), most)
    tile = min(next_power_of_two(rows), max(least // columns, 1)), columns, 1
    return Schedule(Kind.TILED, tile, warps=8 if columns == most else 4, dependent_launch=beside.dependent_launch)
