"""Paragraphs and small tables that fit the terminal."""

import io
import shutil
import textwrap
from collections.abc import Sequence

from rich.console import Console
from rich.table import Table
from rich.text import Text

_NARROWEST, _WIDEST = 60, 120
_GAP = 2  # between columns


def _width() -> int:
    return min(max(shutil.get_terminal_size((_WIDEST, 0)).columns, _NARROWEST), _WIDEST)


def paragraph(words: str) -> str:
    return textwrap.fill(words, _width(), break_on_hyphens=False)


def grid(heads: Sequence[str], rows: Sequence[Sequence[str]], numbers: int) -> str:
    """The last `numbers` columns are set to the right, and never fold."""
    table = Table(box=None, pad_edge=False)
    for i, head in enumerate(heads):
        is_number = i >= len(heads) - numbers
        head = head.replace(" ", "\n") if is_number else head  # which leaves room for the names
        table.add_column(head, justify="right" if is_number else "left", no_wrap=is_number, overflow="fold")
    for row in rows:
        table.add_row(*map(Text, row))
    names, *others = zip(heads, *rows, strict=True)
    taken = sum(max(_longest_word([head]), *map(len, cells)) + _GAP for head, *cells in others[-numbers:])
    table.columns[0].width = _names_width(names, _width() - taken - _GAP * (len(others) > numbers))
    return printed(table, _width())


def _names_width(names: Sequence[str], room: int) -> int:
    """Half of the room that numbers leave, or up to three quarters where that keeps a layer's name on one line."""
    return min(max(map(len, names)), max(room // 2, min(_longest_word(names), room * 3 // 4)))


def _longest_word(cells: Sequence[str]) -> int:
    return max(len(word) for cell in cells for word in cell.split(" "))


def printed(table: Table, width: int) -> str:
    out = io.StringIO()
    Console(file=out, width=width, color_system=None, force_jupyter=False).print(table)
    return "\n".join(line.rstrip() for line in out.getvalue().splitlines())


def printable(words: str) -> str:
    """A user's text, with control characters spelled out."""
    return "".join(each if each.isprintable() else each.encode("unicode_escape").decode() for each in words)
