"""Attention that a program writes out: two products, with a sum of exponentials between them."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial

from torch import SymInt
from torch.fx import Node

from ...compat import shapes
from ...errors import Cause, Refusal
from ...ir import Attention, DType, Op, Program, Size
from ...ir.attention import program_of
from ...ir.indexing import spread
from ...ir.program import axes_of
from ...ir.sizes import is_static, normal, prod
from ..graph.coordinates import Coordinates, broadcast_to, coordinates_of
from ..graph.nodes import (
    CONVERT,
    argument,
    aten_name,
    fake,
    is_backward,
    known_dtype,
    needs_memory,
    positional,
    reachable,
    tensor_arguments,
)
from ..graph.scope import Scope
from ..graph.views import base_of, viewed
from ..match import Contraction, Placed, match, operands
from .draft import NEEDS_GRADIENT, Draft, epilogue_of, follow_result, readers_of, with_shared_heads
from .operands import Rows, read_operand, trail, without_scales
from .scores import ScoreReader
from .softmax import find_softmax

_PRODUCTS = ("mm", "bmm", "addmm", "baddbmm")
_MAX_OPERATORS = 40  # which also bounds how deep the reader of the scores recurses
_SEARCH_LIMIT = 128  # nodes between a softmax and either product
_HEAD_MULTIPLE = 8  # of the head sizes that models have


@dataclass(frozen=True)
class WrittenOut:
    first: Node
    total: Node  # the sum of the exponentials
    node: Node  # the second product
    is_transposed: bool  # the probabilities are the second product's right operand

    @property
    def probabilities(self) -> Node:
        return operands(self.node)[:2][self.is_transposed]

    @property
    def values(self) -> Node:
        return operands(self.node)[:2][not self.is_transposed]

    @property
    def operands(self) -> tuple[Node, Node, Node]:
        """The first product's, and the values."""
        return *operands(self.first)[:2], self.values

    @property
    def head_sizes(self) -> list[int | SymInt]:
        return [fake(self.operands[0]).shape[-1], fake(self.node).shape[-2 if self.is_transposed else -1]]

    @property
    def head_counts(self) -> list[int | SymInt]:
        """None of them: a product has its heads in its batch."""
        return []

    @property
    def key_count(self) -> int | SymInt:
        return fake(operands(self.node)[0]).shape[-1]

    def is_head_size(self, size: SymInt, scope: Scope) -> bool:
        """Whether a dynamic size looks like a head's. Attention between channels has the token count in that place."""
        _, queries, keys, _ = self.sizes(scope)
        is_between_channels = is_static(queries) and is_static(keys)
        is_usual = shapes.example_value(size) % _HEAD_MULTIPLE == 0
        return is_usual and not is_between_channels and shapes.follows_a_last_dimension(size)

    def sizes(self, scope: Scope) -> tuple[Size, Size, Size, Size]:
        """Return the batch, the queries, the keys, and the size of a value."""
        *batch, rows, columns = scope.shape(self.node)
        queries, value_size = (columns, rows) if self.is_transposed else (rows, columns)
        return prod(batch), queries, scope.shape(operands(self.node)[0])[-1], value_size

    def check(self, scope: Scope) -> None:
        """Raise Refusal if a backward pass needs the scores or the probabilities."""
        between = _ancestors(self.probabilities, _following(self, scope))
        if any(is_backward(user) for node in between for user in scope.flow.consumers(node)):
            raise Refusal(Cause.STRUCTURE, NEEDS_GRADIENT)

    def draft(self, scope: Scope) -> Draft:
        """Raises Refusal if it can't be one region."""
        first, second = match(self.first, scope), match(self.node, scope)
        if second.bias or second.alpha != 1:
            raise Refusal(Cause.STRUCTURE, "its second product has a bias or a factor")
        if DType.F64 in (first.types.lhs, second.types.lhs):
            raise Refusal(Cause.TYPES, "it is in float64, and our softmax is in float32")
        if not scope.effects.may_move(self.first, self.node):
            raise Refusal(Cause.STRUCTURE, "its queries or keys may change between its two products")
        batch, queries, _, _ = self.sizes(scope)
        types = second.types
        if types.lhs not in (DType.F32, DType.TF32):
            types = replace(types, result=first.types.result)  # in which the rival stores the scores
        if types.lhs is DType.F16:  # a sum over thousands of keys needs f32, whatever torch's switch allows
            types = replace(types, accumulator=DType.F32, follows=None)
        return with_shared_heads(partial(_draft, self, replace(first, types=types), scope), batch, queries)


def exponential_in(node: Node) -> Node | None:
    """Return the exponential that the node sums, if it is such a sum in a forward pass."""
    if aten_name(node) != "sum" or is_backward(node):
        return None
    source = base_of(positional(node)[0], lambda step: positional(step)[0] if step.target is CONVERT else viewed(step))
    return source if aten_name(source) in ("exp", "exp2") else None


def find_products(total: Node, scope: Scope) -> WrittenOut | None:
    """Return the products before and after a sum of exponentials, if there are both."""
    exponential = exponential_in(total)
    assert exponential

    def as_large_arguments(node: Node) -> list[Node]:
        if source := viewed(node):
            return [source]
        if aten_name(node) in ("cat", "constant_pad_nd"):
            return tensor_arguments(node)
        return [source for source in tensor_arguments(node) if _elements(source, scope) == _elements(node, scope)]

    after = _search(exponential, partial(_forward_users, scope=scope), scope)
    # There is a probability for each exponential, or for each but a row's sink.
    counts = _elements(exponential, scope), normal(_elements(exponential, scope) - _elements(total, scope))
    for second in (node for node in after if aten_name(node) in _PRODUCTS):
        lhs, rhs = (operand in after for operand in operands(second)[:2])
        if lhs == rhs or (scores := _elements(operands(second)[:2][rhs], scope)) not in counts:
            continue
        firsts = [node for node in _search(exponential, as_large_arguments, scope) if aten_name(node) in _PRODUCTS]
        first = next((node for node in firsts if _elements(node, scope) == scores), next(iter(firsts), None))
        return WrittenOut(first, total, second, is_transposed=rhs) if first else None
    return None


def _elements(node: Node, scope: Scope) -> Size:
    return prod(scope.shape(node))


def _forward_users(node: Node, scope: Scope) -> list[Node]:
    """Return the node's users in the forward pass, apart from those that ask for its sizes."""
    return [user for user in scope.flow.users(node) if not is_backward(user) and not isinstance(fake(user), SymInt)]


def _search(start: Node, neighbours: Callable[[Node], Iterable[Node]], scope: Scope) -> list[Node]:
    """Return the nearest nodes in the graph's order. The search goes no further than a product or a library call."""
    found = [start]
    for node in found:
        if len(found) < _SEARCH_LIMIT and not needs_memory(node) and not scope.flow.producer(node):
            found += [other for other in neighbours(node) if other not in found]
    return scope.flow.in_order(node for node in found if not scope.flow.producer(node))


def _following(found: WrittenOut, scope: Scope) -> set[Node]:
    """Return the first product, and all that the forward pass computes from it with no product or library call."""

    def users(node: Node) -> list[Node]:
        return [user for user in _forward_users(node, scope) if not needs_memory(user)]

    return reachable([found.first], users)


def _ancestors(node: Node, among: set[Node]) -> set[Node]:
    return reachable([node], lambda user: among.intersection(user.all_input_nodes))


def _draft(found: WrittenOut, first: Contraction, scope: Scope, rows: Rows) -> Draft:
    _, _, key_count, value_size = found.sizes(scope)

    def matrix(*sides: tuple[str, Size] | None) -> Placed:
        """Place a tensor of the second product, as it would be if that were not transposed. None is the queries."""
        dimensions = [spread(*side)[0] if side else rows.query_index for side in sides]
        batch = (rows.batch_index,) if fake(found.node).dim() == 3 else ()
        return Placed(found.node, (*batch, *dimensions[:: -1 if found.is_transposed else 1]))

    following = _following(found, scope)
    chain = follow_result(matrix(None, ("n", value_size)), [found.first, found.node], scope, following)
    output = chain[-1].node
    inside = _ancestors(output, following | {placed.node for placed in chain})
    if any(user not in inside for node in inside - {output} for user in readers_of(node, scope)):
        raise Refusal(Cause.STRUCTURE, "the program uses its scores or probabilities elsewhere, so they must be stored")
    if sum(not viewed(node) for node in inside) > _MAX_OPERATORS:
        raise Refusal(Cause.COST, f"more than {_MAX_OPERATORS} operators lie between its two products")
    if found.values in inside:
        raise Refusal(Cause.STRUCTURE, "its values are made from its scores")

    dtype = known_dtype(found.values)
    reader = ScoreReader(scope, output, key_count, inside)
    scoring = _FirstProduct(first, dtype, reader)
    weights = coordinates_of(matrix(None, ("n", key_count)).index_map)
    reader.given = {found.first: scoring.read, found.node: lambda at: reader.read(found.probabilities, weights)}
    # The result's columns are called k here, so that they aren't taken for keys.
    at = tuple(
        index.map_subaxes("n", lambda sub: replace(sub, axis="k")) for index in coordinates_of(chain[-1].index_map)
    )
    softmax = find_softmax(reader.read(output, at), reader.builder)

    weighed = coordinates_of(matrix(("k", key_count), ("n", value_size)).index_map)
    values, _ = read_operand(without_scales(trail(found.values, weighed, output, scope)), dtype, output, scope)
    queries, keys = scoring.operands
    if "n" in axes_of(queries)[-1] or "m" in axes_of(keys)[-1] | axes_of(values)[-1]:
        raise Refusal(Cause.STRUCTURE, "its two products don't have the same batch")
    program = tuple(reader.builder.ops)
    attention = Attention(
        queries, keys, values, first.k, value_size, key_count, program_of(program, softmax.scores),
        *epilogue_of(chain, scope),
        sink=None if softmax.sink is None else program_of(program, softmax.sink),
        is_safe=softmax.is_safe,
    )  # fmt: skip
    return Draft(attention, rows, first, [found.first, found.node], output, reader)


class _FirstProduct:
    """Reads the first product's operands, once the reader of the scores has reached it and so knows where."""

    def __init__(self, contraction: Contraction, dtype: DType, reader: ScoreReader) -> None:
        self.contraction = contraction
        self.dtype = dtype
        self.reader = reader
        self.operands: list[Program] = []  # the queries and the keys

    def read(self, at: Coordinates) -> int:
        if self.operands:
            raise Refusal(Cause.STRUCTURE, "each probability needs more of the first product than its own score")
        reader, node = self.reader, self.contraction.node
        builder, scope = reader.builder, reader.scope
        *batch, row, column = at
        (depth,) = coordinates_of(spread("k", self.contraction.k))
        lhs, rhs, bias = operands(node)
        sides = [(lhs, (*batch, row, depth)), (rhs, (*batch, depth, column))]
        scale = self.contraction.alpha
        for operand, coordinates in sides[:: -1 if "n" in row.axes else 1]:
            steps = trail(operand, coordinates, reader.anchor, scope)
            program, factor = read_operand(steps, self.dtype, reader.anchor, scope)
            self.operands.append(program)
            scale *= factor

        def scaled(value: int, factor: float) -> int:
            return value if factor == 1 else builder.apply("mul", value, builder.constant(factor, DType.F32))

        scores = scaled(builder.add(Op("product", DType.F32, index=0)), scale)
        if bias and self.contraction.bias:
            addend = builder.cast(reader.read(bias, broadcast_to(at, scope.shape(bias))), DType.F32)
            scores = builder.apply("add", scores, scaled(addend, argument(node, "beta")))
            return builder.with_mask_rounded(scores, known_dtype(node))
        return builder.cast(scores, known_dtype(node))
