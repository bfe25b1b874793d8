"""Emits attention for one tile of rows. Each round of a loop takes one tile of keys:

    scores = epilogue(q @ k)
    decay = exp(row_max - new_max)
    weights = exp(scores - new_max)
    row_sum = row_sum * decay + sum(weights)
    acc = acc * decay + weights @ v

A head that is no power of two is held in pieces, as 64 and 32 for 96. `walk.py` says which tiles each loop takes.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from ...analysis.activations import Activation, Curve
from ...codegen.kernel_ir import ops
from ...codegen.kernel_ir.nodes import INT, Comment, Effect, Expr, Index, Type, binary
from ...codegen.lowering.activations import approximate
from ...codegen.lowering.emitter import Emitter
from ...codegen.lowering.epilogue import emit_epilogue
from ...codegen.lowering.frame import Frame, Span, make_span
from ...codegen.lowering.k_loop import load_operand
from ...codegen.lowering.pointers import Pointers
from ...codegen.lowering.programs import Expansion
from ...codegen.lowering.reductions import reduce_along, without_masked
from ...ir import Combine, DType, Op, Program
from ...ir.attention import parts_of, program_of
from ...ir.program import needed, number
from ...ir.sizes import divides
from ..back_to_back.layout import pieces
from ..gemm.multipliers import Dot
from .masks import Threshold, mask_of
from .softmax import greater, normaliser, shift_for, weight
from .walk import Tiles, any_row, locate_rows, plan_walk

_LEAST_FACTOR = 2.0**-32


def emit_attention(out: Emitter, first_program: Index, *, has_interior: bool, is_invariant: bool) -> None:
    mask = mask_of(out.region)
    scores = mask.scores
    # Coming back for earlier tiles would add a row's terms in an order that depends on the rows beside it.
    seen = mask.seen._replace(first=None) if is_invariant and mask.may_come_back else mask.seen
    rows = locate_rows(out, first_program)
    attention = _Attention(rows)
    walk = plan_walk(rows, seen, mask.interior if has_interior else None)
    if has_interior:
        out.add(Comment("Keys that every row sees"))
        attention.take_first(walk.interior, mask.interior_scores, whole=True)
    if walk.masked.first != walk.masked.end:
        out.add(Comment("Keys that some rows may not see" if has_interior else "Keys"))
        take = attention.take if has_interior or is_invariant else attention.take_first
        take(walk.masked, scores)
    if mask.may_come_back and any(seen):
        out.add(Comment("The mask is finite, so skipped keys count in a row that has found none with a higher score"))
        highest = attention.highest_known(walk.last_seen) if out.config.split_k > 1 else attention.row_max
        with out.when(attention.has_row_without_key(highest)):
            attention.take(walk.skipped, scores)
    if out.config.dependent_launch:
        out.add(Effect(ops.call("tl.extra.cuda.gdc_launch_dependents")))
    out.add(Comment("Epilogue"))
    attention.finish()


class _Attention:
    """The queries of one tile of rows, and the state that the loops over the keys carry."""

    def __init__(self, rows: Frame) -> None:
        self.rows = rows
        self.out = out = rows.out
        self.parts = parts = parts_of(out.region)
        self.mask = mask_of(out.region)
        self.dot = Dot(out.context).dot
        held = self._pieces("k", parts.head_size) if out.config.tile[2] >= parts.head_size else []
        self.queries = {span: load_operand(parts.queries, rows.with_span("k", span)) for span in held}
        self.row_max = out.let("row_max", ops.full(-math.inf, DType.F32, rows.shape))
        self.row_sum = out.let("row_sum", ops.zeros(rows.shape, DType.F32))
        self.sums = {
            span: out.let("acc", ops.zeros((*rows.shape, span.size), DType.F32))
            for span in self._pieces("n", parts.value_size)
        }

    def _pieces(self, axis: str, width: int) -> list[Span]:
        found = pieces(width, self.out.region, self.out.target)
        return [make_span(self.out, axis, first, size, width, whole=first + size <= width) for first, size in found]

    def take_first(self, tiles: Tiles, scores: Program, *, whole: bool = False) -> None:
        """Emits the first loop. No maximum is known before it, so the scores' last factor can join log2(e)."""
        unscaled, scale = _without_factor(scores, len(scores) - 1)
        self.take(tiles, program_of(scores, unscaled), scale, whole=whole)
        if scale != 1:
            # The program's own steps scale the maximum, so that it ties with an equal score of a later loop.
            stand_in = Op("product", DType.F32, index=0)
            steps = program_of((*scores[:unscaled], stand_in, *scores[unscaled + 1 :]), len(scores) - 1)
            scaling = Expansion(steps, self.rows, given={steps.index(stand_in): self.row_max})
            self.out.update(self.row_max, scaling.value(len(steps) - 1))

    def take(self, tiles: Tiles, scores: Program, scale: float = 1.0, *, whole: bool = False) -> None:
        """Emits a loop over tiles of keys. `whole` says that none of them reaches past the last key."""
        with self._loop(tiles, whole=whole) as keys:
            self._weigh(self._scores(scores, keys), scale, keys)

    def has_row_without_key(self, highest: Expr) -> Expr:
        """Says whether some row's `highest` score is too low to outweigh the keys that were skipped."""
        return any_row(self.rows, binary("<", highest, ops.full(self.mask.ceiling / 2, DType.F32)))

    def highest_known(self, tiles: Tiles) -> Expr:
        """Returns a score that each row has in some split. A split whose own are too low looks at those of `tiles`.

        Most splits of an almost empty cache have no tile, and would otherwise come back for all the rest of it.
        """
        out = self.out
        highest = out.let("highest", self.row_max)
        with out.when(self.has_row_without_key(highest)), self._loop(tiles, whole=False) as keys:
            scores = self._scores(self.mask.scores, keys)
            out.update(highest, greater(highest, ops.call("tl.max", scores, 1, gives=highest.type)))
        return highest

    @contextmanager
    def _loop(self, tiles: Tiles, *, whole: bool) -> Iterator[Span]:
        """Opens a loop over tiles, and yields the keys of a round."""
        out = self.out
        size = out.config.tile[1]
        keys = out.region.keys
        gap = 0 if tiles.gap_first == tiles.gap_end else out.name("gap", tiles.gap_end - tiles.gap_first)
        counter = out.var("key_tile", INT)
        end = out.name("end", tiles.end - gap)
        with out.when(self._guard(tiles.first, end)), out.loop("k", counter, (tiles.first, end, 1)):
            tile = counter if gap == 0 else ops.where(binary("<", counter, tiles.gap_first), counter, counter + gap)
            start = out.name("key_start", out.widen(tile) * size)
            yield make_span(out, "key", start, size, ops.size(keys), whole=whole or divides(size, keys))

    def _guard(self, first: Index, end: Index) -> Expr | None:
        """Returns the condition of a branch around a loop of wgmma that may run no round, and waits before it.

        The path around the loop also defines the sums. ptxas serialises every wgmma of the kernel unless it sees that
        none is in flight there, for which it needs both this wait and the loop's own last wait inside the branch.
        """
        if not self.out.config.uses_wgmma or (isinstance(first, int) and isinstance(end, int)):
            return None
        self.out.add(Effect(ops.call("wait_for_wgmma")))
        return binary("<", first, end)

    def _scores(self, program: Program, keys: Span) -> Expr:
        out = self.out
        frame = self.rows.with_span("n", keys)
        last = len(program) - 1
        expansion = Expansion(program, frame, [last])
        if program == self.mask.scores:
            for threshold in self.mask.thresholds:
                expansion.values[threshold.value] = self._compared(threshold, frame)
        products = [value for value, op in enumerate(program) if op.kind == "product"]
        for value, op in enumerate(program):
            if op.kind == "load" and not set(products) & set(needed(program, [value])):
                expansion.value(value)  # so that the product hides its latency
        expansion.values |= dict.fromkeys(products, self._multiply(frame))
        for value, op in enumerate(program):
            # The error of this tanh is far below that of rounding the weights to 16 bits.
            if op.kind == "tanh" and op.dtype is DType.F32 and not op.exact and out.region.types.lhs.bits == 16:
                x, factor = _without_factor(program, op.args[0])
                tanh = Activation(Curve.TANH, x, linear=factor, cubic=0, scale=1, gated=False)
                expansion.values[value] = out.let("tanh", approximate(out, tanh, expansion.value(x)))
        return out.name("scores", without_masked(expansion.value(last), "n", Combine.MAX, frame))

    def _multiply(self, frame: Frame) -> Expr:
        """Multiplies the queries by a tile of keys. Queries that are too large to hold are loaded in a K loop."""
        out = self.out
        parts = self.parts
        sums = out.let("products", ops.zeros(frame.shape, DType.F32))
        for piece, query in self.queries.items():
            key = load_operand(parts.keys, frame.with_span("k", piece).pick("kn"))
            out.update(sums, self.dot(query, key, sums))
        if self.queries:
            return sums
        depth = out.config.tile[2]
        index = out.let("k", out.arange(depth))
        counter = out.var("k0", INT)
        with out.loop("k", counter, (0, parts.head_size, depth)):
            is_whole = divides(depth, parts.head_size)
            mask = None if is_whole else out.let("k_mask", binary("<", index, parts.head_size - counter))
            inside = frame.with_span("k", Span(index, 0, parts.head_size, mask, counter))
            query = load_operand(parts.queries, inside.pick("mk"))
            out.update(sums, self.dot(query, load_operand(parts.keys, inside.pick("kn")), sums))
        return sums

    def _compared(self, threshold: Threshold, frame: Frame) -> Expr:
        """Computes a comparison of positions as one of the keys' indices, with a limit that every round shares."""
        key = Expansion(threshold.key, frame).value(len(threshold.key) - 1)
        index = ops.call(".to", key, self.out.index_type or DType.I32, gives=Type(DType.I32, key.shape))
        keys = frame.orient("n", frame.spans["n"].index)
        return self.out.let("compared", binary("<" if threshold.before else ">=", keys, self.out.let("limit", index)))

    def _weigh(self, scores: Expr, scale: float, keys: Span) -> None:
        out = self.out
        new_max = out.let("new_max", greater(self.row_max, ops.call("tl.max", scores, 1, gives=self.row_max.type)))
        shift = shift_for(out, new_max)
        decay = out.let("decay", weight(self.row_max, shift, scale))
        weights = out.let("weights", weight(scores, _column(shift), scale))
        out.update(self.row_max, new_max)
        out.update(self.row_sum, binary("*", self.row_sum, decay) + reduce_along(weights, 1, Combine.SUM))
        rounded = out.name("rounded_weights", self._rounded(weights))
        for columns, sums in self.sums.items():
            values = load_operand(self.parts.values, replace(self.rows, spans={"k": keys, "n": columns}))
            out.update(sums, self.dot(rounded, values, binary("*", sums, _column(decay))))

    def _rounded(self, weights: Expr) -> Expr:
        """Rounds weights to the values' type. They are at most 1, which spares some chips a long conversion."""
        dtype = self.parts.values[-1].dtype
        if dtype is DType.BF16 and not self.out.target.arch.rounds_bf16:
            return ops.cast(ops.call("nearest_bf16", weights, gives=weights.type), dtype, fp_downcast_rounding="rtz")
        return weights if dtype is DType.F32 else ops.cast(weights, dtype)

    def finish(self) -> None:
        """Divides by the softmax's sum, and emits the second product's epilogue."""
        out = self.out
        parts = self.parts
        section = out.region.sections[1]
        sink = Expansion(parts.sink, self.rows).value(len(parts.sink) - 1) if parts.sink else None
        factor = normaliser(out, self.row_max, self.row_sum, sink, is_safe=parts.is_safe)
        of_rows = [store for store in section.stores if section.epilogue[store.value].kind == "softmax_state"]
        for store in of_rows:
            state = (self.row_max, self.row_sum)[section.epilogue[store.value].index or 0]
            out.add(Effect(Pointers.of(store.memory, self.rows, whole=True).store(state)))
        section = replace(section, stores=tuple(store for store in section.stores if store not in of_rows))
        for columns, sums in self.sums.items():
            result = out.let("result", binary("*", sums, _column(factor)))
            emit_epilogue(section, self.rows.with_span("n", columns), {0: result})


def _column(rows: Expr) -> Expr:
    return ops.place(rows, 0, 2)


def _without_factor(program: Program, value: int) -> tuple[int, float]:
    """Takes constant factors off a value, and returns what is left and their product: `x * 0.25 / 5` is x and 0.05.

    Each is at most 1, so that no step could overflow, and positive, so that the order of values is kept.
    """
    op = program[value]
    if op.kind in ("mul", "div"):
        for other, constant in (op.args, op.args[::-1]) if op.kind == "mul" else (op.args,):
            if program[constant].kind == "constant" and (given := number(program[constant])) > 0:
                source, earlier = _without_factor(program, other)
                factor = given if op.kind == "mul" else 1 / given
                if factor <= 1 and factor * earlier >= _LEAST_FACTOR:
                    return source, factor * earlier
    return value, 1.0
