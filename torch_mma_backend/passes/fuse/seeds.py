"""The seed of a fusion group: a contraction's operands with their prologues, and the start of its epilogue."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from torch.fx import Node

from ...ir.dtype import DType
from ...ir.indexing import Term
from ...ir.program import Builder, Memory, Op, Program, axes_of, loads, map_memory
from ...ir.region import Product, Scaling, plain
from ...ir.sizes import Size, cdiv
from ...ir.values import EXACT, whole_range
from ...planning.coverage import prologue_pays
from ...planning.selection import accumulator_dtype
from ..graph.nodes import ZERO_PADDED, aten_name, fake
from ..graph.scope import Scope
from ..match.contraction import Contraction, Placed, Refusal
from .reader import TOO_LARGE, Reader, Unreadable

_ROWS_WHEN_INVARIANT = 256


@dataclass(frozen=True)
class Seed:
    """`program` takes the accumulator to the value of the contraction's node."""

    contraction: Contraction
    product: Product
    program: Program
    n: Size
    fused: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()

    @property
    def tensors(self) -> set[str]:
        programs = (*self.product.programs, self.program)
        return {op.memory.tensor for program in programs for op in program if op.memory and op.memory.tensor}

    def window(self, start: int, n: int) -> "Seed | None":
        """The same for `n` columns from `start`."""
        if self.product.scales:
            return None
        programs = self.product.rhs, self.program
        windows = {op.memory: op.memory.access.window("n", start, n) for p in programs for op in p if op.memory}
        if not all(windows.values()):
            return None

        def move(memory: Memory) -> Memory:
            return replace(memory, access=windows[memory] or memory.access)

        rhs, program = (map_memory(each, move) for each in programs)
        return replace(self, product=replace(self.product, rhs=rhs), program=program, n=n)


def seed_of(found: Contraction, scope: Scope, rematerialises: Callable[[Node], bool]) -> Seed:
    """`rematerialises` is true of the other contractions that may yet fuse the same prologue. See `Reader`."""
    m = _ROWS_WHEN_INVARIANT if scope.settings.options.batch_invariant else found.m
    fused: list[str] = []
    notes: list[str] = []

    def operand(placed: Placed, axes: str, extents: tuple[Size, Size, Size]) -> Program:
        if found.types.lhs is DType.E2M1:
            return (Op("load", DType.U8, memory=scope.memory(placed.node, placed.index_map)),)
        reader = Reader(scope, Builder(), found.node, rematerialises, in_prologue=True)
        program, _ = reader.builder.finish([reader.read(placed.node, placed.index_map)])
        names = [aten_name(node) for node in scope.flow.in_order(node for node, _ in reader.computed)]
        if reader.met_limit:
            notes.append(f"a prologue is left to Inductor: {TOO_LARGE}")
        if names and (verdict := prologue_pays(program, axes, extents, found.target)).taken and loads(program):
            fused.extend(names)
        elif names:
            notes.append(f"the prologue {', '.join(dict.fromkeys(names))} is left to Inductor: {verdict.reason}")
            program, _ = reader.builder.finish([reader.load(placed.node, placed.index_map)])
        return map_memory(program, lambda m: _with_padding(m, scope.tensors[m.tensor])) if plain(program) else program

    try:
        lhs = operand(found.lhs, "mk", (m * found.batch, found.k, found.n))
        rhs = operand(found.rhs, "kn", (found.k, found.n * found.batch, m))
        hoists = found.types.accumulator is not DType.F16
        (lhs, row_scale), (rhs, column_scale) = (_hoist_scale(each) if hoists else (each, ()) for each in (lhs, rhs))
        program = _scale_and_add_bias(found, scope, [scale for scale in (row_scale, column_scale) if scale])
    except Unreadable as error:
        raise Refusal(f"an operand can't be read: {error}") from error
    dtype = DType.U8 if found.types.scaling is Scaling.MX else DType.F32
    scales = tuple((Op("load", dtype, memory=memory),) for memory in found.block_scales)
    return Seed(found, Product(lhs, rhs, found.k, scales=scales), program, found.n, tuple(fused), tuple(notes))


def _scale_and_add_bias(found: Contraction, scope: Scope, scales: list[Program]) -> Program:
    builder, dtype = Builder(), accumulator_dtype(found.types.lhs)
    reader = Reader(scope, builder, found.node, lambda user: user is found.node)

    def scaled(value: int, by: float) -> int:
        return value if by == 1 else builder.apply("mul", value, builder.constant(by, dtype))

    result = builder.add(Op("product", dtype, index=0))
    factors = [builder.splice(scale)[-1] for scale in scales]
    for factor in factors + [reader.read(scale.node, scale.index_map) for scale in found.scales]:
        result = builder.apply("mul", result, builder.cast(factor, dtype))
    result = scaled(result, found.alpha)
    if found.bias:
        bias = builder.cast(reader.read(found.bias.node, found.bias.index_map), dtype)
        result = builder.apply("add", result, scaled(bias, found.beta))
    program, (last,) = builder.finish([builder.cast(result, found.types.result)])
    assert last == len(program) - 1
    return program


def _hoist_scale(operand: Program) -> tuple[Program, Program]:
    """Split `codes * scale` where the scale is the same all along K and the operand's type holds the codes.

    With a scale for each column, `x @ (codes * scale)` becomes `(x @ codes) * scale`: the K loop only converts.
    """
    dtype, axes = operand[-1].dtype, axes_of(operand)
    last = operand[-1]
    if last.kind == "cast":  # the rounding to the operand's own type is the only one that may be skipped
        last = operand[last.args[0]]
    if last.kind == "mul" and last.dtype.is_float and dtype.is_float and last.dtype.bits >= dtype.bits >= 16:
        for codes, scale in last.args, last.args[::-1]:
            if not axes[scale] & {"k", "g"} and _holds_exactly(dtype, operand, codes):
                builder = Builder()
                values = builder.splice(operand)
                return builder.finish([builder.cast(values[codes], dtype)])[0], builder.finish([values[scale]])[0]
    return operand, ()


def _holds_exactly(dtype: DType, program: Program, value: int) -> bool:
    op = program[value]
    if op.kind == "cast" and op.dtype.is_float and program[op.args[0]].dtype.is_float:
        return op.dtype.bits >= 16 and _holds_exactly(dtype, program, op.args[0])
    codes = whole_range(program, value)
    return op.dtype.is_fp8 or (codes is not None and max(map(abs, codes)) <= EXACT[dtype])


def _with_padding(memory: Memory, tensor: Node) -> Memory:
    """An access to one of our copies runs on into its zeros, so that masks don't cut its loads short."""
    if ZERO_PADDED not in tensor.meta:
        return memory
    vector, access = 16 // fake(tensor).itemsize, memory.access
    terms = (
        Term(replace(t.subaxis, extent=cdiv(t.subaxis.extent, vector) * vector), 1) if t.stride == 1 else t
        for t in access.terms
    )
    return replace(memory, access=replace(access, terms=tuple(terms)))
