"""Counts random programs at real sizes, ours beside Inductor's: `python -m tests.passes.traffic FIRST COUNT`.

None may take more launches, or over 1.02 times the bytes. The cost model pays for two exceptions, the partial sums of
a split K and the aligned copy of an operand, so a program is excused if it is within the bounds without them.
"""

import random
import sys
import traceback
from dataclasses import dataclass, replace
from unittest import mock

import torch

import torch_mma_backend as mma
from tests.passes.fuzz import source_of
from tests.passes.programs import NAMES, RealSizeProgram
from tests.programs.scaled import fp8_of
from torch_mma_backend.tools.report import counts

ALLOWANCE = 1.02


@dataclass(frozen=True)
class Outcome:
    ours: dict
    theirs: dict
    excuse: str = ""

    @property
    def is_worse(self):
        ours = self.ours
        theirs = self.theirs
        return ours["launches"] > theirs["launches"] or ours["bytes"] > ALLOWANCE * theirs["bytes"]

    def __str__(self):
        launches, moved = (f"{self.ours[key]:,} / {self.theirs[key]:,}" for key in ("launches", "bytes"))
        return f"{launches} launches, {moved} bytes"


def count(fn, *args, target="sm_90", **kwargs):
    torch.compiler.reset()
    found = mma.compare(fn, *args, target=target, **kwargs).to_dict()
    return Outcome(found["mma"], found["inductor"])


def judge(fn, *args, target="sm_90"):
    """The counts. If ours are worse for a reason that the cost model pays for, that is the excuse."""
    found = count(fn, *args, target=target)
    whole = counts.traffic
    if found.is_worse:
        with mock.patch.object(counts, "traffic", lambda spec, plan, at: whole(spec, replace(plan, split_k=1), at)):
            if found.ours["second_passes"] and not count(fn, *args, target=target).is_worse:
                return replace(found, excuse="split K")
            with mock.patch("torch_mma_backend.passes.pipeline.align"):
                if not count(fn, *args, target=target).is_worse:
                    return replace(found, excuse="aligned copy")
    return found


def program_of(seed):
    """A program, and its target."""
    choose = random.Random(seed).choice
    target = choose(["sm_90", "sm_90", "gfx942"])
    return RealSizeProgram(seed, choose([torch.bfloat16] * 3 + [torch.float16, torch.float32]), fp8_of(target)), target


def judge_program(seed):
    program, target = program_of(seed)
    exec(source_of([program]), names := {**NAMES, "__name__": __name__})
    return judge(names["fn"], *(value.tensors[0] for value in program.inputs), target=target)


def main(first, number):
    """Prints each program that is worse with no excuse, and goes on."""
    torch.set_num_threads(1)
    failed = 0
    outcomes = []
    for seed in range(first, first + number):
        try:
            outcomes.append(found := judge_program(seed))
        except Exception:  # noqa: BLE001 - whatever is raised is a finding, and is printed
            failure = traceback.format_exc(limit=-3)
        else:
            failure = found if found.is_worse and not found.excuse else None
            if found.excuse:
                print(f"program {seed} is excused, {found.excuse}: {found}", flush=True)
        if failure:
            failed += 1
            print(f"program {seed} FAILS: {failure}", source_of(program_of(seed)[:1]), sep="\n", flush=True)
    for key in "launches", "bytes":
        ratios = torch.tensor([outcome.ours[key] / outcome.theirs[key] for outcome in outcomes if outcome.theirs[key]])
        print(f"{key}, ours over Inductor's: geometric mean {ratios.log().mean().exp():.2f}")
    print(f"{failed} of {number} programs failed, and {sum(bool(outcome.excuse) for outcome in outcomes)} were excused")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
