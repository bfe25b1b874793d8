"""Printing Python."""

import builtins
import keyword
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from ..ir.sizes import Size, cdiv, is_static, monomials


class Lines:
    """Indented source text, and the variable names that it has used."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._lines: list[str] = []
        self._depth = 0
        self._taken = {*taken, *keyword.kwlist, *vars(builtins)}

    def __call__(self, line: str) -> None:
        self._lines.append("    " * self._depth + line if line else "")

    def __str__(self) -> str:
        return "\n".join(self._lines) + "\n"

    @contextmanager
    def block(self, header: str, opener: str = ":") -> Iterator[None]:
        self(header + opener)
        self._depth += 1
        yield
        self._depth -= 1

    def fresh(self, stem: str) -> str:
        name, count = stem, 0
        while name in self._taken:
            count += 1
            name = f"{stem}_{count}"
        self._taken.add(name)
        return name

    def assign(self, stem: str, value: str) -> str:
        name = self.fresh(stem)
        self(f"{name} = {value}")
        return name


def show(size: Size | str) -> str:
    if isinstance(size, int | str):
        return str(size)
    terms = sorted(([str(c)] * (c != 1 or not fs) + sorted(s.name for s in fs) for c, fs in monomials(size)), key=_rank)
    return " + ".join(" * ".join(term) for term in terms).replace("+ -", "- ")


def _rank(term: list[str]) -> tuple[bool, list[str]]:
    return not term[-1][0].isalpha(), term


def atom(size: Size | str) -> str:
    """Text that is safe as an operand of any operator."""
    text = outer = show(size)
    while (stripped := re.sub(r"\([^()\[\]]*\)|\[[^()\[\]]*\]", "", outer)) != outer:
        outer = stripped
    return f"({text})" if " " in outer or outer.startswith("-") else text


def times(left: Size | str, right: Size | str) -> Size | str:
    if not isinstance(left, str) and not isinstance(right, str):
        return left * right
    if 0 in (left, right):
        return 0
    return right if left == 1 else left if right == 1 else f"{atom(left)} * {atom(right)}"


def plus(*terms: Size | str) -> Size | str:
    texts = [show(term) for term in terms if not is_static(term)]
    constant = sum(term for term in terms if isinstance(term, int))
    return " + ".join(texts + [str(constant)] * bool(constant)) if texts else constant


def count_tiles(size: Size | str, tile: int) -> int | str:
    """`ceil(size / tile)`, in words that the host and the kernel both understand."""
    if isinstance(size, int):
        return cdiv(size, tile)
    return show(size) if tile == 1 else f"({show(size)} + {tile - 1}) // {tile}"


def sequence(items: Iterable[Size | str]) -> str:
    return ", ".join(map(show, items))
