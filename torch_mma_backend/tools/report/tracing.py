"""Gets a program's graphs from Dynamo, without running it where that can be helped."""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from types import SimpleNamespace
from typing import Any

import torch
from torch.fx import GraphModule

from ...compat import dynamo
from ...compat.dispatch import named_tensors
from ...compat.stand_in import device_properties
from ...compat.traced import MetaTensorFound, meta_tensors_as_gpus, on_meta_tensors, stopping_at_meta_tensors
from ...errors import OptionError
from ...options import Options
from ...targets import TARGETS, Target, from_device, lookup
from ..measure import Step

OnGraph = Callable[[GraphModule, Sequence[Any]], Callable[..., object]]
_AMD_AS = 90  # a CUDA build of Inductor writes no ROCm wrapper, so an AMD chip poses as sm_90 with its own CUs


class _Traced(Exception):
    """The whole program was one graph, so there is no need to run it."""


def resolve_target(options: Options) -> Target:
    """Returns the named target, or else that of the current GPU."""
    if options.target:
        return lookup(options.target)
    if torch.cuda.is_available() and (found := from_device(torch.cuda.get_device_properties())):
        return found
    raise OptionError(f"There is no GPU here that we know, so name a target: one of {', '.join(TARGETS)}.")


def target_for(step: Step, options: Options) -> tuple[Target, bool]:
    """Returns the target, and whether the step's tensors are on it. Such a GPU's own figures then decide the plan."""
    weights = list(step.fn.parameters()) if isinstance(step.fn, torch.nn.Module) else []
    tensors = named_tensors([step.args, step.kwargs, weights], "").values()
    gpu = next((from_device(torch.cuda.get_device_properties(x.device)) for x in tensors if x.is_cuda), None)
    if gpu and (not options.target or lookup(options.target).arch is gpu.arch):
        return gpu, True
    return resolve_target(options), False


def properties_of(target: Target) -> SimpleNamespace:
    """Returns what the GPU that stands in for a target says of itself."""
    capability = int(target.name.removeprefix("sm_")) if target.arch.vendor == "nvidia" else _AMD_AS
    sizes = target.units, target.l2_bytes, target.arch.shared_bytes
    return device_properties(target.chip, capability, *sizes, target.bandwidth)


@contextmanager
def _quietly() -> Iterator[None]:
    """Drops the warnings that don't bear on a report. Its stand-in GPU does follow autocast, and it runs no graph."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*Disabling autocast|Dynamo detected a call to a `functools.lru_cache`")
        yield


def trace(
    fn: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    dynamic: bool | None,
    on_graph: OnGraph,
    target: Target = TARGETS["sm_90"],
) -> bool:
    """Hands each graph to `on_graph`, and its arguments to what that returns, each time that the program calls it.

    Meta tensors are traced as those of `target`. Returns whether there were graph breaks. If so, the program has run
    once, eagerly, to reach its later graphs.
    """
    inner = dynamo.uncompiled(fn)

    def attempt(seeing: AbstractContextManager[Any], runnable: Callable[[GraphModule], Callable[..., Any]]) -> bool:
        broken: list[bool] = []
        breaks = dynamo.breaks_so_far()

        def backend(gm: GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
            broken.append(dynamo.ends_in_break(gm) or dynamo.breaks_so_far() > breaks)
            eager = runnable(gm) if any(broken) else None
            on_call = on_graph(gm, inputs)

            def run(*args: Any) -> Any:
                on_call(*args)
                if eager is None:
                    raise _Traced
                return eager(*args)

            return run

        def entry(*args: Any, **kwargs: Any) -> Any:
            if not torch.compiler.is_compiling():
                broken.append(True)
            return inner(*args, **kwargs)

        with (
            dynamo.uncached(),
            dynamo.constant_floats(),
            torch.random.fork_rng(devices=[]),
            _quietly(),
            seeing,
            suppress(_Traced),
        ):
            torch.compile(dynamo.fresh_copy(entry), backend=backend, dynamic=dynamic)(*args, **kwargs)
        return any(broken) or dynamo.breaks_so_far() > breaks

    with suppress(MetaTensorFound):
        return attempt(stopping_at_meta_tensors(), dynamo.copied)
    return attempt(meta_tensors_as_gpus(properties_of(target)), on_meta_tensors)
