"""The programs whose timings are in `tuning_released.json`. Never change one: that file can't be written again.

Commit 7f2adf4 wrote it, by autotuning each for sm_90 and gfx942, with made-up times by which a late candidate wins.
"""

import torch
import torch.nn.functional as F


def gelu(x, w, b):
    return F.gelu(F.linear(x, w, b))


def swiglu(x, gate, up):
    return F.silu(F.linear(x, gate)) * F.linear(x, up)


def siblings(x, q, k):
    return F.linear(x, q), F.linear(x, k)


def int8_weights(x, w, scale):
    return F.linear(x, w.to(x.dtype)) * scale


def residual(x, w, r):
    return x @ w + r


_BF16, _F16 = torch.bfloat16, torch.float16

# The function, its arguments' shapes and types, and whether the rows are dynamic.
PROGRAMS = {
    "gelu": (gelu, [((24, 256), _BF16), ((96, 256), _BF16), ((96,), _BF16)], False),
    "one row": (F.linear, [((1, 1024), _F16), ((64, 1024), _F16)], False),
    "long K": (torch.mm, [((8, 2048), _F16), ((2048, 32), _F16)], False),
    "swiglu": (swiglu, [((16, 128), _BF16), ((64, 128), _BF16), ((64, 128), _BF16)], False),
    "siblings": (siblings, [((16, 128), _F16), ((64, 128), _F16), ((32, 128), _F16)], False),
    "int8 weights": (int8_weights, [((16, 256), _F16), ((64, 256), torch.int8), ((64,), _F16)], False),
    "dynamic rows": (residual, [((40, 128), _BF16), ((128, 64), _BF16), ((40, 64), _BF16)], True),
    "decode": (residual, [((16, 14336), _BF16), ((14336, 4096), _BF16), ((16, 4096), _BF16)], True),
    "prefill": (gelu, [((4096, 4096), _BF16), ((4096, 4096), _BF16), ((4096,), _BF16)], False),
}


def example(name, make):
    """`make(*shape, dtype=...)` makes a tensor."""
    function, inputs, dynamic = PROGRAMS[name]
    args = [make(*shape, dtype=dtype) for shape, dtype in inputs]
    for tensor in args:
        if dynamic and tensor.shape[0] == args[0].shape[0]:
            torch._dynamo.mark_dynamic(tensor, 0)
    return function, args
