"""Reads attention's scores, and all that is computed from them, as a program of one element.

It starts from a result and works backwards, so no view or spelling of a product matters. A mask or a bias is computed
from its positions even if every layer shares it: it is then never stored, and the kernel can tell which tiles to skip.
"""

from collections.abc import Callable, Mapping, Set
from dataclasses import replace
from functools import partial, reduce

from torch.fx import Node

from ...errors import Cause, Refusal
from ...ir import Access, Builder, Combine, DType, IndexedDim, Memory, Op, Reduction, Size
from ...ir.indexing import spread
from ...ir.program import needed
from ...ir.sizes import bounds, is_static, normal, prod
from ..fuse.reader import Reader
from ..fuse.reductions import aten_reduction, name_of
from ..fuse.translate import SOURCES, Translation, can_translate, compute_type
from ..graph.coordinates import (
    Coordinates,
    Element,
    broadcast_to,
    coordinates_of,
    counted,
    indexed_by,
    is_within,
    offset_of,
    source_element,
    start_of_cut,
    unpadded,
)
from ..graph.nodes import (
    argument,
    aten_name,
    dim_of,
    dtype_of,
    fake,
    is_asked_rounding,
    is_input,
    known_dtype,
    positional,
    tensor_arguments,
)
from ..graph.scope import Scope
from ..graph.views import SCATTERS, viewed
from .constants import number_in

_MAX_NODES = 48  # computed for one mask or bias, which also bounds how deep the reader recurses
_MAX_TILE_LOADS = 2  # for one mask or bias. Each takes as many registers as the scores.
_COMBINES = {"sum": Combine.SUM, "amax": Combine.MAX, "any": Combine.MAX}

Given = Callable[[Coordinates], int]


class Expressions(Builder):
    """A builder that knows what each value depends on: its axes, "product", and "max" or "sum" after a reduction.

    Unless it `rounds`, whatever follows from the product stays in f32, as it does in a kernel of Inductor's.
    """

    def __init__(self, *, rounds: bool) -> None:
        super().__init__()
        self.rounds = rounds
        self.sources: list[frozenset[str]] = []

    def add(self, op: Op) -> int:
        value = super().add(op)
        if value == len(self.sources):
            own = op.memory.access.axes if op.memory else frozenset()
            found = own.union(*(self.sources[arg] for arg in op.args))
            if op.kind == "product":
                found |= {"product", "b", "m", "n"}
            self.sources.append(found - {"n"} | {op.reduction.combine.value} if op.reduction else found)
        return value

    def cast(self, value: int, dtype: DType) -> int:
        stays_wide = not self.rounds and dtype in (DType.F16, DType.BF16) and "product" in self.sources[value]
        return super().cast(value, DType.F32 if stays_wide else dtype)

    def rounded(self, value: int, dtype: DType) -> int:
        return super().cast(value, dtype)

    def with_mask_rounded(self, total: int, dtype: DType) -> int:
        """Round the scores plus a mask, if that is in f16. Only then does its least number swallow a score."""
        return self.rounded(total, dtype) if dtype is DType.F16 and not self.is_late(total) else self.cast(total, dtype)

    def is_late(self, value: int) -> bool:
        """Whether the value needs a reduction over the keys first."""
        return not self.sources[value].isdisjoint(("max", "sum"))


def load_at(node: Node, coordinates: Coordinates, builder: Builder, anchor: Node, scope: Scope) -> int:
    """Load an element from memory. Raises Refusal if a kernel can't take the tensor."""
    op = _first_element(node, anchor, scope)
    assert op.memory
    access = offset_of(coordinates, scope.strides(node), op.memory.access.offset)
    return builder.add(replace(op, memory=replace(op.memory, access=access)))


def _first_element(node: Node, anchor: Node, scope: Scope) -> Op:
    reader = Reader(scope, Builder(), anchor)
    return reader.builder.ops[reader.load(node, ((),) * fake(node).dim())]


class _TooLarge(Exception):
    """Computing a mask or a bias would pass a limit."""


class ScoreReader:
    """Reads values along b, m and n, where n counts the `key_count` keys, for a kernel that runs where `anchor` is.

    The nodes `inside` follow from the first product, so they must be computed. `given` reads the products themselves.
    """

    def __init__(self, scope: Scope, anchor: Node, key_count: Size, inside: Set[Node] = frozenset()) -> None:
        self.scope = scope
        self.anchor = anchor
        self.key_count = key_count
        self.inside = inside
        self.given: Mapping[Node, Given] = {}
        self.builder = Expressions(rounds=scope.settings.rounds_as_eager)
        self.known: dict[Element, int] = {}
        self.layouts: dict[str, tuple[Size, ...]] = {}  # of the tensors for which the kernel asks for other strides
        self._computed: set[Node] = set()
        self._budget: int | None = None  # the nodes that the mask or bias being read may still have
        self._may_stray = False  # whether coordinates may lie outside their tensor, where the value is not used

    @property
    def operators(self) -> tuple[str, ...]:
        """The names of the operators that were computed, for the report."""
        return tuple(dict.fromkeys(map(name_of, self.scope.flow.in_order(self._computed))))

    def read(self, node: Node, at: Coordinates) -> int:
        if (node, at) not in self.known:
            is_side_input = node not in self.inside and self._budget is None
            self.known[node, at] = self._side_input(node, at) if is_side_input else self._element(node, at)
        return self.known[node, at]

    def _side_input(self, node: Node, at: Coordinates) -> int:
        """Compute a mask or a bias, or else load it whole."""
        before = dict(self.known), set(self._computed)
        self._budget = _MAX_NODES
        try:
            value = self._element(node, at)
            if len(self._tile_loads(value)) <= _MAX_TILE_LOADS:
                return value
        except (_TooLarge, Refusal):
            pass
        finally:
            self._budget = None
        self.known, self._computed = before
        while viewed(node) and (element := self._beneath(node, at)):
            node, at = element
        return self._load(node, at)

    def _tile_loads(self, value: int) -> list[Op]:
        ops = (self.builder.ops[i] for i in needed(self.builder.ops, [value]))
        return [op for op in ops if op.kind == "load" and op.memory and op.memory.access.axes >= {"m", "n"}]

    def _element(self, node: Node, at: Coordinates) -> int:
        if node in self.given:
            if self._may_stray:
                raise Refusal(Cause.STRUCTURE, "an assignment moves some of its scores to other places")
            return self.given[node](at)
        if (number := number_in(node)) is not None:
            return self.builder.constant(number, known_dtype(node))
        if element := self._beneath(node, at):
            return self.builder.cast(self.read(*element), known_dtype(node))
        value = self._compute(node, at) if self._may_compute(node) else None
        if value is not None:
            self._computed.add(node)
            return value
        if node in self.inside:
            raise Refusal(Cause.STRUCTURE, f"its scores pass through {name_of(node)}, which the kernel can't follow")
        return self._load(node, at)

    def _beneath(self, node: Node, at: Coordinates) -> Element | None:
        element = source_element(node, at, self.scope.symbols) if self._may_compute(node) else None
        return element if element and dtype_of(element[0]) else None

    def _may_compute(self, node: Node) -> bool:
        if self.scope.flow.producer(node) or dtype_of(node) is None or node.op != "call_function":
            return False
        return aten_name(node) in SOURCES or self.scope.effects.may_move(node, self.anchor, self.inside)

    def _compute(self, node: Node, at: Coordinates) -> int | None:
        if self._budget is not None:
            self._budget -= 1
            if self._budget < 0:
                raise _TooLarge
        name = aten_name(node)
        if name == "constant_pad_nd":
            return self._padding(node, at)
        if name in ("index_put", *SCATTERS) and positional(node)[0] in self.inside:
            return self._assigned_by_mask(node, at) if name == "index_put" else self._assigned_to_slice(node, at)
        if name == "iota" or not can_translate(node):
            if (index := counted(node, at, self.scope.symbols)) is not None:
                return self.position(index, known_dtype(node))
            if node in self.inside:
                return self._reduction(node, at)
            return self._gather(node, at) if name in ("index", "embedding") and not self._may_stray else None
        if name == "convert_element_type" and node not in self.inside and _truncates(node):
            return None  # the last bit of a logarithm decides T5's buckets, so they keep Inductor's arithmetic

        def read(source: Node) -> int:
            return self.read(source, broadcast_to(at, self.scope.shape(source)))

        value = Translation(node, self.scope, self.builder, read).result(())
        if name == "add":
            return self.builder.with_mask_rounded(value, known_dtype(node))
        return self.builder.rounded(value, known_dtype(node)) if is_asked_rounding(node) else value

    def position(self, index: Access, dtype: DType) -> int:
        builder = self.builder
        if is_static(index.offset):
            start = builder.constant(index.offset, dtype)
        else:
            start = builder.cast(builder.add(Op("size", DType.I64, size=index.offset)), dtype)
        if not index.terms:
            return start
        position = builder.add(Op("position", dtype, memory=Memory("", Access(index.terms))))
        return position if index.offset == 0 else builder.apply("add", position, start)

    def _padding(self, pad: Node, at: Coordinates) -> int | None:
        """Read an element that is provably padding, as the sink of `pad(scores, (0, 1))` is."""
        sizes = self.scope.shape(positional(pad)[0])
        for index, size in zip(unpadded(pad, at, self.scope.symbols), sizes, strict=True):
            is_outside = bounds(index.span)[1] <= 0 or bounds(normal(index.offset - size))[0] >= 0
            if is_outside and isinstance(value := argument(pad, "value"), int | float):
                return self.builder.constant(value, known_dtype(pad))
        return None

    def _assigned_by_mask(self, node: Node, at: Coordinates) -> int | None:
        """Read the scores after `scores[:, :, mask] = number`."""
        scores, (*before, mask), number = positional(node)[:3]
        shape = self.scope.shape
        if any(before) or dtype_of(mask) is not DType.BOOL or prod(shape(number)) != 1 or argument(node, "accumulate"):
            return None
        dims = slice(len(before), len(before) + fake(mask).dim())
        if shape(mask) != shape(scores)[dims]:
            return None
        old = self.read(scores, at)
        new = self.read(number, (Access(),) * fake(number).dim())
        return self._selected([self.read(mask, at[dims])], new, old, known_dtype(node))

    def _assigned_to_slice(self, node: Node, at: Coordinates) -> int | None:
        """Read the scores after `scores[..., -n:] += mask` or `scores[..., 0] = number`."""
        scores, piece = positional(node)[:2]
        dim = dim_of(node)
        whole = self.scope.shape(node)[dim]
        start = start_of_cut(node, whole, piece, self.scope.symbols)
        if start is None or argument(node, "step") not in (None, 1):
            return None
        is_slice = aten_name(node) == "slice_scatter"
        length = self.scope.shape(piece)[dim] if is_slice else 1
        index = at[dim].plus(Access(offset=start), -1)
        ends = [("ge", start)] * (start != 0) + [("lt", normal(start + length))] * (normal(whole - start - length) != 0)
        tests = [
            self.builder.apply(
                kind, self.position(at[dim], DType.I64), self.position(Access(offset=end), DType.I64), dtype=DType.BOOL
            )
            for kind, end in ends
        ]
        old = self.read(scores, at)
        strayed = self._may_stray
        self._may_stray |= bool(tests)
        new = self.read(piece, (*at[:dim], *[index] * is_slice, *at[dim + 1 :]))
        self._may_stray = strayed
        return self._selected(tests, new, old, known_dtype(node))

    def _selected(self, tests: list[int], new: int, old: int, dtype: DType) -> int:
        """Return `new` where all the tests hold, and `old` elsewhere."""
        builder = self.builder
        new, old = (builder.cast(builder.cast(value, dtype), compute_type(dtype)) for value in (new, old))
        if tests and new != old:
            new = builder.apply("where", reduce(partial(builder.apply, "and"), tests), new, old)
        return builder.cast(new, dtype)

    def _reduction(self, node: Node, at: Coordinates) -> int | None:
        """Read a maximum or a sum over the keys. A sink is one more column, before or after them."""
        found = aten_reduction(node)
        if found and found.kind in _COMBINES and len(found.dims) == 1:
            kind, source, dim = found.kind, found.source, found.dims.start
        elif aten_name(node) == "any" and len(dims := _listed(argument(node, "dim"))) == 1:
            kind, source = "any", positional(node)[0]
            dim = dims[0] % fake(source).dim()
        else:
            return None
        after = at[dim + 1 :] if len(at) == fake(source).dim() else at[dim:]
        extra = normal(self.scope.shape(source)[dim] - self.key_count)
        if extra not in (0, 1) or any("n" in index.axes for index in at):
            raise Refusal(Cause.STRUCTURE, "its softmax is not over the keys that the second product sums")
        builder = self.builder
        (keys,) = coordinates_of(spread("n", self.key_count))

        def read(index: Access) -> int:
            value = builder.cast(self.read(source, (*at[:dim], index, *after)), known_dtype(node))
            return builder.cast(value, DType.F32) if builder.dtype(value).bits == 16 else value

        first = int(extra == 1 and self._has_sink_first(source))
        terms = read(replace(keys, offset=first))
        total = builder.add(Op("reduce", builder.dtype(terms), (terms,), reduction=Reduction(_COMBINES[kind], "n")))
        if extra:
            sink = read(Access(offset=0 if first else self.key_count))
            total = builder.apply("add" if kind == "sum" else "maximum", total, sink)
        return total

    def _has_sink_first(self, logits: Node) -> bool:
        """Whether the `cat` or the padding from which these logits come puts a column before the scores."""
        while sources := self.scope.flow.in_order(self.inside & set(logits.all_input_nodes)):
            if aten_name(logits) == "cat":
                return positional(logits)[0][0] not in self.inside
            if aten_name(logits) == "constant_pad_nd":
                return 1 in positional(logits)[1][::2]
            logits = sources[0]
        return False

    def _gather(self, node: Node, at: Coordinates) -> int | None:
        """Read a table of biases at an index that is computed from positions."""
        table, *indices = tensor_arguments(node)
        if len(indices) != 1 or dtype_of(indices[0]) not in (DType.I32, DType.I64):
            return None
        entries = indexed_by(node, at, self.scope.symbols)
        (dim, element), *others = ((dim, entry) for dim, entry in enumerate(entries) if not isinstance(entry, Access))
        if others or fake(indices[0]).device != fake(node).device or known_dtype(node).is_fp8:
            return None
        index = self.read(*element)
        if self._tile_loads(index) or not self.builder.sources[index] >= {"m", "n"}:
            return None  # it is cheaper to load the result than its indices
        rest = tuple(entry if isinstance(entry, Access) else Access() for entry in entries)
        op = self.builder.ops[load_at(table, rest, self.builder, self.anchor, self.scope)]
        assert op.memory
        gather = IndexedDim(self.scope.shape(table)[dim], self.scope.strides(table)[dim], aten_name(node) == "index")
        return self.builder.add(replace(op, args=(index,), memory=replace(op.memory, gather=gather)))

    def _load(self, node: Node, at: Coordinates) -> int:
        """Load a side input. A bias that lies head by head, as T5's does, is asked for with its keys adjacent."""
        scope = self.scope
        if self._may_stray and not all(map(is_within, at, scope.shape(node))):
            return self._load_clamped(node, at)
        access = offset_of(at, scope.strides(node))
        along_keys = [dim for dim, index in enumerate(at) if "n" in index.axes]
        is_scattered = access.axes >= {"m", "n"} and all(term.stride != 1 for term in access.along("n"))
        if (
            not is_scattered
            or len(along_keys) != 1
            or is_input(node)
            or viewed(node)
            or access.contiguous_axis() == "m"
        ):
            return load_at(node, at, self.builder, self.anchor, scope)
        order = sorted(range(len(at)), key=lambda dim: dim in along_keys)
        sizes = [scope.shape(node)[dim] for dim in order]
        name = f"{node.name}.{along_keys[0]}"
        scope.tensors[name] = node
        self.layouts[name] = tuple(prod(sizes[order.index(dim) + 1 :]) for dim in range(len(at)))
        memory = Memory(name, offset_of(at, self.layouts[name]))
        return self.builder.add(replace(_first_element(node, self.anchor, scope), memory=memory))

    def _load_clamped(self, node: Node, at: Coordinates) -> int:
        """Load an element, or some other element of the tensor where the coordinates lie outside it."""
        builder = self.builder
        strides = self.scope.strides(node)
        last = normal(sum((size - 1) * stride for size, stride in zip(self.scope.shape(node), strides, strict=True)))
        index = self.position(offset_of(at, strides), DType.I64)
        for kind, end in ("maximum", 0), ("minimum", last):
            index = builder.apply(kind, index, self.position(Access(offset=end), DType.I64))
        op = _first_element(node, self.anchor, self.scope)
        assert op.memory
        gather = IndexedDim(normal(last + 1), 1, False)
        return builder.add(replace(op, args=(index,), memory=replace(op.memory, gather=gather)))


def _listed(dims: int | list[int] | None) -> list[int]:
    return [dims] if isinstance(dims, int) else dims or []


def _truncates(cast: Node) -> bool:
    return fake(positional(cast)[0]).is_floating_point() and dtype_of(cast) in (DType.I32, DType.I64)
