"""Other people's GPU timings, as problems that our planner can rank. The files are not part of the repository."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tests.programs.regions import BF16, F16, I8, product, types_of
from torch_mma_backend.analysis.ranges import Sizes
from torch_mma_backend.ir.dtype import DType
from torch_mma_backend.ir.indexing import Access, SubAxis, Term
from torch_mma_backend.ir.program import Builder, Memory, Op, Program
from torch_mma_backend.ir.region import Buffer, Region, Scaling
from torch_mma_backend.targets import Target, lookup

_EXPERTS = 8
_GROUP = 128  # of K, that shares an int4 weight's scale


@dataclass(frozen=True)
class Case:
    """One row of one file."""

    source: str
    target: Target
    region: Region
    sizes: Sizes
    row: dict[str, Any]
    held_out: bool  # every other row; no constant was fitted to these


def cases(folder: Path, kind: str) -> Iterator[Case]:
    """`kind` is "sweep" or "winners". A sweep's row gains `times`, by (bm, bn, bk, warps, stages)."""
    for path in sorted(folder.glob(f"{kind}-*.json")):
        data = json.loads(path.read_bytes())
        target = replace(lookup(data["target"]), **data["overrides"])
        for i, values in enumerate(data["rows"]):
            row = {"dtype": data.get("dtype")} | dict(zip(data["columns"], values, strict=False))
            if kind == "sweep":
                configs = (tuple(data["configs"][each]) for each in data["sets"][row["set"]])
                row["times"] = {config: us for config, us in zip(configs, row["us"], strict=True) if us}
            region, sizes = _region(data["format"], row, target), Sizes(1, row["m"], row["n"], row["k"])
            yield Case(path.stem.removeprefix(f"{kind}-"), target, region, sizes, row, held_out=i % 2 == 1)


def _region(form: str, row: dict[str, Any], target: Target) -> Region:
    shape, layout, dtype = (row["m"], row["n"], row["k"]), row["layout"], {"f16": F16, "bf16": BF16}[row["dtype"]]
    if form == "int8":
        return product(*shape, replace(types_of(I8), result=dtype), layout=layout)
    if form in ("fp8", "fp8_block"):
        fp8 = next(each for each in (DType.E4M3, DType.E4M3FNUZ) if target.arch.reachable(each, each))
        scaling = Scaling.BLOCK if form == "fp8_block" else None
        return product(*shape, replace(types_of(fp8), scaling=scaling), layout=layout)
    region = product(*shape, dtype, layout=layout, groups=_EXPERTS if form == "moe8" else 0)
    if form not in ("w_int8", "w_int4"):
        return region
    (section,), (plain,) = region.sections, region.products
    n, k = row["n"], row["k"]
    if form == "w_int8":
        weight: Program = (replace(plain.rhs[0], dtype=I8), Op("cast", dtype, (0,)))
        buffers = [replace(region.inputs[1], dtype=I8)]
    else:
        weight = _int4(n, k, dtype)
        buffers = [Buffer.dense("codes", DType.U8, n, k // 2)]
        buffers += [Buffer.dense(name, dtype, n, k // _GROUP) for name in ("scales", "zeros")]
    section = replace(section, products=(replace(plain, rhs=weight),))
    return replace(region, sections=(section,), inputs=(region.inputs[0], *buffers))


def _int4(n: int, k: int, dtype: DType) -> Program:
    """As much loading and arithmetic as a nibble with its group's scale and zero takes, in our own layout."""
    builder = Builder()

    def load(name: str, stored: DType, step: int) -> int:
        terms = Term(SubAxis("k", step, k // step), 1), Term(SubAxis("n", 1, n), k // step)
        return builder.add(Op("load", stored, memory=Memory(name, Access(terms))))

    code = builder.apply("shr", load("codes", DType.U8, 2), builder.constant(4, DType.U8))
    level = builder.cast(builder.apply("and", code, builder.constant(15, DType.U8)), dtype)
    builder.apply("add", builder.apply("mul", level, load("scales", dtype, _GROUP)), load("zeros", dtype, _GROUP))
    return tuple(builder.ops)
