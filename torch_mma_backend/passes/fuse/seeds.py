"""The seed of a fusion group: a contraction's operands with their prologues, and the start of its epilogue."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from torch.fx import Node

from ...analysis.accumulator import accumulator_dtype
from ...analysis.work import bytes_read
from ...errors import Cause, Refusal
from ...ir import Builder, DType, Memory, Op, Product, Program, Size, Term, guesses
from ...ir.factoring import hoist_scales, reading_statistics
from ...ir.indexing import spread
from ...ir.moved_scales import rescaled
from ...ir.pairs import half_of
from ...ir.program import axes_of, loads, map_memory, windowed
from ...ir.region import plain
from ...ir.sizes import cdiv, is_static
from ...planning.payoffs import has_few_rows, parts_pay, prologue_refusal
from ..graph.dequantised import Dequantised, dequantised
from ..graph.destinations import pieces_of
from ..graph.index_maps import beneath
from ..graph.nodes import ZERO_PADDED, aten_name, dim_of, fake, known_dtype, tensor_arguments
from ..graph.scope import Scope
from ..graph.views import base_of, beneath_views
from ..match import Contraction, Placed, is_contraction, operands
from .reader import TOO_LARGE, Reader, Rematerialises
from .reductions import aten_reduction, has_two_results, name_of
from .translate import can_translate
from .unpacking_ops import widened_nvfp4
from .weights import WeightReader

_STATIC_SIZES = ". Its sizes are dynamic, which they would not be as a module's or with torch._dynamo.mark_static"
_SEARCH_LIMIT = 64
_MAX_PARTS = 4


@dataclass(frozen=True)
class Seed:
    """A product with its prologues. `program` takes the accumulator to the value of the contraction's node."""

    contraction: Contraction
    product: Product
    program: Program
    n: Size
    operators: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    parts: tuple[Product, ...] = ()  # the rest of K, where an operand is read from the pieces of a `cat`

    @property
    def products(self) -> tuple[Product, ...]:
        return self.product, *self.parts

    @property
    def programs(self) -> tuple[Program, ...]:
        return *(program for product in self.products for program in product.programs), self.program

    def window(self, start: int, n: int) -> "Seed | None":
        """Return the seed of just `n` of its columns, from `start`: V's, say, where Q, K and V are one weight."""

        def move(memory: Memory) -> Memory | None:
            access = memory.access.window("n", start, n)
            return replace(memory, access=access) if access else None

        return self._moved(move, n)

    def half(self, gap: int, half: int) -> "Seed | None":
        """Return the seed of the first or the second column of each pair. See `ir/pairs.py`."""
        if 2 * gap == self.n:
            return self.window(half * gap, gap)
        return self._moved(lambda memory: half_of(memory, gap, half), self.n // 2)

    def _moved(self, move: Callable[[Memory], Memory | None], n: int) -> "Seed | None":
        programs = self.product.rhs, self.program
        moved = {op.memory: move(op.memory) for program in programs for op in program if op.memory}
        if self.product.scales or self.parts or not all(moved.values()):
            return None
        rhs, program = (map_memory(whole, lambda memory: moved[memory] or memory) for whole in programs)
        return replace(self, product=replace(self.product, rhs=rhs), program=program, n=n)


def judged_sizes(found: Contraction, scope: Scope) -> tuple[Size, Size]:
    """Return the batch and rows by which to judge what pays. Under batch invariance the real ones decide nothing."""
    return (1, guesses.INVARIANT_ROWS) if scope.settings.options.batch_invariant else (found.batch, found.m)


def seed_of(found: Contraction, scope: Scope, rematerialises: Rematerialises) -> Seed:
    """Read a contraction's operands. `rematerialises` is true of the others that may yet fuse the same prologue."""
    for dtype in found.types.lhs, found.types.rhs:
        if dtype.is_fp8 and not found.target.arch.converts(dtype):
            reason = f"an operand can't be read: Triton can't convert {dtype.torch} on {found.target.name}"
            raise Refusal(Cause.TARGET, reason)
    batch, m = judged_sizes(found, scope)
    takes_statistics = found.batch == 1 and not found.groups and not found.block_scales and has_few_rows(m)
    operators: list[str] = []
    notes: list[str] = []

    def operand(placed: Placed, axes: str, extents: tuple[Size, Size, Size], row_length: Size | None = None) -> Program:
        if found.widens_nvfp4:  # `block_scales` has the left operand's, then the right's
            return widened_nvfp4(scope.memory(placed.node, placed.index_map), found.block_scales[axes == "kn"])
        if found.types.lhs is DType.E2M1:
            return (Op("load", DType.U8, memory=scope.memory(placed.node, placed.index_map)),)
        reader = Reader(scope, Builder(), found.node, rematerialises, in_prologue=True, row_length=row_length)
        program, _ = reader.builder.finish([reader.read(placed.node, placed.index_map)])
        if scope.statistics.used_by([program]) and not _norm_feeds_only_matmuls(reader, rematerialises):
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
            operators.extend(names)
        elif names:
            reason = refusal or "it loads nothing"
            notes.append(f"the prologue {', '.join(dict.fromkeys(names))} is left to Inductor: {reason}")
            program, _ = reader.builder.finish([reader.load(placed.node, placed.index_map)])
        return map_memory(program, lambda m: _with_padding(m, scope.tensors[m.tensor])) if plain(program) else program

    try:
        lhs = operand(found.lhs, "mk", (m * batch, found.k, found.n), found.k if takes_statistics else None)
        rhs = operand(found.rhs, "kn", (found.k, found.n * batch, m))
        hoisted: dict[int, Program] = {}
        if found.types.accumulator is not DType.F16:
            lhs, rhs, hoisted = hoist_scales(lhs, rhs)
        program = _scale_and_add_bias(found, scope, hoisted, lhs, rematerialises)
    except Refusal as error:
        raise Refusal(error.cause, f"an operand can't be read: {error}") from error
    if found.widens_nvfp4:
        notes.append(f"widening: {found.target.name} has no NVFP4 instruction, so it is widened in registers")
    scaling = found.types.scaling
    scales = tuple((Op("load", scaling.dtype, memory=memory),) for memory in found.block_scales if scaling)
    return Seed(found, Product(lhs, rhs, found.k, scales=scales), program, found.n, tuple(operators), tuple(notes))


def _reads_codes(program: Program, axes: str, scope: Scope) -> bool:
    """Whether it reads fewer bytes than the wide weight has, and needs nothing to be written for it."""
    tensors = [scope.tensors[memory.tensor] for _, memory in loads(program)]
    return bytes_read(program, axes) < program[-1].dtype.bytes and all(map(scope.flow.is_realized, tensors))


def _read_weight(placed: Placed, weight: Dequantised, reader: Reader, notes: list[str]) -> tuple[Program, list[str]]:
    """Return a dequantisation and its operators' names, or else a load of the wide weight, and note why."""
    weights = WeightReader(reader, weight)
    try:
        program = weights.program(placed.node, placed.index_map)
    except Refusal as error:
        megabytes = weight.elements * fake(placed.node).itemsize / 1e6
        note = f"Inductor writes the dequantised weight on each call ({megabytes:.3g} MB)"
        is_dynamic = not all(is_static(size) for node in weight.stored for size in reader.scope.shape(node))
        notes.append(f"{note}, because {error}{_STATIC_SIZES if is_dynamic else ''}")
        return reader.builder.finish([reader.load(placed.node, placed.index_map)])[0], []
    return program, [aten_name(node) for node in reader.scope.flow.in_order(set(weights.computed))]


def _scale_and_add_bias(
    found: Contraction, scope: Scope, hoisted: dict[int, Program], lhs: Program, rematerialises: Rematerialises
) -> Program:
    builder, dtype = Builder(), accumulator_dtype(found.types.lhs)
    statistics = set(scope.statistics.used_by([lhs]))  # from which a row's scale may follow, in siblings too
    reader = Reader(scope, builder, found.node, rematerialises if statistics else lambda user: user is found.node)
    reader.statistics |= statistics

    def scaled(value: int, by: float) -> int:
        return value if by == 1 else builder.apply("mul", value, builder.constant(by, dtype))

    result = builder.add(Op("product", dtype, index=0))
    moved = {side: builder.splice(scale)[-1] for side, scale in hoisted.items()}
    factors = [reader.read(scale.node, scale.index_map) for scale in found.scales]
    for side, factor in moved.items():
        result = rescaled(builder, result, factor, side)
    for factor in factors:
        result = builder.apply("mul", result, builder.cast(factor, dtype))
    result = scaled(result, found.alpha)
    if found.bias:
        bias = builder.cast(reader.read(found.bias.node, found.bias.index_map), dtype)
        result = builder.apply("add", result, scaled(bias, found.beta))
    program, (last,) = builder.finish([builder.cast(result, found.types.result)])
    assert last == len(program) - 1
    return program


def _with_padding(memory: Memory, tensor: Node) -> Memory:
    """Let an access to one of our aligned copies run on into its zeros, so that masks don't cut its loads short."""
    if ZERO_PADDED not in tensor.meta:
        return memory
    vector = 16 // fake(tensor).itemsize
    terms = (
        Term(replace(t.subaxis, extent=cdiv(t.subaxis.extent, vector) * vector), 1) if t.stride == 1 else t
        for t in memory.access.terms
    )
    return replace(memory, access=replace(memory.access, terms=tuple(terms)))


def _norm_feeds_only_matmuls(reader: Reader, rematerialises: Rematerialises) -> bool:
    """Whether what the reader has normalised goes only to contractions that will do the same, as Q, K and V do.

    Otherwise Inductor's kernel would stay, and write the result as cheaply as not.
    """
    program, computed = tuple(reader.builder.ops), {node for node, _ in reader.computed}
    axes, normalised = axes_of(program), reading_statistics(program)
    pending = [node for (node, _), value in reader.computed.items() if value in normalised and "k" in axes[value]]
    seen = set(pending)
    while pending:
        node = pending.pop()
        for user in reader.scope.flow.consumers(node):
            if user in computed or user in seen or has_two_results(user) or aten_reduction(user):
                continue
            if rematerialises(user) and (not is_contraction(user) or _is_left_operand(node, user, reader)):
                continue
            # A sibling may cast or quantise it in nodes of its own.
            is_cast = can_translate(user) or aten_name(user) == "convert_element_type"
            if not is_cast or len(seen) > _SEARCH_LIMIT:
                return False
            if reader.scope.effects.to_hoist([user], reader.anchor, {reader.anchor}) is None:
                return False
            seen.add(user)
            pending.append(user)
    return True


def _is_left_operand(node: Node, contraction: Node, reader: Reader) -> bool:
    """Whether the node is the contraction's left operand, with the anchor's rows and so with the same statistics."""
    (lhs, rhs, _), scope = operands(contraction), reader.scope
    model = operands(reader.anchor)[0]
    is_alike = (scope.shape(lhs), scope.strides(lhs)) == (scope.shape(model), scope.strides(model))
    return is_alike and base_of(lhs) is node and base_of(rhs) is not node


def seed_in_parts(found: Contraction, scope: Scope, rematerialises: Rematerialises) -> Seed | None:
    """Return a seed that reads an operand from the parts of a `cat` along K, or None where it is as well read whole.

    `cat([h, x], 1) @ w` becomes `h @ w[:64] + x @ w[64:]`, at any widths, and the `cat` is never written. The parts are
    products with one accumulator, so the sum is rounded once, as in eager.
    """
    if found.groups or found.block_scales or not found.types.lhs.is_float or found.types.lhs.bits < 16:
        return None
    for side, placed in enumerate((found.lhs, found.rhs)):
        if pieces := _pieces(placed, found, scope, rematerialises):
            try:
                return _joined(found, side, pieces, scope, rematerialises)
            except Refusal:
                return None  # a piece can't be read, but the whole may be
    return None


def _pieces(
    operand: Placed, found: Contraction, scope: Scope, rematerialises: Rematerialises
) -> list[tuple[Placed, int]]:
    """Return each piece with its width, if the operand is a `cat` along K beneath its views and one cast."""
    flow = scope.flow
    node, index_map = operand.node, operand.index_map
    casts: list[Node] = []
    while not flow.producer(node):
        if aten_name(node) == "convert_element_type" and not casts:
            casts.append(node)
            (node,) = tensor_arguments(node)
        elif source := beneath(node, index_map, scope.symbols):
            node, index_map = source
        else:
            break
    pieces = pieces_of(node) if aten_name(node) == "cat" and not flow.producer(node) else []
    if not 0 < len(pieces) <= _MAX_PARTS or not scope.effects.may_move(node, found.node):
        return []
    dim = dim_of(node)
    widths = [scope.shape(piece)[dim] for piece in pieces]
    if (index_map[dim],) != spread("k", found.k) or not all(is_static(width) and width > 1 for width in widths):
        return []
    users = (user for value in (node, *casts) for user in flow.consumers(value))
    if any(user not in casts and not rematerialises(user) for user in users):
        return []  # someone else has it written
    # A library call or a loop writes its piece straight into the `cat`, and so do we. Only the others are copied.
    copied = [piece for piece in pieces if flow.is_realized(piece) and not _is_product(beneath_views(piece), scope)]
    if not copied and not casts:
        return []
    return [
        (Placed(piece, (*index_map[:dim], *spread("k", width), *index_map[dim + 1 :])), width)
        for piece, width in zip(pieces, widths, strict=True)
    ]


def _is_product(node: Node, scope: Scope) -> bool:
    return is_contraction(node) or scope.flow.producer(node) is not None


def _joined(
    found: Contraction, side: int, pieces: list[tuple[Placed, int]], scope: Scope, rematerialises: Rematerialises
) -> Seed | None:
    dtype = known_dtype((found.lhs, found.rhs)[side].node)
    seeds = []
    products = []
    start = 0
    for placed, width in pieces:
        part = replace(found, lhs=placed) if side == 0 else replace(found, rhs=placed)
        seeds.append(seed_of(part, scope, rematerialises))
        piece, other = seeds[-1].product.operands[:: 1 if side == 0 else -1]
        window = windowed(other, "k", start, width)
        if window is None or "k" not in axes_of(other)[-1] or seeds[-1].program != seeds[0].program:
            return None
        operands = (_cast(piece, dtype), window)[:: 1 if side == 0 else -1]
        products.append(Product(operands[0], operands[1], width))
        start += width
    read = {scope.tensors[memory.tensor] for product in products for _, memory in loads(product.operands[side])}
    unwritten = [tensor for tensor in read if not scope.flow.is_realized(tensor) and not scope.flow.is_written(tensor)]
    if len(unwritten) > 1 or not parts_pay(products, side, *judged_sizes(found, scope), found.n, found.target):
        return None  # one kernel would have written the whole `cat`
    operators = ("cat", *(name for seed in seeds for name in seed.operators))
    notes = tuple(note for seed in seeds for note in seed.notes)
    return Seed(found, products[0], seeds[0].program, found.n, operators, notes, tuple(products[1:]))


def _cast(program: Program, dtype: DType) -> Program:
    builder = Builder()
    return builder.finish([builder.cast(builder.splice(program)[-1], dtype)])[0]
