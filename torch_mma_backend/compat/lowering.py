"""Inductor's IR: how our operators become wrapper lines, pointwise loops and aliases."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import sympy
import torch
from torch._inductor import config, ir, lowering
from torch._inductor.codegen.common import BackendFeature
from torch._inductor.utils import is_dynamic
from torch._inductor.virtualized import V, ops
from torch.utils._sympy.functions import FloorDiv, ModularIndexing

__all__ = ["FloorDiv", "ModularIndexing"]

Index = Sequence[sympy.Expr]
Made = TypeVar("Made")


@dataclass(frozen=True)
class Output:
    dtype: torch.dtype
    shape: Index
    strides: Index
    existing: Any = None  # the tensor that is written in place, if there is one


@dataclass(frozen=True)
class Call:
    """A wrapper line `name(*inputs, *outputs, *sizes)`, where the module's header says `name = definition`."""

    stem: str
    imports: str
    definition: str
    sizes: Index
    before: str = ""  # a line of its own


def register(op: Any, function: Callable[..., Any]) -> None:
    lowering.register_lowering(op, type_promotion_kind=None)(function)


def current_node() -> torch.fx.Node:
    """Return the node that is being lowered."""
    return V.graph.current_node


def once_for_graph(make: Callable[[torch.fx.Graph], Made], graph: torch.fx.Graph) -> Made:
    """Return `make(graph)`, which is kept for as long as Inductor is lowering that graph."""
    made = vars(V.graph).setdefault("_mma_made", {})
    if (make, graph) not in made:
        made[make, graph] = make(graph)
    return made[make, graph]


def copy_of(x: Any) -> Any:
    return lowering.clone(x)


def stored_copy_of(x: Any) -> Any:
    """Return a copy in a buffer of its own, so that its readers don't go back to `x`."""
    copy = lowering.clone(x)
    copy.realize()
    return copy


def stored_in_place_of_its_cast(x: Any) -> Any:
    """Return `x`, in a buffer of its own if Inductor would otherwise store the cast to f32 that follows."""
    uses = sum(len(cast.users) for cast in current_node().users)
    if lowering.to_dtype(x, torch.float32, copy=True).data.should_realize_on_reuse(uses):
        x.realize()
    return x


def padded_strides(tensor: torch.Tensor) -> list[int] | None:
    """Return the strides that Inductor would give a buffer for this contiguous tensor, if it would pad its rows."""
    is_static = all(isinstance(size, int) for size in (*tensor.shape, *tensor.stride()))
    if not (config.comprehensive_padding and is_static and tensor.is_contiguous()):
        return None
    strides = list(map(int, ir.Layout._pad_strides(tensor.stride(), tensor.shape, tensor.dtype)))
    return strides if strides != list(tensor.stride()) else None


def window_of(x: Any, strides: Index, start: sympy.Expr, length: sympy.Expr) -> Any:
    """Return a vector that views the storage of `x`, once that has these strides."""
    strided = ir.ExternKernel.require_exact_strides(ir.ExternKernel.realize_input(x), strides)
    storage, layout = ir.as_storage_and_layout(strided)
    flat = ir.FixedLayout(layout.device, layout.dtype, _exprs([length]), _exprs([1]), layout.offset + start)
    return ir.TensorBox(ir.ReinterpretView(data=storage, layout=flat))


def call_directly(
    call: Call, inputs: Sequence[tuple[Any, Index]], outputs: Sequence[Output], device: torch.device
) -> list[Any]:
    """Lower to a direct call on buffers that Inductor allocates. Each input comes with the strides it must have."""
    realize, exact = ir.ExternKernel.realize_input, ir.ExternKernel.require_exact_strides
    realized = [realize(exact(realize(x), strides)) for x, strides in inputs]
    if len(outputs) == 1 and outputs[0].existing is None:
        return [ir.TensorBox.create(_OneOutput(call, _layout(outputs[0], device), realized))]
    existing = {i: _laid_out(output) for i, output in enumerate(outputs) if output.existing is not None}
    kernel = _SeveralOutputs(call, device, realized, outputs, {i: realize(tensor) for i, tensor in existing.items()})
    return [existing[i] if i in existing else ir.TensorBox.create(buffer) for i, buffer in enumerate(kernel.written)]


def _laid_out(output: Output) -> Any:
    """Return the tensor that is written in place, with the strides that the call needs."""
    strides, existing = _exprs(output.strides), output.existing
    existing.realize()
    laid_out = ir.ExternKernel.require_exact_strides(existing, strides)
    if ir.ExternKernel.realize_input(laid_out).get_name() == ir.ExternKernel.realize_input(existing).get_name():
        return existing  # the very object, by which Inductor sees that copying it back to an input is needless
    return laid_out if isinstance(laid_out, ir.TensorBox) else ir.TensorBox(laid_out)


def _layout(output: Output, device: torch.device) -> ir.Layout:
    return ir.FixedLayout(device, output.dtype, _exprs(output.shape), _exprs(output.strides))


def _exprs(sizes: Index) -> list[sympy.Expr]:
    return [sympy.sympify(size) for size in sizes]


def _write(kernel: Any, wrapper: Any, tensors: list[Any]) -> None:
    call, root = kernel.call, wrapper
    while getattr(root, "parent_wrapper", None) is not None:
        root = root.parent_wrapper
    names = vars(root).setdefault("_mma_definitions", {})
    if call.definition not in names:
        if not names:
            root.header.writeline(call.imports)
        names[call.definition] = f"{call.stem}_{len(names)}"
        root.header.writeline(f"{names[call.definition]} = {call.definition}")
    sizes = (wrapper.codegen_python_sizevar(size) for size in call.sizes)
    kernel.codegen_comment(wrapper)
    if call.before:
        wrapper.writeline(call.before)
    wrapper.writeline(f"{names[call.definition]}({', '.join([*(x.codegen_reference() for x in tensors), *sizes])})")


class _OneOutput(ir.ExternKernelOut):
    def __init__(self, call: Call, layout: ir.Layout, inputs: list[Any]) -> None:
        self.call = call
        super().__init__(layout, inputs, constant_args=tuple(call.sizes), python_kernel_name=call.stem)

    def codegen(self, wrapper: Any) -> None:
        _write(self, wrapper, [*self.inputs, self])


class _Result(ir.InputsKernel):
    """A buffer that a call with several outputs defines, as any kernel defines its result.

    A buffer that was allocated apart and then mutated would have two names. Inductor would follow only one of them, and
    so miss its aliases and its stream.
    """

    def __init__(self, layout: ir.Layout, kernel: "_SeveralOutputs") -> None:
        super().__init__(name=None, layout=layout, inputs=[])
        self.kernel = kernel
        self.name = V.graph.register_buffer(self)

    def get_defining_op(self) -> Any:
        return self.kernel

    def get_operation_name(self) -> str:
        return self.kernel.get_operation_name()

    def should_allocate(self) -> bool:
        return True


class _SeveralOutputs(ir.ExternKernel):
    """A call of a region with several outputs. `existing` are those that it writes in place, by their positions."""

    def __init__(
        self, call: Call, device: torch.device, inputs: list[Any], outputs: Sequence[Output], existing: dict[int, Any]
    ) -> None:
        self.call, self.device = call, device
        tensors = self.unwrap_storage([*inputs, *existing.values()])
        super().__init__(None, ir.NoneLayout(device=device), tensors, tuple(call.sizes), python_kernel_name=call.stem)
        self.read, overwritten = tensors[: len(inputs)], iter(tensors[len(inputs) :])
        self.written: list[Any] = [
            next(overwritten) if i in existing else _Result(_layout(output, device), self)
            for i, output in enumerate(outputs)
        ]
        self.results = [buffer for i, buffer in enumerate(self.written) if i not in existing]
        self.mutation_outputs = [ir.MutationOutput(ir.NoneLayout(device=device), x, self) for x in existing.values()]
        V.graph.register_operation(self)

    def codegen(self, wrapper: Any) -> None:
        for result in self.results:
            if result.get_name() in V.graph.removed_buffers:  # nothing reads it, but the call still writes it
                V.graph.removed_buffers.remove(result.get_name())
                wrapper.codegen_allocation(result)
        _write(self, wrapper, [*self.read, *self.written])

    def get_outputs(self) -> list[ir.Buffer]:
        return [*self.results, *self.mutation_outputs]

    def get_device(self) -> torch.device:
        return self.device


def rearrange(x: Any, source: Callable[[Index], Index], padded: Sequence[int] = ()) -> Any:
    """Lower the current node to a loop that Inductor can fuse, whose element `i` is `x[source(i)]`.

    Along the `padded` dimensions of `x`, an index past the end reads as zero.
    """
    load, sizes = x.make_loader(), x.get_size()

    def element(index: Index) -> Any:
        at = list(source(index))
        if not padded:
            return load(at)
        inside = [ops.lt(ops.index_expr(at[d], torch.int64), ops.index_expr(sizes[d], torch.int64)) for d in padded]
        return ops.masked(inside[0] if len(inside) == 1 else ops.and_(*inside), lambda: load(at), 0)

    result = current_node().meta["val"]
    shape = [size.node.expr if isinstance(size, torch.SymInt) else sympy.Integer(size) for size in result.shape]
    return ir.Pointwise.create(device=x.get_device(), dtype=x.get_dtype(), inner_fn=element, ranges=shape)


def concatenate(pieces: Sequence[Any], dim: int, order: Sequence[int], placed: Sequence[int], zeros: int) -> Any:
    """Lower a `cat` that takes no kernel of its own: each piece is a buffer that aliases its slice of the result.

    Inductor's own lowering picks the result's strides, and can't alias a buffer whose strides are fixed, as ours are.
    """
    device = pieces[0].get_device()
    dtype = pieces[0].get_dtype()
    shape = list(pieces[0].get_size())
    if zeros:
        shape[dim] = sympy.Integer(zeros)
        pieces = [*pieces, lowering.full(list(shape), 0, dtype=dtype, device=device)]
    shape[dim] = sum(piece.get_size()[dim] for piece in pieces)
    strides = ir.FlexibleLayout.fill_ordered(shape, order[::-1])
    whole = ir.ConcatKernel(name=None, layout=ir.FixedLayout(device, dtype, shape, strides), inputs=[])
    storage = ir.StorageBox(whole)
    start = sympy.Integer(0)
    buffers = []
    copies = []
    for i, piece in enumerate(pieces):
        end = start + piece.get_size()[dim]
        destination: Any = ir.SliceView.create(storage, dim, start, end, clamp=False)
        start = end
        if i in placed and _has_strides(piece, strides):
            piece.data.data.layout = ir.NonOwningLayout(destination)
            buffers.append(piece.data.data)
            continue
        is_copied = _is_copied(piece)
        buffers.append(ir.ConcatKernel.realize_into(piece, destination))
        if is_copied and not is_dynamic(buffers[-1]):
            copies.append(buffers[-1].get_operation_name())
    if len(copies) > 1 and V.graph.has_feature(device, BackendFeature.FOREACH):
        V.graph.register_operation_list(copies)  # one launch for all
    whole.name = V.graph.register_buffer(whole)
    whole.inputs = ir.ConcatKernel.unwrap_storage(buffers)
    V.graph.register_operation(whole)
    return ir.TensorBox(storage)


def _has_strides(piece: Any, strides: Sequence[sympy.Expr]) -> bool:
    """Whether it is still the region's own buffer, and lies as the region was told."""
    buffer = piece.data.data if isinstance(piece.data, ir.StorageBox) else None
    if not isinstance(buffer, ir.OperationBuffer) or type(buffer.layout) is not ir.FixedLayout:
        return False
    same = V.graph.sizevars.statically_known_equals
    dims = zip(buffer.get_size(), buffer.get_stride(), strides, strict=True)
    return all(same(size, 1) or same(ours, theirs) for size, ours, theirs in dims)


def _is_copied(piece: Any) -> bool:
    """Whether its slice takes a new loop. Nothing depends on those yet, so they can all share a kernel."""
    if not isinstance(piece.data, ir.StorageBox) or isinstance(piece.data.data, ir.Pointwise):
        return True
    return isinstance(piece.data.data, ir.Buffer) and not ir.ConcatKernel.can_realize_into_without_copy(piece)
