"""The copies that a kernel can spare by writing its result where they would: a `cat`, and a write to an input."""

from collections.abc import Set

import torch
from torch.fx import Node

from ...compat import shapes
from ...compat.graph import writes_memory
from .dataflow import Dataflow
from .nodes import RESHAPES, ZERO_PADDED, aten_name, dtype_of, fake, is_data_dependent, our_name, viewed

# Beside the pointwise operators. Others may run in place, as `index_put`, or address the storage, as `as_strided`.
_READERS = {
    "mm", "addmm", "bmm", "baddbmm", "_int_mm", "_scaled_mm", "_grouped_mm", "convolution", "cat", "constant_pad_nd",
    "convert_element_type", "clone", "rev", "index", "gather", "embedding", "sum", "mean", "var_mean", "var", "amax",
    "amin", "max", "min", "argmax", "argmin", "any", "topk", "sort", "cumsum", "sym_size", "sym_numel",
    "_scaled_dot_product_flash_attention", "_scaled_dot_product_efficient_attention", "avg_pool2d",
}  # fmt: skip


def only_reads(user: Node) -> bool:
    """Whether the node is sure to leave its arguments' memory as it is, and to take them with any strides."""
    return aten_name(user) in _READERS or is_elementwise(user)


def is_elementwise(node: Node) -> bool:
    return torch.Tag.pointwise in getattr(node.target, "tags", ()) and not writes_memory(node)


def beneath_views(view: Node) -> Node:
    """The node beneath the views that only rearrange it: each of its elements is in `view`, once."""
    while (source := viewed(view)) and aten_name(view) in (*RESHAPES, "permute"):
        if not shapes.share_storage(fake(view), fake(source)):
            break
        view = source
    return view


def pieces_of(node: Node) -> list[Node]:
    """What a `cat` joins. An aligned copy joins its operand to zeros. Empty for any other node."""
    if ZERO_PADDED in node.meta:
        return node.all_input_nodes[:1]
    pieces = node.args[0] if aten_name(node) == "cat" and dtype_of(node) and not is_data_dependent(node) else ()
    assert isinstance(pieces, list | tuple)
    found = [each for each in pieces if isinstance(each, Node)]
    kinds = {(fake(each).dim(), fake(each).dtype, fake(each).device) for each in (node, *found)} if found else ()
    return found if len(found) > 1 and len(kinds) == 1 else []


def may_lie_in(piece: Node, joined: Node, flow: Dataflow) -> bool:
    """Whether a tensor can be its own slice of `joined`, so that all its readers find it there."""
    if pieces_of(joined).count(piece) != 1:
        return False
    source = beneath_views(piece)
    others = [(view, user) for view, user in flow.uses(source) if (view, user) != (piece, joined)]
    for view, user in others:
        if our_name(user) != "region" and not (only_reads(user) and _is_view_of(view, piece)):
            return False
    readers = flow.consumers(joined) if others else ()
    return all(only_reads(user) or our_name(user) == "region" or user.op == "output" for user in readers)


def _is_view_of(view: Node | None, source: Node) -> bool:
    while view is not None and view is not source:
        view = viewed(view)
    return view is source


def may_write_back(value: Node, write: Node, place: Node, readers: Set[Node], flow: Dataflow) -> bool:
    """Whether `write` copies `value` to an input that a kernel at `place`, standing for `readers`, can write."""
    if aten_name(write) != "copy_" or write.args[1] is not value:
        return False
    destination = write.args[0]
    assert isinstance(destination, Node)
    ours, theirs = fake(value), fake(destination)
    if (ours.dtype, ours.device, ours.dim()) != (theirs.dtype, theirs.device, theirs.dim()):
        return False
    if not all(shapes.statically_known_true(a == b) for a, b in zip(ours.shape, theirs.shape, strict=True)):
        return False
    for view, user in flow.uses(beneath_views(value)):
        is_reader = only_reads(user) or our_name(user) == "region"
        if user is not write and not (is_reader and _is_view_of(view, value)):
            return False
    return destination.op == "placeholder" and flow.may_overwrite(destination, place, readers)
