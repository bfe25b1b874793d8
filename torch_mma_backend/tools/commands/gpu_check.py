"""`torch-mma gpu-check`: what is worth running first on a GPU, in under eight minutes."""

import os
import signal
import subprocess
import sys
import time
from argparse import ArgumentParser, Namespace
from importlib.util import find_spec
from pathlib import Path

from ...errors import MmaError
from .arguments import positive

_CHECKOUT = Path(__file__).parents[3]
_TESTS_SHARE = 0.5
_MAX_WORKERS = 8
_PROBLEMS = (
    "llama3-8b.*.decode.m1", "llama3-8b.*.decode.m16", "llama3-8b.*.prefill.m2048", "gpt2.lm_head.*",
    "bert-base.ffn_*.encoder.*", "llama3-8b.down.w_int?.m16",
)  # fmt: skip


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--out", type=Path, default=Path("gpu-results"), metavar="FOLDER", help="default: %(default)s")
    parser.add_argument("--seconds", type=positive, default=450, help="for both steps (default: %(default)s)")


def run(args: Namespace) -> int:
    import torch

    end, out = time.monotonic() + args.seconds, args.out.resolve()
    if not torch.cuda.is_available():
        raise MmaError("torch finds no GPU here. Without one, run `pytest` and `torch-mma bench --target ...`.")
    if not (_CHECKOUT / "tests" / "support.py").exists():
        raise MmaError("The tests are not installed. Run `python -m torch_mma_backend gpu-check` in a checkout.")
    out.mkdir(parents=True, exist_ok=True)
    workers = ["-n", str(min(os.cpu_count() or 1, _MAX_WORKERS))] * bool(find_spec("xdist"))
    tests = [
        "pytest",
        "-v",
        "--tb=short",
        "--show-capture=no",
        "-m",
        "numeric and not slow and not pretrained",
        *workers,
    ]
    statuses = [step(tests, out / "tests.log", args.seconds * _TESTS_SHARE)]
    left = end - time.monotonic()
    bench = ["torch_mma_backend", "bench", "--suite", "matmuls", "quantised", "--peers", "eager", "inductor"]
    bench += ["--filter", *_PROBLEMS, "--json", str(out / "bench.json"), "--seconds", str(max(int(left) - 45, 1))]
    statuses.append(step(bench, out / "bench.log", left))
    print(f"The results are in {out}.")
    return int(any(statuses))


def step(module: list[str], log: Path, seconds: float) -> int:
    """Run a Python module in the checkout. Its log is written as it goes, so a cut loses nothing."""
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
