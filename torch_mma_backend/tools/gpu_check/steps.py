"""The steps of `gpu-check`: what is worth running first on a GPU, in under eight minutes."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import asdict
from fnmatch import fnmatch
from importlib.util import find_spec
from pathlib import Path

import torch

from ...errors import MmaError, unknown
from ...runtime.tuning import VARIABLE
from ..trial import Trial
from .cases import CASES, FAMILIES, PLANNED, all_cases
from .results import BENCH_FILE, CASES_FILE, TABLE_FILE, TESTS_FILE, Results
from .workers import Job, Setup, jobs_of, run_jobs

_CHECKOUT = Path(__file__).parents[3]
# The most that a step may take of the time that is left when it starts. The tests get the rest.
_FAMILIES_SHARE = 0.4
_BENCH_SHARE = 0.55
_CASES_SHARE = 0.75
_LAST_PROBLEM = 20  # seconds that the benchmark leaves for the last problem that it starts
_PATIENCE = 90  # seconds for one case under one candidate
_MAX_WORKERS = 8
_WORKER_BYTES = 5 << 30  # of GPU memory: a context, and the largest case in float64
# Each group has decode, prefill, int4 and experts, so that a short run has timed all four.
_PROBLEMS = (
    "llama3-8b.gate_up.decode.m16", "llama3-8b.o.prefill.m2048",
    "llama3-8b.down.w_int4.m16", "qwen1.5-moe-a2.7b.experts_gate_up.prefill.m2048",

    "llama3-8b.qkv.decode.m1", "llama3-8b.gate_up.prefill.m2048",
    "llama3-8b.gate_up.w_int4.m1", "mixtral-8x7b.experts_down.prefill.m1024",

    "llama3-8b.down.decode.m16", "llama3-8b.qkv.prefill.m2048",
    "llama3-8b.o.gptq.m4", "mixtral-8x7b.experts_gate_up.prefill.m1024",

    "llama3-8b.attention.decode.b1.k4096",
)  # fmt: skip


def check_gpu(target: str | None, patterns: list[str] | None, out: Path, seconds: float, workers: int | None) -> int:
    """Runs the steps, or with `patterns` only those cases, prints the table, and returns the exit status."""
    end = time.monotonic() + seconds
    trial = _trial(target)
    workers = workers or _worker_count(trial)
    families, others = _jobs(patterns or ["*"])
    out.mkdir(parents=True, exist_ok=True)
    for name in CASES_FILE, BENCH_FILE, TESTS_FILE, TABLE_FILE:
        (out / name).unlink(missing_ok=True)
    print(f"torch {torch.__version__}. {trial}", flush=True)

    def left(share: float = 1) -> float:
        return max(end - time.monotonic(), 0) * share

    statuses = {}
    if patterns or not trial.on_gpu:
        cases(trial, families + others, out / CASES_FILE, workers, left())
    else:
        cases(trial, families, out / CASES_FILE, workers, left(_FAMILIES_SHARE))
        allowed = left(_BENCH_SHARE)
        statuses["benchmark"] = step(_bench(out / BENCH_FILE, allowed), out / "bench.log", allowed)
        has_tests = (_CHECKOUT / "tests" / "support.py").exists() and find_spec("pytest") and find_spec("hypothesis")
        cases(trial, others, out / CASES_FILE, workers, left(_CASES_SHARE if has_tests else 1))
        if has_tests:
            statuses["pytest"] = step(_tests(workers), out / TESTS_FILE, left())
    results = Results.read(out)
    broken_steps = {name: status for name, status in statuses.items() if status}
    table = results.table(trial, broken_steps)
    (out / TABLE_FILE).write_text(f"{table}\n", encoding="utf-8")
    print(f"The results are in {out}. For a bug report, paste this table, which is also {TABLE_FILE} there.\n\n{table}")
    return int(results.is_bad or bool(broken_steps))


def _trial(target: str | None) -> Trial:
    if not (target or torch.cuda.is_available()):
        raise MmaError("torch finds no GPU here. Without one, name a --target to run the cases in the interpreter.")
    trial = Trial.choose(target)
    if not (target or trial.on_gpu):
        raise MmaError(f"{torch.cuda.get_device_name()} is none of the GPUs that `torch-mma targets` lists.")
    return trial


def _worker_count(trial: Trial) -> int:
    fitting = torch.cuda.get_device_properties().total_memory // _WORKER_BYTES if trial.on_gpu else _MAX_WORKERS
    return max(min(len(os.sched_getaffinity(0)), _MAX_WORKERS, fitting), 1)


def _jobs(patterns: list[str]) -> tuple[list[Job], list[Job]]:
    """Returns each family's planned kernel, and then all the other pairs of a case and a candidate."""
    names = [case.name for case in CASES]
    for pattern in patterns:
        if not any(fnmatch(name, pattern.lower()) for name in names):
            raise unknown("case", pattern, names)
    jobs = jobs_of([case for case in CASES if any(fnmatch(case.name, pattern.lower()) for pattern in patterns)])
    families: list[Job] = [(name, PLANNED) for name in FAMILIES.values() if (name, PLANNED) in jobs]
    return families, [job for job in jobs if job not in families]


def _bench(file: Path, seconds: float) -> list[str]:
    command = ["torch_mma_backend", "bench", "--suite", "matmuls", "quantised", "attention"]
    command += ["--peers", "eager", "inductor"]
    command += ["--seconds", str(max(int(seconds) - _LAST_PROBLEM, 1)), "--json", str(file)]
    return [*command, "--filter", *_PROBLEMS]


def _tests(workers: int) -> list[str]:
    command = ["pytest", "-v", "--color=no", "--tb=short", "--show-capture=no"]
    command += ["-m", "numeric and not slow and not full and not pretrained"]
    return command + (["-n", str(workers)] if find_spec("xdist") else [])


def cases(trial: Trial, jobs: list[Job], file: Path, workers: int, seconds: float) -> None:
    """Runs the jobs. Each verdict is printed, and added to the file, as it comes."""
    print(f"Running {len(jobs)} pairs of a case and a candidate, for at most {seconds:.0f} s", flush=True)
    setup = Setup(all_cases, trial.target, trial.on_gpu, file.parent)
    with file.open("a", encoding="utf-8") as lines:
        for (name, candidate), verdict in run_jobs(setup, jobs, workers, seconds, _PATIENCE):
            print(json.dumps({"case": name, "candidate": candidate, **asdict(verdict)}), file=lines, flush=True)
            if verdict.status != "not run":
                print(f"{verdict.status:8} {name:30} {candidate!s:7}", *verdict.reached, verdict.detail, flush=True)


def step(module: list[str], log: Path, seconds: float) -> int | None:
    """Runs a Python module beside the package, and returns its exit status, or None if it was cut short.

    Its log is written as it goes, so a cut loses nothing. It gets a tuning file of its own, so that it times afresh.
    """
    print(f"Running {module[0]}, for at most {seconds:.0f} s, into {log}", flush=True)
    is_cut_short = False
    with log.open("wb") as file, tempfile.TemporaryDirectory() as folder:
        process = subprocess.Popen(
            [sys.executable, "-u", "-m", *module],
            stdout=file,
            stderr=subprocess.STDOUT,
            cwd=_CHECKOUT,
            env={**os.environ, VARIABLE: os.path.join(folder, "tuning.json")},
            process_group=0,
        )
        # Interrupted, pytest still prints the failures that it has seen.
        for stop, patience in (signal.SIGINT, seconds), (signal.SIGKILL, 8):
            try:
                process.wait(patience)
            except (subprocess.TimeoutExpired, KeyboardInterrupt):
                is_cut_short = True
                os.killpg(process.pid, stop)
        status = process.wait()
    print(*log.read_text(encoding="utf-8", errors="replace").splitlines()[-40:], sep="\n", flush=True)
    return None if is_cut_short else status
