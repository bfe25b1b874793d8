"""The report: what the backend does with each matmul of a program, and why."""

import io
import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from ..passes.finding import Finding
from ..runtime.settle import settle
from .entry import Entry

_WIDTH = 160


class Report:
    """`str()` is a table, and `to_dict()` has everything, the kernels' source and assembly included."""

    def __init__(self, target: str, findings: Iterable[Finding]) -> None:
        self.target = target
        self._entries = [Entry(finding) for finding in findings]
        jobs = {(entry.spec, each[0]) for entry in self._entries if entry.spec for each in entry.variants}
        # Triton compiles without the interpreter lock.
        with ThreadPoolExecutor(min(os.cpu_count() or 1, 16)) as pool:
            list(pool.map(lambda job: settle(*job), jobs))

    def to_dict(self) -> dict[str, Any]:
        return {"target": self.target, "matmuls": [entry.to_dict() for entry in self._entries]}

    def __str__(self) -> str:
        return render(self.target, [entry.to_dict() for entry in self._entries])

    __repr__ = __str__


class PlanReport(Report):
    """The report on one product. `to_dict()` is its entry."""

    def to_dict(self) -> dict[str, Any]:
        return self._entries[0].to_dict()


def distinct(entries: list[dict[str, Any]]) -> list[list[dict[str, Any]]]:
    """Entries grouped so that equal layers make one row."""
    groups: dict[str, list[dict[str, Any]]] = {}
    for entry in entries:
        same = {**entry, "modules": None, "kernels": [hash(kernel["source"]) for kernel in entry["kernels"]]}
        groups.setdefault(repr(same), []).append(entry)
    return list(groups.values())


def printable(text: str) -> str:
    """A user's text, with control characters spelled out."""
    return "".join(each if each.isprintable() else each.encode("unicode_escape").decode() for each in text)


def problem_line(entry: dict[str, Any]) -> str:
    batch = f"{entry['batch']} x " if entry["batch"] != 1 else ""
    return f"{batch}M={entry['m']} N={entry['n']} K={entry['k']}"


def kernel_lines(kernel: dict[str, Any]) -> list[str]:
    traits = [
        f"{'x'.join(map(str, kernel['tile']))} {kernel['kind']}",
        f"{kernel['warps']} warps",
        f"{kernel['stages']} stages",
    ]
    traits += [f"split-K {kernel['split_k']}"] * (kernel["split_k"] > 1) + ["swapped"] * kernel["swapped"]
    loads = ["TMA" if kernel["tma"] else f"{kernel['load_bytes']}-byte loads", *kernel["shared_loads"][:1]]
    return [
        (f"{kernel['when']}: " if kernel["when"] else "") + ", ".join(traits),
        f"  {kernel['intrinsic'] or 'no matrix instruction'}",
        f"  {', '.join(loads)}",
        f"  {kernel['registers']} registers, {kernel['spills']} spills, {kernel['shared_bytes']} B shared",
    ]


def reason_lines(entry: dict[str, Any]) -> list[str]:
    lines = [f"{'ours' if entry['claimed'] else 'Inductor'}: {entry['reason']}"]
    lines += [f"{decision}: {why}" for decision, why in entry["decisions"].items()]
    if entry["encodings"]:
        tiles = (f"{role} {'x'.join(map(str, each['inner_tiles']))}" for role, each in entry["encodings"].items())
        lines.append(f"packed: {', '.join(tiles)}; {entry['packed_bytes']} bytes more")
    return lines + entry["notes"] + [note for kernel in entry["kernels"] for note in kernel["notes"]]


def totals(entries: list[dict[str, Any]]) -> str:
    ours = [entry for entry in entries if entry["claimed"]]
    files = {kernel["source"] for entry in ours for kernel in entry["kernels"]}
    claimed, everything = (sum(entry["products"] for entry in each) for each in (ours, entries))
    text = f"{claimed} of {everything} matmuls are ours, in {len(ours)} launches of {len(files)} distinct regions"
    if all(isinstance(entry["flops"], int) for entry in entries) and (flops := sum(e["flops"] for e in entries)):
        text += f": {sum(entry['flops'] for entry in ours) / flops:.1%} of the matmul FLOPs"
    packed = [entry["packed_bytes"] for entry in ours if isinstance(entry["packed_bytes"], int)]
    return text + (f". Packed tensors take {sum(packed) / 2**20:.1f} MiB." if sum(packed) else ".")


def render(target: str, entries: list[dict[str, Any]], width: int = _WIDTH) -> str:
    if not entries:
        return f"No matmul was found for {target}."
    table = Table("Matmul", "Kernels", "Why", title=f"Matmuls on {target}", box=box.SIMPLE_HEAD, leading=1)
    for column in table.columns:
        column.overflow = "fold"
    for group in distinct(entries):
        entry = group[0]
        what = [printable(name) for name in entry["modules"]]
        what += [f"(and {len(group) - 1} more like it)"] * (len(group) > 1)
        what += [f"{entry['op']} in {entry['dtype']}", problem_line(entry)]
        what += [f"fused: {', '.join(entry['fused'])}"] * bool(entry["fused"])
        kernels = [line for kernel in entry["kernels"] for line in kernel_lines(kernel)]
        table.add_row(*(Text("\n".join(lines)) for lines in (what, kernels, reason_lines(entry))))
    out = io.StringIO()
    Console(file=out, width=width, color_system=None, force_jupyter=False).print(table)
    return "\n".join([*(line.rstrip() for line in out.getvalue().splitlines()), totals(entries)])
