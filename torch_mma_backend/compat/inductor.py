"""Calling Inductor with passes of our own."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch._inductor import compile_fx as fx_compiler
from torch._inductor import config, list_mode_options
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch._inductor.decomposition import select_decomp_table
from torch.fx import Graph, GraphModule

from ..errors import OptionError, unknown

GraphPass = Callable[[Graph], None]

NATIVE_WRAPPER = "a C++ or FX wrapper can't call our launcher"
PYTHON_WRAPPER = {"cpp_wrapper": False, "fx_wrapper": False}


class Chain(CustomGraphPass):
    """The passes that the user set, then ours."""

    def __init__(self, theirs: Any, ours: GraphPass, key: str) -> None:
        self.theirs = list(theirs) if isinstance(theirs, list | tuple) else [theirs] if theirs else []
        self.ours, self.key = ours, key

    def __call__(self, graph: Graph) -> None:
        for each in self.theirs:
            if any(base.__name__ == "CustomInferenceAwareGraphPass" for base in type(each).__mro__):
                each(graph, is_inference=_is_inference(graph))
            else:
                each(graph)
        self.ours(graph)

    def uuid(self) -> Any:
        """None turns Inductor's caches off, as a user's pass with no uuid would by itself."""
        keys = [each.uuid() if isinstance(each, CustomGraphPass) else None for each in self.theirs]
        return (self.key, *keys) if all(keys) else None


def _is_inference(graph: Graph) -> bool:
    context = torch._guards.TracingContext.try_get()
    return bool(context and context.aot_graph_name and "inference" in context.aot_graph_name)


def patches_for(mode: str | None, options: Mapping[str, Any], our_keys: Sequence[str]) -> dict[str, Any]:
    """Inductor's configuration for a mode and options, checked as Inductor checks them."""
    modes = list_mode_options()
    if mode is not None and mode not in modes:
        raise unknown("mode", mode, modes)
    patches = dict(modes[mode]) if mode else {}
    known = config.get_config_copy()
    for key, value in options.items():
        name = str(key).replace("-", "_")
        if name not in known:
            raise unknown("option", key, [*our_keys, *known], listed=False)
        kind = config.get_type(name)  # type: ignore[attr-defined]
        if isinstance(kind, type) and not isinstance(value, kind):
            raise OptionError(f"The option {key} must be a {kind.__name__}, not {value!r}.")
        patches[name] = value
    return patches


def setting(patches: Mapping[str, Any], name: str) -> Any:
    """The value that an Inductor option will have under `patches`."""
    return patches[name] if name in patches else functools.reduce(getattr, name.split("."), config)


def needs_native_wrapper(patches: Mapping[str, Any]) -> bool:
    return bool(setting(patches, "cpp_wrapper") or setting(patches, "fx_wrapper"))


def freezes(gm: GraphModule, patches: Mapping[str, Any]) -> bool:
    """Only the parameters that Dynamo left in the graph are folded, and it heeds the global switch alone."""
    return (
        bool(setting(patches, "freezing")) and not torch.is_grad_enabled() and bool([*gm.parameters(), *gm.buffers()])
    )


def decompositions(patches: Mapping[str, Any]) -> dict[Any, Callable[..., Any]]:
    with config.patch(dict(patches)):
        return dict(select_decomp_table())


class Decompositions(dict[Any, Callable[..., Any]]):
    """Inductor pickles a table into its cache key, and caches nothing if it can't. Our passes' key covers ours."""

    def __reduce__(self) -> tuple[Any, ...]:
        return select_decomp_table, ()


def compile_graph(gm: GraphModule, inputs: Sequence[Any], patches: Mapping[str, Any], **kwargs: Any) -> Any:
    return fx_compiler.compile_fx(gm, inputs, config_patches=dict(patches), **kwargs)


def reset_cuda_graphs() -> None:
    from torch._inductor.cudagraph_trees import reset_cudagraph_trees

    reset_cudagraph_trees()


def is_static_input(value: object) -> bool:
    """Whether a graph's input is a parameter or a buffer, which Dynamo marks as having a static address."""
    return isinstance(value, torch.nn.Parameter) or getattr(value, "_dynamo_static_input_type", None) is not None
