"""Has a region write the new value of a graph's input over the old one, as in `p.sub_(0.02 * (g @ m))`.

The graph is functional: it computes the new value, and ends by copying that to the input. The kernel can write there
itself if nothing needs the old value later, and if each program reads only the elements that it is about to write.
So `x.add_(x @ w)` keeps its copy, since other tiles still need the rows of x.
"""

from dataclasses import replace

from torch.fx import Node

from ...ir.program import loads
from ...ir.region import Region
from ...ir.relayout import with_buffer
from ...ir.sizes import prod
from ...ir.verify import verify_region
from ..fuse.form import Decisions
from ..fuse.regions import FusedRegion
from ..graph.destinations import beneath_views, fits_input
from ..graph.nodes import aten_name
from ..graph.scope import Scope
from .moving import commit, move_tensor


def write_in_place(scope: Scope, decisions: Decisions) -> None:
    flow = scope.flow
    for write in [node for node in flow if aten_name(node) == "copy_"]:
        destination, value = write.args[:2]
        if not isinstance(value, Node) or not isinstance(destination, Node):
            continue
        call = flow.producer(beneath_views(value))
        if call not in decisions.claimed or not fits_input(value, write, call, {call}, scope):
            continue
        changed = move_tensor(value, scope.strides(destination), scope, decisions)
        if changed and (fused := _overwriting(changed[call], value, destination, scope)):
            commit(changed | {call: fused}, "copy_", scope, decisions)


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
    before = sum(each.mutated for each in region.outputs[: fused.outputs.index(value)])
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
    elsewhere = [each.program for each in region.statistics] + [p for each in region.products for p in each.programs]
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
