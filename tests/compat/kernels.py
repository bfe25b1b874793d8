"""Kernels that several of these tests share."""

import triton
import triton.language as tl


@triton.jit
def load_tile(pointer, rows, columns, n_rows, n_columns):
    mask = (rows[:, None] < n_rows) & (columns[None, :] < n_columns)
    return tl.load(pointer + rows[:, None] * n_columns + columns[None, :], mask=mask, other=0.0)


@triton.jit
def matmul(
    a, b, c, m, n, k,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, ACC: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    rows = tl.program_id(0) * BM + tl.arange(0, BM)
    columns = tl.program_id(1) * BN + tl.arange(0, BN)
    acc = tl.zeros((BM, BN), ACC)
    for step in tl.range(tl.cdiv(k, BK), flatten=True):
        inner = step * BK + tl.arange(0, BK)
        lhs = load_tile(a, rows, inner, m, k)
        rhs = load_tile(b, inner, columns, k, n)
        acc = tl.dot(lhs, rhs, acc, input_precision=PRECISION, out_dtype=ACC)
    mask = (rows[:, None] < m) & (columns[None, :] < n)
    tl.store(c + rows[:, None] * n + columns[None, :], acc, mask=mask)


@triton.jit
def copy(source, out, n, BLOCK: tl.constexpr):
    lanes = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + lanes, tl.load(source + lanes, mask=lanes < n), mask=lanes < n)


@triton.jit
def copy_tile(source, out):
    out.store([0, 0], source.load([0, 0]))
