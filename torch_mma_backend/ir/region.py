"""A fused region: everything that one call computes. Under some schedules, such as split-K, that is several kernels."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from functools import cached_property

from .dtype import DType
from .program import Combine, Memory, Op, Program, Reduction, loads, map_memory
from .sizes import Size, Symbol, normal, prod, symbols_of


@dataclass(frozen=True)
class Buffer:
    name: str
    dtype: DType
    shape: tuple[Size, ...]
    strides: tuple[Size, ...]
    on_host: bool = False  # a 0-d CPU tensor, passed by value
    mutated: bool = False  # an output that the caller owns, as a KV cache: it may be read, and is written in part

    @staticmethod
    def dense(name: str, dtype: DType, *shape: Size) -> "Buffer":
        return Buffer(name, dtype, shape, tuple(prod(shape[i + 1 :]) for i in range(len(shape))))

    @property
    def span(self) -> Size:
        """How many elements its storage must have."""
        return normal(1 + sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True)))


@dataclass(frozen=True)
class Product:
    """`accumulator += lhs @ rhs`. An operand is the last value of its program."""

    lhs: Program
    rhs: Program
    k: Size
    accumulator: int = 0
    scales: tuple[Program, ...] = ()  # of each operand's runs along K, where the region's types have a scaling

    @property
    def operands(self) -> tuple[Program, Program]:
        return self.lhs, self.rhs

    @property
    def programs(self) -> tuple[Program, ...]:
        return *self.operands, *self.scales

    def map_memory(self, change: Callable[[Memory], Memory]) -> "Product":
        lhs, rhs, *scales = (map_memory(program, change) for program in self.programs)
        return replace(self, lhs=lhs, rhs=rhs, scales=tuple(scales))


def plain(operand: Program) -> Memory | None:
    """Returns the memory of an operand that is one load and nothing else."""
    return operand[0].memory if len(operand) == 1 and operand[0].kind == "load" else None


@dataclass(frozen=True)
class Store:
    value: int
    memory: Memory
    index: int | None = None  # the value that says where along `memory.gather`

    @property
    def values(self) -> tuple[int, ...]:
        return (self.value,) if self.index is None else (self.value, self.index)

    def renumbered(self, values: Sequence[int] | Mapping[int, int]) -> "Store":
        return Store(values[self.value], self.memory, None if self.index is None else values[self.index])


@dataclass(frozen=True)
class Statistic:
    """One number for each row: the last value of `program`, reduced over all of k.

    RMSNorm has one, the sum of squares. The op "statistic" reads it, in an operand, an epilogue or a later statistic.
    """

    program: Program
    reduction: Reduction


@dataclass(frozen=True)
class Section:
    """Products of one width, and the epilogue that combines them. Q, K and V are three sections."""

    n: Size
    products: tuple[Product, ...]
    epilogue: Program
    stores: tuple[Store, ...]

    @property
    def accumulators(self) -> int:
        return len({product.accumulator for product in self.products})

    @property
    def accumulator_values(self) -> dict[int, int]:
        """For each accumulator that the epilogue uses, the value that stands for it."""
        return {op.index or 0: i for i, op in enumerate(self.epilogue) if op.kind == "product"}

    @property
    def programs(self) -> list[Program]:
        return [*(program for product in self.products for program in product.programs), self.epilogue]

    def loops(self) -> list[list[Product]]:
        """Groups the products by K loop. Those with the same left operand load it once."""
        loops: dict[tuple[Program, Size], list[Product]] = {}
        for product in self.products:
            loops.setdefault((product.lhs, product.k), []).append(product)
        return list(loops.values())

    def map_memory(self, change: Callable[[Memory], Memory]) -> "Section":
        products = (product.map_memory(change) for product in self.products)
        stores = (replace(store, memory=change(store.memory)) for store in self.stores)
        return Section(self.n, tuple(products), map_memory(self.epilogue, change), tuple(stores))


@dataclass(frozen=True)
class Groups:
    """The groups of a mixture of experts. The tensor `ends` says where each one ends along `axis`."""

    ends: str
    count: int
    axis: str  # "m", or "k" in a weight gradient


class Scaling(StrEnum):
    BLOCK = "block"  # an f32 scale for each 128 of K
    MX = "mx"  # a power of two, as one byte, for each 32
    NVFP4 = "nvfp4"  # an e4m3 scale for each 16

    @property
    def block_size(self) -> int:
        return {Scaling.BLOCK: 128, Scaling.MX: 32, Scaling.NVFP4: 16}[self]

    @property
    def dtype(self) -> DType:
        """The type of a scale, as a kernel loads it."""
        return {Scaling.BLOCK: DType.F32, Scaling.MX: DType.U8, Scaling.NVFP4: DType.E4M3}[self]


MICROSCALED = (Scaling.MX, Scaling.NVFP4)  # which `tl.dot_scaled` multiplies


class Follows(StrEnum):
    """Which of torch's precision switches decide a product's types, at each call."""

    MATMULS = "matmuls"
    CONVOLUTIONS = "convolutions"
    FORWARD_PASS = "forward pass"  # both passes compute it, as the switches stood for the first


@dataclass(frozen=True)
class Types:
    lhs: DType  # TF32 where torch allows it
    rhs: DType
    accumulator: DType  # as requested; planning may widen it
    result: DType
    fast_accumulation: bool = False  # fp8 partial sums may stay in the instruction's shorter format
    scaling: Scaling | None = None
    as_bf16: bool = False  # f16 operands are multiplied as bf16, since the f16 instruction would flush subnormals
    follows: Follows | None = None  # None where no switch bears on these types, unless both passes compute it

    @property
    def per_element(self) -> int:
        """How many of an operand's values along K share one stored element."""
        return 2 if self.lhs is DType.E2M1 else 1


@dataclass(frozen=True)
class Region:
    """All that one call computes. `printing.format_region` shows one, and `verify.verify_region` checks one.

    Sections that share their rows are a horizontal fusion, as Q, K and V are. With `intermediates` the region is a
    chain, or back-to-back GEMM: its sections run in order, and later ones load what earlier ones stored. A chain
    with a softmax between its two products is attention, which `attention.py` describes.
    """

    batch: Size
    m: Size
    types: Types
    sections: tuple[Section, ...]
    inputs: tuple[Buffer, ...]
    outputs: tuple[Buffer, ...]
    groups: Groups | None = None
    statistics: tuple[Statistic, ...] = ()
    intermediates: tuple[Buffer, ...] = ()  # those that are not outputs as well never reach memory
    from_sdpa: bool = False  # it is attention for which the program called `scaled_dot_product_attention`

    @property
    def is_chain(self) -> bool:
        return bool(self.intermediates)

    @property
    def layer_widths(self) -> list[int]:
        """The columns of each of a chain's layers. Attention has no layers, and nor has any other region."""
        return [section.n for section in self.sections] if self.is_chain and not self.softmax else []

    @cached_property
    def passed_on(self) -> frozenset[str]:
        """The tensors that a chain reads from registers."""
        return frozenset(buffer.name for buffer in self.intermediates)

    @cached_property
    def on_chip(self) -> frozenset[str]:
        """The tensors that a chain never writes."""
        return self.passed_on - {buffer.name for buffer in self.outputs}

    @property
    def products(self) -> list[Product]:
        return [product for section in self.sections for product in section.products]

    @property
    def n(self) -> Size:
        """The columns of all its sections together, or for a chain those of its last section."""
        return self.sections[-1].n if self.is_chain else sum(section.n for section in self.sections)

    @property
    def k(self) -> Size:
        return self.products[0].k

    @property
    def keys(self) -> Size:
        """How many keys attention has. Any other region has none."""
        return self.sections[0].n if self.softmax else 0

    @property
    def flops(self) -> Size:
        batch = 1 if self.groups else self.batch  # groups along K are the batch, and share K out between them
        return normal(2 * batch * self.m * sum(s.n * product.k for s in self.sections for product in s.products))

    @property
    def buffers(self) -> tuple[Buffer, ...]:
        return self.inputs + self.outputs

    def buffer(self, name: str) -> Buffer:
        return next(buffer for buffer in (*self.buffers, *self.intermediates) if buffer.name == name)

    @property
    def programs(self) -> list[Program]:
        of_sections = (program for section in self.sections for program in section.programs)
        return [*(statistic.program for statistic in self.statistics), *of_sections]

    def map_tensors(self, buffer: Callable[[Buffer], Buffer], memory: Callable[[Memory], Memory]) -> "Region":
        """Returns the region with one change made to every buffer, and another to every load and store."""
        return replace(
            self,
            sections=tuple(section.map_memory(memory) for section in self.sections),
            statistics=tuple(Statistic(map_memory(old.program, memory), old.reduction) for old in self.statistics),
            inputs=tuple(map(buffer, self.inputs)),
            outputs=tuple(map(buffer, self.outputs)),
            intermediates=tuple(map(buffer, self.intermediates)),
        )

    def ops(self) -> Iterator[Op]:
        return (op for program in self.programs for op in program)

    def memories(self) -> Iterator[Memory]:
        loaded = [memory for program in self.programs for _, memory in loads(program)]
        stored = [store.memory for section in self.sections for store in section.stores]
        return (memory for memory in (*loaded, *stored) if memory.tensor not in self.on_chip)

    @cached_property
    def sums_in_main_loop(self) -> bool:
        """Whether its statistics are summed beside the dots: they are sums over K, which only epilogues wait for."""
        if not self.statistics or self.is_chain or self.groups or self.types.scaling:
            return False
        if any(len(part.loops()) != 1 or part.accumulators != len(part.products) for part in self.sections):
            return False
        if any(plain(product.lhs) for product in self.products):
            return False  # TMA may load it, past the registers
        early = [statistic.program for statistic in self.statistics]
        early += (program for product in self.products for program in product.programs)
        if any(op.kind == "statistic" for program in early for op in program):
            return False
        over_k = (Reduction(Combine.SUM, "k", product.k) for product in self.products)
        return len({*over_k, *(statistic.reduction for statistic in self.statistics)}) == 1

    @cached_property
    def carried(self) -> Reduction | None:
        """The reduction that spans tiles and is stored, if any. Its region has a single section, and no other store."""
        stored = (op.reduction for op in self.ops() if op.kind != "softmax")
        return next((reduction for reduction in stored if reduction and reduction.extent is None), None)

    @cached_property
    def softmax(self) -> Op | None:
        """The softmax between its two products, if the region is attention."""
        return next((op for op in self.ops() if op.kind == "softmax"), None)

    def tile_multiple(self, axis: str) -> int:
        """Returns what a tile's side must be a multiple of, to hold whole packed tiles and whole runs of reductions."""
        runs = (op.reduction.extent or 1 for op in self.ops() if op.reduction and op.reduction.axis == axis)
        return max([self.packed_extent(axis), *runs])

    def packed_extent(self, axis: str) -> int:
        """Returns what a tile's side must be a multiple of, to hold whole packed tiles."""
        return max((memory.tiles.extent(axis) for memory in self.memories() if memory.tiles), default=1)

    @property
    def extents(self) -> list[Size]:
        depths = [product.k for product in self.products] + [stat.reduction.extent for stat in self.statistics]
        return [self.batch, self.m, *(section.n for section in self.sections), *depths]

    @cached_property
    def index_symbols(self) -> tuple[Symbol, ...]:
        """The symbols in sizes, strides and offsets."""
        memories = [*self.memories(), *(op.memory for op in self.ops() if op.memory)]
        return symbols_of(self.extents + [size for memory in memories for size in memory.sizes])

    @property
    def scalars(self) -> list[Size]:
        """The symbolic sizes that programs compute with, as in `y / m`. These are "size" ops, not "scalar" ops."""
        return list(dict.fromkeys(op.size for op in self.ops() if op.kind == "size"))

    @cached_property
    def symbols(self) -> tuple[Symbol, ...]:
        """The symbols whose values a launch passes after the tensors."""
        return symbols_of([*self.index_symbols, *self.scalars])

    @property
    def example_symbols(self) -> tuple[Symbol, ...]:
        """The symbols whose values it takes to make tensors for a launch."""
        return symbols_of([*self.symbols, *(size for b in self.buffers for size in (*b.shape, *b.strides))])
