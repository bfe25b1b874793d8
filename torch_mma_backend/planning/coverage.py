"""Whether a region is ours, or is better left to Inductor and the vendor."""

from ..analysis.addressing import waste
from ..analysis.intrinsic import select, type_refusal
from ..analysis.problem import LAUNCH
from ..analysis.ranges import FEW_QUERIES, sizes_near
from ..analysis.work import Work, only_reduces, share, summarise
from ..errors import Cause, Refusal
from ..families.attention import attention_refusal
from ..ir import Region, Scaling, guesses
from ..ir.region import plain
from ..ir.sizes import bounds, is_static, typical
from ..options import Options
from ..strategies.vendor.bands import is_huge
from ..targets import Target

_FEW_ROWS = 128
_LARGE_FLOPS = 1e9
_TILE = 128
# An SM holds at most 32 programs, each for a microsecond or two. With fewer bytes than this they can't fill the bus.
_TINY_BYTES = 1024
_MOST_RESIDENT = 32


def claim(
    region: Region,
    target: Target,
    options: Options,
    *,
    fused: bool = False,
    wide_bias: bool = False,
    joins_loops: bool = False,
) -> str | Refusal:
    """The reason to take a region, or the refusal.

    `fused` says that the operators which it took in save traffic, and `wide_bias` that it is `addmm(out_dtype=)`.
    `joins_loops` says that Inductor would make it a reduction, within the kernel that computes its large operand.
    """
    if refusal := type_refusal(region.types, target):
        return refusal
    if any(bounds(size)[1] == 0 for size in region.extents):
        return Refusal(Cause.SIZES, "a dimension is empty, so there is nothing to multiply")
    if region.softmax:
        return _claim_attention(region, target, options)
    if reason := _always_ours(region, target, options):
        return reason
    if wide_bias:
        return "Inductor has no addmm with out_dtype, so the bias would take a pass of its own"
    if joins_loops:
        reason = "Inductor sums this product with a vector in the kernel that computes the other operand"
        return Refusal(Cause.JOINS_LOOPS, reason)
    work = summarise(region, sizes_near(region, guesses.LARGE))
    if loss := _loss(region, work, target):
        return Refusal(Cause.COST, loss)
    narrow = min(bounds(region.m)[0], bounds(region.n)[0]) <= _FEW_ROWS
    if not narrow and work.flops > _LARGE_FLOPS:
        if not select(region.types, target).intrinsics:
            return Refusal(Cause.COST, "large, and with no matrix instruction the vendor's multiply-adds are faster")
        if region.types.lhs.is_float and region.types.lhs.bits <= 8 and not fused:
            return Refusal(Cause.COST, "large, and the vendor's GEMM applies the scales too")
    no_gain = Refusal(Cause.COST, "large and aligned, with nothing to fuse: the vendor's GEMM is at least as fast")
    return _gain(region, work, target, fused, narrow) or no_gain


def _claim_attention(region: Region, target: Target, options: Options) -> str | Refusal:
    """Takes attention that is written out, and a decode step's call of SDPA."""
    if refusal := attention_refusal(region, target):
        return refusal
    if region.from_sdpa and bounds(region.m)[1] > FEW_QUERIES:
        return Refusal(Cause.COST, "SDPA with many queries is the vendor's, whose kernels store no scores either")
    if reason := _asked_for(options):
        return reason
    if loss := _loss(region, summarise(region, sizes_near(region, guesses.LARGE)), target):
        return Refusal(Cause.COST, loss)
    if not region.from_sdpa:
        return "its scores stay on chip, between the two products"
    return "with few queries, its keys can be split between programs to fill the chip"


def _asked_for(options: Options) -> str | None:
    """Returns the reason for which the options want every region to be ours, if they do."""
    if options.coverage == "all":
        return 'mma.coverage is "all"'
    return "mma.batch_invariant needs our order of summation" if options.batch_invariant else None


def _always_ours(region: Region, target: Target, options: Options) -> str | None:
    """The reason to take a region whatever its sizes."""
    if reason := _asked_for(options):
        return reason
    if only_reduces(region) and (select(region.types, target).intrinsics or is_huge(region)):
        return "its epilogue reduces the product, which is never stored"
    if region.groups:
        return "the groups run in one launch, with no wait for their sizes"
    if any(memory.tiles for memory in region.memories()):
        return "it reads packed tiles"
    if region.types.scaling is Scaling.MX and not target.arch.block_scaled(region.types.lhs):
        return f"the vendor has no MX kernel for {target.name}"
    return None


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
                    size = work.batch * lines * typical(product.k, guesses.LARGE) * operand[0].dtype.bytes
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
    if fused and any(share(store.memory, "mn") < 1 for section in region.sections for store in section.stores):
        return "its epilogue reduces what it stores, which spares reading that back"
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
