"""The report as text."""

import shutil
from typing import Any

from rich import box
from rich.table import Table
from rich.text import Text

from ..text import grid, paragraph, printable, printed
from .comparison import Comparison
from .entry import Entry
from .summary import Summary, distinct

_WIDTH = 160
_NARROWEST = 100


def problem_line(entry: dict[str, Any]) -> str:
    batch = f"{entry['batch']} x " if entry["batch"] != 1 else ""
    return f"{batch}M={entry['m']} N={entry['n']} K={entry['k']}"


def name_lines(group: list[Entry]) -> list[str]:
    lines = [printable(name) for name in group[0].finding.modules]
    return [*lines, f"(and {len(group) - 1} more like it)"] if len(group) > 1 else lines


def matmul_lines(entry: dict[str, Any]) -> list[str]:
    lines = [f"{entry['op']} in {entry['dtype']}{', for a gradient' if entry['gradient'] else ''}", problem_line(entry)]
    return [*lines, f"fused: {', '.join(entry['fused'])}"] if entry["fused"] else lines


def kernel_lines(kernel: dict[str, Any]) -> list[str]:
    when = f"{kernel['when']}: " if kernel["when"] else ""
    if kernel["kind"] == "vendor":
        return [f"{when}the vendor's GEMM"]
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
    ]


def reason_lines(entry: dict[str, Any]) -> list[str]:
    lines = [f"{'ours' if entry['claimed'] else 'Inductor'}: {entry['reason']}"]
    lines += [f"{decision}: {why}" for decision, why in entry["decisions"].items()]
    if entry["encodings"]:
        tiles = (f"{role} {'x'.join(map(str, each['inner_tiles']))}" for role, each in entry["encodings"].items())
        lines.append(f"packed: {', '.join(tiles)}; {entry['packed_bytes']} bytes more")
    return [*lines, *entry["notes"], *dict.fromkeys(note for kernel in entry["kernels"] for note in kernel["notes"])]


def as_text(table: Table, narrowest: int = _NARROWEST) -> str:
    return printed(table, max(shutil.get_terminal_size((_WIDTH, 0)).columns, narrowest))


def plain_table(title: str, rows: list[dict[str, str]]) -> str:
    table = Table(*rows[0], title=Text(title), box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for column in table.columns:
        column.overflow = "fold"
    for row in rows:
        table.add_row(*map(Text, row.values()))
    return as_text(table, _WIDTH)  # names and numbers must not fold


def render(title: str, summary: Summary) -> str:
    """The answer, then the details."""
    if not summary.entries:
        return f"{title}: none was found."
    blocks = [title, paragraph(summary.verdict)]
    if isinstance(summary.comparison, Comparison):
        blocks.append(str(summary.comparison))
    elif summary.comparison:
        blocks.append(paragraph(summary.comparison))
    blocks.append(paragraph(summary.totals))
    for each in summary.tables():
        lines = [f"{each.title}:", grid(each.heads, each.cells, len(each.heads) - 2), paragraph(each.note)]
        blocks.append("\n".join(filter(None, lines)))
    return "\n\n".join(filter(None, [*blocks, details("Kernels, the largest first", summary)]))


def details(title: str, summary: Summary) -> str:
    table = Table("Matmul", "Kernels", "Why", title=title, box=box.SIMPLE_HEAD, leading=1)
    for column in table.columns:
        column.overflow = "fold"
    for group in distinct(each for each in summary.entries if each.finding.kind == "matmul"):
        entry = group[0].row
        kernels = [line for kernel in entry["kernels"] for line in kernel_lines(kernel)]
        columns = name_lines(group) + matmul_lines(entry), kernels, reason_lines(entry)
        table.add_row(*(Text("\n".join(lines)) for lines in columns))
    return as_text(table) if table.row_count else ""
