"""Runs the benchmark's problems in turn, and keeps the results as it goes."""

import json
import sys
import time
from pathlib import Path
from typing import Any

import torch

from ...compat import require_triton
from ...errors import MmaError
from ...runtime.files import read_json, replace_whole
from ...runtime.tuning import is_measurement
from . import summary
from .measure import Bench
from .problems import Problem

_WHAT = "The benchmark's file"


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
        summary.require_matplotlib()
    rows = _earlier(file, setting) if file and resume and file.exists() else []
    results = {**setting, "copy_bandwidth": bench.copy_bandwidth(), "problems": rows}
    _save(results, file)
    start = time.monotonic()
    done = {row["name"] for row in rows}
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
        summary.plot(results, bench.target, plot_folder)
    return int(any("mma" in row.get("errors", ()) for row in rows))


def _earlier(file: Path, setting: dict[str, Any]) -> list[dict[str, Any]]:
    try:
        earlier = read_json(file, _WHAT)
        changed = [name for name, value in setting.items() if earlier[name] != value]
        rows = earlier["problems"]
        if not (isinstance(rows, list) and all(map(_is_row, rows))):
            raise ValueError("a problem's results are damaged")
        summary.render(earlier)  # the table reads all the rest of a row
    except (ValueError, ArithmeticError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise MmaError(
            f"{file} is not a result of this benchmark ({type(error).__name__}: {error}), so it can't be resumed."
        ) from error
    if changed:
        raise MmaError(f"{file} can't be resumed, since its {changed[0]} was {earlier[changed[0]]!r}.")
    return rows


def _is_row(row: Any) -> bool:
    """Says whether a row's numbers can be divided and plotted, and its words printed."""
    try:
        times = list(row["times_us"].values())
        numbers = [row["flops"], row["traffic"], row["weight_bytes"], *times]
        words = [row["name"], row["phase"], *row.get("ran", ())]
    except (KeyError, TypeError, AttributeError):
        return False
    return all(map(is_measurement, numbers)) and all(times) and all(isinstance(word, str) for word in words)


def _save(results: dict[str, Any], file: Path | None) -> None:
    if file:
        replace_whole(file, json.dumps(results, indent=1) + "\n", _WHAT)
