"""Every pointwise operator in an epilogue, on the values that tell implementations apart."""

import pytest
import torch
import torch.nn.functional as F

from tests.passes.graphs import scope_of
from tests.support import DEVICE, check, compiled, entries, launches, regions, whole
from torch_mma_backend.ir.operators import OPERATORS, Operator, Takes
from torch_mma_backend.passes.fuse.form import form_regions

pytestmark = pytest.mark.numeric
NAN = float("nan")
INF = float("inf")
VALUES = [0.0, 1e-6, -1e-6, 0.5, -0.5, 1.5, 2.5, -2.5, 1.0, -1.0, 3.0, 7.25, -20.0, 100.0, 60000.0, INF, -INF, NAN]

UNARY = [
    torch.abs, torch.neg, torch.relu, torch.sigmoid, torch.tanh, torch.erf, torch.erfc, torch.exp, torch.exp2,
    torch.expm1, torch.log, torch.log2, torch.log10, torch.log1p, torch.sqrt, torch.rsqrt, torch.reciprocal, torch.sin,
    torch.cos, torch.tan, torch.atan, torch.sinh, torch.cosh, torch.floor, torch.ceil, torch.trunc, torch.round,
    torch.isnan, torch.isinf, torch.logical_not, F.silu, F.mish, F.hardswish, F.leaky_relu, F.softplus, F.elu,
    lambda y: y.clamp(-1, 2), lambda y: y**2, lambda y: y**3, lambda y: y**-1, lambda y: y**1.5, lambda y: 2**y,
    lambda y: y.bool(), lambda y: y.double(), lambda y: y.bfloat16(), lambda y: y > 0.5, lambda y: y.sign(),
    torch.asinh,
]  # fmt: skip
BINARY = [
    torch.add, torch.sub, torch.mul, torch.div, torch.maximum, torch.minimum, torch.fmod, torch.remainder, torch.eq,
    torch.ne, torch.lt, torch.ge, torch.logical_and, torch.logical_xor, lambda y, c: torch.where(y < c, y, c),
    lambda y, c: y.masked_fill(c > 1, -INF),
]  # fmt: skip
INTEGER = [
    lambda y, c: y + c, lambda y, c: y * c, lambda y, c: y & c, lambda y, c: y ^ ~c, lambda y, c: y >> 2,
    lambda y, c: y << c, lambda y, c: y >> c, lambda y, c: y.to(torch.int8),
    lambda y, c: y.to(torch.uint8) >> c.to(torch.uint8),
    lambda y, c: y.abs().clamp(max=40), lambda y, c: y / 3, lambda y, c: y * 0.5 + c, lambda y, c: (y > 0) * (c > 0),
    lambda y, c: y.long() * 2**33, lambda y, c: y.half(),
]  # fmt: skip


def each_on_its_own_product(functions, multiply):
    return lambda rows, columns, c: [fn(multiply(a, columns), c) for fn, a in zip(functions, rows, strict=True)]


def floats(functions, dtype):
    """Products whose rows are VALUES: each is one value times one, and zeros."""
    a = torch.zeros(len(VALUES), 2, dtype=dtype, device=DEVICE)
    a[:, 0] = torch.tensor(VALUES)
    b = torch.ones(2, len(VALUES), dtype=dtype, device=DEVICE)
    return each_on_its_own_product(functions, torch.mm), [a.clone() for _ in functions], b, a[:, 0].clone()


def assert_all_fused(kernels):
    for kernel in kernels:
        assert len(kernel.context.region.sections[0].epilogue) > 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, pytest.param(torch.float64, marks=pytest.mark.slow)])
@pytest.mark.compilers(machine_code=False)
def test_floats(dtype):
    """`test_every_operator_compiles` builds the machine code of the same operators, in far fewer kernels."""
    unary = [lambda y, c, fn=fn: fn(y) for fn in UNARY]
    kernels = check(*floats(unary + BINARY, dtype))
    fused = [
        kernel for kernel in kernels if any(op.kind not in ("product", "load") for op in kernel.context.region.ops())
    ]
    assert len(fused) >= len(UNARY) + len(BINARY) - 1  # a cast to the product's own type is nothing


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_remainders_and_powers_round_a_scalar_first(dtype):
    functions = [lambda y: y % 0.1, lambda y: y.fmod(0.3), lambda y: y**1.7, lambda y: 1.01**y]
    rows = [torch.full((16, 2), 50, dtype=dtype, device=DEVICE) for _ in functions]
    columns = torch.ones(2, 16, dtype=dtype, device=DEVICE)

    def fn(rows, columns):
        return [function(a @ columns) for function, a in zip(functions, rows, strict=True)]

    with launches() as kernels:
        torch.testing.assert_close(compiled(fn)(rows, columns), fn(rows, columns), rtol=0, atol=0)
    assert_all_fused(regions(kernels))


def test_every_float_function_is_in_a_list_above():
    listed = {function.__name__ for function in UNARY + BINARY} | {"pow"}
    assert {row.name for row in OPERATORS.values() if row.takes is Takes.FLOATS} <= listed


@pytest.mark.parametrize(("name", "arity"), [("acosh", 1), ("atan2", 2)])
def test_a_new_row_is_all_that_translation_needs(name, arity, monkeypatch):
    function = getattr(torch, name)
    monkeypatch.setitem(OPERATORS, name, Operator(name, arity, Takes.FLOATS, 20, f"libdevice.{name}", function))
    args = [whole(16, 16, dtype=torch.float16) for _ in range(3)]
    (claimed,) = form_regions(
        scope_of(lambda a, b, c: function(*(a @ b, c)[:arity]), *args), failed={}
    ).claimed.values()
    (op,) = (op for op in claimed.fused.region.ops() if op.kind == name)
    assert (len(op.args), op.dtype.torch) == (arity, torch.float32)


def test_integers():
    rows = [whole(20, 16, dtype=torch.int8, low=-100, high=100) for _ in INTEGER]
    columns = whole(16, 8, dtype=torch.int8, low=-9, high=9)
    c = torch.tensor([0, 1, 5, 7, 8, 31, 32, 40], device=DEVICE).int()
    assert_all_fused(check(each_on_its_own_product(INTEGER, torch._int_mm), rows, columns, c))


@pytest.mark.seam
@pytest.mark.parametrize(
    ("target", "dtype"),
    [
        ("gfx942", torch.float32),
        ("sm_90", torch.float32),
        *(pytest.param("gfx942", dtype, marks=pytest.mark.slow) for dtype in (torch.float16, torch.float64)),
    ],
)
def test_every_operator_compiles(target, dtype):
    """The interpreter has functions that a vendor's library may lack."""

    def fn(a, b, c):
        results = []
        for functions in UNARY[:30], UNARY[30:], [lambda y, function=function: function(y, c) for function in BINARY]:
            a = a @ b
            for function in functions:
                a = function(a).to(dtype)
            results.append(a)
        return results

    found = entries(fn, *(torch.empty(shape, dtype=dtype) for shape in ((16, 16), (16, 16), (16,))), target=target)
    assert {"tanh", "log1p", "round", "pow", "remainder"} <= {name for entry in found for name in entry["fused"]}
    assert all(entry["kernels"][0]["assembly"] for entry in found)
