"""Prints pointwise programs."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from ..ir.dtype import DType
from ..ir.program import Op, Program, axes_of, number
from ..ir.sizes import Size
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
_F32_NORMAL = (2.0**-126, 3.4e38)


@dataclass
class Printer:
    """Prints the values of one program over one tile, each at most once."""

    out: Lines
    program: Program
    frame: Frame
    results: Iterable[int]
    # The text of the accumulators, and of the kernel's scalar parameters.
    products: Mapping[int, str] = field(default_factory=dict)
    scalars: Mapping[Size, str] = field(default_factory=dict)
    label: str = ""  # "a" or "b" in an operand, where masked lanes must read as zeros
    loaded: Mapping[int, str] = field(default_factory=dict)  # the text of the loads that don't go through pointers

    def __post_init__(self) -> None:
        self.axes = axes_of(self.program)
        self._uses = Counter([*(arg for op in self.program for arg in op.args), *self.results])
        self._text: dict[int, str] = {}
        self._moving: dict[int, tuple[str, Size]] = {}

    def hoist(self) -> None:
        """Before a K loop: print what doesn't depend on k, and the pointers that the loop only moves."""
        for value, op in enumerate(self.program):
            if "k" not in self.axes[value] and not self._is_whole(value):
                self.text(value)
            elif op.kind == "load" and not any("k" in self.axes[arg] for arg in op.args):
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

    def text(self, value: int) -> str:
        if value not in self._text:
            op = self.program[value]
            text = self.loaded.get(value) or self._compute(value, op)
            inline = op.kind == "constant" or text.isidentifier() or (op.kind == "cast" and self._uses[value] == 1)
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
            checked = f"checked_index({self.text(index)}, {show(op.memory.gather[0])}, {bool(op.value)})"
            checked += self.frame.cast or ".to(tl.int32)"
            block = block.gathering(checked, self.axes[index])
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
                return f"sum_partials({block.pointers()}, {block.mask}, {show(split.stride)}, {split.digit.extent})"
            case "position":
                assert op.memory
                scalars, vectors = self.frame.offsets(op.memory.access, moving=True)
                return f"tl.cast({show(plus(*vectors, *scalars))}, {dtype})"
            case "scalar":
                assert op.memory
                return f"tl.full((), {op.memory.tensor}, {dtype})"
            case "size":
                return f"tl.full((), {self.scalars[op.value]}, {dtype})"
            case "product":
                assert isinstance(op.value, int)
                return self.products[op.value]
            case "constant":
                return f"tl.full((), {_literal(op)}, {dtype})"
            case "cast" if op.dtype is DType.BOOL:
                return f"{atom(self.text(op.args[0]))} != 0"
            case "cast":
                return f"{atom(self.text(op.args[0]))}.to({dtype})"
        return self._arithmetic(op)

    def _arithmetic(self, op: Op) -> str:
        args = [self.text(arg) for arg in op.args]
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
