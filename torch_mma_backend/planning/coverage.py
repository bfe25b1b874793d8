"""Whether a region is ours, and whether a prologue is worth fusing."""

from collections.abc import Sequence
from dataclasses import dataclass

from ..ir.dtype import DType
from ..ir.program import Memory, Program, loads
from ..ir.region import Product, Region, Scaling, plain
from ..ir.sizes import Size, bounds, is_static, typical
from ..options import Options
from ..targets import Target
from .cost import LAUNCH
from .ranges import LARGE, sizes_near
from .reductions import only_reduces
from .sectors import waste
from .selection import select, unsupported
from .work import Work, arithmetic, bytes_read, share, summarise

JOINS_LOOPS = "Inductor sums this product with a vector in the kernel that computes the other operand"

_FEW_ROWS = 128
_NORMALISED_ROWS = 32
_LARGE_FLOPS = 1e9
_TYPICAL = 256
_TILE = 128
_L2_SPEEDUP = 3
# Of a compute-bound product's time: what it loses once an operand has to pass through registers.
_PIPELINE_LOSS = 0.15
# An SM holds at most 32 programs, each for a microsecond or two. With fewer bytes than this they can't fill the bus.
_TINY_BYTES = 1024
_MOST_RESIDENT = 32


@dataclass(frozen=True)
class Verdict:
    taken: bool
    reason: str


def claim(
    region: Region,
    target: Target,
    options: Options,
    *,
    fused: bool = False,
    wide_bias: bool = False,
    joins_loops: bool = False,
) -> Verdict:
    """`fused` says that the operators which it took in save traffic, and `wide_bias` that it is `addmm(out_dtype=)`.

    `joins_loops` says that Inductor would make it a reduction, within the kernel that computes its large operand.
    """
    if refusal := unsupported(region.types, target):
        return Verdict(False, refusal)
    if any(bounds(size)[1] == 0 for size in region.extents):
        return Verdict(False, "a dimension is empty, so there is nothing to multiply")
    if options.coverage == "all":
        return Verdict(True, 'mma.coverage is "all"')
    if options.batch_invariant:
        return Verdict(True, "mma.batch_invariant needs our order of summation")
    if only_reduces(region):
        return Verdict(True, "its epilogue reduces the product, which is never stored")
    if region.groups:
        return Verdict(True, "the groups run in one launch, with no wait for their sizes")
    if any(memory.tiles for memory in region.memories()):
        return Verdict(True, "it reads packed tiles")
    if region.types.scaling is Scaling.MX and not target.arch.block_scaled(region.types.lhs):
        return Verdict(True, f"the vendor has no MX kernel for {target.name}")
    if wide_bias:
        return Verdict(True, "Inductor has no addmm with out_dtype, so the bias would take a pass of its own")
    if joins_loops:
        return Verdict(False, JOINS_LOOPS)
    work = summarise(region, sizes_near(region, LARGE))
    if loss := _loss(region, work, target):
        return Verdict(False, loss)
    narrow = min(bounds(region.m)[0], bounds(region.n)[0]) <= _FEW_ROWS
    if not narrow and work.flops > _LARGE_FLOPS:
        if not select(region.types, target).intrinsics:
            return Verdict(False, "large, and with no matrix instruction the vendor's multiply-adds are faster")
        if region.types.lhs.is_float and region.types.lhs.bits <= 8 and not fused:
            return Verdict(False, "large, and the vendor's GEMM applies the scales too")
    if gain := _gain(region, work, target, fused, narrow):
        return Verdict(True, gain)
    return Verdict(False, "large and aligned, with nothing to fuse: the vendor's GEMM is at least as fast")


def _loss(region: Region, work: Work, target: Target) -> str | None:
    """Why a tile for each program is the wrong way to run it, whatever is fused."""
    wave = _MOST_RESIDENT * target.units
    if work.bytes / work.batch < _TINY_BYTES and typical(region.batch, 2 * wave) > wave:
        return "its many products are tiny, and each would take a program of its own"
    wasted = copied = 0.0
    for section, part in zip(region.sections, work.sections, strict=True):
        for product in section.products:
            for operand, axes, lines in zip(product.operands, ("mk", "kn"), (work.m, part.n), strict=True):
                if (memory := plain(operand)) and (times := waste(memory, operand[0].dtype.bytes, axes)) > 1:
                    size = work.batch * lines * typical(product.k, LARGE) * operand[0].dtype.bytes
                    wasted, copied = wasted + (times - 1) * size, copied + 2 * size + LAUNCH * target.bandwidth
    if wasted > copied:
        return "an operand is contiguous only along the batch, so the vendor's transposing copy pays"
    return None


def _gain(region: Region, work: Work, target: Target, fused: bool, narrow: bool) -> str | None:
    """What we expect to win by."""
    if len(region.products) > 1:
        return f"{len(region.products)} products share one launch"
    if not all(map(plain, region.products[0].operands)):
        return "the fused prologue keeps an operand out of memory"
    if fused:
        return "the fused epilogue keeps the product out of memory"
    if narrow and is_static(region.m) and is_static(region.n):
        return "a narrow dimension gets tiles of its own"
    if narrow:
        return "each range of a dynamic size gets its own tile"
    runs = work.sections[0].load_bytes, work.loops[0].lhs.load_bytes, work.loops[0].rhs[0].load_bytes
    if min(runs) < 16 or (is_static(region.k) and region.k * work.operand_bytes % 16):
        return "its rows are not 16-byte aligned, which sends the vendor to a slow kernel"
    if work.batch * work.m * work.n < target.units * _TILE**2:
        return "the result is too small to fill the chip with large tiles"
    return None


def has_few_rows(m: Size) -> bool:
    """Whether some call has so few that a norm may be cheaper in each tile's prologue than as a kernel of its own."""
    return bounds(m)[0] <= _NORMALISED_ROWS


def prologue_pays(
    program: Program, axes: str, extents: tuple[Size, Size, Size], target: Target, grouped: bool = False
) -> Verdict:
    """`extents` are the operand's two sizes, and the other operand's, along which it is recomputed."""
    dtype = program[-1].dtype
    from_16_bits = any(op.dtype.bits <= 16 for op, _ in loads(program))
    if dtype is DType.F64 and from_16_bits and not target.arch.platform.widens_16_bits_to_f64:
        return Verdict(False, "on NVIDIA, Triton can't compile an f64 operand that comes from 16 bits or fewer")
    if any(op.kind == "statistic" for op in program):
        return Verdict(True, "each range of rows is planned both with it and with a first kernel that computes it")
    if grouped and program[-1].memory and program[-1].memory.gather:
        return Verdict(True, "a grouped product loads through pointers anyway")
    first, second, other = (typical(size, _TYPICAL) for size in extents)
    elements, repeats = first * second, -(-other // _TILE)

    def loaded(memory: Memory, size: int) -> float:
        """Bytes for each element. A gather can't bring in more than its table, such as the groups' scales."""
        wanted = size * share(memory, axes) * waste(memory, size, axes)
        return (
            min(wanted, size * memory.span / max(elements, 1)) if memory.gather and is_static(memory.span) else wanted
        )

    read = sum(loaded(memory, op.dtype.bytes) for op, memory in loads(program))
    useful = min(bytes_read(program, axes), read)
    if read < dtype.bytes:
        return Verdict(True, "the operand is narrower in memory than in the product")
    saved = LAUNCH + 2 * elements * dtype.bytes / target.bandwidth
    each = 2 * arithmetic(program, axes) / target.vector_peak + (read - dtype.bytes) / (_L2_SPEEDUP * target.bandwidth)
    added = elements * ((repeats - 1) * each + _PIPELINE_LOSS * 2 * other / target.peak(dtype))
    if elements * (read - useful) / target.bandwidth > saved:
        return Verdict(False, f"its strided loads would move {read / useful:.0f} times the bytes that they want")
    if added + elements * (read - useful) / target.bandwidth <= saved:
        return Verdict(True, "it saves writing the operand")
    return Verdict(False, f"it would be recomputed for each of {repeats} tiles, which costs more than writing it once")


def parts_pay(parts: Sequence[Product], side: int, batch: Size, m: Size, n: Size, target: Target) -> bool:
    """Whether to read the operand on this side from the parts of a `cat`, each in a K loop of its own."""
    dtype, k = parts[0].operands[side][-1].dtype, sum(each.k for each in parts)
    lines, other = (typical(size, _TYPICAL) for size in ((m, n) if side == 0 else (n, m)))
    saved = LAUNCH + 2 * typical(batch, 1) * lines * k * dtype.bytes / target.bandwidth
    # Loads of single elements take several times as long.
    misaligns = k * dtype.bytes % 16 == 0 and any(each.k * dtype.bytes % 16 for each in parts)
    loss = 2 if misaligns else _PIPELINE_LOSS if any(plain(each.operands[side]) is None for each in parts) else 0.05
    return loss * 2 * typical(batch, 1) * lines * k * other / target.peak(dtype) <= saved
