"""Stand-ins for a launch's tensors, so that autotuning touches neither the user's nor torch's random state."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..ir.chains import loaded
from ..ir.region import Region
from ..ir.sizes import typical
from .module import Run

_SUM_SPREAD = 16  # the standard deviation of a sum over K, when it has to be exact in bf16
_CHAIN_TERMS = 2  # in a sum of a chain, whose values would otherwise grow from layer to layer
_CHUNK = 2**22


def _span(tensor: Tensor) -> int:
    return 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))


class Scratch:
    """`args` has the layouts and alignments of the launch's own. Indices and scalars keep their values."""

    def __init__(self, region: Region, args: Sequence[Any]) -> None:
        self.args = list(args)
        self._inputs: list[Tensor] = []
        self._outputs: list[Tensor] = []
        self._expected: list[Tensor] = []
        self._weights: dict[int, float] = {}  # the density of each of a chain's weights, by its place in `_inputs`
        self._depth = max(typical(each.k, 4096) for each in region.products)
        for i, (buffer, theirs) in enumerate(zip(region.buffers, args, strict=False)):
            is_input = i < len(region.inputs)
            if buffer.on_host or not theirs.numel():
                continue
            skew = theirs.data_ptr() % 16 // theirs.itemsize
            flat = torch.empty(skew + _span(theirs), dtype=theirs.dtype, device=theirs.device)[skew:]
            self.args[i] = flat.as_strided(theirs.shape, theirs.stride())
            if not is_input:
                self._outputs.append(flat)
            elif buffer.dtype.is_float and not _is_padded(region, buffer.name):
                if region.is_chain and (depths := [p.k for p in region.products if buffer.name in loaded(p.rhs)]):
                    self._weights[len(self._inputs)] = _CHAIN_TERMS / max(depths)
                self._inputs.append(flat)
            else:
                flat.copy_(theirs.detach().as_strided(flat.shape, (1,)))

    def fill(self, *, exact: bool) -> None:
        """`exact` gives sparse signs, whose sums are the same in any order. Otherwise the values are normal."""
        density = min(_SUM_SPREAD / self._depth**0.5, 0.75)
        for i, flat in enumerate(self._inputs):
            generator = torch.Generator(flat.device).manual_seed(i)
            for chunk in flat.split(_CHUNK):
                values = torch.empty(chunk.shape, dtype=torch.float32, device=chunk.device)
                if exact:
                    values.uniform_(-1, 1, generator=generator)
                    chunk.copy_(values.sign() * (values.abs() < self._weights.get(i, density)))
                else:
                    chunk.copy_(values.normal_(generator=generator))

    def run(self, launch: Run) -> None:
        for flat in self._outputs:
            flat.zero_()
        launch(*self.args)

    def keep_as_expected(self) -> None:
        """On the host, so that the device never holds a second copy of the outputs."""
        self._expected = [flat.to("cpu", copy=True) for flat in self._outputs]

    def agrees(self) -> bool:
        """To a few roundings of the coarsest float, since not every schedule rounds as often as eager."""
        for ours, theirs in zip(self._outputs, self._expected, strict=True):
            for got, want in zip(ours.split(_CHUNK), theirs.split(_CHUNK), strict=True):
                got, want = got.float(), want.to(got.device).float()
                size = want.nan_to_num(0, 0, 0).abs().mean().item() if ours.is_floating_point() else 0
                if not torch.allclose(got, want, rtol=2**-5, atol=2**-5 * size, equal_nan=True):
                    return False
        return True


def _is_padded(region: Region, tensor: str) -> bool:
    """Packed tiles and aligned copies end in zeros, which must stay zeros."""
    depths = {each.k for each in region.products}
    memories = (memory for memory in region.memories() if memory.tensor == tensor)
    return any(
        m.tiles or any(t.is_linear and t.subaxis.extent not in depths for t in m.access.along("k")) for m in memories
    )
