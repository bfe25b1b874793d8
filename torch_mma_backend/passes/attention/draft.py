"""What attention that is written out shares with a call of SDPA: a draft of its region, and where its result goes."""

from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass

from torch.fx import Node

from ...ir import Access, Attention, Builder, DType, IndexMap, Memory, Op, Program, Size, Store
from ...ir.program import loads
from ..graph.dataflow import needs_values
from ..graph.index_maps import view_index_map
from ..graph.nodes import CONVERT, aten_name, dtype_of, fake, known_dtype
from ..graph.scope import Scope
from ..graph.views import viewed
from ..match import Contraction, Placed
from .operands import Digit, Rows, digits_of
from .scores import ScoreReader

NEEDS_GRADIENT = "it needs a gradient, and our attention has no backward pass, so training keeps Inductor's path"


@dataclass(frozen=True)
class Draft:
    """An attention whose tensors still have the graph's names."""

    attention: Attention
    rows: Rows
    first: Contraction  # of queries and keys, with the types in which both products multiply
    roots: list[Node]  # the two products, or the call
    output: Node
    reader: ScoreReader


def with_shared_heads(draft_with: Callable[[Rows], Draft], batch: Size, queries: Size) -> Draft:
    """Draft an attention, and draft it again with more rows if some of its batch shares the keys and the values."""
    draft = draft_with(Rows.of([Digit(batch)], queries))
    operands = draft.attention.keys, draft.attention.values
    digits = digits_of(batch, (memory.access for operand in operands for _, memory in loads(operand)))
    return draft_with(Rows.of(digits, queries)) if any(digit.is_shared for digit in digits) else draft


def follow_result(start: Placed, roots: Sequence[Node], scope: Scope, late: Set[Node] = frozenset()) -> list[Placed]:
    """Return the result of the last of the `roots`, and what the kernel makes of it, up to the tensor that it writes.

    That takes in views, casts, the copy that puts a token's heads side by side, and a division by a node in `late`.
    """
    chain = [start]
    written = 1
    while len(users := readers_of(chain[-1].node, scope)) == 1:
        (user,) = users
        index_map = _passed_on(chain[-1], user, scope, late)
        if index_map is None or not all(scope.effects.may_move(root, user) for root in roots):
            break
        chain.append(Placed(user, index_map))
        is_contiguous = Access.of(index_map, scope.strides(user)).contiguous_axis() == "n"
        if not viewed(user) and (is_contiguous or aten_name(user) in ("div", "mul")):
            written = len(chain)
    return chain[:written]


def readers_of(node: Node, scope: Scope) -> list[Node]:
    return [user for user in scope.flow.users(node) if needs_values(user, node)]


def _passed_on(value: Placed, user: Node, scope: Scope, late: Set[Node]) -> IndexMap | None:
    dtype = dtype_of(user)
    if dtype not in (DType.F16, DType.BF16, DType.F32) or fake(user).device != fake(value.node).device:
        return None
    if viewed(user):
        return view_index_map(user, value.index_map, scope.symbols)
    others = [source for source in user.all_input_nodes if source is not value.node]
    divides = aten_name(user) in ("div", "mul") and len(others) == 1 and others[0] in late and not user.kwargs
    keeps_shape = scope.shape(user) == scope.shape(value.node)
    return (
        value.index_map if keeps_shape and (divides or user.target is CONVERT or aten_name(user) == "clone") else None
    )


def epilogue_of(chain: Sequence[Placed], scope: Scope) -> tuple[Program, tuple[Store]]:
    """Return the second product's epilogue and its store, from the result of `follow_result`."""
    builder = Builder()
    value = builder.add(Op("product", DType.F32, index=0))
    for placed in chain:
        value = builder.cast(value, known_dtype(placed.node))
    program, (stored,) = builder.finish([value])
    output = chain[-1]
    memory = Memory(scope.name(output.node), Access.of(output.index_map, scope.strides(output.node)))
    return program, (Store(stored, memory),)
