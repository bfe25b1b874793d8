"""One entry of a report: a launch's matmuls, our decisions, and the machine code that bears them out."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ...analysis.accumulator import accumulator_cast
from ...analysis.narrow_dimension import narrow_dimension
from ...analysis.problem import Cost, Resources
from ...codegen.config import Config
from ...codegen.steps import KernelStep, Launch, LibraryCall, StepRole
from ...compat.compiler import MachineCode
from ...ir import Memory, Region, Size, guesses
from ...ir.printing import format_region
from ...ir.program import loads
from ...ir.sizes import describe, evaluate, normal, symbols_of, typical
from ...planning.plan import Plan, Removal, Variant
from ...runtime.assembly import Assembly
from ...runtime.check import Choice, choices, compile_and_check
from ...runtime.history import Finding
from ...runtime.module import LoadedModule, module_for
from ...runtime.shared_norms import as_decided, as_planned
from ...runtime.spec import Spec
from ...strategies.schedule import Candidate, Schedule
from ...strategies.vendor import VENDOR, copied_bytes
from ..text import amount
from .idioms import SUM_OF_SQUARES, idioms_of


def describe_kernel(spec: Spec, variant: Variant, choice: Choice) -> dict[str, Any]:
    """Compiles the candidate that serves a range. All but `steps` describes its first step that multiplies."""
    schedule = choice.schedule
    module = None if choice.by_reference else module_for(spec, variant, schedule)
    launch = module.generated.launches[schedule] if module else None
    steps = list(_steps(launch)) if launch else []
    figures = _figures(spec, Candidate(schedule, launch.steps if launch else ()), module)
    sums = (step["name"] for step in steps if step["role"] in (StepRole.SUM, StepRole.MERGE))
    return {
        "name": launch.name.removeprefix("launch_") if launch else "torch",
        "when": variant.condition or None,
        "kind": schedule.kind,
        "strategy": schedule.strategy,
        "steps": steps,
        "second_pass": next(sums) if figures["split_k"] > 1 else None,
        "reason": variant.reason,
        "narrow_dim": variant.narrow_dim,
        "filters": list(map(_removal, variant.removals)),
        "notes": [*choice.notes, *_notes(schedule, variant, figures["intrinsic"], figures["planned_intrinsic"])],
        "source": module.generated.source if module else "",
        **figures,
    }


def _figures(spec: Spec, candidate: Candidate, module: LoadedModule | None) -> dict[str, Any]:
    """Reads the configuration and the machine code of the kernel that multiplies. For a library, all are zero."""
    product = candidate.product
    config = product.config if product else Config((0, 0, 0))
    code = module.product(candidate.schedule).machine_code() if module and product else MachineCode("", 0, 0, 0, 0)
    resources = Resources.of(spec.target, config.warps, code.shared_bytes, code.registers)
    cost = candidate.estimate.predict(resources) if product else Cost(0)
    grid = module.generated.launches[candidate.schedule].built[product.suffix].programs if module and product else 0
    assembly = Assembly(code.assembly)
    return {
        "intrinsic": assembly.intrinsic(spec.target),
        "planned_intrinsic": config.intrinsic,
        "tile": list(config.tile),
        "warps": config.warps,
        "stages": config.stages,
        "split_k": config.split_k,
        "swapped": config.swap,
        "shared_bytes": code.shared_bytes,
        "registers": code.registers,
        "spills": code.spills,
        "occupancy": resources.resident,
        "programs": grid if isinstance(grid, int) else cost.programs,
        "waves": cost.waves,
        "padding": cost.padding,
        "tma": assembly.uses_tma,
        "load_bytes": assembly.load_bytes,
        "shared_loads": assembly.shared_loads,
        "assembly": code.assembly,
    }


def _notes(schedule: Schedule, variant: Variant, emitted: str | None, planned: str | None) -> Iterator[str]:
    if emitted != planned:
        yield f"Triton emitted {emitted or 'no matrix instruction'}, not {planned} as planned"
    if schedule.needs_alignment:
        loads = "TMA" if schedule.config.uses_tma else "its wide loads"
        yield f"a call whose tensors are unfit for {loads} gets {variant.unaligned}"
    if len(schedule.configs) > 1:
        yield f"the figures are those of its first kernel, of: {schedule}"


def _steps(launch: Launch) -> Iterator[dict[str, Any]]:
    for step in launch.steps:
        if isinstance(step, KernelStep):
            name = launch.built[step.suffix].name
            yield {"name": name, "role": str(step.role), "family": step.config.family, "tile": list(step.config.tile)}
        elif isinstance(step, LibraryCall):
            yield {"name": f"torch.{step.function}", "role": str(step.role), "family": None, "tile": None}


def _removal(removal: Removal) -> dict[str, Any]:
    tiles = sorted({schedule.config.tile for schedule in removal.schedules})
    return {
        "name": removal.name,
        "reason": removal.reason,
        "removed": len(removal.schedules),
        "final": removal.final,
        "tiles": ["x".join(map(str, tile)) for tile in tiles],
    }


def _filters(plan: Plan) -> dict[str, str]:
    """Says what each filter removed, over all the size ranges."""
    counts: Counter[tuple[str, str]] = Counter()
    for variant in plan.variants:
        counts.update({(removal.name, removal.reason): len(removal.schedules) for removal in variant.removals})
    lines = [f"'{name}' removed {count} ({reason})" for (name, reason), count in counts.items()]
    return {"filters": "; ".join(lines)} if lines else {}


def _vendor_copies(spec: Spec) -> dict[str, str]:
    if spec.vendor_refusal or not (spec.autotune_vendor or spec.candidate == "vendor"):
        return {}
    if (copied := copied_bytes(VENDOR.candidate(spec.problem(spec.plan.variants[-1])))) == 0:
        return {}
    size = amount(copied) if isinstance(copied, int) else f"{describe(copied)} bytes"
    return {"vendor": f"its path, where it is chosen, writes and holds {size} of operands on each call"}


def packed_memories(region: Region) -> dict[str, list[Memory]]:
    """Returns the packed tensors, by their role in the product."""
    found = {
        "lhs": [memory for product in region.products for _, memory in loads(product.lhs)],
        "rhs": [memory for product in region.products for _, memory in loads(product.rhs)],
        "acc": [store.memory for section in region.sections for store in section.stores],
    }
    return {role: packed for role, memories in found.items() if (packed := [m for m in memories if m.tiles])}


@dataclass(frozen=True)
class Entry:
    finding: Finding
    as_run: bool = False  # the kernels that have run in this process, in place of all the planned ones

    @cached_property
    def spec(self) -> Spec | None:
        spec = self.finding.spec if self.finding.claimed else None
        return spec and (as_decided if self.as_run else as_planned)(spec)

    @cached_property
    def choices(self) -> list[tuple[Variant, Choice]]:
        """Lists each size range with what serves it. Several may share a kernel."""
        served = []
        for variant in self.spec.plan.variants if self.spec else ():
            assert self.spec
            if choice := choices.get((self.spec, variant)) if self.as_run else compile_and_check(self.spec, variant):
                served.append((variant, choice))
        return served

    @cached_property
    def kernels(self) -> list[dict[str, Any]]:
        return [describe_kernel(self.spec, *served) for served in self.choices] if self.spec else []

    @cached_property
    def row(self) -> dict[str, Any]:
        """Keeps the result of `to_dict()`, for those who only read it."""
        return self.to_dict()

    @property
    def typical_flops(self) -> int:
        """Returns the FLOPs at typical values of dynamic sizes, which serves to put entries in order."""
        return evaluate(self.flops, {size.name: typical(size, guesses.REPORTED) for size in symbols_of([self.flops])})

    @property
    def flops(self) -> Size:
        finding = self.finding
        if self.spec is None:  # where attention stays written out, its products have entries of their own
            return normal(2 * finding.batch * finding.m * finding.n * finding.k) if finding.products else 0
        return self.spec.region.flops

    @property
    def computes(self) -> list[str]:
        """Says what is fused, in a model's words."""
        if (spec := self.spec) is None:
            return []
        renamed = {SUM_OF_SQUARES: "sums for RMSNorm"} if spec.norm_group else {}
        return [renamed.get(word, word) for word in idioms_of(spec.region, self.finding.is_gradient)]

    def to_dict(self) -> dict[str, Any]:
        finding = self.finding
        spec = self.spec
        entry: dict[str, Any] = {
            "op": finding.op,
            "modules": list(finding.modules),
            **{name: describe(getattr(finding, name)) for name in ("batch", "m", "n", "k")},
            "dtype": finding.dtype,
            "flops": describe(self.flops),
            "gradient": finding.is_gradient,
            "claimed": finding.claimed,
            "reason": finding.reason,
            "products": finding.products,
            "chain": spec.region.layer_widths if spec else [],
            "narrow_dim": narrow_dimension(finding.m, finding.n).axis,
            "accumulator": None,
            "accumulator_cast": "none",
            "fused": list(finding.fused),
            "computes": self.computes,
            "encodings": {},
            "packed_bytes": 0,
            "decisions": {},
            "notes": list(finding.notes),
            "ir": format_region(spec.region) if spec else None,
            "kernels": [dict(kernel) for kernel in self.kernels],
        }
        return entry | (_decisions(spec) if spec else {})


def _decisions(spec: Spec) -> dict[str, Any]:
    packed = packed_memories(spec.region)
    copies = {spec.region.buffer(memory.tensor) for memories in packed.values() for memory in memories}
    return {
        "narrow_dim": spec.plan.narrow_dim,
        "accumulator": str(spec.plan.accumulator),
        "accumulator_cast": accumulator_cast(spec.plan.accumulator, spec.region.types.result),
        "encodings": {role: first.tiles.encoding.to_dict() for role, (first, *_) in packed.items() if first.tiles},
        "packed_bytes": describe(normal(sum(math.prod(copy.shape) * copy.dtype.bytes for copy in copies))),
        "decisions": dict(spec.plan.reasons) | _filters(spec.plan) | _vendor_copies(spec),
    }
