"""Calling Inductor with passes of our own."""

import functools
import inspect
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from types import ModuleType
from typing import Any

import torch
from torch._inductor import compile_fx as fx_compiler
from torch._inductor import config, list_mode_options
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch._inductor.decomposition import select_decomp_table
from torch.fx import Graph, GraphModule

from ..errors import OptionError, unknown
from .graph import input_index

GraphPass = Callable[[Graph], None]

NATIVE_WRAPPER = "a C++ or FX wrapper can't call our launcher"
PYTHON_WRAPPER = {"cpp_wrapper": False, "fx_wrapper": False}
HOOKS = "joint_custom_pre_pass", "joint_custom_post_pass", "post_grad_custom_pre_pass"


class PassSequence(CustomGraphPass):
    """Runs the user's passes and then ours. An earlier sequence among the user's loses ours, so they run once."""

    def __init__(self, theirs: Any, ours: GraphPass | None, key: Callable[[], str]) -> None:
        self.theirs: list[Any] = [
            inner for step in _listed(theirs) for inner in (step.theirs if isinstance(step, PassSequence) else [step])
        ]
        self.ours, self.key = ours, key

    def __call__(self, graph: Graph) -> None:
        for step in self.theirs:
            if any(base.__name__ == "CustomInferenceAwareGraphPass" for base in type(step).__mro__):
                step(graph, is_inference=_is_inference(graph))
            else:
                step(graph)
        if self.ours:
            self.ours(graph)

    def uuid(self) -> Any:
        """Return the cache key. None turns Inductor's caches off, as a user's pass with no uuid would by itself."""
        keys = [step.uuid() if isinstance(step, CustomGraphPass) else None for step in self.theirs]
        return (self.key(), *keys) if all(keys) else None


def _listed(passes: Any) -> list[Any]:
    return list(passes) if isinstance(passes, list | tuple) else [passes] if passes else []


def has_our_passes(hook: Any) -> bool:
    return any(isinstance(step, PassSequence) and step.ours for step in _listed(hook))


def without_our_passes(patches: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings for plain Inductor, even where the global config has our passes."""
    hooks = {name: setting(patches, name) for name in HOOKS}
    return {**patches, **{name: PassSequence(hook, None, str) for name, hook in hooks.items() if has_our_passes(hook)}}


def _is_inference(graph: Graph) -> bool:
    context = torch._guards.TracingContext.try_get()
    return bool(context and context.aot_graph_name and "inference" in context.aot_graph_name)


def patches_for(mode: str | None, options: Mapping[str, Any], our_keys: Sequence[str]) -> dict[str, Any]:
    """Return Inductor's configuration for a mode and options, checked as Inductor checks them."""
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
    """Return the value that an Inductor option will have under `patches`."""
    return patches[name] if name in patches else functools.reduce(getattr, name.split("."), config)


def needs_native_wrapper(patches: Mapping[str, Any]) -> bool:
    return any(setting(patches, name) for name in PYTHON_WRAPPER)


def freezes(gm: GraphModule, patches: Mapping[str, Any]) -> bool:
    """Whether Inductor will fold parameters: those that Dynamo, heeding the global switch, left in the graph."""
    return bool(setting(patches, "freezing") and not torch.is_grad_enabled() and [*gm.parameters(), *gm.buffers()])


def decompositions(patches: Mapping[str, Any]) -> dict[Any, Callable[..., Any]]:
    with config.patch(dict(patches)):
        return dict(select_decomp_table())


class Decompositions(dict[Any, Callable[..., Any]]):
    """Inductor pickles a table into its cache key, and caches nothing if it can't. Our passes' key covers ours."""

    def __reduce__(self) -> tuple[Any, ...]:
        return select_decomp_table, ()


def compile_graph(gm: GraphModule, inputs: Sequence[Any], patches: Mapping[str, Any], **kwargs: Any) -> Any:
    """Call Inductor itself with these settings, even while it is diverted."""
    token = _inside.set(True)
    try:
        return fx_compiler.compile_fx(gm, inputs, config_patches=dict(patches), **kwargs)
    finally:
        _inside.reset(token)


_compile_fx = fx_compiler.compile_fx
_inside = ContextVar("inside Inductor", default=False)  # `compile_fx` calls itself
_diversions: list[Callable[..., Any]] = []
_diverting = threading.Lock()  # `compile_fx` is rebound exactly while there are diversions


def divert(compile: Callable[..., Any]) -> None:
    """Send every call of `compile_fx` to `compile(gm, inputs, patches, **kwargs)`. The latest diversion wins.

    Setting Inductor's global config wouldn't do. That is for one thread, a host's own pass would replace ours, and
    it has no say in the decompositions.
    """
    with _diverting:
        _diversions.append(compile)
        if len(_diversions) == 1:
            _rebind(_compile_fx, _diverted)


def stop_diverting(compile: Callable[..., Any]) -> bool:
    """Undo a diversion, and return False if that has been done already."""
    with _diverting:
        if compile not in _diversions:
            return False
        _diversions.remove(compile)
        if not _diversions:
            _rebind(_diverted, _compile_fx)
        return True


def _rebind(old: Callable[..., Any], new: Callable[..., Any]) -> None:
    """Replace `compile_fx` in Inductor's module, and in each module that has imported the name from it."""
    for module in list(sys.modules.values()):
        names = object.__getattribute__(module, "__dict__") if isinstance(module, ModuleType) else {}
        if names.get("compile_fx") is old:
            names["compile_fx"] = new


@functools.wraps(_compile_fx)
def _diverted(*args: Any, **kwargs: Any) -> Any:
    latest = _diversions[-1:]  # another thread may take it away
    if _inside.get() or not latest:
        return _compile_fx(*args, **kwargs)
    named = dict(inspect.signature(_compile_fx).bind(*args, **kwargs).arguments)
    gm = named.pop("model_")
    inputs = named.pop("example_inputs_")
    patches = named.pop("config_patches", None) or {}
    # A call that brings our passes itself has chosen its own options for them.
    brings_ours = has_our_passes(patches.get(HOOKS[-1]))
    compile = compile_graph if brings_ours or not isinstance(gm, GraphModule) else latest[0]
    return compile(gm, inputs, patches, **named)


def reset_cuda_graphs() -> None:
    from torch._inductor.cudagraph_trees import reset_cudagraph_trees

    reset_cudagraph_trees()


def is_static_input(value: object) -> bool:
    """Whether a graph's input is a parameter or a buffer, which Dynamo marks as having a static address."""
    return isinstance(value, torch.nn.Parameter) or getattr(value, "_dynamo_static_input_type", None) is not None


def static_inputs(graph: Graph) -> frozenset[int]:
    """Return which of Dynamo's inputs have a static address. Call it from a pass on the joint graph."""
    metadata = getattr(torch._guards.TracingContext.try_get(), "fw_metadata", None)
    static = set(metadata.static_input_indices if metadata else ())
    found = (input_index(node) for i, node in enumerate(graph.find_nodes(op="placeholder")) if i in static)
    return frozenset(index for index in found if index is not None and index >= 0)


def is_freezing(graph: Graph) -> bool:
    """Whether Inductor is about to fold the graph's parameters. Call it from a pass on the joint graph."""
    set_aside = any(input_index(node) is None for node in graph.find_nodes(op="placeholder"))
    return bool(config.freezing) and not torch.is_grad_enabled() and set_aside


def devices_in(values: Sequence[Any]) -> list[torch.device]:
    return list(dict.fromkeys(value.device for value in values if isinstance(value, torch.Tensor)))


def devices_in_graph(graph: Graph) -> list[torch.device]:
    """Return the devices of a graph from Dynamo or from AOTAutograd."""
    return devices_in([node.meta.get("example_value", node.meta.get("val")) for node in graph.nodes])
