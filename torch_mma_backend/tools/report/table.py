"""The report as text."""

from typing import Any

from ..text import counted, grid, labelled, paragraph, printable
from .entry import Entry
from .summary import Summary, distinct

_MOST_STEPS = 6


def heading_of(group: list[Entry]) -> str:
    """Names the modules of the first of some equal entries."""
    finding = group[0].finding
    names = ", ".join(map(printable, dict.fromkeys(finding.modules))) or finding.op
    return f"{names} (and {len(group) - 1} more like it)" if len(group) > 1 else names


def matmul_lines(entry: dict[str, Any], kind: str) -> list[str]:
    batch = f"{entry['batch']} x " if entry["batch"] != 1 else ""
    sizes = f"{batch}M={entry['m']} N={entry['n']} K={entry['k']}"
    if kind == "attention":
        sizes = f"{batch}{entry['m']} rows of queries, {entry['n']} keys"
    lines = [f"{entry['op']} in {entry['dtype']}{', for a gradient' if entry['gradient'] else ''}", sizes]
    lists = {"computes": entry["computes"], "fused operators": entry["fused"]}
    return [*lines, *(f"{label}: {', '.join(words)}" for label, words in lists.items() if words)]


def kernel_lines(kernel: dict[str, Any]) -> list[str]:
    when = f"{kernel['when']}: " if kernel["when"] else ""
    if kernel["kind"] == "vendor":
        is_attention = any("attention" in step["name"] and step["family"] is None for step in kernel["steps"])
        return [f"{when}the vendor's {'attention' if is_attention else 'GEMM'}", *_steps_lines(kernel["steps"])]
    traits = [
        f"{'x'.join(map(str, kernel['tile']))} {kernel['kind']}",
        counted(kernel["warps"], "warp"),
        counted(kernel["stages"], "stage"),
    ]
    if kernel["split_k"] > 1:
        traits.append(
            f"split {kernel['split_k']} ways" if kernel["kind"] == "attention" else f"split-K {kernel['split_k']}"
        )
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


def first_screen(title: str, summary: Summary) -> str:
    """Lays out the answer: what this is, the verdict, the comparison, and a row for each kind of layer."""
    heading = "\n".join(paragraph(line) for line in (title, summary.subject.details) if line)
    if not summary.entries:
        return f"{heading}\n\n{paragraph(f'No matmul was found. {summary.coverage}')}"
    comparison = summary.comparison or ""
    compared = paragraph(comparison) if isinstance(comparison, str) else str(comparison)
    blocks = [heading, paragraph(summary.verdict), compared, paragraph(summary.totals)]
    for table in summary.tables():
        lines = [f"{table.title}:", grid(table.heads, table.cells, len(table.heads) - 2), paragraph(table.note)]
        blocks.append("\n".join(filter(None, lines)))
    return "\n\n".join(filter(None, blocks))


def details(title: str, summary: Summary) -> str:
    """Lays out a block for each distinct matmul or attention: its sizes, its kernels, and the reasons for them."""
    blocks = []
    for group in distinct(entry for entry in summary.entries if entry.finding.kind != "convolution"):
        row = group[0].row
        kind = group[0].finding.kind
        parts = {
            kind.title(): matmul_lines(row, kind),
            "Kernels": [line for kernel in row["kernels"] for line in kernel_lines(kernel)],
            "Why": reason_lines(row),
        }
        lines = [paragraph(heading_of(group))]
        for label, texts in parts.items():
            lines += (labelled(label if i == 0 else "", text) for i, text in enumerate(texts))
        blocks.append("\n".join(lines))
    return "\n\n".join([paragraph(title), *blocks]) if blocks else ""
