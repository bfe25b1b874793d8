"""Loads and stores through TMA descriptors, which the host passes to each launch."""

from ...analysis.addressing import SMALL_TMA_BYTES, Matrix, doubtful_tma_bytes
from ...ir import Memory
from ..kernel_ir import ops
from ..kernel_ir.nodes import INT, OPAQUE, Expr, Index, Type, Var
from ..parameters import Aligned, Guard, Multiple, Parameter, Role, Within
from .emitter import Emitter
from .frame import Frame


def tma_load(frame: Frame, memory: Memory, matrix: Matrix) -> Expr:
    """Loads the frame's tile, with its axes in the matrix's order."""
    descriptor, starts, block = _describe(frame, memory, matrix)
    tile = ops.call(".load", descriptor, starts, gives=Type(frame.out.tensor(memory.tensor).dtype, block))
    return ops.reshape(tile, frame.pick(matrix.axes[-2:]).shape)


def tma_store(frame: Frame, memory: Memory, matrix: Matrix, value: Expr) -> Expr:
    descriptor, starts, block = _describe(frame, memory, matrix)
    return ops.call(".store", descriptor, starts, ops.reshape(ops.fill(value, frame.shape), block))


def _describe(frame: Frame, memory: Memory, matrix: Matrix) -> tuple[Var, list[Index], tuple[int, ...]]:
    """Returns the descriptor, where the tile starts along each of its axes, and the tile's shape."""
    sides: dict[str, tuple[Index, Index, int]] = {
        axis: (span.first + span.moved, span.end, span.size) for axis, span in frame.spans.items()
    }
    region = frame.out.region
    sides["b"] = frame.scalars.get("b", 0), ops.size(region.batch), 1
    if region.groups:
        sides["g"] = frame.scalars["g"], region.groups.count, 1
        if "m" in sides:
            # A tile may read on into the next group's rows. Their sums are masked, and reach no other row's.
            sides["m"] = sides["m"][0], ops.size(region.m), sides["m"][2]
    dims = [(*sides[axis], stride) for axis, stride in zip(matrix.axes, matrix.strides, strict=True)]
    if matrix.halves:
        first, end, size, stride = dims[-2]
        dims[-2:-1] = (0, 2, 2, matrix.halves), (first, end, size // 2, stride)
    if runs := matrix.runs:
        first, _, size, stride = dims[-2]
        length = runs.subaxis.step
        within = first % length if size < length else 0, length, min(size, length), stride
        dims[-2:-1] = (first // length, runs.subaxis.extent, max(size // length, 1), runs.stride), within
    starts, extents, block, strides = zip(*dims, strict=True)
    base = frame.out.parameters[memory.tensor].argument
    if memory.access.offset != 0:
        start = ops.call(".storage_offset", base, gives=INT) + ops.size(memory.access.offset)
        base = ops.call(".as_strided", base, (1,), (1,), start)
    layout = list(extents), [ops.size(stride) for stride in strides], list(block)
    rounds = frame.out.context.loads_tf32 and "k" in frame.spans
    argument = ops.call("TensorDescriptor", base, *layout, round_f32_to_tf32=rounds or None)
    return _declare(frame.out, memory, matrix, argument, block), list(starts), block


def _declare(out: Emitter, memory: Memory, matrix: Matrix, argument: Expr, block: tuple[int, ...]) -> Var:
    """Makes the descriptor a parameter, with the guards that TMA needs. Equal descriptors share one parameter."""
    known = next((parameter for parameter in out.parameters.values() if parameter.argument == argument), None)
    dtype = out.parameters[memory.tensor].var.dtype
    guards: list[Guard] = [Aligned(memory.tensor), *(known.guards if known else ())]
    guards += [Multiple(size, 16 // dtype.bytes) for size in matrix.unproven]
    if (spanned := doubtful_tma_bytes(memory, dtype, out.target)) is not None:
        guards.append(Within(ops.size(spanned), least=SMALL_TMA_BYTES + 1))
    var = known.var if known else out.var(f"{memory.tensor}_desc", OPAQUE)
    signature = f"tensordesc<{dtype.signature}{list(block)}>"
    return out.declare(Parameter(var, Role.DESCRIPTOR, signature, argument, tuple(guards)))
