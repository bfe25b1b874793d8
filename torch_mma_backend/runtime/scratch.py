"""Stand-ins for a launch's tensors, so that autotuning touches neither the user's nor torch's random state."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..ir.chains import loaded
from ..ir.program import Program, loads
from ..ir.region import Region
from ..ir.sizes import cdiv, typical
from .module import Run

_SUM_SPREAD = 16  # the standard deviation of a sum over K, when it has to be exact in bf16
_CHAIN_TERMS = 2  # in a sum of a chain, whose values would otherwise grow from layer to layer
_CHUNK = 2**22
_FEWEST_LAYERS = 3
_MOST_LAYERS = 256  # their weights still come from memory, since the clock clears L2 before the first


def _span(tensor: Tensor) -> int:
    return 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))


def _flat_like(tensor: Tensor) -> Tensor:
    """Memory for the tensor's layout, as far past a multiple of 16 bytes as its own."""
    skew = tensor.data_ptr() % 16 // tensor.itemsize
    return torch.empty(skew + _span(tensor), dtype=tensor.dtype, device=tensor.device)[skew:]


def _copy_of(tensor: Tensor) -> Tensor:
    flat = _flat_like(tensor)
    return flat.copy_(tensor.as_strided(flat.shape, (1,))).as_strided(tensor.shape, tensor.stride())


class Scratch:
    """`args` has the layouts and alignments of the launch's own. Indices and scalars keep their values."""

    def __init__(self, region: Region, args: Sequence[Any]) -> None:
        self.args = list(args)
        self._inputs: list[Tensor] = []
        self._outputs: list[Tensor] = []
        self._expected: list[Tensor] = []
        self._weights: dict[int, float] = {}  # the density of each of a chain's weights, by its place in `_inputs`
        self._region = region
        self._depth = max(typical(each.k, 4096) for each in region.products)
        for i, (buffer, theirs) in enumerate(zip(region.buffers, args, strict=False)):
            is_input = i < len(region.inputs)
            if buffer.on_host or not theirs.numel():
                continue
            flat = _flat_like(theirs)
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
