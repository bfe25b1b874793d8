"""Runs one case under one candidate, and holds its results to float64."""

import math
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...backend import backend
from ...targets import Target
from ..distance import relative_rms, rms
from ..report.report import what_ran
from ..workloads.program import Function, NotOnTarget, Program
from .cases import Candidate, Case

# The root-mean-square error allowed, relative to the result's. A 16-bit type's is two roundings. The wider types'
# is that of a long sum in a matrix core, which truncates.
_PRECISION = {torch.bfloat16: 2**-7, torch.float16: 2**-10, torch.float32: 2**-14, torch.float64: 2**-40}
_OUTLIER = 4  # one element may be this many times as far off
_WORTH_A_NOTE = "passed over", "its numbers were not checked"  # such as a planned kernel with a known hazard
_OUR_WARNINGS = re.compile("could not be compiled|could not be checked|failed its check")


@dataclass(frozen=True)
class Verdict:
    status: str  # passed, skipped, wrong, failed, crashed, hung, or not run
    detail: str = ""
    reached: tuple[str, ...] = ()  # what the kernels that ran use, by their assembly
    error: float | None = None  # as a share of what is allowed

    @property
    def is_bad(self) -> bool:
        return self.status not in ("passed", "skipped", "not run")


def judge(case: Case, candidate: Candidate, target: Target, on_gpu: bool) -> Verdict:
    """Runs the case on the GPU, or without one in the interpreter, at reduced sizes."""
    torch.compiler.reset()
    torch.manual_seed(0)
    try:
        programs = case.programs(target, "cuda" if on_gpu else "cpu", reduced=not on_gpu)
    except NotOnTarget as reason:
        return Verdict("skipped", str(reason))
    compiled = torch.compile(programs[0].function, backend=backend, options=options_of(case, candidate, target))
    with torch_settings(case), warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        error = max(_error(case, program, compiled) for program in programs)
    return _verdict(error, [text for warning in warned if _OUR_WARNINGS.search(text := str(warning.message))])


def _verdict(error: float, our_warnings: list[str]) -> Verdict:
    """Judges a case by its error, its warnings, and the report on what ran."""
    report = what_ran().to_dict()
    entries = report["matmuls"] + report["attention"]
    kernels = [kernel for entry in entries for kernel in entry["kernels"]]
    reached = tuple(sorted({trait for kernel in kernels for trait in _traits(kernel)}))
    troubles = [f"left to Inductor: {entry['reason']}" for entry in entries if not entry["claimed"]] + our_warnings
    if error > 1:
        return Verdict("wrong", f"{error:.3g} times as far from float64 as is allowed", reached, error)
    if troubles or not reached:
        return Verdict("failed", "; ".join(troubles) or "no kernel of ours ran", reached, error)
    notes = (note for kernel in kernels for note in kernel["notes"])
    return Verdict("passed", next((note for note in notes if note.startswith(_WORTH_A_NOTE)), ""), reached, error)


def options_of(case: Case, candidate: Candidate, target: Target) -> dict[str, Any]:
    ours = {"mma.target": target.name, "mma.coverage": "all", "mma.candidate": candidate}
    return {**ours, "compile_threads": 1, **case.options}  # or each worker would start a pool of compilers


@contextmanager
def torch_settings(case: Case) -> Iterator[None]:
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high" if case.tf32 else "highest")
    try:
        with torch.set_grad_enabled(case.backward):
            yield
    finally:
        torch.set_float32_matmul_precision(before)


def _traits(kernel: dict[str, Any]) -> list[str]:
    if kernel["kind"] == "vendor":
        return ["vendor"]
    families = "wgmma", "tcgen05", "mma.sync", "mfma", "wmma"
    present = {
        "tma": kernel["tma"],
        "split-k": kernel["split_k"] > 1,
        "swap": kernel["swapped"],
        "gemv": kernel["kind"] == "vector",
        "chained": kernel["kind"] == "chained",
        "attention": kernel["kind"] == "attention",
    }
    family = next((name for name in families if name in (kernel["intrinsic"] or "")), "fma")
    return [family, *(trait for trait in present if present[trait])]


def _error(case: Case, program: Program, compiled: Function) -> float:
    exact = program.reference()
    got = program.step(compiled)(*program.tensors)
    precision = case.precision or max(_PRECISION.get(tensor.dtype, 0) for tensor in (*program.tensors, *got))
    return max(relative_error(ours, truth, precision) for ours, truth in zip(got, exact, strict=True))


def relative_error(got: Tensor, exact: Tensor, precision: float) -> float:
    """Returns the error over what is allowed. The mean finds a term that all sums lack, the maximum one bad element."""
    if got.shape != exact.shape or not (got.isfinite().all() and exact.isfinite().all()):
        return math.inf
    if not (distance := (got.double() - exact).abs()).any():
        return 0.0
    if not got.is_floating_point():
        return math.inf
    worst = float((distance / (exact.abs() + rms(exact))).max())
    return max(relative_rms(got, exact), worst / _OUTLIER) / precision
