"""Which of the user's modules a node came from."""

import ast
import re

from torch.fx import Node

_KEY = r"""\[('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|\d+)\]"""
_ROOT = re.compile(rf"^[LG]{_KEY}")
_HOLDER = re.compile(r"^\.(?:__closure__\[\d+\]\.cell_contents|__self__)(?=[.\[])")  # how a function reaches its model
_STEP = re.compile(rf"(?:\._modules)?{_KEY}")


def module_of(node: Node) -> str:
    """The module's path, as `named_modules` gives it, from Dynamo's `L['self'].layers._modules['a b'].0`."""
    stack = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack") or {}
    source = _ROOT.sub("", str(next(reversed(stack.values()))[0])) if stack else ""
    return _STEP.sub(lambda step: f".{ast.literal_eval(step[1])}", _HOLDER.sub("", source)).removeprefix(".")
