"""Random operands of `_scaled_mm` in each format, with the float64 values that they stand for."""

import torch
import torch.nn.functional as F

from tests.support import DEVICE
from torch_mma_backend.targets import lookup

_E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], dtype=torch.float64)


def fp8_of(target):
    return torch.float8_e4m3fnuz if target == "gfx942" else torch.float8_e4m3fn


def fp8(rows, k, dtype):
    values = torch.randn(rows, k) * 4
    values[0, :3] = torch.tensor([torch.finfo(dtype).max, torch.finfo(dtype).min, torch.finfo(dtype).tiny / 4])
    return values.to(dtype)


def blocks(rows, k, dtype, height):
    """Codes, a scale for each `height` by 128 of them, and the values."""
    codes = fp8(rows, k, dtype)
    scales = torch.rand(-(-rows // height), -(-k // 128)) + 0.5
    spread = scales.repeat_interleave(height, 0).repeat_interleave(128, 1)[:rows, :k]
    return codes.to(DEVICE), scales.to(DEVICE), (codes.double() * spread).to(DEVICE)


def mx(rows, k, bits, target):
    """The same for MX, with the scales laid out as the target's vendor wants them."""
    if bits == 8:
        codes = fp8(rows, k, torch.float8_e4m3fn)
        values = codes.double()
    else:
        codes = torch.randint(256, (rows, k // 2), dtype=torch.uint8)
        values = _E2M1[torch.stack((codes & 15, codes >> 4), -1).flatten(1).long()]
        codes = codes.view(torch.float4_e2m1fn_x2)
    powers = torch.randint(-3, 4, (rows, k // 32))
    scales = F.pad(powers + 127, (0, -(k // 32) % 4, 0, -rows % 128)).to(torch.uint8)
    if lookup(target).arch.vendor == "nvidia":
        scales = scales.view(-1, 4, 32, scales.shape[1] // 4, 4).permute(0, 3, 2, 1, 4)
    values = values * 2.0 ** powers.repeat_interleave(32, 1)
    return codes.to(DEVICE), scales.flatten().view(torch.float8_e8m0fnu).to(DEVICE), values.to(DEVICE)


def nvfp4(rows, k):
    """The same for NVFP4, whose scales are always swizzled."""
    codes = torch.randint(256, (rows, k // 2), dtype=torch.uint8)
    factors = (torch.rand(rows, k // 16) * 8).to(torch.float8_e4m3fn).float()
    factors[0, :2] = torch.tensor([448, 2**-9])
    values = _E2M1[torch.stack((codes & 15, codes >> 4), -1).flatten(1).long()] * factors.repeat_interleave(16, 1)
    scales = F.pad(factors, (0, -(k // 16) % 4, 0, -rows % 128))
    scales = scales.view(-1, 4, 32, scales.shape[1] // 4, 4).permute(0, 3, 2, 1, 4).flatten().to(torch.float8_e4m3fn)
    return codes.view(torch.float4_e2m1fn_x2).to(DEVICE), scales.to(DEVICE), values.to(DEVICE)
