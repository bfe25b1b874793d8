"""Whether a prologue with row statistics leaves Inductor nothing of them to compute."""

from collections.abc import Callable

from torch.fx import Node

from ...ir.factoring import reading_statistics
from ...ir.program import axes_of
from ..graph.nodes import aten_name, base_of
from ..match.matmuls import is_contraction, operands
from .norms import has_two_results, reduced_by
from .reader import Reader
from .translate import is_pointwise

_SEARCH_LIMIT = 64


def is_all_for(reader: Reader, rematerialises: Callable[[Node], bool]) -> bool:
    """Whether what the reader has normalised goes only to contractions that will do the same, as Q, K and V do.

    Otherwise Inductor's kernel would stay, and write the result as cheaply as not.
    """
    flow, program, computed = reader.scope.flow, tuple(reader.builder.ops), {node for node, _ in reader.computed}
    axes, normalised = axes_of(program), reading_statistics(program)
    pending = [node for (node, _), value in reader.computed.items() if value in normalised and "k" in axes[value]]
    seen = set(pending)
    while pending:
        node = pending.pop()
        for user in flow.consumers(node):
            if user in computed or user in seen or has_two_results(user) or reduced_by(user):
                continue
            if rematerialises(user) and (not is_contraction(user) or _is_left_operand(node, user, reader)):
                continue
            # A sibling may cast or quantise it in nodes of its own.
            is_cast = is_pointwise(user) or aten_name(user) == "convert_element_type"
            if (
                not is_cast
                or len(seen) > _SEARCH_LIMIT
                or reader.scope.effects.to_hoist([user], reader.anchor, {reader.anchor}) is None
            ):
                return False
            seen.add(user)
            pending.append(user)
    return True


def _is_left_operand(node: Node, contraction: Node, reader: Reader) -> bool:
    """With the anchor's rows, so that it takes the same statistics."""
    (lhs, rhs, _), scope = operands(contraction), reader.scope
    model = operands(reader.anchor)[0]
    is_alike = (scope.shape(lhs), scope.strides(lhs)) == (scope.shape(model), scope.strides(model))
    return is_alike and base_of(lhs) is node and base_of(rhs) is not node
