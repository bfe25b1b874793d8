"""Prints pointwise programs."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from ..ir.dtype import DType
from ..ir.indexing import Access, SubAxis, Term
from ..ir.program import Memory, Op, Program, axes_of, number
from ..ir.sizes import Size
from ..ir.values import whole_range
from .frame import Frame
from .memory import Block
from .text import Lines, atom, plus, show

_INFIX = {
    "add": "+", "sub": "-", "mul": "*", "div": "/", "and": "&", "or": "|", "xor": "^", "shl": "<<", "shr": ">>",
    "eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">=",
}  # fmt: skip
_BUILT_IN = ("abs", "ceil", "erf", "exp", "exp2", "floor", "log", "log2", "where")
_LIBDEVICE = (
    "atan", "cos", "cosh", "erfc", "expm1", "fmod", "log10", "log1p", "pow", "rsqrt", "sin", "sinh",
    "sqrt", "tan", "tanh", "trunc",
)  # fmt: skip
_PARITY = Memory("", Access((Term(SubAxis("k", 1, 2, leading=False), 1),)))
_UNIT_BIT = {DType.BF16: (128, 0x4300), DType.F16: (1024, 0x6400)}  # the number whose last bit is worth 1, and its bits
_F32_NORMAL = (2.0**-126, 3.4e38)


@dataclass
class Printer:
    """Prints the values of one program over one tile, each at most once.

    A value that is the same over runs of k, as a group's scale is, has one element for each run until it meets
    a finer one. The length of those runs is its grain.
    """

    out: Lines
    program: Program
    frame: Frame
    results: Iterable[int]
    # The text of the accumulators, and of the kernel's scalar parameters.
    products: Mapping[int, str] = field(default_factory=dict)
    scalars: Mapping[Size, str] = field(default_factory=dict)
    label: str = ""  # "a" or "b" in an operand, where masked lanes must read as zeros
    loaded: Mapping[int, str] = field(default_factory=dict)  # the text of the loads that don't go through pointers

    rounds_bf16: bool = True

    def __post_init__(self) -> None:
        self._depth = self.frame.axes["k"].tile if "k" in self.frame.axes else 1
        self._grain: dict[int, int] = {}
        self.axes = axes_of(self.program)
        self._uses = Counter([*(arg for op in self.program for arg in op.args), *self.results])
        self._text: dict[int, str] = {}
        self.outside: list[str] = []  # for each gather, the variable that says where an index was out of range
        self._indices: dict[int, str] = {}
        self._carried: dict[int, str] = {}
        self._moving: dict[int, tuple[str, Size]] = {}

    def hoist(self) -> None:
        """Before a K loop: print what doesn't depend on k, and the pointers that the loop only moves."""
        for value, op in enumerate(self.program):
            if "k" not in self.axes[value] and not self._is_whole(value):
                self.text(value)
            elif op.kind == "load" and any("k" in self.axes[arg] for arg in op.args):
                spans = self.frame.coarse("k", self.grain(value)).axes.items()
                shape = tuple(axis.tile if name in self.axes[op.args[0]] else 1 for name, axis in spans)
                self._carried[value] = self.out.assign("outside", f"tl.zeros({shape}, tl.int1)")
            elif op.kind == "load":
                block = self._block(value)
                if (step := block.step) is not None:
                    self._moving[value] = (
                        self.out.assign(f"{block.memory.tensor}_ptrs", block.pointers()),
                        step,
                    )

    def advance(self) -> None:
        for pointers, step in self._moving.values():
            if step != 0:
                self.out(f"{pointers} += {show(step)}")

    def filled(self, value: int, grain: int = 1) -> str:
        """A value with an element for each `grain` positions of k, and for each position of the other axis."""
        text, shape = self._at(value, grain), self.frame.coarse("k", grain).shape
        spans = self._is_whole(value) or set(self.frame.axes) <= self.axes[value]
        spans = spans and (self.grain(value) < self._depth or grain == self._depth)
        return text if spans else f"tl.broadcast_to({text}, {shape})"

    def grain(self, value: int) -> int:
        if value not in self._grain:
            op = self.program[value]
            if op.kind == "load" and ("k" in self.axes[value] or self._is_whole(value)):
                assert op.memory
                found = Block.of(op.memory, self.frame).grain
            else:
                found = 1 if op.kind == "position" and "k" in self.axes[value] else self._depth
            self._grain[value] = min([found, *map(self.grain, op.args)])
        return self._grain[value]

    def _at(self, value: int, grain: int) -> str:
        text, own = self.text(value), self.grain(value)
        return text if own in (grain, self._depth) else f"repeat_{self._along_k}({text}, {own // grain})"

    @property
    def _along_k(self) -> str:
        return "rows" if next(iter(self.frame.axes)) == "k" else "columns"

    def text(self, value: int) -> str:
        if value not in self._text:
            op = self.program[value]
            text = self.loaded.get(value) or self._compute(value, op)
            inline = (
                op.kind == "constant"
                or text.isidentifier()
                or (op.kind == "cast" and self._uses[value] == 1 and atom(text) == text)
            )
            stem = f"{op.memory.tensor}_tile" if op.kind == "load" and op.memory else op.kind
            self._text[value] = text if inline else self.out.assign(stem, text)
        return self._text[value]

    def _is_whole(self, value: int) -> bool:
        """An operand that is just a load has to fill the tile by itself."""
        return bool(self.label) and len(self.program) == 1 and self.program[value].kind == "load"

    def _block(self, value: int) -> Block:
        op = self.program[value]
        assert op.memory
        block = Block.of(op.memory, self.frame, whole=self._is_whole(value))
        if op.memory.gather:
            (index,) = op.args
            if value not in self._indices:
                row, outside = self.out.fresh("row"), self.out.fresh("outside")
                arguments = f"{self._at(index, block.grain)}, {show(op.memory.gather.size)}, {op.memory.gather.wraps}"
                self.out(f"{row}, {outside} = checked_index({arguments})")
                if value in self._carried:
                    self.out(f"{self._carried[value]} |= {outside}")
                self.outside.append(self._carried.get(value, outside))
                self._indices[value] = row + (self.frame.cast or ".to(tl.int32)")
            block = block.gathering(self._indices[value], self.axes[index])
        return block

    def _compute(self, value: int, op: Op) -> str:
        dtype = f"tl.{op.dtype.triton}"
        match op.kind:
            case "load":
                block = self._block(value)
                pointers = self._moving[value][0] if value in self._moving else block.pointers(moving=True)
                zero = "0.0" if op.dtype.is_float else "0"
                return block.load(pointers, zero if self.label or not op.dtype.is_float else None)
            case "partials":
                assert op.memory
                (split,) = op.memory.access.along("s")
                block = Block.of(op.memory.without("s"), self.frame, whole=True)
                return f"sum_partials({block.pointers()}, {block.mask}, {show(split.stride)}, {split.subaxis.extent})"
            case "position":
                assert op.memory
                scalars, vectors = self.frame.offsets(op.memory.access, moving=True)
                return f"tl.cast({show(plus(*vectors, *scalars))}, {dtype})"
            case "scalar":
                assert op.memory
                return f"tl.full((), {op.memory.tensor}, {dtype})"
            case "size":
                return f"tl.full((), {self.scalars[op.size]}, {dtype})"
            case "product":
                assert isinstance(op.index, int)
                return self.products[op.index]
            case "constant":
                return f"tl.full((), {_literal(op)}, {dtype})"
            case "cast" if op.dtype is DType.BOOL:
                return f"{atom(self.text(op.args[0]))} != 0"
            case "cast":
                shorter = self.label and (self._from_codes(value, op) or self._in_16_bits(value, op))
                return shorter or f"{atom(self.text(op.args[0]))}.to({dtype})"
            case "where" if self._alternates(op):
                return f"interleave_{self._along_k}({self.filled(op.args[2], 2)}, {self.filled(op.args[1], 2)})"
        return self._arithmetic(op, self.grain(value))

    def _alternates(self, op: Op) -> bool:
        """Whether a selection takes turns along k, as between the halves of a byte."""
        test = self.program[op.args[0]]
        if (
            test.kind != "eq"
            or not self.label
            or min(map(self.grain, op.args[1:])) < 2
            or not self.frame.axes["k"].aligned
        ):
            return False
        parity, odd = (self.program[arg] for arg in test.args)
        return parity.kind == "position" and parity.memory == _PARITY and odd.kind == "constant" and number(odd) == 1

    def _from_codes(self, value: int, op: Op) -> str | None:
        """A cheaper way to a 16-bit float, for whole numbers that it holds exactly."""
        (source,), codes = op.args, whole_range(self.program, value)
        if self.program[source].dtype.is_fp8 and op.dtype is DType.BF16:
            return f'{atom(self.text(source))}.to(tl.float32).to(tl.bfloat16, fp_downcast_rounding="rtz")'
        if codes is None or op.dtype not in _UNIT_BIT:
            return None
        if op.dtype is DType.BF16 and not self.rounds_bf16:
            return f'{atom(self.text(source))}.to(tl.float32).to(tl.bfloat16, fp_downcast_rounding="rtz")'
        while self.program[source].kind == "cast" and self.program[source].dtype.is_float:
            (source,) = self.program[source].args
        (base, bits), (low, high) = _UNIT_BIT[op.dtype], codes
        if self.program[source].dtype.is_float or not -base <= low <= 0 or high - low >= base:
            return None
        return f"codes_to_float({self.text(source)}, {bits - low:#x}, {float(base - low)}, tl.{op.dtype.triton})"

    def _in_16_bits(self, value: int, op: Op) -> str | None:
        """Adding or multiplying 16-bit floats in f32 and rounding gives what their own instructions give."""
        wide, sides = self.program[op.args[0]], []
        if op.dtype not in _UNIT_BIT or wide.kind not in ("add", "sub", "mul") or wide.dtype is not DType.F32:
            return None
        for index, arg in ((index, self.program[index]) for index in wide.args):
            if arg.kind == "cast" and self.program[arg.args[0]].dtype is op.dtype:
                sides.append(atom(self._at(arg.args[0], self.grain(value))))
            elif sides and arg.kind == "constant" and whole_range(self.program, index) and abs(number(arg)) <= 256:
                sides.append(_literal(arg))
            else:
                return None
        return f" {_INFIX[wide.kind]} ".join(sides)

    def _arithmetic(self, op: Op, grain: int) -> str:
        args = [self._at(arg, grain) for arg in op.args]
        if op.kind not in _LIBDEVICE and len(args) > 1:
            # A bare number takes the type of the value beside it.
            left, right = (self.program[arg] for arg in op.args[-2:])
            if _reads_bare(right) and left.kind != "constant":
                args[-1] = _literal(right)
            elif _reads_bare(left) and right.kind != "constant" and op.kind not in ("shl", "shr"):
                args[-2] = _literal(left)
        if op.kind in _INFIX:
            return f"{atom(args[0])} {_INFIX[op.kind]} {atom(args[1])}"
        if op.kind == "not":
            return f"~{atom(args[0])}"
        if op.kind in ("maximum", "minimum"):
            args += ["propagate_nan=tl.PropagateNan.ALL"] * op.dtype.is_float
        else:
            assert op.kind in _BUILT_IN + _LIBDEVICE, op.kind
        return f"{'libdevice' if op.kind in _LIBDEVICE else 'tl'}.{op.kind}({', '.join(args)})"


def _literal(op: Op) -> str:
    value = number(op)
    return repr(value) if math.isfinite(value) else f'float("{value}")'


def _reads_bare(op: Op) -> bool:
    """Whether Triton gives a literal of this constant the constant's own type."""
    if op.kind != "constant":
        return False
    if op.dtype is DType.F32:
        return number(op) == 0 or _F32_NORMAL[0] <= abs(number(op)) <= _F32_NORMAL[1]
    return op.dtype in (DType.I32, DType.I64) and abs(number(op)) < 2**31
