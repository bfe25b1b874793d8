"""The benchmark's two plots."""

from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ...errors import MmaError
from ...ir.dtype import DType
from ...targets import Target
from .summary import speed_up


def require() -> None:
    if not find_spec("matplotlib"):
        raise MmaError("Plots need matplotlib. Run `pip install 'torch-mma-backend[bench]'`.")


def draw(results: dict[str, Any], target: Target, folder: Path) -> None:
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
