"""The record of one matrix instruction."""

from dataclasses import dataclass, field
from enum import StrEnum

from torch_mma_backend.ir.dtype import DType
from torch_mma_backend.targets.layout import Layouts


class Opcode(StrEnum):
    """A matrix instruction, whatever its sizes and types."""

    MFMA = "mfma"
    WMMA = "wmma"
    MMA_SYNC = "mma.sync"
    WGMMA = "wgmma"
    TCGEN05 = "tcgen05"

    @property
    def in_registers(self) -> bool:
        """Whether A and B come from registers. The other instructions read shared memory themselves."""
        return self not in (Opcode.WGMMA, Opcode.TCGEN05)


@dataclass(frozen=True, kw_only=True)
class Intrinsic:
    """D = A @ B + C, for `blocks` independent (m, k) by (k, n) products, as one architecture spells it."""

    name: str  # the mnemonic in the assembly; it need not say every type or size
    opcode: Opcode
    m: int
    n: int
    k: int
    a: DType
    b: DType
    c: DType
    result: DType
    blocks: int = 1
    scaled: bool = False  # takes a scale for each run of K
    scale_block: int = field(default=32, repr=False)  # the length of that run
    layouts: Layouts | None = field(default=None, repr=False, hash=False)
    reachable: bool = field(default=True, repr=False, hash=False)
    reach: str = field(repr=False, hash=False)  # how Triton gets to it, or why it can't
    operation: str = field(default="", repr=False, hash=False)  # an MFMA's LLVM name, alike on all chips

    def __post_init__(self) -> None:
        if problem := self._signature_problem() or self._layout_problem():
            raise ValueError(f"{self.name}: {problem}")

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.m, self.n, self.k

    @property
    def types(self) -> tuple[DType, DType, DType]:
        return self.a, self.b, self.c

    def _signature_problem(self) -> str | None:
        if min(*self.shape, self.blocks) < 1:
            return f"sizes must be positive, not {self.blocks} of {self.shape}"
        if self.result is not self.c:
            return f"the result is {self.result}, but the accumulator is {self.c}"
        if self.a is not self.b and not (self.a.is_fp8 and self.b.is_fp8):
            return f"A and B need one carrier type, which {self.a} and {self.b} don't have"
        if self.a.is_float != self.c.is_float or self.c.bits < self.a.bits:
            return f"{self.c} can't accumulate products of {self.a}"
        if not self.reach:
            return "it must say how Triton reaches it, or why it can't"
        return None

    def _layout_problem(self) -> str | None:
        if (self.layouts is not None) != self.opcode.in_registers:
            return "lane layouts are for instructions with operands in registers, and all of those need them"
        if self.layouts is None:
            return None
        blocks = (self.blocks,) if self.blocks > 1 else ()
        shapes = (self.m, self.k), (self.k, self.n), (self.m, self.n)
        for operand, layout, shape in zip("ABC", self.layouts, shapes, strict=True):
            if layout.shape != blocks + shape:
                return f"the layout of {operand} covers {layout.shape}, not {blocks + shape}"
        if len({layout.lanes for layout in self.layouts}) > 1:
            return "the layouts of A, B and C are for different numbers of lanes"
        return None
