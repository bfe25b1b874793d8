"""Names a problem in a tuning file, by the structure of its region.

The name has all that a kernel's speed depends on, and nothing that belongs to one graph: no names of tensors or
symbols, no values of constants, and of a stride or an offset only its alignment. So other programs find it too.
Stored files hold these names. Whatever changes one needs a new format, and a migration.
"""

import hashlib
import json
import math
from typing import Any

from ...analysis.ranges import Limits
from ...families.attention.masks import mask_of
from ...ir import Memory, Program, Reduction, Region, Section, Size, Term
from ...ir.attention import parts_of
from ...ir.sizes import divisor, is_static
from ...strategies.vendor.sdpa import plan_sdpa

_ALIGNMENT = 128  # elements; no load or layout can tell a larger multiple from this


def problem_name(region: Region, limits: Limits) -> str:
    """Returns types and sizes for a reader, then a digest: `bfloat16 1x? n=4096 k=4096 m<=16 #5d41402abc4b`."""
    words = [region.types.lhs, f"{_size(region.batch)}x{_size(region.m)}"]
    for section in region.sections:
        words.append(f"n={_size(section.n)} k={'+'.join(_size(product.k) for product in section.products)}")
    words += (f"{axis}<={limit}" for axis, limit in limits)
    digest = hashlib.sha256(json.dumps(_structure(region)).encode()).hexdigest()
    return f"{' '.join(words)} #{digest[:12]}"


def _size(size: Size) -> str:
    return str(size) if is_static(size) else "?"


def _step(size: Size) -> int | str:
    """Reduces a stride to 0, 1, or else how well it is aligned."""
    return size if size in (0, 1) else f"{math.gcd(divisor(size), _ALIGNMENT)}*"


def _term(term: Term) -> list[Any]:
    subaxis = term.subaxis
    return [subaxis.axis, _size(subaxis.step), subaxis.leading or _size(subaxis.extent), _step(term.stride)]


def _reduction(over: Reduction | None) -> list[Any] | None:
    return [over.combine, over.axis, _size(over.extent), over.count] if over else None


def _structure(region: Region) -> list[Any]:
    """Spells each record out, so that a new or a renamed field changes no name by itself."""
    tensors: dict[str, int] = {}

    def memory(at: Memory | None) -> list[Any] | None:
        if at is None:
            return None
        place = [tensors.setdefault(at.tensor, len(tensors)), at.tensor in region.on_chip]
        alignment = math.gcd(divisor(at.access.offset), _ALIGNMENT)
        tiles = at.tiles and [at.tiles.axes, at.tiles.grain, at.tiles.encoding.memory_shape, at.tiles.encoding.order]
        return [place, list(map(_term, at.access.terms)), alignment, tiles, at.gather and _step(at.gather.stride)]

    def program(ops: Program) -> list[Any]:
        return [[op.kind, op.dtype, op.args, op.index, memory(op.memory), _reduction(op.reduction)] for op in ops]

    def section(part: Section) -> list[Any]:
        products = [[product.accumulator, *map(program, product.programs)] for product in part.products]
        return [products, program(part.epilogue), [[store.values, memory(store.memory)] for store in part.stores]]

    types = region.types
    structure = [
        [types.lhs, types.rhs, types.accumulator, types.result, types.fast_accumulation, types.scaling, types.as_bf16],
        region.groups and [region.groups.count, region.groups.axis],
        [[program(statistic.program), _reduction(statistic.reduction)] for statistic in region.statistics],
        list(map(section, region.sections)),
    ]
    return [*structure, _of_attention(region)] if region.softmax else structure


def _of_attention(region: Region) -> list[Any]:
    """Gives what the constants of its scores decide: its rival, what our kernels skip, and a window's length.

    A causal mask of -inf meets SDPA, and one of -3.4e38 meets stored scores. Under one of -100 nothing is skipped.
    """
    sdpa = plan_sdpa(region)
    rival = sdpa and [name for call in sdpa.calls for name, _ in call.options]  # such as `is_causal`
    mask = mask_of(region)
    skipping = [*(side is not None for side in mask.seen), mask.may_come_back]
    scores = parts_of(region).scores
    offsets = [_size(op.memory.access.offset) for op in scores if op.kind == "position" and op.memory]
    whole_numbers = [op.literal for op in scores if op.literal and not op.dtype.is_float]
    return [region.from_sdpa, rival, skipping, offsets, whole_numbers]
