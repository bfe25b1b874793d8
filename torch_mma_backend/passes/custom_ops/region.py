"""The operator that stands for a fused region, and its way into Inductor's wrapper."""

import logging
from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any

import torch
from torch.fx import Node

from ...compat import lowering, shapes
from ...ir import codec
from ...ir.sizes import Size
from ...runtime.spec import Spec
from ..graph.effects import Effects
from ..graph.symbols import graph_expression
from .final import is_still_proven
from .library import LIBRARY

log = logging.getLogger(__name__)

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
    """Scalars may be on the host."""
    return next((device for device in inputs if device.type != "cpu"), inputs[0])


def _fake(
    spec: str, inputs: list[torch.Tensor], overwritten: list[torch.Tensor | None], findings: str = ""
) -> list[torch.Tensor]:
    def sizes(each: Sequence[Size]) -> list[Any]:
        return [shapes.symint(size, inputs) for size in _expressions(each)]

    device = _device([tensor.device for tensor in inputs])
    outputs = _parse(spec).region.outputs
    return [torch.empty_strided(sizes(o.shape), sizes(o.strides), dtype=o.dtype.torch, device=device) for o in outputs]


def _lower(spec: str, inputs: list[Any], overwritten: list[Any], findings: str = "") -> list[Any]:
    region = _parse(spec).region
    existing = [
        x if x is None or is_still_proven(partial(_may_overwrite, i)) else lowering.copy_of(x)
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
    arguments: Any = node.args
    inputs, overwritten = arguments[1:3]
    others = [each for each in (*inputs, *overwritten[:output], *overwritten[output + 1 :]) if each is not None]
    is_apart = not any(effects.shares_memory(each, overwritten[output]) for each in others)
    if not (is_proven := is_apart and effects.may_overwrite(overwritten[output], node, {node})):
        log.info("%s is copied before %s writes it, as its old values are still read", overwritten[output], node)
    return is_proven


torch.library.register_fake(REGION, _fake, lib=LIBRARY)
lowering.register(REGION, _lower)
