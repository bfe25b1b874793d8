"""Regions built by hand, which costs microseconds where tracing one costs a second."""

import itertools
from dataclasses import replace

from torch_mma_backend.analysis.accumulator import accumulator_dtype, storage_dtype
from torch_mma_backend.encodings.packing import Request, materialise
from torch_mma_backend.ir.dtype import DType
from torch_mma_backend.ir.indexing import Access, SubAxis, spread
from torch_mma_backend.ir.program import Builder, Combine, Memory, Op, Reduction
from torch_mma_backend.ir.region import Buffer, Groups, Product, Region, Section, Store, Types
from torch_mma_backend.ir.sizes import Symbol, cdiv, is_static

F16 = DType.F16
BF16 = DType.BF16
F32 = DType.F32
I8 = DType.I8
ROWS = Symbol("s0")
_ROLES = {"off": ("", "", ""), "weights": ("", "weight", ""), "full": ("lhs", "rhs", "acc")}


def types_of(dtype, accumulator=None):
    result = BF16 if dtype.is_fp8 else storage_dtype(dtype) if dtype.is_float else DType.I32
    return Types(dtype, dtype, accumulator or accumulator_dtype(dtype), result)


def supported_types(target):
    """Every request that the target can serve, by name. Of fp8 that is the E4M3 kind that it has."""
    fp8 = [dtype for dtype in (DType.E4M3, DType.E4M3FNUZ) if target.arch.reachable(dtype, dtype)]
    plain = {dtype.short: types_of(dtype) for dtype in (F16, BF16, F32, DType.TF32, DType.F64, I8, *fp8)}
    return plain | {"f16-accumulation": types_of(F16, F16)}


def product(m, n, k, dtype=BF16, *, layout="nt", epilogue=(), weights=1, batch=1, groups=0, tiling="off", target=None):
    """`a @ b`, or the product of several with one `a`.

    `layout` says of each operand whether it is row-major (n) or transposed (t), so a linear layer is "nt".
    `epilogue` lists "bias", "residual", "gelu" and "output", which stores the value so far as well.
    """
    types = dtype if isinstance(dtype, Types) else types_of(dtype)
    sizes = {"b": batch, "g": groups, "m": m, "n": n, "k": k}
    element = storage_dtype(types.lhs)
    counter = itertools.count()
    inputs = []
    outputs = []
    batched = "b" * (batch != 1)

    def tensor(buffers, dtype, axes, role=""):
        name = f"{'in' if buffers is inputs else 'out'}{len(buffers)}"
        encoding = role and materialise(Request(role, types, (m, n, k)), target)
        if not encoding:
            buffers.append(Buffer.dense(name, dtype, *(sizes[axis] for axis in axes)))
            return Memory(name, Access.of(tuple(spread(axis, sizes[axis])[0] for axis in axes), buffers[-1].strides))
        lead = axes[:-2]
        axes = "".join(sorted(axes[-2:], key="mkn".index))
        along = zip((sizes[axes[dim]] for dim in encoding.inner_dims), encoding.inner_tiles, strict=True)
        counts = [cdiv(size, tile) if is_static(size) else Symbol(f"d{next(counter)}") for size, tile in along]
        buffers.append(Buffer.dense(name, dtype, *(sizes[axis] for axis in lead), *counts, *encoding.memory_shape))
        index_map = tuple(spread(axis, sizes[axis])[0] for axis in lead)
        return Memory.tiled(name, encoding, axes, buffers[-1].shape, buffers[-1].strides, index_map)

    def load(dtype, axes, role=""):
        return Op("load", dtype, memory=tensor(inputs, dtype, axes, role))

    roles = _ROLES[tiling]
    builder = Builder()
    wide = accumulator_dtype(element)
    stores = []
    lhs = load(element, batched + {"n": "mk", "t": "km"}[layout[0]], roles[0])
    rhs_axes = batched + "g" * bool(groups) + {"n": "kn", "t": "nk"}[layout[1]]
    products = tuple(Product((lhs,), (load(element, rhs_axes, roles[1]),), k, i) for i in range(weights))
    value = builder.add(Op("product", wide, index=0))
    for i in range(1, weights):
        value = builder.apply("mul", value, builder.add(Op("product", wide, index=i)))
    for step in (*epilogue, "output"):
        if step == "output":
            stores.append(
                Store(builder.cast(value, types.result), tensor(outputs, types.result, batched + "mn", roles[2]))
            )
        elif step == "gelu":
            erf = builder.apply("erf", builder.apply("mul", value, builder.constant(0.5**0.5, wide)))
            half = builder.apply("mul", value, builder.constant(0.5, wide))
            value = builder.apply("mul", half, builder.apply("add", erf, builder.constant(1, wide)))
        else:
            other = builder.add(load(types.result, {"bias": "n", "residual": batched + "mn"}[step]))
            value = builder.apply("add", value, builder.cast(other, wide))
    if groups:
        inputs.append(Buffer.dense("ends", DType.I32, groups))
    section = Section(n, products, tuple(builder.ops), tuple(stores))
    grouping = Groups("ends", groups, "m") if groups else None
    return Region(batch, m, types, (section,), tuple(inputs), tuple(outputs), grouping)


def reducing(region, **runs):
    """The same product, of which only the maxima of runs are stored: `n=128` for runs of 128 columns."""
    section = region.sections[0]
    builder = Builder()
    value = builder.cast(builder.splice(section.epilogue)[section.stores[0].value], F32)
    sizes = {"m": region.m, "n": section.n}
    stores = []
    outputs = []
    for axis, run in runs.items():
        (other,) = set(sizes) - {axis}
        count = cdiv(sizes[axis], run) if is_static(sizes[axis]) else Symbol(f"{axis}_runs")
        outputs.append(Buffer.dense(f"maxima_{axis}", F32, sizes[other], count))
        access = Access.of((*spread(other, sizes[other]), (SubAxis(axis, run, count),)), outputs[-1].strides)
        maxima = builder.add(Op("reduce", F32, (value,), reduction=Reduction(Combine.MAX, axis, run)))
        stores.append(Store(maxima, Memory(outputs[-1].name, access)))
    section = replace(section, epilogue=tuple(builder.ops), stores=tuple(stores))
    return replace(region, sections=(section,), outputs=tuple(outputs))
