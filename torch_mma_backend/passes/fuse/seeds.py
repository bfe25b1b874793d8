"""The seed of a fusion group: a contraction's operands with their prologues, and the start of its epilogue."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from torch.fx import Node

from ...analysis.accumulator import accumulator_dtype
from ...analysis.work import bytes_read
from ...errors import Cause, Refusal
from ...ir import guesses
from ...ir.dtype import DType
from ...ir.factoring import hoist_scales
from ...ir.indexing import Term
from ...ir.pairs import half_of
from ...ir.program import Builder, Memory, Op, Program, loads, map_memory
from ...ir.region import Product, plain
from ...ir.sizes import Size, cdiv, is_static
from ...planning.payoffs import has_few_rows, prologue_refusal
from ..graph.dequantised import Dequantised, dequantised
from ..graph.nodes import ZERO_PADDED, aten_name, fake
from ..graph.scope import Scope
from ..match.contraction import Contraction, Placed
from .norms import name_of
from .nvfp4 import widened
from .prologues import is_all_for
from .reader import TOO_LARGE, Reader, Unreadable
from .weights import NotFused, WeightReader

_STATIC_SIZES = ". Its sizes are dynamic, which they would not be as a module's or with torch._dynamo.mark_static"


@dataclass(frozen=True)
class Seed:
    """`program` takes the accumulator to the value of the contraction's node."""

    contraction: Contraction
    product: Product
    program: Program
    n: Size
    fused: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    parts: tuple[Product, ...] = ()  # the rest of K, where an operand is read from the pieces of a `cat`

    @property
    def products(self) -> tuple[Product, ...]:
        return self.product, *self.parts

    @property
    def programs(self) -> tuple[Program, ...]:
        return *(program for each in self.products for program in each.programs), self.program

    def window(self, start: int, n: int) -> "Seed | None":
        """The seed of just `n` of its columns, from `start`: V's, say, where Q, K and V are one weight."""

        def move(memory: Memory) -> Memory | None:
            access = memory.access.window("n", start, n)
            return replace(memory, access=access) if access else None

        return self._moved(move, n)

    def half(self, gap: int, half: int) -> "Seed | None":
        """The seed of the first or the second column of each pair. See `ir/pairs.py`."""
        if 2 * gap == self.n:
            return self.window(half * gap, gap)
        return self._moved(lambda memory: half_of(memory, gap, half), self.n // 2)

    def _moved(self, move: Callable[[Memory], Memory | None], n: int) -> "Seed | None":
        programs = self.product.rhs, self.program
        moved = {op.memory: move(op.memory) for program in programs for op in program if op.memory}
        if self.product.scales or self.parts or not all(moved.values()):
            return None
        rhs, program = (map_memory(each, lambda memory: moved[memory] or memory) for each in programs)
        return replace(self, product=replace(self.product, rhs=rhs), program=program, n=n)


def judged_sizes(found: Contraction, scope: Scope) -> tuple[Size, Size]:
    """The batch and the rows by which to judge what pays. Under batch invariance the real ones must decide nothing."""
    return (1, guesses.INVARIANT_ROWS) if scope.settings.options.batch_invariant else (found.batch, found.m)


def seed_of(found: Contraction, scope: Scope, rematerialises: Callable[[Node], bool]) -> Seed:
    """`rematerialises` is true of the other contractions that may yet fuse the same prologue. See `Reader`."""
    for dtype in found.types.lhs, found.types.rhs:
        if dtype.is_fp8 and not found.target.arch.converts(dtype):
            raise Refusal(
                Cause.TARGET, f"an operand can't be read: Triton can't convert {dtype.torch} on {found.target.name}"
            )
    batch, m = judged_sizes(found, scope)
    takes_statistics = found.batch == 1 and not found.groups and not found.block_scales and has_few_rows(m)
    fused: list[str] = []
    notes: list[str] = []

    def operand(placed: Placed, axes: str, extents: tuple[Size, Size, Size], depth: Size | None = None) -> Program:
        if found.widens_nvfp4:  # `block_scales` has the left operand's, then the right's
            return widened(scope.memory(placed.node, placed.index_map), found.block_scales[axes == "kn"])
        if found.types.lhs is DType.E2M1:
            return (Op("load", DType.U8, memory=scope.memory(placed.node, placed.index_map)),)
        reader = Reader(scope, Builder(), found.node, rematerialises, in_prologue=True, depth=depth)
        program, _ = reader.builder.finish([reader.read(placed.node, placed.index_map)])
        if scope.statistics.used_by([program]) and not is_all_for(reader, rematerialises):
            notes.append("a norm or a row's scale is left to Inductor, which needs its result for something else")
            return operand(placed, axes, extents)
        names = [name_of(node) for node in scope.flow.in_order(node for node, _ in reader.computed)]
        if weight := dequantised(placed.node, scope):
            if not _reads_codes(program, axes, scope):
                program, names = _read_weight(placed, weight, Reader(scope, Builder(), found.node), notes)
        elif reader.met_limit:
            notes.append(f"a prologue is left to Inductor: {TOO_LARGE}")
        refusal = prologue_refusal(program, axes, extents, found.target, bool(found.groups)) if names else None
        if names and not refusal and loads(program):
            fused.extend(names)
        elif names:
            reason = refusal or "it loads nothing"
            notes.append(f"the prologue {', '.join(dict.fromkeys(names))} is left to Inductor: {reason}")
            program, _ = reader.builder.finish([reader.load(placed.node, placed.index_map)])
        return map_memory(program, lambda m: _with_padding(m, scope.tensors[m.tensor])) if plain(program) else program

    try:
        lhs = operand(found.lhs, "mk", (m * batch, found.k, found.n), found.k if takes_statistics else None)
        rhs = operand(found.rhs, "kn", (found.k, found.n * batch, m))
        hoisted: list[Program] = []
        if found.types.accumulator is not DType.F16:
            lhs, rhs, hoisted = hoist_scales(lhs, rhs)
        program = _scale_and_add_bias(found, scope, hoisted, lhs, rematerialises)
    except Unreadable as error:
        raise Refusal(Cause.STRUCTURE, f"an operand can't be read: {error}") from error
    if found.widens_nvfp4:
        notes.append(f"widening: {found.target.name} has no NVFP4 instruction, so it is widened in registers")
    scaling = found.types.scaling
    scales = tuple((Op("load", scaling.dtype, memory=memory),) for memory in found.block_scales if scaling)
    return Seed(found, Product(lhs, rhs, found.k, scales=scales), program, found.n, tuple(fused), tuple(notes))


def _reads_codes(program: Program, axes: str, scope: Scope) -> bool:
    """Whether it reads fewer bytes than the wide weight has, and needs nothing to be written for it."""
    tensors = [scope.tensors[memory.tensor] for _, memory in loads(program)]
    return bytes_read(program, axes) < program[-1].dtype.bytes and all(map(scope.flow.is_born_in_memory, tensors))


def _read_weight(placed: Placed, weight: Dequantised, reader: Reader, notes: list[str]) -> tuple[Program, list[str]]:
    """A dequantisation and the names of its operators, or else a load of the wide weight and a note that says why."""
    weights = WeightReader(reader, weight)
    try:
        program = weights.program(placed.node, placed.index_map)
    except NotFused as error:
        megabytes = weight.elements * fake(placed.node).itemsize / 1e6
        note = f"Inductor writes the dequantised weight on each call ({megabytes:.3g} MB)"
        is_dynamic = not all(is_static(size) for node in weight.stored for size in reader.scope.shape(node))
        notes.append(f"{note}, because {error}{_STATIC_SIZES if is_dynamic else ''}")
        return reader.builder.finish([reader.load(placed.node, placed.index_map)])[0], []
    return program, [aten_name(node) for node in reader.scope.flow.in_order(set(weights.computed))]


def _scale_and_add_bias(
    found: Contraction, scope: Scope, scales: list[Program], lhs: Program, rematerialises: Callable[[Node], bool]
) -> Program:
    builder, dtype = Builder(), accumulator_dtype(found.types.lhs)
    statistics = set(scope.statistics.used_by([lhs]))  # from which a row's scale may follow, in siblings too
    reader = Reader(scope, builder, found.node, rematerialises if statistics else lambda user: user is found.node)
    reader.statistics |= statistics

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
