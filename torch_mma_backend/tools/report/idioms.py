"""Says what a region computes in a model's words, such as "RMSNorm, gated SiLU" for `pow, mean, rsqrt, neg, exp, div`.

It reads the region's programs and no module's name, so a norm that is written by hand is a norm too.
"""

from collections import defaultdict
from collections.abc import Iterator
from functools import lru_cache

from ...ir import Combine, DType, Op, Program, Region
from ...ir.operators import OPERATORS
from ...ir.program import axes_of, needed
from ...ir.region import plain
from .curves import find_curves

SUM_OF_SQUARES = "sum of squares"
_ROWS_FIGURES = ("statistic", "reduce", "partials")
_MINOR = ("scale", "add", "multiply", "cast")  # worth a word only where there is no other


@lru_cache(maxsize=1024)
def idioms_of(region: Region, is_gradient: bool = False) -> tuple[str, ...]:
    """Lists what the region does beside its products, from its prologues to its stores."""
    words = ["attention"] if region.softmax else ["experts"] if region.groups else []
    for section in region.sections:
        for operand in (operand for product in section.products for operand in product.operands):
            words += [] if plain(operand) else _Reader(operand, region, is_gradient).operand()
        words += ["block scales"] if region.types.scaling else []
        words += _Reader(section.epilogue, region, is_gradient).epilogue()
    for memory in (store.memory for section in region.sections for store in section.stores):
        if memory.gather:  # with as many places as rows, it only reorders them, as the experts' results are
            words.append("scatter" if memory.gather.size == region.m else "cache write")
    return tuple(dict.fromkeys([word for word in words if word not in _MINOR] or words))


class _Reader:
    """Names the idioms of one program. Each takes its values, and what is left is named one operation at a time."""

    def __init__(self, program: Program, region: Region, is_gradient: bool) -> None:
        self.program = program
        self.region = region
        self.is_gradient = is_gradient
        self.axes = axes_of(program)
        self.words: dict[int, str] = {}  # by the value that ends the idiom
        self.taken: set[int] = set()
        self.from_product = self._following("product")
        self.from_rows = self._following(*_ROWS_FIGURES)

    def operand(self) -> list[str]:
        loads = [(value, op) for value, op in enumerate(self.program) if op.kind == "load"]
        along_k = {op.dtype for value, op in loads if "k" in self.axes[value] and len(self.axes[value]) > 1}
        is_gathered = any(op.args and "k" not in self.axes[op.args[0]] for _, op in loads)
        if any(dtype.is_fp8 or not (dtype.is_float or dtype is DType.BOOL) for dtype in along_k):
            return ["dequantisation"]
        self._idioms()
        return ["gather"] * is_gathered + (self._in_order() or ["cast"] * (not is_gathered))

    def epilogue(self) -> list[str]:
        self._idioms()
        return self._in_order()

    def _idioms(self) -> None:
        self._activations()
        self._norms()
        self._rotations()
        self._softmaxes()
        self._quantisations()
        for value, op in enumerate(self.program):
            if value not in self.taken and (word := self._single(value, op)):
                self.words[value] = word

    def _in_order(self) -> list[str]:
        return [word for _, word in sorted(self.words.items())]

    def _name(self, word: str, value: int, parts: set[int]) -> None:
        self.words[value] = word
        self.taken |= {value, *parts}

    def _following(self, *kinds: str) -> set[int]:
        """Returns the values of these kinds, and all that are computed from one."""
        found: set[int] = set()
        for value, op in enumerate(self.program):
            if op.kind in kinds or found.intersection(op.args):
                found.add(value)
        return found

    def _of_kind(self, *kinds: str) -> Iterator[tuple[int, Op]]:
        return ((value, op) for value, op in enumerate(self.program) if op.kind in kinds)

    def _beneath(self, value: int) -> int:
        """Looks through casts and constant factors, among them a negation's."""
        op = self.program[value]
        variables = [arg for arg in op.args if self.program[arg].kind != "constant"]
        return self._beneath(variables[0]) if op.kind in ("cast", "mul") and len(variables) == 1 else value

    def _activations(self) -> None:
        for name, result, parts in find_curves(self.program, is_gradient=self.is_gradient):
            gates = {
                value
                for value, op in self._of_kind("mul")
                if value not in parts and result in op.args and self._multiplies_tiles(op)
            }
            self._name(f"gated {name}" if gates else name, result, parts | gates)

    def _multiplies_tiles(self, op: Op) -> bool:
        """Whether neither factor is a constant, or a scale for each row or column."""
        return all(arg in self.from_product or len(self.axes[arg] - {"b"}) > 1 for arg in op.args)

    def _norms(self) -> None:
        """A norm is a root of a sum along the row. LayerNorm also subtracts one."""
        centres = {value for value, op in self._of_kind("sub") if op.args[1] in self.from_rows}
        for root, _ in self._of_kind("rsqrt", "sqrt"):
            parts = set(needed(self.program, [root])) & self.from_rows
            sums = [self.program[part] for part in parts if self.program[part].kind in _ROWS_FIGURES]
            if not sums:
                continue
            widths = {section.n for section in self.region.sections if section.epilogue is self.program}
            is_per_head = any(op.kind == "reduce" and op.reduction and op.reduction.extent not in widths for op in sums)
            name = "LayerNorm" if centres else "RMSNorm"
            self._name(f"per-head {name}" if is_per_head else name, root, parts | centres)
            if centres:  # its shift is no bias of a product's
                self.taken |= {value for value, _ in self._of_kind("add") if root in needed(self.program, [value])}

    def _rotations(self) -> None:
        """A rotation is `a * cos - b * sin` and `b * cos + a * sin`: two sums over the same two columns."""
        sums = defaultdict(set)
        for value, op in self._of_kind("add", "sub"):
            terms = [self.program[self._beneath(arg)] for arg in op.args]
            factors = [[arg for arg in term.args if arg in self.from_product] for term in terms if term.kind == "mul"]
            if list(map(len, factors)) == [1, 1]:
                sums[frozenset(self._beneath(column) for (column,) in factors)].add(value)
        for columns, values in sums.items():
            if len(columns) == len(values) == 2:
                terms_of = {self._beneath(arg) for value in values for arg in self.program[value].args}
                self._name("rotary embedding", max(values), values | terms_of)

    def _softmaxes(self) -> None:
        """An exponential of scores less a figure of their row is a softmax. If it is only summed, it is the divisor."""
        for value, op in self._of_kind("exp", "exp2"):
            shifted = self.program[self._beneath(op.args[0])]
            if value in self.taken or shifted.kind != "sub":
                continue
            shift = shifted.args[1]
            if shift not in self.from_rows and "n" in self.axes[shift]:
                continue
            later = {other for other in range(value, len(self.program)) if value in needed(self.program, [other])}
            kinds = {self.program[other].kind for other in later}
            parts = later | self.from_rows | {self._beneath(op.args[0])}
            self._name("log-sum-exp" if "reduce" in kinds and "div" not in kinds else "softmax", value, parts)

    def _quantisations(self) -> None:
        for value, op in self._of_kind("cast"):
            if (op.dtype.is_fp8 or op.dtype in (DType.I8, DType.U8)) and self.program[
                op.args[0]
            ].dtype is not DType.BOOL:
                self._name("quantisation", value, set(needed(self.program, [value])) - self._sums_of_tiles())

    def _sums_of_tiles(self) -> set[int]:
        return {value for value, op in self._of_kind("add") if len(self.from_product.intersection(op.args)) == 1}

    def _single(self, value: int, op: Op) -> str | None:
        """Names an operation that is no part of a larger idiom. Indices, tests and single numbers get no word."""
        if op.reduction:
            return self._reduction(op)
        is_tile = value in self.from_product or "k" in self.axes[value]
        if op.kind not in OPERATORS or not op.dtype.is_float or not is_tile:
            return None
        others = [self._beneath(arg) for arg in op.args if arg not in self.from_product]
        has_constant = any(self.program[arg].kind == "constant" for arg in op.args)
        if op.kind in ("add", "sub"):
            return self._addend(others[0]) if len(others) == 1 and not has_constant else "add"
        if op.kind == "where" or any(self.program[other].dtype is DType.BOOL for other in others):
            return "mask"
        if op.kind in ("mul", "div"):
            return "multiply" if self._multiplies_tiles(op) else "scale"
        return "clamp" if op.kind in ("maximum", "minimum") and has_constant else op.kind

    def _reduction(self, op: Op) -> str | None:
        assert op.reduction
        if op.kind == "softmax":
            return "sinks" if len(op.args) > 1 else None
        if op.reduction.extent is None:
            return f"top-{op.reduction.count}"
        summed = self.program[self._beneath(op.args[0])] if op.args else op
        is_square = summed.kind == "mul" and summed.args[0] == summed.args[1]
        return SUM_OF_SQUARES if is_square and op.reduction.combine is Combine.SUM else str(op.reduction.combine)

    def _addend(self, value: int) -> str:
        """Tells a bias from a residual. With one row, only the shapes of their tensors differ."""
        memory = self.program[value].memory
        if self.region.softmax:
            is_mask = any(self.program[part].dtype is DType.BOOL for part in needed(self.program, [value]))
            return "mask" if is_mask else "bias or mask"
        if memory and memory.gather and self.region.groups:
            return "bias"
        if self.region.m == 1 and memory and self.program[value].kind == "load":
            return "bias" if len(self.region.buffer(memory.tensor).shape) == 1 else "residual"
        return "residual" if {"m", "n"} <= self.axes[value] or self.region.m == 1 else "bias"
