"""A K loop's range, and how one of its rounds loads an operand. A family's main loop multiplies what is loaded."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from ...analysis.addressing import as_matrix, as_stored, gathers_rows
from ...ir import Program, Scaling, Size
from ...ir.region import plain
from ...ir.sizes import bounds, cdiv, divides, is_static
from ..config import Context
from ..kernel_ir import ops
from ..kernel_ir.nodes import INT, Effect, Expr, Index, Var, binary
from ..parameters import Parameter, Role
from .descriptors import tma_load
from .frame import Frame, Span
from .programs import Expansion
from .row_sums import compute_rows

KRange = tuple[Index, Index]


@contextmanager
def k_loop(frame: Frame, k: Size, k_range: KRange | None, **hints: int) -> Iterator[Frame]:
    """Opens the loop over this program's share of K, and yields the frame of one round."""
    out, depth = frame.out, frame.out.config.tile[2]
    start, end, length, whole = share_of_k(frame, k, k_range)
    index, counter = out.let("k", start + out.arange(depth)), out.var("k0", INT)
    if out.config.uses_wgmma and _may_be_empty(k, k_range, out.context):
        # Where the loop might not run, ptxas waits after every wgmma. So it runs a round that is all masked.
        length, whole = out.name("k_length", ops.call("tl.maximum", length, 1, gives=INT)), False
    elif not isinstance(length, int) and not _may_be_empty(k, k_range, out.context):
        out.add(Effect(ops.call("tl.assume", binary(">", length, 0))))
    elif isinstance(length, int) and length > depth and _is_short_of_registers(out.context):
        # If LLVM knows the number of rounds, it overlaps the last with the epilogue, which then spills.
        length = out.declare(Parameter(Var(f"k_length_{length}", INT), Role.SIZE, "", length))
    with out.loop("k", counter, (0, length, depth), **hints):
        mask = None if whole else out.let("k_mask", binary("<", index, end - counter))
        yield frame.with_span("k", Span(index, start, end, mask, counter, aligned=k_range is None))


def _is_short_of_registers(context: Context) -> bool:
    """Says whether an AMD kernel's sums take half of the 256 registers that each lane of 8 warps can have."""
    columns = max(section.accumulators * context.columns(section) for section in context.region.sections)
    return context.config.mfma_size > 0 and context.config.tile[0] * columns >= 256 * 256


def _may_be_empty(k: Size, k_range: KRange | None, context: Context) -> bool:
    """Says whether a K loop may run no round, as for an empty group, or the last of 8 splits of 33 rounds."""
    depth, splits = context.config.tile[2], context.config.split_k
    if k_range:
        return True
    if splits > 1 and not context.config.persistent:
        return not is_static(k) or (splits - 1) * cdiv(k, depth * splits) * depth >= k
    return not context.config.uses_tma and bounds(k)[0] <= 0  # under TMA, the launch checks K


def share_of_k(frame: Frame, k: Size, k_range: KRange | None) -> tuple[Index, Index, Index, bool]:
    """Returns the start, the end and the length of this program's share of K, and whether that is whole tiles."""
    out, end = frame.out, ops.size(k)
    depth, splits = out.config.tile[2], out.config.split_k
    if k_range:
        return *k_range, k_range[1] - k_range[0], False
    if splits == 1:
        return 0, end, end, divides(depth, k)
    share = out.name("k_share", ops.count_tiles(end, depth * splits) * depth)
    start = out.name("k_start", frame.scalars["s"] * share)
    if is_static(k) and k % (depth * splits) == 0:
        return start, end, share, True
    if out.config.persistent:
        # Only loops of one length can be flattened, so the last splits go on past K, where they load zeros.
        return start, end, share, False
    return start, end, ops.call("tl.minimum", share, end - start, gives=INT), divides(depth, k)


def load_operand(program: Program, frame: Frame) -> Expr:
    """Loads the frame's tile of an operand, with zeros past the end of K.

    Through pointers it may be a tensor of any strides, packed tiles, a gather, or a prologue over those.
    """
    if frame.out.config.uses_tma and plain(program):
        return _load_by_tma(program, frame)
    is_weight = "n" in frame.spans
    cache = frame.out.config.weight_cache_hint if is_weight else None
    shape = frame.coarse("k", frame.out.region.types.per_element).shape
    last = len(program) - 1
    value = Expansion(program, frame, cache=cache).value(last) if is_weight else compute_rows(program, frame)
    tile = ops.fill(value, shape)
    if plain(program) or (not is_weight and gathers_rows(program)):
        return tile
    return frame.out.let("b_operand" if is_weight else "a_operand", zeros_past_k(tile, frame))


def zeros_past_k(tile: Expr, frame: Frame) -> Expr:
    """Clears a computed operand's masked lanes, since a prologue may have turned their zeros into anything."""
    mask = frame.mask("k")
    return ops.where(mask, tile, ops.zeros((1, 1), tile.dtype)) if mask else tile


def _load_by_tma(program: Program, frame: Frame) -> Expr:
    """Takes a plain matrix with aligned rows. The hardware fills in zeros past its ends."""
    types = frame.out.region.types
    memory = plain(program)
    assert memory
    order = "".join(frame.spans)
    matrix = as_matrix(as_stored(memory, types), program[0].dtype, order)
    assert matrix
    tile = tma_load(frame.coarse("k", types.per_element), memory, matrix)
    return frame.out.let(f"{memory.tensor}_tile", tile if matrix.axes[-1] == order[1] else ops.transpose(tile))


def load_scales(program: Program, frame: Frame, scaling: Scaling) -> Expr:
    """Loads a scale for each block of the tile's K. One that all the tile's rows or columns share is loaded once."""
    (load,) = program
    (axis,) = set(frame.spans) - {"k"}
    assert load.memory
    access, side = load.memory.access, frame.spans[axis].size
    if scaling is Scaling.BLOCK and all(term.subaxis.step >= side for term in access.along(axis)):
        program = (replace(load, memory=replace(load.memory, access=access.coarse(axis, side))),)
        frame = frame.coarse(axis, side)
    return ops.fill(Expansion(program, frame).value(0), frame.coarse("k", scaling.block_size).shape)
