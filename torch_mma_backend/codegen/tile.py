"""Prints the work on one output tile: its K loops, its epilogue and its stores."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace

from ..ir.dtype import DType
from ..ir.plan import Kind
from ..ir.program import Memory, Program, needed
from ..ir.region import Product, Scaling, Section, plain
from ..ir.sizes import Size, bounds, cdiv, divides, is_static
from ..planning.addressing import Matrix, as_matrix
from ..planning.selection import promotion_interval
from .context import Context
from .frame import Axis, Frame
from .memory import Block
from .pointwise import Printer
from .text import Lines, atom, count_tiles, plus, sequence, show, times


@dataclass
class Tile:
    out: Lines
    context: Context
    section: Section
    m_start: Size | str
    n_start: Size | str
    share: int = 1  # this is one of so many parts of the tile's columns

    def print(self) -> None:
        schedule = self.context.schedule
        frame = None if self._persistent else self._indices()
        accumulators = {
            index: self.out.assign("acc", f"tl.zeros({self._accumulator_shape}, tl.{schedule.accumulator.triton})")
            for index in dict.fromkeys(product.accumulator for product in self.section.products)
        }
        outside, groups = [], self.context.region.groups
        # Rows after the last group belong to no expert, and read nothing.
        has_expert = groups and groups.axis == "m" and accumulators
        with self.out.block(f"if group < {groups.count}") if groups and has_expert else nullcontext():
            for products in self._loops():
                if frame:
                    outside += self._pointer_loop(frame, products, accumulators)
                else:
                    self._descriptor_loop(products, accumulators)
            if has_expert:
                self._trap(outside)
                outside = []
        if schedule.dependent_launch:
            self.out("tl.extra.cuda.gdc_launch_dependents()")
        if accumulators:
            self.out("")
        if not self._in_halves:
            outside += self._epilogue(frame, {index: self._finished(name) for index, name in accumulators.items()})
        else:
            halves = {index: (self.out.fresh("left"), self.out.fresh("right")) for index in accumulators}
            for index, name in accumulators.items():
                self.out(f"{', '.join(halves[index])} = split_columns({self._finished(name)})")
            for i in range(2):
                half = replace(self, n_start=plus(self.n_start, i * schedule.tile[1] // 2), share=2)
                outside += half._epilogue(None, {index: pair[i] for index, pair in halves.items()})
        self._trap(outside)

    def _trap(self, outside: list[str]) -> None:
        trap = "s_trap 2" if self.context.target.arch.vendor == "amd" else "trap;"
        for each in outside:
            self.out(f'trap_if_any({each}, "{trap}")')

    def _loops(self) -> list[list[Product]]:
        """Triton miscompiles two dots into one accumulator in tensor memory, if they share a loop."""
        if not self.context.target.arch.tensor_memory_columns:
            return self.section.loops()
        loops: list[list[Product]] = []
        for products in self.section.loops():
            shared = len({each.accumulator for each in products}) < len(products)
            loops += [[each] for each in products] if shared else [products]
        return loops

    @property
    def _in_halves(self) -> bool:
        schedule = self.context.schedule
        return schedule.subtiles == 2

    @property
    def _persistent(self) -> bool:
        return self.context.schedule.kind is Kind.PERSISTENT

    @property
    def _sizes(self) -> dict[str, int]:
        m, n, k = self.context.schedule.tile
        return {"m": m, "n": n // self.share, "k": k}

    @property
    def _orders(self) -> tuple[str, str, str]:
        """The axes of the left operand, the right operand and the accumulator, as the kernel holds them."""
        schedule = self.context.schedule
        if schedule.kind is Kind.GEMV:
            return ("km", "kn", "kn") if schedule.tile[0] == 1 else ("mk", "nk", "mk")
        return ("km", "nk", "nm") if schedule.swap else ("mk", "kn", "mn")

    @property
    def _accumulator_shape(self) -> tuple[int, ...]:
        return tuple(self._sizes[axis] for axis in self._orders[2])

    def _indices(self) -> Frame:
        region, frame = self.context.region, Frame({}, self.context.cast)
        ragged = region.groups is not None and region.groups.axis == "m"
        for name, start, end in (
            ("m", self.m_start, "m_end" if ragged else region.m),
            ("n", self.n_start, self.section.n),
        ):
            tile = self._sizes[name]
            index = self.out.assign(name, show(plus(start, frame.arange(tile))))
            whole = not isinstance(end, str) and divides(tile, end)
            mask = None if whole else self.out.assign(f"{name}_mask", f"{index} < {show(end)}")
            frame = frame.with_axis(name, Axis(index, tile, start, end, mask))
        return frame

    def _k_range(self, k: Size) -> tuple[Size | str, Size | str, Size | str, bool]:
        """This program's share of K: its start, end and length, and whether that is whole tiles."""
        out, groups, tile = self.out, self.context.region.groups, self._sizes["k"]
        splits = self.context.schedule.split_k
        if groups and groups.axis == "k":
            return "group_start", "group_end", "group_end - group_start", False
        if splits == 1:
            return 0, k, k, divides(tile, k)
        share = times(count_tiles(k, tile * splits), tile)
        share = share if is_static(share) else out.assign("k_share", show(share))
        start = out.assign("k_start", show(times("split", share)))
        if is_static(k) and k % (tile * splits) == 0:
            return start, k, share, True
        return start, k, f"tl.minimum({share}, {show(k)} - {start})", divides(tile, k)

    def _pointer_loop(self, frame: Frame, products: list[Product], accumulators: dict[int, str]) -> list[str]:
        out, tile = self.out, self._sizes["k"]
        start, end, length, whole = self._k_range(products[0].k)
        index, loop = out.assign("k", show(plus(start, frame.arange(tile)))), out.fresh("k0")
        mask = None if whole else out.fresh("k_mask")
        frame = frame.with_axis("k", Axis(index, tile, start, end, mask, loop, aligned=start != "group_start"))
        lhs = self._operand(products[0].lhs, frame.pick(self._orders[0]), "a")
        rhs = [self._operand(product.rhs, frame.pick(self._orders[1]), "b") for product in products]
        scaling = self.context.region.types.scaling
        orders = ("mk", "nk") if scaling is Scaling.MX else self._orders
        scales = {
            program: self._scale(program, frame.pick(order))
            for program, order in dict.fromkeys(pair for p in products for pair in zip(p.scales, orders, strict=False))
        }
        if not is_static(length) and not isinstance(length, str) and bounds(length)[0] > 0:
            out(f"tl.assume({show(length)} > 0)")
        with self._k_loop(loop, length, products, accumulators) as sums:
            if mask:
                out(f"{mask} = {index} < {atom(end)} - {loop}")
            left, *rights = (self._operand_tile(operand) for operand in (lhs, *rhs))
            for product, right in zip(products, rights, strict=True):
                factors = [scales[each].filled(0, scaling.block_size) for each in product.scales if scaling]
                self._multiply(sums[product.accumulator], left, right, factors)
            for operand in (lhs, *rhs, *scales.values()):
                operand.advance()
        return [each for operand in (lhs, *rhs) for each in operand.outside]

    @contextmanager
    def _k_loop(
        self, loop: str, length: Size | str, products: list[Product], accumulators: dict[int, str]
    ) -> Iterator[dict[int, str]]:
        """Yields what to multiply into: the accumulators, or partial sums that are added to them every so often."""
        out, tile = self.out, self._sizes["k"]
        interval = promotion_interval(self.context.region.types, self.context.target)
        zeros = f"tl.zeros({self._accumulator_shape}, tl.float32)"
        promoted = dict.fromkeys(each.accumulator for each in products) if interval > tile else {}
        partial = {index: out.assign("partial", zeros) for index in promoted}
        with out.block(f"for {loop} in range(0, {show(length)}, {tile})"):
            yield accumulators | partial
            if partial:
                with out.block(f"if {loop} % {interval} == {interval - tile}"):
                    for index, name in partial.items():
                        out(f"{accumulators[index]} += {name}")
                        out(f"{name} = {zeros}")
        if not is_static(length) or cdiv(length, tile) * tile % (interval or 1):
            for index, name in partial.items():
                out(f"{accumulators[index]} += {name}")

    def _operand(self, program: Program, frame: Frame, label: str) -> Printer:
        printer = Printer(
            self.out, program, frame, [len(program) - 1], scalars=self.context.scalars, label=label,
            rounds_bf16=self.context.target.arch.rounds_bf16,
        )  # fmt: skip
        printer.hoist()
        return printer

    def _scale(self, program: Program, frame: Frame) -> Printer:
        """A scale that all the tile's rows or columns share is loaded once."""
        (load,), (name,) = program, set(frame.axes) - {"k"}
        assert load.memory
        access, side = load.memory.access, frame.axes[name].tile
        if self.context.region.types.scaling is Scaling.BLOCK and all(
            t.subaxis.step >= side for t in access.along(name)
        ):
            program = (replace(load, memory=replace(load.memory, access=access.coarse(name, side))),)
            frame = frame.coarse(name, side)
        return self._operand(program, frame, "scale")

    def _operand_tile(self, operand: Printer) -> str:
        program = operand.program
        text = operand.filled(len(program) - 1, 2 if self.context.region.types.lhs is DType.E2M1 else 1)
        if plain(program):
            return text
        if mask := operand.frame.mask({"k"}):
            # A prologue may turn the zeros of masked lanes into something else.
            text = f"tl.where({mask}, {text}, tl.zeros((1, 1), tl.{program[-1].dtype.triton}))"
        return self.out.assign(f"{operand.label}_operand", text)

    def _descriptor_loop(self, products: list[Product], accumulators: dict[int, str]) -> None:
        k, loop = products[0].k, self.out.fresh("k0")

        def load(operand: Program, order: str) -> str:
            memory = plain(operand)
            matrix = as_matrix(memory, operand[0].dtype, order)
            assert memory and matrix
            text = self._described_load(memory, matrix, k, loop)
            text = text if matrix.axes[-1] == order[1] else f"tl.trans({text})"
            return self.out.assign(f"{memory.tensor}_tile", text)

        if not is_static(k):
            self.out(f"tl.assume({show(k)} > 0)")  # the launcher has checked it
        with self._k_loop(loop, k, products, accumulators) as sums:
            left = load(products[0].lhs, self._orders[0])
            rights = [load(product.rhs, self._orders[1]) for product in products]
            for product, right in zip(products, rights, strict=True):
                self._multiply(sums[product.accumulator], left, right)

    def _described_load(self, memory: Memory, matrix: Matrix, k: Size = 0, loop: str = "") -> str:
        descriptor, starts = self._describe(memory, matrix, k, loop)
        text, shape = f"{descriptor}.load([{starts}])", tuple(self._sizes[axis] for axis in matrix.axes[-2:])
        return f"tl.reshape({text}, {shape})" if len(matrix.axes) > 2 else text

    def _describe(self, memory: Memory, matrix: Matrix, k: Size = 0, loop: str = "") -> tuple[str, str]:
        region = self.context.region
        extents = {"b": region.batch, "m": region.m, "n": self.section.n, "k": k}
        starts = {"b": "batch", "m": self.m_start, "n": self.n_start, "k": loop}
        descriptor = self.context.describe(memory, matrix, extents, self._sizes)
        return descriptor, sequence(starts[axis] for axis in matrix.axes)

    def _multiply(self, accumulator: str, left: str, right: str, scales: Sequence[str] = ()) -> None:
        schedule, types = self.context.schedule, self.context.region.types
        dtype = f"tl.{schedule.accumulator.triton}"
        if schedule.kind is Kind.GEMV:
            if types.lhs.bits != schedule.accumulator.bits:
                left, right = f"{left}.to({dtype})", f"{right}.to({dtype})"
            total = (
                f"tl.fma({left}, {right}, {accumulator})" if types.lhs.is_float else f"{accumulator} + {left} * {right}"
            )
            self.out(f"{accumulator} = {total}")
            return
        if types.scaling is Scaling.MX:
            sides = zip((left, right), scales, (types.lhs, types.rhs), strict=True)
            scaled = [f'{operand}, {scale}, "{kind.short}"' for operand, scale, kind in sides]
            self.out(
                f"{accumulator} = tl.dot_scaled({', '.join(scaled[:: -1 if schedule.swap else 1])}, {accumulator})"
            )
            return
        options = f'input_precision="{"tf32" if schedule.tf32 else "ieee"}", out_dtype={dtype}'
        operands = f"{right}, {left}" if schedule.swap else f"{left}, {right}"
        if scales:
            self.out(f"{accumulator} += tl.dot({operands}, {options}) * ({' * '.join(scales)})")
            return
        if 0 < promotion_interval(types, self.context.target) <= schedule.tile[2]:
            # At 0, Triton would fold the addition back into the dot. Above the K tile, it adds nothing itself.
            self.out(f"{accumulator} += tl.dot({operands}, {options}, max_num_imprecise_acc={schedule.tile[2]})")
            return
        self.out(f"{accumulator} = tl.dot({operands}, {accumulator}, {options})")

    def _finished(self, accumulator: str) -> str:
        """The accumulator as an M x N tile in the type that epilogues compute in."""
        order = self._orders[2]
        if "k" in order:
            accumulator = f"tl.sum({accumulator}, {order.index('k')}, keep_dims=True)"
        elif order == "nm":
            accumulator = f"tl.trans({accumulator})"
        return accumulator + (".to(tl.float32)" if self.context.schedule.accumulator is DType.F16 else "")

    def _epilogue(self, frame: Frame | None, products: dict[int, str]) -> list[str]:
        program, stores = self.section.epilogue, self.section.stores
        loaded = {
            value: self._described_load(op.memory, matrix)
            for value, op in enumerate(program)
            if op.kind == "load" and op.memory and (matrix := self._rows(op.memory, op.dtype))
        }
        matrices = {store: self._stored_rows(store.memory, program[store.value].dtype) for store in stores}
        if frame is None:
            indexed = any(op.memory and op.kind != "scalar" and i not in loaded for i, op in enumerate(program))
            frame = self._indices() if indexed or not all(matrices.values()) else Frame({})
        results = [store.value for store in stores]
        printer = Printer(self.out, program, frame, results, products, self.context.scalars, loaded=loaded)
        for store, matrix in matrices.items():
            for each in needed(program, [store.value]):
                value = printer.text(each)
            if matrix:
                descriptor, starts = self._describe(store.memory, matrix)
                if len(matrix.axes) > 2:
                    value = f"tl.reshape({value}, {(1, self._sizes['m'], self._sizes['n'])})"
                self.out(f"{descriptor}.store([{starts}], {value})")
            else:
                self.out(Block.of(store.memory, frame, whole=True).store(value))
        return printer.outside

    def _stored_rows(self, memory: Memory, dtype: DType) -> Matrix | None:
        """TMA writes on to the next multiple of 16 bytes, so a row must end there."""
        matrix, n = self._rows(memory, dtype), self.section.n
        if matrix is None or divides(16 // dtype.bytes, n):
            return matrix
        return None if is_static(n) else replace(matrix, unproven=(*matrix.unproven, n))

    def _rows(self, memory: Memory, dtype: DType) -> Matrix | None:
        """An epilogue's tile that TMA can move: row-major, with rows of 16 bytes or more."""
        fit = self._persistent and self._sizes["n"] * dtype.bytes >= 16
        matrix = as_matrix(memory, dtype, "mn") if fit else None
        return matrix if matrix and matrix.axes[-1] == "n" else None
