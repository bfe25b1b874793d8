"""Stand-ins for a launch's tensors, so that autotuning touches neither the user's nor torch's random state."""

import zlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..ir.dtype import DType
from ..ir.program import Program, loads
from ..ir.region import Buffer, Region
from ..ir.sizes import Size, cdiv, evaluate
from .roles import roles_of

_TERMS = 128  # that are not zero, in a sum over K. Such a sum of small whole numbers is exact in bf16.
_DEEP_TERMS = 3  # in a chain's later layers, whose values would otherwise grow too fast
_DENSEST = 0.75
_UNWRITTEN = 85  # what an output holds before a launch, so that a missing or a stray store shows
_UNIT_EXPONENT = 127  # a byte that is an MX scale of 1
_CHUNK = 2**22
_FEWEST_LAYERS = 3
_MOST_LAYERS = 256  # their weights still come from memory, since the clock clears L2 before the first


class Values(Enum):
    """What the tensors hold, but for those that make indices."""

    WHOLE = auto()  # small whole numbers, and sparse signs on the right, whose sums are the same in any order
    SMALL = auto()  # those with a small operand, for a result that would overflow or saturate
    POSITIVE = auto()  # those with no signs, for a logarithm or a root
    CALLED = auto()  # a copy of the call's own
    NORMAL = auto()  # for timing, since a GPU runs faster on zeros


class Indices(Enum):
    """What the tensors hold that make indices."""

    CALLED = auto()
    COUNTING = auto()  # 0, 1, 2 and so on, so that no two stores meet
    ONES = auto()  # as `lengths - 1` needs
    ZEROS = auto()


_SHRUNK = {Values.SMALL: 2.0**-6, Values.POSITIVE: 2.0**-6}


def _span(tensor: Tensor) -> int:
    return 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))


def _flat_like(tensor: Tensor) -> Tensor:
    """Memory for the tensor's layout, as far past a multiple of 16 bytes as its own."""
    skew = tensor.data_ptr() % 16 // tensor.itemsize
    return torch.empty(skew + _span(tensor), dtype=tensor.dtype, device=tensor.device)[skew:]


def _copy_of(tensor: Tensor) -> Tensor:
    flat = _flat_like(tensor)
    return flat.copy_(tensor.as_strided(flat.shape, (1,))).as_strided(tensor.shape, tensor.stride())


@dataclass(frozen=True)
class _Stored:
    """A tensor's memory, and that of the call's own."""

    buffer: Buffer
    flat: Tensor
    theirs: Tensor

    def copy_theirs(self) -> None:
        self.flat.copy_(self.theirs)

    @property
    def has_values(self) -> bool:
        """Zeros are what a warm-up passes."""
        return bool(self.theirs.view(torch.uint8).any())

    def draw(self, values: Callable[[Tensor, int], Tensor]) -> None:
        """`values` takes uniform numbers in [0, 1), which are the same each time, and the offset of the first."""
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
    """`args` has the layouts and alignments of the launch's own. Scalars on the host and sizes keep their values."""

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
        return [name for name in self._roles.padded - self._roles.indices.keys() if name in self._stored]

    def index_choices(self) -> list[Indices]:
        """The most realistic first."""
        tensors = [self._stored[name] for name in self._roles.indices if name in self._stored]
        if not tensors:
            return [Indices.CALLED]
        made_up = [Indices.COUNTING, Indices.ONES, Indices.ZEROS]
        is_real = any(tensor.has_values for tensor in tensors)
        return [Indices.CALLED, *made_up] if is_real else made_up

    def fill(self, values: Values, indices: Indices = Indices.CALLED) -> None:
        self._filling = values, indices
        for name in self._stored:
            self._fill(name)

    def clear_outputs(self) -> None:
        """Put back what they held after `fill`."""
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
        elif name in self._roles.indices:
            self._fill_indices(stored, indices)
        elif values is Values.CALLED:
            stored.copy_theirs()
        elif not buffer.dtype.is_float:
            self._fill_integers(stored, values)
        elif values is Values.NORMAL:
            stored.draw(lambda uniform, _: torch.special.ndtri(uniform.clamp(min=2**-24)))
        else:
            self._fill_floats(stored, values)

    def _fill_groups(self, stored: _Stored, total: int) -> None:
        """The call's own groups, if they are valid and not all empty, and else groups of equal size."""
        ends = stored.theirs.tolist()
        if not (ends == sorted(ends) and ends[0] >= 0 and 0 < ends[-1] <= total):
            ends = [(i + 1) * total // len(ends) for i in range(len(ends))]
        stored.flat.copy_(torch.tensor(ends, device="cpu"))

    def _fill_indices(self, stored: _Stored, indices: Indices) -> None:
        name = stored.buffer.name
        if indices is Indices.CALLED:
            stored.copy_theirs()
        elif indices is not Indices.COUNTING:
            stored.flat.fill_(int(indices is Indices.ONES))
        elif name in self._roles.right and not stored.buffer.dtype.is_float:  # codes that index a table, as in NF4
            self._fill_integers(stored, Values.WHOLE)
        else:
            size = max(min(self._size(dim.size) for dim in self._roles.indices[name]), 1)
            stored.draw(lambda uniform, first: _offsets(uniform, first) % size)

    def _fill_integers(self, stored: _Stored, values: Values) -> None:
        """Codes are random. Zero points, exponents, masks and lengths mean more with the call's own values."""
        name = stored.buffer.name
        dtype = stored.buffer.dtype
        are_codes = name in self._roles.left or name in self._roles.right
        if not are_codes and stored.has_values:
            stored.copy_theirs()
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
            density = (_DEEP_TERMS if name in roles.deep else _TERMS) / max(self._size(roles.right[name]), 1)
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
        """The arguments of launches that share their activations, and whose weights together are twice the L2."""
        region, args = self._region, self.args
        inputs = {each.name: i for i, each in enumerate(region.inputs) if not each.on_host and args[i].numel()}

        def read_by(programs: Iterable[Program]) -> set[int]:
            return {inputs[memory.tensor] for each in programs for _, memory in loads(each) if memory.tensor in inputs}

        def size(tensors: set[int]) -> int:
            return sum(min(_span(args[i]), args[i].numel()) * args[i].itemsize for i in tensors)

        left, right = read_by(each.lhs for each in region.products), read_by(each.rhs for each in region.products)
        weights = (right | left) if size(left) > size(right) else right  # on the left in `w @ x.T`
        count = min(max(cdiv(2 * l2_bytes, max(size(weights), 1)), _FEWEST_LAYERS), _MOST_LAYERS)
        copies = ([_copy_of(arg) if i in weights else arg for i, arg in enumerate(args)] for _ in range(count - 1))
        return [args, *copies]
