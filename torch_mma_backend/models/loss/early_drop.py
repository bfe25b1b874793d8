"""Copies a model's `forward` so that the function which computes the logits doesn't return them.

Dropping them in a wrapper is enough only while the step is one graph. After a graph break in the layers, as with LoRA
under gradient checkpointing, Dynamo compiles the rest of the model's own function as a graph of its own:

    logits = self.lm_head(hidden_states)
    loss = self.loss_function(logits, labels)
    return CausalLMOutputWithPast(loss=loss, logits=logits)

That graph would return the logits. In the copy, the last line calls a function that leaves them out.
"""

import dataclasses
import dis
from collections.abc import Callable
from functools import partial, update_wrapper
from types import CellType, CodeType, FunctionType
from typing import Any


def dropping_logits(function: Callable[..., Any]) -> Callable[..., Any]:
    """Returns a copy of a function and its decorators. One that builds no output with a loss works as it did."""
    if not isinstance(function, FunctionType):
        return function
    code = function.__code__
    closure = function.__closure__
    if (decorated := getattr(function, "__wrapped__", None)) is None:
        code = _with_other_outputs(code, function.__globals__)
    elif closure:
        replacement = CellType(dropping_logits(decorated))
        closure = tuple(replacement if cell == CellType(decorated) else cell for cell in closure)
    copy = FunctionType(code, function.__globals__, function.__name__, function.__defaults__, closure)
    copy.__kwdefaults__ = function.__kwdefaults__
    return update_wrapper(copy, function)


def _with_other_outputs(code: CodeType, namespace: dict[str, Any]) -> CodeType:
    """Returns the code with a new name for each output class that it calls, and adds those names to its module."""
    loads = [instruction for instruction in dis.get_instructions(code) if instruction.opname == "LOAD_GLOBAL"]
    not_called = {load.argval for load in loads if not (load.arg or 0) & 1}  # the lowest bit prepares a call
    renamed = {}
    for name in {load.argval for load in loads} - not_called:
        if _has_loss_and_logits(output_class := namespace.get(name)):
            renamed[name] = f"_mma_loss_only_{name}"
            namespace[renamed[name]] = partial(_output_without_logits, output_class)
    return code.replace(co_names=tuple(renamed.get(name, name) for name in code.co_names))


def _has_loss_and_logits(value: object) -> bool:
    is_dataclass = isinstance(value, type) and dataclasses.is_dataclass(value)
    return is_dataclass and {"loss", "logits"} <= {field.name for field in dataclasses.fields(value)}  # type: ignore[arg-type]


def _output_without_logits(output_class: Any, /, *args: Any, **fields: Any) -> Any:
    if "logits" in fields and fields.get("loss") is not None:
        fields["logits"] = None
    return output_class(*args, **fields)
