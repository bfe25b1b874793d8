"""A tile's epilogue, and its stores."""

from collections.abc import Mapping
from dataclasses import replace

from ...analysis.addressing import Matrix, as_matrix, is_too_small_for_tma
from ...ir import DType, Memory, Section, Store
from ...ir.pairs import interleaved_gathers
from ...ir.program import axes_of, loads
from ...ir.region import plain
from ...ir.sizes import divides, is_static
from ...targets.hazards import WGMMA_ACCUMULATOR
from ..kernel_ir import ops
from ..kernel_ir.nodes import Effect, Expr, Type
from .descriptors import tma_load, tma_store
from .frame import Frame, split_interleaved
from .pointers import Pointers, grain_along
from .programs import Expansion


def emit_epilogue(
    section: Section, frame: Frame, accumulators: Mapping[int, Expr], held: Mapping[int, Expr] | None = None
) -> Expansion:
    """Emits the epilogue and its stores. `held` has the values that a back-to-back GEMM keeps in registers."""
    program = section.epilogue
    given = {value: accumulators[index] for index, value in section.accumulator_values.items()} | dict(held or {})
    given |= frame.row_indices
    given |= _rounded_sums(section, frame, given)
    for value, op in enumerate(program):
        if op.kind == "load" and op.memory and (matrix := _rows(op.memory, op.dtype, frame)):
            given[value] = tma_load(frame, op.memory, matrix)
    stored = {store.memory.tensor for store in section.stores}
    for even, odd, memory in interleaved_gathers(program, section.n):
        if memory.tensor not in stored:  # apart, each load would take one element at a time
            wide = *program[:even], replace(program[even], memory=memory)
            tile = Expansion(wide, frame.interleaved(), given=given).value(even)
            given[even], given[odd] = split_interleaved(frame.out, tile)
    expansion = Expansion(program, frame, [value for store in section.stores for value in store.values], given)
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


def with_row_indices(section: Section, frame: Frame) -> Frame:
    """Loads the indices that gather or scatter whole rows. Each subtile would otherwise wait for them again."""
    program = section.epilogue
    axes = axes_of(program)
    stored = {store.memory.tensor for store in section.stores}
    indices = [op.args[0] for op, memory in loads(program) if memory.gather]
    indices += [store.index for store in section.stores if store.index is not None]
    expansion = Expansion(program, frame)
    shared = {}
    for index in indices:
        memory = plain((program[index],))
        if memory and not memory.gather and "n" not in axes[index] and memory.tensor not in stored:
            shared[index] = expansion.value(index)
    return replace(frame, row_indices=shared)


def _rounded_sums(section: Section, frame: Frame, given: Mapping[int, Expr]) -> dict[int, Expr]:
    """Cures the hazard `WGMMA_ACCUMULATOR`, for the sums that are rounded to 16 bits and then computed with.

    Triton converts those in pairs on their way to a TMA store, which is safe, and one by one on their way to pointers.
    """
    program = section.epilogue
    if not (frame.out.config.uses_wgmma and WGMMA_ACCUMULATOR.affects(frame.out.target)):
        return {}
    if all(_stored_rows(store.memory, program[store.value].dtype, frame, section) for store in section.stores):
        return {}
    rounded: dict[int, Expr] = {}
    for value in sorted({arg for op in program for arg in op.args}):
        op = program[value]
        is_narrowing = op.kind == "cast" and op.dtype in (DType.F16, DType.BF16)
        if is_narrowing and program[op.args[0]].kind == "product" and (sums := given[op.args[0]]).dtype is DType.F32:
            instruction = f"cvt.rn.{op.dtype.short}x2.f32 $0, $1, 0f00000000;"
            converted = ops.call("convert_alone", sums, instruction, op.dtype, gives=Type(op.dtype, sums.shape))
            rounded[value] = frame.out.let("rounded", converted)
    return rounded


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
    if frame.out.region.groups:
        return None  # a descriptor doesn't know where a group ends, and the rows past that are another program's
    if not frame.out.config.uses_tma or frame.spans["n"].size * dtype.bytes < 16:
        return None
    matrix = as_matrix(memory, dtype, "mn")
    if matrix is None or matrix.axes[-1] != "n" or is_too_small_for_tma(memory, dtype, frame.out.target):
        return None
    return matrix
