"""What the parts of one kernel share while it is printed: its parameters and its index type."""

from dataclasses import dataclass, field
from enum import StrEnum
from functools import cached_property

from ..ir.dtype import DType
from ..ir.plan import Schedule
from ..ir.program import Memory
from ..ir.region import Region
from ..ir.sizes import Size, is_static, monomials, symbols_of
from ..planning.addressing import Matrix, large_offsets
from ..targets import Target
from .text import sequence, show


class Role(StrEnum):
    POINTER = "pointer"
    DESCRIPTOR = "descriptor"
    STRIDE = "stride"  # a symbol whose alignment decides how wide the loads can be
    SIZE = "size"  # any other symbol
    SCALAR = "scalar"
    INDEX = "index"  # the type of offsets, where only a launch can choose it


@dataclass(frozen=True)
class Parameter:
    name: str
    role: Role
    type: str  # as in a Triton signature; a symbol's follows the type of offsets
    argument: str  # what the host passes


@dataclass
class Context:
    region: Region
    schedule: Schedule
    target: Target
    # A persistent kernel always has 32-bit offsets: larger calls go to its unaligned sibling.
    narrow: bool = False
    chunked: bool = False  # the grid may exceed the hardware's limit, so the host launches it in parts
    descriptors: dict[str, Parameter] = field(default_factory=dict)
    described: set[str] = field(default_factory=set)
    unproven: dict[Size, int] = field(default_factory=dict)  # size -> what it must be a multiple of

    @cached_property
    def large_offsets(self) -> list[Size]:
        return large_offsets(self.region, self.target)

    @property
    def index_type(self) -> str | None:
        if self.narrow or not self.large_offsets:
            return None
        return "tl.int64" if is_static(self.large_offsets[0]) else "INDEX"

    @property
    def is_wide(self) -> str:
        """The host's test for 64-bit offsets."""
        spans = sequence(self.large_offsets)
        return f"{f'max({spans})' if len(self.large_offsets) > 1 else spans} >= 2**31"

    @property
    def cast(self) -> str:
        return f".to({self.index_type})" if self.index_type else ""

    @cached_property
    def scalars(self) -> dict[Size, str]:
        return {size: f"scalar{i}" for i, size in enumerate(self.region.scalars)}

    def describe(self, memory: Memory, matrix: Matrix, extents: dict[str, Size], tile: dict[str, int]) -> str:
        """The parameter that holds a TMA descriptor of `memory`."""
        dtype, offset = self.region.buffer(memory.tensor).dtype, memory.access.offset
        base = memory.tensor
        if offset != 0:
            base = f"{base}.as_strided((1,), (1,), {base}.storage_offset() + {show(offset)})"
        block = sequence(tile.get(axis, 1) for axis in matrix.axes)
        shape = sequence(extents[axis] for axis in matrix.axes)
        argument = f"TensorDescriptor({base}, [{shape}], [{sequence(matrix.strides)}], [{block}])"
        if argument not in self.descriptors:
            again = len(self.descriptors) if memory.tensor in self.described else ""
            signature = f"tensordesc<{dtype.signature}[{block}]>"
            self.descriptors[argument] = Parameter(f"{memory.tensor}_desc{again}", Role.DESCRIPTOR, signature, argument)
            self.described.add(memory.tensor)
            for size in matrix.unproven:
                self.unproven[size] = max(16 // dtype.bytes, self.unproven.get(size, 1))
        return self.descriptors[argument].name

    def parameters(self) -> list[Parameter]:
        """Everything that the kernel might take, pointers first."""
        buffers = self.region.buffers
        strides = symbols_of(self._alignments())
        found = [Parameter(b.name, Role.POINTER, f"*{b.dtype.signature}", b.name) for b in buffers if not b.on_host]
        found += self.descriptors.values()
        found += [
            Parameter(s.name, Role.STRIDE if s in strides else Role.SIZE, "", s.name) for s in self.region.index_symbols
        ]
        found += [
            Parameter(
                b.name,
                Role.SCALAR,
                (DType.F64 if b.dtype.is_float else DType.I64).signature,
                f"{b.name}.item()",
            )
            for b in buffers
            if b.on_host
        ]
        found += [Parameter(name, Role.SCALAR, "i64", show(size)) for size, name in self.scalars.items()]
        if self.chunked:
            found.append(Parameter("first_program", Role.SIZE, "", "first"))
        if self.index_type == "INDEX":
            found.append(Parameter("INDEX", Role.INDEX, "constexpr", f"tl.int64 if {self.is_wide} else tl.int32"))
        return found

    def _alignments(self) -> list[Size]:
        """The sizes that a vector load needs aligned, and that aren't provably."""
        doubtful = []
        for memory in self.region.memories():
            access = memory.access
            if inner := access.contiguous_axis():
                sizes = [
                    access.offset,
                    *(t.stride for t in access.terms),
                    *(t.subaxis.extent for t in access.along(inner)),
                ]
                sizes += [memory.gather.stride] if memory.gather else []
                run = 16 // self.region.buffer(memory.tensor).dtype.bytes
                doubtful += [size for size in sizes if not is_static(size) and not _shows_multiple(size, run)]
        return doubtful


def _shows_multiple(size: Size, run: int) -> bool:
    """Whether Triton can see the multiple, which only the coefficients tell it."""
    return all(coefficient % run == 0 for coefficient, _ in monomials(size))
