"""A call of SDPA. With few queries, as in a decode step, it is a region like any other attention."""

import math
import operator
from dataclasses import dataclass
from functools import partial

import torch
from torch.fx import Node

from ...compat.shapes import example_value, require, statically_known_true
from ...errors import Cause, Refusal
from ...ir import Access, Attention, DType, Op, Program, Types
from ...ir.attention import program_of
from ...ir.indexing import reshape, spread
from ...ir.sizes import bounds, is_static, normal, prod, quotient
from ..graph.coordinates import Coordinates, broadcast_to, coordinates_of, divided
from ..graph.nodes import argument, aten_name, dtype_of, fake, is_backward, known_dtype
from ..graph.scope import Scope
from ..match import Contraction, Placed
from .draft import NEEDS_GRADIENT, Draft, epilogue_of, follow_result, with_shared_heads
from .operands import Rows, read_operand, trail, without_scales
from .scores import ScoreReader

FEW_QUERIES = 16  # a decode step has one, or a few drafted tokens
FLASH = "_scaled_dot_product_flash_attention"


@dataclass(frozen=True)
class Call:
    """The arguments of one of SDPA's operators. Its tensors are [sequences, heads, positions, head size]."""

    node: Node

    @property
    def operands(self) -> tuple[Node, Node, Node]:
        return argument(self.node, "query"), argument(self.node, "key"), argument(self.node, "value")

    @property
    def mask_name(self) -> str:
        return "attn_mask" if aten_name(self.node).endswith("_for_cpu") else "attn_bias"

    @property
    def mask(self) -> Node | None:
        return argument(self.node, self.mask_name)

    @property
    def is_causal(self) -> bool:
        return bool(argument(self.node, "is_causal"))

    @property
    def has_dropout(self) -> bool:
        return argument(self.node, "dropout_p") != 0

    @property
    def result(self) -> Node | None:
        """The attention's output, if the program uses that and nothing else, such as the logsumexp."""
        used = [user for user in self.node.users if user.users or user.target is not operator.getitem]
        return used[0] if len(used) == 1 and used[0].target is operator.getitem and used[0].args[1] == 0 else None

    @property
    def head_sizes(self) -> list[int | torch.SymInt]:
        return [fake(operand).shape[-1] for operand in self.operands]

    @property
    def head_counts(self) -> list[int | torch.SymInt]:
        """The heads of the queries, the keys and the values, if the call itself forms groups of them."""
        counts = [fake(operand).shape[-3] for operand in self.operands]
        return [] if all(statically_known_true(count == counts[0]) for count in counts) else counts

    @property
    def key_count(self) -> int | torch.SymInt:
        return fake(self.operands[1]).shape[-2]

    def is_head_size(self, size: torch.SymInt, scope: Scope) -> bool:
        """It is, since the call says which dimension is a head's."""
        return True

    def check(self, scope: Scope) -> None:
        """Raise Refusal if the call is the vendor's whatever its heads are."""
        query, key, _ = self.operands
        queries, keys = scope.shape(query)[-2], scope.shape(key)[-2]
        if any(is_backward(reader) for user in self.node.users for reader in scope.flow.consumers(user)):
            raise Refusal(Cause.STRUCTURE, NEEDS_GRADIENT)
        if bounds(queries)[1] > FEW_QUERIES:
            count = "many" if is_static(queries) else "a dynamic number of"
            raise Refusal(Cause.COST, f"SDPA with {count} queries has a fused kernel of its own, the vendor's")
        if bounds(normal(keys - queries))[1] <= 0:
            raise Refusal(Cause.COST, "SDPA with no more keys than queries has a fused kernel of its own, the vendor's")
        if self.has_dropout:
            raise Refusal(Cause.STRUCTURE, "it has dropout, which the vendor's kernel draws")
        if self.result is None:
            raise Refusal(Cause.STRUCTURE, "the program uses more than its output, such as its logsumexp")
        if self.is_causal and aten_name(self.node) == FLASH:
            raise Refusal(
                Cause.STRUCTURE, "where a causal mask starts is up to the flash kernel, with fewer queries than keys"
            )

    def draft(self, scope: Scope) -> Draft:
        """Raises Refusal if it can't be a region."""
        query, key, _ = self.operands
        dtype = dtype_of(query)
        target = scope.settings.targets.get(fake(query).device)
        if target is None:
            raise Refusal(Cause.TARGET, f"it runs on {fake(query).device}, for which there is no target")
        if dtype not in (DType.F16, DType.BF16, DType.F32) or any(
            dtype_of(other) is not dtype for other in self.operands
        ):
            raise Refusal(Cause.TYPES, f"it is in {fake(query).dtype}, and our softmax is in float32")
        if any(fake(operand).dim() != 4 for operand in self.operands):
            raise Refusal(Cause.SIZES, "its tensors don't have four dimensions")
        self._require_sizes()
        sequences, heads, queries, head_size = scope.shape(query)
        batch = prod([sequences, heads])
        types = Types(dtype, dtype, DType.F32, dtype)  # SDPA follows none of torch's precision switches
        sizes = batch, queries, scope.shape(key)[2], head_size
        first = Contraction(self.node, target, types, *sizes, Placed(query, ()), Placed(key, ()), ())
        return with_shared_heads(partial(_draft, self, first, scope), batch, queries)

    def _require_sizes(self) -> None:
        """Guard on the sizes that must agree. The vendor's kernel checks them when it runs, and tracing does not."""
        query, key, value = (fake(operand).shape for operand in self.operands)
        pairs = [(key[0], query[0]), (value[0], query[0]), (key[3], query[3]), (value[2], key[2])]
        if self.mask:
            aligned = zip(fake(self.mask).shape[::-1], (key[2], *query[2::-1]), strict=False)
            pairs += [(own, whole) for own, whole in aligned if not statically_known_true(own == 1)]
        if any(example_value(own) != example_value(whole) for own, whole in pairs):
            raise Refusal(Cause.SIZES, "its tensors disagree about their sizes")
        for own, whole in pairs:
            require(own == whole, "The tensors of scaled_dot_product_attention disagree about their sizes.")


def _draft(call: Call, first: Contraction, scope: Scope, rows: Rows) -> Draft:
    query, key, value = call.operands
    sequences, heads, _, _ = scope.shape(query)
    value_size = scope.shape(value)[-1]
    leading = reshape((rows.batch_index,), (sequences, heads))
    assert call.result
    if leading is None:
        raise Refusal(Cause.SIZES, "its groups of heads don't provably divide its heads")
    chain = follow_result(
        Placed(call.result, (*leading, rows.query_index, *spread("n", value_size))), [call.node], scope
    )
    output = chain[-1].node
    sequence, head, row = coordinates_of((*leading, rows.query_index))

    def operand(node: Node, *sides: Access) -> Program:
        group = quotient(heads, scope.shape(node)[1])
        if group is None or (parts := divided(head, group)) is None:
            raise Refusal(Cause.SIZES, "its groups of heads don't provably divide its heads")
        at = sequence, parts[0], *sides
        return read_operand(without_scales(trail(node, at, output, scope)), known_dtype(query), output, scope)[0]

    depth, column = coordinates_of((*spread("k", first.k), *spread("n", first.n)))
    reader = ScoreReader(scope, output, first.n)
    attention = Attention(
        operand(query, row, depth),
        operand(key, column, depth),
        operand(value, *coordinates_of((*spread("k", first.n), *spread("n", value_size)))),
        first.k, value_size, first.n,
        _scores(call, first, (sequence, head, row, column), reader),
        *epilogue_of(chain, scope),
        is_safe=True,
        from_sdpa=True,
    )  # fmt: skip
    return Draft(attention, rows, first, [call.node], output, reader)


def _scores(call: Call, first: Contraction, at: Coordinates, reader: ScoreReader) -> Program:
    builder = reader.builder
    scale = argument(call.node, "scale")
    if not is_static(first.k) or not isinstance(scale, int | float | None):
        raise Refusal(Cause.SIZES, "its head size or its scale is dynamic")
    factor = builder.constant(1 / math.sqrt(first.k) if scale is None else scale, DType.F32)
    scores = builder.apply("mul", builder.add(Op("product", DType.F32, index=0)), factor)
    excluded = builder.constant(-math.inf, DType.F32)
    if call.is_causal:
        query, key = (reader.position(index, DType.I64) for index in at[2:])
        scores = builder.apply("where", builder.apply("le", key, query, dtype=DType.BOOL), scores, excluded)
    if call.mask:
        mask = reader.read(call.mask, broadcast_to(at, reader.scope.shape(call.mask)))
        if fake(call.mask).dtype is torch.bool:
            scores = builder.apply("where", mask, scores, excluded)
        else:
            scores = builder.apply("add", scores, builder.cast(mask, DType.F32))
    return program_of(tuple(builder.ops), scores)
