"""Cheaper instructions for roundings and for dequantisation. Each gives the same bits as the plain form.

A rule looks at one value of a program and returns its kernel IR, or None. What it makes needless is removed later.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from ...ir import Access, DType, Memory, Program, SubAxis, Term
from ...ir.operators import OPERATORS
from ...ir.program import number
from ...ir.values import is_power_of_two, whole_range
from ...targets import Target
from ..kernel_ir import ops
from ..kernel_ir.nodes import Expr, Type, binary
from .frame import Frame

Values = Mapping[int, Expr]

# For each 16-bit float, the number whose last bit is worth 1, and its bits.
UNIT_BIT = {DType.BF16: (128, 0x4300), DType.F16: (1024, 0x6400)}
_PARITY = Memory("", Access((Term(SubAxis("k", 1, 2, leading=False), 1),)))


def cheaper(value: int, program: Program, values: Values, frame: Frame) -> Expr | None:
    """Returns what the first rule that applies makes of a value, or None."""
    rules = [interleave_halves]
    if program[value].kind == "cast":
        rules = [e4m3_by_its_bits, truncate_exact_bf16, truncate_scaled_bf16, codes_into_mantissas, stay_in_16_bits]
    return next(filter(None, (rule(value, program, values, frame) for rule in rules)), None)


def at_one_grain(values: Sequence[Expr]) -> list[Expr]:
    """Repeats each value to the finest grain among them, so that they broadcast."""
    finest = tuple(map(max, zip(*(value.shape for value in values if value.shape), strict=True)))
    return [ops.repeat_to(value, finest) for value in values]


def e4m3_to_f32(codes: Expr) -> Expr:
    return ops.call("e4m3_to_f32", codes, gives=Type(DType.F32, codes.shape))


def e4m3_by_its_bits(value: int, program: Program, values: Values, frame: Frame) -> Expr | None:
    """Where a chip has no instruction for E4M3, Triton's own conversion takes over 25 for each value."""
    op, arch = program[value], frame.out.target.arch
    if program[op.args[0]].dtype is not DType.E4M3 or arch.reachable(DType.E4M3, DType.E4M3):
        return None
    exact = e4m3_to_f32(values[op.args[0]])
    if op.dtype in UNIT_BIT:
        return ops.cast(exact, op.dtype, fp_downcast_rounding="rtz")
    return exact if op.dtype is DType.F32 else None


def truncate_exact_bf16(value: int, program: Program, values: Values, frame: Frame) -> Expr | None:
    """A number that bf16 holds exactly needs no rounding, which takes seven instructions on some chips."""
    op = program[value]
    if op.dtype is not DType.BF16:
        return None
    is_slow_code = whole_range(program, value) and not frame.out.target.arch.rounds_bf16
    if not (program[op.args[0]].dtype.is_fp8 or is_slow_code):
        return None
    return ops.cast(ops.cast(values[op.args[0]], DType.F32), DType.BF16, fp_downcast_rounding="rtz")


def truncate_scaled_bf16(value: int, program: Program, values: Values, frame: Frame) -> Expr | None:
    """A bf16 times a power of two needs no rounding either, and a code need not be a bf16 first."""
    op = program[value]
    if op.dtype is not DType.BF16 or frame.out.target.arch.has_packed_bf16:
        return None
    product = program[op.args[0]]
    if product.kind != "mul" or not is_power_of_two(program, product.args[1]):
        return None
    source, power = product.args
    widened = program[source]
    if widened.kind != "cast" or not ((narrow := program[widened.args[0]]).dtype is op.dtype or narrow.dtype.is_fp8):
        return None
    if narrow.kind == "cast" and whole_range(program, widened.args[0]):
        source = narrow.args[0]
    exact = binary("*", *at_one_grain([ops.cast(values[source], DType.F32), values[power]]))
    return ops.cast(exact, DType.BF16, fp_downcast_rounding="rtz")


def round_to_bf16(value: Expr, target: Target) -> Expr:
    """Rounds an f32 to bf16 and widens it again, which is one instruction on NVIDIA.

    Triton's two include a conversion on the slow unit that also computes `exp2` and reciprocals.
    """
    if value.shape and target.arch.platform.allows_inline_assembly:
        return ops.call("round_to_bf16", value, gives=value.type)
    return ops.cast(ops.cast(value, DType.BF16), DType.F32)


def round_in_place(value: int, program: Program, values: Values, frame: Frame) -> Expr | None:
    """Outside a K loop, a cast from f32 to bf16 and back is one step."""
    op = program[value]
    if op.kind != "cast" or op.dtype is not DType.F32 or "k" in frame.spans:
        return None
    narrow = program[op.args[0]]
    if narrow.kind != "cast" or narrow.dtype is not DType.BF16 or program[narrow.args[0]].dtype is not DType.F32:
        return None
    return round_to_bf16(values[narrow.args[0]], frame.out.target)


def codes_into_mantissas(value: int, program: Program, values: Values, frame: Frame) -> Expr | None:
    """In f16, the bits `0x6400 + code` are the number `1024 + code`. An addition and a subtraction convert it."""
    op = program[value]
    if op.dtype not in UNIT_BIT or (codes := whole_range(program, value)) is None:
        return None
    (source,) = op.args
    while program[source].kind == "cast" and program[source].dtype.is_float:
        (source,) = program[source].args
    (base, bits), (low, high) = UNIT_BIT[op.dtype], codes
    if program[source].dtype.is_float or not -base <= low <= 0 or high - low >= base:
        return None
    gives = Type(op.dtype, values[source].shape)
    return ops.call("codes_to_float", values[source], ops.Bits(bits - low), float(base - low), op.dtype, gives=gives)


def stay_in_16_bits(value: int, program: Program, values: Values, frame: Frame) -> Expr | None:
    """Adding or multiplying 16-bit floats in f32 and rounding gives what their own instructions give."""
    op = program[value]
    wide = program[op.args[0]]
    if op.dtype not in UNIT_BIT or wide.kind not in ("add", "sub", "mul") or wide.dtype is not DType.F32:
        return None
    left, right = (program[arg] for arg in wide.args)
    narrow = [values[side.args[0]] for side in (left, right) if side.kind == "cast"]
    if left.kind != "cast" or any(operand.dtype is not op.dtype for operand in narrow):
        return None
    if right.kind == "cast":
        return binary(OPERATORS[wide.kind].triton, *at_one_grain(narrow))
    if right.kind != "constant":
        return None
    is_small = whole_range(program, wide.args[1]) and abs(number(right)) <= 256
    is_exact = is_small or (op.dtype is DType.BF16 and is_power_of_two(program, wide.args[1]))
    constant = number(right) if is_small else ops.full(number(right), op.dtype)
    return binary(OPERATORS[wide.kind].triton, narrow[0], constant) if is_exact else None


def interleave_halves(value: int, program: Program, values: Values, frame: Frame) -> Expr | None:
    """`where(k % 2 == 1, high, low)` over the halves of a byte selects nothing: it interleaves them."""
    op = program[value]
    if op.kind != "where" or program[op.args[0]].kind != "eq" or not frame.spans["k"].aligned:
        return None
    parity, one = (program[arg] for arg in program[op.args[0]].args)
    if not (parity.kind == "position" and parity.memory == _PARITY and one.kind == "constant" and number(one) == 1):
        return None
    dim = list(frame.spans).index("k")
    odd, even = (values[arg] for arg in op.args[1:])
    if any(half.shape and half.shape[dim] == frame.shape[dim] for half in (odd, even)) or frame.shape[dim] == 1:
        return None
    halves = (ops.fill(half, frame.coarse("k", 2).shape) for half in (even, odd))
    helper = ("interleave_rows", "interleave_columns")[dim]
    return ops.call(helper, *halves, gives=replace(even.type, shape=frame.shape))
