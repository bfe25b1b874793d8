"""The report as text."""

import io
import shutil
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

_WIDTH = 160
_NARROWEST = 100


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


def matmul_lines(group: list[dict[str, Any]]) -> list[str]:
    entry = group[0]
    lines = [printable(name) for name in entry["modules"]] + [f"(and {len(group) - 1} more like it)"] * (len(group) > 1)
    lines += [f"{entry['op']} in {entry['dtype']}", problem_line(entry)]
    return lines + [f"fused: {', '.join(entry['fused'])}"] * bool(entry["fused"])


def kernel_lines(kernel: dict[str, Any]) -> list[str]:
    when = f"{kernel['when']}: " if kernel["when"] else ""
    if kernel["kind"] == "vendor":
        return [f"{when}the vendor's GEMM"]
    traits = [
        f"{'x'.join(map(str, kernel['tile']))} {kernel['kind']}",
        f"{kernel['warps']} warps",
        f"{kernel['stages']} stages",
    ]
    traits += [f"split-K {kernel['split_k']}"] * (kernel["split_k"] > 1) + ["swapped"] * kernel["swapped"]
    loads = ["TMA" if kernel["tma"] else f"{kernel['load_bytes']}-byte loads", *kernel["shared_loads"][:1]]
    return [
        when + ", ".join(traits),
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
    return [*lines, *entry["notes"], *dict.fromkeys(note for kernel in entry["kernels"] for note in kernel["notes"])]


def totals(entries: list[dict[str, Any]]) -> str:
    ours = [entry for entry in entries if entry["claimed"]]
    names = {(kernel["name"], kernel["source"]) for entry in ours for kernel in entry["kernels"]}
    claimed, everything = (sum(entry["products"] for entry in each) for each in (ours, entries))
    text = f"{claimed} of {everything} matmuls are ours, in {len(ours)} launches of {len(names)} distinct kernels"
    if all(isinstance(entry["flops"], int) for entry in entries) and (flops := sum(e["flops"] for e in entries)):
        text += f": {sum(entry['flops'] for entry in ours) / flops:.1%} of the matmul FLOPs"
    packed = [entry["packed_bytes"] for entry in ours if isinstance(entry["packed_bytes"], int)]
    return text + (f". Packed tensors take {sum(packed) / 2**20:.1f} MiB." if sum(packed) else ".")


def as_text(table: Table, narrowest: int = _NARROWEST) -> str:
    out, width = io.StringIO(), max(shutil.get_terminal_size((_WIDTH, 0)).columns, narrowest)
    Console(file=out, width=width, color_system=None, force_jupyter=False).print(table)
    return "\n".join(line.rstrip() for line in out.getvalue().splitlines())


def plain_table(title: str, rows: list[dict[str, str]]) -> str:
    table = Table(*rows[0], title=Text(title), box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for column in table.columns:
        column.overflow = "fold"
    for row in rows:
        table.add_row(*map(Text, row.values()))
    return as_text(table, _WIDTH)  # names and numbers must not fold


def render(title: str, entries: list[dict[str, Any]]) -> str:
    if not entries:
        return f"{title}: none was found."
    table = Table("Matmul", "Kernels", "Why", title=title, box=box.SIMPLE_HEAD, leading=1)
    for column in table.columns:
        column.overflow = "fold"
    for group in distinct(entries):
        entry, what = group[0], matmul_lines(group)
        kernels = [line for kernel in entry["kernels"] for line in kernel_lines(kernel)]
        table.add_row(*(Text("\n".join(lines)) for lines in (what, kernels, reason_lines(entry))))
    return f"{as_text(table)}\n{totals(entries)}"
