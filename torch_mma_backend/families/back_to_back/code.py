"""Emits a back-to-back GEMM for one tile of rows. `layout.py` says how each section goes through its columns."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace

from ...codegen.kernel_ir import ops
from ...codegen.kernel_ir.nodes import INT, Comment, Expr, Index, Var
from ...codegen.lowering.emitter import Emitter
from ...codegen.lowering.epilogue import emit_epilogue
from ...codegen.lowering.frame import Frame, Span, make_span
from ...codegen.lowering.k_loop import k_loop, load_operand, zeros_past_k
from ...codegen.lowering.programs import Expansion
from ...codegen.lowering.schedulers import locate_program
from ...codegen.lowering.tile import with_statistics
from ...ir import Product, Program, Section
from ...ir.chains import loaded, stored
from ...ir.region import plain
from ...ir.sizes import divides
from ..gemm.multipliers import Dot, widened_sums
from .layout import MAX_HELD, Walk, pieces, walks

Sums = dict[Span, dict[int, Var]]  # for each piece of a section's columns, its accumulators


def emit_chain(out: Emitter, first_program: Index) -> None:
    place, _ = locate_program(out, first_program, 1)
    region, rows = out.region, out.config.tile[0]
    span = make_span(out, "m", place.m_start, rows, ops.size(region.m), whole=divides(rows, region.m))
    chain = _Chain(with_statistics(Frame(out, {"m": span}, place.scalars)))
    layers = enumerate(zip(region.sections, walks(region), strict=True))
    for i, (section, walk) in layers:
        out.add(Comment(f"Layer {i}: {section.n} columns, {walk}"))
        if walk is Walk.HELD:
            chain.held(section)
        elif walk is Walk.SWEPT:
            chain.swept(section)
        else:
            _, (reader, _) = next(layers)
            chain.in_chunks(section, reader)


class _Chain:
    """A piece of a row is known by its span, which serves as n where it is made and as k where it is used."""

    def __init__(self, rows: Frame) -> None:
        self.rows, self.out, self.context = rows, rows.out, rows.out.context
        self._spans: dict[int, list[Span]] = {}
        self._results: dict[Span, dict[str, Expr]] = {}  # each intermediate's piece
        self._operands: dict[tuple[Program, Span], Expr] = {}  # so that a skip connection's input is loaded once

    def held(self, section: Section) -> None:
        sums = self._zeros(section, self._pieces(section.n))
        self._multiply(section.products, sums)
        self._finish(section, sums)

    def swept(self, section: Section) -> None:
        with self._chunks(section):
            pass  # each n_chunk is only stored

    def in_chunks(self, section: Section, reader: Section) -> None:
        results = set(stored(section))
        takers = [product for product in reader.products if results & set(loaded(product.lhs))]
        sums = self._zeros(reader, self._pieces(reader.n))
        with self._chunks(section) as n_chunk:
            for product in takers:
                self._step(product, self._left(product.lhs, n_chunk), n_chunk, sums)
        self._multiply([product for product in reader.products if product not in takers], sums)
        self._finish(reader, sums)

    @contextmanager
    def _chunks(self, section: Section) -> Iterator[Span]:
        """Opens the loop over a section's columns, and yields the n_chunk once it is computed."""
        out, size = self.out, self.context.config.tile[1]
        for product in section.products:
            for depth in self._pieces(product.k) if product.k <= MAX_HELD else ():
                self._left(product.lhs, depth)  # before the loop, which then keeps it
        first = out.var("n_chunk", INT)
        with out.loop("tiles", first, (0, section.n, size)):
            n_chunk = make_span(out, "n", first, size, section.n, whole=divides(size, section.n))
            sums = self._zeros(section, [n_chunk])
            self._multiply(section.products, sums)
            self._finish(section, sums)
            yield n_chunk

    def _pieces(self, width: int) -> list[Span]:
        if width not in self._spans:
            self._spans[width] = [
                make_span(self.out, "n", first, size, width, whole=first + size <= width)
                for first, size in pieces(width, self.context.region, self.context.target)
            ]
        return self._spans[width]

    def _zeros(self, section: Section, columns: Sequence[Span]) -> Sums:
        dtype, indices = self.context.config.accumulator, dict.fromkeys(p.accumulator for p in section.products)
        return {
            span: {index: self.out.let("acc", ops.zeros((*self.rows.shape, span.size), dtype)) for index in indices}
            for span in columns
        }

    def _multiply(self, products: Sequence[Product], sums: Sums) -> None:
        """A short K is multiplied piece by piece, with no loop. A long one comes from memory, in a K loop."""
        for lhs, k in dict.fromkeys((product.lhs, product.k) for product in products):
            sharing = [product for product in products if (product.lhs, product.k) == (lhs, k)]
            if k <= MAX_HELD:
                for depth in self._pieces(k):
                    for product in sharing:
                        self._step(product, self._left(lhs, depth), depth, sums)
                continue
            with k_loop(self.rows, k, None) as inside:
                left = load_operand(lhs, inside)
                for product in sharing:
                    self._step(product, left, inside.spans["k"], sums)

    def _step(self, product: Product, left: Expr, depth: Span, sums: Sums) -> None:
        for columns, accumulators in sums.items():
            right = load_operand(product.rhs, replace(self.rows, spans={"k": depth, "n": columns}))
            accumulator = accumulators[product.accumulator]
            self.out.update(accumulator, Dot(self.context).dot(left, right, accumulator))

    def _left(self, program: Program, depth: Span) -> Expr:
        if (program, depth) not in self._operands:
            frame = self.rows.with_span("k", depth)
            given = _from_registers(program, self._results.get(depth, {}))
            tile = ops.fill(Expansion(program, frame, given=given).value(len(program) - 1), frame.shape)
            if given or not plain(program):
                tile = zeros_past_k(tile, frame)
            self._operands[program, depth] = tile if isinstance(tile, Var) else self.out.let("a_operand", tile)
        return self._operands[program, depth]

    def _finish(self, section: Section, sums: Sums) -> None:
        """Emits the epilogue, which stores the outputs and leaves the intermediates in registers."""
        region = self.context.region
        written = tuple(store for store in section.stores if store.memory.tensor not in region.on_chip)
        for columns, accumulators in sums.items():
            frame, results = self.rows.with_span("n", columns), self._results.setdefault(columns, {})
            wide = {index: widened_sums(tile) for index, tile in accumulators.items()}
            given = _from_registers(section.epilogue, results)
            expansion = emit_epilogue(replace(section, stores=written), frame, wide, given)
            for store in section.stores:
                if store.memory.tensor in region.passed_on:
                    value = ops.fill(expansion.value(store.value), frame.shape)
                    results[store.memory.tensor] = self.out.let(f"{store.memory.tensor}_tile", value)


def _from_registers(program: Program, results: Mapping[str, Expr]) -> dict[int, Expr]:
    """Returns the values that stand in for a program's loads of intermediates."""
    return {i: results[op.memory.tensor] for i, op in enumerate(program) if op.memory and op.memory.tensor in results}
