"""The programs whose timings are in `tuning_format_2.json` and `tuning_format_3.json`. Never change one.

Commit 009b349 wrote the first file, by autotuning each program with made-up times. The winner took 1 us. It is a
candidate of the kind that the program's name says, and not the planned one, except for the ping-pong schedule. The
second file has the same times under format 3's names.
"""

import torch
import torch.nn.functional as F

BF16 = torch.bfloat16
FP8 = torch.float8_e4m3fn


def top_k(x, w):
    return F.linear(x, w).topk(4)


def norm(x, gain, w):
    return F.linear(F.rms_norm(x, gain.shape, gain, 1e-6), w)


def mlp(x, first, second):
    return F.linear(F.linear(x, first).relu(), second)


def swiglu(x, gate, up):
    return F.silu(F.linear(x, gate)) * F.linear(x, up)


def w4a16(x, packed, scales):
    levels = torch.stack((packed & 15, packed >> 4), -1).view(len(packed), -1, 128).to(x.dtype)
    return F.linear(x, ((levels - 8) * scales).flatten(1))


def gelu(x, w, bias):
    return F.gelu(F.linear(x, w, bias))


def residual(x, w, skip):
    return F.linear(x, w) + skip


def head_norm(x, w, gain):
    return F.rms_norm(F.linear(x, w).unflatten(-1, (-1, 64)), (64,), gain, 1e-6)


def gathered(table, rows, w):
    return F.linear(table[rows], w).tanh()


def fp8(x, w, x_scale, w_scale):
    return torch._scaled_mm(x, w.T, x_scale, w_scale, out_dtype=BF16).relu()


def experts(x, w, ends):
    return torch._grouped_mm(x, w.mT, ends).relu()


# The target, the function, and each argument's shape, with its type if that is not bf16
PROGRAMS = {
    "top-k": ("sm_90", top_k, [(64, 64), (4096, 64)]),
    "separate norm": ("sm_90", norm, [(32, 256), (256,), (128, 256)]),
    "separate norm and split K": ("gfx942", norm, [(16, 4096), (4096,), (256, 4096)]),
    "unchained": ("sm_90", mlp, [(2**18, 32), (64, 32), (16, 64)]),
    "chained": ("gfx942", mlp, [(2**18, 32), (64, 32), (16, 64)]),
    "one dot": ("gfx942", swiglu, [(2048, 1024), (2048, 1024), (2048, 1024)]),
    "split K": ("sm_90", F.linear, [(8, 4096), (32, 4096)]),
    "dequantising": ("sm_90", w4a16, [(16, 1024), (256, 512, torch.uint8), (256, 8, 1)]),
    "vendor": ("sm_90", gelu, [(24, 256), (96, 256), (96,)]),
    "GEMV": ("gfx942", F.linear, [(1, 1024), (64, 1024)]),
    "persistent": ("sm_100", residual, [(4096, 4096), (4096, 4096), (4096, 4096)]),
    "dependent launch": ("sm_90", head_norm, [(16, 256), (256, 256), (64,)]),
    "gathered rows": ("sm_80", gathered, [(1000, 128), (48, torch.int64), (64, 128)]),
    "fp8": ("sm_90", fp8, [(32, 512, FP8), (128, 512, FP8), (32, 1, torch.float32), (1, 128, torch.float32)]),
    "grouped": ("sm_90", experts, [(128, 256), (4, 64, 256), (4, torch.int32)]),
    "ping-pong": ("gfx942", residual, [(2048, 4096), (4096, 4096), (2048, 4096)]),
}


def example(name, make):
    """Returns the target, the function and its arguments, each of which `make(*shape, dtype=...)` makes."""
    target, function, inputs = PROGRAMS[name]
    typed = [shape if isinstance(shape[-1], torch.dtype) else (*shape, BF16) for shape in inputs]
    return target, function, [make(*shape, dtype=dtype) for *shape, dtype in typed]


# Each winner, as commit 009b349 described it
WINNERS = {
    "top-k": "tiled 32x64x64, 8 warps, 2 stages, operands swapped",
    "separate norm": "tiled 16x16x256, 4 warps, 2 stages, after a kernel that normalises the rows",
    "separate norm and split K": (
        "tiled 16x16x64, 4 warps, 2 stages, after a kernel that normalises the rows, K split 16 ways, "
        "weights streamed past L1"
    ),
    "unchained": "unchained (tiled 128x64x32, 4 warps, 2 stages then tiled 128x16x64, 4 warps, 2 stages)",
    "chained": "chained 256x64x32, 8 warps, 2 stages",
    "one dot": "tiled 256x128x64, 8 warps, 2 stages, one dot for two weights",
    "split K": "tiled 64x8x64, 4 warps, 8 stages, K split 16 ways",
    "dequantising": "tiled 16x64x128, 4 warps, 5 stages, operands swapped, scaled after the dot",
    "vendor": "the vendor's GEMM",
    "GEMV": "vector 1x4x1024, 4 warps, 1 stages",
    "persistent": "persistent 256x128x64, 8 warps, 3 stages, warps specialised",
    "dependent launch": "tiled 8x64x256, 4 warps, 2 stages, operands swapped, dependent launch",
    "gathered rows": "tiled 16x32x128, 4 warps, 2 stages",
    "fp8": "tiled 64x8x512, 4 warps, 2 stages",
    "grouped": "tiled 64x8x256, 4 warps, 2 stages",
    "ping-pong": "tiled 256x128x64, 8 warps, 2 stages",
}
