"""Text for the terminal: paragraphs and tables that fit it, and numbers in words."""

import io
import shutil
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text
from torch import nn

_NARROWEST = 60
_WIDEST = 100
_TABLE_WIDTH = 160
_GAP = 2  # between columns
_LABEL_WIDTH = 13


@dataclass(frozen=True)
class Subject:
    """What a report is on."""

    model: str
    step: str = ""  # such as "a decode step"
    details: str = ""  # sentences on its inputs, and on how it is run

    @staticmethod
    def of(fn: object, step: str, details: str = "") -> "Subject":
        """Names a module by its class, a method by its object's class, and a function by its name."""
        owner = getattr(fn, "__self__", None)
        name = type(owner).__name__ if isinstance(owner, nn.Module) else getattr(fn, "__name__", type(fn).__name__)
        return Subject("A function" if name in ("<lambda>", "partial") else printable(name), step, details)


def _width() -> int:
    return min(max(shutil.get_terminal_size((_WIDEST, 0)).columns, _NARROWEST), _WIDEST)


def paragraph(words: str) -> str:
    return textwrap.fill(words, _width(), break_on_hyphens=False)


def labelled(label: str, words: str) -> str:
    """Sets a line to the right of a short label. It keeps its own indentation, and has more where it folds."""
    first = f"  {label}".ljust(_LABEL_WIDTH)
    later = " " * (_LABEL_WIDTH + 4)
    return textwrap.fill(words, _width(), initial_indent=first, subsequent_indent=later, break_on_hyphens=False)


def grid(heads: Sequence[str], rows: Sequence[Sequence[str]], numbers: int) -> str:
    """Lays out a small table, whose last `numbers` columns are set to the right and never fold."""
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
    return _printed(table, _width())


def _names_width(names: Sequence[str], room: int) -> int:
    """Gives names half of the room that numbers leave, or up to three quarters if that keeps each on one line."""
    return min(max(map(len, names)), max(room // 2, min(_longest_word(names), room * 3 // 4)))


def _longest_word(cells: Sequence[str]) -> int:
    return max(len(word) for cell in cells for word in cell.split(" "))


def plain_table(title: str, rows: list[dict[str, str]]) -> str:
    """Lays out rows of names and numbers, with room enough that they don't fold."""
    columns = (Column(head, overflow="fold") for head in rows[0])
    table = Table(*columns, title=Text(title), box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for row in rows:
        table.add_row(*map(Text, row.values()))
    return _printed(table, max(shutil.get_terminal_size((0, 0)).columns, _TABLE_WIDTH))


def _printed(table: Table, width: int) -> str:
    out = io.StringIO()
    Console(file=out, width=width, color_system=None, force_jupyter=False).print(table)
    return "\n".join(line.rstrip() for line in out.getvalue().splitlines())


def printable(words: str) -> str:
    """Spells out the control characters in a user's text."""
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in words)


def amount(count: float) -> str:
    """Words a count of bytes, in decimal units, to three digits."""
    for unit in "B", "kB", "MB", "GB":
        if abs(count) < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.3g} TB"


def percent(share: float) -> str:
    """Words a share, which is never 0.0% for something, nor 100.0% for less than all."""
    if 0 < share < 0.0005:
        return "<0.1%"
    return ">99.9%" if 0.9995 <= share < 1 else f"{share:.1%}"


def change(ours: int, theirs: int) -> str:
    """Words our figure as a change from theirs."""
    if ours == theirs:
        return "same"
    if theirs and (share := abs(ours - theirs) / theirs) < 0.0005:
        return "about the same"
    return f"{'+' if ours > theirs else '-'}{share:.1%}" if theirs else "more"


def counted(number: int, noun: str, plural: str = "") -> str:
    return f"{number:,} {noun if abs(number) == 1 else plural or noun + 's'}"
