"""Reads PTX and AMDGCN, to find which instructions a kernel really uses."""

import re
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from statistics import mode

from ..targets import Target

_MATRIX = re.compile(r"\b(?:v_mfma_\w+|v_wmma_\w+|mma\.sync\.[\w.:]+|wgmma\.mma_async\.[\w.:]+|tcgen05\.mma\.[\w.:]+)")
_MULTIPLY = re.compile(r"\b(?:v_(?:pk_|dual_)?(?:fma|mad_i32|dot)\w*|fma\.[\w.]+|mad\.lo\.[\w.]+)")
_SHARED_LOAD = re.compile(r"\b(?:ldmatrix\.[\w.:]+|ld\.shared[\w.:]*|ds_(?:read|load)\w+)")
# Coherent loads on AMD belong to the code that prints a failed assertion.
_GLOBAL_LOAD = re.compile(
    r"\b(?:cp\.async\.(?:bulk\.tensor|c[ag])\.[^;]+|ld\.global[\w.:]+[^;[]*\[[^]]*\]|(?:global|buffer)_load_\w+\b(?!.*\b(?:glc|sc1)\b))"
)
_LABEL = re.compile(r"^([$.]L[\w$]+):", re.MULTILINE)
_BRANCH = re.compile(r"\b(?:bra(?:\.uni)?|s_c?branch\w*)\s+([$.]L[\w$]+)")
_AMD_BYTES = {"dwordx4": 16, "dwordx3": 12, "dwordx2": 8, "dword": 4, "short": 2, "byte": 1}


@dataclass(frozen=True)
class Assembly:
    text: str

    def intrinsic(self, target: Target) -> str | None:
        """Returns the matrix instruction that occurs most, under the catalogue's name if it has one."""
        found = mode(_MATRIX.findall(self.text) or [None])
        names = [known.name for known in target.arch.intrinsics if found and found.startswith(known.name)]
        return max(names, key=len, default=found)

    @cached_property
    def loops(self) -> list[str]:
        """The text from each label to each branch back to it, the shortest first."""
        labels = {found[1]: found.start() for found in _LABEL.finditer(self.text)}
        branches = ((labels.get(found[1], len(self.text)), found.end()) for found in _BRANCH.finditer(self.text))
        return sorted((self.text[start:end] for start, end in branches if start < end), key=len)

    @cached_property
    def main_loop(self) -> str:
        """The shortest loop that multiplies, or the whole kernel if K takes no loop."""
        wanted = _MATRIX if _MATRIX.search(self.text) else _MULTIPLY
        return next(filter(wanted.search, self.loops), self.text)

    @property
    def shared_loads(self) -> list[str]:
        """The instructions that take operands from shared memory to registers, the commonest first."""
        return [name for name, _ in Counter(_SHARED_LOAD.findall(self.main_loop)).most_common()]

    @property
    def uses_tma(self) -> bool:
        return "cp.async.bulk.tensor" in self.text

    @property
    def load_bytes(self) -> int:
        """The width of the loads that bring most of the main loop's bytes from global memory. TMA counts as 16."""
        loads = _GLOBAL_LOAD.findall(self.main_loop) or _GLOBAL_LOAD.findall(self.text)
        if any(load.startswith("cp.async.bulk") for load in loads):
            return 16  # each brings a whole tile, which outweighs any scales beside it
        # PTX repeats the load of a value that a thread holds many times over, and ptxas merges those.
        distinct = {load.partition("[")[2] if load.startswith("ld.") else i: load for i, load in enumerate(loads)}
        counts = Counter(map(_width, distinct.values()))
        return max(counts, key=lambda width: width * counts[width], default=0)


def _width(load: str) -> int:
    if load.startswith("cp.async"):
        return int(load.split(",")[2], 0)
    if bits := re.search(r"[._][bsufi](\d+)$", load.split()[0]):
        lanes = re.search(r"\.v(\d)", load)
        return int(bits[1]) // 8 * (int(lanes[1]) if lanes else 1)
    return next((width for suffix, width in _AMD_BYTES.items() if suffix in load), 1)
