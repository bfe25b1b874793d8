"""Runs the benchmark's problems in turn, and keeps the results as it goes."""

import json
import sys
import time
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import torch

from ...compat import require_triton
from ...errors import MmaError, unknown
from ...runtime.files import read_limited, replace_whole
from ...runtime.tuning import is_measurement
from . import plots, summary
from .measure import Bench
from .models import models
from .problems import Problem, workloads
from .quantised import quantised

__all__ = ["Bench", "run", "select"]

_SUITES = {"matmuls": workloads, "quantised": quantised, "models": models}
_WHAT = "The benchmark's file"
# What the table and the plots read of a row. `float` is any measurement, and a key of `str` stands for every key.
_ROW = {"name": str, "phase": str, "flops": float, "traffic": float, "weight_bytes": float, "times_us": {str: float}}
_TIMED = {"spread": {str: float}, "errors": {str: str}, "ran": [str]}
_KERNEL = {"intrinsic": str | None, "tile": [float], "tma": bool} | dict.fromkeys(
    ("split_k", "load_bytes", "registers", "spills", "occupancy", "waves", "padding"), float
)
_COMPILED = {"kernels": [_KERNEL], "left": [str]}


def select(suites: Sequence[str], patterns: Sequence[str]) -> list[Problem]:
    problems = [problem for suite in dict.fromkeys(suites) for problem in _SUITES[suite]()]
    chosen: dict[Problem, None] = {}
    for pattern in map(str.lower, patterns):
        whole = [problem for problem in problems if fnmatchcase(problem.name, pattern)]
        matching = whole or [problem for problem in problems if fnmatchcase(problem.name, f"*{pattern}*")]
        if not matching:
            raise unknown("problem", pattern, [problem.name for problem in problems], listed=False)
        chosen |= dict.fromkeys(matching)
    return list(chosen)


def run(
    bench: Bench,
    problems: list[Problem],
    file: Path | None = None,
    resume: bool = False,
    seconds: float | None = None,
    plot_folder: Path | None = None,
) -> int:
    """Prints the table. The status is 1 if one of our results was wrong or failed."""
    setting = {
        "measured": bench.clock is not None,
        "sweep": bench.sweep,
        "target": bench.target.name,
        "chip": bench.target.chip,
        "torch": str(torch.__version__),
        "triton": require_triton(),
        "options": dict(bench.options),
    }
    if plot_folder:
        plots.require()
    rows = _earlier(file, setting) if file and resume and file.exists() else []
    results = {**setting, "copy_bandwidth": bench.copy_bandwidth(), "problems": rows}
    _save(results, file)
    start, done = time.monotonic(), {row["name"] for row in rows}
    waiting = [problem for problem in problems if problem.name not in done]
    try:
        for i, problem in enumerate(waiting):
            if seconds and time.monotonic() - start > seconds:
                print(f"Out of time, with {len(waiting) - i} problems left. --resume goes on.", file=sys.stderr)
                break
            print(f"[{i + 1}/{len(waiting)}] {problem.name}", file=sys.stderr, flush=True)
            try:
                rows.append(bench.row(problem))
            except torch.OutOfMemoryError:
                print("  skipped: it doesn't fit in this GPU's memory", file=sys.stderr)
            _save(results, file)
    finally:
        print(summary.render(results))
    if plot_folder:
        plots.draw(results, bench.target, plot_folder)
    return int(any("mma" in row.get("errors", ()) for row in rows))


def _earlier(file: Path, setting: dict[str, Any]) -> list[dict[str, Any]]:
    try:
        earlier = json.loads(read_limited(file, _WHAT))
        changed = [name for name, value in setting.items() if earlier[name] != value]
        rows = earlier["problems"]
        if not (isinstance(rows, list) and all(_is_row(row, earlier["measured"]) for row in rows)):
            raise ValueError("a problem's results are damaged")
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise MmaError(
            f"{file} is not a result of this benchmark ({type(error).__name__}: {error}), so it can't be resumed."
        ) from error
    if changed:
        raise MmaError(f"{file} can't be resumed, since its {changed[0]} was {earlier[changed[0]]!r}.")
    return rows


def _is_row(row: Any, measured: bool) -> bool:
    if not _matches(row, _ROW if measured else _ROW | _COMPILED):
        return False
    present = {key: shape for key, shape in _TIMED.items() if key in row}
    return _matches(row, present) and all(row["times_us"].values())


def _matches(value: Any, shape: Any) -> bool:
    if isinstance(shape, list):
        return isinstance(value, list) and all(_matches(each, shape[0]) for each in value)
    if isinstance(shape, dict):
        if not isinstance(value, dict):
            return False
        shapes = dict.fromkeys(value, shape[str]) if str in shape else shape
        return all(key in value and _matches(value[key], each) for key, each in shapes.items())
    return is_measurement(value) if shape is float else isinstance(value, shape)


def _save(results: dict[str, Any], file: Path | None) -> None:
    if file:
        replace_whole(file, json.dumps(results, indent=1) + "\n", _WHAT)
