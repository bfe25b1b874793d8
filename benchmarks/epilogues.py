"""Instructions for each element of an activation and each score of a top-k, counted in machine code. Needs no GPU.

`python -m benchmarks.epilogues [NAME ...]` prints the tables. The name of the second is `top-k`.
"""

import math
import re
import sys
from collections import deque
from collections.abc import Callable
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

import torch_mma_backend as mma
from torch_mma_backend.compat.compiler import disassemble
from torch_mma_backend.runtime.check import compile_and_check
from torch_mma_backend.runtime.module import module_for
from torch_mma_backend.runtime.spec import Spec
from torch_mma_backend.strategies.schedule import Schedule

TARGETS = "sm_90", "gfx942"
DTYPES = torch.bfloat16, torch.float16
LAYER = 1024, 2048, 768  # M, N and K
SEARCH = 1024, 2**20, 64  # K is so short that the sweep is the only loop that multiplies

Function = Callable[[Tensor], Tensor]

ACTIVATIONS: dict[str, Function] = {
    "gelu": F.gelu,
    "gelu-tanh": lambda x: F.gelu(x, approximate="tanh"),
    "new-gelu": lambda x: 0.5 * x * (1.0 + torch.tanh(math.sqrt(2.0 / math.pi) * (x + 0.044715 * torch.pow(x, 3.0)))),
    "silu": F.silu,
    "quick-gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
}


def _spec(epilogue: Callable[[Tensor], object], sizes: tuple[int, int, int], dtype: torch.dtype, target: str) -> Spec:
    m, n, k = sizes
    x, weight = (torch.empty(rows, k, dtype=dtype, device="meta") for rows in (m, n))
    torch.compiler.reset()
    options = {"mma.target": target, "mma.coverage": "all"}
    with torch.no_grad():
        report = mma.explain(lambda x, weight: epilogue(F.linear(x, weight)), x, weight, options=options)
    spec = report._entries[-1].finding.spec
    assert spec
    return spec


def _code(spec: Spec, schedule: Schedule) -> list[str]:
    """Returns the labels and the instructions of the kernel that multiplies, in SASS or AMDGCN, without padding."""
    compiled = module_for(spec, spec.plan.variants[0], schedule).product(schedule).compile()
    if "amdgcn" in compiled.asm:
        return re.findall(
            r"^(?:\.LBB\w+:|\s+(?!s_nop)[a-z]+_.*)", compiled.asm["amdgcn"].partition(".section")[0], re.M
        )
    return re.findall(r"^\.L_x_\d+:|/\*[0-9a-f]{4,}\*/\s+(?!\s|NOP).*", disassemble(compiled), re.M)


def _length(code: list[str]) -> int:
    return sum(not line.startswith(".") for line in code)


def _lane_elements(spec: Spec, schedule: Schedule) -> float:
    config = schedule.config
    return config.tile[0] * config.tile[1] / (config.warps * spec.target.arch.warp_size)


@cache
def _bare_product(dtype: torch.dtype, target: str) -> tuple[Schedule, int]:
    spec = _spec(lambda y: y, LAYER, dtype, target)
    schedule = spec.plan.variants[0].schedule
    return schedule, _length(_code(spec, schedule))


def count_activation(activation: Function, dtype: torch.dtype, target: str) -> float:
    """Returns the instructions that each element adds to the bare product's kernel, under that kernel's schedule."""
    schedule, bare = _bare_product(dtype, target)
    spec = _spec(activation, LAYER, dtype, target)
    return (_length(_code(spec, schedule)) - bare) / _lane_elements(spec, schedule)


def count_top_k(dtype: torch.dtype, target: str) -> tuple[float, float]:
    """Returns the instructions for each score of a top-10: on the shortest way round its sweep, and in all the loop.

    Both include the tile's loads and its dot.
    """
    spec = _spec(lambda scores: scores.topk(10), SEARCH, dtype, target)
    schedule = compile_and_check(spec, spec.plan.variants[0]).schedule
    code = _code(spec, schedule)
    successors = _successors(code)
    dots = (number for number, line in enumerate(code) if re.search(r"HGMMA|HMMA|v_mfma", line))
    dot = next(number for number in dots if number in _distances(successors, number))
    predecessors: list[list[int]] = [[] for _ in code]
    for number, following in enumerate(successors):
        for successor in following:
            predecessors[successor].append(number)
    after = _distances(successors, dot)
    loop = after.keys() & _distances(predecessors, dot).keys()
    scores = _lane_elements(spec, schedule)
    return after[dot] / scores, len(loop) / scores


def _successors(code: list[str]) -> list[list[int]]:
    """Lists the lines that may run right after each line, in warps that have not diverged."""
    labels = {line[:-1]: number for number, line in enumerate(code) if line.startswith(".")}
    found = []
    for number, line in enumerate(code):
        jump = re.search(r"(?:BRA(?!\.DIV)|branch).*?(\.L\w+)", line)
        never_falls_through = re.search(r"\*/\s+(BRA `|EXIT)|s_branch|s_endpgm", line) or number + 1 == len(code)
        found.append([*([labels[jump[1]]] if jump else []), *([] if never_falls_through else [number + 1])])
    return found


def _distances(neighbours: list[list[int]], start: int) -> dict[int, int]:
    """Returns the fewest steps from `start` to each line that it leads to, which may be `start` itself."""
    found: dict[int, int] = {}
    pending = deque([start])
    while pending:
        line = pending.popleft()
        fresh = [neighbour for neighbour in neighbours[line] if neighbour not in found]
        found |= dict.fromkeys(fresh, found.get(line, 0) + 1)
        pending += fresh
    return found


def main(names: list[str]) -> None:
    columns = " | ".join(TARGETS)
    print(f"| Activation, bf16 / f16 | {columns} |\n|---|" + "---|" * len(TARGETS))
    for name in filter(ACTIVATIONS.__contains__, names):
        counts = ([count_activation(ACTIVATIONS[name], dtype, target) for dtype in DTYPES] for target in TARGETS)
        print(f"| {name} |", " | ".join(f"{bf16:.1f} / {f16:.1f}" for bf16, f16 in counts), "|", flush=True)
    if "top-k" in names:
        print("\n| Top-10, bf16 | A tile that is passed over | A tile that is merged in one round |\n|---|---|---|")
        for target in TARGETS:
            shortest, whole = count_top_k(torch.bfloat16, target)
            print(f"| {target} | {shortest:.1f} | {whole:.1f} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:] or [*ACTIVATIONS, "top-k"])
