"""What makes a region well formed. A pass or a rewrite that breaks a rule is stopped here, not in Triton."""

from collections.abc import Iterator

from .attention import attention_problems
from .chains import forwarding_problems
from .dtype import DType
from .operators import OPERATORS, STRUCTURAL
from .program import Combine, Memory, Op, Program, Reduction, axes_of
from .region import Region, Section
from .sizes import is_static

_FIELDS = ("memory", "literal", "size", "index", "reduction")
_SOFTMAXES = (Reduction(Combine.SOFTMAX, "n"), Reduction(Combine.SAFE_SOFTMAX, "n"))


class MalformedIR(AssertionError):
    """A fault of the compiler's own, never of the user's program."""


def verify_region(region: Region) -> Region:
    if problem := next(_problems(region), None):
        raise MalformedIR(f"A region is malformed: {problem}.")
    return region


def _problems(region: Region) -> Iterator[str]:
    names = [*(buffer.name for buffer in region.buffers), *region.on_chip]
    if len(set(names)) < len(names):
        yield f"two of its buffers share a name: {names}"
    for i, statistic in enumerate(region.statistics):
        yield from (f"statistic {i}: {why}" for why in _program(statistic.program, region, "bmk", statistics=i))
    for section in region.sections:
        yield from _section(section, region)
    if region.is_chain:
        yield from forwarding_problems(region.sections, [statistic.program for statistic in region.statistics])
    if region.softmax:
        yield from attention_problems(region)


def _section(section: Section, region: Region) -> Iterator[str]:
    count = len(region.statistics)
    for product in section.products:
        for program, axes in zip(product.programs, ("bmk", "bgkn", "bmk", "bgkn"), strict=False):
            yield from (f"an operand: {why}" for why in _program(program, region, axes, count))
        if bool(product.scales) != bool(region.types.scaling):
            yield "a product has scales exactly if the region's types have a scaling"
    yield from (f"the epilogue: {why}" for why in _program(section.epilogue, region, "sbgmn", count))
    if missing := set(section.accumulator_values) - {product.accumulator for product in section.products}:
        yield f"no product fills accumulator {min(missing)}"
    for store in section.stores:
        if not all(0 <= value < len(section.epilogue) for value in store.values):
            yield f"a store to {store.memory.tensor} names no value"
        elif store.memory.tensor not in (buffer.name for buffer in (*region.outputs, *region.intermediates)):
            yield f"{store.memory.tensor} is written, and is no output"
        else:
            index = [section.epilogue[value].dtype for value in store.values[1:]]
            yield from _memory(store.memory, section.epilogue[store.value].dtype, index, region)


def _program(program: Program, region: Region, axes: str, statistics: int) -> Iterator[str]:
    for i, op in enumerate(program):
        if not all(0 <= arg < i for arg in op.args):
            yield f"value {i} uses one that is not before it"
            return
        types = [program[arg].dtype for arg in op.args]
        yield from (f"value {i}, {op.kind}: {why}" for why in _op(op, types, region))
        if op.kind == "statistic" and not 0 <= (op.index or 0) < statistics:
            yield f"statistic {op.index} is not computed before it"
        if (op.kind == "product" or op.reduction) and "k" in axes:
            yield f"only an epilogue can have a {op.kind}"
    if stray := frozenset().union(*axes_of(program)) - set(axes):
        yield f"it can't vary along {min(stray)}"


def _op(op: Op, types: list[DType], region: Region) -> Iterator[str]:
    structural = STRUCTURAL.get(op.kind)
    fields = " ".join(name for name in _FIELDS if getattr(op, name) is not None)
    if structural is None and op.kind not in OPERATORS:
        yield "there is no such operator"
    elif len(types) not in (structural.arities if structural else (OPERATORS[op.kind].arity,)):
        yield f"it has {len(types)} arguments"
    elif fields != (structural.fields if structural else ""):
        yield "it has the wrong fields"
    elif structural is None:
        yield from _arithmetic(op, types)
    elif op.memory and op.kind in ("load", "partials"):
        yield from _memory(op.memory, op.dtype, types, region)
    elif op.kind == "bitcast" and types[0].bits != op.dtype.bits:
        yield f"{types[0]} has not the width of {op.dtype}"
    elif op.kind == "softmax":
        if {op.dtype, *types} != {DType.F32} or op.reduction not in _SOFTMAXES:
            yield "it must take and give f32, over all of n"
    elif op.reduction and op.kind == "reduce":
        run = op.reduction
        if not is_static(run.extent) or run.extent.bit_count() != 1 or run.axis not in "mn" or types != [op.dtype]:
            yield "it must keep its type, and combine a power of two along m or n"


def _arithmetic(op: Op, types: list[DType]) -> Iterator[str]:
    row = OPERATORS[op.kind]
    if op.kind == "where" and types.pop(0) is not DType.BOOL:
        yield "its condition is no boolean"
    if len(set(types)) > 1 or not row.takes.includes(types[0]):
        yield f"it takes {row.takes} of one type, not {' and '.join(types)}"
    if op.dtype is not (DType.BOOL if row.is_test else types[0]):
        yield f"it can't give {op.dtype} from {types[0]}"


def _memory(memory: Memory, dtype: DType, index: list[DType], region: Region) -> Iterator[str]:
    buffers = (*region.buffers, *region.intermediates)
    held = next((buffer.dtype for buffer in buffers if buffer.name == memory.tensor), None)
    if held is not dtype:
        yield f"{memory.tensor} holds {held or 'nothing'}, not {dtype}"
    if len(index) != bool(memory.gather) or any(index_type.is_float for index_type in index):
        yield f"{memory.tensor} needs one integer index if it has an indexed dimension, and else none"
