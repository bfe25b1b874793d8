"""Counts the matmuls that run: those in our kernels, and those that go to torch's own operators."""

import inspect
import math
import traceback
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import torch

from ..compat.dispatch import Watch
from ..ir.sizes import evaluate
from ..runtime import loader
from ..runtime.kernels import GpuKernel, InterpretedKernel
from ..runtime.worker import is_autotuning

_GROUPED = ("_grouped_mm", "_scaled_grouped_mm", "_scaled_grouped_mm_v2")
# Where each operator has its left operand.
_LEFT_OPERAND = {
    **dict.fromkeys(["mm", "bmm", "mv", "dot", "vdot", "_int_mm", "_scaled_mm", "_scaled_mm_v2", *_GROUPED], 0),
    **dict.fromkeys(["_weight_int8pack_mm", "_weight_int4pack_mm", "_linear_pointwise", "_mkl_linear"], 0),
    **dict.fromkeys(["addmm", "baddbmm", "addmv", "addbmm", "_addmm_activation"], 1),
}


@dataclass
class MatmulCount:
    """The matmuls that ran. A multiply-add is two FLOPs. Convolutions count, and fused attention doesn't."""

    launches: int = 0  # of our kernels, split-K's second passes included
    flops: int = 0  # in those launches
    vendor_flops: Counter[str] = field(default_factory=Counter)  # in torch's operators, by their names
    delegated_flops: int = 0  # the part of those that belongs to regions of ours, which chose the vendor's path

    @property
    def share(self) -> float:
        """Returns the part of all matmul FLOPs that ran in our kernels, from 0 to 1."""
        return self.flops / (self.flops + self.vendor_flops.total()) if self.flops else 0.0


@contextmanager
def count_matmuls() -> Iterator[MatmulCount]:
    """Counts what runs inside the block, forward and backward, compiled or not."""
    count = MatmulCount()

    def observe(name: str, args: Sequence[Any], result: Any) -> None:
        if flops := _operator_flops(name.removesuffix("_"), args, result):
            count.vendor_flops[name] += flops
            if any(frame.f_globals is vars(loader) for frame, _ in traceback.walk_stack(None)):
                count.delegated_flops += flops

    with _counted(InterpretedKernel, count), _counted(GpuKernel, count), Watch(observe):
        yield count


def _counted(cls: Any, count: MatmulCount) -> AbstractContextManager[Any]:
    """Patches the count into a class of kernels for a block, so that a launch pays nothing for it at other times."""
    original = cls.__getitem__

    def launch(self: Any, grid: tuple[int]) -> Any:
        if is_autotuning():
            return original(self, grid)
        # A kernel is given only the sizes that it reads. The generated function that launches it has them all.
        frame = inspect.currentframe()
        while frame and frame.f_globals.get(self.kernel.name) is not self:
            frame = frame.f_back
        count.launches += 1
        count.flops += evaluate(self.kernel.context.region.flops, frame.f_locals if frame else {})
        return original(self, grid)

    return mock.patch.object(cls, "__getitem__", launch)


def _operator_flops(name: str, args: Sequence[Any], result: Any) -> int:
    if name == "convolution":
        image, weight, _bias, _stride, _padding, _dilation, transposed, *_ = args
        return _convolution_flops(image if transposed else result, weight)
    if name == "convolution_backward":
        gradient, image, weight, *_, transposed, _output_padding, _groups, wanted = args
        return sum(wanted[:2]) * _convolution_flops(image if transposed else gradient, weight)
    if name not in _LEFT_OPERAND:
        return 0
    left = args[_LEFT_OPERAND[name]]
    flops = 4 if left.dtype == torch.float4_e2m1fn_x2 else 2  # for each element along K, which in fp4 holds two values
    if name == "addbmm" or (name in _GROUPED and left.dim() == 2):
        return int(flops * left.numel() * result.shape[-1])
    return int(flops * result.numel() * left.shape[-1])


def _convolution_flops(result: Any, weight: Any) -> int:
    return int(2 * result.numel() * math.prod(weight.shape[1:]))
