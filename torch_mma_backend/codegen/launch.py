"""The launch plan: all that one call of a region does under one schedule, as data."""

from collections.abc import Iterator
from dataclasses import dataclass

from ..ir.chains import unchained
from ..ir.plan import Kind, Schedule
from ..ir.region import Buffer, Region
from ..ir.sizes import Symbol, typical
from ..planning.fission import pointwise_schedule, row_schedule, split_k, unfuse
from ..planning.ranking import count_sweeps, merging_schedule, split_ranking
from ..planning.vendor import LibraryCall, VendorPath, vendor_path
from ..targets import Target
from .kernel import Kernel, build_kernel
from .parameters import Aligned, Guard


@dataclass(frozen=True)
class Allocate:
    """A workspace. It comes from torch's allocator on each call, which is safe across streams and in CUDA graphs."""

    buffer: Buffer


@dataclass(frozen=True)
class Release:
    """A workspace goes back before the call ends, so that a long chain needs only two at a time."""

    buffer: Buffer


@dataclass(frozen=True)
class KernelLaunch:
    kernel: Kernel


@dataclass(frozen=True)
class Bind:
    """Gives a symbol its value for the steps that follow."""

    symbol: Symbol
    value: int


Step = Allocate | Bind | Release | KernelLaunch | LibraryCall


@dataclass(frozen=True)
class LaunchPlan:
    """A call that fails one of the guards runs the fallback in place of the steps."""

    name: str
    region: Region
    steps: tuple[Step, ...]
    fallback: "LaunchPlan | None" = None

    @property
    def kernels(self) -> list[Kernel]:
        """Each one once, however often it is launched."""
        return list({step.kernel.name: step.kernel for step in self.steps if isinstance(step, KernelLaunch)}.values())

    @property
    def workspaces(self) -> list[Buffer]:
        return [step.buffer for step in self.steps if isinstance(step, Allocate)]

    @property
    def guards(self) -> list[Guard]:
        """The allocator aligns a workspace, so that needs none."""
        given = {Aligned(each.name) for each in self.workspaces}
        return list(dict.fromkeys(guard for kernel in self.kernels for guard in kernel.guards if guard not in given))


def plan_launch(name: str, region: Region, schedule: Schedule, target: Target, rows: int) -> LaunchPlan:
    """`name` is the first kernel's, and `rows` is how many to expect."""
    return LaunchPlan(f"launch_{name}", region, tuple(_steps(name, region, schedule, target, rows)))


def _steps(name: str, region: Region, schedule: Schedule, target: Target, rows: int) -> Iterator[Step]:
    def pointwise(suffix: str, part: Region, rows: int) -> KernelLaunch:
        return KernelLaunch(build_kernel(name + suffix, part, pointwise_schedule(part, rows, schedule), target))

    def by_the_vendor(path: VendorPath, suffix: str) -> Iterator[Step]:
        work: list[Step] = []
        for i, copy in enumerate(path.copies):
            yield Allocate(copy.outputs[0])
            work.append(pointwise(f"{suffix}_operand{i}", copy, typical(copy.m, rows)))
        if path.products and not path.calls[0].allocates:  # there are none if the program overwrites the product
            yield from map(Allocate, path.products)
        work += path.calls
        if path.epilogue:
            work.append(pointwise(suffix, path.epilogue, rows))
        if path.band is None:
            yield from work
            return
        for value in range(path.band.high + 1):
            yield from (Bind(path.band, value), *work)
        if path.rest:
            yield from by_the_vendor(path.rest, "_rest")

    if (schedule.unfused or schedule.kind is Kind.VENDOR) and (parts := unfuse(region)):
        first, region = parts
        yield from map(Allocate, first.outputs)
        yield KernelLaunch(build_kernel(f"{name}_rows", first, row_schedule(first, rows, schedule), target))
    if region.is_chain and schedule.kind is not Kind.CHAINED:
        yield from _unchained_steps(name, region, schedule, target, rows)
    elif schedule.kind is Kind.VENDOR:
        path = vendor_path(region, target)
        assert isinstance(path, VendorPath), path
        yield from by_the_vendor(path, "")
    elif region.ranking:
        sweeping, merging, keys = split_ranking(region, count_sweeps(region, schedule, target, rows))
        yield Allocate(keys)
        yield KernelLaunch(build_kernel(name, sweeping, schedule, target))
        yield KernelLaunch(build_kernel(f"{name}_merge", merging, merging_schedule(merging, schedule), target))
    elif schedule.split_k > 1:
        products, rest, workspace = split_k(region, schedule.split_k)
        yield Allocate(workspace)
        yield KernelLaunch(build_kernel(name, products, schedule, target))
        yield pointwise("_sum", rest, rows)
    else:
        yield KernelLaunch(build_kernel(name, region, schedule, target))


def _unchained_steps(name: str, chain: Region, schedule: Schedule, target: Target, rows: int) -> Iterator[Step]:
    """Each part under its own schedule, or each on the vendor's path."""
    parts = unchained(chain)
    for i, (part, own) in enumerate(zip(parts, schedule.parts or [schedule] * len(parts), strict=True)):
        yield from (Allocate(each) for each in part.outputs if each.name in chain.on_chip)
        yield from _steps(f"{name}_part{i}", part, own, target, rows)
        wanted = {each for later in parts[i + 1 :] for each in later.inputs}
        yield from (Release(each) for each in part.inputs if each.name in chain.on_chip and each not in wanted)
