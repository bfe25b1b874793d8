"""One source operator rounds once, however many nodes it becomes, and a cast that the program asks for is kept."""

import pytest
import torch

from tests.harness.fusing import fused
from tests.support import DEVICE, NVIDIA, assert_same, check, compiled, launches, whole

pytestmark = pytest.mark.numeric
F16 = torch.float16


def full(value, *shape):
    return torch.full(shape, value, dtype=F16, device=DEVICE)


# The product y is 128. In each of these, something between the operator's nodes is past f16's 65,504.
OPERATORS = {
    "addcdiv": lambda p, y: torch.addcdiv(p, y, p / 1000, value=-1e-3),
    "addcdiv_": lambda p, y: p.clone().addcdiv_(y, p / 1000, value=1e-3),
    "addcmul_": lambda p, y: p.clone().addcmul_(y * 4, y * 4, value=1e-3),
    "add_ of a tensor's multiple": lambda p, y: (p * -60000).add_(y, alpha=p[0, 0] * 600),
    "lerp": lambda p, y: torch.lerp(p * -60000, y * 400, 0.25),
    "lerp by a tensor": lambda p, y: torch.lerp(p * -60000, y * 400, p / 4),
    "round to decimals": lambda p, y: torch.round(y + p, decimals=3),
}


@pytest.mark.seam
def test_nothing_overflows_inside_an_operator():
    def fn(p, x, weights):
        return [operator(p, x[i] @ weights[i]) for i, operator in enumerate(OPERATORS.values())]

    count = len(OPERATORS)
    args = full(1, 16, 32), full(1, count, 16, 64), full(2, count, 64, 32)
    assert all(result.isfinite().all() for result in fn(*args))
    ran = fused(fn, args)
    assert "round" not in ran.left


def test_a_programs_own_operators_each_round():
    def fn(p, x, w):
        return p + (x @ w) / (p / 1000) * 1e-3

    args = full(1, 16, 32), full(1, 16, 64), full(2, 64, 32)
    assert fn(*args).isinf().all()
    fused(fn, args)


@pytest.mark.slow
@pytest.mark.seam
def test_nothing_overflows_inside_an_operators_gradient():
    def fn(x, w, d):
        return torch.addcdiv(d, x @ w, d, value=1e-6)

    def gradients(run, *args):
        args = [arg.detach().requires_grad_() for arg in args]
        return torch.autograd.grad(run(*args).sum(), args)

    args = full(1, 16, 64), full(2, 64, 32), full(2**-6, 16, 32)
    with launches() as kernels:
        got = gradients(compiled(fn, NVIDIA), *args)
    assert kernels
    exact = gradients(fn, *(arg.double() for arg in args))
    torch.testing.assert_close(got, tuple(gradient.half() for gradient in exact), rtol=2e-3, atol=0)


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, pytest.param(torch.bfloat16, marks=pytest.mark.slow)])
def test_a_cast_after_a_shift_is_kept_in_a_sum(dtype):
    def centred(x, w):
        y = x @ w
        return (y - y.mean(1, True)).to(dtype).float().sum(1)

    check(centred, whole(6, 16), whole(16, 256), inductor={"emulate_precision_casts": True})


@pytest.mark.slow
def test_a_cast_before_a_gather_is_repeated_on_its_result():
    def fn(x, w, labels):
        return (x @ w).log_softmax(1).to(torch.float8_e5m2).float().gather(1, labels)

    args = whole(6, 16), whole(16, 300), whole(6, 1, dtype=torch.int64, low=0, high=299)
    assert_same(compiled(fn)(*args), fn(*args), exact=True)
