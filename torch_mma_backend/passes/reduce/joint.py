"""Prepares the products that the forward pass reduces, on the joint graph of forward and backward.

A loss's logits are saved, and the step has Inductor's three products. Only where memory is short, or the program says
so, does the backward pass compute them again. Either way the forward pass is respelled so that it can be split later.
"""

import operator
from dataclasses import replace
from functools import cache, partial

import torch
from torch.fx import Graph, Node

from ...compat import graph as ops
from ...compat import shapes
from ...compat.graph import argument, fake, is_backward
from ...errors import Cause, Refusal
from ...planning.payoffs import bands_cost_no_time, bands_halve_peak, crowds_memory
from ...runtime.precision import Precision
from ...strategies.vendor.bands import BAND_MULTIPLE
from ..graph.edits import call_beside
from ..graph.nodes import aten_name, descendants, dim_of, reachable, tensor_arguments
from ..graph.scope import Symbols
from ..settings import Settings
from .editor import Editor, Slicer
from .products import ReducedProduct, has_softmax, reduced_products
from .recompute import Sources, recompute_in_bands, spell_out_scatters, trains_columns
from .split import try_split
from .unrounded import leave_unrounded, recomputes_a_step, widen_after_saved

aten = torch.ops.aten


def prepare_reductions(graph: Graph, settings: Settings) -> None:
    if not settings.options.cross_region:
        return
    symbols = Symbols()
    sources = cache(partial(Sources, graph))  # made before the first edit, if there is any
    for reduced in reduced_products(graph, settings, symbols, joint=True):
        wants_bands = _can_recompute(reduced) and _should_recompute(reduced, settings)
        may_split = not reduced.is_needed_later or has_softmax(reduced.sinks)
        if not (reduced.forward and (wants_bands or may_split)):
            continue
        if (trial := try_split(reduced, reduced.forward, symbols)) is None:
            continue
        trial.editor.undo()
        held = sources()
        if wants_bands and _try_bands(reduced, held, symbols, settings.precision):
            continue
        if may_split:
            _prepare_without_bands(reduced, symbols)


def _can_recompute(reduced: ReducedProduct) -> bool:
    has_bands = aten_name(reduced.product) in ("mm", "addmm") and reduced.scores.n > BAND_MULTIPLE
    return has_bands and bool(reduced.backward) and not reduced.stored and not recomputes_a_step(reduced)


def _should_recompute(reduced: ReducedProduct, settings: Settings) -> bool:
    """Whether to trade a fourth product for the memory of the first. A checkpoint has made that trade already."""
    product = reduced.product
    scores = reduced.scores
    if settings.options.coverage == "all":
        return True
    if ops.is_recomputed(product):
        return bands_cost_no_time(scores, reduced.target)
    is_asked = ops.memory_budget(product) < 1
    rows = fake(product).shape[0]
    if is_asked and (settings.options.batch_invariant or not isinstance(rows, int)):
        return True  # the graph is also for calls with more rows, which may be why the program asks
    if not settings.options.batch_invariant:
        scores = replace(scores, rows=shapes.example_value(rows) or scores.rows)
    is_wanted = is_asked or crowds_memory(scores, reduced.target)
    return is_wanted and bands_halve_peak(scores, trains_head=trains_columns(reduced))


def _try_bands(reduced: ReducedProduct, sources: Sources, symbols: Symbols, precision: Precision) -> bool:
    """Have the backward pass compute the product again in bands, and return whether that could be done."""
    editor = Editor(reduced.product, symbols)

    def edit() -> None:
        recompute_in_bands(reduced, reduced.backward, editor)
        sources.hold(reduced, editor)
        _respell_forward(reduced, editor, is_saved=False)

    if not editor.tries(edit):
        return False
    editor.keep()
    # Under a checkpoint or a budget, the partitioner would take a fifth product to get these few numbers back.
    if ops.is_checkpointed(reduced.product) or ops.memory_budget(reduced.product) < 1:
        for sink in reduced.forward:
            if aten_name(sink) in ("amax", "sum"):
                ops.always_save(sink)
    products = [product for product in (reduced.product, *editor.products) if product.users]
    leave_unrounded(products, [*reduced.forward, *(node for node in editor.added if node.users)], precision)
    return True


def _prepare_without_bands(reduced: ReducedProduct, symbols: Symbols) -> None:
    """Prepare a product that is computed once. It is saved if the backward pass needs it."""
    editor = Editor(reduced.product, symbols)
    # What the program is given, casts or compares is rounded as in eager, and may be what the partitioner saves.
    is_private = bool(reduced.backward) and not reduced.stored and not recomputes_a_step(reduced)
    gradient = _gradient_of(reduced) if is_private else None

    def edit() -> None:
        _respell_forward(reduced, editor, is_saved=reduced.is_needed_later)
        spell_out_scatters(reduced, editor)

    if not editor.tries(edit):
        return
    editor.keep()
    if gradient and reduced.product.users:
        _offer_logits(reduced.product, gradient)
    if is_private:
        widen_after_saved(reduced, editor, [gradient] if gradient else reduced.backward)


def _respell_forward(reduced: ReducedProduct, editor: Editor, *, is_saved: bool) -> None:
    """Spell the forward pass so that its reductions can still be split after Inductor's passes."""
    late = descendants(reduced.forward)
    for member in reduced.members:
        editor.place = member
        if member in late and not is_backward(member):
            _keep_shift(member, editor)
        is_slice = aten_name(member) == "slice" and not is_backward(member) and member not in late
        if is_slice and (not is_saved or _is_all_that_is_used(member, reduced)):
            _slice_operand(member, reduced, editor)


def _is_all_that_is_used(part: Node, reduced: ReducedProduct) -> bool:
    """Whether the program has no use for the product but through this slice, so that the rest needn't be computed."""
    before = reachable(part.all_input_nodes, lambda node: reduced.members.keys() & node.all_input_nodes)
    return all(user in before or user is part for node in before & reduced.members.keys() for user in node.users)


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


def _gradient_of(reduced: ReducedProduct) -> Node | None:
    """Return the one gradient that the backward pass's matmuls read, if it is laid out as the product is."""
    factors = [operand for sink in reduced.backward if aten_name(sink) == "mm" for operand in tensor_arguments(sink)]
    upright = {factor.all_input_nodes[0] if aten_name(factor) == "permute" else factor for factor in factors}
    found = [node for node in upright if is_backward(node) and node in reduced.members]
    if len(found) != 1 or reduced.members[found[0]] != reduced.members[reduced.product]:
        return None
    return found[0] if fake(found[0]).dtype == fake(reduced.product).dtype else None


def _offer_logits(logits: Node, gradient: Node) -> None:
    """Spell the logits' gradient `where(False, logits, gradient)`, so that Inductor writes it over the saved logits.

    It does that only where the last step of a loop itself reads the buffer, and it cuts a long expression into steps
    by their number of operations. So a few casts would decide whether a step holds the logits once or twice.
    """
    with gradient.graph.inserting_before(gradient.next):
        never = call_beside(gradient, aten.full.default, [], False, dtype=torch.bool, device=fake(logits).device)
        offered = call_beside(gradient, aten.where.self, never, logits, gradient)
    gradient.replace_all_uses_with(offered, lambda user: user is not offered)
