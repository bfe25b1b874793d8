"""The parts of a kernel that never vary. A generated file carries a copy of those that it calls."""

import triton
import triton.language as tl


@triton.jit
def remap_over_xcds(program: tl.tensor, programs: tl.tensor, XCDS: tl.constexpr) -> tl.tensor:
    """The hardware deals programs to XCDs in turn. Give each XCD, with its own L2, a run of tiles."""
    xcd = program % XCDS
    return xcd * (programs // XCDS) + tl.minimum(xcd, programs % XCDS) + program // XCDS


@triton.jit
def grouped_order(tile: tl.tensor, tiles_m: tl.tensor, tiles_n: tl.tensor, GROUP: tl.constexpr) -> tl.tuple:
    """Walk down GROUP rows of tiles before moving right, so that tiles in flight share operands in L2."""
    first = tile // (GROUP * tiles_n) * GROUP
    height = tl.minimum(tiles_m - first, GROUP)
    within = tile % (GROUP * tiles_n)
    return first + within % height, within // height


@triton.jit
def tile_groups(
    ends: tl.tensor, rows: tl.tensor, GROUPS: tl.constexpr, LANES: tl.constexpr, TILE: tl.constexpr
) -> tl.tuple:
    """Each group's first and end row, and its first and end row of tiles. Rows after the last form group GROUPS."""
    lane = tl.arange(0, LANES)
    end = tl.minimum(tl.load(ends + lane, mask=lane < GROUPS, other=2**31 - 1), rows)
    start = tl.load(ends + tl.maximum(lane - 1, 0), mask=lane <= GROUPS, other=2**31 - 1)
    start = tl.where(lane == 0, 0, tl.minimum(tl.maximum(start, 0), rows))
    tiles = tl.cdiv(tl.maximum(end - start, 0), TILE)
    after = tl.cumsum(tiles, 0)
    return start, end, after - tiles, after


@triton.jit
def find_group(groups: tl.tuple, tile: tl.tensor, GROUPS: tl.constexpr, TILE: tl.constexpr) -> tl.tuple:
    """The group, first row and end row of a row of tiles. Past all of them it is group GROUPS, with no rows."""
    start, end, before, after = groups
    mine = (before <= tile) & (tile < after)
    group = GROUPS - tl.sum(tl.where(mine, GROUPS - tl.arange(0, mine.shape[0]), 0), 0)
    return (group, tl.sum(tl.where(mine, start + (tile - before) * TILE, 0), 0), tl.sum(tl.where(mine, end, 0), 0))


@triton.jit
def end_of_groups(groups: tl.tuple, GROUPS: tl.constexpr) -> tl.tuple:
    """How many rows of tiles the groups take, and the first row after them."""
    start, _, before, _ = groups
    after_last = tl.arange(0, start.shape[0]) == GROUPS
    return tl.sum(tl.where(after_last, before, 0), 0), tl.sum(tl.where(after_last, start, 0), 0)


@triton.jit
def warp_uniform(x: tl.tensor) -> tl.tensor:
    """The same scalar, in a uniform register. ptxas then knows that a loop up to it keeps a warp's lanes together."""
    return tl.inline_asm_elementwise("redux.sync.max.s32 $0, $1, -1;", "=r,r", [x], tl.int32, is_pure=False, pack=1)


@triton.jit
def group_range(ends: tl.tensor, group: tl.tensor, size: tl.tensor) -> tl.tuple:
    """Where a group starts and ends."""
    start = tl.where(group > 0, tl.load(ends + tl.maximum(group - 1, 0)), 0)
    return tl.maximum(start, 0), tl.minimum(tl.load(ends + group), size)


@triton.jit
def checked_index(index: tl.tensor, size: tl.tensor, WRAPS: tl.constexpr) -> tl.tuple:
    """An index that is safe to read through, and whether it was out of range. If it WRAPS, -1 is the last."""
    index = tl.where((index < 0) & WRAPS, index + size, index)
    outside = (index < 0) | (index >= size)
    return tl.where(outside, 0, index), outside


@triton.jit
def trap_if_any(outside: tl.tensor, TRAP: tl.constexpr) -> None:
    """Stop, as eager does. `tl.device_assert` calls a function, which makes ptxas wait after every wgmma."""
    if tl.max(outside.to(tl.int32) + tl.zeros((1, 1), tl.int32)) != 0:
        tl.inline_asm_elementwise(TRAP, "=r", [], tl.int32, is_pure=False, pack=1)


@triton.jit
def wait_for_wgmma() -> None:
    """Wait until no wgmma is in flight, so that the registers of its operand may be written again."""
    tl.inline_asm_elementwise("wgmma.wait_group.sync.aligned 0;", "=r", [], tl.int32, is_pure=False, pack=1)


@triton.jit
def convert_alone(x: tl.tensor, INSTRUCTION: tl.constexpr, TYPE: tl.constexpr) -> tl.tensor:
    """`x.to(TYPE)` for a 16-bit type, by an instruction that packs it above a zero, so that ptxas can't pair it."""
    pair = tl.inline_asm_elementwise(INSTRUCTION, "=r,f", [x], tl.int32, is_pure=True, pack=1)
    return (pair >> 16).to(tl.int16).to(TYPE, bitcast=True)


@triton.jit
def prefetch_l2(pointers: tl.tensor) -> None:
    tl.inline_asm_elementwise("prefetch.global.L2 [$1];", "=r,l", [pointers.to(tl.int64)], tl.int32, False, 1)


@triton.jit
def either_tensor(first: tl.tensor, second: tl.tensor, half: tl.tensor) -> tl.tensor:
    """Both must be 16-byte aligned. A `tl.where` of pointers gives 2-byte loads, or fails to compile for AMD."""
    start = first.to(tl.int64)
    return tl.multiple_of((start + half.to(tl.int64) * (second.to(tl.int64) - start)).to(first.dtype), [16, 16])


@triton.jit
def repeat_rows(x: tl.tensor, TIMES: tl.constexpr) -> tl.tensor:
    spread = tl.broadcast_to(x[:, None, :], (x.shape[0], TIMES, x.shape[1]))
    return tl.reshape(spread, (x.shape[0] * TIMES, x.shape[1]))


@triton.jit
def repeat_columns(x: tl.tensor, TIMES: tl.constexpr) -> tl.tensor:
    spread = tl.broadcast_to(x[:, :, None], (x.shape[0], x.shape[1], TIMES))
    return tl.reshape(spread, (x.shape[0], x.shape[1] * TIMES))


@triton.jit
def interleave_columns(even: tl.tensor, odd: tl.tensor) -> tl.tensor:
    return tl.reshape(tl.join(even, odd), (even.shape[0], 2 * even.shape[1]))


@triton.jit
def interleave_rows(even: tl.tensor, odd: tl.tensor) -> tl.tensor:
    return tl.reshape(tl.permute(tl.join(even, odd), (0, 2, 1)), (2 * even.shape[0], even.shape[1]))


@triton.jit
def codes_to_float(codes: tl.tensor, BITS: tl.constexpr, VALUE: tl.constexpr, TYPE: tl.constexpr) -> tl.tensor:
    """Add small integers to the BITS of a VALUE whose last bit is worth 1, since conversions are slow."""
    return (codes.to(tl.int16) + BITS).to(TYPE, bitcast=True) - VALUE


@triton.jit
def e4m3_to_f32(x: tl.tensor) -> tl.tensor:
    """With its sign, exponent and mantissa where an f32 has them, its bits are the value times 2**-120."""
    bits = x.to(tl.int8, bitcast=True).to(tl.int32) << 20 & -0x78100000
    value = bits.to(tl.float32, bitcast=True) * 2.0**120
    return tl.where(tl.abs(value) > 448, float("nan"), value)


@triton.jit
def round_to_tf32(x: tl.tensor) -> tl.tensor:
    """Round to nearest even, where a matrix instruction would truncate.

    `8191 * x` has no room for the last 13 bits of x, so `8192 * x` less that is x, rounded. It overflows from 2**115.
    """
    nearest = tl.fma(x, 8192.0, x * -8191.0)
    return tl.where(tl.abs(x) < 2.0**114, nearest, x)


@triton.jit
def nearest_bf16(x: tl.tensor) -> tl.tensor:
    """The f32 nearest to x that a bf16 holds, found as in `round_to_tf32`. x must be below 2**111."""
    return tl.fma(x, 65536.0, x * -65535.0)


@triton.jit
def round_to_bf16(x: tl.tensor) -> tl.tensor:
    """The f32 nearest to x that a bf16 holds, for any x. The conversion packs it above a zero."""
    bits = tl.inline_asm_elementwise("cvt.rn.bf16x2.f32 $0, $1, 0f00000000;", "=r,f", [x], tl.int32, True, 1)
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def normal_cdf(x: tl.tensor) -> tl.tensor:
    """The normal distribution's CDF, within 1e-6.

    The log2 of its tail is a weighted minimax polynomial, which falls all the way to -inf and so needs no clamp.
    """
    size = tl.abs(x)
    log_tail = tl.fma(size, -8e-07, 4.1546456e-05)
    log_tail = tl.fma(size, log_tail, -0.0007908771)
    log_tail = tl.fma(size, log_tail, 0.00805757)
    log_tail = tl.fma(size, log_tail, -0.053259946)
    log_tail = tl.fma(size, log_tail, -0.45895073)
    log_tail = tl.fma(size, log_tail, -1.1511321)
    tail = tl.exp2(tl.fma(size, log_tail, -1.0))
    return tl.where(x > 0, 1 - tail, tail)


@triton.jit
def split_columns(x: tl.tensor) -> tl.tuple:
    """The left half of a tile, and the right."""
    return tl.split(tl.permute(tl.reshape(x, (x.shape[0], 2, x.shape[1] // 2)), (0, 2, 1)))


@triton.jit
def sum_partials(pointers: tl.tensor, mask: tl.tensor, stride: tl.tensor, SPLITS: tl.constexpr) -> tl.tensor:
    """Add the splits of K, always in the same order."""
    total = tl.load(pointers, mask=mask)
    for split in tl.static_range(1, SPLITS):
        # Not `pointers += stride`: on AMD, Triton's compile time doubles with each link of such a chain.
        total += tl.load(pointers + split * stride, mask=mask)
    return total


@triton.jit
def greater_or_nan(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def lesser_or_nan(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.minimum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def ordered_bits(x: tl.tensor, LARGEST: tl.constexpr) -> tl.tensor:
    """Integers that are greater the better the value is. NaN is the largest value, and none gives -2**31."""
    x = x.to(tl.float32)
    bits = x.to(tl.int32, bitcast=True)
    bits = tl.where(x != x, 0x7FC00000, bits ^ ((bits >> 31) & 0x7FFFFFFF))
    return bits if LARGEST else ~bits


@triton.jit
def key_value(keys: tl.tensor, LARGEST: tl.constexpr) -> tl.tensor:
    """A key is a value's ordered bits, above the complement of its position. So the first of equals is the greater."""
    bits = (keys >> 32).to(tl.int32)
    bits = bits if LARGEST else ~bits
    return (bits ^ ((bits >> 31) & 0x7FFFFFFF)).to(tl.float32, bitcast=True)


@triton.jit
def no_keys(ROWS: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    """All different, and below any value's key."""
    return (tl.full((ROWS, WIDTH), 1 - 2**31, tl.int64) << 32) + tl.arange(0, WIDTH)[None, :]


@triton.jit
def key_to_beat(best: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """The worst of each row's COUNT keys. The worse zero compares equal to the better, so it gives a NaN's key."""
    kept = tl.arange(0, best.shape[1])[None, :] < COUNT
    bits = tl.min(tl.where(kept, (best >> 32).to(tl.int32), 2**31 - 1), 1)
    return tl.where(bits == -1, 1 - 2**31, bits).to(tl.int64) << 32


@triton.jit
def keep_best(best: tl.tensor, bits: tl.tensor, first: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """Merge a tile into each row's running top-k. Each round moves a row's best score in, if it beats the worst key.

    `bits` has the tile's ordered bits, and `first` the position of its first column, which is past all those in `best`.
    """
    column = tl.arange(0, bits.shape[1])[None, :]
    kept = tl.arange(0, best.shape[1])[None, :] < COUNT
    top = tl.max(bits, 1)[:, None]
    worst = tl.min(tl.where(kept, best, 2**63 - 1), 1)[:, None]
    remains = tl.full((), 1, tl.int32)
    while remains != 0:
        at = tl.min(tl.where(bits == top, column, bits.shape[1]), 1)[:, None]
        key = (top.to(tl.int64) << 32) | (~(at.to(tl.int64) + first) & 0xFFFFFFFF)
        best = tl.where((best == worst) & (key > worst), key, best)
        bits = tl.where(column == at, -(2**31), bits)
        top = tl.max(bits, 1)[:, None]
        worst = tl.min(tl.where(kept, best, 2**63 - 1), 1)[:, None]
        remains = tl.max((top > (worst >> 32).to(tl.int32)).to(tl.int32))
    return best


@triton.jit
def sort_best(keys: tl.tensor, COUNT: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    """The COUNT greatest keys of each row, in order."""
    rank = tl.arange(0, WIDTH)[None, :]
    best = tl.zeros((keys.shape[0], WIDTH), tl.int64)
    for i in range(COUNT):
        top = tl.max(keys, 1)[:, None]
        best = tl.where(rank == i, top, best)
        keys = tl.where(keys == top, -(2**63), keys)
    return best


@triton.jit
def ptx(INSTRUCTION: tl.constexpr, a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tensor:
    """An instruction on 32-bit registers that Triton has no word for, or that LLVM would take apart."""
    return tl.inline_asm_elementwise(INSTRUCTION, "=r,r,r,r", [a, b, c], tl.int32, is_pure=True, pack=1)


@tl.core.extern
def v_perm(high: tl.tensor, low: tl.tensor, selector: tl.tensor, _semantic: object = None) -> tl.tensor:
    """AMD's byte permute. Each byte of `selector` picks a byte: 0 to 3 of `low`, or 4 to 7 of `high`."""
    signature = {(tl.int32, tl.int32, tl.int32): ("llvm.amdgcn.perm", tl.int32)}
    return tl.core.extern_elementwise("", "", [high, low, selector], signature, is_pure=True, _semantic=_semantic)


@triton.jit
def in_vector_register(VALUE: tl.constexpr) -> tl.tensor:
    """AMD's `v_and_or_b32` takes one constant at most. The empty assembly hides that this is another."""
    return tl.inline_asm_elementwise("", "=v,0", [tl.full((1, 1), VALUE, tl.int32)], tl.int32, is_pure=True, pack=1)


@triton.jit
def halves(pairs: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    """Each register as its two 16-bit floats, along a new last axis. It costs no instruction."""
    return tl.join(pairs.to(tl.int16).to(TYPE, bitcast=True), (pairs >> 16).to(tl.int16).to(TYPE, bitcast=True))


@triton.jit
def pair_neighbours(x: tl.tensor) -> tl.tensor:
    """Each two 16-bit neighbours of a row as one register, behind a new first axis."""
    low, high = tl.split(tl.reshape(x.to(tl.uint16, bitcast=True), (1, x.shape[0], x.shape[1] // 2, 2)))
    return low.to(tl.int32) | high.to(tl.int32) << 16


@triton.jit
def twice(x: tl.tensor) -> tl.tensor:
    """A 16-bit float in both halves of a register."""
    return x.to(tl.uint16, bitcast=True).to(tl.int32) * 0x10001


@triton.jit
def four_bytes(values: tl.tensor, FIRST: tl.constexpr, SHIFT: tl.constexpr) -> tl.tensor:
    """One byte of each of four neighbouring values, as a word."""
    place = tl.arange(0, values.shape[0]) - FIRST
    return tl.sum(tl.where((place >= 0) & (place < 4), (values >> SHIFT & 255) << (8 * place & 31), 0), 0)


@triton.jit
def leading_power_of_two(values: tl.tensor) -> tl.tensor:
    """That of the largest finite value, or the least normal f32."""
    exponents = values.to(tl.int32, bitcast=True) & 0x7F800000
    return tl.max(tl.where(exponents == 0x7F800000, 0, tl.maximum(exponents, 0x800000)), 0).to(tl.float32, bitcast=True)
