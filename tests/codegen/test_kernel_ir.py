"""The kernel IR: its types, its verifier, its printer and each rewrite."""

import textwrap

import pytest
import sympy
from hypothesis import given
from hypothesis import strategies as st

from tests.programs.regions import BF16, F32, product
from torch_mma_backend.codegen.config import Context
from torch_mma_backend.codegen.kernel_ir import ops
from torch_mma_backend.codegen.kernel_ir.builder import KernelBuilder, verify_kernel
from torch_mma_backend.codegen.kernel_ir.nodes import INT, Assign, Effect, Induction, Trap, Type, Var, binary
from torch_mma_backend.codegen.kernel_ir.printing import print_kernel, text
from torch_mma_backend.codegen.rewrites import REWRITES
from torch_mma_backend.families.gemm import Gemm
from torch_mma_backend.ir.sizes import Symbol, normal
from torch_mma_backend.ir.verify import MalformedIR
from torch_mma_backend.targets import TARGETS

X = Var("x", Type(F32, kind="pointer"))
VALUES = {"a": 7, "b": 3}


def trees(leaves):
    def combine(children):
        return st.tuples(st.sampled_from(["+", "-", "*", "//", "%", "&", "<<"]), children, children)

    return st.recursive(leaves, combine, max_leaves=6)


@given(trees(st.sampled_from([*VALUES, 1, 2, 5])))
def test_printing_keeps_the_order_of_operations(tree):
    def build(node):
        if not isinstance(node, tuple):
            return (Var(node, INT), VALUES[node]) if node in VALUES else (node, node)
        sign = node[0]
        left, x = build(node[1])
        right, y = build(node[2])
        sign = "+" if sign in ("//", "%", "<<") and not 0 < y < 20 else sign
        return binary(sign, left, right), eval(f"({x}) {sign} ({y})")

    expression, value = build(tree)
    assert eval(text(expression), dict(VALUES)) == value


@given(st.lists(st.tuples(st.integers(-9, 9), st.integers(0, 2), st.integers(0, 2)), max_size=4))
def test_a_size_is_its_polynomial(terms):
    size = normal(sympy.sympify(sum(c * Symbol("a") ** i * Symbol("b") ** j for c, i, j in terms)))
    assert eval(text(ops.size(size)), dict(VALUES)) == sum(c * 7**i * 3**j for c, i, j in terms)


@pytest.mark.parametrize(
    "build",
    [
        lambda: ops.zeros((4, 8), F32) + ops.zeros((4, 4), F32),
        lambda: ops.zeros((4, 8), F32) + ops.zeros((4, 8), BF16),
        lambda: ops.dot(ops.zeros((16, 32), BF16), ops.zeros((16, 32), BF16), None, F32),
        lambda: ops.reshape(ops.zeros((4, 8), F32), (4, 4)),
        lambda: ops.store(X + ops.arange(4), ops.zeros((4,), BF16), None),
        lambda: ops.load(ops.arange(4), None),
        lambda: verify_kernel((Effect(ops.load(X, None)),), []),
        lambda: verify_kernel((Assign((Var("y", INT),), ops.arange(4)),), []),
        lambda: verify_kernel((Trap(ops.zeros((1, 1), F32)),), []),
    ],
)
def test_what_is_ill_typed_is_refused(build):
    with pytest.raises(MalformedIR):
        build()


def test_the_rewrites():
    out = KernelBuilder(["x"])
    total = out.let("total", ops.zeros((8,), F32))
    counter = out.var("k0", INT)
    with out.loop("k", counter, (0, 64, 8)):
        scale = out.let("scale", ops.load(X, None))
        first = X + ops.arange(8)
        tile = out.let("tile", ops.load(out.let("ptrs", Induction(first, 8, first.type)), None))
        out.let("unused", tile + scale)
        out.add(Trap(out.let("outside", binary("<", tile, 0))))
        out.update(total, total + binary("*", tile, scale))
    out.add(Effect(ops.store(first, total, None)))
    body = out.block
    context = Context(product(16, 16, 16), Gemm((16, 16, 16)), TARGETS["sm_80"])
    for rewrite in REWRITES:
        body = rewrite(body, context)
    verify_kernel(body, [X])
    assert print_kernel("kernel", [], body) == textwrap.dedent("""\
        @triton.jit
        def kernel():
            total = tl.zeros((8,), tl.float32)
            scale = tl.load(x)
            ptrs = x + tl.arange(0, 8)
            ever_outside = tl.zeros((8,), tl.int1)
            for k0 in range(0, 64, 8):
                tile = tl.load(ptrs)
                outside = tile < 0
                ever_outside |= outside
                total += tile * scale
                ptrs += 8
            tl.store(x + tl.arange(0, 8), total)
            trap_if_any(ever_outside, "trap;")
        """)
