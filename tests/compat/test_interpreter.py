import threading
from unittest import mock

import pytest
import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice
from triton.runtime.errors import InterpreterError
from triton.runtime.interpreter import GridExecutor
from triton.tools.tensor_descriptor import TensorDescriptor

from tests.compat.kernels import copy, copy_tile, matmul
from torch_mma_backend.compat import gate
from torch_mma_backend.compat.interpreter import interpret
from torch_mma_backend.errors import MmaError

pytestmark = [pytest.mark.seam, pytest.mark.filterwarnings("error")]

FP8 = [torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz]
NAN = float("nan")
INF = float("inf")


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def same(got, want):
    torch.testing.assert_close(got.double(), want.double(), rtol=0, atol=0, equal_nan=True)


def multiply(a, b, dtype=torch.float32, acc=tl.float32, precision="ieee"):
    m, k = a.shape
    n = b.shape[1]
    c = torch.empty(m, n, dtype=dtype)
    grid = (triton.cdiv(m, 16), triton.cdiv(n, 32))
    interpret(matmul, grid, [a, b, c, m, n, k, 16, 32, 64, acc, precision])
    return c


def cast(x, dtype):
    out = torch.empty(x.shape, dtype=dtype)
    interpret(copy, (1,), [x, out, len(x), triton.next_power_of_2(len(x))])
    return out


@pytest.mark.parametrize(
    ("left", "right"), [(t, t) for t in [torch.bfloat16, torch.float16, torch.float32, *FP8]] + [FP8[:2], FP8[2:]]
)
def test_dot_rounds_once(left, right):
    a = torch.randn(19, 50).to(left)
    b = torch.randn(50, 40).to(right)
    same(multiply(a, b), (a.double() @ b.double()).float())


def test_int8_dot_is_exact():
    a, b = (torch.randint(100, 128, shape, dtype=torch.int8) for shape in [(3, 2000), (2000, 5)])
    same(multiply(a, b, torch.int32, tl.int32), a.long() @ b.long())


def test_tf32_drops_13_bits():
    a = torch.tensor([[1 + 2**-10 + 2**-11 + 2**-12]])
    assert multiply(a, torch.ones(1, 1), precision="tf32").item() == 1 + 2**-10


@pytest.mark.parametrize("narrow", [torch.bfloat16, *FP8])
@pytest.mark.parametrize("wide", [torch.float32, torch.float16, torch.bfloat16, torch.float64])
def test_float_casts_match_torch(narrow, wide):
    patterns = torch.arange(-(2**15), 2**15).short().view(torch.float16).float()
    x = torch.cat([patterns, torch.tensor([3.4e38, 1e-40, -1e-45])]).to(wide)
    same(cast(x, narrow), x.to(narrow))
    same(cast(x.to(narrow), wide), x.to(narrow).to(wide))


@pytest.mark.parametrize("dtype", [torch.bool, torch.int8, torch.uint8, torch.int32, torch.int64])
def test_bf16_and_integers(dtype):
    x = torch.tensor([0, 1, 2.75, 100, -0.0], dtype=torch.bfloat16)
    same(cast(x, dtype), x.to(dtype))
    integers = torch.tensor([0, 1, -3, 257, 259, 70000]).to(dtype)
    same(cast(integers, torch.bfloat16), integers.bfloat16())


def test_float64_to_bf16_rounds_once():
    assert cast(torch.tensor([1 + 2**-8 + 2**-40], dtype=torch.float64), torch.bfloat16).item() == 1 + 2**-7


@triton.jit
def pointwise(x_pointer, y_pointer, out, FUNCTION: tl.constexpr, N: tl.constexpr):
    lanes = tl.arange(0, N)
    tl.store(out + lanes, FUNCTION(tl.load(x_pointer + lanes), tl.load(y_pointer + lanes)))


def apply(function, x, y):
    out = torch.empty_like(x)
    interpret(pointwise, (1,), [x, y, out, function, len(x)])
    return out


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (lambda x, y: x * y + 1.5 - x, None),
        (lambda x, y: x / y, None),
        (lambda x, y: -x, None),
        (lambda x, y: x != y, None),
        (lambda x, y: x < y, None),
        (lambda x, y: tl.where(x >= 0, tl.abs(y), 0.5), lambda x, y: torch.where(x >= 0, y.abs(), 0.5)),
        (lambda x, y: tl.maximum(x, y), torch.fmax),
        (lambda x, y: tl.minimum(x, y), torch.fmin),
        (lambda x, y: tl.maximum(x, y, propagate_nan=tl.PropagateNan.ALL), torch.maximum),
        (lambda x, y: tl.fma(x, y, x), lambda x, y: x.double() * y.double() + x.double()),
    ],
)
def test_arithmetic(dtype, ours, theirs):
    x = torch.cat([torch.tensor([NAN, 1, NAN, INF, -INF, 0, -2, 3]), torch.randn(56)]).to(dtype)
    y = torch.cat([torch.tensor([1, NAN, NAN, INF, 2, 0, -1, 3]), torch.randn(56)]).to(dtype)
    same(apply(ours, x, y), (theirs or ours)(x, y).to(dtype))


def test_float64_fma_keeps_the_product_exact():
    x = torch.tensor([1 + 2**-30], dtype=torch.float64)
    assert apply(lambda x, y: tl.fma(x, x, y), x, -x * x).item() == 2**-60


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_libdevice(dtype):
    x, y = torch.randn(2, 32, dtype=dtype) * 3
    names = "tanh exp exp2 expm1 log log2 log10 log1p erf erfc sin cos tan atan sinh cosh rint trunc floor"
    for name in f"{names} ceil sqrt rsqrt pow fmod".split():
        arity = 2 if name in ("pow", "fmod") else 1
        got = apply(lambda *xy, name=name, arity=arity: getattr(libdevice, name)(*xy[:arity]), x, y)
        want = getattr(torch, name.replace("rint", "round"))(*[x, y][:arity])
        torch.testing.assert_close(got, want, equal_nan=True, msg=name)
    torch.testing.assert_close(apply(lambda x, y: tl.erf(x), x, y), x.erf())
    with pytest.raises(MmaError, match="fp32 or all fp64"):
        apply(lambda x, y: libdevice.tanh(x), x.half(), y.half())


@triton.jit
def library(x_pointer, sums, running, mixed, largest):
    tl.extra.cuda.gdc_wait()
    rows = tl.arange(0, 4)
    columns = tl.arange(0, 8)
    x = tl.load(x_pointer + rows[:, None] * 8 + columns[None, :])
    tl.store(sums + rows, tl.sum(x, 1))
    tl.store(sums + 4, x.sum())
    tl.store(running + rows[:, None] * 8 + columns[None, :], tl.cumsum(x, 1))
    tl.store(mixed + columns[:, None] * 8 + columns[None, :], tl.interleave(tl.trans(x), -x.T))
    tl.store(largest + rows[:, None], tl.max(x, 1, keep_dims=True) + tl.argmax(x, 1)[:, None])
    tl.extra.cuda.gdc_launch_dependents()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.int32])
def test_standard_library(dtype):
    x = torch.randint(-8, 8, (4, 8)).to(dtype)
    sums, running, mixed, largest = (torch.empty(shape, dtype=dtype) for shape in [5, (4, 8), (8, 8), 4])
    interpret(library, (1,), [x, sums, running, mixed, largest])
    same(sums, torch.cat([x.sum(1), x.sum()[None]]))
    same(running, x.cumsum(1))
    same(mixed, torch.stack([x.T, -x.T], -1).flatten(1))
    same(largest, x.amax(1) + x.argmax(1))


STEP = tl.constexpr(2**30)


@triton.jit
def loops(out, n):
    for i in range(1, n):
        tl.store(out + i, STEP * i)
        tl.store(out + n + i, i.to(tl.int64) * STEP)
    lanes = tl.arange(0, 4)
    tl.store(out + 2 * n + lanes, min(n, 7), mask=lanes > 0 and not lanes == 2)  # noqa: SIM201


def test_loop_variables_are_triton_scalars():
    out = torch.zeros(3, 4, dtype=torch.int64)
    interpret(loops, (1,), [out, 4])
    assert out.tolist() == [[0, 2**30, -(2**31), -(2**30)], [0, 2**30, 2**31, 3 * 2**30], [0, 4, 0, 4]]


@triton.jit
def literals(out, x):
    lanes = tl.arange(0, 2)
    for i in range(2):
        byte = tl.load(x + 2 * i + lanes)
        row = out + 8 * i + lanes
        tl.store(row, byte + 100)
        tl.store(row + 2, byte + 100.0)
        tl.store(row + 4, byte + 1)
        tl.store(row + 6, tl.sum(byte[:, None] * lanes[None, :] * 2, 1))


def test_remembered_promotions_tell_literals_apart_and_convert_new_values():
    out = torch.zeros(2, 4, 2)
    interpret(literals, (1,), [out, torch.tensor([1, 100, 127, -3], dtype=torch.int8)])
    assert out[0].tolist() == [[101, -56], [101, 200], [2, 101], [2, 200]]
    assert out[1].tolist() == [[-29, 97], [227, 97], [-128, -2], [254, -6]]


@triton.jit
def scalars(out, plain, annotated: tl.float64, declared, count):
    tl.store(out, plain)
    tl.store(out + 1, annotated)
    tl.store(out + 2, declared)
    tl.store(out + 3, count * count)


def test_scalar_types():
    out = torch.zeros(4, dtype=torch.float64)
    interpret(scalars, (1,), [out, 0.1, 0.1, 0.1, 2**20], {"declared": "fp64", "count": "i64"})
    assert out.tolist() == [torch.tensor(0.1).item(), 0.1, 0.1, 2**40]


@triton.jit
def scaled(a, a_scale, b, b_scale, c, A: tl.constexpr, B: tl.constexpr, KA: tl.constexpr, KB: tl.constexpr):
    i = tl.arange(0, 16)
    groups = tl.arange(0, 2)
    lhs = tl.load(a + i[:, None] * KA + tl.arange(0, KA)[None, :])
    rhs = tl.load(b + i[None, :] * KB + tl.arange(0, KB)[:, None])
    lhs_scale = None if a_scale is None else tl.load(a_scale + i[:, None] * 2 + groups[None, :])
    rhs_scale = tl.load(b_scale + i[:, None] * 2 + groups[None, :])
    tl.store(c + i[:, None] * 16 + i[None, :], tl.dot_scaled(lhs, lhs_scale, A, rhs, rhs_scale, B))


def microscaled(kind):
    """An operand, its scales, and the values that they stand for."""
    if kind == "e2m1":
        codes = torch.randint(0, 16, (16, 64))
        values = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])[codes % 8] * (1 - codes // 8 * 2)
        data = (codes[:, ::2] + codes[:, 1::2] * 16).byte()
    else:
        values = data = torch.randn(16, 64).to({"e4m3": FP8[0], "e5m2": FP8[1], "bf16": torch.bfloat16}[kind])
    if kind == "bf16":
        return data, None, values.double()
    scales = torch.randint(120, 134, (16, 2), dtype=torch.uint8)
    scales[0, 0] = 255
    scales[1, 1] = 0
    return data, scales, values.double() * scales.view(torch.float8_e8m0fnu).double().repeat_interleave(32, 1)


@pytest.mark.parametrize("kinds", ["e4m3 e5m2", "e2m1 e2m1", "bf16 e2m1", "e2m1 e4m3"])
def test_dot_scaled(kinds):
    (a, a_scale, lhs), (b, b_scale, rhs) = map(microscaled, kinds.split())
    c = torch.empty(16, 16)
    interpret(scaled, (1,), [a, a_scale, b, b_scale, c, *kinds.split(), a.shape[1], b.shape[1]])
    same(c, (lhs @ rhs.T).float())


@pytest.mark.parametrize(("padding", "fill"), [("zero", 0), ("nan", NAN)])
def test_tensor_descriptors(padding, fill):
    x = torch.randn(3, 8).bfloat16()
    out = torch.ones(4, 16).bfloat16()
    source = TensorDescriptor.from_tensor(x, [8, 16], padding)
    interpret(copy_tile, (1,), [source, TensorDescriptor.from_tensor(out, [8, 16])])
    same(out, torch.nn.functional.pad(x, (0, 8, 0, 1), value=fill))


@pytest.mark.parametrize(("dtype", "written"), [(torch.bfloat16, 8), (torch.float32, 8), (torch.float64, 6)])
def test_a_tma_store_runs_on_to_the_next_16_bytes(dtype, written):
    """As an H100's does. Rows past the last are left alone."""
    x = torch.ones(8, 16, dtype=dtype)
    memory = torch.zeros(4, 16, dtype=dtype)
    interpret(copy_tile, (1,), [TensorDescriptor.from_tensor(tensor, [8, 16]) for tensor in (x, memory[:3, :5])])
    same(memory, torch.nn.functional.pad(x[:3, :written], (0, 16 - written, 0, 1)))


@triton.jit
def add_to_first(x, out):
    lanes = tl.arange(0, 4)
    tl.atomic_add(out + lanes * 0, tl.load(x + lanes), mask=lanes < 3)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.int32])
def test_atomic_add(dtype):
    out = torch.ones(1, dtype=dtype)
    interpret(add_to_first, (1,), [torch.tensor([1, 2, 3, 4], dtype=dtype), out])
    assert out.item() == 7


@triton.jit
def checked(x, limit):
    tl.device_assert(tl.load(x + tl.arange(0, 2)) < limit, "index out of range")


def test_errors_are_raised_and_everything_is_restored():
    owners = [tl, tl.core, tl.math, tl.tensor, tl.dtype, tl.constexpr, libdevice, triton.JITFunction]
    before = [dict(vars(owner)) for owner in owners]
    names = set(globals())
    interpret(checked, (1,), [torch.tensor([0, 2]), 3])
    with pytest.raises(MmaError, match="index out of range"):
        interpret(checked, (1,), [torch.tensor([0, 3]), 3])
    with pytest.raises(InterpreterError, match="power of 2"):
        interpret(copy, (1,), [torch.ones(3), torch.ones(3), 3, 3])
    assert [dict(vars(owner)) for owner in owners] == before
    assert set(globals()) == names


@pytest.mark.parametrize(("sizes", "access"), [((3, 4), "load"), ((4, 3), "store")])
def test_an_access_past_the_storage_is_an_error(sizes, access):
    with pytest.raises(MmaError, match=f"{access} .* outside"):
        interpret(copy, (1,), [*map(torch.ones, sizes), 4, 4])


def test_tensors_are_used_in_place_and_launches_can_be_counted():
    weight = torch.nn.Parameter(torch.randn(9))
    spy = mock.patch.object(GridExecutor, "__call__", autospec=True, side_effect=GridExecutor.__call__)
    with spy as launches, torch.inference_mode():
        out = torch.zeros(8)
        interpret(copy, (2,), [weight[1:], out, 8, 4])
    assert launches.call_count == 1
    assert weight._version == 0
    same(out, weight.detach()[1:])


def test_the_interpreter_waits_for_compilations():
    out = torch.zeros(1)
    thread = threading.Thread(target=interpret, args=(copy, (1,), [torch.ones(1), out, 1, 1]))
    with gate.compiling():
        thread.start()
        thread.join(0.1)
        assert out.item() == 0
    thread.join()
    assert out.item() == 1
