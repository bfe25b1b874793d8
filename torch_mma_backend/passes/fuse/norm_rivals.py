"""Gives the regions that share a norm their rival: the norm as the program wrote it, in the writer's epilogue.

                  the writer stores                                the reader computes
    shared        h, `h * gain`, and sums of `h * h` over runs     `(rows @ w) * rsqrt(mean)`
    as written    h, and `h * gain * rsqrt(mean)`                  `rows @ w`

Both forms use the same tensors, whose rows mean something else in each. So the regions change form together, as
`runtime/shared_norms.py` decides. A region between two norms ties both into one group.
"""

from collections.abc import Sequence
from dataclasses import replace

import networkx

from ...ir import Builder, Combine, DType, Follows, Op, Reduction, Region
from ...ir.moved_scales import without_scales
from ...ir.sizes import next_power_of_two
from ...ir.verify import verify_region
from ...runtime.spec import Forms
from ..graph.scope import Scope
from .form import Decisions
from .handoff import Handoff

_LONGEST_ROW = 16384  # that one program holds in registers


def add_norm_rivals(scope: Scope, decisions: Decisions, handoffs: Sequence[Handoff]) -> None:
    """Note each group's forms in its regions' records. It runs last, once no pass will change a region again."""
    written = {call: decisions.claimed[call].fused.region for link in handoffs for call in (link.writer, link.reader)}
    for link in handoffs:
        written[link.writer] = _normalising(written[link.writer], link)
        written[link.reader] = _unscaled(written[link.reader])
    for group in networkx.connected_components(networkx.Graph((link.writer, link.reader) for link in handoffs)):
        calls = scope.flow.in_order(call for call in group if call in scope.flow)
        forms = [Forms(decisions.claimed[call].fused.region, verify_region(written[call])) for call in calls]
        if not all(_library_can_run(form.as_written) for form in forms):
            continue
        distinct = tuple(dict.fromkeys(forms))
        claims = {
            call: replace(decisions.claimed[call], norm_group=distinct, place_in_group=distinct.index(form))
            for call, form in zip(calls, forms, strict=True)
        }
        specs = [claimed.spec(scope.settings) for claimed in claims.values()]
        if all(spec.norm_group and not spec.rival.vendor_refusal for spec in specs):
            decisions.claimed |= claims


def _library_can_run(region: Region) -> bool:
    """Whether it can under every precision switch, and at sizes that are known before the region's first call."""
    types = region.types
    follows_the_library = types.follows in (None, Follows.MATMULS) and types.lhs is not DType.F16
    return follows_the_library and not region.example_symbols and region.tile_multiple("n") <= _LONGEST_ROW


def _normalising(writer: Region, link: Handoff) -> Region:
    """Return the writer with the whole norm in its epilogue, as a reduction whose one run is the row."""
    (section,) = writer.sections
    builder = Builder()
    values = builder.splice(section.epilogue)
    stores = {store.memory.tensor: store.renumbered(values) for store in section.stores}
    whole_row = Reduction(Combine.SUM, "n", next_power_of_two(section.n))
    totals = [builder.add(replace(builder.ops[stores[name].value], reduction=whole_row)) for name in link.sums]

    def total(op: Op) -> int | None:
        return totals[op.index or 0] if op.kind == "statistic" else None

    scale = builder.splice(link.scale, total)[-1]
    rows = stores[link.rows]
    rounded = builder.ops[rows.value]
    unrounded = rounded.args[0] if rounded.kind == "cast" and rounded.dtype is not DType.F32 else rows.value
    normalised = builder.cast(builder.apply("mul", unrounded, scale), rounded.dtype)
    kept = [store.renumbered(values) for store in section.stores if store.memory.tensor not in (link.rows, *link.sums)]
    kept.append(replace(rows, value=normalised))
    used = [value for store in kept for value in store.values]
    epilogue, results = builder.finish(used)
    places = dict(zip(used, results, strict=True))
    section = replace(section, epilogue=epilogue, stores=tuple(store.renumbered(places) for store in kept))
    return replace(writer, sections=(section,))


def _unscaled(reader: Region) -> Region:
    """Return the reader for rows that are normalised already."""
    return replace(reader, sections=tuple(without_scales(part, (0,)) for part in reader.sections), statistics=())
