"""A kernel's parameters: what the host passes for each, and what it must check first."""

from dataclasses import dataclass
from enum import StrEnum

from ..ir import DType, Region, Size
from ..ir.sizes import is_static, monomials, symbols_of
from ..targets import Target
from .kernel_ir import ops
from .kernel_ir.nodes import INT, Index, Type, Var


class Role(StrEnum):
    """A kernel takes its parameters in this order."""

    POINTER = "pointer"
    DESCRIPTOR = "descriptor"
    STRIDE = "stride"  # a symbol whose alignment decides how wide the loads can be
    SIZE = "size"  # any other symbol
    SCALAR = "scalar"
    INDEX = "index"  # the type of offsets, where only a launch can choose it


@dataclass(frozen=True)
class Aligned:
    """A guard: the tensor starts at a multiple of 16 bytes."""

    tensor: str


@dataclass(frozen=True)
class Multiple:
    """A guard: a size that only the launch knows is a multiple of this."""

    size: Size
    of: int


@dataclass(frozen=True)
class Within:
    """A guard: `least <= value < limit`, where those are given."""

    value: Index
    least: int | None = None
    limit: int | None = None


Guard = Aligned | Multiple | Within


@dataclass(frozen=True)
class Parameter:
    var: Var
    role: Role
    type: str  # as in a Triton signature; a symbol's is empty, and follows the type of offsets
    argument: Index  # what the host passes
    guards: tuple[Guard, ...] = ()  # a launch that fails one runs the fallback

    @property
    def name(self) -> str:
        return self.var.name


def scalar_var(region: Region, size: Size) -> Var:
    """Returns the parameter that carries a symbolic size which a pointwise program computes with."""
    return Var(f"scalar{region.scalars.index(size)}", Type(DType.I64))


def region_parameters(region: Region, target: Target) -> list[Parameter]:
    """Returns every parameter that a kernel of the region might take. The kernel keeps those that it reads."""
    found = []
    for buffer in region.buffers:
        if buffer.on_host:
            var = Var(buffer.name, Type(DType.F64 if buffer.dtype.is_float else DType.I64))
            found.append(Parameter(var, Role.SCALAR, var.dtype.signature, ops.call(".item", var)))
        else:
            var = Var(buffer.name, Type(buffer.dtype, kind="pointer"))
            dtype = DType.U8 if buffer.dtype.is_fp8 and not target.arch.converts(buffer.dtype) else buffer.dtype
            found.append(Parameter(var, Role.POINTER, f"*{dtype.signature}", var))
    strides = symbols_of(_doubtful_alignments(region))
    for symbol in region.index_symbols:
        var = Var(symbol.name, INT)
        found.append(Parameter(var, Role.STRIDE if symbol in strides else Role.SIZE, "", var))
    return found + [Parameter(scalar_var(region, size), Role.SCALAR, "i64", ops.size(size)) for size in region.scalars]


def _doubtful_alignments(region: Region) -> list[Size]:
    """Returns the symbolic sizes that a vector load needs aligned, and whose alignment Triton can't see."""
    doubtful = []
    for memory in region.memories():
        access = memory.access
        if inner := access.contiguous_axis():
            sizes = [access.offset, *(t.stride for t in access.terms), *(t.subaxis.extent for t in access.along(inner))]
            if memory.gather:
                sizes.append(memory.gather.stride)
            width = 16 // region.buffer(memory.tensor).dtype.bytes
            # Only a polynomial's coefficients tell Triton of a multiple.
            dynamic = [size for size in sizes if not is_static(size)]
            doubtful += [size for size in dynamic if any(coefficient % width for coefficient, _ in monomials(size))]
    return doubtful
