"""`torch-mma gpu-check`: what is worth running first on a GPU, in under eight minutes."""

import json
import os
import signal
import subprocess
import sys
import time
from argparse import ArgumentParser, Namespace
from collections import Counter
from dataclasses import asdict
from fnmatch import fnmatch
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from ...errors import MmaError, unknown
from .arguments import add_target, positive

if TYPE_CHECKING:
    from ..trial import Trial

_CHECKOUT = Path(__file__).parents[3]
_CASES_SHARE = 0.5  # of all the time, at most
_TESTS_SHARE = 0.4  # of what the cases leave
_PATIENCE = 90  # seconds for one case under one candidate
_MAX_WORKERS = 8
_WORKER_BYTES = 5 << 30  # of GPU memory: a context, and the largest case in float64
_PROBLEMS = (
    "llama3-8b.*.decode.m1", "llama3-8b.*.decode.m16", "llama3-8b.*.prefill.m2048", "gpt2.lm_head.*",
    "bert-base.ffn_*.encoder.*", "llama3-8b.down.w_int?.m16",
)  # fmt: skip


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--out", type=Path, default=Path("gpu-results"), metavar="FOLDER", help="default: %(default)s")
    parser.add_argument("--seconds", type=positive, default=450, help="for all steps (default: %(default)s)")
    parser.add_argument("--filter", nargs="+", metavar="PATTERN", help="run these cases, such as 'fp8*', and no more")
    parser.add_argument("--workers", type=positive, help="processes (default: as cores and GPU memory allow, up to 8)")
    add_target(parser, "the GPU's own; without that GPU, only the cases run, small and in the interpreter")


def run(args: Namespace) -> int:
    import torch

    from ..trial import Trial

    end, out = time.monotonic() + args.seconds, args.out.resolve()
    if not (args.target or torch.cuda.is_available()):
        raise MmaError("torch finds no GPU here. Without one, name a --target to run the cases in the interpreter.")
    trial = Trial.choose(args.target)
    if not (args.target or trial.on_gpu):
        raise MmaError(f"{torch.cuda.get_device_name()} is none of the GPUs that `torch-mma targets` lists.")
    workers = min(len(os.sched_getaffinity(0)), _MAX_WORKERS)
    if trial.on_gpu:
        workers = max(min(workers, torch.cuda.get_device_properties().total_memory // _WORKER_BYTES), 1)
    workers, only_cases = args.workers or workers, args.filter or not trial.on_gpu
    out.mkdir(parents=True, exist_ok=True)
    print(f"torch {torch.__version__}. {trial}", flush=True)
    statuses = [cases(trial, args.filter or ["*"], out, workers, args.seconds * (1 if only_cases else _CASES_SHARE))]
    if not only_cases:
        if (_CHECKOUT / "tests" / "support.py").exists() and find_spec("pytest") and find_spec("hypothesis"):
            tests = ["pytest", "-v", "--tb=short", "--show-capture=no", "-m", "numeric and not slow and not pretrained"]
            tests += ["-n", str(workers)] if find_spec("xdist") else []
            statuses.append(step(tests, out / "tests.log", (end - time.monotonic()) * _TESTS_SHARE))
        left = end - time.monotonic()
        bench = ["torch_mma_backend", "bench", "--suite", "matmuls", "quantised", "--peers", "eager", "inductor"]
        bench += ["--filter", *_PROBLEMS, "--json", str(out / "bench.json"), "--seconds", str(max(int(left) - 45, 1))]
        statuses.append(step(bench, out / "bench.log", left))
    print(f"The results are in {out}.")
    return int(any(statuses))


def cases(trial: "Trial", patterns: list[str], out: Path, workers: int, seconds: float) -> int:
    """Each verdict is printed, and written to cases.jsonl, as it comes. Fails if one is bad, or if none came."""
    from ..gpu_check.cases import all_cases
    from ..gpu_check.workers import Setup, jobs_of, run_jobs

    names = [case.name for case in all_cases()]
    for pattern in patterns:
        if not any(fnmatch(name, pattern.lower()) for name in names):
            raise unknown("case", pattern, names)
    jobs = jobs_of([case for case in all_cases() if any(fnmatch(case.name, each.lower()) for each in patterns)])
    print(f"Running {len(jobs)} pairs of a case and a candidate, for at most {seconds:.0f} s", flush=True)
    setup, verdicts = Setup(all_cases, trial.target, trial.on_gpu, out), []
    with (out / "cases.jsonl").open("w", encoding="utf-8") as file:
        for (name, candidate), verdict in run_jobs(setup, jobs, workers, seconds, _PATIENCE):
            verdicts.append(verdict)
            print(json.dumps({"case": name, "candidate": candidate, **asdict(verdict)}), file=file, flush=True)
            print(f"{verdict.status:8} {name:30} {candidate!s:7}", *verdict.reached, verdict.detail, flush=True)
    counts = Counter(verdict.status for verdict in verdicts)
    print(", ".join(f"{count} {status}" for status, count in counts.items()), flush=True)
    return int(any(verdict.is_bad for verdict in verdicts) or set(counts) == {"not run"})


def step(module: list[str], log: Path, seconds: float) -> int:
    """Run a Python module beside the package. Its log is written as it goes, so a cut loses nothing."""
    print(f"Running {module[0]}, for at most {seconds:.0f} s, into {log}", flush=True)
    with log.open("wb") as file:
        command = [sys.executable, "-u", "-m", *module]
        process = subprocess.Popen(command, stdout=file, stderr=subprocess.STDOUT, cwd=_CHECKOUT, process_group=0)
        # Interrupted, pytest still prints the failures that it has seen.
        for stop, patience in (signal.SIGINT, seconds), (signal.SIGKILL, 8):
            try:
                process.wait(patience)
            except (subprocess.TimeoutExpired, KeyboardInterrupt):
                os.killpg(process.pid, stop)
    status = process.wait()
    print(*log.read_text(encoding="utf-8", errors="replace").splitlines()[-40:], sep="\n", flush=True)
    return status
