"""Parses the text of one PTX kernel."""

import re
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from tests.emulators.ptx.types import encode


class Line(NamedTuple):
    """`@!%p1 add.s32 %r1, %r2, 4;` has the guard "!%p1" and the opcode "add.s32"."""

    guard: str | None
    opcode: str
    operands: str


@dataclass
class Source:
    parameters: list[str]
    lines: list[Line] = field(default_factory=list)
    labels: dict[str, int] = field(default_factory=dict)
    register_types: dict[str, str] = field(default_factory=dict)


def parse(text):
    """A name that is declared between braces, as inline assembly's are, gets a suffix that makes it unique."""
    head, _, body = re.sub(r"//.*", "", text).partition(".entry")[2].partition("{")
    source = Source(re.findall(r"\.param\s[^,]*?(\w+_param_\d+)", head))
    body = re.sub(r"\.(loc|file|pragma)\s.*", "", body.partition(".section")[0])
    scopes = [{}]  # each maps a name to its unique name
    for suffix, match in enumerate(re.finditer(r"\s*(?:([{}])|([\w$]+):(?!:)|([^;]*);)", body)):
        brace, label, statement = match.groups()
        is_nested = len(scopes) > 1
        if brace == "{":
            scopes.append(dict(scopes[-1]))
        elif brace:
            scopes.pop()
        elif label:
            source.labels[scopes[-1].setdefault(label, f"{label}_{suffix}") if is_nested else label] = len(source.lines)
        elif declaration := re.match(r"\.reg\s+\.(\w+)\s+(.*)", statement, re.DOTALL):
            for name in _declared(declaration[2]):
                if is_nested:
                    scopes[-1][name] = f"%{name}_{suffix}"
                source.register_types[scopes[-1][name] if is_nested else name] = declaration[1]
        elif statement.strip():
            if is_nested:
                statement = re.sub(r"(?<![.\w])[%\w]+", lambda word: scopes[-1].get(word[0], word[0]), statement)
            source.lines.append(Line(*re.match(r"(?:@(\S+)\s+)?([\w.:]+)\s*(.*)", statement, re.DOTALL).groups()))
    return source


def _declared(names):
    """`%r<2>` declares %r0 and %r1."""
    for name, count in re.findall(r"([%\w]+)(?:<(\d+)>)?", names):
        yield from [f"{name}{i}" for i in range(int(count))] if count else [name]


def split_operands(operands):
    """A vector becomes a list. An address keeps its brackets."""
    parts = re.findall(r"\[.*?\]|\{.*?\}|[^,\s][^,]*", operands, re.DOTALL)
    return [re.findall(r"[^,\s]+", part[1:-1]) if part[0] == "{" else re.sub(r"\s", "", part) for part in parts]


def literal_bits(text, kind):
    if re.match(r"0[fFdD][0-9A-Fa-f]{8}", text):
        return int(text[2:], 16)
    if "." in text:
        return int(encode(np.array([float(text)]), kind if kind[0] == "f" else "f32")[0])
    return int(text.rstrip("U"), 0)
