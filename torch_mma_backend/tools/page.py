"""The report as one web page, with no script and nothing to fetch."""

from html import escape
from typing import Any

from ..planning.data_tiling import lane_run
from ..planning.selection import select
from .entry import Entry, packed_memories
from .picture import draw
from .table import distinct, kernel_lines, matmul_lines, reason_lines, totals

_STYLE = """
:root { color-scheme: light dark; --line: #8884; --soft: #8881 }
body { font: 15px/1.45 system-ui, sans-serif; max-width: 78rem; margin: 2rem auto; padding: 0 1rem }
section { border: 1px solid var(--line); border-left: 5px solid #2a9d6a; border-radius: 6px; margin: 1rem 0;
  padding: .2rem 1rem .8rem; overflow-wrap: anywhere }
section.left { border-left-color: #999 }
h2 { font-size: 1.05rem } h3 { font-size: .95rem; margin: .8rem 0 .2rem }
.columns { display: grid; grid-template-columns: repeat(auto-fit, minmax(min(22rem, 100%), 1fr)); gap: 0 2rem }
ul { margin: 0; padding-left: 1.1rem } figure { margin: .8rem 0 } summary { cursor: pointer }
pre { font: 12.5px/1.4 ui-monospace, monospace; background: var(--soft); padding: .6rem; margin: .3rem 0;
  overflow: auto; max-height: 36rem; overflow-wrap: normal }
svg { max-width: 100% } svg text { font: 8px sans-serif; text-anchor: middle; fill: #111 }
"""


def render(title: str, entries: list[Entry]) -> str:
    rows = [entry.to_dict() for entry in entries]
    by_row = {id(row): entry for row, entry in zip(rows, entries, strict=True)}
    sections = "\n".join(_section(group, by_row[id(group[0])]) for group in distinct(rows))
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>{escape(title)}</title><style>{_STYLE}</style></head>\n"
        f"<body><h1>{escape(title)}</h1><p>{escape(totals(rows))}</p>\n{sections}\n</body></html>\n"
    )


def _section(group: list[dict[str, Any]], entry: Entry) -> str:
    row, lines = group[0], matmul_lines(group)
    named = len(row["modules"]) + (len(group) > 1) if row["modules"] else 0
    heading = ", ".join(lines[:named]).replace(", (and", " (and") or row["op"]
    sources = dict.fromkeys(kernel["source"] for kernel in row["kernels"])
    return (
        f'<section class="{"ours" if row["claimed"] else "left"}"><h2>{escape(heading)}</h2><div class="columns">'
        f"<div><h3>Matmul</h3>{_list(lines[named:])}</div><div><h3>Why</h3>{_list(reason_lines(row))}</div></div>"
        + "".join(map(_kernel, row["kernels"]))
        + "".join(_folded("Triton source", source) for source in sources)
        + f"{_encodings(entry)}</section>"
    )


def _kernel(kernel: dict[str, Any]) -> str:
    facts = _list([*(line.strip() for line in kernel_lines(kernel)), kernel["reason"]])
    return f"<h3>{escape(kernel['name'])}</h3>{facts}{_folded('Assembly', kernel['assembly'])}"


def _encodings(entry: Entry) -> str:
    if (spec := entry.spec) is None:
        return ""
    figures, selection = [], select(spec.region.types, spec.target)
    types = selection.lhs, selection.rhs, selection.accumulator
    for role, (memory, *_) in packed_memories(spec.region).items():
        assert memory.tiles
        encoding, (first, second) = memory.tiles.encoding, memory.tiles.axes
        run = lane_run(spec.target, *types, role, spec.region.buffer(memory.tensor).dtype)
        caption = (
            f"{role}: tiles of {encoding.inner_tiles[0]} of {first.upper()} (down) by {encoding.inner_tiles[1]} of "
            f"{second.upper()} (across), stored as {' x '.join(map(str, encoding.memory_shape))}. "
            "Each element shows the lane that loads it."
        )
        picture = draw(encoding, *run)
        figures.append(f"<figure><figcaption>{escape(caption)}</figcaption>{picture}</figure>")
    return "".join(figures)


def _list(lines: list[str]) -> str:
    return f"<ul>{''.join(f'<li>{escape(line)}</li>' for line in lines)}</ul>"


def _folded(label: str, text: str) -> str:
    return f"<details><summary>{label}</summary><pre>{escape(text)}</pre></details>" if text else ""
