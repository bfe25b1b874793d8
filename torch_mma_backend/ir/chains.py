"""Back-to-back GEMMs, or chains: regions whose sections run in order and pass whole rows on. `relu(x @ w0) @ w1` is

region m=4096: bf16 @ bf16, summed in f32
  in  a: bf16[4096, 32], b0: bf16[32, 64], b1: bf16[64, 8]
  out out: bf16[4096, 8]
  passed on hidden: bf16[4096, 64]
  section n=64
    acc0 += a[m*32 + k] @ b0[k*64 + n] over k=32
    hidden[m*64 + n] = bf16(maximum(f32(bf16(acc0)), 0.0))
  section n=8
    acc0 += hidden[m*64 + k] @ b1[k*8 + n] over k=64
    out[m*8 + n] = bf16(acc0)

Each store keeps its type, so a chain rounds exactly where its parts would.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache

from .program import Memory, Program, loads
from .region import Region, Section


def loaded(*programs: Program) -> list[str]:
    return list(dict.fromkeys(op.memory.tensor for p in programs for op in p if op.memory and op.memory.tensor))


def stored(*sections: Section) -> list[str]:
    return list(dict.fromkeys(store.memory.tensor for section in sections for store in section.stores))


def forwarding_problems(sections: Sequence[Section], statistics: Sequence[Program] = ()) -> Iterator[str]:
    """Yields why a stored tensor can't be read from registers, which needs the same rows, whole and in order.

    A left operand reads them with k for n. An epilogue, as in `h + f(h)`, reads them just as they were stored.
    """
    written: dict[str, list[tuple[int, Memory]]] = {}
    for i, section in enumerate(sections):
        for store in section.stores:
            written.setdefault(store.memory.tensor, []).append((i, store.memory))
    others = [*statistics, *(p for section in sections for product in section.products for p in product.programs[1:])]
    yield from (f"{name} is read by other rows than its own" for name in loaded(*others) if name in written)
    for i, section in enumerate(sections):
        readers = [(section.epilogue, "n", section.n), *((product.lhs, "k", product.k) for product in section.products)]
        for program, axis, width in readers:
            for _, memory in loads(program):
                (writer, source), *more = written.get(memory.tensor, [(-1, memory)])
                if writer < 0:
                    continue
                if writer >= i:
                    yield f"{memory.tensor} is read before it is written"
                elif more or source.gather or sections[writer].n != width or source.renamed({"n": axis}) != memory:
                    yield f"{memory.tensor} is not read in whole rows, as it was written"


def renamed(region: Region, names: Mapping[str, str]) -> Region:
    return region.map_tensors(
        lambda buffer: replace(buffer, name=names.get(buffer.name, buffer.name)),
        lambda memory: replace(memory, tensor=names.get(memory.tensor, memory.tensor)),
    )


@lru_cache(maxsize=256)
def unchained(chain: Region) -> tuple[Region, ...]:
    """Returns the regions that do a chain's work layer by layer, through memory. Horizontal fusions stay whole."""
    groups: list[list[Section]] = []
    for section in chain.sections:
        if groups and _fuses_horizontally(section, groups[-1]):
            groups[-1].append(section)
        else:
            groups.append([section])
    return tuple(_part(chain, sections) for sections in groups)


def _fuses_horizontally(section: Section, others: list[Section]) -> bool:
    ours = section.products[0]
    theirs = others[0].products[0]
    return (ours.lhs, ours.k) == (theirs.lhs, theirs.k) and not set(loaded(*section.programs)) & set(stored(*others))


def _part(chain: Region, sections: list[Section]) -> Region:
    programs = [program for section in sections for program in section.programs]
    statistics = chain.statistics if any(op.kind == "statistic" for p in programs for op in p) else ()
    inputs = loaded(*(statistic.program for statistic in statistics), *programs)
    return replace(
        chain,
        sections=tuple(sections),
        statistics=statistics,
        inputs=tuple(map(chain.buffer, inputs)),
        outputs=tuple(map(chain.buffer, stored(*sections))),
        intermediates=(),
    )
