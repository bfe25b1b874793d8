"""The benchmark's results, as a table and as two plots."""

from importlib.util import find_spec
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from ...errors import MmaError
from ...ir import DType
from ...targets import Target
from ..text import plain_table
from .measure import Row
from .problems import READS_A_CACHE

_LARGE_WEIGHTS = 30e6


def speed_up(row: Row) -> float | None:
    """Returns our speed-up over the fastest other way to do the same work, which a quantised layer's bf16 is not."""
    times = row["times_us"]
    others = [time for name, time in times.items() if name not in ("mma", "bf16")]
    return min(others) / times["mma"] if others and "mma" in times else None


def render(results: dict[str, Any]) -> str:
    rows = results["problems"]
    versions = f"torch {results['torch']}, Triton {results['triton']}"
    if not rows:
        return "No problem was run."
    if not results["measured"]:
        return _not_measured(f"Compiled for {results['target']}, not measured ({versions})", rows)
    names = list(dict.fromkeys(name for row in rows for name in row["times_us"]))
    table = [_timed(row, names, results["copy_bandwidth"]) for row in rows]
    lines = [plain_table(f"Microseconds on {results['chip']}: median and interquartile range ({versions})", table)]
    lines += [f"{row['name']}, {name}: {error}" for row in rows for name, error in row.get("errors", {}).items()]
    if ratios := {row["name"]: ratio for row in rows if (ratio := speed_up(row))}:
        mean = geometric_mean(ratios.values())
        worst = min(ratios, key=ratios.__getitem__)
        if results["sweep"]:
            lines.append(f"The cost model loses {1 / mean - 1:.1%} to exhaustive search, and most on {worst}.")
        else:
            lines.append(f"Geometric mean over {len(ratios)}: {mean:.3f}. Lowest: {ratios[worst]:.3f}, on {worst}.")
    return "\n".join([*lines, f"A copy moves {results['copy_bandwidth'] / 1e12:.2f} TB/s."])


def _not_measured(title: str, rows: list[Row]) -> str:
    left = [f"{row['name']} is left to Inductor: {why}" for row in rows for why in row["left"]]
    cells = [_compiled(row["name"], kernel) for row in rows for kernel in row["kernels"]]
    return "\n".join([plain_table(title, cells) if cells else title, *left])


def _timed(row: Row, names: list[str], bandwidth: float) -> dict[str, str]:
    times = row["times_us"]
    spreads = {name: f" ({spread:.0%})" for name, spread in row.get("spread", {}).items()}
    has_large_weights = row["phase"] == "decode" and row["weight_bytes"] >= _LARGE_WEIGHTS
    streams = "mma" in times and (has_large_weights or row["phase"] == READS_A_CACHE)
    return {
        "Problem": row["name"],
        **{name: f"{times[name]:.1f}{spreads.get(name, '')}" if name in times else "-" for name in names},
        "Speed-up": f"{ratio:.2f}" if (ratio := speed_up(row)) else "-",
        "Of a copy": f"{1e6 * row['traffic'] / times['mma'] / bandwidth:.0%}" if streams else "",
        "Ran": "; ".join(row.get("ran", ())[:2]) or "Inductor's",
    }


def _compiled(name: str, kernel: dict[str, Any]) -> dict[str, str]:
    return {
        "Problem": name,
        "Instruction": (kernel["intrinsic"] or "none").replace(".mma_async", "").replace(".sync.aligned", ""),
        "Tile": "x".join(map(str, kernel["tile"])) + (f" /{kernel['split_k']}" if kernel["split_k"] > 1 else ""),
        "Loads": "TMA" if kernel["tma"] else f"{kernel['load_bytes']} B",
        **{key.capitalize(): str(kernel[key]) for key in ("registers", "spills", "occupancy")},
        "Waves": f"{kernel['waves']:.2f}",
        "Padding": f"{kernel['padding']:.0%}",
    }


def require_matplotlib() -> None:
    if not find_spec("matplotlib"):
        raise MmaError("Plots need matplotlib. Run `pip install 'torch-mma-backend[bench]'`.")


def plot(results: dict[str, Any], target: Target, folder: Path) -> None:
    from matplotlib.figure import Figure

    folder.mkdir(parents=True, exist_ok=True)
    rows = results["problems"]
    ratios = sorted((ratio, row["name"]) for row in rows if (ratio := speed_up(row)))
    figure = Figure((9, 1.5 + 0.2 * len(ratios)), layout="constrained")
    axes = figure.subplots()
    colours = ["tab:green" if ratio >= 1 else "tab:red" for ratio, _ in ratios]
    axes.barh([name for _, name in ratios], [ratio - 1 for ratio, _ in ratios], left=1, color=colours)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xlabel="speed against the fastest peer", title=results["chip"], ymargin=0.01)
    figure.savefig(folder / "ratios.png")

    figure = Figure((8, 5.5), layout="constrained")
    axes = figure.subplots()
    for name in dict.fromkeys(name for row in rows for name in row["times_us"]):
        timed = [row for row in rows if name in row["times_us"]]
        rates = [row["flops"] / row["times_us"][name] / 1e6 for row in timed]
        axes.scatter([row["flops"] / row["traffic"] for row in timed], rates, s=18, alpha=0.7, label=name)
    peak = target.peak(DType.BF16) / 1e12
    bandwidth = results["copy_bandwidth"] / 1e12
    corners = [0.5, peak / bandwidth, max(1e4, 2 * peak / bandwidth)]
    axes.plot(corners, [min(peak, bandwidth * x) for x in corners], "k", label="measured copy, nominal bf16 peak")
    axes.set(xscale="log", yscale="log", xlabel="FLOP per byte", ylabel="TFLOP/s", title=results["chip"])
    axes.legend()
    figure.savefig(folder / "roofline.png")
