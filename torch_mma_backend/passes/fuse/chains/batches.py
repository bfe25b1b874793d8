"""Makes partners of a product over all rows and a batched product that meets it in an epilogue.

With an adapter for each sequence, `x @ w + (x @ a) @ b` has one `mm` of batch * length rows, and two `bmm`. Cut into
the same batch, the `mm` shares its tiles with the last `bmm`, whose result then never reaches memory.
"""

from dataclasses import replace

from ....ir.chains import loaded
from ....ir.dtype import DType
from ....ir.program import Builder, Memory, Op, loads
from ....ir.region import Region, Section
from ....ir.sizes import normal
from ....planning.payoffs import partners_pay
from ..cut import fold_sums
from .links import Pair

_MAX_PRODUCTS = 4


def partners_across_a_batch(pair: Pair) -> tuple[Region, str] | None:
    flat, batched = sorted((pair.writer, pair.reader), key=lambda region: region.batch != 1)
    if flat.batch != 1 or batched.batch == 1 or flat.m != normal(batched.batch * batched.m) or pair.writer.statistics:
        return None
    if len(flat.sections) + len(batched.sections) > 2 or len(flat.products) + len(batched.products) > _MAX_PRODUCTS:
        return None
    cut = {each: each.access.batched(batched.m) for each in _memories(flat.sections[0])}
    if not all(cut.values()):
        return None
    sections = (
        flat.sections[0].map_memory(lambda each: replace(each, access=cut[each] or each.access)),
        batched.sections[0],
    )
    section = _merged(*(sections if flat is pair.writer else sections[::-1]), pair.private, flat.types.result)
    if section is None:
        return None
    region = pair.with_buffers(replace(batched, sections=(section,)))
    if not partners_pay(region, flat, batched, pair.sizes(region), pair.target):
        return None
    return region, f"{len(region.products)} products share one launch"


def _memories(section: Section) -> list[Memory]:
    used = [op.memory for program in section.programs for op in program if op.memory]
    return [*used, *(store.memory for store in section.stores)]


def _merged(writer: Section, reader: Section, private: frozenset[str], result_type: DType) -> Section | None:
    """None unless the writer's one result is only read by the reader's epilogue, at the places where it is made."""
    store, *others = writer.stores
    name, operands = store.memory.tensor, (program for each in reader.products for program in each.programs)
    reads = {memory for _, memory in loads(reader.epilogue) if memory.tensor == name}
    if others or name not in private or name in loaded(*operands) or reads != {store.memory} or writer.n != reader.n:
        return None
    builder, shift = Builder(), 1 + max(each.accumulator for each in writer.products)
    result = builder.splice(writer.epilogue)[store.value]

    def stand_in(op: Op) -> int | None:
        if op.kind == "product":
            return builder.add(replace(op, index=shift + (op.index or 0)))
        return result if op.memory == store.memory else None

    values, used = builder.splice(reader.epilogue, stand_in), [each.value for each in reader.stores]
    epilogue, places = builder.finish([values[each] for each in used])
    products = (*writer.products, *(replace(each, accumulator=shift + each.accumulator) for each in reader.products))
    epilogue, places, shared = fold_sums(epilogue, places, 2 * _MAX_PRODUCTS, result_type)
    products = tuple(replace(each, accumulator=shared[each.accumulator]) for each in products)
    stores = (each.renumbered(dict(zip(used, places, strict=True))) for each in reader.stores)
    return replace(reader, products=products, epilogue=epilogue, stores=tuple(stores))
