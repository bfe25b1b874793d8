"""Links a region's kernels, their helpers and their launches into one stand-alone file."""

import ast
import textwrap
from dataclasses import dataclass, replace
from pathlib import Path

from ..ir.operators import STRUCTURAL
from ..ir.plan import Kind, Plan, Schedule, Variant
from ..ir.region import Region
from ..ir.sizes import describe
from ..ir.verify import verify_region
from ..targets import Target
from .kernel import Kernel
from .kernel_ir.builder import Names
from .kernel_ir.nodes import Call, Global, operands, statements, walk
from .launch import LaunchPlan, plan_launch
from .printers.launcher import print_dispatcher, print_example, print_launch

_ALWAYS_IMPORTED = "import torch\nimport triton\nimport triton.language as tl\n"
_IMPORTS = {
    "libdevice": "from triton.language.extra import libdevice\n",
    "TensorDescriptor": "from triton.tools.tensor_descriptor import TensorDescriptor\n",
}


@dataclass(frozen=True)
class Module:
    """`source` defines `run`, which takes the region's inputs, outputs and symbols."""

    name: str
    source: str
    launches: dict[Schedule, LaunchPlan]


def generate(region: Region, plan: Plan, target: Target) -> Module:
    name = name_of(verify_region(region), plan)
    launches = _plan_launches(name, region, plan, target)
    kernels = [kernel for launch in launches.values() for kernel in launch.kernels]
    used = {each for kernel in kernels for each in _outside_names(kernel)}
    functions = [
        *(source for helper, source in _HELPERS.items() if helper in used),
        *(kernel.source for kernel in kernels),
        *map(print_launch, launches.values()),
        print_dispatcher(region, plan, [launches[variant.schedule].name for variant in plan.variants]),
        print_example(region),
    ]
    imports = _ALWAYS_IMPORTED + "".join(line for use, line in _IMPORTS.items() if use in used)
    return Module(name, "\n\n".join([f"{_header(region, plan, target)}\n{imports}", *functions]), launches)


def _plan_launches(name: str, region: Region, plan: Plan, target: Target) -> dict[Schedule, LaunchPlan]:
    launches: dict[Schedule, LaunchPlan] = {}
    names = Names()

    def launch_for(schedule: Schedule, variant: Variant) -> LaunchPlan:
        if schedule not in launches:
            tile = "" if schedule.kind in (Kind.VENDOR, Kind.UNCHAINED) else f"_{'x'.join(map(str, schedule.tile))}"
            launch = plan_launch(
                names.fresh(f"{name}_{schedule.kind}{tile}"), region, schedule, target, variant.sizes.m
            )
            if launch.guards:
                assert variant.unaligned, f"{schedule} has guards, and no fallback"
                launch = replace(launch, fallback=launch_for(variant.unaligned, variant))
            launches[schedule] = launch
        return launches[schedule]

    for variant in plan.variants:
        launch_for(variant.schedule, variant)
    return launches


def name_of(region: Region, plan: Plan) -> str:
    """Such as `mma_bf16_narrow_m_add_erf`, for the profiler."""
    words = ["mma", region.types.lhs.short]
    if plan.narrow_dim:
        words.append(f"narrow_{plan.narrow_dim}")
    if region.groups:
        words.append("grouped")
    if len(region.products) > 1:
        words.append(f"x{len(region.products)}")
    kinds = list(dict.fromkeys(op.kind for op in region.ops() if op.kind not in STRUCTURAL))
    telling = [kind for kind in kinds if kind not in ("add", "sub", "mul", "div")]
    return "_".join([*words, *dict.fromkeys(([*kinds[:1], *telling] if telling else kinds)[:3])])


def _header(region: Region, plan: Plan, target: Target) -> str:
    batch = f"{describe(region.batch)} of " if region.batch != 1 else ""
    widths = (" -> " if region.is_chain else " | ").join(str(describe(section.n)) for section in region.sections)
    lines = [
        f"{batch}M={describe(region.m)} N={widths} K={describe(region.k)} in {region.types.lhs} on {target.name}.",
        "",
    ]
    notes = [*plan.reasons, *((v.condition or "schedule", f"{v.schedule}: {v.reason}") for v in plan.variants)]
    for decision, why in notes:
        lines += textwrap.wrap(f"{decision}: {why}", 100, subsequent_indent="    ")
    return '"""' + "\n".join(lines) + '\n"""\n'


def _outside_names(kernel: Kernel) -> set[str]:
    """The helpers and the modules that a kernel and its launch call on."""
    values = [*map(operands, statements(kernel.body)), *(parameter.argument for parameter in kernel.parameters)]
    names = (
        each.function if isinstance(each, Call) else each.name
        for each in walk(values)
        if isinstance(each, Call | Global)
    )
    return {name.partition(".")[0] for name in names}


def _read_helpers() -> dict[str, str]:
    """The source of each function of `helpers.py`. None of them calls another."""
    source = Path(__file__).with_name("helpers.py").read_text(encoding="utf-8")
    lines, functions = source.splitlines(keepends=True), ast.parse(source).body
    return {
        each.name: "".join(lines[each.decorator_list[0].lineno - 1 : each.end_lineno])
        for each in functions
        if isinstance(each, ast.FunctionDef)
    }


_HELPERS = _read_helpers()  # on import: the compiler's threads must not parse at once
