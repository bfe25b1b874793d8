"""A tile's epilogue, and its stores."""

from collections.abc import Mapping
from dataclasses import replace

from ...analysis.addressing import Matrix, as_matrix, is_too_small_for_tma
from ...ir import DType, Memory, Section, Store
from ...ir.sizes import divides, is_static
from ..kernel_ir import ops
from ..kernel_ir.nodes import Effect, Expr
from .descriptors import tma_load, tma_store
from .frame import Frame
from .pointers import Pointers, grain_along
from .programs import Expansion


def emit_epilogue(
    section: Section, frame: Frame, accumulators: Mapping[int, Expr], held: Mapping[int, Expr] | None = None
) -> Expansion:
    """Emits the epilogue and its stores. `held` has the values that a back-to-back GEMM keeps in registers."""
    program = section.epilogue
    given = {value: accumulators[index] for index, value in section.accumulator_values.items()} | dict(held or {})
    for value, op in enumerate(program):
        if op.kind == "load" and op.memory and (matrix := _rows(op.memory, op.dtype, frame)):
            given[value] = tma_load(frame, op.memory, matrix)
    expansion = Expansion(program, frame, [value for store in section.stores for value in store.values], given)
    stored = {store.memory.tensor for store in section.stores}
    if updated := {value for value, op in enumerate(program) if op.memory and op.memory.tensor in stored}:
        for store in section.stores:
            for value in store.values:
                expansion.value(value)  # all that is read in place, before any of it is overwritten
        if not updated <= given.keys():  # every warp waits for what TMA loads
            # The warp that stores an element need not be the one that loaded it.
            frame.out.add(Effect(ops.call("tl.debug_barrier")))
    for store in section.stores:
        frame.out.add(Effect(_store(store, section, expansion)))
    return expansion


def _store(store: Store, section: Section, expansion: Expansion) -> Expr:
    frame, memory, value = expansion.frame, store.memory, expansion.value(store.value)
    if matrix := _stored_rows(memory, value.dtype, frame, section):
        return tma_store(frame, memory, matrix, value)
    if store.index is not None:
        pointers, outside = expansion.indexed(Pointers.of(memory, frame, whole=True), store.index)
        return pointers.store(value, outside and ops.call("~", outside, gives=outside.type))
    for axis, side in zip(frame.spans, value.shape or (1, 1), strict=True):
        # What a reduction or a statistic has left the same over a run is written once for the run.
        if not memory.tiles and any(op.kind in ("reduce", "statistic") for op in section.epilogue):
            grain = min(grain_along(memory.access, axis, frame), frame.spans[axis].size // side)
            frame, memory = frame.coarse(axis, grain), replace(memory, access=memory.access.coarse(axis, grain))
    return Pointers.of(memory, frame, whole=True).store(value)


def _stored_rows(memory: Memory, dtype: DType, frame: Frame, section: Section) -> Matrix | None:
    """TMA writes on to the next multiple of 16 bytes, so a row must end there."""
    matrix = _rows(memory, dtype, frame)
    if matrix is None or divides(16 // dtype.bytes, section.n):
        return matrix
    return None if is_static(section.n) else replace(matrix, unproven=(*matrix.unproven, section.n))


def _rows(memory: Memory, dtype: DType, frame: Frame) -> Matrix | None:
    """Returns an epilogue's tensor as a matrix if TMA can move it: row-major, with rows of 16 bytes or more."""
    if not frame.out.config.uses_tma or frame.spans["n"].size * dtype.bytes < 16:
        return None
    matrix = as_matrix(memory, dtype, "mn")
    if matrix is None or matrix.axes[-1] != "n" or is_too_small_for_tma(memory, dtype, frame.out.target):
        return None
    return matrix
