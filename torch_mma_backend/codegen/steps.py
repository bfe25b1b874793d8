"""The steps of one call of a region, as data: kernels, library calls, and the workspaces between them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum

from ..analysis.problem import Estimate
from ..ir import Buffer, DType, Region, Size, Symbol
from ..targets import Target
from .config import Config
from .kernel import Kernel, build_kernel
from .parameters import Aligned, Guard


class StepRole(StrEnum):
    """What a kernel or a library call does for its candidate, in the report's words."""

    MULTIPLY = "multiply"
    NORMALISE = "normalise"  # takes the rows' statistics, and writes the operand that follows from them
    COPY = "copy"  # writes an operand as the library can read it
    SUM = "sum"  # adds up the parts of a split K, and runs the epilogue
    MERGE = "merge"  # combines the states that a reduction's sweeps have carried
    SELECT = "select"  # takes the top-k of scores that are in memory
    EPILOGUE = "epilogue"  # finishes what the library has multiplied


@dataclass(slots=True)
class KernelStep:
    """A step that launches one kernel. `suffix` tells that kernel from the candidate's others."""

    role: StepRole
    region: Region
    config: Config
    suffix: str = ""
    estimate: Estimate | None = None

    @property
    def seconds(self) -> float:
        """A step that the cost model can't price is never planned, and its candidate can only win a timing."""
        return self.estimate.cost.seconds if self.estimate else math.inf


@dataclass(frozen=True)
class View:
    """`tensor.as_strided(shape, strides, offset)`, whose bytes are read as `dtype` if that is given."""

    tensor: str
    shape: tuple[Size, ...]
    strides: tuple[Size, ...]
    offset: Size = 0
    dtype: str | None = None
    needs_alignment: bool = False  # a call at which its rows don't start at multiples of 16 bytes passes a copy


@dataclass(frozen=True)
class LibraryCall:
    """`torch.<function>(*arguments, **options, out=result)`. An argument that is None is a scale of 1."""

    function: str
    arguments: tuple[View | None, ...]
    options: tuple[tuple[str, View | DType | float | bool], ...]
    result: View
    allocates: bool = False  # the function has no `out`, and returns the result's tensor
    positions: View | None = None  # a top-k's second result
    is_copied: bool = False  # the function has no `out`, and one more launch copies what it returns into the result
    batch_limit: int | None = None  # one call takes no more than this along each of the first two dimensions
    seconds = math.inf

    @property
    def role(self) -> StepRole:
        return StepRole.SELECT if self.positions else StepRole.MULTIPLY

    @property
    def read(self) -> list[View]:
        """What the call reads. With a `beta` of 0 that does not include the bias."""
        arguments = self.arguments[1:] if ("beta", 0) in self.options else self.arguments
        return [view for view in (*arguments, *dict(self.options).values()) if isinstance(view, View)]

    @property
    def written(self) -> list[View]:
        return [self.result, self.positions] if self.positions else [self.result]


@dataclass(frozen=True)
class Allocate:
    """A workspace. It comes from torch's allocator on each call, which is safe across streams and in CUDA graphs."""

    buffer: Buffer
    seconds = 0.0


@dataclass(frozen=True)
class Release:
    """A workspace goes back before the call ends, so that the next can take its place."""

    buffer: Buffer
    seconds = 0.0


@dataclass(frozen=True)
class Bind:
    """Gives a symbol its value for the steps that follow."""

    symbol: Symbol
    value: int
    seconds = 0.0


Step = KernelStep | LibraryCall | Allocate | Release | Bind


@dataclass(frozen=True)
class Launch:
    """A candidate's steps with their kernels built. A call that fails one of the guards runs the fallback instead."""

    name: str
    region: Region
    steps: tuple[Step, ...]
    built: Mapping[str, Kernel]  # by suffix, so each one once, however often it is launched
    fallback: "Launch | None" = None

    @staticmethod
    def build(name: str, region: Region, steps: tuple[Step, ...], target: Target) -> "Launch":
        """Each kernel's name is `name` and its step's suffix."""
        kernels = {step.suffix: step for step in steps if isinstance(step, KernelStep)}
        built = {
            suffix: build_kernel(name + suffix, step.region, step.config, target) for suffix, step in kernels.items()
        }
        return Launch(f"launch_{name}", region, steps, built)

    @property
    def kernels(self) -> list[Kernel]:
        return list(self.built.values())

    @property
    def guards(self) -> list[Guard]:
        """A call must meet these conditions. The allocator aligns a workspace, so that needs no guard."""
        given = {Aligned(step.buffer.name) for step in self.steps if isinstance(step, Allocate)}
        return list(dict.fromkeys(guard for kernel in self.kernels for guard in kernel.guards if guard not in given))
