"""The report as one web page, with no script and nothing to fetch."""

import math
from html import escape
from typing import Any

import torch

from ...analysis.intrinsic import select
from ...encodings.tiling import lane_run
from ...ir import Encoding
from ...ir.encoding import unpack
from .comparison import Comparison, Figure
from .entry import Entry, packed_memories
from .summary import Summary, SummaryRow, Table, distinct
from .table import heading_of, kernel_lines, matmul_lines, reason_lines

_CELL = 15  # pixels for each element in the picture of an encoding
_MOST_ROWS = 32
_MOST_COLUMNS = 64
_STYLE = """
:root { color-scheme: light dark; --line: #8884; --soft: #8881; --ours: #2a9d6a; --theirs: #8b929c }
body { font: 15px/1.45 system-ui, sans-serif; max-width: 78rem; margin: 2rem auto; padding: 0 1rem }
h1 { font-size: 1.5rem; margin-bottom: .4rem; overflow-wrap: anywhere }
h2 { font-size: 1.15rem; margin: 1.8rem 0 .5rem }
h3 { font-size: 1.02rem; margin: .7rem 0 0 } h4 { font-size: .95rem; margin: .8rem 0 .2rem }
.verdict { font-size: 1.25rem; margin: 1rem 0 }
.note { opacity: .75; font-size: .9rem; margin: .5rem 0; overflow-wrap: anywhere }
.figures { display: grid; grid-template-columns: repeat(auto-fit, minmax(min(17rem, 100%), 1fr)); gap: .7rem }
.figure { display: grid; grid-template-columns: auto 1fr auto; gap: .3rem .6rem; align-items: center; margin: 0;
  background: var(--soft); border-radius: 6px; padding: .6rem .9rem .8rem }
.figure figcaption { grid-column: 1 / -1; display: flex; justify-content: space-between; font-weight: 600 }
.bar { display: block; height: .8rem; border-radius: 2px; background: var(--theirs) }
.bar.ours, table.ours .bar { background: var(--ours) } td .bar { height: .3rem; min-width: 1px; margin-left: auto }
table { border-collapse: collapse; width: 100% }
th, td { text-align: left; vertical-align: top; padding: .35rem .6rem .35rem 0; border-bottom: 1px solid var(--line) }
td { overflow-wrap: anywhere } .number { text-align: right; white-space: nowrap; font-variant-numeric: tabular-nums }
td.number { width: 5rem } th.number, td.number { padding-left: 1.2rem }
@media (max-width: 46rem) {
  thead { display: none }
  tr { display: flex; flex-wrap: wrap; column-gap: 1.2rem; padding: .5rem 0; border-bottom: 1px solid var(--line) }
  td { width: 100%; border: 0; padding: 0 } td:first-child { font-weight: 600 } td .bar { display: none }
  td.number { width: auto; text-align: left; padding-left: 0 }
  td.number::before { content: attr(data-label); display: block; font-size: .8rem; opacity: .75 }
}
section { border: 1px solid var(--line); border-left: 5px solid var(--ours); border-radius: 6px; margin: 1rem 0;
  padding: .2rem 1rem .8rem; overflow-wrap: anywhere }
section.left { border-left-color: var(--theirs) }
.columns > div { min-width: 0 } /* so that open assembly scrolls within its column */
.columns { display: grid; grid-template-columns: repeat(auto-fit, minmax(min(22rem, 100%), 1fr)); gap: 0 2rem }
ul { margin: 0; padding-left: 1.1rem } section figure { margin: .8rem 0 } summary { cursor: pointer }
pre { font: 12.5px/1.4 ui-monospace, monospace; background: var(--soft); padding: .6rem; margin: .3rem 0;
  overflow: auto; max-height: 36rem; overflow-wrap: normal }
svg { max-width: 100% } svg text { font: 8px sans-serif; text-anchor: middle; fill: #111 }
"""


def render(title: str, summary: Summary) -> str:
    sections = "\n".join(map(_section, distinct(summary.entries)))
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>{escape(title)}</title><style>{_STYLE}</style></head>\n"
        f"<body><h1>{escape(title)}</h1>{_paragraph(summary.subject.details, 'note')}{_answer(summary)}\n"
        f"{'<h2>Kernels, the largest first</h2>' if sections else ''}{sections}\n</body></html>\n"
    )


def _answer(summary: Summary) -> str:
    parts = [_paragraph(summary.verdict, "verdict")]
    if isinstance(comparison := summary.comparison, Comparison):
        parts.append(f'<div class="figures">{"".join(map(_bars, comparison.figures))}</div>')
        parts.append(_paragraph(comparison.caption, "note"))
    elif comparison:
        parts.append(_paragraph(comparison, "note"))
    parts.append(_paragraph(summary.totals, "totals"))
    for table in summary.tables():
        style = "ours" if table.rows is summary.ours else "left"
        parts.append(f"<h2>{escape(table.title)}</h2>{_table(table, style)}{_paragraph(table.note, 'note')}")
    return "\n".join(parts)


def _paragraph(words: str, style: str) -> str:
    return f'<p class="{style}">{escape(words)}</p>' if words else ""


def _bars(figure: Figure) -> str:
    """Draws our bar above Inductor's, on one scale that starts at 0."""
    name, *values, change = map(escape, figure.cells)
    most = max(figure.ours, figure.theirs, 1)
    sides = zip(("mma", "Inductor"), ("ours", "theirs"), (figure.ours, figure.theirs), values, strict=True)
    bars = "".join(
        f'<span>{label}</span><span class="bar {style}" style="width:{value / most:.1%}"></span>'
        f'<span class="number">{words}</span>'
        for label, style, value, words in sides
    )
    return f'<figure class="figure"><figcaption><span>{name}</span><span>{change}</span></figcaption>{bars}</figure>'


def _table(table: Table, style: str) -> str:
    def line(texts: list[str], row: SummaryRow) -> str:
        where, why, *numbers = map(escape, texts)
        if row.share is not None:
            numbers[1] += f'<span class="bar" style="width:{row.share:.1%}"></span>'
        pairs = zip(table.heads[2:], numbers, strict=True)
        figures = "".join(f'<td class="number" data-label="{head}">{number}</td>' for head, number in pairs)
        return f"<tr><td>{where.replace('.', '<wbr>.')}</td><td>{why}</td>{figures}</tr>"

    head = "".join(f'<th class="{"number" if i > 1 else "words"}">{name}</th>' for i, name in enumerate(table.heads))
    body = "".join(map(line, table.cells, table.rows))
    return f'<table class="{style}"><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>'


def _section(group: list[Entry]) -> str:
    entry = group[0]
    row = entry.row
    sources = dict.fromkeys(kernel["source"] for kernel in row["kernels"])
    kind = entry.finding.kind
    return (
        f'<section class="{"ours" if row["claimed"] else "left"}"><h3>{escape(heading_of(group))}</h3>'
        f'<div class="columns"><div><h4>{kind.title()}</h4>{_list(matmul_lines(row, kind))}'
        + "".join(map(_kernel, row["kernels"]))
        + f"</div><div><h4>Why</h4>{_list(reason_lines(row))}</div></div>"
        + _folded("Region", row["ir"])
        + "".join(_folded("Triton source", source) for source in sources)
        + f"{_encodings(entry)}</section>"
    )


def _kernel(kernel: dict[str, Any]) -> str:
    facts = _list([*(line.strip() for line in kernel_lines(kernel)), kernel["reason"]])
    steps = "\n".join(f"{step['role']:10} {step['name']}" for step in kernel["steps"])
    return f"<h4>{escape(kernel['name'])}</h4>{facts}{_folded('Steps', steps)}{_folded('Assembly', kernel['assembly'])}"


def _encodings(entry: Entry) -> str:
    if (spec := entry.spec) is None:
        return ""
    figures = []
    selection = select(spec.region.types, spec.target)
    types = selection.lhs, selection.rhs, selection.accumulator
    for role, (memory, *_) in packed_memories(spec.region).items():
        assert memory.tiles
        encoding = memory.tiles.encoding
        first, second = memory.tiles.axes
        run = lane_run(spec.target, *types, role, spec.region.buffer(memory.tensor).dtype)
        caption = (
            f"{role}: tiles of {encoding.inner_tiles[0]} of {first.upper()} (down) by {encoding.inner_tiles[1]} of "
            f"{second.upper()} (across), stored as {' x '.join(map(str, encoding.memory_shape))}. "
            "Each element shows the lane that loads it."
        )
        figures.append(f"<figure><figcaption>{escape(caption)}</figcaption>{_picture(encoding, *run)}</figure>")
    return "".join(figures)


def holders(encoding: Encoding, lanes: int, per_lane: int) -> list[list[int]]:
    """Returns the lane that loads each element of a tile, along `inner_tiles`, if each loads `per_lane` at once."""
    in_memory = torch.arange(math.prod(encoding.inner_tiles), device="cpu") // per_lane % lanes
    rows, columns = (encoding.inner_tiles[dim] for dim in encoding.inner_dims)
    tile = unpack(in_memory.view(1, 1, *encoding.memory_shape), encoding, rows, columns)
    return (tile.T if encoding.transposed else tile).tolist()


def _picture(encoding: Encoding, lanes: int, per_lane: int) -> str:
    """Draws an SVG of the tile's top left corner, with a lane's number and colour in each element."""
    grid = [row[:_MOST_COLUMNS] for row in holders(encoding, lanes, per_lane)[:_MOST_ROWS]]
    cells = (
        f'<rect x="{x * _CELL}" y="{y * _CELL}" width="{_CELL - 1}" height="{_CELL - 1}" '
        f'fill="hsl({lane * 360 // lanes} 65% {72 + 14 * (lane % 2)}%)"/>'
        f'<text x="{x * _CELL + 7}" y="{y * _CELL + 10}">{lane}</text>'
        for y, row in enumerate(grid)
        for x, lane in enumerate(row)
    )
    width = len(grid[0]) * _CELL
    height = len(grid) * _CELL
    return f'<svg role="img" aria-label="lanes" width="{width}" viewBox="0 0 {width} {height}">{"".join(cells)}</svg>'


def _list(lines: list[str]) -> str:
    return f"<ul>{''.join(f'<li>{escape(line)}</li>' for line in lines)}</ul>"


def _folded(label: str, text: str | None) -> str:
    return f"<details><summary>{label}</summary><pre>{escape(text)}</pre></details>" if text else ""
