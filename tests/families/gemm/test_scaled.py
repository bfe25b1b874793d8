"""`_scaled_mm` in each of its formats, against float64."""

import pytest
import torch
import torch.nn.functional as F

from tests.programs.scaled import blocks, fp8, fp8_of, mx, nvfp4
from tests.support import AMD, DEVICE, GPU, both_vendors, causes, compiled, findings, launches, rand, regions, runnable
from torch_mma_backend.compat import triton_release
from torch_mma_backend.errors import Cause
from torch_mma_backend.targets import lookup

pytestmark = pytest.mark.numeric
ON_A_GPU_WITH_FP8 = GPU is None or GPU.arch.reachable(*[GPU.arch.widened_fp8[0]] * 2) or GPU.name == "gfx942"
needs_fp8 = pytest.mark.skipif(not ON_A_GPU_WITH_FP8, reason="this GPU has no fp8 instruction")


def assert_product(fn, args, want, target, dynamic=False, candidate="auto"):
    with launches() as kernels:
        got = compiled(fn, target, dynamic, candidate=candidate)(*args)
    # Hopper's fp8 instruction keeps 14 bits of a sum.
    tolerance = max(torch.finfo(got.dtype).eps, 2**-10 if GPU else 2**-20)
    torch.testing.assert_close(got.double(), want, rtol=tolerance, atol=tolerance * want.abs().max().item())
    if candidate == "vendor":
        assert not regions(kernels)
        return None
    (kernel,) = regions(kernels)
    return kernel


@needs_fp8
@both_vendors
@pytest.mark.parametrize(
    ("rows", "rowwise", "out", "fast"),
    [(1, False, torch.float32, False), (5, True, torch.bfloat16, True), (70, True, torch.float32, False)],
)
def test_tensor_and_row_scales(target, rows, rowwise, out, fast):
    a, b = (fp8(size, 208, fp8_of(target)).to(DEVICE) for size in (rows, 48))
    sa, sb = (rand(rows, 1), rand(1, 48)) if rowwise else (rand(), rand())
    bias = rand(48, dtype=torch.bfloat16) if out is torch.bfloat16 else None

    def fn(a, b, sa, sb, bias):
        return torch._scaled_mm(a, b.T, sa, sb, bias, out_dtype=out, use_fast_accum=fast).relu()

    want = a.double() @ b.double().T * sa * sb + (0 if bias is None else bias)
    kernel = assert_product(fn, (a, b, sa, sb, bias), want.relu(), target)
    if target == "sm_90" and rows > 1:
        assert ("max_num_imprecise_acc" in kernel.source) != fast


@pytest.mark.slow
@needs_fp8
@both_vendors
@pytest.mark.parametrize(("rows", "heights"), [(7, (1, 128)), (140, (1, 1)), (256, (128, 1))])
def test_block_scales(target, rows, heights):
    (a, sa, left), (b, sb, right) = (
        blocks(n, 512, fp8_of(target), h) for n, h in zip((rows, 256), heights, strict=True)
    )
    if heights[0] == 1:
        sa = sa.T.contiguous().T

    def fn(a, b, sa, sb):
        return torch._scaled_mm(a, b.T, sa, sb.T.contiguous() if heights[1] == 1 else sb.T, out_dtype=torch.float32)

    assert assert_product(fn, (a, b, sa, sb), left @ right.T, target).context.region.types.scaling == "block"


@pytest.mark.seam
@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize(
    ("target", "rows", "k"),
    [
        (*runnable("gfx950"), 5, 384),
        (*runnable("sm_90"), 133, 256),
        pytest.param(*runnable("gfx942"), 37, 384, marks=pytest.mark.seam),
        pytest.param(*runnable("sm_100"), 3, 1056, marks=pytest.mark.slow),
    ],
)
def test_mx(bits, target, rows, k):
    a, sa, left = mx(rows, k, bits, target)
    b, sb, right = mx(144, k, bits, target)
    swizzle = F.SwizzleType.SWIZZLE_32_4_4 if lookup(target).arch.vendor == "nvidia" else F.SwizzleType.NO_SWIZZLE

    def scaled(a, b, sa, sb):
        recipe = F.ScalingType.BlockWise1x32
        return F.scaled_mm(a, b.T, sa, recipe, sb, recipe, swizzle, swizzle, output_dtype=torch.float32)

    if torch.__version__ < "2.12":
        torch.compiler.allow_in_graph(scaled)

    def fn(*args):
        return scaled(*args) * 2

    source = assert_product(fn, (a, b, sa, sb), 2 * left @ right.T, target).source
    arch = lookup(target).arch
    assert ("tl.dot_scaled" in source) == (
        arch.vendor == "nvidia" or arch.name == "CDNA4" or triton_release() >= (3, 8)
    )


@pytest.mark.seam
def test_mx_scales_at_the_ends_of_their_range():
    (target,) = runnable("gfx942")
    a, b = (torch.full((128, 128), 4.0, device=DEVICE).to(torch.float8_e4m3fn) for _ in range(2))
    sa, sb = (torch.full((128, 4), exponent, dtype=torch.uint8, device=DEVICE) for exponent in (127, 200))
    sa[0], sa[1, 2] = 0, 255  # 2**-127, and NaN

    def fn(a, b, sa, sb):
        return torch._scaled_mm(a, b.T, sa, sb, out_dtype=torch.float32)

    with launches() as kernels:
        got = compiled(fn, target)(a, b, sa.view(torch.float8_e8m0fnu), sb.view(torch.float8_e8m0fnu))
    want = torch.full((128, 128), 128 * 16 * 2.0**73, device=DEVICE)
    want[0] = 128 * 16 * 2.0**-54
    want[1] = torch.nan
    torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True)
    assert regions(kernels)


def test_mx_through_the_first_version_of_the_operator():
    (target,) = runnable("sm_120")
    a, sa, left = mx(20, 256, 8, target)
    b, sb, right = mx(32, 256, 8, target)
    assert_product(
        lambda a, b, sa, sb: torch._scaled_mm(a, b.T, sa, sb, out_dtype=torch.float32),
        (a, b, sa, sb),
        left @ right.T,
        target,
    )


@pytest.mark.seam
@pytest.mark.parametrize(
    ("target", "rows", "levels", "candidate", "instruction"),
    [
        ("sm_120", 5, 2, "auto", "mxf4nvf4.block_scale.scale_vec::4X"),
        ("gfx942", 5, 1, "auto", "v_mfma"),
        ("sm_100", 20, 2, "vendor", ""),
        pytest.param("sm_100", 133, 1, "auto", "kind::mxf4nvf4", marks=pytest.mark.slow),
        pytest.param("sm_120", 133, 1, "vendor", "", marks=pytest.mark.slow),
        pytest.param("sm_90", 133, 2, 1, "bf16", marks=pytest.mark.slow),
    ],
)
def test_nvfp4(target, rows, levels, candidate, instruction):
    a, sa, left = nvfp4(rows, 288)
    b, sb, right = nvfp4(144, 288)
    outer = rand(2, 1)

    def scaled(a, b, sa, sb, outer_a, outer_b):
        if levels == 1:
            return torch._scaled_mm(a, b.T, sa, sb, out_dtype=torch.float32)
        recipe = [F.ScalingType.BlockWise1x16, F.ScalingType.TensorWise]
        swizzle = [F.SwizzleType.SWIZZLE_32_4_4, F.SwizzleType.NO_SWIZZLE]
        both = [sa, outer_a], recipe, [sb, outer_b], recipe
        return F.scaled_mm(a, b.T, *both, swizzle, swizzle, output_dtype=torch.float32)

    if torch.__version__ < "2.12":
        torch.compiler.allow_in_graph(scaled)
    want = left @ right.T * (outer.double().prod() if levels == 2 else 1)
    args = a, b, sa, sb, outer[0].clone(), outer[1].clone()
    kernel = assert_product(lambda *args: scaled(*args), args, want, *runnable(target), candidate=candidate)
    assert not kernel or GPU or instruction in kernel.context.config.intrinsic


@needs_fp8
@pytest.mark.seam
@pytest.mark.parametrize(
    ("groups", "target", "candidate"),
    [
        ("rows", "sm_90", "auto"),
        ("rows", "sm_90", "vendor"),
        ("k", "gfx950", "auto"),
        ("batch", "sm_90", "vendor"),
        pytest.param("rows", "gfx950", 1, marks=pytest.mark.slow),
        pytest.param("k", "sm_90", 1, marks=pytest.mark.slow),
        pytest.param("batch", "sm_89", "auto", marks=pytest.mark.slow),
    ],
)
def test_scaled_groups(groups, target, candidate):
    """One group is empty, and some rows or some of K come after the last."""
    (target,) = runnable(target)
    m = 70
    n = 48
    k = 96
    a, b = (fp8(3 * lines, k, fp8_of(target)).view(3, lines, k).to(DEVICE) for lines in (m, n))
    sa = rand(3, m)
    sb = rand(3, n)
    spans = [slice(0, 16), slice(16, 16), slice(16, 64)]
    ends = torch.tensor([span.stop for span in spans], dtype=torch.int32, device=DEVICE)
    left = a.double() * sa[..., None]
    right = b.double() * sb[..., None]
    if groups == "batch":
        args = (a, b, sa, sb, None)
        want = left @ right.mT
    elif groups == "rows":
        args = a[0], b, sa[0], sb, ends
        want = torch.cat([*(left[0, span] @ right[i].T for i, span in enumerate(spans)), left.new_zeros(6, n)])
    else:
        args = a[0], b[0], sa.flatten(), sb.flatten(), ends
        want = torch.stack([a[0, :, s].double() @ b[0, :, s].double().T for s in spans]) * sa[..., None] * sb[:, None]

    def fn(a, b, sa, sb, ends):
        return torch._scaled_grouped_mm(a, b.mT, sa, sb, ends, out_dtype=torch.bfloat16).relu()

    assert_product(fn, args, want.relu(), target, candidate=candidate)


@pytest.mark.parametrize(
    ("target", "dtype"),
    [("gfx942", torch.float8_e4m3fn), ("sm_90", torch.float8_e4m3fnuz), ("sm_80", torch.float8_e4m3fn)],
)
def test_one_kind_of_fp8_is_never_read_as_another(target, dtype):
    a = torch.empty(32, 64, dtype=dtype, device="meta")
    one = torch.empty((), device="meta")
    with causes() as seen:
        (found,) = findings(
            lambda a, s: torch._scaled_mm(a, a.T, s, s, out_dtype=torch.bfloat16), a, one, target=target
        )
    assert seen == [Cause.TARGET]
    assert not found.claimed
    assert str(dtype).removeprefix("torch.") in found.reason


def test_mx_e4m3_is_left_to_inductor_where_triton_has_no_such_type():
    a, scales, _ = mx(128, 128, 8, "sm_80")
    with causes() as seen:
        (found,) = findings(
            lambda a, s: torch._scaled_mm(a, a.T, s, s, out_dtype=torch.bfloat16), a, scales, target="sm_80"
        )
    assert seen == [Cause.TARGET]
    assert not found.claimed and "can't convert torch.float8_e4m3fn on sm_80" in found.reason


@needs_fp8
@pytest.mark.seam
def test_operands_that_disagree_about_a_dynamic_k_raise():
    a, b, longer = (fp8(rows, k, fp8_of(AMD)).to(DEVICE) for rows, k in ((16, 32), (48, 32), (48, 64)))
    fn = compiled(lambda a, b, s: torch._scaled_mm(a, b.T, s, s, out_dtype=torch.float32), AMD, None)
    one = torch.ones((), device=DEVICE)
    for tensor in (a, b, longer):
        torch._dynamo.maybe_mark_dynamic(tensor, 1)
    with launches() as kernels:
        torch.testing.assert_close(fn(a, b, one), a.float() @ b.float().T, rtol=2**-10, atol=2**-6)
        with pytest.raises(RuntimeError, match=r"disagree about K|mismatch|cannot be multiplied"):
            fn(a, longer, one)
    assert len(regions(kernels)) == 1


def test_an_opaque_format_keeps_working_and_is_reported():
    x = torch.randn(4, 64).bfloat16()
    codes = torch.randint(-9, 9, (32, 64)).to(torch.int8)
    scales = torch.ones(32).bfloat16()
    x, codes, scales = (tensor.to(DEVICE) for tensor in (x, codes, scales))

    def fn(x, codes, scales):
        return torch.ops.aten._weight_int8pack_mm(x, codes, scales)

    (found,) = findings(fn, x, codes, scales)
    assert (found.op, found.claimed, found.m, found.n, found.k) == ("aten._weight_int8pack_mm", False, 4, 32, 64)
    assert "opaque" in found.reason
    assert torch.equal(compiled(fn)(x, codes, scales), fn(x, codes, scales))
