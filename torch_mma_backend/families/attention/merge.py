"""The second kernel of attention whose keys are split. See `strategies/split_keys.py`."""

from dataclasses import replace
from typing import Self

from ...codegen.config import Config
from ...codegen.kernel_ir import ops
from ...codegen.kernel_ir.nodes import Expr, Index, Type, binary
from ...codegen.lowering.emitter import Emitter
from ...codegen.lowering.epilogue import emit_epilogue
from ...codegen.lowering.frame import Frame, make_span
from ...codegen.lowering.programs import Expansion
from ...codegen.lowering.reductions import reduce_along
from ...codegen.lowering.schedulers import count_programs, locate_program
from ...ir import Builder, Combine, DType, Op, Region
from ...ir.sizes import cdiv, divides, next_power_of_two
from .softmax import normaliser, shift_for, weight

_MOST_ELEMENTS = 2048  # that one program loads


class SoftmaxMerge(Config):
    """A program takes one row, and loads all of its splits at once."""

    family = "softmax merge"
    grid = staticmethod(count_programs)

    @classmethod
    def of(cls, region: Region, splits: int, dependent_launch: bool) -> Self:
        columns = min(next_power_of_two(region.n), _MOST_ELEMENTS // splits)
        warps = min(cdiv(splits * columns, 256), 4)
        return cls((1, columns, 1), warps, dependent_launch=dependent_launch)

    def emit(self, out: Emitter, first_program: Index) -> None:
        (section,) = out.region.sections
        size = self.tile[1]
        place, tile_n = locate_program(out, first_program, cdiv(section.n, size))
        row = out.name("row", place.m_start)
        columns = make_span(out, "n", tile_n * size, size, section.n, whole=divides(size, section.n))
        (merged,) = (op for op in section.epilogue if op.kind == "merged")
        assert merged.reduction
        count = merged.reduction.extent
        spans = {"s": make_span(out, "s", 0, count, count, whole=True), "n": columns}
        splits = Expansion(section.epilogue, Frame(out, spans, {**place.scalars, "m": row}))
        results, maxima, sums, *sink = map(splits.value, merged.args)

        maximum = out.let("row_max", ops.call("tl.max", maxima, 0, gives=Type(DType.F32, (1,))))
        shares = out.let("shares", binary("*", sums, weight(maxima, shift_for(out, maximum))))
        total = out.let("row_sum", reduce_along(shares, 0, Combine.SUM))
        is_safe = merged.reduction.combine is Combine.SAFE_SOFTMAX
        factor = normaliser(out, maximum, total, sink[0] if sink else None, is_safe=is_safe)
        weighted: Expr = reduce_along(binary("*", results, shares), 0, Combine.SUM)
        result = out.let("result", ops.place(binary("*", weighted, factor), 1, 2))

        builder = Builder()
        values = builder.splice(section.epilogue, lambda op: builder.add(_RESULT) if op.kind == "merged" else None)
        stores = tuple(store.renumbered(values) for store in section.stores)
        after = replace(section, epilogue=tuple(builder.ops), stores=stores)
        rows = make_span(out, "m", row, 1, ops.size(out.region.m), whole=True)
        emit_epilogue(after, Frame(out, {"m": rows, "n": columns}, place.scalars), {0: result})


_RESULT = Op("product", DType.F32, index=0)  # which the epilogue had, before the keys were split
