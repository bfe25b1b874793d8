"""A tile's K loops: their range, their accumulators, and one round."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace

from ...ir.dtype import DType
from ...ir.program import Program
from ...ir.region import Product, Section
from ...ir.sizes import Size, bounds, cdiv, divides, is_static
from ..context import Context
from ..kernel_ir import ops
from ..kernel_ir.nodes import INT, Effect, Expr, Index, Var, binary
from ..lowering.frame import Frame, Span
from ..parameters import Parameter, Role
from .loads import block_scales, loads_for
from .multipliers import Multiplier, OperandTile, multiplier_for
from .one_dot import over_both, split_sums
from .quantised import quantised_round, quantised_sums

KRange = tuple[Index, Index]


def emit_loops(section: Section, frame: Frame, k_range: KRange | None, condition: Expr | None) -> dict[int, Expr]:
    """Each accumulator as an M x N tile, in the type that epilogues compute in.

    If there is a `condition`, the loops run only where it holds, and the sums are otherwise zeros.
    """
    both = frame.out.context.one_dot(section)
    if both is None:
        return _sums(section, frame, k_range, condition)
    wide = replace(section, products=(replace(section.products[0], rhs=both.rhs),))
    (sums,) = _sums(wide, over_both(frame, both), k_range, condition).values()
    return dict(zip((each.accumulator for each in section.products), split_sums(frame.out, sums, both), strict=True))


def _sums(section: Section, frame: Frame, k_range: KRange | None, condition: Expr | None) -> dict[int, Expr]:
    out, schedule = frame.out, frame.out.context.schedule
    multiplier, sides = multiplier_for(out.context), dict(zip("mnk", schedule.tile, strict=True))
    zeros = ops.zeros(tuple(sides[axis] for axis in multiplier.orders.accumulator), schedule.accumulator)
    accumulators = {index: out.let("acc", zeros) for index in dict.fromkeys(p.accumulator for p in section.products)}
    with out.when(condition):
        for products in _loops(section, out.context):
            with k_loop(frame, products[0].k, k_range) as inside:
                if schedule.dequantises:
                    quantised_round(products, inside, accumulators)
                else:
                    _round(products, inside, multiplier, accumulators)
    sums: Mapping[int, Expr] = accumulators
    if schedule.dequantises:
        sums = {index: quantised_sums(each, section.products[0], out.context.target) for index, each in sums.items()}
    results = {index: multiplier.finish(each) for index, each in sums.items()}
    return {index: ops.cast(each, DType.F32) if each.dtype is DType.F16 else each for index, each in results.items()}


@contextmanager
def k_loop(frame: Frame, k: Size, k_range: KRange | None) -> Iterator[Frame]:
    """Opens the loop over this program's share of K, and yields the frame of one round."""
    out, depth = frame.out, frame.out.context.schedule.tile[2]
    start, end, length, whole = share_of_k(frame, k, k_range)
    index, counter = out.let("k", start + out.arange(depth)), out.var("k0", INT)
    if out.context.schedule.uses_wgmma and _may_be_empty(k, k_range, out.context):
        # Where the loop might not run, ptxas waits after every wgmma. So it runs a round that is all masked.
        length, whole = out.name("k_length", ops.call("tl.maximum", length, 1, gives=INT)), False
    elif not isinstance(length, int) and not _may_be_empty(k, k_range, out.context):
        out.add(Effect(ops.call("tl.assume", binary(">", length, 0))))
    elif isinstance(length, int) and length > depth and _is_short_of_registers(out.context):
        # If LLVM knows the number of rounds, it overlaps the last with the epilogue, which then spills.
        length = out.declare(Parameter(Var(f"k_length_{length}", INT), Role.SIZE, "", length))
    # With the hint, Triton also fetches ahead what no dot takes directly: the groups' scales.
    hints = {"num_stages": out.context.schedule.stages} if out.context.schedule.dequantises else {}
    with out.loop("k", counter, (0, length, depth), **hints):
        mask = None if whole else out.let("k_mask", binary("<", index, end - counter))
        yield frame.with_span("k", Span(index, start, end, mask, counter, aligned=k_range is None))


def _is_short_of_registers(context: Context) -> bool:
    """On AMD, half of the 256 registers that each lane of 8 warps can have hold sums."""
    columns = max(section.accumulators * context.columns(section) for section in context.region.sections)
    return context.schedule.mfma_size > 0 and context.schedule.tile[0] * columns >= 256 * 256


def _may_be_empty(k: Size, k_range: KRange | None, context: Context) -> bool:
    """A group may have no rows. Of 33 rounds split 8 ways, each split takes 5, which leaves none for the last."""
    depth, splits = context.schedule.tile[2], context.schedule.split_k
    if k_range:
        return True
    if splits > 1:
        return not is_static(k) or (splits - 1) * cdiv(k, depth * splits) * depth >= k
    return not context.persistent and bounds(k)[0] <= 0  # a persistent kernel's launch checks K


def share_of_k(frame: Frame, k: Size, k_range: KRange | None) -> tuple[Index, Index, Index, bool]:
    """Its start, its end and its length, and whether that is whole tiles."""
    out, schedule, end = frame.out, frame.out.context.schedule, ops.size(k)
    depth, splits = schedule.tile[2], schedule.split_k
    if k_range:
        return *k_range, k_range[1] - k_range[0], False
    if splits == 1:
        return 0, end, end, divides(depth, k)
    share = out.name("k_share", ops.count_tiles(end, depth * splits) * depth)
    start = out.name("k_start", frame.scalars["s"] * share)
    if is_static(k) and k % (depth * splits) == 0:
        return start, end, share, True
    return start, end, ops.call("tl.minimum", share, end - start, gives=INT), divides(depth, k)


def _round(products: list[Product], frame: Frame, multiplier: Multiplier, accumulators: Mapping[int, Var]) -> None:
    out, types, orders = frame.out, frame.out.context.region.types, multiplier.orders
    loads = loads_for(out.context)
    left = loads.operand(products[0].lhs, frame.pick(orders.lhs))
    rights = [loads.operand(product.rhs, frame.pick(orders.rhs)) for product in products]
    loaded: dict[Program, Expr] = {}
    for product, right in zip(products, rights, strict=True):
        for program, order in zip(product.scales, multiplier.scale_orders, strict=False):
            if types.scaling and program not in loaded:
                loaded[program] = block_scales(program, frame.pick(order), types.scaling)
        scales = [loaded[each] for each in product.scales]
        operands = OperandTile(left, types.lhs, *scales[:1]), OperandTile(right, types.rhs, *scales[1:])
        accumulator = accumulators[product.accumulator]
        out.update(accumulator, multiplier.step(accumulator, *operands))


def _loops(section: Section, context: Context) -> Iterator[list[Product]]:
    """Triton miscompiles two dots into one accumulator in tensor memory, if they share a loop."""
    for products in section.loops():
        shared = len({each.accumulator for each in products}) < len(products)
        if shared and context.target.arch.tensor_memory_columns:
            yield from ([each] for each in products)
        else:
            yield products
