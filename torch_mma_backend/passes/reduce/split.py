"""Cuts each reduction of a product in two. The product's kernel reduces runs, and Inductor combines the runs.

    (q @ docs.T).amax(1)    becomes    reduce_runs(q @ docs.T, 1, 128, "max").amax(1)

Inductor's reduction stays where it was and fuses with the same neighbours, so the launches are no more than before.

Some reductions need another one first, as the sum in `log_softmax` needs the maximum. Their argument is *late*. It
can still be split if it is an early value plus shifts that are the same all along the dimension:

    sum(exp(x + shift)) = sum over runs of exp_sum(run) * exp(max(run) + shift)
    sum(x + shift)      = sum over runs of sum(run - max(run)) + length(run) * (max(run) + shift)
    gather(x + shift)   = gather(x) + shift

Logits that are stored are split alike. Inductor then reads the runs' statistics and each label's logit, and no others.
"""

import operator
from dataclasses import dataclass
from functools import reduce
from typing import Any

import torch
from torch.fx import Graph, Node

from ...compat.graph import argument, fake
from ...errors import Cause, Refusal
from ...planning.payoffs import RUN, run_length
from ...strategies.top_k import LEAST_SCORES, MOST_RANKS
from ..custom_ops.runs import BELOW_MAXIMUM, REDUCE_RUNS, TOP_K
from ..graph.dataflow import Dataflow
from ..graph.nodes import (
    CONVERT,
    aten_name,
    descendants,
    is_asked_rounding,
    is_data_dependent,
    our_name,
    tensor_arguments,
)
from ..graph.scope import Symbols
from ..graph.views import viewed
from ..settings import Settings
from .editor import Editor, source_dim, view_again
from .products import ReducedProduct, reduced_dims, reduced_products

aten = torch.ops.aten
_NO_RUN = 2**31 - 1


@dataclass(frozen=True)
class Split:
    reduced: ReducedProduct
    editor: Editor

    def is_fused(self, flow: Dataflow) -> bool:
        """Whether regions compute all the runs, and nothing of the product's size is left unless it must be stored."""
        runs = [node for node in self.editor.added if our_name(node) and node in flow]
        is_left = any(member in flow for member in self.reduced.members)
        return all(map(flow.producer, runs)) and (bool(self.reduced.stored) or not is_left)


def split_reductions(graph: Graph, settings: Settings) -> list[Split]:
    """Split every reduction that may gain. The caller undoes those that no region takes."""
    symbols = Symbols()
    found = (
        try_split(reduced, reduced.sinks, symbols)
        for reduced in reduced_products(graph, settings, symbols, joint=False)
    )
    return [split for split in found if split]


def try_split(reduced: ReducedProduct, sinks: list[Node], symbols: Symbols) -> Split | None:
    editor = Editor(reduced.product, symbols)

    def split_all() -> None:
        splitter = _Splitter(reduced, editor, sinks)
        for sink in sinks:
            editor.place = sink
            splitter.split(sink)

    return Split(reduced, editor) if editor.tries(split_all) else None


@dataclass(frozen=True)
class _Shifted:
    """A late value: `early`, with each shift added or subtracted in turn."""

    early: Node
    shifts: tuple[tuple[Any, Node], ...] = ()


class _Splitter:
    def __init__(self, reduced: ReducedProduct, editor: Editor, sinks: list[Node]) -> None:
        self.reduced = reduced
        self.edit = editor
        self.count = len(sinks)
        self.late = descendants(sinks) & reduced.members.keys()
        self._known: dict[tuple[Node, int, str], Node] = {}

    def split(self, sink: Node) -> None:
        name = aten_name(sink)
        x = sink.all_input_nodes[0]
        edit = self.edit
        if x not in self.reduced.members or any(other in self.reduced.members for other in tensor_arguments(sink)[1:]):
            raise Refusal(Cause.STRUCTURE, "it supplies the indices of its own reduction")
        dims, keep = reduced_dims(sink, fake(x).dim()), bool(argument(sink, "keepdim"))
        dim, run = self._longest_runs(x, dims)
        if name == "gather":
            edit.replace(sink, self._gather(sink, x, dim, run))
        elif name in ("sum", "mean"):
            edit.replace(sink, self._total(sink, x, dims, dim, run))
        elif x in self.late or fake(x).dtype is torch.bool:
            raise Refusal(Cause.STRUCTURE, "an extreme needs another reduction first, or is of bools")
        elif name == "topk":
            self._top(sink, x, dim)
        else:
            kind = name[-3:]
            extremes = self._runs(x, dim, run, kind)
            has_both = isinstance(fake(sink), tuple | list)
            for user in list(sink.users) if has_both else [sink]:
                if has_both and user.target is not operator.getitem:
                    raise Refusal(Cause.STRUCTURE, "both results of a reduction are passed on together")
                if not (user.args[1] == 1 if has_both else name.startswith("arg")):
                    edit.replace(user, edit(getattr(aten, f"a{kind}").default, extremes, dims, keep))
                elif len(dims) == 1:
                    best = edit(getattr(aten, f"arg{kind}").default, extremes, dim, True)
                    within = edit(aten.gather.default, self._runs(x, dim, run, f"arg{kind}"), dim, best)
                    index = edit(aten.add.Tensor, edit(aten.mul.Tensor, best, run), edit.cast(within, torch.int64))
                    edit.replace(user, index if keep else edit(aten.squeeze.dim, index, dim))
                else:
                    raise Refusal(Cause.STRUCTURE, "an argmax runs over several dimensions")

    def _top(self, sink: Node, x: Node, dim: int) -> None:
        """Ask for a whole top-k. Its region merges its own sweeps, since Inductor has no loop to fuse that into."""
        count, (subaxis,) = argument(sink, "k"), self.reduced.members[x][dim]
        fits = fake(x).dtype in (torch.float16, torch.bfloat16, torch.float32) and subaxis.leading
        if not (fits and isinstance(count, int) and 0 < count <= MOST_RANKS and self.count == 1):
            raise Refusal(Cause.STRUCTURE, "its top-k is too long, of another type, or not its only use")
        size = subaxis.extent
        if isinstance(size, int) and (size >= 2**32 or (size < LEAST_SCORES * count and not self.reduced.is_forced)):
            raise Refusal(Cause.SIZES, "its rows are too short or too long for a fused top-k")
        for user in list(sink.users):
            if user.target is not operator.getitem:
                raise Refusal(Cause.STRUCTURE, "both results of a top-k are passed on together")
            self.edit.replace(user, self.edit(TOP_K, x, dim, count, argument(sink, "largest"), user.args[1] == 1))

    def _longest_runs(self, x: Node, dims: list[int]) -> tuple[int, int]:
        """Return which of the reduced dimensions the kernel reduces, and by how much."""
        shape = fake(x).shape
        subaxes = {dim: self.reduced.members[x][dim][0] for dim in dims if len(self.reduced.members[x][dim]) == 1}
        if self.reduced.is_forced or self.reduced.stored:
            subaxes = {dim: subaxis for dim, subaxis in subaxes.items() if not _is_short(shape[dim])}
        runs = [(run, dim) for dim, subaxis in subaxes.items() if (run := run_length(subaxis))]
        if not runs or (is_data_dependent(x) and not isinstance(shape[max(runs)[1]], int)):
            raise Refusal(Cause.SIZES, "no reduced dimension can be cut into runs")
        return max(runs)[::-1]

    def _runs(self, x: Node, dim: int, run: int, kind: str) -> Node:
        if (x, dim, kind) not in self._known:
            self._known[x, dim, kind] = self.edit(REDUCE_RUNS, x, dim, run, kind)
        return self._known[x, dim, kind]

    def _gather(self, sink: Node, x: Node, dim: int, run: int) -> Node:
        """Gather one element of each row, before it is shifted and weighted."""
        edit, (_, index) = self.edit, tensor_arguments(sink)
        wanted = [1 if i == dim else size for i, size in enumerate(edit.symbols.shape(x))]
        if list(edit.symbols.shape(index)) != wanted or not fake(x).is_floating_point():
            raise Refusal(Cause.STRUCTURE, "a gather takes other than one float from each row")
        casts: list[torch.dtype] = []
        while x in self.late and x.target is CONVERT and fake(x.all_input_nodes[0]).is_floating_point():
            casts.insert(0, fake(x).dtype)  # they are repeated on the one element
            (x,) = tensor_arguments(x)
        value, weight = self._weighted(x)
        shifted = self._shifted(value, dim)
        if self.reduced.stored:
            picked = edit(aten.gather.default, shifted.early, dim, index)
        else:
            picked = self._gather_from_runs(shifted.early, index, dim, run)
        picked = self._shift(self._wide(picked), shifted)
        if weight:
            spread = edit(aten.expand.default, weight, [edit.size(x, i) for i in range(fake(x).dim())])
            picked = edit(aten.mul.Tensor, picked, edit(aten.gather.default, spread, dim, index))
        return reduce(edit.cast, [fake(x).dtype, *casts], picked)

    def _gather_from_runs(self, x: Node, index: Node, dim: int, run: int) -> Node:
        """Gather each row's element as the maximum of its run, once all the others are -inf."""
        edit = self.edit
        chosen = edit(aten.eq.Tensor, edit.positions(x, dim, torch.int32), edit.cast(index, torch.int32))
        alone = edit(aten.where.self, chosen, x, edit.number(float("-inf"), x))
        # An index out of range finds no run, so Inductor's own check stops it.
        below = edit(aten.lt.Scalar, index, edit.size(x, dim))
        valid = edit(aten.logical_and.default, edit(aten.ge.Scalar, index, 0), below)
        which = edit(aten.bitwise_right_shift.Tensor_Scalar, index, run.bit_length() - 1)
        which = edit(aten.where.self, valid, which, edit.number(_NO_RUN, which))
        return edit(aten.gather.default, self._runs(alone, dim, run, "max"), dim, which)

    def _weighted(self, x: Node) -> tuple[Node, Node | None]:
        """Return the two factors of a late value times the weights of classes, or times soft labels."""
        factors = tensor_arguments(x) if x in self.late and x.target is aten.mul.Tensor else []
        if len(factors) != 2 or all(factor in self.reduced.members for factor in factors):
            return x, None
        value, weight = sorted(factors, key=lambda factor: factor not in self.reduced.members)
        if weight in descendants(self.edit.replaced.values()):
            raise Refusal(Cause.STRUCTURE, "a gather's weights need another reduction")
        return value, weight

    def _total(self, sink: Node, x: Node, dims: list[int], dim: int, run: int) -> Node:
        edit, dtype = self.edit, fake(sink).dtype
        if x in self.late:
            if not (dtype.is_floating_point and fake(x).is_floating_point()):
                raise Refusal(Cause.TYPES, "a sum of integers needs another reduction first")
            parts = self._late_sums(x, dim, run)
        elif fake(x).dtype is torch.bool and not dtype.is_floating_point:
            parts = self._runs(edit.cast(x, torch.int32), dim, run, "sum")
        else:
            parts = self._runs(self._wide(edit.cast(x, dtype)), dim, run, "sum")
        total = edit(aten.sum.dim_IntList, parts, dims, bool(argument(sink, "keepdim")))
        for summed in dims if aten_name(sink) == "mean" else ():
            total = edit(aten.div.Tensor, total, edit.size(x, summed))
        return edit.cast(total, dtype)

    def _late_sums(self, x: Node, dim: int, run: int) -> Node:
        """Return parts whose sum along `dim` is that of `x`."""
        edit, x = self.edit, _uncast(x)
        if aten_name(x) == "exp":
            shifted = self._shifted(tensor_arguments(x)[0], dim)
            early = self._wide(shifted.early)
            weights = edit(aten.exp.default, self._shift(self._runs(early, dim, run, "max"), shifted))
            return edit(aten.mul.Tensor, self._runs(early, dim, run, "exp_sum"), weights)
        value, weight = self._weighted(x)
        if weight and self._is_uniform(weight, x, dim):
            raise Refusal(Cause.STRUCTURE, "a sum's weights are the same along each row")
        # Each run is centred first. In a row of `finfo.min` the sum of x overflows, which no shift can undo.
        shifted = self._shifted(value, dim)
        early = self._wide(shifted.early)
        tops, centred = self._runs(early, dim, run, "max"), edit(BELOW_MAXIMUM, early, dim, run)
        centres = edit(aten.where.self, edit(aten.isinf.default, tops), edit.number(0, tops), tops)
        if weight:
            centred, lengths = edit(aten.mul.Tensor, centred, weight), self._weights_of_runs(weight, tops, x, dim, run)
        else:
            firsts = edit(aten.mul.Tensor, edit.positions(tops, dim, torch.int64), -run)
            lengths = edit(aten.clamp_max.default, edit(aten.add.Tensor, firsts, edit.size(x, dim)), run)
        shifts = edit(aten.mul.Tensor, self._shift(centres, shifted), lengths)
        return edit(aten.add.Tensor, self._runs(centred, dim, run, "sum"), shifts)

    def _weights_of_runs(self, weight: Node, runs: Node, x: Node, dim: int, run: int) -> Node:
        """Return the sum of the weights over each run, shaped to broadcast against `runs`."""
        edit = self.edit
        rank = fake(weight).dim()
        count = self.edit.size(runs, dim)
        dim -= fake(x).dim() - rank
        sizes = [edit.size(weight, i) for i in range(rank)]
        missing = _computed(edit, operator.sub, _computed(edit, operator.mul, count, run), sizes[dim])
        padded = edit(aten.constant_pad_nd.default, weight, [0, 0] * (rank - 1 - dim) + [0, missing])
        by_run = edit(aten.reshape.default, padded, [*sizes[:dim], count, run, *sizes[dim + 1 :]])
        return edit(aten.sum.dim_IntList, by_run, [dim + 1], dtype=fake(runs).dtype)

    def _shifted(self, x: Node, dim: int) -> _Shifted:
        """Take a value apart into its shifts. An operator's late rounding is dropped, and a cast is refused."""
        if x not in self.late:
            return _Shifted(x)
        if (inner := _uncast(x)) is not x:
            return self._shifted(inner, dim)
        edit, source = self.edit, viewed(x)
        if source and (beneath := source_dim(x, dim, edit)) is not None:
            under = self._shifted(source, beneath)
            rows = tuple(1 if i == beneath else size for i, size in enumerate(edit.symbols.shape(source)))
            if any(edit.symbols.shape(shift) != rows for _, shift in under.shifts):
                raise Refusal(Cause.STRUCTURE, "a view cuts across a shift")
            shifts = tuple((op, view_again(x, dim, shift, 1, edit)) for op, shift in under.shifts)
            return _Shifted(edit(x.target, under.early, *x.args[1:], **x.kwargs), shifts)
        if x.target in (aten.add.Tensor, aten.sub.Tensor) and len(x.all_input_nodes) == 2 and not x.kwargs:
            value, shift = x.all_input_nodes
            if value in self.reduced.members and fake(value).is_floating_point() and self._is_uniform(shift, x, dim):
                under = self._shifted(value, dim)
                return _Shifted(under.early, (*under.shifts, (x.target, shift)))
        raise Refusal(Cause.STRUCTURE, "a reduction needs another as more than a shift")

    def _is_uniform(self, node: Node, like: Node, dim: int) -> bool:
        """Whether, broadcast to `like`, it is the same all along the dimension."""
        if not isinstance(fake(node), torch.Tensor):
            raise Refusal(Cause.STRUCTURE, "it is shifted by a dynamic size")
        dim -= fake(like).dim() - fake(node).dim()
        return dim < 0 or self.edit.symbols.size(fake(node).shape[dim]) == 1

    def _shift(self, node: Node, shifted: _Shifted) -> Node:
        for op, shift in shifted.shifts:
            node = self.edit(op, node, shift)
        return node

    def _wide(self, x: Node) -> Node:
        """Cast a value to the type in which eager sums it."""
        dtype = fake(x).dtype
        if (x, 0, "wide") not in self._known:
            wide = torch.int64 if not dtype.is_floating_point else dtype if dtype.itemsize > 4 else torch.float32
            self._known[x, 0, "wide"] = self.edit.cast(x, wide)
        return self._known[x, 0, "wide"]


def _computed(edit: Editor, function: Any, left: int | Node, right: int | Node) -> int | Node:
    """Return a size from two others, which needs a node only if one of them is dynamic."""
    return function(left, right) if isinstance(left, int) and isinstance(right, int) else edit(function, left, right)


def _is_short(size: int | torch.SymInt) -> bool:
    return isinstance(size, int) and size <= RUN["n"]


def _uncast(node: Node) -> Node:
    """Return the node beneath copies, casts to a wider float, and the roundings of operators' results."""
    while aten_name(node) in ("convert_element_type", "clone") and not is_asked_rounding(node):
        (source,) = tensor_arguments(node)
        if not (fake(source).is_floating_point() and fake(node).is_floating_point()):
            break
        node = source
    return node
