"""Launches and bytes of the benchmark's suite `other-models`. Run as a module, it prints the table."""

import sys

from tests.passes.traffic import count
from torch_mma_backend.tools.bench.problems import select

if __name__ == "__main__":
    for problem in select(["other-models"], sys.argv[1:] or ["*"]):
        program = problem.program("meta")
        found = count(program.function, *program.tensors)
        launches = (side["launches"] + side["second_passes"] for side in (found.ours, found.theirs))
        moved = (f"{side['bytes'] / 1e6:,.0f}" for side in (found.ours, found.theirs))
        print("", f"`{problem.name}`", *launches, *moved, "\n", sep=" | ", end="", flush=True)
