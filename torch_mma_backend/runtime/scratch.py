"""Stand-ins for a launch's tensors, so that autotuning touches neither the user's nor torch's random state.

What each tensor is to the region, its role, decides which values may be made up for it.
"""

import math
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from ..ir import Buffer, DType, IndexedDim, Program, Region, Size, guesses
from ..ir.attention import parts_of
from ..ir.chains import loaded
from ..ir.program import loads, needed, number
from ..ir.relayout import memories_of
from ..ir.sizes import cdiv, evaluate, typical

_TERMS = 128  # that are not zero, in a sum over K. Such a sum of small whole numbers is exact in bf16.
_DEEP_TERMS = 3  # in a back-to-back GEMM's later layers, whose values would otherwise grow too fast
_DENSEST = 0.75
_UNWRITTEN = 85  # what an output holds before a launch, so that a missing or a stray store shows
_UNIT_EXPONENT = 127  # a byte that is an MX scale of 1
_CHUNK = 2**22
_FEWEST_LAYERS = 3
_MOST_LAYERS = 256  # their weights still come from memory, since the clock clears L2 before the first


class Roles:
    """What tensors are to a region. In `x[rows] @ (codes * scales).T`, `x` is left and `codes` is right."""

    def __init__(self, region: Region) -> None:
        products = region.products
        # The tensors that are the bulk of a left operand, and those that are the bulk of a right one, with its K
        self.left = {name for product in products for name in _bulk(region, product.lhs)}
        self.right = {name: product.k for product in products for name in _bulk(region, product.rhs)}
        # The weights that multiply an earlier product's result, and all else that operands read
        self.deep = loaded(*(product.rhs for product in products if region.passed_on & {*loaded(product.lhs)}))
        read_by_operands = loaded(*(program for product in products for program in product.programs))
        self.scales = set(read_by_operands) - self.left - self.right.keys()
        self.indices: dict[str, list[IndexedDim]] = {}  # tensors from which indices follow, with what those index
        for program, value, dim in _indices(region):
            for name in _sources(region, program, value):
                self.indices.setdefault(name, []).append(dim)
        bitcasts = [(program, op) for program in region.programs for op in program if op.kind == "bitcast"]
        self.floats_as_bits = loaded(tuple(program[op.args[0]] for program, op in bitcasts if op.dtype.is_float))
        self.terms = dict.fromkeys(self.deep, float(_DEEP_TERMS))  # of each right operand that has not `_TERMS`
        self.masks: set[str] = set()  # what attention's scores read: masks, positions and biases
        self.least_density: dict[str, float] = {}
        if region.softmax:
            self._add_attention(region)

    def _add_attention(self, region: Region) -> None:
        """Keeps the scores near 1, so that every key has a weight, and has each key's value show in some column."""
        parts = parts_of(region)
        keys = _bulk(region, parts.keys)
        self.deep = []
        self.right |= dict.fromkeys(keys, parts.head_size)  # one tensor may hold the values too
        self.terms = dict.fromkeys(keys, 1 / max(_slope(parts.scores) ** 2, 1 / _TERMS))
        self.least_density = {name: 2 / region.n for name in _bulk(region, parts.values) if name not in keys}
        self.masks = set(loaded(parts.scores)) - self.left - self.right.keys()


roles_of = lru_cache(maxsize=1024)(Roles)


def can_repeat(region: Region) -> bool:
    """Returns whether a launch's indices stay valid however often it runs. They may not, if it updates their source."""
    return not any(buffer.mutated and buffer.name in roles_of(region).indices for buffer in region.outputs)


def _bulk(region: Region, operand: Program) -> list[str]:
    buffers = [region.buffer(memory.tensor) for _, memory in loads(operand)]
    sizes = {buffer.name: typical(buffer.span, guesses.LARGE) * buffer.dtype.bytes for buffer in buffers}
    return [name for name, size in sizes.items() if 2 * size >= max(sizes.values())]


def _slope(scores: Program) -> float:
    """Returns about how far the scores move with their product, by the constants that it is multiplied by."""
    slopes: list[float] = []
    for op in scores:
        slope = 1.0 if op.kind == "product" else max((slopes[arg] for arg in op.args), default=0.0)
        factor = math.prod(abs(number(scores[arg])) for arg in op.args if scores[arg].kind == "constant")
        if op.kind in ("mul", "div") and 0 < factor < math.inf:
            slope = slope * factor if op.kind == "mul" else slope / factor
        slopes.append(slope)
    return slopes[-1]


def _indices(region: Region) -> Iterator[tuple[Program, int, IndexedDim]]:
    for program in region.programs:
        yield from ((program, op.args[0], op.memory.gather) for op in program if op.memory and op.memory.gather)
    for section in region.sections:
        for store in section.stores:
            if store.index is not None and store.memory.gather:
                yield section.epilogue, store.index, store.memory.gather


def _sources(region: Region, program: Program, value: int) -> list[str]:
    """Lists the tensors on which a value depends, or all of them if it depends on one of the region's own sums."""
    ops = tuple(program[i] for i in needed(program, [value]))
    if any(op.kind in ("product", "statistic") for op in ops) or region.passed_on.intersection(loaded(ops)):
        return loaded(*region.programs)
    return loaded(ops)


def _is_padded(region: Region, tensor: str) -> bool:
    depths = {product.k for product in region.products}
    memories = memories_of(region, tensor)
    along_k = (term for memory in memories for term in memory.access.along("k"))
    is_longer = any(term.is_linear and term.subaxis.extent not in depths for term in along_k)
    return is_longer or any(memory.tiles for memory in memories)


class Values(Enum):
    """What the tensors hold, except for those that make indices."""

    WHOLE = auto()  # small whole numbers, and sparse signs on the right, whose sums are the same in any order
    SMALL = auto()  # those with a small operand, for a result that would overflow or saturate
    POSITIVE = auto()  # those with no signs, for a logarithm or a root
    CALLED = auto()  # a copy of the call's own
    NORMAL = auto()  # for timing, since a GPU runs faster on zeros


class Indices(Enum):
    """What the tensors that make indices hold, and those that make attention's masks."""

    CALLED = auto()
    LATE = auto()  # positions that count up to the end of the keys, as in a cache that is nearly full
    COUNTING = auto()  # 0, 1, 2 and so on, so that no two stores meet
    ONES = auto()  # as `lengths - 1` needs
    ZEROS = auto()


_SHRUNK = {Values.SMALL: 2.0**-6, Values.POSITIVE: 2.0**-6}


def _span(tensor: Tensor) -> int:
    return 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))


def _flat_like(tensor: Tensor) -> Tensor:
    """Allocates memory for the tensor's layout, as far past a multiple of 16 bytes as the tensor's own."""
    skew = tensor.data_ptr() % 16 // tensor.itemsize
    return torch.empty(skew + _span(tensor), dtype=tensor.dtype, device=tensor.device)[skew:]


def _copy_of(tensor: Tensor) -> Tensor:
    flat = _flat_like(tensor)
    return flat.copy_(tensor.as_strided(flat.shape, (1,))).as_strided(tensor.shape, tensor.stride())


@dataclass(frozen=True)
class _Stored:
    """A scratch tensor's memory, and that of the call's own tensor."""

    buffer: Buffer
    flat: Tensor
    theirs: Tensor

    @property
    def has_values(self) -> bool:
        """Whether the call's own tensor holds anything but zeros, which are what a warm-up passes."""
        return bool(self.theirs.view(torch.uint8).any())

    def draw(self, values: Callable[[Tensor, int], Tensor]) -> None:
        """Fills the tensor from `values`, given uniform numbers in [0, 1), the same each time, and their offset."""
        generator = torch.Generator(self.flat.device).manual_seed(zlib.crc32(self.buffer.name.encode()))
        for i, chunk in enumerate(self.flat.split(_CHUNK)):
            uniform = torch.rand(chunk.shape, generator=generator, dtype=torch.float32, device=chunk.device)
            chunk.copy_(values(uniform, i * _CHUNK))

    def draw_from(self, choices: Iterable[float]) -> None:
        table = torch.tensor(list(choices), device=self.flat.device)
        self.draw(lambda uniform, _: table[(uniform * len(table)).long().clamp(max=len(table) - 1)])

    def draw_bytes(self, choices: Iterable[int]) -> None:
        _Stored(self.buffer, self.flat.view(torch.uint8), self.theirs).draw_from(choices)


def _offsets(like: Tensor, first: int) -> Tensor:
    return torch.arange(first, first + len(like), device=like.device)


class Scratch:
    """Holds `args` with the layouts and alignments of a launch's own. Host scalars and sizes keep their values."""

    def __init__(self, region: Region, args: Sequence[Any]) -> None:
        self.args = list(args)
        self._region = region
        self._roles = roles_of(region)
        self._symbols = dict(zip((symbol.name for symbol in region.symbols), args[len(region.buffers) :], strict=True))
        self._stored: dict[str, _Stored] = {}
        self._filling = Values.WHOLE, Indices.CALLED
        for i, (buffer, theirs) in enumerate(zip(region.buffers, args, strict=False)):
            if not buffer.on_host and theirs.numel():
                flat = _flat_like(theirs)
                self.args[i] = flat.as_strided(theirs.shape, theirs.stride())
                self._stored[buffer.name] = _Stored(buffer, flat, theirs.detach().as_strided(flat.shape, (1,)))

    def flat(self, name: str) -> Tensor:
        return self._stored[name].flat

    @property
    def outputs(self) -> list[str]:
        return [buffer.name for buffer in self._region.outputs if buffer.name in self._stored]

    @property
    def padded(self) -> list[str]:
        """The packed tiles and the aligned copies among the inputs, which end in zeros."""
        names = (buffer.name for buffer in self._region.inputs if buffer.name not in self._roles.indices)
        return [name for name in names if name in self._stored and _is_padded(self._region, name)]

    def index_choices(self) -> list[Indices]:
        """Lists the ways to fill the tensors that make indices or masks, the most realistic first."""
        tensors = [self._stored[name] for name in (*self._roles.indices, *self._roles.masks) if name in self._stored]
        if not tensors:
            return [Indices.CALLED]
        made_up = [Indices.LATE] * bool(self._roles.masks) + [Indices.COUNTING, Indices.ONES, Indices.ZEROS]
        is_real = any(tensor.has_values for tensor in tensors)
        return [Indices.CALLED, *made_up] if is_real else made_up

    def fill(self, values: Values, indices: Indices = Indices.CALLED) -> None:
        self._filling = values, indices
        for name in self._stored:
            self._fill(name)

    def fill_masks(self, indices: Indices) -> None:
        """Fills only what attention's scores read, as a timing would have it."""
        self._filling = Values.NORMAL, indices
        for name in self._roles.masks & self._stored.keys():
            self._fill(name)

    def clear_outputs(self) -> None:
        """Puts back what the outputs held after `fill`."""
        for name in self.outputs:
            self._fill(name)

    def _fill(self, name: str) -> None:
        values, indices = self._filling
        stored = self._stored[name]
        buffer = stored.buffer
        if buffer in self._region.outputs and not buffer.mutated:
            stored.flat.fill_(_UNWRITTEN)
        elif (groups := self._region.groups) and name == groups.ends:
            self._fill_groups(stored, self._size(getattr(self._region, groups.axis)))
        elif name in self._roles.masks:
            self._fill_mask(stored, values, indices)
        elif name in self._roles.indices:
            self._fill_indices(stored, indices)
        elif values is Values.CALLED:
            stored.flat.copy_(stored.theirs)
        elif not buffer.dtype.is_float:
            self._fill_integers(stored, values)
        elif values is Values.NORMAL:
            stored.draw(lambda uniform, _: torch.special.ndtri(uniform.clamp(min=2**-24)))
        else:
            self._fill_floats(stored, values)

    def _fill_groups(self, stored: _Stored, total: int) -> None:
        """Takes the call's own groups if they are valid and not all empty, and else groups of equal size."""
        ends = stored.theirs.tolist()
        if not (ends == sorted(ends) and ends[0] >= 0 and 0 < ends[-1] <= total):
            ends = [(i + 1) * total // len(ends) for i in range(len(ends))]
        stored.flat.copy_(torch.tensor(ends, device="cpu"))

    def _fill_mask(self, stored: _Stored, values: Values, indices: Indices) -> None:
        """Fills a mask, a bias or positions. For a check, the first of a mask's several rows hides every key."""
        dtype = stored.buffer.dtype
        keys = self._size(self._region.keys)
        is_index = stored.buffer.name in self._roles.indices
        if indices is Indices.CALLED:
            stored.flat.copy_(stored.theirs)
        elif dtype.is_float and not is_index:
            stored.draw_from([0, 0.5, 1])
        elif indices is Indices.LATE and dtype is DType.BOOL:
            stored.draw_from([0, 1, 1])
        elif indices is Indices.LATE or (indices is Indices.COUNTING and not is_index):
            stored.draw(lambda uniform, first: (_offsets(uniform, first) - len(stored.flat) - 1) % keys)
        else:
            self._fill_indices(stored, indices)
        has_rows = stored.buffer.shape[-1:] == (self._region.keys,) and len(stored.flat) >= 2 * keys
        if values is Values.WHOLE and has_rows and not is_index and (dtype.is_float or dtype is DType.BOOL):
            stored.flat[:keys] = -math.inf if dtype.is_float else False

    def _fill_indices(self, stored: _Stored, indices: Indices) -> None:
        name = stored.buffer.name
        if indices is Indices.CALLED:
            stored.flat.copy_(stored.theirs)
        elif indices in (Indices.ONES, Indices.ZEROS):
            stored.flat.fill_(int(indices is Indices.ONES))
        elif name in self._roles.right and not stored.buffer.dtype.is_float:  # codes that index a table, as in NF4
            self._fill_integers(stored, Values.WHOLE)
        else:
            size = max(min(self._size(dim.size) for dim in self._roles.indices[name]), 1)
            stored.draw(lambda uniform, first: _offsets(uniform, first) % size)

    def _fill_integers(self, stored: _Stored, values: Values) -> None:
        """Draws codes at random. Zero points, exponents, masks and lengths mean more with the call's own values."""
        name = stored.buffer.name
        dtype = stored.buffer.dtype
        are_codes = name in self._roles.left or name in self._roles.right
        if not are_codes and stored.has_values:
            stored.flat.copy_(stored.theirs)
        elif dtype is DType.BOOL:
            stored.draw_from([0, 1])
        elif name in self._roles.floats_as_bits or (are_codes and values is Values.POSITIVE):
            stored.draw_bytes(range(0x30, 0x40))  # which are finite, positive and below 2 in every float format
        elif are_codes:
            stored.draw_bytes(range(256))
        else:
            stored.draw_from(value + (_UNIT_EXPONENT - 2 if dtype is DType.U8 else 0) for value in (1, 2, 3))

    def _fill_floats(self, stored: _Stored, values: Values) -> None:
        name = stored.buffer.name
        roles = self._roles
        # A norm would undo a small left operand, so the right one shrinks if it can, and else the left and the scales.
        shrunk = _SHRUNK.get(values, 1)
        is_quantised = not any(self._region.buffer(right).dtype.is_float for right in roles.right)
        if name not in roles.left and name not in roles.right:
            # Never zero, since a scale would hide the product. A single one is not 1, or its loss would not show.
            signs = (1,) if name in roles.scales or values is not Values.WHOLE else (1, 1, -1)
            sizes = [2] if len(stored.flat) == 1 else [sign * size for sign in signs for size in (1, 2, 4)]
            stored.draw_from(size * (shrunk if is_quantised and name in roles.scales else 1) for size in sizes)
            return
        density = _DENSEST
        if name in roles.right:
            density = roles.terms.get(name, _TERMS) / max(self._size(roles.right[name]), 1)
            density = max(density, roles.least_density.get(name, 0))
            density = min(density**0.5 if name in roles.left else density, _DENSEST)
        shrinks = name not in roles.deep if name in roles.right else is_quantised
        operand = partial(self._signs, density, name in roles.left, values)
        stored.draw(lambda uniform, first: operand(uniform, first) * (shrunk if shrinks else 1))

    def _signs(self, density: float, is_left: bool, values: Values, uniform: Tensor, first: int) -> Tensor:
        negative = 0 if values is Values.POSITIVE else density / 2
        signs = torch.where(uniform < negative, -1.0, 1.0) * (uniform < density)
        if not is_left:
            return signs
        # Rows differ in size, so that one with another's norm shows.
        sizes = 1 + _offsets(uniform, first) // max(self._size(self._region.k), 1) % 2
        return signs * sizes

    def _size(self, size: Size) -> int:
        return evaluate(size, self._symbols)

    def layers(self, l2_bytes: int) -> list[list[Any]]:
        """Returns the arguments of launches that share their activations, and whose weights add up to twice the L2."""
        args = self.args
        inputs = {buffer.name: i for i, buffer in enumerate(self._region.inputs) if buffer.name in self._stored}
        sides = ([product.operands[side] for product in self._region.products] for side in range(2))
        left, right = ({inputs[name] for name in loaded(*operands) if name in inputs} for operands in sides)

        def size(tensors: set[int]) -> int:
            return sum(min(_span(args[i]), args[i].numel()) * args[i].itemsize for i in tensors)

        weights = (right | left) if size(left) > size(right) else right  # on the left in `w @ x.T`
        count = min(max(cdiv(2 * l2_bytes, max(size(weights), 1)), _FEWEST_LAYERS), _MOST_LAYERS)
        copies = ([_copy_of(arg) if i in weights else arg for i, arg in enumerate(args)] for _ in range(count - 1))
        return [args, *copies]
