"""Links a region's kernels, their helpers and their launches into one stand-alone file."""

import re
import textwrap
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from ..ir.plan import Kind, Plan, Schedule, Variant
from ..ir.region import Region
from ..ir.sizes import Size, bounds, describe, typical
from ..ir.verify import verify_region
from ..targets import Target
from .host import Launch, arguments, print_launch
from .text import Lines, sequence, show

_IMPORTS = {
    "torch.": "import torch",
    "triton.jit": "import triton",
    "tl.": "import triton.language as tl",
    "libdevice.": "from triton.language.extra import libdevice",
    "TensorDescriptor(": "from triton.tools.tensor_descriptor import TensorDescriptor",
}
_UNREMARKABLE = {"product", "load", "cast", "constant", "scalar", "size", "position"}
_EXAMPLE_SIZE = 16


@dataclass(frozen=True)
class Module:
    """`source` defines `run`, which takes the region's inputs, outputs and symbols."""

    name: str
    source: str
    launches: dict[Schedule, Launch]


def generate(region: Region, plan: Plan, target: Target) -> Module:
    name = _name(verify_region(region), plan)
    launches: dict[Schedule, Launch] = {}

    def launch(schedule: Schedule, variant: Variant) -> Launch:
        if schedule not in launches:
            fallback = variant.unaligned if schedule.kind is Kind.PERSISTENT else None
            second = launch(fallback, variant) if fallback else None
            tile = f"_{'x'.join(map(str, schedule.tile))}" * (schedule.kind is not Kind.VENDOR)
            unique = names.fresh(f"{name}_{schedule.kind}{tile}")
            launches[schedule] = print_launch(unique, region, schedule, target, variant.sizes.m, second)
        return launches[schedule]

    names = Lines()
    for variant in plan.variants:
        launch(variant.schedule, variant)
    parts = [kernel.source for each in launches.values() for kernel in each.kernels]
    parts = [*_helpers("".join(parts)), *parts, *(each.source for each in launches.values())]
    run = dispatcher(region, plan, [launches[variant.schedule].name for variant in plan.variants])
    body = "\n\n".join([*parts, run, _example(region)])
    imports = "".join(f"{line}\n" for use, line in _IMPORTS.items() if use in body)
    return Module(name, f"{_header(region, plan, target)}\n{imports}\n\n{body}", launches)


def _name(region: Region, plan: Plan) -> str:
    """Such as `mma_bf16_narrow_m_add_erf`, for the profiler."""
    kinds = dict.fromkeys(op.kind for op in region.ops() if op.kind not in _UNREMARKABLE)
    telling = [kind for kind in kinds if kind not in ("add", "sub", "mul", "div")]
    tags = ([*list(kinds)[:1], *telling] if telling else list(kinds))[:3]
    narrow = [f"narrow_{plan.narrow_dim}"] if plan.narrow_dim else []
    products = [f"x{len(region.products)}"] if len(region.products) > 1 else []
    return "_".join(
        [
            "mma",
            region.types.lhs.short,
            *narrow,
            *["grouped"] * bool(region.groups),
            *products,
            *dict.fromkeys(tags),
        ]
    )


def _header(region: Region, plan: Plan, target: Target) -> str:
    batch = f"{describe(region.batch)} of " if region.batch != 1 else ""
    widths = " | ".join(str(describe(section.n)) for section in region.sections)
    lines = [
        f"{batch}M={describe(region.m)} N={widths} K={describe(region.k)} in {region.types.lhs} on {target.name}.",
        "",
    ]
    notes = [
        *plan.reasons,
        *((v.condition or "schedule", f"{v.schedule}: {v.reason}") for v in plan.variants),
    ]
    for decision, why in notes:
        lines += textwrap.wrap(f"{decision}: {why}", 100, subsequent_indent="    ")
    return '"""' + "\n".join(lines) + '\n"""\n'


def dispatcher(region: Region, plan: Plan, launches: list[str]) -> str:
    """The source of `run`, which calls the function of the first variant whose limits a call is within."""
    out = Lines()
    sizes = {"m": region.m, "n": region.n, "k": region.k}
    with out.block(f"def run({arguments(region)})"):
        if empty := [show(size) for size in (region.batch, region.m, region.n) if bounds(size)[0] <= 0]:
            with out.block(f"if {' or '.join(f'{size} == 0' for size in empty)}"):
                out("return")
        for axis in dict.fromkeys(axis for variant in plan.variants for axis, _ in variant.limits):
            out(f"{axis} = {show(sizes[axis])}")
        for variant, launch in zip(plan.variants, launches, strict=True):
            call = f"return {launch}({arguments(region)})"
            if variant.limits:
                with out.block(f"if {variant.condition}"):
                    out(call)
            else:
                out(call)
    return str(out)


def _example(region: Region) -> str:
    """Makes the file a script."""
    out = Lines()

    def listed(sizes: tuple[Size, ...]) -> str:
        return f"[{sequence(sizes)}]"

    with out.block('def example(device="cuda")'):
        out('"""Arguments for `run`, with random inputs."""')
        for symbol in region.example_symbols:
            out(f"{symbol} = {typical(symbol, _EXAMPLE_SIZE * symbol.multiple_of)}")
        for buffer in region.buffers:
            span = show(buffer.span)
            place = '"cpu"' if buffer.on_host else "device"
            values = "randn" if buffer.dtype.is_float and buffer in region.inputs else "zeros"
            flat = f"torch.{values}({span}, device={place}).to(torch.{buffer.dtype})"
            out(f"{buffer.name} = {flat}.as_strided({listed(buffer.shape)}, {listed(buffer.strides)})")
        out(f"return {arguments(region)}")
    out("")
    out("")
    with out.block('if __name__ == "__main__"'):
        out("args = example()")
        out("run(*args)")
        out(f"print(*args[{len(region.inputs)}:{len(region.buffers)}], sep='\\n')")
    return str(out)


def _helpers(kernels: str) -> list[str]:
    return [source for name, source in _helper_sources().items() if re.search(rf"\b{name}\(", kernels)]


@cache
def _helper_sources() -> dict[str, str]:
    text = Path(__file__).with_name("helpers.py").read_text(encoding="utf-8")
    functions = text.split("@triton.jit\ndef ")[1:]
    return {each.partition("(")[0]: f"@triton.jit\ndef {each.rstrip()}\n" for each in functions}
