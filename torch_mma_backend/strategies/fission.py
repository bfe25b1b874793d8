"""Splits a region into several, with workspaces between them. Most strategies need that."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

from ..ir import Access, Buffer, Builder, Memory, Program, Region, Section, Size
from ..ir.indexing import spread

StandIn = Callable[[Builder], int]


def with_sections(region: Region, sections: Iterable[Section], **changes: Any) -> Region:
    """A part of the region, which keeps the statistics only if it reads one."""
    part = replace(region, sections=tuple(sections), statistics=(), **changes)
    return replace(part, statistics=region.statistics) if any(map(reads_statistics, part.programs)) else part


def emptied(region: Region) -> Region:
    """Returns a region with the same tensors, batch and rows, and no sections, from which to make parts of a chain."""
    return replace(region, sections=(), intermediates=(), from_sdpa=False)


def reads_statistics(program: Program) -> bool:
    return any(op.kind == "statistic" for op in program)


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


def whole(buffer: Buffer, extents: Mapping[str, Size], offset: Size = 0) -> Memory:
    """The access to a workspace whose dimensions run along these axes."""
    index_map = tuple(spread(axis, extent)[0] for axis, extent in extents.items())
    return Memory(buffer.name, Access.of(index_map, buffer.strides, offset))
