"""Takes each attention of a graph in turn, and puts a region in its place or notes why it is left."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch
from torch.fx import Graph, Node

from ...compat import graph as ops
from ...compat import shapes
from ...errors import Cause, Refusal
from ...families.attention import MAX_HEAD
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
from ..graph.nodes import CONVERT, aten_name, fake, is_backward, is_data_dependent, is_sdpa, positional
from ..graph.scope import Scope
from ..graph.views import lineage, viewed
from ..lower import rewrite
from ..prepare.layouts import made_of_weights
from ..reduce.products import reduced_dims
from ..report import note_attention_left, note_attention_taken, note_products_left
from ..running import Failure, attempt, dump
from ..settings import Settings
from .draft import NEEDS_GRADIENT, Draft
from .sdpa import Call
from .written_out import WrittenOut, exponential_in, find_products

Site = Call | WrittenOut


def form_attention(graph: Graph, settings: Settings) -> None:
    starts = [node for node in graph.nodes if (is_sdpa(node) and not is_backward(node)) or exponential_in(node)]
    if not starts:
        return
    scope, decisions = Scope(graph, settings), Decisions()
    scope.flow.drop_dead_code()
    left: list[WrittenOut] = []
    for site in _sites(starts, scope):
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
            left.append(site)
    if decisions.claimed:
        dump("After form_attention", decisions)
        rewrite(scope, decisions, {})
    for site in left:
        _hide_from_inductor(site.total)


def _hide_from_inductor(total: Node) -> None:
    """Fence a softmax that is not over the last dimension. Inductor's patterns would call SDPA for it all the same."""
    if total.users and reduced_dims(total, rank := fake(positional(total)[0]).dim()) != [rank - 1]:
        with total.graph.inserting_after(total):
            fence = call_beside(total, FENCE, total)
        total.replace_all_uses_with(fence, lambda user: user is not fence)


def _sites(starts: list[Node], scope: Scope) -> Iterator[Site]:
    """Yield each attention once the caller has dealt with the one before."""
    seen: set[Node] = set()
    for node in starts:
        if node not in scope.flow:
            continue
        if is_sdpa(node):
            yield Call(node)
        elif (found := find_products(node, scope)) and found.node not in seen:
            seen.add(found.node)
            yield found


def _decide(site: Site, scope: Scope) -> Claimed | Refusal | Failure:
    try:
        fused = _assemble(_draft(site, scope), scope)
    except Refusal as refusal:
        return refusal.with_traceback(None)
    if scope.settings.freezing and made_of_weights(scope.graph, scope.settings).issuperset(fused.inputs):
        return Refusal(Cause.COST, "it reads only weights, so freezing computes it once")
    verdict = claim(fused.region, fused.first.target, scope.settings.options)
    if isinstance(verdict, Refusal):
        return verdict
    claimed = Claimed(fused, verdict)
    built = attempt("generating a kernel", partial(module_for, claimed.spec(scope.settings)))
    return built if isinstance(built, Failure) else claimed


def _draft(site: Site, scope: Scope) -> Draft:
    site.check(scope)
    if ops.is_checkpointed(site.node) and ops.has_backward(scope.graph):
        raise Refusal(Cause.STRUCTURE, NEEDS_GRADIENT)
    if not scope.settings.options.cross_region:
        raise Refusal(Cause.COST, "mma.cross_region is off")
    if any(map(is_data_dependent, (*site.operands, *site.node.all_input_nodes))):
        raise Refusal(Cause.SIZES, "its sizes depend on data")
    if any(0 in scope.shape(operand) for operand in site.operands):
        raise Refusal(Cause.SIZES, "a dimension is empty, so there is nothing to multiply")
    # A kernel is built for one head size and one group, and neither changes from call to call as lengths do.
    if all(shapes.expected(size, 1) <= MAX_HEAD for size in site.head_sizes):
        for size in (*site.head_sizes, *site.head_counts, *_repeat_counts(site.operands[-1])):
            shapes.make_static(size)
    return site.draft(scope)


def _repeat_counts(values: Node) -> list[torch.SymInt]:
    """Return each count by which the values are repeated, if it is a quotient of dynamic sizes: `heads // kv_heads`."""

    def source_of(node: Node) -> Node | None:
        return positional(node)[0] if aten_name(node) == "clone" or node.target is CONVERT else viewed(node)

    repeats = (node for node in lineage(values, source_of) if aten_name(node) in ("expand", "repeat"))
    sizes = (fake(size) for node in repeats for size in positional(node)[1] if isinstance(size, Node))
    return [size for size in sizes if shapes.divides_by_a_symbol(size)]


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
