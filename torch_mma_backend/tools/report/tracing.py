"""Gets a program's graphs from Dynamo, without running it where that can be helped."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch.fx import GraphModule

from ...compat import dynamo
from ...errors import OptionError
from ...options import Options
from ...targets import TARGETS, Target, from_device, lookup

OnGraph = Callable[[GraphModule, Sequence[Any]], Callable[..., object]]


class _Traced(Exception):
    """The whole program was one graph, so there is no need to run it."""


def resolve_target(options: Options) -> Target:
    """Returns the named target, or else that of the current GPU."""
    if options.target:
        return lookup(options.target)
    if torch.cuda.is_available() and (found := from_device(torch.cuda.get_device_properties())):
        return found
    raise OptionError(f"There is no GPU here that we know, so name a target: one of {', '.join(TARGETS)}.")


def trace(
    fn: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], dynamic: bool | None, on_graph: OnGraph
) -> bool:
    """Hands each graph to `on_graph`, and its arguments to what that returns, each time that the program calls it.

    Returns whether there were graph breaks. If so, the program has run once, eagerly, to reach its later graphs.
    """
    broken: list[bool] = []

    def backend(gm: GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        broken.append(dynamo.ends_in_break(gm))
        eager = dynamo.copied(gm)
        on_call = on_graph(gm, inputs)

        def run(*args: Any) -> Any:
            on_call(*args)
            if not any(broken):
                raise _Traced
            return eager(*args)

        return run

    def entry(*args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            broken.append(True)
        return inner(*args, **kwargs)

    inner = dynamo.uncompiled(fn)
    with dynamo.uncached(), torch.random.fork_rng(devices=[]), suppress(_Traced):
        torch.compile(dynamo.fresh_copy(entry), backend=backend, dynamic=dynamic)(*args, **kwargs)
    return any(broken)
