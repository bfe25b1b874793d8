"""Builds the kernels of a plan's candidates, and links them into one stand-alone file."""

import textwrap
from dataclasses import dataclass, replace

from ..analysis.problem import Problem
from ..codegen.kernel_ir.builder import Names
from ..codegen.module import link
from ..codegen.steps import Launch
from ..ir import Region
from ..ir.operators import STRUCTURAL
from ..ir.sizes import describe
from ..ir.verify import verify_region
from ..strategies.schedule import Schedule
from ..targets import Target
from .plan import Plan, Variant


@dataclass(frozen=True)
class Module:
    """`source` defines `run`, which takes the region's inputs, outputs and symbols."""

    name: str
    source: str
    launches: dict[Schedule, Launch]


def generate(region: Region, plan: Plan, target: Target) -> Module:
    name = name_of(verify_region(region), plan)
    plan = replace(plan, variants=_merged(plan.variants))
    launches: dict[Schedule, Launch] = {}
    names = Names()

    def launch_for(schedule: Schedule, variant: Variant) -> Launch:
        if schedule not in launches:
            tile = "" if schedule.is_rival else f"_{'x'.join(map(str, schedule.config.tile))}"
            steps = tuple(schedule.steps(Problem(region, target, variant.sizes)))
            launch = Launch.build(names.fresh(f"{name}_{schedule.kind}{tile}"), region, steps, target)
            if launch.guards:
                assert variant.unaligned, f"{schedule} has guards, and no fallback"
                launch = replace(launch, fallback=launch_for(variant.unaligned, variant))
            launches[schedule] = launch
        return launches[schedule]

    ranges = {variant.limits: launch_for(variant.schedule, variant).name for variant in plan.variants}
    return Module(name, link(region, _header(region, plan, target), list(launches.values()), ranges), launches)


def _merged(variants: tuple[Variant, ...]) -> tuple[Variant, ...]:
    """Drops each range that shares the next one's launch. The file runs the plan, and so needs no branch for it."""
    kept: list[Variant] = []
    for variant in reversed(variants):
        if not (kept and variant.shares_launch_with(kept[-1])):
            kept.append(variant)
    return tuple(reversed(kept))


def name_of(region: Region, plan: Plan) -> str:
    """The name that a profiler shows, such as `mma_bf16_narrow_m_add_erf`."""
    words = ["mma", region.types.lhs.short]
    if region.softmax:
        words.append("attention")
    elif plan.narrow_dim:
        words.append(f"narrow_{plan.narrow_dim}")
    if region.groups:
        words.append("grouped")
    if len(region.products) > 1 and not region.softmax:
        words.append(f"x{len(region.products)}")
    kinds = list(dict.fromkeys(op.kind for op in region.ops() if op.kind not in STRUCTURAL))
    telling = [kind for kind in kinds if kind not in ("add", "sub", "mul", "div")]
    return "_".join([*words, *dict.fromkeys(([*kinds[:1], *telling] if telling else kinds)[:3])])


def _header(region: Region, plan: Plan, target: Target) -> str:
    batch = f"{describe(region.batch)} of " if region.batch != 1 else ""
    widths = " -> ".join(map(str, region.layer_widths)) or " | ".join(str(describe(part.n)) for part in region.sections)
    sizes = f"M={describe(region.m)} N={widths} K={describe(region.k)}"
    if region.softmax:
        sizes = f"attention of {describe(region.m)} rows to {describe(region.keys)} keys of size {region.k}"
    lines = [f"{batch}{sizes} in {region.types.lhs} on {target.name}.", ""]
    notes = [*plan.reasons, *((v.condition or "schedule", f"{v.schedule}: {v.reason}") for v in plan.variants)]
    for decision, why in notes:
        lines += textwrap.wrap(f"{decision}: {why}", 100, subsequent_indent="    ")
    return "\n".join(lines)
