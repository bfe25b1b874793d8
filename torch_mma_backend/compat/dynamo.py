"""Tracing a program for a report, without disturbing the real compilations of the same process."""

import itertools
import types
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any
from unittest import mock

import torch
from torch._dynamo import config as dynamo_config
from torch._dynamo import eval_frame, register_backend, reset_code_caches
from torch._dynamo.eval_frame import OptimizedModule, innermost_fn
from torch._dynamo.symbolic_convert import TensorifyState
from torch._dynamo.utils import counters
from torch._functorch import config as autograd_config
from torch._inductor import config as inductor_config
from torch._inductor.compile_fx import fake_tensor_prop
from torch._inductor.fx_passes.post_grad import reorder_for_locality, view_to_reshape
from torch._inductor.virtualized import V
from torch.fx import Graph, GraphModule

__all__ = ["register_backend"]

_counter = itertools.count()


def reset_with_torch(backend: Any) -> None:
    """Have the next `torch.compiler.reset()` call `backend.reset()`, as it does for the backends that were used."""
    eval_frame.cached_backends.setdefault(id(backend), backend)


def forget_compiled_code() -> None:
    """Have every compiled function traced again at its next call. Inductor's caches on disk stay."""
    reset_code_caches()


def fresh_copy(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return the same function with new code, for which Dynamo has no graphs and remembers no sizes."""
    name = f"{function.__name__}_{next(_counter)}"
    code = function.__code__.replace(co_name=name)
    return types.FunctionType(code, function.__globals__, name, function.__defaults__, function.__closure__)


@contextmanager
def uncached() -> Iterator[None]:
    """Turn the caches off, since a hit would skip the passes that make the report."""
    with (
        autograd_config.patch(enable_autograd_cache=False, enable_remote_autograd_cache=False),
        inductor_config.patch(freezing_discard_parameters=False),
        dynamo_config.patch(recompile_limit=dynamo_config.accumulated_recompile_limit),
    ):
        yield


def backward_at_once(is_wanted: bool) -> AbstractContextManager[Any]:
    """Have a backward graph compiled with its forward if that is wanted, and not when it is first called."""
    return autograd_config.patch(force_non_lazy_backward_lowering=is_wanted)


def constant_floats(symbols: Iterable[str] = ()) -> AbstractContextManager[Any]:
    """Set which symbols Dynamo knows to be floats that must be constants, in place of those of earlier traces.

    Under `dynamic=True` a float, such as a norm's eps, starts as an input. If AOTAutograd finds one that can't be
    and is not listed, it lists it and raises an error, on which Dynamo traces the frame again.
    """
    return mock.patch.object(TensorifyState, "force_specializations", set(symbols))


def breaks_so_far() -> int:
    """Count this process's graph breaks. One before a frame's first operator ends no graph, and shows only here."""
    return sum(counters["graph_break"].values())


def ends_in_break(gm: GraphModule) -> bool:
    return bool(getattr(getattr(gm, "compile_subgraph_reason", None), "graph_break", False))


def copied(gm: GraphModule) -> GraphModule:
    """Return a graph that can be changed freely, and that shares the original's tensors."""
    graph = Graph()
    graph.output(graph.graph_copy(gm.graph, {}))
    copy = GraphModule(gm, graph)
    copy.meta.update(gm.meta)
    for name, child in list(copy.named_children()):
        if isinstance(child, GraphModule):
            setattr(copy, name, copied(child))
    return copy


def passes_only(gm: GraphModule, inputs: Any, is_inference: bool = False, **unused: Any) -> Any:
    """Stand in for Inductor's code generation: run the custom pass on a copy, and leave the graph to eager."""
    copy = copied(gm)
    view_to_reshape(copy)
    with torch.no_grad():
        mode = fake_tensor_prop(copy, inputs)
    if is_inference and inductor_config.reorder_for_locality:
        reorder_for_locality(copy.graph)
    with V.set_fake_mode(mode):
        for module in [child for child in copy.modules() if isinstance(child, GraphModule)][::-1]:
            inductor_config.post_grad_custom_pre_pass(module.graph)  # type: ignore[misc,operator]

    def run(args: list[Any]) -> Any:
        return torch.fx.Interpreter(gm).boxed_run(args)

    run._boxed_call = True  # type: ignore[attr-defined]
    return run


def uncompiled(fn: Any) -> Any:
    """Return what `torch.compile` was given, if `fn` is its result."""
    return fn._orig_mod if isinstance(fn, OptimizedModule) else innermost_fn(fn)
