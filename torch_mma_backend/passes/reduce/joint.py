"""On forward and backward together: makes ready the products that the forward pass only reduces."""

import operator
from functools import cache, partial

import torch
from torch.fx import Graph, Node

from ...planning.payoffs import recomputing_pays
from ...strategies.vendor.bands import BAND_MULTIPLE
from ..graph.nodes import argument, aten_name, fake, is_backward, tensor_arguments
from ..graph.symbols import Symbols
from ..settings import Settings
from .editor import Editor, Unsuited, descendants
from .family import ProductFamily, families
from .recompute import recompute_in_bands
from .slicing import Slicer
from .sources import Sources
from .split import try_split
from .unrounded import leave_unrounded, recomputes_a_step

aten = torch.ops.aten


def prepare_reductions(graph: Graph, settings: Settings) -> None:
    symbols = Symbols()
    sources = cache(partial(Sources, graph))  # made before the first edit, if there is any
    for family in families(graph, settings, symbols, joint=True):
        forward = [sink for sink in family.sinks if not is_backward(sink)]
        backward = [sink for sink in family.sinks if is_backward(sink)]
        if backward and not _may_recompute(family, settings):
            continue
        if not forward or (trial := try_split(family, forward, symbols)) is None:
            continue
        trial.editor.undo()
        editor = Editor(family.product, symbols)
        if editor.tries(partial(_prepare, family, forward, backward, sources(), editor)):
            editor.keep()
            if backward:
                products = [product for product in (family.product, *editor.products) if product.users]
                leave_unrounded(
                    products, [*forward, *(node for node in editor.added if node.users)], settings.precision
                )


def _prepare(
    family: ProductFamily, forward: list[Node], backward: list[Node], sources: Sources, editor: Editor
) -> None:
    """`forward` and `backward` are the family's sinks in each pass."""
    late = descendants(forward)
    if backward:
        recompute_in_bands(family, backward, editor)
        sources.hold(family, editor)
    for member in family.members:
        editor.place = member
        if member in late and not is_backward(member):
            _keep_shift(member, editor)
        elif aten_name(member) == "slice" and not is_backward(member):
            _slice_operand(member, family, editor)


def _may_recompute(family: ProductFamily, settings: Settings) -> bool:
    if (
        aten_name(family.product) not in ("mm", "addmm")
        or family.scores.n <= BAND_MULTIPLE
        or recomputes_a_step(family)
    ):
        return False
    return settings.options.coverage == "all" or recomputing_pays(family.scores, family.target)


def _keep_shift(node: Node, editor: Editor) -> None:
    """Inductor turns `x * s - max(x * s)` into `(x - max(x)) * s`, which is no shift. It leaves an addition alone."""
    if node.target is not aten.sub.Tensor or len(tensor_arguments(node)) != 2 or node.kwargs:
        return
    value, shift = tensor_arguments(node)
    scaled = tensor_arguments(value)[0] if aten_name(value) == "convert_element_type" else value
    if aten_name(scaled) in ("mul", "div") and aten_name(shift) == "amax":
        editor.replace(node, editor(aten.add.Tensor, value, editor(aten.neg.default, shift)))


def _slice_operand(node: Node, family: ProductFamily, editor: Editor) -> None:
    """`(x @ w)[:, :-1]` is `x[:, :-1] @ w`, which has no rows for its kernel to skip."""
    (source,), (dim, start, end, step) = tensor_arguments(node), (argument(node, each) for each in _SLICE)
    assert isinstance(dim, int)
    dim, start = dim % fake(node).dim(), start or 0
    whole, kept = (editor.symbols.size(fake(each).shape[dim]) for each in (source, node))
    if whole == kept:
        editor.replace(node, editor(aten.alias.default, source))
        return
    if step != 1 or not isinstance(start, int) or not isinstance(end, int):
        raise Unsuited
    size = kept
    if not isinstance(kept, int):
        if not isinstance(dropped := whole - kept, int) and not dropped.is_Integer:
            raise Unsuited
        size = editor(operator.sub, editor.size(source, dim), int(dropped))
    editor.replace(node, Slicer(family, editor, start, end, size).of(source, dim))


_SLICE = "dim", "start", "end", "step"
