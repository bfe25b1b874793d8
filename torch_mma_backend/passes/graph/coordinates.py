"""Follows one element back through the operators that only move data: views, copies, repeats and padding.

An index map regroups whole subaxes. *Coordinates* give each dimension's index as an access, so they can also start
anywhere, skip positions and drop a subaxis. With 8 query heads on 2 key heads, the element

    (b, n, k)        of  keys[:, 16:].repeat_interleave(4, 0)     is the element
    (b // 4, n + 16, k)  of  keys
"""

import operator
from collections.abc import Sequence

import torch
from torch.fx import Node

from ...ir import Access, DType, IndexMap, Size, Term
from ...ir.sizes import UNBOUNDED, bounds, is_static, normal, prod, quotient
from .nodes import argument, aten_name, constant_of, dim_of, dtype_of, fake, is_data_dependent, positional, values_of
from .scope import Symbols
from .views import RESHAPES, permutation, viewed

Coordinates = tuple[Access, ...]
Element = tuple[Node, Coordinates]

_LONGEST_CONSTANT = 1024  # of indices that the program spells out


def coordinates_of(index_map: IndexMap) -> Coordinates:
    return tuple(Access.of((dimension,), (1,)) for dimension in index_map)


def offset_of(coordinates: Coordinates, strides: Sequence[Size], start: Size = 0) -> Access:
    """Return where the element lies in a tensor with these strides."""
    access = Access(offset=start)
    for index, stride in zip(coordinates, strides, strict=True):
        access = access.plus(index, stride)
    return access


def broadcast_to(coordinates: Coordinates, shape: Sequence[Size]) -> Coordinates:
    """Return the coordinates in a tensor of `shape` that is broadcast to where `coordinates` point."""
    trailing = coordinates[len(coordinates) - len(shape) :]
    return tuple(Access() if size == 1 else index for size, index in zip(shape, trailing, strict=True))


def is_within(index: Access, size: Size) -> bool:
    """Whether the index provably lies in a dimension of this size."""
    return bounds(index.offset)[0] >= 0 and bounds(normal(size - index.span))[0] >= 0


def divided(index: Access, size: Size) -> tuple[Access, Access] | None:
    """Return `index // size` and `index % size`, or None if that cuts across a subaxis."""
    major: list[Term] = []
    minor: list[Term] = []
    for term in index.terms:
        inner = quotient(size, term.stride)
        if (stride := quotient(term.stride, size)) is not None:
            major.append(Term(term.subaxis, stride))
        elif inner is not None and inner != term.subaxis.extent and (halves := term.subaxis.split(inner)):
            major.append(Term(halves[0], 1))
            minor.append(Term(halves[1], term.stride))
        else:
            minor.append(term)
    is_plain = is_static(index.offset) and is_static(size)
    whole = index.offset // size if is_plain else quotient(index.offset, size) or 0
    remainder = Access.of_terms(minor, normal(index.offset - whole * size))
    return (Access.of_terms(major, whole), remainder) if is_within(remainder, size) else None


def reshaped(coordinates: Coordinates, shape: Sequence[Size], new_shape: Sequence[Size]) -> Coordinates | None:
    """Return the same element's coordinates after a reshape."""
    pending = list(zip(coordinates, shape, strict=True))
    result: list[Access] = []
    index = Access()
    length: Size = 1  # of the dimensions that `index` counts through
    for size in reversed(new_shape):
        while (rest := quotient(length, size)) is None:
            if not pending:
                return None
            outer, extent = pending.pop()
            index = index.plus(outer, length)
            length = normal(length * extent)
        parts = (Access(), index) if rest == 1 else divided(index, size)
        if parts is None:
            return None
        index, length = parts[0], rest
        result.append(parts[1])
    return tuple(reversed(result)) if prod([length, *(extent for _, extent in pending)]) == 1 else None


def source_element(node: Node, coordinates: Coordinates, symbols: Symbols) -> Element | None:
    """Return the element of an argument that this one is, or None if the node computes it or that can't be told.

    The piece of a `cat` may have another type than the whole.
    """
    name = aten_name(node)
    if not isinstance(fake(node), torch.Tensor) or any(map(is_data_dependent, (node, *node.all_input_nodes))):
        return None
    if node.target is operator.getitem:
        return _of_piece(node, coordinates, symbols) if viewed(node) else None
    if name == "cat":
        return _of_cat(node, coordinates, symbols)
    source = node.args[0] if name and node.args else None
    if not isinstance(source, Node) or not isinstance(fake(source), torch.Tensor):
        return None
    found = _of_argument(node, coordinates, symbols.shape(source), symbols)
    return None if found is None else (source, found)


def _of_argument(node: Node, at: Coordinates, shape: tuple[Size, ...], symbols: Symbols) -> Coordinates | None:
    """Return the coordinates in the node's first argument, which has this `shape`."""
    name = aten_name(node)
    if name == "clone":  # not `lift_fresh_copy`, whose argument is no fake tensor, so no other operator may take it
        return at
    if name in RESHAPES and viewed(node):
        return reshaped(at, symbols.shape(node), shape)
    match name:
        case "permute":
            return tuple(at[permutation(node).index(dim)] for dim in range(len(shape)))
        case "expand":
            return broadcast_to(at, shape)
        case "repeat":
            pairs = zip(at[len(at) - len(shape) :], shape, symbols.shape(node)[len(at) - len(shape) :], strict=True)
            parts = [(index, index) if size == whole else divided(index, size) for index, size, whole in pairs]
            return tuple(part[1] for part in parts if part) if all(parts) else None
        case "slice" | "select":
            return _before_cut(node, at, shape, symbols)
        case "constant_pad_nd":
            inner = unpadded(node, at, symbols)
            return inner if all(map(is_within, inner, shape)) else None
        case "index":
            return _before_indexing(node, at, shape, symbols)
    return None


def _size(given: int | Node, symbols: Symbols) -> Size:
    return symbols.size(fake(given) if isinstance(given, Node) else given)


def unpadded(pad: Node, at: Coordinates, symbols: Symbols) -> Coordinates:
    """Return the coordinates in the tensor that is padded. For an element of the padding they are out of range."""
    before = [_size(amount, symbols) for amount in positional(pad)[1][::2]]
    amounts = [0] * (len(at) - len(before)) + before[::-1]
    return tuple(index.plus(Access(offset=amount), -1) for index, amount in zip(at, amounts, strict=True))


def start_of_cut(node: Node, whole: Size, piece: Node, symbols: Symbols) -> Size | None:
    """Return where a slice, a selection or the scatter of one starts in its dimension, if that can be told.

    The dimension has the size `whole`, and `piece` is the tensor that is cut out or put in.
    """
    is_slice = aten_name(node).startswith("slice")
    if is_slice and argument(node, "step") == 1 and argument(node, "end") in (None, UNBOUNDED):
        return normal(whole - symbols.shape(piece)[argument(node, "dim")])
    start = _size(argument(node, "start" if is_slice else "index") or 0, symbols)
    start = normal(start + whole) if bounds(start)[1] < 0 else start
    return start if bounds(start)[0] >= 0 else None


def _before_cut(node: Node, at: Coordinates, shape: tuple[Size, ...], symbols: Symbols) -> Coordinates | None:
    dim = argument(node, "dim") % len(shape)
    if (start := start_of_cut(node, shape[dim], node, symbols)) is None:
        return None
    if aten_name(node) == "select":
        return *at[:dim], Access(offset=start), *at[dim:]
    return *at[:dim], Access(offset=start).plus(at[dim], _size(argument(node, "step"), symbols)), *at[dim + 1 :]


def _of_piece(node: Node, at: Coordinates, symbols: Symbols) -> Element:
    """Return the element beneath one result of a `split` or an `unbind`."""
    cut, number = positional(node)
    source = positional(cut)[0]
    dim = argument(cut, "dim") % fake(source).dim()
    if aten_name(cut) == "unbind":
        return source, (*at[:dim], Access(offset=number), *at[dim:])
    start = sum(symbols.size(earlier.shape[dim]) for earlier in fake(cut)[:number])
    return source, (*at[:dim], at[dim].plus(Access(offset=start)), *at[dim + 1 :])


def _of_cat(node: Node, at: Coordinates, symbols: Symbols) -> Element | None:
    """Return the element of the one piece in which the coordinates lie. All the pieces may be one tensor."""
    dim = dim_of(node)
    pieces = [piece for piece in positional(node)[0] if fake(piece).dim() == len(at)]
    if len(set(pieces)) == 1 and (parts := divided(at[dim], symbols.shape(pieces[0])[dim])):
        return pieces[0], (*at[:dim], parts[1], *at[dim + 1 :])
    index = at[dim]
    for piece in pieces:
        length = symbols.shape(piece)[dim]
        if is_within(index, length):
            return piece, (*at[:dim], index, *at[dim + 1 :])
        index = index.plus(Access(offset=length), -1)
    return None


def indexed_by(node: Node, at: Coordinates, symbols: Symbols) -> list[Access | Element]:
    """Return, for each dimension of an `index` or an `embedding`'s table, its index or the element that holds that."""
    table, given = positional(node)[:2]
    indices = [given] if aten_name(node) == "embedding" else list(given)
    indices += [None] * (fake(table).dim() - len(indices))
    dims = [dim for dim, index in enumerate(indices) if index is not None]
    rank = len(at) - (len(indices) - len(dims))
    first = dims[0] if dims[-1] - dims[0] < len(dims) else 0  # indices that stand apart go to the front
    picked = at[first : first + rank]
    others = iter((*at[:first], *at[first + rank :]))
    return [next(others) if index is None else (index, broadcast_to(picked, symbols.shape(index))) for index in indices]


def _before_indexing(node: Node, at: Coordinates, shape: tuple[Size, ...], symbols: Symbols) -> Coordinates | None:
    if any(dtype_of(index) not in (DType.I32, DType.I64) for index in positional(node)[1] if index is not None):
        return None
    found = []
    for entry, size in zip(indexed_by(node, at, symbols), shape, strict=True):
        index = entry if isinstance(entry, Access) else counted(*entry, symbols)
        if index is None or not (index is entry or is_within(index, size)):
            return None
        found.append(index)
    return tuple(found)


def counted(node: Node, at: Coordinates, symbols: Symbols) -> Access | None:
    """Return the value of an element of integers that only count, as `arange(32) // 4` does."""
    while element := source_element(node, at, symbols):
        node, at = element
    name = aten_name(node)
    if dtype_of(node) not in (DType.I32, DType.I64) or any(map(is_data_dependent, (node, *node.all_input_nodes))):
        return None
    if node.op == "get_attr" or name == "lift_fresh_copy":
        return _spelled_out(positional(node)[0] if name else node, at)
    if name == "iota":
        start, step = (_size(argument(node, parameter), symbols) for parameter in ("start", "step"))
        return Access(offset=start).plus(at[0], step) if bounds(step)[0] > 0 else None
    if name not in ("add", "mul", "div", "remainder") or node.kwargs.get("alpha", 1) != 1:
        return None
    source, operand = positional(node)[:2]
    if not isinstance(fake(operand) if isinstance(operand, Node) else operand, int | torch.SymInt):
        return None
    number = _size(operand, symbols)
    index = counted(source, at, symbols) if isinstance(source, Node) else None
    if index is None or (name != "add" and min(bounds(number)[0] - 1, bounds(index.offset)[0]) < 0):
        return None
    if name in ("add", "mul"):
        return index.plus(Access(offset=number)) if name == "add" else Access().plus(index, number)
    parts = divided(index, number)
    return parts and parts[name == "remainder"]


def _spelled_out(node: Node, at: Coordinates) -> Access | None:
    """Return the value of an element of a constant such as `[0, 0, 1, 1]` or `[0, 1, 0, 1]`."""
    constant = constant_of(node)
    if constant is None or constant.dim() != 1 or not 0 < constant.numel() <= _LONGEST_CONSTANT:
        return None
    values = values_of(constant)
    divisors = values.count(0), max(values) + 1
    for side, divisor in enumerate(divisors):
        if divisor > 0 and values == [divmod(position, divisor)[side] for position in range(len(values))]:
            parts = divided(at[0], divisor)
            return parts and parts[side]
    return None
