"""The vendor's path is the program as written: no more launches, bytes, memory or FLOPs than Inductor's."""

import pytest
import torch
import torch.nn.functional as F

import torch_mma_backend as mma
from tests.passes.traffic import judge
from tests.support import NVIDIA, assert_same, compiled, findings, launches, meta, slow_or_full, whole
from torch_mma_backend.runtime import autotune
from torch_mma_backend.strategies.vendor import VENDOR
from torch_mma_backend.testing import autotuning, count_matmuls

BF16 = torch.bfloat16
F32 = torch.float32
FP8 = torch.float8_e4m3fn
ROWS = 4096, 4096


def shared_norm(x, attended, out, gain, gate, up):
    x = x + F.linear(attended, out)
    wide = x.float()
    h = gain * (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + 1e-5)).to(x.dtype)
    return x, F.silu(F.linear(h, gate)) * F.linear(h, up)


def int8_weights(x, codes, scales):
    return F.linear(x, codes.to(x.dtype) * scales)


def int8_gate_and_up(x, codes, scales):
    gate, up = int8_weights(x, codes, scales).chunk(2, -1)
    return gate.relu() * up


def saved_gate_and_up(x, w):
    both = x @ w
    gate, up = both.chunk(2, -1)
    return both, gate.relu() * up


def rotary_of_one_weight(x, w, bias, turns):
    def rotated(heads):
        heads = heads.unflatten(-1, (-1, 4))
        return heads + torch.cat((-heads[..., 2:], heads[..., :2]), -1) * turns[:, None, None]

    width = len(w) // 6
    q, k, v = F.linear(x, w, bias).split([4 * width, width, width], -1)
    return rotated(q), rotated(k), v.contiguous()


def under_autocast(x, w, bias):
    return F.linear(x.to(BF16), w.to(BF16), bias.to(BF16)).relu()


def fp8_with_computed_scales(x, w, rows, columns):
    return torch._scaled_mm(x, w.T, 1 / rows, columns, out_dtype=BF16).relu()


def update(p, g, m):
    p.add_(g @ m)


def top_10(queries, stored):
    return (queries @ stored.T).topk(10)


# Each program, with the shape and the type of each argument at a real size. Small ones divide each size by 128.
PROGRAMS = {
    "shared norm": (shared_norm, [(8192, 4096), (8192, 4096), ROWS, (4096,), (14336, 4096), (14336, 4096)]),
    "int8 weights": (int8_weights, [ROWS, (14336, 4096, torch.int8), (14336, 1)]),
    "int8 gate and up": (int8_gate_and_up, [ROWS, (8192, 4096, torch.int8), (8192, 1)]),
    "saved gate and up": (saved_gate_and_up, [(8192, 1024), (1024, 8192)]),
    "rotary of one weight": (rotary_of_one_weight, [(8192, 4096), (6144, 4096), (6144,), (8192,)]),
    "epilogue before a reduction": (lambda x, w: (y := (x @ w).relu()) - y.amax(-1, True), [(8192, 256), (256, 128)]),
    "autocast": (under_autocast, [(*ROWS, F32), (1024, 4096, F32), (1024, F32)]),
    "fp8": (fp8_with_computed_scales, [(2048, 4096, FP8), (*ROWS, FP8), (2048, 1, F32), (1, 4096, F32)]),
    "gate and up": (lambda x, gate, up: (x @ gate).relu() * (x @ up), [(8192, 1024), (1024, 4096), (1024, 4096)]),
    "saved product": (lambda x, w: (x @ w, (x @ w).relu()), [(8192, 1024), (1024, 4096)]),
    "sum of products": (lambda x, a, y, b: x @ a + y @ b, [(8192, 1024), (1024, 4096)] * 2),
    "residual": (lambda x, w, h: x @ w + h, [(8192, 1024), (1024, 4096), (8192, 4096)]),
    "alpha": (lambda c, a, b: torch.baddbmm(c, a, b, beta=0, alpha=2).relu(), [(1,), (256, 512, 128), (256, 128, 512)]),
    "in place": (update, [ROWS, (4096, 1024), (1024, 4096)]),
    "top-k": (top_10, [(1024, 768), (2**19, 768)]),
}
IN_CI = "shared norm", "int8 weights", "top-k"
EXACT = [name for name in PROGRAMS if name not in ("shared norm", "fp8", "top-k")]  # other tests have their numbers
QUICK = "int8 gate and up", "rotary of one weight", "sum of products"


def arguments(name, make, shrink=1):
    for *shape, last in PROGRAMS[name][1]:
        dtype = last if isinstance(last, torch.dtype) else BF16
        sizes = shape if isinstance(last, torch.dtype) else [*shape, last]
        yield make(*(max(size // shrink, 1) for size in sizes), dtype=dtype)


@pytest.mark.parametrize("name", [pytest.param(name, marks=slow_or_full(name in IN_CI)) for name in PROGRAMS])
def test_it_takes_no_more_than_inductor(name):
    target = "gfx942" if name == "shared norm" else "sm_90"
    found = judge(PROGRAMS[name][0], *arguments(name, meta), target=target, path="rival")
    assert any(call.name.startswith("mma") for call in found.ours["calls"])
    # Inductor frees the wide weight before it allocates the result. A region's outputs exist before its call.
    assert found.excesses == (["peak_bytes"] if name == "int8 gate and up" else []), found


@pytest.mark.numeric
@pytest.mark.compilers(machine_code=False, loops="aten")
@pytest.mark.parametrize("name", [pytest.param(name, marks=[pytest.mark.slow] * (name not in QUICK)) for name in EXACT])
def test_it_gives_eagers_numbers(name):
    fn = PROGRAMS[name][0]
    ours = list(arguments(name, whole, 128))
    theirs = [tensor.clone() for tensor in ours]
    with count_matmuls() as count:
        assert_same(compiled(fn, NVIDIA, candidate="vendor")(*ours), fn(*theirs), exact=True)
    assert_same(ours, theirs, exact=True)
    assert count.delegated_flops and not count.flops


@pytest.mark.numeric
@pytest.mark.compilers(machine_code=False, loops="aten")
def test_a_residual_that_the_program_adds_in_f32_is_not_added_in_f64():
    def fn(x, w, h):
        return ((x @ w).float() + h.float()).double()

    x, w, h = (whole(8, 8, dtype=torch.float64) for _ in range(3))
    assert_same(compiled(fn, NVIDIA, candidate="vendor")(x, w, h / 3), fn(x, w, h / 3), exact=True)


@pytest.mark.numeric
@pytest.mark.no_twin("it autotunes itself")
@pytest.mark.compilers(machine_code=False, loops="aten")
@pytest.mark.parametrize("dim", [1, 0])
def test_torchs_top_k_passes_the_check_whatever_its_ties(dim):
    def fn(queries, stored, bias):
        return (queries @ stored.T - bias).topk(3, dim, largest=bool(dim))

    args = whole(200, 16), whole(300, 16), whole(300)
    with autotuning(lambda kind: 1.0 if kind == "vendor" else 2.0), launches() as kernels:
        got = compiled(fn, NVIDIA, candidate="vendor")(*args)
        (entry,) = mma.what_ran().to_dict()["matmuls"]
    assert_same(tuple(got), tuple(fn(*args)), exact=True)
    assert [step["role"] for step in entry["kernels"][0]["steps"]] == ["multiply", "epilogue", "select"]
    assert len(kernels) == 1


@pytest.mark.parametrize("search", [top_10, lambda q, stored: (q @ stored.T).argmax(1)], ids=["top-k", "argmax"])
def test_a_large_search_with_no_matrix_instruction_is_left_to_inductor(search):
    (found,) = findings(
        search, meta(1024, 768, dtype=F32), meta(2**19, 768, dtype=F32), target="sm_90", coverage="auto"
    )
    assert not found.claimed and "no matrix instruction" in found.reason


def test_a_top_k_is_timed_against_the_vendor():
    (found,) = findings(top_10, meta(16, 768, dtype=F32), meta(2**19, 768, dtype=F32), target="sm_90", coverage="auto")
    (variant,) = found.spec.plan.variants
    assert found.spec.region.carried
    assert autotune.candidates(found.spec, variant, variant.schedule)[0] == VENDOR
