"""The second kernel of a top-k, which sorts the keys that the sweeps have found. See `strategies/top_k.py`."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Self

from ..codegen.config import Config, Scheduler
from ..codegen.kernel_ir import ops
from ..codegen.kernel_ir.nodes import Expr, Index, Type, binary
from ..codegen.lowering.emitter import Emitter
from ..codegen.lowering.frame import Frame
from ..codegen.lowering.programs import Expansion
from ..codegen.lowering.schedulers import carried_over, count_programs, locate_lines, store_results
from ..codegen.lowering.tile import TilePlace, emit_tile
from ..ir import Combine, DType, Reduction, Region, Section

MOST_MERGED_KEYS = 4096  # that one program holds


class TopKMerge(Config):
    family = "top-k"
    grid = staticmethod(count_programs)

    @classmethod
    def of(cls, region: Region, dependent_launch: bool) -> Self:
        """A tile holds all of a row's keys, so one sweep of one tile takes them."""
        tile = max(1024 // region.n, 1), region.n, 1
        return cls(tile, scheduler=Scheduler.SWEEP, dependent_launch=dependent_launch)

    def emit(self, out: Emitter, first_program: Index) -> None:
        top_k, _, _ = carried_over(out.region)
        start, scalars = locate_lines(out, first_program)

        def sort(section: Section, frame: Frame, accumulators: Mapping[int, Expr]) -> None:
            keys = ops.fill(Expansion(section.epilogue, frame).value(0), frame.shape)
            kept = replace(keys.type, shape=(frame.shape[0], top_k.width))
            best = out.let("best", ops.call("sort_best", keys, top_k.count, top_k.width, gives=kept))
            results = [_unpacked(best, section.epilogue[store.value].dtype, top_k) for store in section.stores]
            store_results(out, start, scalars, results, top_k.count)

        emit_tile(out, out.region.sections[0], TilePlace(start, 0, scalars), sort)


def _unpacked(keys: Expr, dtype: DType, top_k: Reduction) -> Expr:
    """Returns the keys' values if `dtype` is a float, and else their positions."""
    if not dtype.is_float:
        return binary("&", ops.call("~", keys, gives=keys.type), ops.Bits(0xFFFFFFFF))
    largest = top_k.combine is Combine.LARGEST
    return ops.cast(ops.call("key_value", keys, largest, gives=Type(DType.F32, keys.shape)), dtype)
