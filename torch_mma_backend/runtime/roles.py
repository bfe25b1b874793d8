"""What each tensor of a region is to it, which decides what values a check may make up for it."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache

from ..ir import guesses
from ..ir.chains import loaded
from ..ir.program import IndexedDim, Program, loads, needed
from ..ir.region import Region
from ..ir.sizes import Size, typical


@dataclass(frozen=True)
class Roles:
    """In `x[rows] @ (codes * scales).T + bias`, `x` is left, `codes` is right, and `rows` makes an index."""

    left: frozenset[str]  # the bulk of a left operand
    right: dict[str, Size]  # the bulk of a right operand, with its K
    deep: frozenset[str]  # right operands of a chain, after its first layer
    scales: frozenset[str]  # all else that operands read
    indices: dict[str, list[IndexedDim]]  # tensors from which indices follow, with what those index
    floats_as_bits: frozenset[str]  # integers that are read as floats
    padded: frozenset[str]  # packed tiles and aligned copies, which end in zeros


@lru_cache(maxsize=1024)
def roles_of(region: Region) -> Roles:
    products = region.products
    left = frozenset(name for product in products for name in _bulk(region, product.lhs))
    right = {name: product.k for product in products for name in _bulk(region, product.rhs)}
    later = (product for product in products if region.passed_on.intersection(loaded(product.lhs)))
    read_by_operands = frozenset(loaded(*(program for product in products for program in product.programs)))
    indices: dict[str, list[IndexedDim]] = {}
    for program, value, dim in _indices(region):
        for name in _sources(region, program, value):
            indices.setdefault(name, []).append(dim)
    bitcasts = [(program, op) for program in region.programs for op in program if op.kind == "bitcast"]
    reinterpreted = tuple(program[op.args[0]] for program, op in bitcasts if op.dtype.is_float)
    return Roles(
        left,
        right,
        deep=frozenset(loaded(*(product.rhs for product in later))),
        scales=read_by_operands - left - right.keys(),
        indices=indices,
        floats_as_bits=frozenset(loaded(reinterpreted)),
        padded=frozenset(buffer.name for buffer in region.inputs if _is_padded(region, buffer.name)),
    )


def can_repeat(region: Region) -> bool:
    """Whether a launch's indices stay valid however often it runs. They may not, if it updates what they come from."""
    return not any(buffer.mutated and buffer.name in roles_of(region).indices for buffer in region.outputs)


def _bulk(region: Region, operand: Program) -> list[str]:
    buffers = [region.buffer(memory.tensor) for _, memory in loads(operand)]
    sizes = {buffer.name: typical(buffer.span, guesses.LARGE) * buffer.dtype.bytes for buffer in buffers}
    return [name for name, size in sizes.items() if 2 * size >= max(sizes.values())]


def _indices(region: Region) -> Iterator[tuple[Program, int, IndexedDim]]:
    for program in region.programs:
        yield from ((program, op.args[0], op.memory.gather) for op in program if op.memory and op.memory.gather)
    for section in region.sections:
        for store in section.stores:
            if store.index is not None and store.memory.gather:
                yield section.epilogue, store.index, store.memory.gather


def _sources(region: Region, program: Program, value: int) -> list[str]:
    """The tensors on which a value depends. If one of the region's own sums is among them, all are taken to be."""
    ops = tuple(program[i] for i in needed(program, [value]))
    if any(op.kind in ("product", "statistic") for op in ops) or region.passed_on.intersection(loaded(ops)):
        return loaded(*region.programs)
    return loaded(ops)


def _is_padded(region: Region, tensor: str) -> bool:
    depths = {product.k for product in region.products}
    memories = [memory for memory in region.memories() if memory.tensor == tensor]
    along_k = (term for memory in memories for term in memory.access.along("k"))
    is_longer = any(term.is_linear and term.subaxis.extent not in depths for term in along_k)
    return is_longer or any(memory.tiles for memory in memories)
