"""Cases whose tensors are not all plain floats: quantised formats, experts and gathers.

Each has an oracle in float64 that calls no quantised or grouped operator of torch's, whose support varies by GPU.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from ...compat.scaled_mm import miscounts_mxfp4_scales
from ...ir.dtype import DType
from ...runtime.reference import E2M1_VALUES
from .formats import FORMATS
from .program import Call, Draw, NotOnTarget, Recipe

_GROUP = 128
_EXPERTS = 8


def int8_weights(draw: Draw, m: int, n: int, k: int) -> Call:
    codes, scales = draw.integers(-128, 127, n, k, dtype=torch.int8), draw.scales(n, 1, near=k**-0.5 / 64)
    return Call(_by_channel, (draw.normal(m, k), codes, scales))


def fp8_weights(draw: Draw, m: int, n: int, k: int) -> Call:
    codes, scales = draw.normal(n, k, dtype=torch.float8_e5m2), draw.scales(n, 1, near=k**-0.5)
    return Call(_by_channel, (draw.normal(m, k), codes, scales))


def _by_channel(x: Tensor, codes: Tensor, scales: Tensor) -> Tensor:
    return F.linear(x, codes.to(x.dtype) * scales)


def int4_weights(draw: Draw, m: int, n: int, k: int) -> Call:
    def function(x: Tensor, packed: Tensor, scales: Tensor) -> Tensor:
        return F.linear(x, _scaled_nibbles(packed, scales).flatten(1))

    packed, scales = draw.integers(0, 255, n, k // 2, dtype=torch.uint8), draw.scales(n, k // _GROUP, 1, near=k**-0.5)
    return Call(function, (draw.normal(m, k), packed, scales))


def int4_with_offsets(draw: Draw, m: int, n: int, k: int) -> Call:
    def function(x: Tensor, packed: Tensor, scales: Tensor, offsets: Tensor) -> Tensor:
        return F.linear(x, (_scaled_nibbles(packed, scales) + offsets).flatten(1))

    return Call(function, (*int4_weights(draw, m, n, k).tensors, draw.normal(n, k // _GROUP, 1, scale=k**-0.5)))


def _scaled_nibbles(packed: Tensor, scales: Tensor) -> Tensor:
    levels = torch.stack((packed & 15, packed >> 4), -1).view(len(packed), -1, _GROUP).to(scales.dtype)
    return (levels - 8) * scales


def checkpoint(name: str) -> Recipe:
    def recipe(draw: Draw, m: int, n: int, k: int) -> Call:
        layout = FORMATS[name]
        return Call(layout.linear, (draw.normal(m, k), *layout.random(n, k, draw.dtype, draw.device)))

    return recipe


def int8_by_int8(row_major: bool) -> Recipe:
    def recipe(draw: Draw, m: int, n: int, k: int) -> Call:
        a, b = (draw.integers(-128, 127, lines, k, dtype=torch.int8) for lines in (m, n))
        tensors = a, b.T.contiguous() if row_major else b.T
        return Call(torch.ops.aten._int_mm, tensors, lambda a, b: a.double() @ b.double())

    return recipe


def fp8_by_fp8(by_row: bool, result: torch.dtype = torch.bfloat16, fast: bool = False) -> Recipe:
    def function(a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor) -> Tensor:
        return torch.ops.aten._scaled_mm(a, b.T, scale_a, scale_b, out_dtype=result, use_fast_accum=fast)

    def recipe(draw: Draw, m: int, n: int, k: int) -> Call:
        scales = (draw.scales(*shape, dtype=torch.float32) for shape in (((m, 1), (1, n)) if by_row else ((), ())))
        return Call(function, (draw.fp8(m, k), draw.fp8(n, k), *scales), lambda a, b, sa, sb: a @ b.T * sa * sb)

    return recipe


def fp8_in_blocks(draw: Draw, m: int, n: int, k: int) -> Call:
    """DeepSeek's: a scale for each 1 by 128 of the input, and each 128 by 128 of the weight."""

    def function(a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor) -> Tensor:
        return torch.ops.aten._scaled_mm(a, b.T, scale_a.T, scale_b.T, out_dtype=torch.bfloat16)

    def exact(a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor) -> Tensor:
        scale_b = scale_b.repeat_interleave(_GROUP, 0).repeat_interleave(_GROUP, 1)
        return (a * scale_a.T.repeat_interleave(_GROUP, 1)) @ (b * scale_b).T

    scales = (draw.scales(*shape, dtype=torch.float32) for shape in ((k // _GROUP, m), (n // _GROUP, k // _GROUP)))
    return Call(function, (draw.fp8(m, k), draw.fp8(n, k), *scales), exact)


def mx(bits: int, block: int = 32) -> Recipe:
    """With blocks of 16 it is NVFP4."""

    def function(a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor) -> Tensor:
        return torch.ops.aten._scaled_mm(a, b.T, scale_a, scale_b, out_dtype=torch.bfloat16)

    def recipe(draw: Draw, m: int, n: int, k: int) -> Call:
        if block == 16 and not draw.target.arch.converts(DType.E4M3):
            raise NotOnTarget(f"{draw.target.name} can't convert e4m3 scales")
        if (bits, block) == (4, 32) and miscounts_mxfp4_scales():
            k = 128  # whose 4 scales, if they are counted as 2, are padded to 4 again
        (a, scale_a, left), (b, scale_b, right) = (_mx_operand(draw, lines, k, bits, block) for lines in (m, n))
        return Call(function, (a, b, scale_a, scale_b), lambda *tensors: left @ right.T)

    return recipe


def _mx_operand(draw: Draw, lines: int, k: int, bits: int, block: int) -> tuple[Tensor, Tensor, Tensor]:
    """The codes, their scales as the target's vendor lays them out, and the values that they stand for."""
    if bits == 8:
        codes = draw.normal(lines, k, dtype=torch.float8_e4m3fn)
        values = codes.double()
    else:
        pairs = draw.integers(0, 255, lines, k // 2, dtype=torch.uint8)
        table = torch.tensor(E2M1_VALUES, dtype=torch.float64, device=draw.device)
        values = table[torch.stack((pairs & 15, pairs >> 4), -1).flatten(1).long()]
        codes = pairs.view(torch.float4_e2m1fn_x2)
    factors = 2.0 ** draw.integers(-2, 2, lines, k // block)
    scales = F.pad(factors, (0, -(k // block) % 4, 0, -lines % 128), value=1)
    if draw.target.arch.vendor == "nvidia" or block == 16:
        scales = scales.view(-1, 4, 32, scales.shape[1] // 4, 4).permute(0, 3, 2, 1, 4)
    dtype = torch.float8_e4m3fn if block == 16 else torch.float8_e8m0fnu
    return codes, scales.flatten().to(dtype), values * factors.repeat_interleave(block, 1)


def experts(gathered: bool = False, gated: bool = False) -> Recipe:
    def with_product(product: Callable[..., Tensor]) -> Callable[..., Tensor]:
        def function(x: Tensor, rows: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
            y = product(x[rows] if gathered else x, weights.mT, ends)
            gate, up = y.chunk(2, -1)
            return F.silu(gate) * up if gated else y

        return function

    def recipe(draw: Draw, m: int, n: int, k: int) -> Call:
        ends = group_ends(draw, m)
        tensors = draw.normal(m, k), draw.integers(0, m - 1, m), draw.normal(_EXPERTS, n, k, scale=k**-0.5), ends
        return Call(with_product(torch.ops.aten._grouped_mm), tensors, with_product(group_by_group))

    return recipe


def fp8_experts(draw: Draw, m: int, n: int, k: int) -> Call:
    def function(x: Tensor, weights: Tensor, rows: Tensor, columns: Tensor, ends: Tensor) -> Tensor:
        return torch.ops.aten._scaled_grouped_mm(x, weights.mT, rows, columns, ends, out_dtype=torch.bfloat16)

    def exact(x: Tensor, weights: Tensor, rows: Tensor, columns: Tensor, ends: Tensor) -> Tensor:
        return group_by_group(x * rows[:, None], weights.mT * columns[:, None], ends)

    x, weights = draw.fp8(m, k), draw.fp8(_EXPERTS, n, k)
    if x.dtype != torch.float8_e4m3fn and not x.is_cuda:
        raise NotOnTarget("torch traces this operator with fnuz types only on that GPU")
    scales = (draw.scales(*shape, dtype=torch.float32) for shape in ((m,), (_EXPERTS, n)))
    return Call(function, (x, weights, *scales, group_ends(draw, m)), exact)


def group_ends(draw: Draw, m: int) -> Tensor:
    """The groups are ragged, and one is empty."""
    shares = 0.03, 0.2, 0.2, 0.21, 0.5, 0.77, 0.9, 1
    return torch.tensor([round(m * share) for share in shares], dtype=torch.int32, device=draw.device)


def group_by_group(x: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    parts = x.tensor_split(ends.tolist()[:-1])
    return torch.cat([part @ weight for part, weight in zip(parts, weights, strict=True)])


def gathered_rows(draw: Draw, m: int, n: int, k: int) -> Call:
    tensors = draw.normal(2 * m, k), draw.integers(-2 * m, 2 * m - 1, m), draw.normal(n, k, scale=k**-0.5)
    return Call(lambda table, rows, weight: F.linear(table[rows], weight), tensors)


def misaligned(draw: Draw, m: int, n: int, k: int) -> Call:
    """The input starts 2 bytes past a boundary, which neither TMA nor a vector load takes."""
    tensors = draw.normal(m * k + 1), draw.normal(n, k, scale=k**-0.5)
    return Call(lambda flat, weight: F.linear(flat[1:].view(m, k), weight).relu(), tensors)
