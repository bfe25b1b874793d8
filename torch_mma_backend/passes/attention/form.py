"""Takes each attention of a graph in turn, and puts a region in its place or notes why it is left."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from torch.fx import Graph, Node

from ...compat import graph as ops
from ...errors import Cause, Refusal
from ...ir import Memory
from ...ir.chains import loaded
from ...ir.verify import verify_region
from ...planning.coverage import claim
from ...runtime.module import module_for
from ..custom_ops.markers import FENCE
from ..custom_ops.region import REGION
from ..fuse.form import Claimed, Decisions
from ..fuse.regions import FusedRegion, numbered
from ..graph.edits import call_beside
from ..graph.nodes import descendants, fake, is_backward, is_data_dependent, is_sdpa, positional
from ..graph.scope import Scope
from ..lower import rewrite
from ..match import is_contraction
from ..prepare.layouts import made_of_weights
from ..reduce.products import reduced_dims
from ..report import note_attention_left, note_attention_taken, note_products_left
from ..running import FAILED_PASSES, Failure, attempt, dump
from ..settings import Settings
from .draft import NEEDS_GRADIENT, Draft
from .sdpa import Call
from .sizes import ExactSymbols, Guards, Site, spare_measured_tensors
from .written_out import exponential_in, find_products


def form_attention(graph: Graph, settings: Settings) -> None:
    starts = [node for node in graph.nodes if (is_sdpa(node) and not is_backward(node)) or exponential_in(node)]
    if not starts:
        return
    scope, decisions = Scope(graph, settings), Decisions()
    scope.symbols = ExactSymbols.of(graph)
    scope.flow.drop_dead_code()
    left: list[Node] = []  # the sums of the softmaxes that stay
    for start, site in _sites(starts, scope):
        if isinstance(site, Failure):
            _note_failure(start, site, scope)
            left.append(start)
            continue
        decision = attempt("forming an attention region", partial(_decide, site, scope))
        if isinstance(decision, Claimed):
            fused = decision.fused
            call = scope.flow.add_call(REGION, fused.outputs[0], ())
            note_attention_taken(call, decision, scope)
            scope.flow.connect(call, fused.inputs, fused.outputs)
            decisions.claimed[call] = decision
        elif isinstance(site, Call):
            note_attention_left(site.node, decision.reason)
        else:
            note_products_left(site.first, site.node, site.sizes(scope), decision.reason, scope)
            left.append(start)
    if decisions.claimed:
        dump("After form_attention", decisions)
        rewrite(scope, decisions, {})
        spare_measured_tensors(graph)
    for total in left:
        _hide_from_inductor(total)


def _hide_from_inductor(total: Node) -> None:
    """Fence a softmax that is not over the last dimension. Inductor's patterns would call SDPA for it all the same."""
    if total.users and reduced_dims(total, rank := fake(positional(total)[0]).dim()) != [rank - 1]:
        with total.graph.inserting_after(total):
            fence = call_beside(total, FENCE, total)
        total.replace_all_uses_with(fence, lambda user: user is not fence)


def _note_failure(total: Node, failure: Failure, scope: Scope) -> None:
    """Have the report give the failure with the first product after a softmax, as it has no attention to list."""
    for product in scope.flow.in_order(filter(is_contraction, descendants([total])))[:1]:
        product.meta[FAILED_PASSES] = (*product.meta.get(FAILED_PASSES, ()), failure.reason)


def _sites(starts: list[Node], scope: Scope) -> Iterator[tuple[Node, Site | Failure]]:
    """Yield each attention after the node that it was found from, once the caller has dealt with the one before."""
    seen: set[Node] = set()
    for node in starts:
        if node not in scope.flow:
            continue
        found = Call(node) if is_sdpa(node) else attempt("finding an attention", partial(find_products, node, scope))
        if isinstance(found, Failure):
            yield node, found
        elif found and found.node not in seen:
            seen.add(found.node)
            yield node, found


def _decide(site: Site, scope: Scope) -> Claimed | Refusal | Failure:
    try:
        _check(site, scope)
        if guards := Guards.needed_by(site, scope):
            with guards.assumed(scope):
                _claim(site, scope)  # only a trial, so that an attention that is left costs no guard
            guards.add(scope)
        claimed = _claim(site, scope)
    except Refusal as refusal:
        return refusal.with_traceback(None)
    built = attempt("generating a kernel", partial(module_for, claimed.spec(scope.settings)))
    return built if isinstance(built, Failure) else claimed


def _check(site: Site, scope: Scope) -> None:
    site.check(scope)
    if ops.is_checkpointed(site.node) and ops.has_backward(scope.graph):
        raise Refusal(Cause.STRUCTURE, NEEDS_GRADIENT)
    if not scope.settings.options.cross_region:
        raise Refusal(Cause.COST, "mma.cross_region is off")
    if any(map(is_data_dependent, (*site.operands, *site.node.all_input_nodes))):
        raise Refusal(Cause.SIZES, "its sizes depend on data")
    if any(0 in scope.shape(operand) for operand in site.operands):
        raise Refusal(Cause.SIZES, "a dimension is empty, so there is nothing to multiply")


def _claim(site: Site, scope: Scope) -> Claimed:
    """Raises Refusal if the attention is left."""
    fused = _assemble(site.draft(scope), scope)
    if scope.settings.freezing and made_of_weights(scope.graph, scope.settings).issuperset(fused.inputs):
        raise Refusal(Cause.COST, "it reads only weights, so freezing computes it once")
    verdict = claim(fused.region, fused.first.target, scope.settings.options)
    if isinstance(verdict, Refusal):
        raise verdict
    return Claimed(fused, verdict)


def _assemble(draft: Draft, scope: Scope) -> FusedRegion:
    """Give the tensors names that say what they are for, so that equal layers have equal regions."""
    attention = draft.attention
    side_programs = attention.scores, attention.sink or ()
    stems: dict[str, str] = {}
    for stem, *programs in (
        ("q", attention.queries),
        ("k", attention.keys),
        ("v", attention.values),
        ("c", *side_programs),
    ):
        stems |= {tensor: stem for tensor in loaded(*programs) if tensor not in stems}
    names = numbered(stems | {draft.output.name: "out"})
    on_host = {op.memory.tensor for program in side_programs for op in program if op.kind == "scalar" and op.memory}
    inputs = []
    for tensor in stems:
        buffer = scope.buffer(tensor, scope.tensors[tensor], tensor in on_host)
        inputs.append(replace(buffer, strides=draft.reader.layouts.get(tensor, buffer.strides)))
    outputs = (scope.buffer(draft.output.name, draft.output),)
    region = attention.region(draft.rows.batch, draft.rows.m, draft.first.types, tuple(inputs), outputs)

    def renamed(memory: Memory) -> Memory:
        return replace(memory, tensor=names.get(memory.tensor, memory.tensor))

    region = region.map_tensors(lambda buffer: replace(buffer, name=names.get(buffer.name, buffer.name)), renamed)
    return FusedRegion(
        verify_region(region),
        draft.first,
        draft.roots,
        [scope.tensors[tensor] for tensor in stems],
        [draft.output],
        hoisted=[],
        operators=draft.reader.operators,
        notes=(),
        saves=True,
    )
