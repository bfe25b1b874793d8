"""One problem's row of results: timed, swept, or only compiled."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from statistics import median, quantiles
from typing import Any

import torch
from torch import Tensor

from ...ir.sizes import cdiv
from ...planning.search import rank
from ...runtime import autotune, history
from ...runtime.check import choices, compile_and_check
from ...runtime.clocks import Calls
from ...runtime.module import module_for
from ...runtime.numeric_check import CannotJudge, NumericCheck
from ...runtime.shared_norms import as_decided
from ...strategies.schedule import Schedule
from ...targets import Target
from ..distance import relative_rms
from ..measure import Call
from ..report.report import explain
from ..workloads.program import Function, Program
from .problems import Problem, Rival

Row = dict[str, Any]
Sampler = Callable[[Sequence[Call]], list[float]]  # gives samples of one call's microseconds

_MOST_COPIES = 128
_COPY_BYTES = 2**30
_ERROR_FACTOR = 2  # times eager's own distance from float64
_CHOICES = ("intrinsic", "kind", "tile", "split_k", "tma")
_FIGURES = ("load_bytes", "registers", "spills", "occupancy", "waves", "padding")


@dataclass(frozen=True)
class Bench:
    target: Target
    clock: Sampler | None  # None where nothing can be timed
    options: Mapping[str, Any]
    peers: tuple[str, ...]
    sweep: bool = False
    device: str = "cuda"

    def row(self, problem: Problem) -> Row:
        torch.compiler.reset()
        torch.manual_seed(0)
        facts = {name: getattr(problem, name) for name in ("name", "phase", "flops", "traffic", "weight_bytes")}
        with torch.no_grad():
            if self.clock is None:
                return facts | self._compiled_only(problem)
            return facts | (self._swept if self.sweep else self._timed)(problem, self.clock)

    def copy_bandwidth(self) -> float | None:
        """Measures the bytes that a copy far larger than L2 reads and writes in a second."""
        if self.clock is None:
            return None
        source = torch.empty(min(_COPY_BYTES, 32 * self.target.l2_bytes), dtype=torch.uint8, device=self.device)
        return 2e6 * source.nbytes / median(self.clock([partial(torch.empty_like(source).copy_, source)]))

    def _ours(self, program: Program, **options: Any) -> Function:
        options = {"mma.target": self.target.name, **self.options, **options}
        return torch.compile(program.function, backend="mma", dynamic=False, options=options)

    def _compiled_only(self, problem: Problem) -> Row:
        options = {"mma.coverage": "all", **self.options, "mma.target": self.target.name}
        program = problem.program("meta")
        report = explain(program.function, *program.tensors, dynamic=False, options=options).to_dict()
        entries = report["matmuls"] + [entry for entry in report["attention"] if entry["claimed"]]
        kernels = {kernel["source"]: kernel for entry in entries for kernel in entry["kernels"]}
        return {
            "times_us": {},
            "kernels": [{key: kernel[key] for key in _CHOICES + _FIGURES} for kernel in kernels.values()],
            "left": [entry["reason"] for entry in entries if not entry["claimed"]],
        }

    def _timed(self, problem: Problem, clock: Sampler) -> Row:
        count = min(cdiv(3 * self.target.l2_bytes, problem.traffic), _MOST_COPIES)
        copies = [problem.program(self.device) for _ in range(count)]
        program = copies[0].spare()
        exact = program.reference()
        peers = {
            "eager": program.function,
            "inductor": torch.compile(program.function, dynamic=False),
            "max-autotune": torch.compile(program.function, dynamic=False, mode="max-autotune-no-cudagraphs"),
        }
        compared = {"mma": self._ours(program), **{name: peers[name] for name in self.peers}}
        runners = {name: Rival(program.step(function)) for name, function in compared.items()}
        row: Row = {key: {} for key in ("times_us", "spread", "first_call_s", "peak_bytes", "errors")}
        for name, runner in {**runners, **problem.rivals}.items():
            try:
                calls = [partial(runner.function, *runner.prepare(*copy.tensors)) for copy in copies]
                checked = runner.prepare(*program.spare().tensors)
                start = time.perf_counter()
                results = runner.function(*checked)
                row["first_call_s"][name] = time.perf_counter() - start
                if name in runners and (wrong := _inaccuracy(results, exact, program, problem.dtype)):
                    row["errors"][name] = wrong
                    continue
                del results, checked
                row["peak_bytes"][name] = _peak_bytes(calls[0], self.device)
                samples = clock(calls)
            except (RuntimeError, ValueError) as error:  # such as a peer with no kernel for this format, or no memory
                row["errors"][name] = str(error).strip().partition("\n")[0]
                continue
            low, middle, high = quantiles(samples)
            row["times_us"][name] = middle
            row["spread"][name] = (high - low) / middle
        findings = history.findings() if "mma" in row["times_us"] else []
        specs = [as_decided(finding.spec) for finding in findings if finding.spec]
        chosen = (choices[spec, spec.plan.variants[0]] for spec in specs)
        return row | {"ran": list(dict.fromkeys(str((choice.captured or choice).schedule) for choice in chosen))}

    def _swept(self, problem: Problem, clock: Sampler) -> Row:
        """Times every candidate of the problem's first region, with rotating weights. No filter removes any."""
        program = problem.program(self.device)
        self._ours(program, **{"mma.coverage": "all"})(*program.tensors)
        del program  # the sweep makes tensors of its own
        spec = next((finding.spec for finding in history.findings() if finding.spec), None)
        if spec is None or spec.region.groups:
            return {"times_us": {}}  # made-up arguments have no groups to multiply
        (variant,) = spec.plan.variants
        planned = compile_and_check(spec, variant).schedule
        ranked, _ = rank(spec.problem(variant), filtered=False)
        candidates = list(dict.fromkeys([planned, *(candidate.schedule for candidate in ranked)]))
        args = module_for(spec).namespace["example"](self.device)

        def timer(calls: Calls) -> dict[Schedule, float]:
            return {schedule: median(clock(launches)) for schedule, launches in calls.items()}

        check = NumericCheck(spec, variant, args)
        try:
            times = autotune.time_candidates(check, candidates, timer, True)
        except CannotJudge:
            return {"times_us": {}}
        timed = {schedule: time for schedule, time in times.items() if time is not None}
        row: Row = {
            "times_us": {},
            "candidates_us": {str(schedule): time for schedule, time in timed.items()},
            "dropped": {str(s): check.faults.get(s, "it can't be built") for s in times if s not in timed},
        }
        if check.faults:
            schedule, fault = next(iter(check.faults.items()))
            row["errors"] = {"mma": f"{len(check.faults)} of {len(times)} failed the check. {schedule}: {fault}"}
        if planned in timed:
            best = min(timed, key=timed.__getitem__)
            row["times_us"] = {"mma": timed[planned], "exhaustive": timed[best]}
            row["ran"] = [str(planned), f"best: {best}"]
        return row


def _peak_bytes(call: Call, device: str) -> int | None:
    if device == "cpu":
        return None
    torch.cuda.reset_peak_memory_stats()
    call()
    return torch.cuda.max_memory_allocated()


def _inaccuracy(results: list[Tensor], exact: list[Tensor], program: Program, dtype: torch.dtype) -> str | None:
    """Says so if a result is further from float64 than both one rounding and eager's own error allow.

    Where there are only indices, the distance is the share of them that differ.
    """

    def distances(values: list[Tensor]) -> list[float]:
        pairs = list(zip(values, exact, strict=True))
        floats = [relative_rms(got, want) for got, want in pairs if want.is_floating_point()]
        return floats or [float((got != want).double().mean()) for got, want in pairs]

    errors = distances(results)
    rounding = torch.finfo(dtype).eps
    if all(error <= rounding for error in errors):
        return None
    for error, eager in zip(errors, distances(program.step(program.function)(*program.spare().tensors)), strict=True):
        if not error <= _ERROR_FACTOR * eager + rounding:
            return f"wrong: its error against float64 is {error:.2g}, and eager's {eager:.2g}"
    return None
