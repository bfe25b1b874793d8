"""Llama-8B's projections in quantised formats, written as users write them, beside bf16 and torch's own kernels."""

from collections.abc import Callable
from functools import cache, partial

import torch
import torch.nn.functional as F
from torch import Tensor

from ..workloads import formats
from ..workloads.matmuls import Device, Maker, Problem, Rival, normal

_SHAPES = {"qkv": (6144, 4096), "o": (4096, 4096), "gate_up": (28672, 4096), "down": (4096, 14336)}
_ROWS = (1, 4, 16)
_GROUP = 128
_BF16, _FP8 = torch.bfloat16, torch.float8_e4m3fn
_INT_MM_ROWS = 32  # cuBLAS's int8 product refuses 16 rows or fewer

aten = torch.ops.aten

FORMATS = ("w_int8", "w_fp8", "w_int4", "int8", "fp8")


@cache
def quantised() -> tuple[Problem, ...]:
    return tuple(
        (in_format if kind in FORMATS else _checkpoint)(f"llama3-8b.{layer}.{kind}.m{m}", kind, m, n, k)
        for kind in (*FORMATS, *formats.FORMATS)
        for layer, (n, k) in _SHAPES.items()
        for m in _ROWS
    )


def in_format(name: str, kind: str, m: int, n: int, k: int) -> Problem:
    """A format that starts with `w_` quantises only the weight."""
    x, small, f32 = normal(_BF16, m, k), k**-0.5, torch.float32
    wide: Callable[..., Tensor] | None = None
    if kind == "w_int8":
        makers = [x, _integers(torch.int8, n, k), _scales(_BF16, small / 64, n)]
        function, own = _weight_only, Rival(aten._weight_int8pack_mm)
    elif kind == "w_fp8":
        makers = [x, _fp8(n, k), _scales(_BF16, small, n)]
        function, own = _weight_only, Rival(_fp8_by_fp8, _for_scaled_mm)
    elif kind == "w_int4":
        scales = _scales(_BF16, small / 4, n, k // _GROUP)
        makers = [x, _integers(torch.uint8, n, k // 2), scales, normal(_BF16, n, k // _GROUP, scale=small / 4)]
        function, own = _int4, Rival(lambda x, w, groups: aten._weight_int4pack_mm(x, w, _GROUP, groups), _for_tinygemm)
    elif kind == "int8":
        makers = [_integers(torch.int8, m, k), _integers(torch.int8, n, k)]
        makers += [_scales(f32, 1 / 64, m, 1), _scales(f32, small / 64, 1, n)]
        function, wide, own = _int8_by_int8, _widened, Rival(_int8_by_int8, _padded)
    else:
        makers = [_fp8(m, k), _fp8(n, k), _scales(f32, 1, m, 1), _scales(f32, small, 1, n)]
        function, wide, own = _fp8_by_fp8, _widened, Rival(_fp8_by_fp8)
    return _problem(name, kind, (m, n, k), function, makers, wide, {"torch": own})


def _checkpoint(name: str, kind: str, m: int, n: int, k: int) -> Problem:
    layout = formats.FORMATS[kind]

    def make(i: int, device: Device) -> Tensor:
        return layout.random(n, k, _BF16, device)[i]

    makers = [normal(_BF16, m, k)]
    makers += [partial(make, i) for i in range(len(layout.random(n, k, _BF16, "meta")))]
    return _problem(name, kind, (m, n, k), layout.linear, makers, None, {})


def _problem(
    name: str,
    kind: str,
    sizes: tuple[int, int, int],
    function: Callable[..., Tensor],
    makers: list[Maker],
    wide: Callable[..., Tensor] | None,
    rivals: dict[str, Rival],
) -> Problem:
    m, n, k = sizes
    x, wide_weight = normal(_BF16, m, k), normal(_BF16, n, k, scale=k**-0.5)
    bf16 = Rival(F.linear, lambda first, *rest: (x(first.device), wide_weight(first.device)))
    weight = sum(make("meta").nbytes for make in makers[1:])
    traffic = weight + makers[0]("meta").nbytes + m * n * _BF16.itemsize
    rivals = {"bf16": bf16, **rivals}
    return Problem(name, "decode", 2 * m * n * k, _BF16, function, tuple(makers), weight, traffic, kind, wide, rivals)


def _integers(dtype: torch.dtype, *shape: int) -> Maker:
    limits = torch.iinfo(dtype)
    return lambda device: torch.randint(limits.min, limits.max + 1, shape, dtype=dtype, device=device)


def _fp8(*shape: int) -> Maker:
    return lambda device: normal(_BF16, *shape)(device).to(_FP8)


def _scales(dtype: torch.dtype, size: float, *shape: int) -> Maker:
    return lambda device: ((torch.rand(shape, device=device) + 0.5) * size).to(dtype)


def _weight_only(*tensors: Tensor) -> Tensor:
    x, weight, scales = tensors
    return F.linear(x, weight.to(x.dtype)) * scales


def _int4(*tensors: Tensor) -> Tensor:
    x, packed, scales, zeros = tensors
    levels = torch.stack((packed >> 4, packed & 15), -1).view(len(packed), -1, _GROUP).to(x.dtype)
    return F.linear(x, ((levels - 8) * scales[..., None] + zeros[..., None]).flatten(1))


def _int8_by_int8(*tensors: Tensor) -> Tensor:
    x, weight, row_scales, column_scales = tensors
    return (aten._int_mm(x, weight.T) * row_scales * column_scales).to(_BF16)


def _fp8_by_fp8(*tensors: Tensor) -> Tensor:
    x, weight, row_scales, column_scales = tensors
    return aten._scaled_mm(x, weight.T, row_scales, column_scales, out_dtype=_BF16)


def _widened(x: Tensor, weight: Tensor, row_scales: Tensor, column_scales: Tensor) -> Tensor:
    return F.linear(x.double(), weight.double()) * row_scales * column_scales


def _for_scaled_mm(x: Tensor, weight: Tensor, scales: Tensor) -> tuple[Tensor, ...]:
    """torch has no weight-only fp8 kernel, so its rival gets fp8 activations for free."""
    return x.to(_FP8), weight, torch.ones(len(x), 1, device=x.device), scales.float()[None]


def _for_tinygemm(x: Tensor, packed: Tensor, scales: Tensor, zeros: Tensor) -> tuple[Tensor, ...]:
    return x, aten._convert_weight_to_int4pack(packed, 8), torch.stack((scales.T, zeros.T), -1).contiguous()


def _padded(x: Tensor, weight: Tensor, row_scales: Tensor, column_scales: Tensor) -> tuple[Tensor, ...]:
    below = (0, 0, 0, max(_INT_MM_ROWS - len(x), 0))
    return F.pad(x, below), weight, F.pad(row_scales, below), column_scales
