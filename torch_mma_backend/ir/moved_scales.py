"""Marks a scale that a pass has moved from an operand to the epilogue, so that it can be put back.

Our kernels compute `x @ (codes * scale)` as `(x @ codes) * scale`. The library can't: it would have to write the
unscaled product in f32. So the vendor's path starts from `as_written`, and so does the reference of the numeric check.
"""

from dataclasses import replace
from functools import lru_cache

from .program import Builder, Op, Program
from .region import Region, Section


def rescaled(builder: Builder, sums: int, scale: int, side: int) -> int:
    """Multiplies an accumulator by a scale that has been taken out of the operand on this side."""
    dtype = builder.dtype(sums)
    return builder.add(Op("mul", dtype, (sums, builder.cast(scale, dtype)), moved_from=side))


@lru_cache(maxsize=1024)
def as_written(region: Region) -> Region:
    """Returns the region with every moved scale back in its operand."""
    if all(op.moved_from is None for op in region.ops()):
        return region
    return replace(region, sections=tuple(map(_with_scales_back, region.sections)))


def without_scales(section: Section, sides: tuple[int, ...] = (0, 1)) -> Section:
    """Returns the section with an epilogue that skips the scales which came from these sides."""
    builder = Builder()
    values = builder.splice(section.epilogue, lambda op: op.args[0] if op.moved_from in sides else None)
    used = [value for store in section.stores for value in store.values]
    epilogue, results = builder.finish([values[value] for value in used])
    stores = (store.renumbered(dict(zip(used, results, strict=True))) for store in section.stores)
    return replace(section, epilogue=epilogue, stores=tuple(stores))


def scaled(builder: Builder, operand: int, scale: int) -> int:
    """Multiplies an operand by a scale, in the scale's type, and rounds the result to the operand's."""
    wide = builder.cast(operand, builder.dtype(scale))
    return builder.cast(builder.apply("mul", wide, scale), builder.dtype(operand))


def _with_scales_back(section: Section) -> Section:
    accumulator_of = {value: accumulator for accumulator, value in section.accumulator_values.items()}
    products = list(section.products)
    for value, op in enumerate(section.epilogue):
        if op.moved_from is None:
            continue
        sums, scale = op.args
        accumulator_of[value] = accumulator_of[sums]
        for i, product in enumerate(products):
            if product.accumulator == accumulator_of[value]:
                operand = _times(product.operands[op.moved_from], section.epilogue, scale)
                products[i] = replace(product, rhs=operand) if op.moved_from else replace(product, lhs=operand)
    return replace(without_scales(section), products=tuple(products))


def _times(operand: Program, epilogue: Program, scale: int) -> Program:
    builder = Builder()
    value = builder.splice(operand)[-1]
    return builder.finish([scaled(builder, value, builder.splice(epilogue)[scale])])[0]
