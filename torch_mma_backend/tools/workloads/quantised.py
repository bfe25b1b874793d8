"""Quantised programs, written as users write them: W8A16, W4A16, W8A8, fp8, MX and checkpoints' layouts.

Their references call none of torch's quantised operators, whose support varies by GPU.
"""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from ...compat.cuda import miscounts_mxfp4_scales
from ...ir import DType
from ...models.checkpoints.formats import nibbles
from ...runtime.reference import E2M1_VALUES
from .formats import FORMATS
from .layers import EXPERTS, group_ends
from .program import Draw, Function, NotOnTarget, Program, Recipe, in_float64

GROUP = 128

aten = torch.ops.aten


def w8a16(code: torch.dtype, scales_result: bool = False) -> Recipe:
    """Weights are int8 or fp8, with a scale for each channel. It multiplies the weights, or else the result."""

    def function(x: Tensor, codes: Tensor, scales: Tensor) -> Tensor:
        weight = codes.to(x.dtype)
        return F.linear(x, weight) * scales if scales_result else F.linear(x, weight * scales)

    def recipe(draw: Draw, m: int, n: int, k: int) -> Program:
        codes = draw.codes(code, n, k)
        shape = (n,) if scales_result else (n, 1)
        scales = draw.scales(*shape, near=k**-0.5 / (1 if code.is_floating_point else 64))
        return Program(function, (draw.normal(m, k), codes, scales))

    return recipe


def w4a16(has_offsets: bool = False, high_first: bool = False) -> Recipe:
    """Weights are int4, two to a byte, with a scale and perhaps an offset for each group."""

    def function(x: Tensor, packed: Tensor, scales: Tensor, *offsets: Tensor) -> Tensor:
        weight = (nibbles(packed, high_first).view(len(packed), -1, GROUP).to(x.dtype) - 8) * scales
        return F.linear(x, (weight + offsets[0] if offsets else weight).flatten(1))

    def recipe(draw: Draw, m: int, n: int, k: int) -> Program:
        weights = draw.codes(torch.uint8, n, k // 2), draw.scales(n, k // GROUP, 1, near=k**-0.5)
        x = draw.normal(m, k)
        offsets = [draw.normal(n, k // GROUP, 1, scale=k**-0.5)] if has_offsets else []
        return Program(function, (x, *weights, *offsets))

    return recipe


def after_a_norm(linear: Recipe) -> Recipe:
    """The layer's input first goes through an RMSNorm."""

    def recipe(draw: Draw, m: int, n: int, k: int) -> Program:
        layer = linear(draw, m, n, k)
        x, *weights = layer.tensors

        def function(x: Tensor, gain: Tensor, *weights: Tensor) -> Tensor:
            return layer.function(F.rms_norm(x, gain.shape, gain, 1e-6), *weights)

        return Program(function, (x, draw.normal(k), *weights))

    return recipe


def checkpoint(name: str) -> Recipe:
    """The layer is frozen, as under QLoRA, so a backward pass gives only its input a gradient."""
    layout = FORMATS[name]

    def function(x: Tensor, *stored: Tensor) -> Tensor:
        return layout.linear(x, *(tensor.detach() for tensor in stored))

    return lambda draw, m, n, k: Program(function, (draw.normal(m, k), *layout.random(draw, n, k)))


def _exact_product(a: Tensor, b: Tensor) -> Tensor:
    return a.double() @ b.double()


def _exact_scaled(a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor) -> Tensor:
    return _exact_product(a, b.T) * scale_a * scale_b


def int8_product(row_major: bool) -> Recipe:
    def recipe(draw: Draw, m: int, n: int, k: int) -> Program:
        a, b = (draw.codes(torch.int8, lines, k) for lines in (m, n))
        return Program(aten._int_mm, (a, b.T.contiguous() if row_major else b.T), _exact_product)

    return recipe


def scaled_int_mm(a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor) -> Tensor:
    return (aten._int_mm(a, b.T) * scale_a * scale_b).to(torch.bfloat16)


def w8a8(draw: Draw, m: int, n: int, k: int) -> Program:
    """Both operands are int8, with a scale for each row and each column."""
    scales = (draw.scales(*shape, near=k**-0.25 / 64, dtype=torch.float32) for shape in ((m, 1), (1, n)))
    return Program(scaled_int_mm, (draw.codes(torch.int8, m, k), draw.codes(torch.int8, n, k), *scales), _exact_scaled)


def quantised_rows(draw: Draw, m: int, n: int, k: int) -> Program:
    """W8A8 quantises its own input. Each row's greatest value is 127 times its scale, so float64 has the same codes."""

    def function(product: Function, x: Tensor, w: Tensor) -> Tensor:
        scale = x.abs().amax(-1, keepdim=True) / 127
        return product((x / scale).round().to(torch.int8), w.T) * scale

    x = draw.integers(-126, 126, m, k).index_fill(1, torch.tensor([3], device=draw.device), 127).float() / 64
    exact = in_float64(partial(function, _exact_product))
    return Program(partial(function, aten._int_mm), (x, draw.codes(torch.int8, n, k)), exact)


def scaled_mm(
    a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, result: torch.dtype = torch.bfloat16, fast: bool = False
) -> Tensor:
    return aten._scaled_mm(a, b.T, scale_a, scale_b, out_dtype=result, use_fast_accum=fast)


def fp8(by_row: bool, result: torch.dtype = torch.bfloat16, fast: bool = False) -> Recipe:
    """Both operands are fp8, with a scale for each row and each column, or else for each tensor."""
    function = partial(scaled_mm, result=result, fast=fast)

    def recipe(draw: Draw, m: int, n: int, k: int) -> Program:
        scales = (draw.scales(*shape, dtype=torch.float32) for shape in (((m, 1), (1, n)) if by_row else ((), ())))
        return Program(function, (draw.fp8(m, k), draw.fp8(n, k), *scales), _exact_scaled)

    return recipe


def fp8_in_blocks(draw: Draw, m: int, n: int, k: int) -> Program:
    """As in DeepSeek, there is a scale for each 1 by 128 of the input, and each 128 by 128 of the weight."""

    @in_float64
    def exact(a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor) -> Tensor:
        scale_b = scale_b.repeat_interleave(GROUP, 0).repeat_interleave(GROUP, 1)
        return (a * scale_a.T.repeat_interleave(GROUP, 1)) @ (b * scale_b).T

    scales = (draw.scales(*shape, dtype=torch.float32) for shape in ((k // GROUP, m), (n // GROUP, k // GROUP)))
    tensors = draw.fp8(m, k), draw.fp8(n, k), *scales
    return Program(lambda a, b, scale_a, scale_b: scaled_mm(a, b, scale_a.T, scale_b.T), tensors, exact)


def mx(bits: int, block: int = 32) -> Recipe:
    """Both operands are MXFP8 or MXFP4. With blocks of 16 they are NVFP4."""

    def recipe(draw: Draw, m: int, n: int, k: int) -> Program:
        if block == 16 and not draw.target.arch.converts(DType.E4M3):
            raise NotOnTarget(f"{draw.target.name} can't convert e4m3 scales")
        if (bits, block) == (4, 32) and miscounts_mxfp4_scales():
            k = 128  # whose 4 scales, if they are counted as 2, are padded to 4 again
        (a, scale_a, left), (b, scale_b, right) = (_mx_operand(draw, lines, k, bits, block) for lines in (m, n))
        return Program(scaled_mm, (a, b, scale_a, scale_b), lambda *tensors: left @ right.T)

    return recipe


def _mx_operand(draw: Draw, lines: int, k: int, bits: int, block: int) -> tuple[Tensor, Tensor, Tensor]:
    """Draws the codes, their scales as the target's vendor lays them out, and the values that they stand for."""
    if bits == 8:
        codes = draw.codes(torch.float8_e4m3fn, lines, k)
        values = codes.double()
    else:
        pairs = draw.codes(torch.uint8, lines, k // 2)
        values = torch.tensor(E2M1_VALUES, dtype=torch.float64, device=draw.device)[nibbles(pairs).flatten(1).long()]
        codes = pairs.view(torch.float4_e2m1fn_x2)
    factors = 2.0 ** draw.integers(-2, 2, lines, k // block)
    scales = F.pad(factors, (0, -(k // block) % 4, 0, -lines % 128), value=1)
    if draw.target.arch.vendor == "nvidia" or block == 16:
        scales = scales.view(-1, 4, 32, scales.shape[1] // 4, 4).permute(0, 3, 2, 1, 4)
    dtype = torch.float8_e4m3fn if block == 16 else torch.float8_e8m0fnu
    return codes, scales.flatten().to(dtype), values * factors.repeat_interleave(block, 1)


def fp8_experts(draw: Draw, m: int, n: int, k: int) -> Program:
    def function(x: Tensor, weights: Tensor, rows: Tensor, columns: Tensor, ends: Tensor) -> Tensor:
        return aten._scaled_grouped_mm(x, weights.mT, rows, columns, ends, out_dtype=torch.bfloat16)

    @in_float64
    def exact(x: Tensor, weights: Tensor, rows: Tensor, columns: Tensor, ends: Tensor) -> Tensor:
        return aten._grouped_mm(x * rows[:, None], weights.mT * columns[:, None], ends)

    x = draw.fp8(m, k)
    if x.dtype != torch.float8_e4m3fn and not x.is_cuda:
        raise NotOnTarget("torch traces this operator with fnuz types only on that GPU")
    scales = (draw.scales(*shape, dtype=torch.float32) for shape in ((m,), (EXPERTS, n)))
    return Program(function, (x, draw.fp8(EXPERTS, n, k), *scales, group_ends(draw, m)), exact)
