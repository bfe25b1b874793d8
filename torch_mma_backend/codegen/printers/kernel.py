"""A kernel's IR as a `@triton.jit` function."""

from collections.abc import Sequence

from ..kernel_ir import ops
from ..kernel_ir.nodes import Assign, Block, Call, Comment, Effect, For, If, Statement
from ..parameters import Parameter
from .syntax import ARITHMETIC, indented, text

_ANNOTATIONS = {"constexpr": ": tl.constexpr", "fp64": ": tl.float64"}


def print_kernel(name: str, parameters: Sequence[Parameter], body: Block) -> str:
    return "\n".join(["@triton.jit", f"def {name}({', '.join(map(_declaration, parameters))}):", *_block(body), ""])


def _declaration(parameter: Parameter) -> str:
    return parameter.name + _ANNOTATIONS.get(parameter.type, "")


def _block(block: Block) -> list[str]:
    return indented([line for statement in block for line in _statement(statement)])


def _statement(statement: Statement) -> list[str]:
    match statement:
        case Assign((target,), Call(sign, (left, right))) if sign in ARITHMETIC and left == target:
            return [f"{target.name} {sign}= {text(right)}"]
        case Assign(targets, value):
            return [f"{', '.join(target.name for target in targets)} = {text(value)}"]
        case Effect(call):
            return [text(call)]
        case Comment(words):
            return ["", f"# {words}"]
        case For(_, counter, bounds, body, hints):
            rounds = ops.call("tl.range" if hints else "range", *bounds, **dict(hints))
            return [f"for {counter.name} in {text(rounds)}:", *_block(body)]
        case If(condition, body):
            return [f"if {text(condition)}:", *_block(body)]
    raise AssertionError(statement)
