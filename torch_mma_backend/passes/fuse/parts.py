"""Reads an operand that is a `cat` along K from its parts, so that the `cat` is never written.

    cat([h, x], 1) @ w    becomes    h @ w[:64] + x @ w[64:]

The parts may have any widths. They are products with one accumulator, so the sum is rounded once, as in eager.
"""

from collections.abc import Callable
from dataclasses import replace

from torch.fx import Node

from ...errors import Refusal
from ...ir.dtype import DType
from ...ir.indexing import IndexMap, spread
from ...ir.program import Builder, Program, axes_of, loads, windowed
from ...ir.region import Product
from ...ir.sizes import is_static
from ...planning.payoffs import parts_pay
from ..graph.destinations import beneath_views, pieces_of
from ..graph.nodes import argument, aten_name, dtype_of, tensor_arguments
from ..graph.scope import Scope
from ..match.contraction import Contraction, Placed
from ..match.matmuls import is_contraction
from .reader import Reader
from .seeds import Seed, judged_sizes, seed_of

_MAX_PARTS = 4


def seed_in_parts(found: Contraction, scope: Scope, rematerialises: Callable[[Node], bool]) -> Seed | None:
    """None where the operand is no such `cat`, or is as well read whole."""
    if found.groups or found.block_scales or not found.types.lhs.is_float or found.types.lhs.bits < 16:
        return None
    for side, placed in enumerate((found.lhs, found.rhs)):
        if pieces := _pieces(placed, found, scope, rematerialises):
            try:
                return _joined(found, side, pieces, scope, rematerialises)
            except Refusal:
                return None  # a piece can't be read, but the whole may be
    return None


def _pieces(
    operand: Placed, found: Contraction, scope: Scope, rematerialises: Callable[[Node], bool]
) -> list[tuple[Placed, int]]:
    """Each piece with its width, if the operand is a `cat` along K beneath its views and one cast."""
    flow, reader = scope.flow, Reader(scope, Builder(), found.node)
    node, index_map = operand.node, operand.index_map
    casts: list[Node] = []
    while not flow.producer(node):
        if aten_name(node) == "convert_element_type" and not casts:
            casts.append(node)
            (node,) = tensor_arguments(node)
        elif beneath := reader.beneath(node, index_map):
            node, index_map = beneath
        else:
            break
    pieces = pieces_of(node) if aten_name(node) == "cat" and not flow.producer(node) else []
    if not 0 < len(pieces) <= _MAX_PARTS or not scope.effects.may_move(node, found.node):
        return []
    dim = argument(node, "dim")
    assert isinstance(dim, int)
    dim %= len(index_map)
    widths = [scope.shape(piece)[dim] for piece in pieces]
    if (index_map[dim],) != spread("k", found.k) or not all(is_static(width) and width > 1 for width in widths):
        return []
    if any(user not in casts and not rematerialises(user) for each in (node, *casts) for user in flow.consumers(each)):
        return []  # someone else has it written
    # A library call or a loop writes its piece straight into the `cat`, and so do we. Only the others are copied.
    copied = [each for each in pieces if flow.is_born_in_memory(each) and not _is_product(beneath_views(each), scope)]
    if not copied and not casts:
        return []

    def within(width: int) -> IndexMap:
        return (*index_map[:dim], *spread("k", width), *index_map[dim + 1 :])

    return [(Placed(piece, within(width)), width) for piece, width in zip(pieces, widths, strict=True)]


def _is_product(node: Node, scope: Scope) -> bool:
    return is_contraction(node) or scope.flow.producer(node) is not None


def _joined(
    found: Contraction,
    side: int,
    pieces: list[tuple[Placed, int]],
    scope: Scope,
    rematerialises: Callable[[Node], bool],
) -> Seed | None:
    flow, dtype = scope.flow, dtype_of((found.lhs, found.rhs)[side].node)
    assert dtype
    seeds, products, start = [], [], 0
    for placed, width in pieces:
        part = replace(found, lhs=placed) if side == 0 else replace(found, rhs=placed)
        seeds.append(seed_of(part, scope, rematerialises))
        piece, other = seeds[-1].product.operands[:: 1 if side == 0 else -1]
        window = windowed(other, "k", start, width)
        if window is None or "k" not in axes_of(other)[-1] or seeds[-1].program != seeds[0].program:
            return None
        operands = (_cast(piece, dtype), window)[:: 1 if side == 0 else -1]
        products.append(Product(operands[0], operands[1], width))
        start += width
    read = {scope.tensors[memory.tensor] for each in products for _, memory in loads(each.operands[side])}
    unwritten = [each for each in read if not flow.is_born_in_memory(each) and not flow.is_written(each)]
    if len(unwritten) > 1 or not parts_pay(products, side, *judged_sizes(found, scope), found.n, found.target):
        return None  # one kernel would have written the whole `cat`
    fused = ("cat", *(name for seed in seeds for name in seed.fused))
    notes = tuple(note for seed in seeds for note in seed.notes)
    return Seed(found, products[0], seeds[0].program, found.n, fused, notes, tuple(products[1:]))


def _cast(program: Program, dtype: DType) -> Program:
    builder = Builder()
    return builder.finish([builder.cast(builder.splice(program)[-1], dtype)])[0]
