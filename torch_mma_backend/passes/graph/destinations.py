"""The copies that a kernel can spare by writing its result where they would: a `cat`, and a write to an input.

The result then has the destination's strides. This file checks that its readers take those; `Effects` checks the rest.
"""

from collections import Counter
from collections.abc import Set

from torch.fx import Node

from ...compat import shapes
from ...compat.graph import fake
from .effects import is_write_back
from .nodes import ZERO_PADDED, aten_name, dtype_of, is_data_dependent, is_tagged_pointwise, our_name, tensor_leaves
from .scope import Scope
from .views import beneath_views, lineage

# Beside the pointwise operators. Others may address the storage, as `as_strided` does.
_TAKE_ANY_STRIDES = {
    "mm", "addmm", "bmm", "baddbmm", "_int_mm", "_scaled_mm", "_grouped_mm", "convolution", "cat", "constant_pad_nd",
    "convert_element_type", "clone", "rev", "index", "gather", "embedding", "sum", "mean", "var_mean", "var", "amax",
    "amin", "max", "min", "argmax", "argmin", "any", "topk", "sort", "cumsum", "sym_size", "sym_numel",
    "_scaled_dot_product_flash_attention", "_scaled_dot_product_efficient_attention", "avg_pool2d",
}  # fmt: skip


def pieces_of(node: Node) -> list[Node]:
    """Return what a `cat` joins, or the operand that an aligned copy joins to zeros. Any other node has no pieces."""
    if ZERO_PADDED in node.meta:
        return node.all_input_nodes[:1]
    found = tensor_leaves(node) if aten_name(node) == "cat" and dtype_of(node) and not is_data_dependent(node) else []
    kinds = {(tensor.dim(), tensor.dtype, tensor.device) for tensor in map(fake, (node, *found))} if found else ()
    return found if len(found) > 1 and len(kinds) == 1 else []


def fits_slice(piece: Node, joined: Node, scope: Scope) -> bool:
    """Whether a kernel can write the tensor straight into its slice of `joined`."""
    if joined not in scope.piece_counts:
        scope.piece_counts[joined] = Counter(pieces_of(joined))
    if scope.piece_counts[joined][piece] != 1:
        return False
    return _takes_other_strides(piece, joined, scope) and scope.effects.may_lie_in(piece, joined)


def fits_input(value: Node, write: Node, anchor: Node, readers: Set[Node], scope: Scope) -> bool:
    """Whether `write` copies `value` to an input that a kernel at `anchor`, standing for `readers`, can write."""
    if not is_write_back(write) or write.args[1] is not value:
        return False
    destination = write.all_input_nodes[0]
    if destination.op != "placeholder" or not shapes.are_alike(fake(value), fake(destination)):
        return False
    if not _takes_other_strides(value, write, scope) or not scope.effects.may_replace_input(value, write):
        return False
    return scope.effects.may_overwrite(destination, anchor, readers)


def _takes_other_strides(node: Node, copy: Node, scope: Scope) -> bool:
    """Whether all the node's readers, but for this copy, would follow it to other strides."""
    for view, user in scope.flow.uses(beneath_views(node)):
        takes_any = aten_name(user) in _TAKE_ANY_STRIDES or is_tagged_pointwise(user)
        if (view, user) != (node, copy) and our_name(user) != "region" and not (takes_any and node in lineage(view)):
            return False
    return True
