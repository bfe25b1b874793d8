"""Writes of an epilogue's value through an index or into a part of another tensor: caches, and experts' rows.

    keys[:, :, positions] = k       index_put(keys, [None, None, positions], k)
    keys[:b, 7:8] = k               slice_scatter(keys, slice_scatter(keys[:b], copy(keys[:b, 7:8], k), ...), ...)
    y[order.argsort()]              a gather through the inverse of a permutation, which is a store through `order`

The graph is functional, so the first two give a new tensor. Its region makes that a mutated output.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch.fx import Node

from ...ir import Access, Builder, DType, IndexedDim, IndexMap, Memory, Size, Store
from ...ir.indexing import broadcast_from
from ...ir.sizes import is_static, normal
from ..graph import nodes
from ..graph.nodes import argument, aten_name, dtype_of, fake, is_data_dependent, op_name, positional
from ..graph.scope import Scope
from ..graph.views import RESHAPES, SCATTERS, base_of, is_same_view, scattered_view, share_storage, viewed

_PUTS = ("index_put", "_unsafe_index_put")


@dataclass(frozen=True)
class Update:
    """`nodes` put `value` into `destination`, a view of their result, at `indices` along its dimensions."""

    nodes: tuple[Node, ...]
    value: Node
    destination: Any  # a fake tensor
    overwritten: Node | None  # None where every element is written, so the result is a new tensor
    indices: tuple[Node | None, ...] = ()
    wraps: bool = False

    @property
    def result(self) -> Node:
        return self.nodes[-1]

    @property
    def indexed(self) -> dict[int, Node]:
        return {dim: index for dim, index in enumerate(self.indices) if index}

    @property
    def needs(self) -> list[Node]:
        return [node for node in (self.overwritten, *self.indices) if node]


def update_at(node: Node, anchor: Node, scope: Scope) -> Update | None:
    """Return the update that starts at this node, if a kernel at `anchor` can make it with no copy of the tensor."""
    name = aten_name(node)
    if name == "index":
        return _unsorting(node)
    if name not in (*_PUTS, *SCATTERS, "copy") or argument(node, "accumulate"):
        return None
    path = [node]
    while outer := _written_back(path[-1], scope):
        path.append(outer)
    if aten_name(path[-1]) == "copy":
        return None
    overwritten, value = _root(path), node.args[2 if name in _PUTS else 1]
    destination = _destination(path, overwritten)
    if destination is None or not isinstance(value, Node) or not _is_plain(overwritten, path[-1], scope):
        return None
    indices = tuple(positional(node)[1]) if name in _PUTS else ()
    if indices and scope.settings.deterministic:
        return None  # eager then orders the writes to a repeated index
    if not indices and not _is_whole_already(overwritten, scope):
        return None  # Inductor would compute both in one loop, as it does for the gradient of a slice
    if nodes.is_input(origin := scope.effects.origin(overwritten)) and origin is not overwritten:
        return None  # Inductor would not see that the view's new value is in the input already, and copy it there
    if not scope.effects.may_overwrite(overwritten, anchor, set(path)):
        return None
    wraps = nodes.written_as(node) != "index_copy"  # which takes no negative index
    update = Update(tuple(path), value, destination, overwritten, indices, wraps)
    return update if _can_index(update, scope) else None


def store_of(
    update: Update, value: int, index_map: IndexMap, scope: Scope, builder: Builder, read: Callable[..., int]
) -> Store:
    """Return the store that makes an update. `index_map` is the value's, and `read` takes a tensor and an index map."""
    sizes, strides = (scope.symbols.sizes(layout) for layout in (update.destination.shape, update.destination.stride()))
    beneath = fake(update.overwritten or update.result)
    offset = scope.symbols.size(update.destination.storage_offset() - beneath.storage_offset())
    indexed = update.indexed
    first, rank = _place_of_indices(update)
    index_map = (((),) * len(sizes) + ((),) * rank + index_map)[-(len(sizes) - len(indexed) + rank) :]
    plain = [stride for dim, stride in enumerate(strides) if dim not in indexed]
    access = Access.of(index_map[:first] + index_map[first + rank :], plain, offset)
    value = builder.cast(value, nodes.known_dtype(update.result))
    name = scope.name(update.result)
    if not indexed:
        return Store(value, Memory(name, access))
    along = index_map[first : first + rank]
    positions = [read(index, broadcast_from(along, scope.shape(index))) for index in indexed.values()]
    dims = [IndexedDim(sizes[dim], strides[dim], update.wraps) for dim in indexed]
    index, dim = (positions[0], dims[0]) if len(dims) == 1 else _flattened(positions, dims, builder)
    return Store(value, Memory(name, access, gather=dim), index)


def _flattened(positions: Sequence[int], dims: Sequence[IndexedDim], builder: Builder) -> tuple[int, IndexedDim]:
    """Make one index of several, as for `cache[blocks, slots]`. It is -1 where any of them is out of range."""

    def number(value: int) -> int:
        return builder.constant(value, DType.I64)

    def test(kind: str, left: int, right: int) -> int:
        return builder.apply(kind, left, number(right), dtype=DType.BOOL)

    unit = math.gcd(*(dim.stride for dim in dims))
    total = number(0)
    inside = builder.constant(True, DType.BOOL)
    for position, dim in zip(positions, dims, strict=True):
        index = builder.cast(position, DType.I64)
        index = builder.apply("where", test("lt", index, 0), builder.apply("add", index, number(dim.size)), index)
        inside = builder.apply("and", inside, builder.apply("and", test("ge", index, 0), test("lt", index, dim.size)))
        total = builder.apply("add", total, builder.apply("mul", index, number(dim.stride // unit)))
    size = 1 + sum((dim.size - 1) * dim.stride // unit for dim in dims)
    return builder.apply("where", inside, total, number(-1)), IndexedDim(size, unit)


def _place_of_indices(update: Update) -> tuple[int, int]:
    """Return where the indices' own dimensions start among the value's, and how many they are."""
    dims = list(update.indexed)
    adjacent = dims and dims[-1] - dims[0] == len(dims) - 1
    return dims[0] if adjacent else 0, max((fake(index).dim() for index in update.indices if index), default=0)


def _can_index(update: Update, scope: Scope) -> bool:
    """Whether the indices are integers, and each element of the value is written exactly once."""
    indexed = update.indexed
    if any(dtype_of(index) not in (DType.I32, DType.I64) for index in indexed.values()):
        return False
    sizes, strides = scope.symbols.sizes(update.destination.shape), scope.symbols.sizes(update.destination.stride())
    if len(indexed) > 1 and not all(is_static(size) and size for dim in indexed for size in (sizes[dim], strides[dim])):
        return False
    first, rank = _place_of_indices(update)
    padded = [(1,) * (rank - fake(index).dim()) + scope.shape(index) for index in indexed.values()]
    picked = [next((size for size in along if size != 1), 1) for along in zip(*padded, strict=True)]
    plain = [size for dim, size in enumerate(sizes) if dim not in indexed]
    written = [*plain[:first], *picked, *plain[first:]]
    return _without_leading_ones(written) == _without_leading_ones(scope.shape(update.value))


def _without_leading_ones(shape: Sequence[Size]) -> list[Size]:
    return list(shape[next((i for i, size in enumerate(shape) if size != 1), len(shape)) :])


def _written_back(node: Node, scope: Scope) -> Node | None:
    """Return the node's only user, if the node has updated a view and the user carries that to the tensor beneath."""
    users, updated = list(scope.flow.users(node)), node.args[0]
    if len(users) != 1 or not isinstance(updated, Node) or aten_name(node) in RESHAPES:
        return None
    (user,) = users
    if aten_name(user) in SCATTERS:
        return user if user.args[1] is node and user.args[0] is not node else None
    source = viewed(updated) if aten_name(updated) in RESHAPES else None
    return user if source and aten_name(user) in RESHAPES and scope.shape(user) == scope.shape(source) else None


def _root(path: Sequence[Node]) -> Node:
    """Return the tensor of which the last node is the new value."""
    is_reshape = aten_name(path[-1]) in RESHAPES
    updated = positional(path[-2 if is_reshape else -1])[0]
    return (viewed(updated) if is_reshape else None) or updated


def _destination(path: Sequence[Node], root: Node) -> Any:
    """Return the view of `root` that is written. None unless each node leaves the rest of its own view as it is."""
    view = fake(root)
    for node in reversed(path):
        updated = positional(node)[0]
        if any(map(is_data_dependent, node.all_input_nodes)):
            return None
        if aten_name(node) in RESHAPES:
            view = fake(updated.args[0])
            continue
        if base_of(updated) is not base_of(root) or not is_same_view(fake(updated), view):
            return None
        if aten_name(node) in SCATTERS:
            view = scattered_view(node, view)
    return view if share_storage(view, fake(root)) else None


def _is_plain(overwritten: Node, result: Node, scope: Scope) -> bool:
    """Whether the result has the overwritten tensor's strides, so that it can live in that memory."""
    pairs = zip(scope.shape(result), scope.strides(result), scope.strides(overwritten), strict=True)
    same_layout = all(size == 1 or normal(ours - theirs) == 0 != ours for size, ours, theirs in pairs)
    return same_layout and dtype_of(result) is not None and not is_data_dependent(result)


def _is_whole_already(tensor: Node, scope: Scope) -> bool:
    """Whether it takes no kernel to have the tensor in memory."""
    return scope.flow.is_realized(tensor) or aten_name(tensor) in (*_PUTS, *SCATTERS, "empty", "empty_strided")


def _unsorting(node: Node) -> Update | None:
    value, indices = node.args
    if not isinstance(value, Node) or not isinstance(indices, list | tuple) or len(indices) != 1:
        return None
    order = _inverted(indices[0]) if isinstance(indices[0], Node) else None
    if order is None or not nodes.are_equally_long(order, value):
        return None
    return Update((node,), value, fake(node), None, (order,))


def _inverted(inverse: Node) -> Node | None:
    """Return the permutation of which this is the inverse: `order.argsort()`, or `inverse[order] = arange(n)`."""
    name = aten_name(inverse)
    order: Any = _sorted_by(inverse)
    if name in (*_PUTS, "scatter") and not argument(inverse, "accumulate") and not argument(inverse, "reduce"):
        index, counting = positional(inverse)[1:3] if name in _PUTS else positional(inverse)[2:4]
        order = index[0] if isinstance(index, list | tuple) and len(index) == 1 else index
        is_arange = isinstance(counting, Node) and aten_name(counting) == "iota"
        if not is_arange or (argument(counting, "start"), argument(counting, "step")) != (0, 1):
            return None
    if not isinstance(order, Node) or _sorted_by(order) is None or fake(inverse).dim() != 1:
        return None
    return order if nodes.are_equally_long(order, inverse) else None


def _sorted_by(node: Node) -> Node | None:
    """Return the vector whose sort gave these indices, which are therefore a permutation."""
    call = node.args[0] if node.args[1:] == (1,) and op_name(node) == "getitem" else None
    if not isinstance(call, Node) or aten_name(call) != "sort" or fake(node).dim() != 1 or argument(call, "descending"):
        return None
    return call.all_input_nodes[0]
