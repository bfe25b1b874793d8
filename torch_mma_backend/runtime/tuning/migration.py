"""Reads what tuning formats 1 and 2 stored. This file is frozen: it must go on giving those releases' answers.

Their schedule was one flat record, which `schedule_data` turns into format 3's. Their name for a problem was made of
the cost model's figures, and can't be turned into a structure. So such a record keeps its name, in a file of format 3
too, and `problem_name` computes that name for a region, with a copy of those figures.
"""

import math
import reprlib
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from ...analysis.ranges import Limits
from ...codegen.config import Scheduler
from ...ir import Memory, Op, Program, Region, Section, Size
from ...ir.program import axes_of, loads
from ...ir.region import plain
from ...ir.sizes import is_static, typical
from ...strategies.schedule import Fused, Schedule
from ...strategies.top_k import TopK

_FAMILIES = {"tiled": "gemm", "persistent": "gemm", "vector": "gemv", "chained": "back-to-back"}
# The instructions for each element that an op was taken to cost. Any other cost 1.
_COSTS = {
    0: "bitcast constant load product scalar size statistic",
    2: "exp2 reduce rsqrt",
    3: "checked exp",
    4: "div quotient",
    8: "keys sqrt top",
    16: "log log2",
    20: "asinh atan cos cosh erf erfc expm1 fmod log10 log1p pow sin sinh tan tanh",
}
_COST_OF = {kind: cost for cost, kinds in _COSTS.items() for kind in kinds.split()}


def schedule_data(old: dict[str, Any]) -> dict[str, Any]:
    """A schedule's JSON in format 3. Its reader then checks the fields that are only passed on."""
    kernel = dict(old)
    kind = kernel.pop("kind")
    parts = kernel.pop("parts", [])
    unfused, dequantises = (kernel.pop(flag, False) for flag in ("unfused", "dequantises"))
    if kind not in (*_FAMILIES, "vendor", "unchained") or {type(unfused), type(dequantises)} != {bool}:
        raise ValueError(f"a schedule can't have this kind or these flags: {reprlib.repr(old)}")
    if kind == "vendor":
        return {"strategy": "vendor"}
    if kind == "unchained":
        return {"strategy": "layer by layer", "parts": list(map(schedule_data, parts))}
    kernel["family"] = "dequantising" if dequantises else _FAMILIES[kind]
    if kind == "persistent":
        kernel |= {"scheduler": "persistent", "loads": "tma"}
    new = {"strategy": "fused" if kernel.get("split_k", 1) == 1 else "split K", "kernel": kernel}
    return {"strategy": "separate norm", "parts": [new]} if unfused else new


def for_region(schedule: Schedule, region: Region) -> Schedule:
    """The old formats did not say that a kernel was a top-k's, which only its region shows."""
    if region.carried and schedule.kernel and isinstance(schedule, Fused):
        return TopK(replace(schedule.kernel, scheduler=Scheduler.SWEEP))
    return replace(schedule, parts=tuple(for_region(part, region) for part in schedule.parts))


def problem_name(region: Region, limits: Limits) -> str:
    words = [f"{region.types.lhs}>{region.types.accumulator}", f"{_size(region.batch)}x{_size(region.m)}"]
    words += [f"groups={region.groups.count}{region.groups.axis}"] if region.groups else []
    words += [f"chain={len(region.on_chip)}/{len(region.intermediates)}"] if region.intermediates else []
    words += [f"statistics={len(region.statistics)}"] if region.statistics else []
    for section in region.sections:
        words.append(f"n={_size(section.n)}")
        for products in section.loops():
            weights = "+".join(_operand(product.rhs, "kn") for product in products)
            words.append(f"k={_size(products[0].k)}:{_operand(products[0].lhs, 'mk')}@{weights}")
        words.append(_epilogue(section))
    return " ".join([*words, *(f"{axis}<={limit}" for axis, limit in limits)])


def _size(size: Size) -> str:
    return str(size) if is_static(size) else "?"


def _operand(program: Program, axes: str) -> str:
    """Its bytes for each element, its contiguous axis, its widest load, and whether it is packed or computed."""
    found = [(op.dtype.bytes * _share_read(op, memory, program, axes), op, memory) for op, memory in loads(program)]
    if not found:
        return "0k16c"
    _, op, memory = max(found, key=lambda load: load[0])
    access = memory.access
    if terms := access.along("k"):
        access = access.coarse("k", min(typical(term.subaxis.step, 1) for term in terms))
    layout = "k" if memory.tiles or access.contiguous_axis() == "k" else "t"
    is_computed = plain(program) is None and not (program[-1].memory and memory.gather)
    flags = "p" * bool(memory.tiles and memory.tiles.swizzled) + "c" * is_computed
    return f"{sum(load[0] for load in found):.2g}{layout}{_load_bytes(op, replace(memory, access=access))}{flags}"


def _epilogue(section: Section) -> str:
    """Its instructions and its bytes for each element, and its narrowest load or store."""
    program = section.epilogue
    instructions = sum(
        _COST_OF.get(op.kind, 1) for op, axes in zip(program, axes_of(program), strict=True) if axes >= {*"mn"}
    )
    kinds = {op.kind for op in program}
    stored = [] if "top" in kinds else [(program[store.value], store.memory) for store in section.stores]
    runs = [(op, memory) for op, memory in stored if "reduce" in kinds and _share(memory, "mn") < 1]
    tiles = [store for store in stored if store not in runs] + [
        load for load in loads(program) if _share(load[1], "mn")
    ]
    moved = sum(op.dtype.bytes for op, _ in tiles) + sum(op.dtype.bytes * _share(memory, "mn") for op, memory in runs)
    return f"epilogue={instructions}/{moved:g}/{min((_load_bytes(*tile) for tile in tiles), default=16)}"


def _load_bytes(op: Op, memory: Memory) -> int:
    return 16 if memory.tiles else memory.access.vector_width(16 // op.dtype.bytes) * op.dtype.bytes


def _share(memory: Memory, axes: Iterable[str]) -> float:
    steps = [[typical(term.subaxis.step, 1) for term in memory.access.along(axis)] for axis in axes]
    return 1 if memory.tiles or memory.gather else math.prod(1 / min(along) if along else 0 for along in steps)


def _share_read(op: Op, memory: Memory, program: Program, axes: str) -> float:
    """The elements that a load reads for each of a tile's. A gather along k or n reads no more than its table."""
    if not memory.gather or "m" in (picked := axes_of(program)[op.args[0]]):
        return _share(memory, axes)
    terms = [term for other in program if other.memory for term in other.memory.access.terms]
    lengths = [(term.subaxis.axis, term.subaxis.step * term.subaxis.extent) for term in terms]
    positions = math.prod(max(typical(size, 4096) for own, size in lengths if own == axis) for axis in picked & {*axes})
    is_an_axis = any(size == memory.gather.size for _, size in lengths)
    table = typical(memory.gather.size, positions if is_an_axis else max(positions // 32, 1))
    return (
        _share(replace(memory, gather=None), {*axes} - picked) * min(table / positions, 1) * bool(memory.access.terms)
    )
