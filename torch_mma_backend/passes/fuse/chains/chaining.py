"""Chains a region to the one that writes its left operand, where the rows can stay on chip and that pays.

An intermediate that anything else reads, as a backward pass does, is stored as well.
"""

from dataclasses import replace

from ....families.back_to_back.layout import chain_refusal
from ....ir.chains import forwarding_problems, loaded
from ....ir.indexing import Access, spread
from ....ir.program import Memory
from ....ir.region import Buffer, Region
from ....planning.payoffs import chain_pays
from .links import Pair


def chained(pair: Pair) -> tuple[Region, str] | None:
    writer, reader = pair.writer, pair.reader
    sections, operands = (*writer.sections, *reader.sections), loaded(*(each.lhs for each in reader.products))
    if (writer.batch, writer.m) != (reader.batch, reader.m) or not any(
        each.name in operands for each in writer.outputs
    ):
        return None
    if any(forwarding_problems(sections)):
        return None
    # A stored intermediate that is done with before the reader runs would now be live beside the reader's results.
    # A backward pass would hold the gradients of all its layers at once.
    if any(each.name in pair.finished for each in writer.intermediates):
        return None
    intermediates = dict.fromkeys([*writer.intermediates, *(each for each in writer.outputs if each in reader.inputs)])
    chain = pair.with_buffers(replace(writer, sections=sections, intermediates=tuple(intermediates)))
    chain = _with_dense_intermediates(chain)
    if chain_refusal(chain) or not chain_pays(chain, writer, reader, pair.sizes(chain), pair.target):
        return None
    return chain, f"{len(chain.products)} products are chained, so rows pass between them on chip"


def _with_dense_intermediates(region: Region) -> Region:
    """Only the unchained form allocates them, so the graph's own shapes and strides no longer matter."""
    widths = {
        s.memory.tensor: each.n for each in region.sections for s in each.stores if s.memory.tensor in region.on_chip
    }
    batch = {} if region.batch == 1 else {"b": region.batch}
    dense = {
        name: Buffer.dense(name, region.buffer(name).dtype, *batch.values(), region.m, n) for name, n in widths.items()
    }

    def relaid(memory: Memory) -> Memory:
        if (buffer := dense.get(memory.tensor)) is None:
            return memory
        axes = (*batch, "m", "k" if memory.access.along("k") else "n")
        index_map = tuple(spread(axis, size)[0] for axis, size in zip(axes, buffer.shape, strict=True))
        return Memory(buffer.name, Access.of(index_map, buffer.strides))

    return replace(
        region,
        sections=tuple(section.map_memory(relaid) for section in region.sections),
        intermediates=tuple(dense.get(each.name, each) for each in region.intermediates),
    )
