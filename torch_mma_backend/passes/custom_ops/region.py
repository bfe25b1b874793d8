"""The operator that stands for a fused region, and its way into Inductor's wrapper."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch.fx import Node

from ...compat import lowering, shapes
from ...ir import codec
from ...ir.sizes import Size
from ...runtime.spec import Spec
from ..graph.symbols import graph_expression
from .library import LIBRARY

# One region of each graph carries the findings of all, which are noted when it runs.
# Each mutated output starts as a copy of a tensor in `overwritten`. Inductor turns `region` into `region_`, which
# makes no copies, wherever it would turn `index_put` into `index_put_`.
LIBRARY.define('region(str spec, Tensor[] inputs, Tensor[] overwritten, str findings="") -> Tensor[]')
LIBRARY.define('region_(str spec, Tensor[] inputs, Tensor(a!)[] overwritten, str findings="") -> Tensor[]')
REGION, _IN_PLACE = torch.ops.mma.region.default, torch.ops.mma.region_.default


@lru_cache(maxsize=1024)
def _parse(spec: str) -> Spec:
    return codec.loads(Spec, spec)


def _expressions(sizes: Sequence[Size]) -> list[Size]:
    return [graph_expression(size) for size in sizes]


def _device(inputs: Sequence[torch.device]) -> torch.device:
    """Scalars may be on the host."""
    return next((device for device in inputs if device.type != "cpu"), inputs[0])


def _fake(
    spec: str, inputs: list[torch.Tensor], overwritten: list[torch.Tensor], findings: str = ""
) -> list[torch.Tensor]:
    def sizes(each: Sequence[Size]) -> list[Any]:
        return [shapes.symint(size, [*inputs, *overwritten]) for size in _expressions(each)]

    device = _device([tensor.device for tensor in inputs])
    outputs = _parse(spec).region.outputs
    return [torch.empty_strided(sizes(o.shape), sizes(o.strides), dtype=o.dtype.torch, device=device) for o in outputs]


def _lower(spec: str, inputs: list[Any], overwritten: list[Any], findings: str = "") -> list[Any]:
    return _lower_in_place(spec, inputs, [lowering.copy_of(each) for each in overwritten], findings)


def _lower_in_place(spec: str, inputs: list[Any], overwritten: list[Any], findings: str = "") -> list[Any]:
    region, existing = _parse(spec).region, iter(overwritten)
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
            lowering.Output(
                o.dtype.torch, _expressions(o.shape), _expressions(o.strides), next(existing) if o.mutated else None
            )
            for o in region.outputs
        ],
        _device([x.get_device() for x in inputs]),
    )


def _may_be_in_place(node: Node) -> bool:
    """Not if a tile could read, through another argument, what an earlier tile has overwritten."""
    tensors: Any = torch.fx.map_arg(node.args[1:3], lambda each: each.meta["val"])
    inputs, overwritten = tensors
    return bool(overwritten) and not any(shapes.share_storage(a, b) for a in inputs for b in overwritten)


torch.library.register_fake(REGION, _fake, lib=LIBRARY)
torch.library.register_fake(_IN_PLACE, _fake, lib=LIBRARY)
lowering.register(REGION, _lower)
lowering.register(_IN_PLACE, _lower_in_place)
lowering.register_in_place(REGION, _IN_PLACE, 2, _may_be_in_place)
