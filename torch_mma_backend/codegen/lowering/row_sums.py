"""Statistics that the K loop sums beside its dots, from the rows that it loads anyway.

Each lane adds up its own elements, and the lanes meet only once, after the loop. Or a second dot takes `x @ x.T`, whose
diagonal has the sums of squares. `Region.sums_in_main_loop` says which regions have such statistics.
"""

from dataclasses import replace

from ...ir import Builder, Combine, Program, Statistic
from ...ir.values import packed_operations, squares_a_bf16_matrix
from ..kernel_ir import ops
from ..kernel_ir.nodes import Expr, binary
from .emitter import Emitter
from .frame import Frame
from .programs import Expansion
from .reductions import reduce_along, without_masked


def with_row_sums(frame: Frame) -> Frame:
    """Emits the sums as they are before the K loop."""
    out = frame.out
    sides = out.config.rows_of_a_dot(out.context)
    sums = []
    for statistic in out.region.statistics:
        shape = (sides["m"], sides["m"]) if _is_a_dot(statistic, out) else tuple(sides.values())
        sums.append(out.let("row_sums", ops.zeros(shape, statistic.program[-1].dtype)))
    return replace(frame, row_sums=tuple(sums))


def compute_rows(lhs: Program, frame: Frame) -> Expr:
    """Computes one round's left operand, and from the same loads adds that round's terms to the frame's sums."""
    out = frame.out
    statistics = out.region.statistics if frame.row_sums else ()
    builder = Builder()
    rows, *terms = (builder.splice(program)[-1] for program in (lhs, *(total.program for total in statistics)))
    expansion = Expansion(tuple(builder.ops), frame, packed=packed_operations(lhs) > 0)
    operand = expansion.value(rows)
    for statistic, sums, term in zip(statistics, frame.row_sums, terms, strict=True):
        out.update(sums, _added(sums, term, expansion, _is_a_dot(statistic, out)))
    return operand


def with_totals(frame: Frame) -> Frame:
    """Turns the sums, if the K loop has taken any, into the statistics of the frame's rows."""
    if not frame.row_sums:
        return frame
    out = frame.out
    dim = list(out.config.rows_of_a_dot(out.context)).index("k")
    totals = []
    for statistic, sums in zip(out.region.statistics, frame.row_sums, strict=True):
        terms = _only_diagonal(sums) if _is_a_dot(statistic, out) else sums
        totals.append(out.let("row_sum", reduce_along(terms, dim, Combine.SUM)))
    return replace(frame, statistics=tuple(totals), row_sums=())


def _is_a_dot(statistic: Statistic, out: Emitter) -> bool:
    return out.config.squares_by_dot and squares_a_bf16_matrix(statistic.program)


def _added(sums: Expr, term: int, expansion: Expansion, is_a_dot: bool) -> Expr:
    frame = expansion.frame
    op = expansion.program[term]
    if is_a_dot:
        (load,) = expansion.program[op.args[0]].args
        rows = expansion.value(load)  # which has zeros past the end of K
        return ops.dot(rows, ops.transpose(rows), sums, op.dtype)
    if op.kind == "mul" and op.dtype.is_float and op.args[0] == op.args[1]:
        rows = frame.out.name("rows", without_masked(expansion.value(op.args[0]), "k", Combine.SUM, frame))
        return ops.call("tl.fma", rows, rows, sums, gives=sums.type)
    return binary("+", sums, without_masked(expansion.value(term), "k", Combine.SUM, frame))


def _only_diagonal(square: Expr) -> Expr:
    index = ops.arange(square.shape[0])
    return ops.where(binary("==", ops.place(index, 0, 2), ops.place(index, 1, 2)), square, 0.0)
