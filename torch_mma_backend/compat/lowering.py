"""Inductor's IR: how our operators become wrapper lines and pointwise loops."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch._inductor import ir, lowering
from torch._inductor.virtualized import V, ops
from torch.utils._sympy.functions import FloorDiv, ModularIndexing

__all__ = ["FloorDiv", "ModularIndexing"]

Index = Sequence[sympy.Expr]


@dataclass(frozen=True)
class Layout:
    dtype: torch.dtype
    shape: Index
    strides: Index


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


def call_directly(
    call: Call, inputs: Sequence[tuple[Any, Index]], outputs: Sequence[Layout], device: torch.device
) -> list[Any]:
    """Lower to a direct call on buffers that Inductor allocates. Each input comes with the strides it must have."""
    exact = ir.ExternKernel.require_exact_strides
    realized = [
        ir.ExternKernel.realize_input(exact(ir.ExternKernel.realize_input(x), strides)) for x, strides in inputs
    ]
    if len(outputs) == 1:
        (out,) = outputs
        layout = ir.FixedLayout(device, out.dtype, _exprs(out.shape), _exprs(out.strides))
        return [ir.TensorBox.create(_OneOutput(call, layout, realized))]
    buffers = [
        lowering.empty_strided(_exprs(o.shape), _exprs(o.strides), dtype=o.dtype, device=device) for o in outputs
    ]
    _SeveralOutputs(call, device, realized, [ir.ExternKernel.realize_input(buffer) for buffer in buffers])
    return buffers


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


class _SeveralOutputs(ir.ExternKernel):
    """Fills buffers that were allocated before it, as a user's own Triton kernel does."""

    def __init__(self, call: Call, device: torch.device, inputs: list[Any], outputs: list[Any]) -> None:
        self.call, self.device = call, device
        tensors = self.unwrap_storage([*inputs, *outputs])
        super().__init__(None, ir.NoneLayout(device=device), tensors, tuple(call.sizes), python_kernel_name=call.stem)
        self.mutation_outputs = [ir.MutationOutput(ir.NoneLayout(device=device), out, self) for out in outputs]
        V.graph.register_operation(self)

    def codegen(self, wrapper: Any) -> None:
        _write(self, wrapper, list(self.inputs))

    def get_outputs(self) -> list[ir.Buffer]:
        return list(self.mutation_outputs)

    def get_device(self) -> torch.device:
        return self.device


def current_value() -> Any:
    """The fake result of the node that is being lowered."""
    return V.graph.current_node.meta["val"]


def rearrange(x: Any, source: Callable[[Index], Index], padded: Sequence[int] = ()) -> Any:
    """A loop that Inductor can fuse, for the node being lowered: element `i` is `x[source(i)]`.

    Along the `padded` dimensions of `x`, an index past the end reads as zero.
    """
    load, sizes = x.make_loader(), x.get_size()

    def element(index: Index) -> Any:
        at = list(source(index))
        if not padded:
            return load(at)
        inside = [ops.lt(ops.index_expr(at[d], torch.int64), ops.index_expr(sizes[d], torch.int64)) for d in padded]
        return ops.masked(inside[0] if len(inside) == 1 else ops.and_(*inside), lambda: load(at), 0)

    shape = [
        size.node.expr if isinstance(size, torch.SymInt) else sympy.Integer(size) for size in current_value().shape
    ]
    return ir.Pointwise.create(device=x.get_device(), dtype=x.get_dtype(), inner_fn=element, ranges=shape)
