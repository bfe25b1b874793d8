"""The table of cases, riskiest first.

Risk is how much rests on what neither the interpreter nor the assembly shows. Highest are wgmma with an operand in
registers, which older assemblers can miscompile; TMA; and the fp8 instructions' own rounding.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from ...targets import Target
from ..workloads import attention, layers, quantised, reductions
from ..workloads.attention import WrittenOut
from ..workloads.formats import FORMATS
from ..workloads.layers import epilogue, gated, linear, mlp
from ..workloads.program import Draw, Program, Recipe, dense
from ..workloads.quantised import checkpoint, fp8, mx, w4a16, w8a16

Candidate = str | int  # a value of `mma.candidate`

PLANNED = 0  # the first rank. With "auto", only the kernel that wins the timing would be held to float64.
LAST = 999  # the last rank, which is a refinement of the planned schedule, such as PDL


@dataclass(frozen=True)
class Case:
    """One row of the table."""

    name: str
    recipe: Recipe
    sizes: tuple[int, int, int]  # M, N and K
    reaches: str = ""  # what the plan for an H100 must use, of: wgmma, tma, split-k, swap, gemv, chained, attention
    candidates: tuple[Candidate, ...] = (PLANNED, "vendor", 1, "auto")
    dtype: torch.dtype = torch.bfloat16
    options: Mapping[str, Any] = field(default_factory=dict)  # of torch.compile; coverage is "all" unless given
    more_rows: tuple[int, ...] = ()  # later calls, which make M dynamic
    backward: bool = False
    tf32: bool = False
    precision: float | None = None  # the relative error allowed, where the tensors' types don't tell

    def programs(self, target: Target, device: str, reduced: bool = False) -> list[Program]:
        """Draws a program for each call. Reduced sizes are small enough for the interpreter, and as ragged."""
        sizes = [(m, *self.sizes[1:]) for m in (self.sizes[0], *self.more_rows)]
        if reduced:
            sizes = [(min(m, 32 + m % 16), min(n, 128 + n % 128), min(k, 256 + k % 128)) for m, n, k in sizes]
        draw = Draw(device, self.dtype, target)
        return [replace(self.recipe(draw, m, n, k), backward=self.backward) for m, n, k in sizes]


_DEFAULT = {"mma.coverage": "auto"}  # under which the vendor is timed too
_AUTOTUNED = {**_DEFAULT, "max_autotune": True}
_OURS = PLANNED, 1, 2, "auto"
_MANY = PLANNED, "vendor", 1, 2, LAST, "auto"
_F16 = torch.float16
_F32 = torch.float32

# fmt: off
CASES = (
    Case("int4-weights.prefill", w4a16(), (2048, 4096, 4096), "wgmma", _MANY),
    Case("int4-weights.decode", w4a16(), (16, 14336, 4096), "", _MANY),
    Case("int4-weights.decode-f16", w4a16(), (5, 4096, 14336), "swap", _OURS, _F16),
    Case("fp8-weights.decode", w8a16(torch.float8_e5m2), (16, 14336, 4096), "swap", _OURS),
    Case("int8-weights.prefill", w8a16(torch.int8), (2048, 4096, 4096), "wgmma", dtype=_F16),
    Case("int8-weights.decode", w8a16(torch.int8), (16, 14336, 4096)),
    Case("fp8-weights", w8a16(torch.float8_e5m2), (128, 4096, 4096), "wgmma"),
    Case("fp8-weights.e4m3", w8a16(torch.float8_e4m3fn), (128, 4096, 4096), "wgmma", _OURS),
    *(Case(f"checkpoint.{name}-prefill", checkpoint(name), (264, 4096, 4096), "wgmma", _OURS)
      for name in ("gptq", "nf4", "nvfp4")),
    Case("checkpoint.nf4-training", checkpoint("nf4"), (264, 4096, 4096), "wgmma", _OURS, backward=True),
    Case("tma.epilogue", epilogue, (4096, 4096, 4096), "wgmma tma", _MANY),
    Case("tma.gate-and-up", gated, (2048, 14336, 4096), "wgmma tma", _MANY),
    Case("tma.ragged", linear, (4099, 4104, 1032), "wgmma tma", dtype=_F16),
    Case("tma.row-ends-inside-16-bytes", layers.gated_halves, (4096, 1364, 512), "wgmma tma"),
    Case("fp8.row-scales", fp8(by_row=True), (4096, 4096, 4096), "wgmma tma", _MANY),
    Case("fp8.promoted-sums", fp8(by_row=False, result=_F32), (1024, 2048, 16384), "wgmma", precision=2**-10),
    Case("fp8.fast-accumulation", fp8(by_row=False, fast=True), (2048, 2048, 2048), "wgmma"),
    Case("fp8.decode", fp8(by_row=True), (16, 4096, 4096), "wgmma swap"),
    Case("fp8.block-scales", quantised.fp8_in_blocks, (2048, 2048, 7168), "wgmma tma"),
    Case("mxfp8", mx(8), (2048, 2048, 2048), "wgmma tma"),
    Case("mxfp4", mx(4), (2048, 2048, 2048), "wgmma", _OURS),
    Case("nvfp4", mx(4, 16), (2048, 2048, 2048), "wgmma"),
    *(Case(f"checkpoint.{name}", checkpoint(name), (16, 4096, 4096)) for name in FORMATS),
    *(Case(f"checkpoint.{name}-f16", checkpoint(name), (5, 14336, 4096), "wgmma swap", _OURS, _F16)
      for name in ("awq", "nvfp4")),
    Case("experts.fp8", quantised.fp8_experts, (4099, 2048, 768), "wgmma tma"),
    Case("experts.gathered-and-gated", layers.experts(gathered=True, gated=True), (4096, 1536, 2048), "wgmma tma",
         _MANY),
    Case("experts.interleaved", layers.experts_interleaved, (4099, 1472, 2080), "wgmma tma", _OURS),
    Case("experts.prefill", layers.experts(), (4099, 2048, 768), "wgmma tma", _MANY),
    Case("experts.decode", layers.experts(), (16, 2048, 768)),
    Case("experts.unsorted", layers.experts_unsorted, (4099, 2048, 768), "wgmma tma"),
    Case("norm.between-products", layers.norm_between_products, (264, 4096, 4096), "wgmma", _MANY),
    Case("norm.prologue", layers.rms_norm, (4, 6144, 4096), "", _MANY),
    Case("norm.gate-and-up", layers.gated_after_a_norm, (16, 14336, 4096)),
    Case("norm.one-row", layers.rms_norm, (1, 6144, 4096), "gemv", dtype=_F16),
    Case("norm.int4-weights", quantised.after_a_norm(quantised.w4a16()), (16, 14336, 4096)),
    Case("norm.dynamic-rows", layers.layer_norm, (8, 3072, 768), dtype=_F16, more_rows=(3, 29, 1000)),
    Case("rotary.decode", layers.rotary_into_a_cache, (4, 1024, 4096), "", _MANY),
    Case("rotary.prefill", layers.rotary_into_a_cache, (2048, 1024, 4096), "wgmma"),
    Case("quantised-rows", quantised.quantised_rows, (24, 4096, 4096), dtype=_F32),
    Case("gathered-rows", layers.gathered_rows, (2048, 256, 2048), "wgmma"),
    Case("split-k.decode", epilogue, (16, 1024, 16384), "split-k", _MANY),
    Case("split-k.dynamic-rows", linear, (8, 1024, 8192), "split-k", more_rows=(3, 29, 100, 2049)),
    Case("split-k.weight-gradient", dense(lambda a, b: a.T @ b, "km kn"), (256, 256, 32768), "wgmma tma split-k"),
    Case("split-k.ragged", linear, (264, 520, 20_008), "wgmma tma split-k", _MANY),
    Case("int8", quantised.int8_product(row_major=False), (4096, 4096, 4096), "wgmma tma"),
    Case("int8.row-major", quantised.int8_product(row_major=True), (128, 256, 256)),
    Case("autotuning.default", epilogue, (64, 4096, 4096), "", ("auto",), options=_DEFAULT),
    Case("autotuning.attention", attention.decode_step(4), (1, 4099, 128), "attention", ("auto",), options=_DEFAULT),
    Case("autotuning.growing-cache", attention.growing_cache, (40, 8, 64), "", ("auto",), options=_DEFAULT,
         more_rows=(41, 700)),
    Case("autotuning.cuda-graphs", epilogue, (16, 1024, 8192), "", ("auto",),
         options={**_DEFAULT, "triton.cudagraphs": True}, more_rows=(16, 16)),
    Case("autotuning.max", gated, (64, 4096, 1024), "", ("auto",), options=_AUTOTUNED),
    Case("cuda-graphs", epilogue, (16, 1024, 8192), "split-k", options={"triton.cudagraphs": True}, more_rows=(16, 16)),
    Case("training", gated, (2048, 2048, 1024), "wgmma tma", backward=True),
    Case("chain.held", mlp(64, 64), (2**19 + 5, 4, 63), "wgmma chained", _MANY),
    Case("chain.chunks", mlp(384), (200_704, 96, 96), "wgmma chained", _MANY, _F16),
    Case("chain.low-rank", mlp(16), (8192, 4096, 4096), "chained"),
    Case("chain.training", mlp(64), (2**19, 16, 32), "wgmma chained", backward=True),
    Case("adapter-for-each-sequence", layers.adapter_per_sequence, (1024, 4096, 1024), "wgmma"),
    Case("reduce.top-k", reductions.top_k, (500, 100_050, 128), "wgmma", _OURS),
    Case("reduce.top-k-values", reductions.top_scores, (500, 100_050, 128), "wgmma", ("vendor",)),
    Case("reduce.nearest", reductions.nearest, (8200, 4168, 128), "wgmma", _MANY),
    Case("reduce.loss", reductions.capped_cross_entropy, (2048, 32_072, 1024), "wgmma tma", backward=True),
    Case("reduce.stored-logits", reductions.stored_cross_entropy, (2048, 32_072, 1024), "wgmma tma"),
    Case("reduce.both-axes", reductions.contrastive, (4168, 4168, 512), "wgmma"),
    Case("sum-of-products", dense(lambda x, a, y, b: x @ a + y @ b, "mk kn mk kn"), (2048, 2048, 1024), "wgmma"),
    Case("siblings", layers.qkv, (2048, 4096, 4096), "wgmma"),
    Case("misaligned", layers.misaligned, (2048, 2048, 1024), "wgmma"),
    Case("odd-sizes", epilogue, (333, 777, 555), dtype=_F16),
    Case("activations", layers.squashed, (2048, 3072, 768), "wgmma", dtype=_F16),
    Case("batch", dense(lambda a, b: a @ b.mT * 0.5, "8mk 8nk"), (512, 512, 128), "wgmma"),
    Case("packed.weights", epilogue, (16, 4096, 4096), "", _OURS, _F16, {"mma.data_tiling": "weights"}),
    Case("packed.full", epilogue, (1000, 1024, 1024), "", _OURS, _F16, {"mma.data_tiling": "full"}),
    Case("gemv", gated, (1, 14336, 4096), "gemv"),
    Case("tf32", epilogue, (2048, 2048, 1024), "wgmma", dtype=_F32, tf32=True, precision=2**-9),
    Case("f32", epilogue, (100, 1024, 1024), dtype=_F32),
    Case("f64", epilogue, (512, 512, 512), dtype=torch.float64),
    Case("int4-weights.offsets", w4a16(has_offsets=True), (16, 4096, 4096)),
    # Eager rounds written-out scores at every step, as the rival may, which takes up to twice the usual error.
    Case("attention.sinks-and-window", WrittenOut(2, 8, window=128, has_sinks=True), (1030, 2148, 64),
         "wgmma attention", _MANY, precision=2**-5),
    Case("attention.soft-cap", WrittenOut(4, 2, soft_cap=50), (1024, 2048, 256), "wgmma attention", precision=2**-5),
    Case("attention.bias", WrittenOut(12, causal=False, has_bias=True), (1000, 1001, 64), "wgmma attention",
         dtype=_F16, precision=2**-8),
    Case("attention.causal", WrittenOut(8), (1024, 1024, 128), "wgmma attention", precision=2**-5),
    Case("attention.decode", attention.decode_step(1), (1, 4099, 128), "attention split-k", _MANY),
    Case("attention.growing-cache", attention.growing_cache, (40, 8, 64), "attention", more_rows=(41, 700, 9000)),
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
    "NF4 prefill": "checkpoint.nf4-prefill",
    "int8 weights": "int8-weights.prefill",
    "experts": "experts.gathered-and-gated",
    "fp8": "fp8.row-scales",
    "fp8 blocks": "fp8.block-scales",
    "MX": "mxfp8",
    "int8": "int8",
    "norm": "norm.prologue",
    "cache write": "rotary.decode",
    "chain": "chain.held",
    "attention": "attention.sinks-and-window",
    "split keys": "attention.decode",
    "top-k": "reduce.top-k",
    "reduction": "reduce.nearest",
    "packed tiles": "packed.weights",
}


def all_cases() -> tuple[Case, ...]:
    return CASES
