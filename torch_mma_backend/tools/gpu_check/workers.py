"""Runs cases in worker processes, so that a kernel that crashes or hangs loses only its own case."""

import multiprocessing
import os
import signal
import tempfile
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from pathlib import Path

from ...runtime.tuning import VARIABLE
from ...targets import Target
from .cases import Candidate, Case
from .judge import Verdict, judge

Job = tuple[str, Candidate]  # a case's name, and one of its candidates

_START_SECONDS = 120  # for a new worker to import torch


@dataclass(frozen=True)
class Setup:
    """What every worker is told. Cases can't be pickled, so `table` is a module's function that gives them."""

    table: Callable[[], Sequence[Case]]
    target: Target
    on_gpu: bool
    out: Path  # workers.log there takes all that the workers print


def jobs_of(cases: Sequence[Case]) -> list[Job]:
    """Lists every case's first candidate, then every second one, so that a run that is cut short has seen the most."""
    rounds = range(max((len(case.candidates) for case in cases), default=0))
    return [(case.name, case.candidates[i]) for i in rounds for case in cases if i < len(case.candidates)]


def run_jobs(
    setup: Setup, jobs: Sequence[Job], workers: int, seconds: float, patience: float
) -> Iterator[tuple[Job, Verdict]]:
    """Yields each job's verdict as it comes. All have `seconds`, and one that takes over `patience` has hung."""
    end = time.monotonic() + seconds
    waiting = deque(jobs)
    running: list[_Worker] = []
    # Timings taken beside other workers must not reach the user's tuning file, nor an earlier run's spare a check.
    tuning_folder = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
    try:
        while (waiting or running) and (now := time.monotonic()) < end:
            while waiting and len(running) < workers:
                running.append(_Worker(setup, tuning_folder.name, waiting.popleft(), patience))
            wait([worker.pipe for worker in running], min(end, *(worker.deadline for worker in running)) - now)
            for worker in list(running):
                if (verdict := worker.verdict()) is None:
                    continue
                yield worker.job, verdict
                # A fault on the device spoils the process's context, and a wrong result may have spoiled its memory.
                if verdict.is_bad or not waiting:
                    worker.stop()
                    running.remove(worker)
                else:
                    worker.give(waiting.popleft())
    finally:
        for worker in running:
            worker.stop()
        tuning_folder.cleanup()
    for job in (*(worker.job for worker in running), *waiting):
        yield job, Verdict("not run", "the time ran out")


class _Worker:
    def __init__(self, setup: Setup, tuning_folder: str, job: Job, patience: float) -> None:
        context = multiprocessing.get_context("spawn")  # a forked child can't use CUDA
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(setup, tuning_folder, theirs))
        self.process.start()
        theirs.close()
        self.patience = patience
        self.give(job)

    def give(self, job: Job) -> None:
        self.job = job
        self.deadline = time.monotonic() + _START_SECONDS
        with suppress(ConnectionError):  # it has died, which `verdict` finds
            self.pipe.send(job)

    def verdict(self) -> Verdict | None:
        """Returns the verdict on its job, or None while it is at work."""
        if not self.pipe.poll():
            return Verdict("hung", f"no result in {self.patience:.0f} s") if time.monotonic() > self.deadline else None
        try:
            verdict: Verdict | None = self.pipe.recv()
        except (EOFError, ConnectionError):
            self.process.join(5)
            status = self.process.exitcode or 0
            return Verdict("crashed", signal.strsignal(-status) or "" if status < 0 else f"exit status {status}")
        self.deadline = time.monotonic() + self.patience
        return verdict

    def stop(self) -> None:
        """Kills the process, and the compilers that it has started."""
        assert self.process.pid
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.kill()
        self.process.join(5)
        self.pipe.close()


def _serve(setup: Setup, tuning_folder: str, pipe: Connection) -> None:
    """Answers each job with None when it starts, and then with its verdict."""
    os.setpgrp()
    os.environ[VARIABLE] = os.path.join(tuning_folder, "tuning.json")
    with (setup.out / "workers.log").open("ab") as log:
        for stream in 1, 2:
            os.dup2(log.fileno(), stream)
    cases = {case.name: case for case in setup.table()}
    with suppress(EOFError, ConnectionError):
        while True:
            name, candidate = pipe.recv()
            pipe.send(None)
            try:
                verdict = judge(cases[name], candidate, setup.target, setup.on_gpu)
            except Exception as error:  # noqa: BLE001 (whatever a case raises is its verdict)
                print(f"{name}, candidate {candidate}:\n{traceback.format_exc()}", flush=True)
                verdict = Verdict("failed", " ".join(f"{type(error).__name__}: {error}".split())[:300])
            pipe.send(verdict)
