"""`compare`: what a program launches, moves and holds under our backend, beside plain Inductor."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from ..compat import inductor, require_triton
from ..errors import OptionError
from ..options import KEYS, split_options, with_target
from .comparison import Comparison
from .counts import DryRun
from .tracing import resolve_target, trace


def compare(
    fn: Callable[..., Any],
    *args: Any,
    target: str | None = None,
    options: Mapping[str, Any] | None = None,
    backward: bool = False,
    **kwargs: Any,
) -> Comparison:
    """Launches, bytes and peak memory of `fn(*args, **kwargs)` on `target`, ours beside Inductor's.

    They are counted in the wrappers that Inductor writes for a GPU, so meta or CPU tensors will do. Without
    `backward` it is inference. With it, it is the forward and the backward pass of a training step.
    """
    require_triton()
    ours, theirs = split_options(with_target(options, target))
    chosen, patches = resolve_target(ours), inductor.patches_for(None, theirs, KEYS)
    sides = DryRun(chosen, patches, ours), DryRun(chosen, patches, None)

    def on_graph(gm: GraphModule, inputs: Sequence[Any]) -> Callable[..., object]:
        calls = [side.compile(gm, inputs) for side in sides]
        return lambda *args: [call(*args) for call in calls]

    with torch.inference_mode(False), torch.set_grad_enabled(backward):
        broken = trace(fn, args, kwargs, False, on_graph)
        found = [side.backward() for side in sides]
        if backward and not all(found):
            raise OptionError("backward=True needs a result that requires a gradient, and this program has none.")
    return Comparison(chosen.name, sides[0].counts, sides[1].counts, backward=backward, graph_breaks=broken)
