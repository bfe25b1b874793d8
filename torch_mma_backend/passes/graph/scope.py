"""One graph, as the passes see it: its settings, its dataflow and effects, and its tensors in the IR's terms."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import replace

import sympy
import torch
from torch.fx import Graph, Node

from ...compat import shapes
from ...ir import Access, Buffer, DType, IndexMap, Memory, Program, Region, Size, Statistic, Symbol
from ...ir.chains import loaded
from ...ir.program import map_memory
from ...ir.sizes import UNBOUNDED, is_static, normal
from ..settings import Settings
from .dataflow import Dataflow
from .effects import Effects
from .nodes import READ_AS_BYTES, dtype_of, fake
from .views import lineage


class Scope:
    def __init__(self, graph: Graph, settings: Settings) -> None:
        self.graph, self.settings = graph, settings
        self.flow = Dataflow(graph)
        self.symbols = Symbols()
        self.statistics = Statistics()
        self.effects = Effects(self.flow)
        self.piece_counts: dict[Node, Counter[Node]] = {}  # of each `cat` that was asked about, which may be long
        self.tensors: dict[str, Node] = {}  # what `Memory.tensor` names, until a region has names of its own

    def shape(self, node: Node) -> tuple[Size, ...]:
        return self.symbols.shape(node)

    def strides(self, node: Node) -> tuple[Size, ...]:
        return self.symbols.sizes(fake(node).stride())

    def buffer(self, name: str, node: Node, on_host: bool = False) -> Buffer:
        dtype = DType.U8 if fake(node).dtype in READ_AS_BYTES else dtype_of(node)
        assert dtype
        return Buffer(name, dtype, self.shape(node), self.strides(node), on_host)

    def name(self, node: Node, *, by_value: bool = False) -> str:
        """Name a tensor. A kernel may take one both by value and by address, as two arguments."""
        name = f"{node.name}.value" if by_value else node.name
        self.tensors[name] = node
        return name

    def memory(self, node: Node, index_map: IndexMap) -> Memory:
        """Return how to read a node. A view is read through its base, so that views of one tensor are one argument."""
        base = self._base(node)
        offset = self.symbols.size(fake(node).storage_offset()) - self.symbols.size(fake(base).storage_offset())
        return Memory(self.name(base), Access.of(index_map, self.strides(node), normal(offset)))

    def _base(self, node: Node) -> Node:
        tensor = fake(node)
        unbacked = shapes.unbacked_symbols(tensor)
        base = node
        for source in [view for view in lineage(node)[1:] if isinstance(fake(view), torch.Tensor)]:
            # A data-dependent size must reach us with the tensor that has it.
            if not shapes.share_storage(tensor, fake(source)) or not unbacked <= shapes.unbacked_symbols(fake(source)):
                break
            base = source
        return base


class Statistics:
    """The row statistics that a graph's prologues have asked for. Ops name them here until a region has its own."""

    def __init__(self) -> None:
        self._found: list[Statistic] = []
        self._numbers: dict[Statistic, int] = {}
        # How a reduction's result follows from statistics, by where its rows lie in b and m.
        self.results: dict[tuple[Node, Access], Program] = {}

    def __getitem__(self, number: int) -> Statistic:
        return self._found[number]

    def number(self, statistic: Statistic) -> int:
        """Number a statistic. Equal ones have one number, so the operands of Q, K and V are equal too."""
        if statistic not in self._numbers:
            self._numbers[statistic] = len(self._found)
            self._found.append(statistic)
        return self._numbers[statistic]

    def used_by(self, programs: Iterable[Program]) -> list[int]:
        """Return the statistics that the programs read, and those that these read, each after what it needs."""
        direct = {op.index or 0 for program in programs for op in program if op.kind == "statistic"}
        return sorted({*direct, *self.used_by(self[number].program for number in direct)}) if direct else []

    def programs_of(self, programs: Iterable[Program]) -> list[Program]:
        """Return the programs, followed by those of the statistics that they need."""
        programs = list(programs)
        return programs + [self[number].program for number in self.used_by(programs)]

    def tensors(self, programs: Iterable[Program]) -> list[str]:
        """Return the names of all that the programs and their statistics read."""
        return loaded(*self.programs_of(programs))

    def numbered_in(self, region: Region, rename: Callable[[Memory], Memory]) -> Region:
        """Give the region the statistics that it reads as its own. `rename` gives their tensors the region's names."""
        used = self.used_by(region.programs)

        def renumber(program: Program) -> Program:
            return tuple(
                replace(op, index=used.index(op.index or 0)) if op.kind == "statistic" else op for op in program
            )

        own = (replace(self[number], program=renumber(map_memory(self[number].program, rename))) for number in used)
        sections = (
            replace(
                section,
                products=tuple(replace(product, lhs=renumber(product.lhs)) for product in section.products),
                epilogue=renumber(section.epilogue),
            )
            for section in region.sections
        )
        return replace(region, sections=tuple(sections), statistics=tuple(own))


class Symbols:
    """Converts the symbolic sizes of one graph from torch's to ours."""

    def __init__(self) -> None:
        self._known: dict[sympy.Expr, Size] = {}
        self._derived = 0

    def size(self, size: int | torch.SymInt) -> Size:
        return size if isinstance(size, int) else self._convert(shapes.expression(size), size)

    def sizes(self, sizes: Iterable[int | torch.SymInt]) -> tuple[Size, ...]:
        return tuple(map(self.size, sizes))

    def shape(self, node: Node) -> tuple[Size, ...]:
        return self.sizes(fake(node).shape)

    def _convert(self, term: sympy.Expr, whole: torch.SymInt) -> Size:
        if term.is_Integer:
            return int(term)
        if term not in self._known:
            is_power = term.is_Pow and term.exp.is_Integer and term.exp > 0
            if (term.is_Add or term.is_Mul or is_power) and all(arg.is_integer for arg in term.args):
                self._known[term] = normal(term.func(*(self._convert(arg, whole) for arg in term.args)))
            else:
                self._known[term] = self._symbol(term, whole)
        return self._known[term]

    def _symbol(self, term: sympy.Expr, whole: torch.SymInt) -> Symbol:
        name = term.name if term.is_Symbol else f"d{self._derived}"
        self._derived += not term.is_Symbol
        low, high = shapes.proven_range(whole, term)
        low, high = -UNBOUNDED if low is None else low, UNBOUNDED if high is None else min(high, UNBOUNDED)
        return Symbol(name, low, high, shapes.proven_divisor(whole, term), sympy.srepr(term), str(term))


def graph_expression(size: Size) -> Size:
    """Convert a size of ours back to the graph's expression, as the inverse of `Symbols.size`."""
    if is_static(size):
        return size
    return size.xreplace({symbol: shapes.parse(symbol.origin) for symbol in size.free_symbols})
