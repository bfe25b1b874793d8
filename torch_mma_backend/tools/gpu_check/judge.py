"""Runs one case under one candidate, and holds its results to float64."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...backend import backend
from ...compat.dispatch import named_tensors
from ...targets import Target
from ..report.report import what_ran
from ..workloads.program import Call, Candidate, Case, NotOnTarget

# The root-mean-square error allowed, relative to the result's. A 16-bit type's is two roundings. The wider types'
# is that of a long sum in a matrix core, which truncates.
_PRECISION = {torch.bfloat16: 2**-7, torch.float16: 2**-10, torch.float32: 2**-14, torch.float64: 2**-40}
_OUTLIER = 4  # one element may be this many times as far off
_WORTH_A_NOTE = "passed over", "its numbers were not checked"  # such as a planned kernel with a known hazard
_OUR_WARNINGS = "could not be compiled", "could not be checked", "failed its check"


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
    """Without a GPU, the case runs in the interpreter, at reduced sizes."""
    torch.compiler.reset()
    torch.manual_seed(0)
    try:
        calls = case.calls(target, "cuda" if on_gpu else "cpu", reduced=not on_gpu)
    except NotOnTarget as reason:
        return Verdict("skipped", str(reason))
    compiled = torch.compile(calls[0].function, backend=backend, options=options_of(case, candidate, target))
    with torch_settings(case), warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        error = max(_error(case, call, compiled) for call in calls)
    entries = what_ran().to_dict()["matmuls"]
    reached = tuple(sorted({trait for entry in entries for kernel in entry["kernels"] for trait in _traits(kernel)}))
    troubles = [f"left to Inductor: {entry['reason']}" for entry in entries if not entry["claimed"]]
    troubles += [str(each.message) for each in warned if any(words in str(each.message) for words in _OUR_WARNINGS)]
    if error > 1:
        return Verdict("wrong", f"{error:.3g} times as far from float64 as is allowed", reached, error)
    if troubles or not reached:
        return Verdict("failed", "; ".join(troubles) or "no kernel of ours ran", reached, error)
    notes = (note for entry in entries for kernel in entry["kernels"] for note in kernel["notes"])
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
    }
    family = next((each for each in families if each in (kernel["intrinsic"] or "")), "fma")
    return [family, *(trait for trait in present if present[trait])]


def _error(case: Case, call: Call, compiled: Callable[..., Any]) -> float:
    widened = [each.double() if _is_number(each) else each for each in call.tensors]
    exact = _results(call.exact or call.function, widened, case.backward)
    got = _results(compiled, call.tensors, case.backward)
    precision = case.precision or max(_PRECISION.get(each.dtype, 0) for each in (*call.tensors, *got))
    return max(relative_error(ours, truth, precision) for ours, truth in zip(got, exact, strict=True))


def _is_number(tensor: Tensor) -> bool:
    """A byte of two fp4 values can't be cast."""
    return tensor.is_floating_point() and tensor.dtype != torch.float4_e2m1fn_x2


def _results(function: Callable[..., Any], tensors: Sequence[Tensor], backward: bool) -> list[Tensor]:
    """The outputs, then the gradients."""
    tensors = [each.detach().requires_grad_(each.is_floating_point()) if backward else each for each in tensors]
    outputs = list(named_tensors(function(*tensors), "").values())
    if backward:
        signs = torch.Generator().manual_seed(0)
        seeds = [(torch.randint(2, each.shape, generator=signs) * 2 - 1).to(each) for each in outputs]
        outputs += torch.autograd.grad(outputs, [each for each in tensors if each.requires_grad], seeds)
    return [each.detach() for each in outputs]


def relative_error(got: Tensor, exact: Tensor, precision: float) -> float:
    """1 is the most that is allowed. The mean finds a term that every sum lacks, and the maximum one bad element."""
    if got.shape != exact.shape or not got.isfinite().all():
        return float("inf")
    distance, size = (got.double() - exact).abs(), exact.double().square().mean().sqrt()
    if not distance.any():
        return 0.0
    if not got.is_floating_point():
        return float("inf")
    mean, worst = distance.square().mean().sqrt() / size, (distance / (exact.abs() + size)).max()
    return float(torch.maximum(mean, worst / _OUTLIER) / precision)
