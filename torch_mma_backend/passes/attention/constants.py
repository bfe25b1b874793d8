"""Works out the numbers that a program spells as tensors, such as `torch.tensor(-inf)` and `np.sqrt(64)`.

As constants of the scores they need no argument, and the kernel can tell from them which tiles a mask excludes.
"""

from typing import Any

import torch
from torch.fx import Node

from ...compat import shapes
from ..fuse.translate import can_translate
from ..graph.nodes import aten_name, constant_of, dtype_of, fake, positional

_MAX_DEPTH = 6  # of the operators that make one number
_COPIES = ("lift_fresh_copy", "device_put")


def number_in(node: Node) -> bool | int | float | None:
    """Return the one element of a tensor, if the graph alone determines it."""
    with shapes.not_faking():
        value = _evaluated(node, _MAX_DEPTH)
        return None if value is None else value.item()


def _evaluated(node: Node, depth: int) -> Any:
    """Return a static size as a number, a tensor of one element as eager computes it on the CPU, or else None."""
    traced = fake(node)
    if isinstance(traced, torch.SymFloat):
        return shapes.static_float(traced)
    if isinstance(traced, torch.SymInt):
        return int(term) if (term := shapes.expression(traced)).is_Integer else None
    if depth == 0 or dtype_of(node) is None or not all(isinstance(size, int) and size == 1 for size in traced.shape):
        return None
    if (constant := constant_of(node)) is not None:
        return constant.cpu()
    if aten_name(node) in _COPIES:
        return _evaluated(positional(node)[0], depth - 1)
    if not can_translate(node):
        return None
    values = {source: _evaluated(source, depth - 1) for source in node.all_input_nodes}
    if any(value is None for value in values.values()):
        return None
    args, kwargs = torch.fx.map_arg((node.args, node.kwargs), values.__getitem__)
    on_host = {"device": torch.device("cpu")} if "device" in kwargs else {}
    operator: Any = node.target
    return operator(*args, **{**kwargs, **on_host})
