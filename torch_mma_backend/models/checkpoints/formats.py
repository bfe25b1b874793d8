"""The layouts in which quantised weights ship, each with the plain PyTorch that unpacks it to an [N, K] weight.

The compiler knows none of them. Every tensor may have more dimensions in front, as a stack of experts has.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from ...runtime.reference import E2M1_VALUES

WHOLE = -1  # as the size of a group or of a block, it spans the dimension
FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
TABLES = ("table", "scale_table")  # the roles of which a stack of experts has only one tensor

Block = tuple[int, int]  # the rows and the columns that share a scale
Zeros = Literal["packed", "plain"] | None
# How GPTQ's first format took 1 off its zero points. They differ only for a zero point of 0, which wraps round within
# its "field", but in a subtraction from the whole "word" also borrows from its neighbour.
LessOne = Literal["field", "word"] | None

_WORDS = (torch.int32,)
_INDICES = (torch.int32, torch.int64)


class Stored(NamedTuple):
    """A tensor of a checkpoint. `name` follows its module's name, and `{}` in it is the wide weight's own name."""

    name: str
    shape: tuple[int, ...]
    dtypes: tuple[torch.dtype, ...]  # the usual one is first; with none, any type is read as bytes

    def usual_dtype(self, wide: torch.dtype) -> torch.dtype:
        """Returns the type that the tensor would have in a checkpoint of a model in this type."""
        return wide if self.dtypes == FLOATS else next(iter(self.dtypes), torch.uint8)


class Format(ABC):
    @property
    @abstractmethod
    def label(self) -> str:
        """The name that a report gives the format."""

    @abstractmethod
    def stored(self, n: int, k: int) -> dict[str, Stored]:
        """Returns the tensors that a checkpoint holds for one weight, by their roles."""

    def constants(self) -> dict[str, Tensor]:
        """Returns the other tensors that `unpack` reads."""
        return {}

    @abstractmethod
    def unpack(self, tensors: dict[str, Tensor], n: int, k: int, dtype: torch.dtype) -> Tensor:
        """Returns the wide weight. Where `dtype` can't hold the scales, it is computed in f32 and then rounded."""


@dataclass(frozen=True)
class Gptq(Format):
    """Codes lie side by side along K, in words of [K, N]. With act-order, `g_idx` gives each row of K its group."""

    bits: int = 4
    group: int = 128
    less_one: LessOne = "field"
    act_order: bool = False

    @property
    def label(self) -> str:
        return "gptq-act-order" if self.act_order else "gptq"

    def stored(self, n: int, k: int) -> dict[str, Stored]:
        groups = _count(k, self.group)
        return {
            "codes": Stored("qweight", (_count(k * self.bits, 32), n), _WORDS),
            "zeros": Stored("qzeros", (groups, _count(n * self.bits, 32)), _WORDS),
            "scales": Stored("scales", (groups, n), FLOATS),
            **({"g_idx": Stored("g_idx", (k,), _INDICES)} if self.act_order else {}),
        }

    def unpack(self, tensors: dict[str, Tensor], n: int, k: int, dtype: torch.dtype) -> Tensor:
        words = tensors["zeros"]
        if self.less_one == "word":
            words = words + 0xFFFFFFFF // (2**self.bits - 1)  # a 1 in each field, such as 0x11111111
        zeros = fields(words, self.bits, n)
        if self.less_one == "field":
            zeros = (zeros + 1) & (2**self.bits - 1)
        codes = fields(tensors["codes"].mT, self.bits, k)
        return _scaled(codes, tensors["scales"].mT, (1, self.group), dtype, zeros.mT, tensors.get("g_idx"))


@dataclass(frozen=True)
class Awq(Format):
    """4-bit codes lie side by side along N, in words of [K, N]. This is the version that AWQ calls GEMM."""

    group: int = 128

    @property
    def label(self) -> str:
        return "awq"

    def stored(self, n: int, k: int) -> dict[str, Stored]:
        return Gptq(4, self.group).stored(n, k) | {"codes": Stored("qweight", (k, _count(n, 8)), _WORDS)}

    def unpack(self, tensors: dict[str, Tensor], n: int, k: int, dtype: torch.dtype) -> Tensor:
        codes, zeros = (fields(tensors[role], 4, n, interleaved=True).mT for role in ("codes", "zeros"))
        return _scaled(codes, tensors["scales"].mT, (1, self.group), dtype, zeros)


@dataclass(frozen=True)
class PackedIntegers(Format):
    """compressed-tensors' codes lie along K in words of [N, K], with half their range added to make them unsigned.

    Its zero points are packed likewise along N, or are plain int8.
    """

    bits: int = 4
    block: Block = (1, 128)
    zeros: Zeros = None
    act_order: bool = False

    @property
    def label(self) -> str:
        return "compressed-tensors"

    def stored(self, n: int, k: int) -> dict[str, Stored]:
        rows, groups = _grid(n, k, self.block)
        found = {
            "codes": Stored("{}_packed", (n, _count(k * self.bits, 32)), _WORDS),
            "scales": Stored("{}_scale", (rows, groups), FLOATS),
        }
        if self.zeros == "packed":
            found["zeros"] = Stored("{}_zero_point", (_count(rows * self.bits, 32), groups), _WORDS)
        elif self.zeros == "plain":
            found["zeros"] = Stored("{}_zero_point", (rows, groups), (torch.int8,))
        if self.act_order:
            found["g_idx"] = Stored("{}_g_idx", (k,), _INDICES)
        return found

    def unpack(self, tensors: dict[str, Tensor], n: int, k: int, dtype: torch.dtype) -> Tensor:
        codes = fields(tensors["codes"], self.bits, k)
        zeros = tensors.get("zeros")
        if self.zeros == "packed":
            zeros = fields(tensors["zeros"].mT, self.bits, tensors["scales"].shape[-2]).mT
        else:
            codes = codes - 2 ** (self.bits - 1)
        return _scaled(codes, tensors["scales"], self.block, dtype, zeros, tensors.get("g_idx"))


@dataclass(frozen=True)
class Bytes(Format):
    """Each weight is an int8 or an fp8, with a scale for the tensor, a channel, a group or a block."""

    code: torch.dtype
    block: Block
    scale_name: str = "{}_scale"
    has_zeros: bool = False
    act_order: bool = False

    @property
    def label(self) -> str:
        return "fp8" if self.code.is_floating_point else "int8"

    def stored(self, n: int, k: int) -> dict[str, Stored]:
        grid = _grid(n, k, self.block)
        return {
            "codes": Stored("{}", (n, k), (self.code,)),
            "scales": Stored(self.scale_name, grid, (torch.float32, *FLOATS[:2], torch.uint8, torch.float8_e8m0fnu)),
            **({"zeros": Stored("{}_zero_point", grid, (self.code,))} if self.has_zeros else {}),
            **({"g_idx": Stored("{}_g_idx", (k,), _INDICES)} if self.act_order else {}),
        }

    def unpack(self, tensors: dict[str, Tensor], n: int, k: int, dtype: torch.dtype) -> Tensor:
        scales = tensors["scales"]
        if scales.dtype.itemsize == 1:  # an exponent
            scales = scales.view(torch.float8_e8m0fnu).float()
        zeros = tensors["zeros"].to(dtype) if self.has_zeros else None
        return _scaled(tensors["codes"].to(dtype), scales, self.block, dtype, zeros, tensors.get("g_idx"))


@dataclass(frozen=True)
class Nvfp4(Format):
    """Each 16 e2m1 codes have an e4m3 scale, which is divided by one scale for the tensor."""

    @property
    def label(self) -> str:
        return "nvfp4"

    def stored(self, n: int, k: int) -> dict[str, Stored]:
        return {
            "codes": Stored("{}_packed", (n, k // 2), (torch.uint8,)),
            "scales": Stored("{}_scale", (n, _count(k, 16)), (torch.float8_e4m3fn, *FLOATS)),
            "global_scale": Stored("{}_global_scale", (1, 1), (torch.float32, *FLOATS[:2])),
        }

    def constants(self) -> dict[str, Tensor]:
        return {"table": torch.tensor(E2M1_VALUES, dtype=torch.bfloat16, device="cpu")}

    def unpack(self, tensors: dict[str, Tensor], n: int, k: int, dtype: torch.dtype) -> Tensor:
        values = tensors["table"][nibbles(tensors["codes"]).flatten(-2).int()]
        return _scaled(values, tensors["scales"].float() / tensors["global_scale"], (1, 16), dtype)


@dataclass(frozen=True)
class Mxfp4(Format):
    """Each 32 e2m1 codes have an exponent. gpt-oss gives such a block a dimension of its own."""

    in_blocks: bool = True

    @property
    def label(self) -> str:
        return "mxfp4"

    def stored(self, n: int, k: int) -> dict[str, Stored]:
        groups = _count(k, 32)
        names = ("{}_blocks", "{}_scales") if self.in_blocks else ("{}_packed", "{}_scale")
        return {
            "codes": Stored(names[0], (n, groups, 16) if self.in_blocks else (n, groups * 16), (torch.uint8,)),
            "exponents": Stored(names[1], (n, groups), (torch.uint8,)),
        }

    def constants(self) -> dict[str, Tensor]:
        return Nvfp4().constants()

    def unpack(self, tensors: dict[str, Tensor], n: int, k: int, dtype: torch.dtype) -> Tensor:
        blocks = tensors["codes"] if self.in_blocks else tensors["codes"].unflatten(-1, (-1, 16))
        values = tensors["table"][nibbles(blocks).flatten(-2).int()].to(dtype)
        return _first(torch.ldexp(values, tensors["exponents"].int()[..., None] - 127).flatten(-2), k)


@dataclass(frozen=True)
class Bitsandbytes(Format):
    """Codes index a table of 16, and each block of the flattened weight has a scale.

    With double quantisation the scales are codes too, with their own table, their own scales and an offset.
    """

    kind: str = "nf4"
    block: int = 64
    scale_block: int | None = None
    offset: float = field(default=0.0, compare=False)

    @property
    def label(self) -> str:
        return self.kind

    def stored(self, n: int, k: int) -> dict[str, Stored]:
        blocks = _count(n * k, self.block)
        found = {
            "codes": Stored("{}", (_count(n * k, 2),), ()),
            "scales": Stored("{}.absmax", (blocks,), (torch.uint8 if self.scale_block else torch.float32,)),
            "table": Stored("{}.quant_map", (16,), (torch.float32,)),
        }
        if self.scale_block:
            found["outer_scales"] = Stored("{}.nested_absmax", (_count(blocks, self.scale_block),), (torch.float32,))
            found["scale_table"] = Stored("{}.nested_quant_map", (256,), (torch.float32,))
        return found

    def constants(self) -> dict[str, Tensor]:
        return {"offset": torch.tensor([self.offset], dtype=torch.float32, device="cpu")} if self.scale_block else {}

    def unpack(self, tensors: dict[str, Tensor], n: int, k: int, dtype: torch.dtype) -> Tensor:
        scales = tensors["scales"]
        if self.scale_block:
            outer = _repeated(tensors["outer_scales"], self.scale_block, scales.shape[-1])
            scales = tensors["scale_table"][scales.int()] * outer + tensors["offset"]
        codes = _first(nibbles(tensors["codes"], high_first=True).flatten(-2), n * k)
        run = math.gcd(n * k, self.block)
        scales = _repeated(scales, self.block // run, n * k // run)
        weight = tensors["table"][codes.int()].unflatten(-1, (-1, run)) * scales[..., None]
        return weight.flatten(-2).unflatten(-1, (n, k)).to(dtype)


def is_same_shape(one: tuple[int, ...], other: tuple[int, ...]) -> bool:
    """Compares shapes but for their dimensions of 1, which some libraries store and others don't."""
    return [size for size in one if size != 1] == [size for size in other if size != 1]


def nibbles(packed: Tensor, high_first: bool = False) -> Tensor:
    """Returns the two codes of each byte, along a new last dimension."""
    return torch.stack((packed >> 4, packed & 15) if high_first else (packed & 15, packed >> 4), -1)


def fields(words: Tensor, bits: int, count: int, *, interleaved: bool = False) -> Tensor:
    """Returns the first `count` codes in the int32 words of the last dimension, from their lowest bits up."""
    mask = 2**bits - 1
    if 32 % bits:  # a code may begin in one word and end in the next
        start = torch.arange(count, device=words.device) * bits
        low = words[..., start // 32].long() & 0xFFFFFFFF
        high = words[..., (start + bits - 1) // 32].long() << 32
        return ((low | high) >> start % 32).int() & mask
    order = torch.arange(32 // bits, dtype=torch.int32, device=words.device)
    if interleaved:
        order = order // 2 + order % 2 * 4  # 0 4 1 5 2 6 3 7
    return _first((words[..., None] >> order * bits & mask).flatten(-2), count)


def _scaled(
    codes: Tensor,
    scales: Tensor,
    block: Block,
    dtype: torch.dtype,
    zeros: Tensor | None = None,
    g_idx: Tensor | None = None,
) -> Tensor:
    """Returns `(codes - zeros) * scales`, where a block of codes shares one zero point and one scale."""
    n, k = codes.shape[-2:]
    rows, group = block
    group = k if group == WHOLE else group
    run = math.gcd(k, group)  # of codes that surely share a scale, though the last group may be short

    def spread(values: Tensor) -> Tensor:
        if rows not in (1, WHOLE):
            values = _repeated(values.mT, rows, n).mT
        if g_idx is not None:
            return values.gather(-1, g_idx.long()[..., None, :].expand(*values.shape[:-1], k))
        return _repeated(values, group // run, k // run)[..., None]

    if g_idx is None:
        codes = codes.unflatten(-1, (-1, run))
    if zeros is not None:
        codes = codes - spread(zeros)
    exact = dtype if scales.dtype == dtype else torch.promote_types(dtype, torch.float32)
    weight = (codes.to(exact) * spread(scales).to(exact)).to(dtype)
    return weight.flatten(-2) if g_idx is None else weight


def _repeated(values: Tensor, times: int, count: int) -> Tensor:
    """Repeats each element along the last dimension, until there are `count`."""
    return values if times == 1 else _first(values[..., None].expand(*values.shape, times).flatten(-2), count)


def _first(values: Tensor, count: int) -> Tensor:
    return values if values.shape[-1] == count else values[..., :count]


def _grid(n: int, k: int, block: Block) -> tuple[int, int]:
    return _count(n, block[0]), _count(k, block[1])


def _count(size: int, group: int) -> int:
    """Counts the groups in a dimension, of which the last may be short."""
    return 1 if group == WHOLE else -(-size // group)
