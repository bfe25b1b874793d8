"""`plan`: the report on one row-major product."""

import itertools
import operator
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from ...analysis.accumulator import accumulator_dtype
from ...backend import read_options
from ...compat import require_triton
from ...encodings.packing import Request, materialise
from ...errors import OptionError, Refusal, unknown
from ...ir import Access, Buffer, Builder, DType, Memory, Op, Product, Region, Section, Size, Store, Symbol, Types
from ...ir.indexing import spread
from ...ir.sizes import UNBOUNDED, cdiv, is_static
from ...options import with_target
from ...planning.coverage import claim
from ...runtime.history import Finding
from ...runtime.precision import Precision
from ...runtime.spec import Chip, Spec
from ...targets import Target
from .report import PlanReport
from .tracing import resolve_target

_INPUTS = {dtype: dtype for dtype in (DType.F16, DType.BF16, DType.F32, DType.F64)}
_RESULTS = _INPUTS | {DType.I8: DType.I32} | {dtype: DType.BF16 for dtype in DType if dtype.is_fp8}


def plan(
    m: int | None,
    n: int | None,
    k: int | None,
    dtype: torch.dtype | str,
    target: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> PlanReport:
    """Plans and compiles `A[m, k] @ B[k, n]`, whether or not `mma.coverage="auto"` would take it.

    None is a dynamic size. int8 gives int32, and fp8 gives bfloat16. A matrix has fewer than 2**63 elements.
    """
    require_triton()
    ours, _ = read_options(with_target(options, target))
    chosen = resolve_target(ours)
    element = _input_type(dtype)
    sizes = {axis: _size(axis, size, i) for i, (axis, size) in enumerate(zip("mnk", (m, n, k), strict=True))}
    _check_offsets(sizes)
    types = Precision.current().types(element, element, _RESULTS[element])
    region = _region(sizes, element, types, ours.data_tiling, chosen)
    verdict = claim(region, chosen, replace(ours, coverage="all"))
    op = "aten._scaled_mm" if element.is_fp8 else "aten.mm" if element.is_float else "aten._int_mm"
    spec = Spec(region, Chip.of(chosen), batch_invariant=ours.batch_invariant, candidate=ours.candidate)
    claimed = not isinstance(verdict, Refusal)
    finding = Finding(op, 1, sizes["m"], sizes["n"], sizes["k"], str(element), claimed, str(verdict), spec=spec)
    return PlanReport(chosen.name, [finding])


def _input_type(dtype: torch.dtype | str) -> DType:
    name = str(dtype).lower().removeprefix("torch.")
    for known in _RESULTS:
        if name in (known.value, known.short, known.signature):
            return known
    raise unknown("dtype", name, map(str, _RESULTS))


def _size(axis: str, size: int | None, index: int) -> Size:
    if size is None:
        return Symbol(f"s{index}")
    whole = not isinstance(size, bool) and hasattr(size, "__index__")
    if whole and abs(operator.index(size)) > UNBOUNDED:  # it may have too many digits to print
        raise OptionError(f"{axis} is out of range: a size is 0 or more, and less than 2**63.")
    if not whole or size < 0:
        raise OptionError(f"{axis} must be a whole number, 0 or more, or None for a dynamic size; not {size!r:.40}.")
    return operator.index(size)


def _check_offsets(sizes: dict[str, Size]) -> None:
    static = {axis: size for axis, size in sizes.items() if is_static(size)}
    for (first, rows), (second, columns) in itertools.combinations(static.items(), 2):
        if rows * columns > UNBOUNDED:
            raise OptionError(
                f"{first} x {second} is too large: 64-bit offsets reach fewer than 2**63 elements, "
                f"and this matrix has {rows} x {columns}."
            )


def _region(sizes: dict[str, Size], element: DType, types: Types, data_tiling: str, target: Target) -> Region:
    roles = {"full": ("lhs", "rhs", "acc")}.get(data_tiling, ("", "", ""))
    if data_tiling == "weights" and is_static(sizes["n"]) and is_static(sizes["k"]):
        roles = "", "weight", ""
    counter = itertools.count()

    def tensor(name: str, dtype: DType, axes: str, role: str) -> tuple[Buffer, Memory]:
        request = Request(role, types, (sizes["m"], sizes["n"], sizes["k"]))
        encoding = materialise(request, target) if role else None
        if encoding is None:
            buffer = Buffer.dense(name, dtype, *(sizes[axis] for axis in axes))
            return buffer, Memory(name, Access.of(tuple(spread(axis, sizes[axis])[0] for axis in axes), buffer.strides))
        along = zip((sizes[axes[dim]] for dim in encoding.inner_dims), encoding.inner_tiles, strict=True)
        counts = [cdiv(size, tile) if is_static(size) else Symbol(f"d{next(counter)}") for size, tile in along]
        buffer = Buffer.dense(name, dtype, *counts, *encoding.memory_shape)
        return buffer, Memory.tiled(name, encoding, axes, buffer.shape, buffer.strides)

    a, lhs = tensor("a", element, "mk", roles[0])
    b, rhs = tensor("b", element, "kn", roles[1])
    out, stored = tensor("out", types.result, "mn", roles[2])
    builder = Builder()
    result = builder.cast(builder.add(Op("product", accumulator_dtype(element), index=0)), types.result)
    product = Product((Op("load", element, memory=lhs),), (Op("load", element, memory=rhs),), sizes["k"])
    section = Section(sizes["n"], (product,), tuple(builder.ops), (Store(result, stored),))
    return Region(1, sizes["m"], types, (section,), (a, b), (out,))
