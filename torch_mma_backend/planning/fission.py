"""Splits a region into several, with workspaces between them.

Split-K needs that, so that the epilogue runs once, on the whole sum. So does the vendor's path, whose GEMM takes
its operands from memory and leaves its product there.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace

from ..ir.indexing import Access, spread
from ..ir.plan import Kind, Schedule
from ..ir.program import Builder, Memory, Op
from ..ir.region import Buffer, Region, Section, Store
from ..ir.sizes import is_static, next_power_of_two, normal, typical

_FINISH_ELEMENTS = 512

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
    first = replace(region, sections=tuple(writing), outputs=(workspace,))
    return first, replace(region, sections=tuple(reading), inputs=(*region.inputs, workspace)), workspace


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
