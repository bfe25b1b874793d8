"""How one round of a K loop gets an operand's tile."""

from dataclasses import replace
from typing import Protocol

from ...ir.dtype import DType
from ...ir.program import Program
from ...ir.region import Scaling, plain
from ...planning.addressing import as_matrix
from ..context import Context
from ..kernel_ir import ops
from ..kernel_ir.nodes import Expr
from ..lowering.descriptors import tma_load
from ..lowering.frame import Frame
from ..lowering.programs import Expansion


class Loads(Protocol):
    def operand(self, program: Program, frame: Frame) -> Expr:
        """The frame's tile, with zeros past the end of K."""


class PointerLoads:
    """Any operand: a tensor of any strides, packed tiles, a gather, or a prologue over those."""

    def operand(self, program: Program, frame: Frame) -> Expr:
        context, last, is_weight = frame.out.context, len(program) - 1, "n" in frame.spans
        cache = ".cg" if is_weight and context.schedule.streams_weights else None
        shape = frame.coarse("k", 2 if context.region.types.lhs is DType.E2M1 else 1).shape
        tile = ops.fill(Expansion(program, frame, [last], cache=cache).value(last), shape)
        if plain(program):
            return tile
        if mask := frame.mask("k"):
            # A prologue may turn the zeros of masked lanes into something else.
            tile = ops.where(mask, tile, ops.zeros((1, 1), tile.dtype))
        return frame.out.let("b_operand" if is_weight else "a_operand", tile)


class TmaLoads:
    """A plain matrix with aligned rows. The hardware fills in zeros past its ends."""

    def operand(self, program: Program, frame: Frame) -> Expr:
        memory, order = plain(program), "".join(frame.spans)
        matrix = as_matrix(memory, program[0].dtype, order)
        assert memory and matrix
        tile = tma_load(frame, memory, matrix)
        return frame.out.let(f"{memory.tensor}_tile", tile if matrix.axes[-1] == order[1] else ops.transpose(tile))


def loads_for(context: Context) -> Loads:
    return TmaLoads() if context.persistent else PointerLoads()


def block_scales(program: Program, frame: Frame, scaling: Scaling) -> Expr:
    """A scale for each block of the tile's K. One that all the tile's rows or columns share is loaded once."""
    (load,), (axis,) = program, set(frame.spans) - {"k"}
    assert load.memory
    access, side = load.memory.access, frame.spans[axis].size
    if scaling is Scaling.BLOCK and all(term.subaxis.step >= side for term in access.along(axis)):
        program = (replace(load, memory=replace(load.memory, access=access.coarse(axis, side))),)
        frame = frame.coarse(axis, side)
    return ops.fill(Expansion(program, frame).value(0), frame.coarse("k", scaling.block_size).shape)
