"""The operator that stands for a fused region, and its way into Inductor's wrapper."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch

from ...compat import lowering, shapes
from ...ir import codec
from ...ir.sizes import Size
from ...runtime.spec import Spec
from ..graph.symbols import graph_expression
from .library import LIBRARY

# One region of each graph carries the findings of all, which are noted when it runs.
LIBRARY.define('region(str spec, Tensor[] inputs, str findings="") -> Tensor[]')
REGION = torch.ops.mma.region.default


@lru_cache(maxsize=1024)
def _parse(spec: str) -> Spec:
    return codec.loads(Spec, spec)


def _expressions(sizes: Sequence[Size]) -> list[Size]:
    return [graph_expression(size) for size in sizes]


def _device(inputs: Sequence[torch.device]) -> torch.device:
    """Scalars may be on the host."""
    return next((device for device in inputs if device.type != "cpu"), inputs[0])


def _fake(spec: str, inputs: list[torch.Tensor], findings: str = "") -> list[torch.Tensor]:
    def sizes(each: Sequence[Size]) -> list[Any]:
        return [shapes.symint(size, inputs) for size in _expressions(each)]

    device = _device([tensor.device for tensor in inputs])
    outputs = _parse(spec).region.outputs
    return [torch.empty_strided(sizes(o.shape), sizes(o.strides), dtype=o.dtype.torch, device=device) for o in outputs]


def _lower(spec: str, inputs: list[Any], findings: str = "") -> list[Any]:
    region = _parse(spec).region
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
        [lowering.Layout(o.dtype.torch, _expressions(o.shape), _expressions(o.strides)) for o in region.outputs],
        _device([x.get_device() for x in inputs]),
    )


torch.library.register_fake(REGION, _fake, lib=LIBRARY)
lowering.register(REGION, _lower)
