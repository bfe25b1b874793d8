"""Says where the regions' tensors lie in memory. A result is written where a copy would put it, so the copy goes.

    cat([relu(x @ a), y], 1)        the kernel stores through `m * (n + width of y) + n`, and only y is copied
    p.sub_(0.02 * (g @ m))          the kernel writes the new value of p over the old one

The result then lives there, so every region that reads it is given the destination's strides too.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from torch.fx import Node

from ..analysis.addressing import sectors
from ..ir import Access, Buffer, Memory, Region, Size
from ..ir.program import loads
from ..ir.relayout import dense_order, memories_of, relaid, with_buffer
from ..ir.sizes import is_static, normal, prod
from ..ir.verify import verify_region
from .custom_ops.region import Window
from .fuse.form import Decisions
from .fuse.regions import FusedRegion
from .graph.destinations import fits_input, fits_slice, pieces_of
from .graph.nodes import ZERO_PADDED, aten_name, dim_of, fake, is_tagged_pointwise, needs_memory
from .graph.scope import Scope
from .graph.views import base_of, beneath_views
from .match import is_contraction

_MOST_INLINED = 8  # pieces of a `cat` that Inductor computes within the loops that read it
Changes = dict[Node, FusedRegion]  # by their calls, the writer's first


@dataclass(frozen=True)
class Join:
    """A `cat` whose layout is ours to fix."""

    dim: int
    order: list[int]  # of its dimensions in memory, outermost first
    placed: list[int]  # the pieces that are written in their slices
    zeros: int = 0  # positions after the last piece


def place_in_slices(scope: Scope, decisions: Decisions) -> dict[Node, Join]:
    """Have regions write straight into their slices of a `cat`, or of the aligned copy that a matmul reads."""
    joins: dict[Node, Join] = {}
    taken: set[Node] = set()
    for node in [cat for cat in scope.flow if pieces_of(cat) and not scope.flow.producer(cat)]:
        order = dense_order(scope.shape(node), scope.strides(node))
        if order is None or not _is_better_joined(node, scope):
            continue
        placed = []
        for i, piece in enumerate(pieces_of(node)):
            if beneath_views(piece) not in taken and _place(piece, node, scope, decisions):
                taken |= {beneath_views(piece), piece}
                placed.append(i)
        if placed:
            order = [dim for dim in range(fake(node).dim()) if dim not in order] + order
            joins[node] = _join(node, order, placed, scope)
    return joins


def _join(node: Node, order: list[int], placed: list[int], scope: Scope) -> Join:
    if ZERO_PADDED in node.meta:
        return Join(1, order, placed, normal(scope.shape(node)[1] - scope.shape(pieces_of(node)[0])[1]))
    return Join(dim_of(node), order, placed)


def _is_better_joined(node: Node, scope: Scope) -> bool:
    """Whether the `cat` will be written anyway. If only loops read a short one, Inductor may never write it."""
    flow, pieces = scope.flow, pieces_of(node)
    if flow.is_written(node) or len(pieces) > _MOST_INLINED:
        return True
    from_library = [piece for piece in pieces if is_contraction(piece) and not flow.producer(piece)]
    is_repeated = len(set(pieces)) < len(pieces)  # and so must be copied
    if not is_repeated and all(flow.producer(beneath_views(piece)) or piece in from_library for piece in pieces):
        return True
    # These are the cases in which it writes the `cat` all the same.
    shared = any(user is not node and not needs_memory(user) for piece in pieces for user in flow.users(piece))
    return shared or (bool(from_library) and not all(map(is_tagged_pointwise, flow.consumers(node))))


def _place(piece: Node, joined: Node, scope: Scope, decisions: Decisions) -> bool:
    source = beneath_views(piece)
    writer = scope.flow.producer(source)
    if writer not in decisions.claimed or not fits_slice(piece, joined, scope):
        return False
    if not (changes := _move_tensor(piece, scope.strides(joined), scope, decisions)):
        return False
    copying = _sectors(decisions.claimed[writer].fused, source) + 2  # the copy reads and writes each byte
    if piece is not source and _sectors(changes[writer], piece) >= copying:
        return False  # as in a stack along the last dimension
    _commit(changes, aten_name(joined), scope, decisions)
    return True


def _sectors(fused: FusedRegion, output: Node) -> float:
    buffer = fused.region.outputs[fused.outputs.index(output)]
    return max(sectors(memory, buffer.dtype.bytes, "mn") for memory in memories_of(fused.region, buffer.name))


def write_in_place(scope: Scope, decisions: Decisions) -> None:
    """Have regions write into the inputs to which the functional graph ends by copying their results.

    Nothing may need the old value later, and each program may read only the elements that it is about to write.
    So `x.add_(x @ w)` keeps its copy, since other tiles still need the rows of x.
    """
    flow = scope.flow
    for write in [node for node in flow if aten_name(node) == "copy_"]:
        destination, value = write.args[:2]
        if not isinstance(value, Node) or not isinstance(destination, Node):
            continue
        call = flow.producer(beneath_views(value))
        if call not in decisions.claimed or not fits_input(value, write, call, {call}, scope):
            continue
        changed = _move_tensor(value, scope.strides(destination), scope, decisions)
        if changed and (fused := _overwriting(changed[call], value, destination, scope)):
            _commit(changed | {call: fused}, "copy_", scope, decisions)


def _overwriting(fused: FusedRegion, value: Node, destination: Node, scope: Scope) -> FusedRegion | None:
    region = fused.region
    output = replace(region.outputs[fused.outputs.index(value)], mutated=True)
    read = [i for i, node in enumerate(fused.inputs) if scope.effects.shares_memory(node, destination)]
    if region.is_chain or any(fused.inputs[i] is not destination for i in read):
        return None
    for buffer in (region.inputs[i] for i in read):
        if buffer.on_host or not _reads_what_it_writes(region, buffer.name, output.name):
            return None
        region = with_buffer(region, buffer, lambda memory: replace(memory, tensor=output.name))
    inputs = tuple(buffer for i, buffer in enumerate(region.inputs) if i not in read)
    region = replace(with_buffer(region, output, lambda memory: memory), inputs=inputs)
    before = sum(buffer.mutated for buffer in region.outputs[: fused.outputs.index(value)])
    return replace(
        fused,
        region=verify_region(region),
        inputs=[node for i, node in enumerate(fused.inputs) if i not in read],
        overwritten=(*fused.overwritten[:before], destination, *fused.overwritten[before:]),
    )


def _reads_what_it_writes(region: Region, old: str, new: str) -> bool:
    """Whether each element of `old` is loaded only by the thread that then stores it in `new`.

    That takes an epilogue which loads and stores through one access, with an element for each of the tile's. A value
    for a whole row or run is loaded by many warps, or by many programs, and one of them may store it before another
    has loaded it.
    """
    elsewhere = [statistic.program for statistic in region.statistics]
    elsewhere += (program for product in region.products for program in product.programs)
    if any(memory.tensor == old for program in elsewhere for _, memory in loads(program)):
        return False
    for section in region.sections:
        stored = {replace(store.memory, tensor=old) for store in section.stores if store.memory.tensor == new}
        elements = prod([region.batch, region.m, section.n])
        for memory in (memory for _, memory in loads(section.epilogue) if memory.tensor == old):
            is_broadcast = prod(term.subaxis.extent for term in memory.access.terms) != elements
            if memory not in stored or memory.gather or is_broadcast:
                return False
    return True


def _move_tensor(view: Node, strides: Sequence[Size], scope: Scope, decisions: Decisions) -> Changes | None:
    """Return the regions as they become if `view`, which rearranges an output, is that output with these strides."""
    source, changes = beneath_views(view), {}
    writer = scope.flow.producer(source)
    assert writer
    for call in dict.fromkeys([writer, *(user for user in scope.flow.consumers(source) if user in decisions.claimed)]):
        fused = decisions.claimed[call].fused
        region = fused.region
        if any(base_of(node) is source for node in fused.overwritten):
            return None
        for node, buffer in zip((*fused.inputs, *fused.outputs), region.buffers, strict=True):
            if node is source or base_of(node) is source:
                moved = relaid(region, buffer.name, scope.shape(view), scope.strides(view), strides)
                if moved is None or node is not source or buffer.mutated or buffer.on_host:
                    return None
                region = moved
        inputs = [view if node is source else node for node in fused.inputs]
        outputs = [view if node is source else node for node in fused.outputs]
        changes[call] = replace(fused, region=region, inputs=inputs, outputs=outputs)
    return changes


def _commit(changes: Changes, spared: str, scope: Scope, decisions: Decisions) -> None:
    """Apply the changes. `spared` is the operator that the writer has taken over, for the report."""
    for i, (call, fused) in enumerate(changes.items()):
        names = fused.operators if i else tuple(dict.fromkeys((*fused.operators, spared)))
        decisions.claimed[call] = replace(decisions.claimed[call], fused=replace(fused, operators=names))
        scope.flow.connect(call, fused.arguments, fused.outputs)


def share_kernels(decisions: Decisions) -> dict[Node, dict[int, Window]]:
    """Let the steps of an unrolled loop share one kernel. Returns the windows that stand for each call's inputs.

    In `for x in xs: h = (x + h @ w).tanh()`, step t reads `xs` at an offset of its own, which a region holds as a
    constant. Where regions differ only so, each is passed a window of the tensor instead, which starts at that offset.
    """
    alike: dict[Region, dict[Node, dict[int, Window]]] = defaultdict(dict)
    calls_of: dict[Region, list[Node]] = defaultdict(list)
    for call, claimed in decisions.claimed.items():
        calls_of[claimed.fused.region].append(call)
    for region, calls in calls_of.items():
        windows = {i: found for i, buffer in enumerate(region.inputs) if (found := _window(region, buffer))}
        alike[_through(region, windows)] |= dict.fromkeys(calls, windows)
    passed = {}
    for steps in alike.values():
        first = next(iter(steps.values()))
        positions = {i for windows in steps.values() for i, window in windows.items() if window != first[i]}
        for call, windows in steps.items():
            if varying := {i: window for i, window in windows.items() if i in positions}:
                claimed = decisions.claimed[call]
                fused = replace(claimed.fused, region=_through(claimed.fused.region, varying))
                decisions.claimed[call], passed[call] = replace(claimed, fused=fused), varying
    return passed


def _window(region: Region, buffer: Buffer) -> Window | None:
    """Return the stretch of a tensor's storage that the region reads."""
    memories = memories_of(region, buffer.name)
    if not memories or region.types.scaling or any(memory.tiles or memory.gather for memory in memories):
        return None
    starts, ends = [memory.access.offset for memory in memories], [memory.span for memory in memories]
    if not all(is_static(normal(size - sizes[0])) for sizes in (starts, ends) for size in sizes):
        return None
    start, end = _extreme(min, starts), _extreme(max, ends)
    if is_static(start):
        # The region keeps what is left, so that its plan knows how wide its loads can be.
        start -= start % max(Access(memory.access.terms).vector_width(16 // buffer.dtype.bytes) for memory in memories)
    return Window(buffer.shape, buffer.strides, start, normal(end - start))


def _extreme(pick: Callable[..., int], sizes: list[Size]) -> Size:
    """Return the least or the greatest of sizes that differ by constants."""
    return normal(sizes[0] + pick(normal(size - sizes[0]) for size in sizes))


def _through(region: Region, windows: dict[int, Window]) -> Region:
    for i, window in windows.items():

        def moved(memory: Memory, start: Size = window.start) -> Memory:
            return replace(memory, access=replace(memory.access, offset=normal(memory.access.offset - start)))

        region = with_buffer(region, replace(region.inputs[i], shape=(window.length,), strides=(1,)), moved)
    return region
