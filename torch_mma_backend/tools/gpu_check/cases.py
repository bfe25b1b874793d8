"""The table of cases, riskiest first.

Risk is how much rests on what neither the interpreter nor the assembly shows. Highest are wgmma with an operand in
registers, which older assemblers can miscompile; TMA; and the fp8 instructions' own rounding.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..workloads import layers, reductions
from ..workloads import quantised as recipes
from ..workloads.formats import FORMATS
from ..workloads.program import LAST, PLANNED, Case, dense
from . import chains


def _gated(x: Tensor, gate: Tensor, up: Tensor) -> Tensor:
    return F.silu(F.linear(x, gate)) * F.linear(x, up)


def _halves(x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    both = F.linear(x, torch.cat((weight, weight.flip(0))))
    gate, up = both.chunk(2, -1)
    return both, F.silu(gate) * up


def _siblings(x: Tensor, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, ...]:
    return F.linear(x, q), F.linear(x, k[: len(k) // 4]), F.linear(x, v[: len(v) // 4])


LINEAR = dense(F.linear, "mk nk n")
EPILOGUE = dense(lambda x, w, bias, residual: F.gelu(F.linear(x, w, bias)) + residual, "mk nk n mn")
GATED = dense(_gated, "mk nk nk")
_AUTOTUNED = {"mma.coverage": "auto", "max_autotune": True}
_OURS = PLANNED, 1, 2, "auto"
_MANY = PLANNED, "vendor", 1, 2, LAST, "auto"
_F16, _F32 = torch.float16, torch.float32

# fmt: off
CASES = (
    Case("int4-weights.prefill", recipes.int4_weights, (2048, 4096, 4096), "wgmma", _MANY),
    Case("int4-weights.decode", recipes.int4_weights, (16, 14336, 4096), "", _MANY),
    Case("int4-weights.decode-f16", recipes.int4_weights, (5, 4096, 14336), "swap", _OURS, _F16),
    Case("fp8-weights.decode", recipes.fp8_weights, (16, 14336, 4096), "swap", _OURS),
    Case("int8-weights.prefill", recipes.int8_weights, (2048, 4096, 4096), "wgmma", dtype=_F16),
    Case("int8-weights.decode", recipes.int8_weights, (16, 14336, 4096)),
    Case("fp8-weights", recipes.fp8_weights, (128, 4096, 4096), "wgmma"),
    Case("tma.epilogue", EPILOGUE, (4096, 4096, 4096), "wgmma tma", _MANY),
    Case("tma.gate-and-up", GATED, (2048, 14336, 4096), "wgmma tma", _MANY),
    Case("tma.ragged", LINEAR, (4099, 4104, 1032), "wgmma tma", dtype=_F16),
    Case("tma.row-ends-inside-16-bytes", dense(_halves, "mk nk"), (4096, 1364, 512), "wgmma tma"),
    Case("fp8.row-scales", recipes.fp8_by_fp8(by_row=True), (4096, 4096, 4096), "wgmma tma", _MANY),
    Case("fp8.promoted-sums", recipes.fp8_by_fp8(False, _F32), (1024, 2048, 16384), "wgmma", precision=2**-10),
    Case("fp8.fast-accumulation", recipes.fp8_by_fp8(False, fast=True), (2048, 2048, 2048), "wgmma"),
    Case("fp8.decode", recipes.fp8_by_fp8(by_row=True), (16, 4096, 4096), "wgmma swap"),
    Case("fp8.block-scales", recipes.fp8_in_blocks, (2048, 2048, 7168), "wgmma"),
    Case("mxfp8", recipes.mx(8), (2048, 2048, 2048), "wgmma"),
    Case("mxfp4", recipes.mx(4), (2048, 2048, 2048), "wgmma", _OURS),
    Case("nvfp4", recipes.mx(4, 16), (2048, 2048, 2048), "wgmma"),
    *(Case(f"checkpoint.{name}", recipes.checkpoint(name), (16, 4096, 4096)) for name in FORMATS),
    *(Case(f"checkpoint.{name}-f16", recipes.checkpoint(name), (5, 14336, 4096), "wgmma swap", _OURS, _F16)
      for name in ("awq", "nvfp4")),
    Case("experts.fp8", recipes.fp8_experts, (4099, 2048, 768), "wgmma"),
    Case("experts.gathered-and-gated", recipes.experts(gathered=True, gated=True), (4096, 1536, 2048), "wgmma", _MANY),
    Case("experts.prefill", recipes.experts(), (4099, 2048, 768), "wgmma"),
    Case("experts.decode", recipes.experts(), (16, 2048, 768)),
    Case("experts.unsorted", layers.experts_unsorted, (4099, 2048, 768), "wgmma"),
    Case("norm.between-products", layers.norm_between_products, (264, 4096, 4096), "wgmma", _MANY),
    Case("norm.prologue", layers.rms_norm, (4, 6144, 4096), "", _MANY),
    Case("norm.dynamic-rows", layers.layer_norm, (8, 3072, 768), dtype=_F16, more_rows=(3, 29, 1000)),
    Case("rotary.decode", layers.rotary_into_a_cache, (4, 1024, 4096), "", _MANY),
    Case("rotary.prefill", layers.rotary_into_a_cache, (2048, 1024, 4096), "wgmma"),
    Case("quantised-rows", layers.quantised_rows, (24, 4096, 4096), dtype=_F32),
    Case("gathered-rows", recipes.gathered_rows, (2048, 256, 2048), "wgmma"),
    Case("split-k.decode", EPILOGUE, (16, 1024, 16384), "split-k", _MANY),
    Case("split-k.dynamic-rows", LINEAR, (8, 1024, 8192), "split-k", more_rows=(3, 29, 100, 2049)),
    Case("split-k.weight-gradient", dense(lambda a, b: a.T @ b, "km kn"), (256, 256, 32768), "wgmma split-k"),
    Case("int8", recipes.int8_by_int8(row_major=False), (4096, 4096, 4096), "wgmma tma"),
    Case("int8.row-major", recipes.int8_by_int8(row_major=True), (128, 256, 256)),
    Case("autotuning.default", EPILOGUE, (64, 4096, 4096), "", ("auto",), options={"mma.coverage": "auto"}),
    Case("autotuning.max", GATED, (64, 4096, 1024), "", ("auto",), options=_AUTOTUNED),
    Case("cuda-graphs", EPILOGUE, (16, 1024, 8192), "split-k", options={"triton.cudagraphs": True}, more_rows=(16, 16)),
    Case("training", GATED, (2048, 2048, 1024), "wgmma tma", backward=True),
    Case("chain.held", chains.mlp(64, 64), (2**19 + 5, 4, 63), "wgmma chained", _MANY),
    Case("chain.slabs", chains.mlp(384), (200_704, 96, 96), "wgmma chained", _MANY, _F16),
    Case("chain.low-rank", chains.mlp(16), (8192, 4096, 4096), "chained"),
    Case("chain.training", chains.mlp(64), (2**19, 16, 32), "wgmma chained", backward=True),
    Case("adapter-for-each-sequence", chains.adapter_for_each_sequence, (1024, 4096, 1024), "wgmma"),
    Case("reduce.top-k", reductions.top_k, (500, 100_050, 128), "wgmma", _OURS),
    Case("reduce.nearest", reductions.nearest, (8200, 4168, 128), "wgmma", _MANY),
    Case("reduce.loss", reductions.cross_entropy, (2048, 32_072, 1024), "wgmma tma", backward=True),
    Case("reduce.both-axes", reductions.contrastive, (4168, 4168, 512), "wgmma"),
    Case("sum-of-products", dense(lambda x, a, y, b: x @ a + y @ b, "mk kn mk kn"), (2048, 2048, 1024), "wgmma"),
    Case("siblings", dense(_siblings, "mk nk nk nk"), (2048, 4096, 4096), "wgmma"),
    Case("misaligned", recipes.misaligned, (2048, 2048, 1024), "wgmma"),
    Case("odd-sizes", EPILOGUE, (333, 777, 555), dtype=_F16),
    Case("batch", dense(lambda a, b: a @ b.mT * 0.5, "8mk 8nk"), (512, 512, 128), "wgmma"),
    Case("packed.weights", EPILOGUE, (16, 4096, 4096), "", _OURS, _F16, {"mma.data_tiling": "weights"}),
    Case("packed.full", EPILOGUE, (1000, 1024, 1024), "", _OURS, _F16, {"mma.data_tiling": "full"}),
    Case("gemv", GATED, (1, 14336, 4096), "gemv"),
    Case("tf32", EPILOGUE, (2048, 2048, 1024), "wgmma", dtype=_F32, tf32=True, precision=2**-9),
    Case("f32", EPILOGUE, (100, 1024, 1024), dtype=_F32),
    Case("f64", EPILOGUE, (512, 512, 512), dtype=torch.float64),
    Case("int4-weights.offsets", recipes.int4_with_offsets, (16, 4096, 4096)),
)
# fmt: on

# The case that stands for each family of kernels. Their planned kernels run before all else.
FAMILIES = {
    "decode": "split-k.decode",
    "GEMV": "gemv",
    "prefill": "tma.epilogue",
    "pointer loads": "odd-sizes",
    "int4 decode": "int4-weights.decode",
    "int4 prefill": "int4-weights.prefill",
    "int8 weights": "int8-weights.prefill",
    "experts": "experts.gathered-and-gated",
    "fp8": "fp8.row-scales",
    "fp8 blocks": "fp8.block-scales",
    "MX": "mxfp8",
    "int8": "int8",
    "norm": "norm.prologue",
    "cache write": "rotary.decode",
    "chain": "chain.held",
    "top-k": "reduce.top-k",
    "reduction": "reduce.nearest",
    "packed tiles": "packed.weights",
}


def all_cases() -> tuple[Case, ...]:
    return CASES
