"""Copies a model's `forward` so that the function which computes the logits doesn't return them.

Dropping them in a wrapper is enough only while the step is one graph. After a graph break in the layers, as with LoRA
under gradient checkpointing, Dynamo compiles the rest of the model's own function as a graph of its own:

    logits = self.lm_head(hidden_states)
    loss = self.loss_function(logits, labels)
    return CausalLMOutputWithPast(loss=loss, logits=logits)

That graph would return the logits. In the copy, the last line calls a function that leaves them out. That is done
only where nothing can read them afterwards: the output is returned at once, through decorators that we know.
"""

import dataclasses
import dis
from collections.abc import Callable
from functools import partial, update_wrapper
from itertools import pairwise
from types import CellType, CodeType, FunctionType
from typing import Any

_CALLS = ("CALL", "CALL_KW", "CALL_FUNCTION_EX")
_KNOWN_PACKAGES = ("transformers", "torch")  # whose decorators and output classes compute nothing from the logits


def dropping_logits(function: Callable[..., Any]) -> Callable[..., Any]:
    """Returns a copy of a function and its decorators. One that builds no output with a loss works as it did."""
    if not isinstance(function, FunctionType):
        return function
    code = function.__code__
    closure = function.__closure__
    if (decorated := getattr(function, "__wrapped__", None)) is None:
        code = _with_other_outputs(code, function.__globals__)
    elif closure and _is_known(function):
        replacement = CellType(dropping_logits(decorated))
        closure = tuple(replacement if cell == CellType(decorated) else cell for cell in closure)
    copy = FunctionType(code, function.__globals__, function.__name__, function.__defaults__, closure)
    copy.__kwdefaults__ = function.__kwdefaults__
    return update_wrapper(copy, function)


def _with_other_outputs(code: CodeType, namespace: dict[str, Any]) -> CodeType:
    """Returns the code with a new name for each output class that it only returns, and adds those to its module."""
    renamed = {}
    for name in _only_called_to_return(code):
        if _has_loss_and_logits(output_class := namespace.get(name)):
            renamed[name] = f"_mma_loss_only_{name}"
            namespace[renamed[name]] = partial(_output_without_logits, output_class)
    return code.replace(co_names=tuple(renamed.get(name, name) for name in code.co_names))


def _only_called_to_return(code: CodeType) -> set[str]:
    """Returns the globals whose every use is `return name(...)`.

    Each version of Python compiles a call differently, but all give its instructions the call's place in the source.
    """
    instructions = list(dis.get_instructions(code))
    returned = {
        call.positions
        for call, after in pairwise(instructions)
        if call.opname in _CALLS and after.opname == "RETURN_VALUE"
    }
    names = set(code.co_names)
    for i, use in enumerate(instructions):
        if use.opcode in dis.hasname and use.argval in names:
            is_returned = use.opname == "LOAD_GLOBAL" and _expression_around(use, instructions[i:]) in returned - {None}
            if not is_returned:
                names.remove(use.argval)
    return names


def _expression_around(load: dis.Instruction, later: list[dis.Instruction]) -> dis.Positions | None:
    """Returns the place of the smallest expression that begins with a name, such as `name(x)` in `name(x).y`."""
    if not (name := load.positions) or name.col_offset is None:
        return None
    places = (instruction.positions for instruction in later if instruction.positions != name)
    start = name.lineno, name.col_offset
    return next((place for place in places if place and (place.lineno, place.col_offset) == start), None)


def _has_loss_and_logits(value: object) -> bool:
    if not isinstance(value, type) or not dataclasses.is_dataclass(value):
        return False
    is_plain = not hasattr(value, "__post_init__") or _is_known(value.__post_init__)
    return is_plain and {"loss", "logits"} <= {field.name for field in dataclasses.fields(value)}


def _is_known(function: object) -> bool:
    """Looks at the function's globals, since a decorator copies `__module__` from what it wraps."""
    return getattr(function, "__globals__", {}).get("__name__", "").partition(".")[0] in _KNOWN_PACKAGES


def _output_without_logits(output_class: Any, /, *args: Any, **fields: Any) -> Any:
    if "logits" in fields and fields.get("loss") is not None:
        fields["logits"] = None
    return output_class(*args, **fields)
