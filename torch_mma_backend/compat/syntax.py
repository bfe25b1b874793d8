"""Parsing Python beside the compiler's threads. Before 3.11.8 and 3.12.2, two parses at once raise a SystemError."""

import ast
import threading

PARSING = threading.RLock()


def parse(source: str) -> ast.Module:
    with PARSING:
        return ast.parse(source)
