"""The report as text."""

from typing import Any

from ..text import folding_table, grid, paragraph, printable
from .entry import Entry
from .summary import Summary, distinct

_NARROWEST = 100
_MOST_STEPS = 6


def name_lines(group: list[Entry]) -> list[str]:
    lines = [printable(name) for name in group[0].finding.modules]
    return [*lines, f"(and {len(group) - 1} more like it)"] if len(group) > 1 else lines


def matmul_lines(entry: dict[str, Any]) -> list[str]:
    batch = f"{entry['batch']} x " if entry["batch"] != 1 else ""
    sizes = f"{batch}M={entry['m']} N={entry['n']} K={entry['k']}"
    lines = [f"{entry['op']} in {entry['dtype']}{', for a gradient' if entry['gradient'] else ''}", sizes]
    return [*lines, f"fused: {', '.join(entry['fused'])}"] if entry["fused"] else lines


def kernel_lines(kernel: dict[str, Any]) -> list[str]:
    when = f"{kernel['when']}: " if kernel["when"] else ""
    if kernel["kind"] == "vendor":
        return [f"{when}the vendor's GEMM", *_steps_lines(kernel["steps"])]
    traits = [
        f"{'x'.join(map(str, kernel['tile']))} {kernel['kind']}",
        f"{kernel['warps']} warps",
        f"{kernel['stages']} stages",
    ]
    if kernel["split_k"] > 1:
        traits.append(f"split-K {kernel['split_k']}")
    if kernel["swapped"]:
        traits.append("swapped")
    loads = ["TMA" if kernel["tma"] else f"{kernel['load_bytes']}-byte loads", *kernel["shared_loads"][:1]]
    return [
        when + ", ".join(traits),
        f"  {kernel['intrinsic'] or 'no matrix instruction'}",
        f"  {', '.join(loads)}",
        f"  {kernel['registers']} registers, {kernel['spills']} spills, {kernel['shared_bytes']} B shared",
        *_steps_lines(kernel["steps"]),
    ]


def _steps_lines(steps: list[dict[str, Any]]) -> list[str]:
    """Lists the steps' roles in order, if there are several."""
    roles = [step["role"] for step in steps[:_MOST_STEPS]] + ["..."] * (len(steps) > _MOST_STEPS)
    return [f"  {len(steps)} steps: {', '.join(roles)}"] if len(steps) > 1 else []


def reason_lines(entry: dict[str, Any]) -> list[str]:
    lines = [f"{'ours' if entry['claimed'] else 'Inductor'}: {entry['reason']}"]
    lines += [f"{decision}: {why}" for decision, why in entry["decisions"].items()]
    if entry["encodings"]:
        tiles = (f"{role} {'x'.join(map(str, form['inner_tiles']))}" for role, form in entry["encodings"].items())
        lines.append(f"packed: {', '.join(tiles)}; {entry['packed_bytes']} bytes more")
    return [*lines, *entry["notes"], *dict.fromkeys(note for kernel in entry["kernels"] for note in kernel["notes"])]


def render(title: str, summary: Summary) -> str:
    """Lays out the answer, and then the details."""
    if not summary.entries:
        return f"{title}: none was found."
    comparison = summary.comparison or ""
    compared = paragraph(comparison) if isinstance(comparison, str) else str(comparison)
    blocks = [title, paragraph(summary.verdict), compared, paragraph(summary.totals)]
    for table in summary.tables():
        lines = [f"{table.title}:", grid(table.heads, table.cells, len(table.heads) - 2), paragraph(table.note)]
        blocks.append("\n".join(filter(None, lines)))
    return "\n\n".join(filter(None, [*blocks, details("Kernels, the largest first", summary)]))


def details(title: str, summary: Summary) -> str:
    rows = []
    for group in distinct(entry for entry in summary.entries if entry.finding.kind == "matmul"):
        row = group[0].row
        kernels = [line for kernel in row["kernels"] for line in kernel_lines(kernel)]
        rows.append(map("\n".join, (name_lines(group) + matmul_lines(row), kernels, reason_lines(row))))
    return folding_table(title, ("Matmul", "Kernels", "Why"), rows, _NARROWEST, leading=1) if rows else ""
