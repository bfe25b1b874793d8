"""Prepares the products that the forward pass only reduces, on the joint graph of forward and backward."""

import operator
from collections.abc import Iterable
from functools import cache, partial

import torch
from torch.fx import Graph, Node

from ...compat.graph import argument, fake, is_backward
from ...errors import Cause, Refusal
from ...planning.payoffs import recomputing_pays
from ...runtime.precision import Precision
from ...strategies.vendor.bands import BAND_MULTIPLE
from ..graph.edits import call_beside, respell, widen
from ..graph.nodes import BAND, RECOMPUTED, aten_name, dim_of, is_16_bit, is_asked_rounding, reachable, tensor_arguments
from ..graph.scope import Symbols
from ..graph.views import viewed
from ..match import operands
from ..settings import Settings
from .editor import Editor, Slicer, descendants
from .products import REDUCTIONS, ReducedProduct, is_elementwise, reduced_products
from .recompute import Sources, recompute_in_bands
from .split import try_split

aten = torch.ops.aten
_STEPS = ("round", "floor", "ceil", "trunc", "sign", "fmod", "remainder")


def prepare_reductions(graph: Graph, settings: Settings) -> None:
    if not settings.options.cross_region:
        return
    symbols = Symbols()
    sources = cache(partial(Sources, graph))  # made before the first edit, if there is any
    for reduced in reduced_products(graph, settings, symbols, joint=True):
        forward = [sink for sink in reduced.sinks if not is_backward(sink)]
        backward = [sink for sink in reduced.sinks if is_backward(sink)]
        if backward and not _may_recompute(reduced, settings):
            continue
        if not forward or (trial := try_split(reduced, forward, symbols)) is None:
            continue
        trial.editor.undo()
        editor = Editor(reduced.product, symbols)
        if editor.tries(partial(_prepare, reduced, forward, backward, sources(), editor)):
            editor.keep()
            if backward:
                products = [product for product in (reduced.product, *editor.products) if product.users]
                ends = [*forward, *(node for node in editor.added if node.users)]
                _leave_unrounded(products, ends, settings.precision)


def _prepare(
    reduced: ReducedProduct, forward: list[Node], backward: list[Node], sources: Sources, editor: Editor
) -> None:
    """Edit the graph for one product. `forward` and `backward` are its sinks in each pass."""
    late = descendants(forward)
    if backward:
        recompute_in_bands(reduced, backward, editor)
        sources.hold(reduced, editor)
    for member in reduced.members:
        editor.place = member
        if member in late and not is_backward(member):
            _keep_shift(member, editor)
        elif aten_name(member) == "slice" and not is_backward(member):
            _slice_operand(member, reduced, editor)


def _may_recompute(reduced: ReducedProduct, settings: Settings) -> bool:
    has_bands = aten_name(reduced.product) in ("mm", "addmm") and reduced.scores.n > BAND_MULTIPLE
    if not has_bands or _recomputes_a_step(reduced):
        return False
    return settings.options.coverage == "all" or recomputing_pays(reduced.scores, reduced.target)


def _keep_shift(node: Node, editor: Editor) -> None:
    """Spell `x * s - max(x * s)` as an addition. Inductor would make it `(x - max(x)) * s`, which is no shift."""
    if node.target is not aten.sub.Tensor or len(tensor_arguments(node)) != 2 or node.kwargs:
        return
    value, shift = tensor_arguments(node)
    scaled = tensor_arguments(value)[0] if aten_name(value) == "convert_element_type" else value
    if aten_name(scaled) in ("mul", "div") and aten_name(shift) == "amax":
        editor.replace(node, editor(aten.add.Tensor, value, editor(aten.neg.default, shift)))


def _slice_operand(node: Node, reduced: ReducedProduct, editor: Editor) -> None:
    """Turn `(x @ w)[:, :-1]` into `x[:, :-1] @ w`, which has no rows for its kernel to skip."""
    source, start, end, step = (argument(node, name) for name in ("self", "start", "end", "step"))
    dim, start = dim_of(node), start or 0
    whole, kept = (editor.symbols.size(fake(tensor).shape[dim]) for tensor in (source, node))
    if whole == kept:
        editor.replace(node, editor(aten.alias.default, source))
        return
    if step != 1 or not isinstance(start, int) or not isinstance(end, int):
        raise Refusal(Cause.SIZES, "a slice of it has a step or dynamic bounds")
    size = kept
    if not isinstance(kept, int):
        if not isinstance(dropped := whole - kept, int) and not dropped.is_Integer:
            raise Refusal(Cause.SIZES, "a slice of it drops a dynamic number of rows")
        size = editor(operator.sub, editor.size(source, dim), int(dropped))
    editor.replace(node, Slicer(reduced, editor, start, end, size).of(source, dim))


def _recomputes_a_step(reduced: ReducedProduct) -> bool:
    """Whether the backward pass needs a value that the last bit of the product could change by much.

    That is a cast that the program asks for, a comparison or a `floor`. Such a value must be saved.
    """
    members = reduced.members.keys()
    needed = reachable(filter(is_backward, members), lambda member: members & tensor_arguments(member))
    return any(_is_step(member) for member in needed if not is_backward(member))


def _is_step(node: Node) -> bool:
    return aten_name(node) in _STEPS or is_asked_rounding(node) or not fake(node).is_floating_point()


def _leave_unrounded(products: list[Node], ends: Iterable[Node], precision: Precision) -> None:
    """Keep in f32 all that lies between the products and `ends`. The forward pass's `precision` holds for both passes.

    The two passes sum K in different orders. A logit near 4,112 may then round to the bf16 4,096 in one and to 4,128 in
    the other, which makes its probability exp(32). Unrounded, the two differ by the last bits of an f32.
    """
    for product in products:
        product.meta[RECOMPUTED] = precision
    narrow = [product for product in products if is_16_bit(product)]
    between, wide = descendants(narrow) & reachable(ends, lambda node: node.all_input_nodes), dict[Node, None]()
    for node in sorted({*narrow, *between}):
        if node in narrow:
            _take_product_apart(node)
        if node in narrow or (_carries_values(node) and not wide.keys().isdisjoint(node.all_input_nodes)):
            wide[node] = None
    widen(list(wide))


def _carries_values(node: Node) -> bool:
    if not (isinstance(fake(node), torch.Tensor) and fake(node).is_floating_point()) or is_asked_rounding(node):
        return False
    return bool(viewed(node)) or is_elementwise(node) or aten_name(node) in (*REDUCTIONS, "slice_scatter")


def _take_product_apart(node: Node) -> None:
    """Put an f32 product before the node, which then only adds its bias. torch 2.11 can't trace both in one."""
    lhs, rhs, bias = operands(node)
    alpha = argument(node, "alpha")
    beta = argument(node, "beta")
    with node.graph.inserting_before(node):
        result = call_beside(node, aten.mm.dtype, lhs, rhs, torch.float32)
        result.meta |= {key: node.meta[key] for key in (BAND, RECOMPUTED) if key in node.meta}
        if alpha not in (None, 1):
            result = call_beside(node, aten.mul.Tensor, result, alpha)
    if bias and beta != 0:
        respell(node, aten.add.Tensor, result, bias, **({} if beta == 1 else {"alpha": beta}))
    else:
        respell(node, aten.alias.default, result)
