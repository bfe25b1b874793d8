"""Top-k, as two kernels.

The best of each tile would be too many to write: 32 values and positions of 128 are as large as the scores. So in the
first kernel a program *sweeps* many tiles along the ranked axis, with its rows' best so far in registers. The second
kernel merges what the sweeps found. For the best 32 of a million scores in each of 1,024 rows, an H100 runs 64 sweeps
for every 128 rows, and they write 16 MB.
"""

from dataclasses import replace

from ..ir.dtype import DType
from ..ir.indexing import Access, spread
from ..ir.plan import Kind, Schedule
from ..ir.program import Builder, Memory, Op, Ranking
from ..ir.region import Buffer, Region, Section, Store
from ..ir.sizes import Size, cdiv, next_power_of_two, typical
from ..targets import Target

MOST_RANKS = 32
LEAST_SCORES = 32  # for each place that a row keeps; with fewer, the places are most of the work and of the bytes
_PROGRAMS_PER_UNIT = 3  # or more, so that the last wave is a small part of the time
_SHORTEST_SWEEP = 128  # scores for each place
_MERGED_KEYS = 4096  # the most that one program holds
_MANY = 2**20  # a dynamic number of scores in a row


def extents(region: Region, ranking: Ranking) -> tuple[str, Size, Size]:
    """The axis that is not ranked, its size, and the size of the one that is."""
    return ("m", region.m, region.n) if ranking.axis == "n" else ("n", region.n, region.m)


def count_sweeps(region: Region, schedule: Schedule, target: Target, rows: int) -> int:
    """A power of two. `rows` is the size of m to expect."""
    ranking = region.ranking
    assert ranking
    other, kept, ranked = extents(region, ranking)
    tiles = typical(region.batch, 1) * cdiv(typical(kept, rows if other == "m" else 1), schedule.tile[other == "n"])
    most = min(_MERGED_KEYS, typical(ranked, _MANY) // _SHORTEST_SWEEP) // ranking.width
    return min(next_power_of_two(cdiv(_PROGRAMS_PER_UNIT * target.units, tiles)), next_power_of_two(most // 2 + 1))


def split_ranking(region: Region, sweeps: int) -> tuple[Region, Region, Buffer]:
    """The region that sweeps, the one that merges, and the keys between them."""
    (section,), ranking = region.sections, region.ranking
    assert ranking
    other, kept, _ = extents(region, ranking)
    keys = Buffer.dense("keys", DType.I64, region.batch, kept, sweeps, ranking.width)

    def memory(**sizes: Size) -> Memory:
        strides = Buffer.dense("", keys.dtype, *sizes.values()).strides
        return Memory(keys.name, Access.of(tuple(spread(*each)[0] for each in sizes.items()), strides))

    builder, tops = Builder(), [section.epilogue[store.value] for store in section.stores]
    scores = builder.splice(section.epilogue)[tops[0].args[0]]
    program, (best,) = builder.finish([builder.add(Op("keys", keys.dtype, (scores,), ranking=ranking))])
    written = memory(**{"b": region.batch, other: kept, "s": sweeps, ranking.axis: ranking.width})
    sweeping = replace(section, epilogue=program, stores=(Store(best, written),))

    width, axes = sweeps * ranking.width, {other: "m", ranking.axis: "n"}
    load = Op("load", keys.dtype, memory=memory(b=region.batch, m=kept, n=width))
    merged = (replace(op, args=(0,), ranking=replace(ranking, axis="n")) for op in tops)
    stores = tuple(Store(i, store.memory.renamed(axes)) for i, store in enumerate(section.stores, 1))
    second = Region(
        region.batch, kept, region.types, (Section(width, (), (load, *merged), stores),), (keys,), region.outputs
    )
    return replace(region, sections=(sweeping,), outputs=(keys,)), second, keys


def merging_schedule(region: Region, beside: Schedule) -> Schedule:
    """A tile holds all of a row's keys."""
    tile = max(1024 // region.n, 1), region.n, 1
    return Schedule(Kind.TILED, tile, dependent_launch=beside.dependent_launch)
