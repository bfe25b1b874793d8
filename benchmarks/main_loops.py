"""Main-loop instructions for each quantised weight, counted in the machine code of the planned kernel. Needs no GPU.

`python -m benchmarks.main_loops [FORMAT ...]` prints the table, for 16 x 14336 x 4096.
"""

import re
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

import torch_mma_backend as mma
from torch_mma_backend.compat.compiler import disassemble
from torch_mma_backend.runtime.assembly import Assembly
from torch_mma_backend.runtime.check import compile_and_check
from torch_mma_backend.runtime.module import module_for
from torch_mma_backend.strategies.schedule import Schedule
from torch_mma_backend.tools.workloads import formats
from torch_mma_backend.tools.workloads.program import Draw

M, N, K = 16, 14336, 4096
TARGETS = "sm_90", "sm_80", "gfx942", "gfx950"

Layer = tuple[Callable[..., Tensor], tuple[Tensor, ...]]  # a function of the input and of these


def _empty(dtype: torch.dtype, *shape: int) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")


def _int4(dtype: torch.dtype, group: int = 128, *, offsets: bool = False) -> Layer:
    def layer(x: Tensor, packed: Tensor, scale: Tensor, zero: Tensor) -> Tensor:
        codes = torch.stack((packed & 15, packed >> 4), -1).view(N, -1, group).to(dtype)
        return F.linear(x, ((codes - 8) * scale + zero if offsets else (codes - zero) * scale).flatten(1))

    return layer, (_empty(torch.uint8, N, K // 2), _empty(dtype, N, K // group, 1), _empty(dtype, N, K // group, 1))


def _bytes(dtype: torch.dtype, codes: torch.dtype) -> Layer:
    def layer(x: Tensor, weight: Tensor, scale: Tensor) -> Tensor:
        return F.linear(x, (weight.view(N, -1, 128).to(dtype) * scale).flatten(1))

    return layer, (_empty(codes, N, K), _empty(dtype, N, K // 128, 1))


def _checkpoint(layout: formats.RandomLayer, dtype: torch.dtype) -> Layer:
    return layout.linear, layout.random(Draw("meta", dtype), N, K)


FORMATS: dict[str, Callable[[torch.dtype], Layer]] = {
    "int4": _int4,
    "int4-groups-of-32": lambda dtype: _int4(dtype, 32),
    "int4-with-offsets": partial(_int4, offsets=True),
    "int8": lambda dtype: _bytes(dtype, torch.int8),
    "fp8": lambda dtype: _bytes(dtype, torch.float8_e4m3fn),
    **{name: partial(_checkpoint, each) for name, each in formats.FORMATS.items()},
}


@dataclass(frozen=True)
class Count:
    schedule: Schedule
    instructions: float  # for each weight that a lane loads
    load_bytes: int


def count(layer: Layer, dtype: torch.dtype, target: str) -> Count | None:
    """None if the layer is left to Inductor."""
    function, tensors = layer
    options = {"mma.target": target, "mma.coverage": "all"}
    torch.compiler.reset()
    with torch.no_grad():
        report = mma.explain(function, _empty(dtype, M, K), *tensors, options=options)
    if not (spec := report._entries[-1].finding.spec):
        return None
    (variant,) = spec.plan.variants
    schedule = compile_and_check(spec, variant).schedule
    compiled = module_for(spec, variant, schedule).product(schedule).compile()
    if "amdgcn" in compiled.asm:
        assembly = Assembly(compiled.asm["amdgcn"])
        instructions = len(re.findall(r"^\s+[a-z]", assembly.main_loop, re.MULTILINE))
    else:
        assembly, instructions = Assembly(compiled.asm["ptx"]), _sass_loop(disassemble(compiled))
    weights = schedule.config.tile[1] * schedule.config.tile[2] * len(spec.region.products)
    return Count(
        schedule, instructions * schedule.config.warps * spec.target.arch.warp_size / weights, assembly.load_bytes
    )


def _sass_loop(sass: str) -> int:
    """The instructions of the shortest loop that multiplies. PTX would not do, since ptxas merges much of it."""
    labels = {found[1]: found.start() for found in re.finditer(r"^(\.L_x_\d+):", sass, re.MULTILINE)}
    loops = (sass[labels[found[1]] : found.end()] for found in re.finditer(r"BRA.*\((\.L_x_\d+)\)", sass))
    return min(len(re.findall(r"/\*[0-9a-f]{4,}\*/", loop)) for loop in loops if "MMA" in loop)


def main(names: list[str]) -> None:
    print("| Format, bf16 / f16 |", " | ".join(TARGETS), "|\n|---|" + "---|" * len(TARGETS))
    for name in names:
        cells = []
        for target in TARGETS:
            counts = [count(FORMATS[name](dtype), dtype, target) for dtype in (torch.bfloat16, torch.float16)]
            cells.append(" / ".join(f"{each.instructions:.1f}" if each else "-" for each in counts))
        print(f"| {name} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:] or list(FORMATS))
