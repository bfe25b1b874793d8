"""The operator that views a stretch of a tensor's storage as a vector. It takes no kernel."""

from dataclasses import dataclass
from typing import Any

import torch

from ...compat import lowering, shapes
from ...ir import codec
from ...ir.sizes import Size
from ..graph.symbols import graph_expression
from .library import LIBRARY

LIBRARY.define("window(Tensor(a) tensor, str window) -> Tensor(a)")
WINDOW = torch.ops.mma.window.default


@dataclass(frozen=True)
class Window:
    """`length` elements from `start`, of a tensor that has this shape and these strides."""

    shape: tuple[Size, ...]
    strides: tuple[Size, ...]
    start: Size
    length: Size


def _fake(tensor: torch.Tensor, window: str) -> torch.Tensor:
    found = codec.loads(Window, window)
    start, length = (shapes.symint(graph_expression(size), [tensor]) for size in (found.start, found.length))
    return tensor.as_strided([length], [1], tensor.storage_offset() + start)


def _lower(tensor: Any, window: str) -> Any:
    found = codec.loads(Window, window)
    start, length, *strides = map(graph_expression, (found.start, found.length, *found.strides))
    return lowering.stretch_of(tensor, strides, start, length)


torch.library.register_fake(WINDOW, _fake, lib=LIBRARY)
lowering.register(WINDOW, _lower)
