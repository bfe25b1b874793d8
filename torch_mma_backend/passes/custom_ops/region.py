"""The operator that stands for a fused region, those that say where its tensors lie, and their lowerings."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import torch
from torch.fx import Graph, Node

from ...compat import lowering, shapes
from ...compat.lowering import concatenate
from ...ir import Size, codec
from ...runtime.spec import Spec
from ..graph.dataflow import Dataflow
from ..graph.effects import Effects
from ..graph.nodes import positional
from ..graph.scope import graph_expression
from ..running import attempt

LIBRARY = torch.library.Library("mma", "DEF")
log = logging.getLogger(__name__)


def _is_still_proven(proof: Callable[[Node, Effects], bool]) -> bool:
    """Apply a proof to the node that Inductor is lowering, in the graph that none of its passes will change again."""
    node = lowering.current_node()
    verdict = attempt("checking a write", lambda: proof(node, lowering.once_for_graph(_effects_of, node.graph)))
    return verdict is True


def _effects_of(graph: Graph) -> Effects:
    return Effects(Dataflow(graph))


# A fused region.
# `overwritten` has an entry for each output. A mutated output starts as that tensor, and is written over it. To
# Inductor's passes the operator is functional all the same, so if one of them moves a reader past it, it takes a copy.
# One region of each graph carries the findings of all, which are noted when it runs.
LIBRARY.define('region(str spec, Tensor[] inputs, Tensor?[] overwritten, str findings="") -> Tensor[]')
REGION = torch.ops.mma.region.default


@lru_cache(maxsize=1024)
def _parse(spec: str) -> Spec:
    return codec.loads(Spec, spec)


def _expressions(sizes: Sequence[Size]) -> list[Size]:
    return [graph_expression(size) for size in sizes]


def _device(inputs: Sequence[torch.device]) -> torch.device:
    """Return the region's device, given those of its inputs, whose scalars may be on the host."""
    return next((device for device in inputs if device.type != "cpu"), inputs[0])


def _region_fake(
    spec: str, inputs: list[torch.Tensor], overwritten: list[torch.Tensor | None], findings: str = ""
) -> list[torch.Tensor]:
    def sizes(ours: Sequence[Size]) -> list[Any]:
        return [shapes.symint(size, inputs) for size in _expressions(ours)]

    device = _device([tensor.device for tensor in inputs])
    outputs = _parse(spec).region.outputs
    return [torch.empty_strided(sizes(o.shape), sizes(o.strides), dtype=o.dtype.torch, device=device) for o in outputs]


def _lower_region(spec: str, inputs: list[Any], overwritten: list[Any], findings: str = "") -> list[Any]:
    region = _parse(spec).region
    existing = [
        x if x is None or _is_still_proven(partial(_may_overwrite, i)) else lowering.copy_of(x)
        for i, x in enumerate(overwritten)
    ]
    call = lowering.Call(
        "mma_region",
        "from torch_mma_backend.runtime import loader as mma_loader",
        f"mma_loader.load({spec!r})",
        _expressions(region.symbols),
        f"mma_loader.note({findings!r})" if findings else "",
    )
    return lowering.call_directly(
        call,
        [(x, _expressions(buffer.strides)) for x, buffer in zip(inputs, region.inputs, strict=True)],
        [
            lowering.Output(o.dtype.torch, _expressions(o.shape), _expressions(o.strides), x)
            for o, x in zip(region.outputs, existing, strict=True)
        ],
        _device([x.get_device() for x in inputs]),
    )


def _may_overwrite(output: int, node: Node, effects: Effects) -> bool:
    """Whether the proof by which the region was formed still holds."""
    inputs, overwritten = positional(node)[1:3]
    others = [tensor for tensor in (*inputs, *overwritten[:output], *overwritten[output + 1 :]) if tensor is not None]
    is_apart = not any(effects.shares_memory(other, overwritten[output]) for other in others)
    if not (is_proven := is_apart and effects.may_overwrite(overwritten[output], node, {node})):
        log.info("%s is copied before %s writes it, as its old values are still read", overwritten[output], node)
    return is_proven


torch.library.register_fake(REGION, _region_fake, lib=LIBRARY)
lowering.register(REGION, _lower_region)


# A copy that is made where the graph says. Inductor neither drops it nor puts it off.
LIBRARY.define("snapshot(Tensor tensor) -> Tensor")
SNAPSHOT = torch.ops.mma.snapshot.default

torch.fx.node.has_side_effect(SNAPSHOT)  # so it stays in the forward pass, even if only the backward pass reads it
LIBRARY.impl(SNAPSHOT, torch.clone, "CompositeExplicitAutograd")
lowering.register(SNAPSHOT, lowering.stored_copy_of)


# A `cat` with pieces that our regions write in their slices.
# The result is dense, with its dimensions in this `order`. The pieces numbered in `placed` have its strides already.
LIBRARY.define("join(Tensor[] pieces, int dim, int[] order, int[] placed, int zeros) -> Tensor")
JOIN = torch.ops.mma.join.default


def _join_fake(pieces: list[torch.Tensor], dim: int, order: list[int], placed: list[int], zeros: int) -> torch.Tensor:
    shape: list[Any] = list(pieces[0].shape)
    shape[dim] = sum(piece.shape[dim] for piece in pieces) + zeros
    return torch.empty_permuted(shape, order, dtype=pieces[0].dtype, device=pieces[0].device)


def _lower_join(pieces: list[Any], dim: int, order: list[int], placed: list[int], zeros: int) -> Any:
    """Inductor computes each piece into its slice, so one that must not live there is copied first."""
    apart = [x if _is_still_proven(partial(_may_lie_in, i)) else lowering.copy_of(x) for i, x in enumerate(pieces)]
    return concatenate(apart, dim, order, placed, zeros)


def _may_lie_in(piece: int, node: Node, effects: Effects) -> bool:
    return effects.may_lie_in(positional(node)[0][piece], node)


torch.library.register_fake(JOIN, _join_fake, lib=LIBRARY)
lowering.register(JOIN, _lower_join)


# A stretch of a tensor's storage, viewed as a vector. It takes no kernel.
LIBRARY.define("window(Tensor(a) tensor, str window) -> Tensor(a)")
WINDOW = torch.ops.mma.window.default


@dataclass(frozen=True)
class Window:
    """A window is `length` elements from `start`, in the storage of a tensor that has this shape and these strides."""

    shape: tuple[Size, ...]
    strides: tuple[Size, ...]
    start: Size
    length: Size


def _window_fake(tensor: torch.Tensor, window: str) -> torch.Tensor:
    found = codec.loads(Window, window)
    start, length = (shapes.symint(graph_expression(size), [tensor]) for size in (found.start, found.length))
    return tensor.as_strided([length], [1], tensor.storage_offset() + start)


def _lower_window(tensor: Any, window: str) -> Any:
    found = codec.loads(Window, window)
    start, length, *strides = map(graph_expression, (found.start, found.length, *found.strides))
    return lowering.window_of(tensor, strides, start, length)


torch.library.register_fake(WINDOW, _window_fake, lib=LIBRARY)
lowering.register(WINDOW, _lower_window)
