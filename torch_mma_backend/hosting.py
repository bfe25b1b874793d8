"""Our passes in compilations that someone else starts, such as Trainer, `generate()` or a server."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph, GraphModule

from .backend import backend, read_options, read_settings, with_our_passes
from .compat import dynamo, inductor, require_triton
from .options import Options
from .passes.report import remember
from .passes.settings import Settings
from .targets import from_device


def inductor_options(options: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """Return settings that add our passes to `torch.compile(options=...)`, `compile_fx` or `standalone_compile`.

    `options` are those of `backend="mma"`. Passes that they or Inductor's config hold now run before ours.
    """
    ours, patches = read_options(options)
    return with_our_passes(ours, patches, _Hosted(ours), remember)


@dataclass(frozen=True)
class _Hosted:
    """Reads the context from inside Inductor, at each use. Hosts copy and pickle it, so it holds no state."""

    options: Options

    def for_graph(self, graph: Graph) -> Settings | None:
        dynamo.reset_with_torch(backend)
        targets = backend.targets_or_notice(inductor.devices_in_graph(graph), self.options, {})
        if not targets:
            return None
        return read_settings(self.options, {}, targets, inductor.static_inputs(graph), inductor.is_freezing(graph))

    def key(self) -> str:
        """Return a key that covers every GPU, since Inductor doesn't say which graph it is for."""
        dynamo.reset_with_torch(backend)
        if inductor.needs_native_wrapper({}):
            backend.targets_or_notice([], self.options, {})  # on a cache hit, no pass runs to say so
        gpus = [torch.device("cuda", i) for i in range(torch.cuda.device_count())]
        targets = {gpu: found for gpu in gpus if (found := from_device(torch.cuda.get_device_properties(gpu)))}
        return f"hosted {read_settings(self.options, {}, targets).key()}"


class Enabled(AbstractContextManager["Enabled"]):
    """The result of `enable`. Leave its `with` block, or call `disable`, to undo it."""

    def __init__(self, options: Options, patches: Mapping[str, Any]) -> None:
        self._options, self._patches = options, patches

    def _compile(self, gm: GraphModule, inputs: Sequence[Any], patches: Mapping[str, Any], **kwargs: Any) -> Any:
        dynamo.reset_with_torch(backend)
        return backend.compile(gm, inputs, self._options, {**self._patches, **patches}, **kwargs)

    def disable(self) -> None:
        if inductor.stop_diverting(self._compile):
            dynamo.forget_compiled_code()

    def __exit__(self, *exception: object) -> None:
        self.disable()


def enable(options: Mapping[str, Any] | None = None) -> Enabled:
    """Add our passes to every Inductor compilation in the process, on any thread, as `backend="mma"` would.

    What Dynamo has compiled is dropped, now and when this is undone, so that the next call follows the change.
    """
    require_triton()
    enabled = Enabled(*read_options(options))
    inductor.divert(enabled._compile)
    dynamo.forget_compiled_code()
    return enabled
