"""Counts random programs at real sizes, ours beside Inductor's: `python -m tests.passes.traffic FIRST COUNT`.

With `models [PATTERN ...]` in place of the numbers, it counts the manual's models.

Each is counted as planned and on the vendor's path. Neither may take more launches than Inductor, or over 1.05 times
its bytes, peak memory or matmul FLOPs, and the plan not over 1.02 times its bytes. The cost model pays for two
exceptions, the partial sums of a split K and the aligned copy of an operand, so a program is excused if it is within
the bounds without them.
"""

import math
import random
import sys
import traceback
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, replace
from fnmatch import fnmatch
from functools import partial
from unittest import mock

import torch

import torch_mma_backend as mma
from tests.passes.fuzz import source_of
from tests.passes.programs import NAMES, RealSizeProgram
from tests.programs.scaled import fp8_of
from torch_mma_backend.backend import read_options
from torch_mma_backend.codegen.steps import KernelStep, LibraryCall
from torch_mma_backend.compat import dry_run
from torch_mma_backend.ir.sizes import evaluate
from torch_mma_backend.passes import pipeline
from torch_mma_backend.passes.graph.nodes import ZERO_PADDED
from torch_mma_backend.passes.prepare.layouts import align
from torch_mma_backend.strategies import SplitK
from torch_mma_backend.strategies.schedule import Fused
from torch_mma_backend.testing.counting import _LEFT_OPERAND, _operator_flops
from torch_mma_backend.tools.bench.problems import select
from torch_mma_backend.tools.report import counts
from torch_mma_backend.tools.report.tracing import resolve_target, trace

PATHS = {"planned": "auto", "rival": "vendor"}  # and their `mma.candidate`
FIGURES = "launches", "bytes", "peak_bytes", "flops"
ALLOWANCE = 1.05
PLANNED_BYTES_ALLOWANCE = 1.02


@dataclass(frozen=True)
class Outcome:
    ours: dict
    theirs: dict
    path: str = "planned"
    excuse: str = ""

    @property
    def excesses(self):
        """The figures that are over their bounds."""
        allowed = dict.fromkeys(FIGURES, ALLOWANCE) | {"launches": 1}
        if self.path == "planned":
            allowed["bytes"] = PLANNED_BYTES_ALLOWANCE
        return [name for name, most in allowed.items() if self.ours.get(name, 0) > most * self.theirs.get(name, 0)]

    @property
    def is_worse(self):
        return bool(self.excesses)

    def __str__(self):
        names = (name for name in FIGURES if name in self.ours)
        figures = ", ".join(f"{self.ours[name]:,} / {self.theirs[name]:,} {name}" for name in names)
        return f"{self.path}: {figures}"


def count(fn, *args, target="sm_90", **kwargs):
    """The planned path as `mma.compare` reports it."""
    torch.compiler.reset()
    found = mma.compare(fn, *args, target=target, **kwargs).to_dict()
    return Outcome(found["mma"], found["inductor"])


@contextmanager
def counting_flops():
    """Yields a list that gains the FLOPs of each matmul in a dry run.

    A product with a side of 1 is left out on both sides, since Inductor may make it a pointwise loop or a sum.
    """
    flops = []
    call_bytes = dry_run._call_bytes
    traffic = counts.traffic

    def of_inductors_call(name, args, kwargs, result):
        if name not in _LEFT_OPERAND or 1 not in (*result.shape[-2:], args[_LEFT_OPERAND[name]].shape[-1]):
            flops.append(_operator_flops(name, args, result))
        return call_bytes(name, args, kwargs, result)

    def of_region(spec, schedule, sizes=()):
        steps = schedule.steps(spec.problem(counts.variant_for(spec, dict(sizes))))
        for batch, *sides in (product for step in steps for product in products_of(step)):
            flops.append(0 if 1 in sides else evaluate(2 * batch * math.prod(sides), dict(sizes)))
        return traffic(spec, schedule, sizes)

    with mock.patch.object(dry_run, "_call_bytes", of_inductors_call), mock.patch.object(counts, "traffic", of_region):
        yield flops


def products_of(step):
    """The batch, M, N and K of each of a step's products."""
    if isinstance(step, KernelStep):
        region = step.region
        batch = 1 if region.groups else region.batch
        for section in region.sections:
            depths = Counter()  # the parts of a `cat` are one product
            for product in section.products:
                depths[product.accumulator] += product.k
            yield from ((batch, region.m, section.n, k) for k in depths.values())
    elif isinstance(step, LibraryCall) and step.function in _LEFT_OPERAND:
        left = step.arguments[_LEFT_OPERAND[step.function]]
        *batch, m, k = left.shape
        yield math.prod(batch), m, step.result.shape[-1], k * (2 if left.dtype else 1)


class Judge:
    """Traces a program once, and counts Inductor's side once."""

    def __init__(self, fn, *args, target="sm_90", backward=False, **kwargs):
        torch.compiler.reset()
        self.target = target
        self.backward = backward
        self.recording = counts.Recording()
        with torch.set_grad_enabled(backward):
            trace(fn, args, kwargs, False, self.recording.add)
        self.theirs = self._figures(None)

    def _figures(self, path):
        options, patches = read_options({"mma.target": self.target, "mma.candidate": PATHS.get(path, "auto")})
        with counting_flops() as flops:
            found = self.recording.count(resolve_target(options), patches, path and options, self.backward)
        # The plan's second passes are what its cost model pays for. The rival's are launches like any other.
        launches = len(found.calls) if path == "planned" else found.kernels
        figures = dict(zip(FIGURES, (launches, found.bytes, found.peak_bytes, sum(flops)), strict=True))
        return figures | {"second_passes": found.kernels - len(found.calls), "calls": found.calls}

    def outcome(self, path="planned"):
        """The counts. If ours are worse for a reason that the cost model pays for, that is the excuse."""
        padded = []

        def spy(graph, settings):
            align(graph, settings=settings)
            padded.extend(node for node in graph.nodes if ZERO_PADDED in node.meta)

        with mock.patch.object(pipeline, "align", spy):
            found = Outcome(self._figures(path), self.theirs, path)

        def is_cured():
            return not replace(found, ours=self._figures(path)).is_worse

        if not found.is_worse:
            return found
        with without_split_k() as splits:
            if path == "planned" and found.ours["second_passes"] and is_cured() and splits:
                return replace(found, excuse="split K")
            with mock.patch.object(pipeline, "align"):
                return replace(found, excuse="aligned copy") if padded and is_cured() else found


@contextmanager
def without_split_k():
    """Counts each split K as its unsplit kernel. Yields a list that gains those schedules."""
    splits = []
    planned = counts.planned_schedule

    def unsplit(schedule):
        if isinstance(schedule, SplitK):
            splits.append(schedule)
            return Fused(schedule.kernel.but(split_k=1))
        return replace(schedule, parts=tuple(map(unsplit, schedule.parts)))

    with mock.patch.object(counts, "planned_schedule", lambda *args: unsplit(planned(*args))):
        yield splits


def judge(fn, *args, target="sm_90", path="planned", **kwargs):
    return Judge(fn, *args, target=target, **kwargs).outcome(path)


def program_of(seed):
    """A program, and its target."""
    choose = random.Random(seed).choice
    target = choose(["sm_90", "sm_90", "gfx942"])
    return RealSizeProgram(seed, choose([torch.bfloat16] * 3 + [torch.float16, torch.float32]), fp8_of(target)), target


def judge_of(seed):
    program, target = program_of(seed)
    exec(source_of([program]), names := {**NAMES, "__name__": __name__})
    return Judge(names["fn"], *(value.tensors[0] for value in program.inputs), target=target)


def random_programs(first, number):
    """Yields each program's name, a function that gives its judge, and its source."""
    for seed in range(first, first + number):
        yield f"program {seed}", partial(judge_of, seed), source_of(program_of(seed)[:1])


def models(*patterns):
    """Yields the same for the layers and the other models of the manual's page on performance."""
    from tests.models.layers import LAYERS, layer_of  # which needs Transformers

    for name in (name for name in LAYERS if any(fnmatch(name, pattern) for pattern in patterns)):
        layer, x, extra = layer_of(name)
        yield name, partial(Judge, layer, x, **extra), ""
    for problem in select(["other-models"], ["*"]):
        if any(fnmatch(problem.name, pattern) for pattern in patterns):
            program = problem.program("meta")
            yield problem.name, partial(Judge, program.function, *program.tensors), ""


def main(programs):
    """Prints each program that is worse with no excuse, and goes on."""
    torch.set_num_threads(1)
    failed = []
    outcomes = []
    for name, make_judge, source in programs:
        try:
            found = list(map(make_judge().outcome, PATHS))
        except Exception:  # noqa: BLE001 - whatever is raised is a finding, and is printed
            failures = [traceback.format_exc(limit=-3)]
        else:
            outcomes += found
            failures = [_described(outcome) for outcome in found if outcome.is_worse and not outcome.excuse]
            for outcome in (outcome for outcome in found if outcome.excuse):
                print(f"{name} is excused, {outcome.excuse}: {outcome}", flush=True)
        failed.append(bool(failures))
        if failures:
            print(f"{name} FAILS:", *failures, source, sep="\n", flush=True)
    for path in PATHS:
        for figure in FIGURES:
            print(_summary([outcome for outcome in outcomes if outcome.path == path], path, figure))
    excused = sum(bool(outcome.excuse) for outcome in outcomes)
    print(f"{sum(failed)} of {len(failed)} programs failed, and {excused} counts were excused")
    return any(failed)


def _described(outcome):
    sides = (
        " ".join(f"{call.name}{'+' * call.second_passes}:{call.bytes / 1e6:.3g}" for call in side["calls"])
        for side in (outcome.ours, outcome.theirs)
    )
    return "over in {}; {}\n  our MB: {}\n  Inductor's: {}".format(", ".join(outcome.excesses), outcome, *sides)


def _summary(outcomes, path, name):
    counted = [outcome for outcome in outcomes if outcome.ours[name] and outcome.theirs[name]]
    ratios = torch.tensor([outcome.ours[name] / outcome.theirs[name] for outcome in counted] or [1.0])
    over = sum(name in outcome.excesses and not outcome.excuse for outcome in outcomes)
    mean = ratios.log().mean().exp()
    return f"{path}, {name} over Inductor's: geometric mean {mean:.2f}, most {ratios.max():.2f}, {over} out of bounds"


if __name__ == "__main__":
    first, *rest = sys.argv[1:]
    sys.exit(main(models(*rest or "*") if first == "models" else random_programs(int(first), int(*rest))))
