"""torch's precision switches, which count as they stand at each call, as they do for eager's library calls.

Dynamo guards only one of them, and a backward pass has no guards. So a region of f32 or f16 looks at the switches
itself. The first call under a new setting plans and compiles the same region with other types.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from ..analysis.accumulator import accumulator_dtype, storage_dtype
from ..compat.cuda import read_switches
from ..ir import DType, Follows, Types
from ..ir.region import plain
from .module import Run
from .spec import Spec


@dataclass(frozen=True)
class Precision:
    tf32: bool = False
    f16_accumulation: bool = False
    tf32_convolutions: bool = False  # cuDNN's switch, which is on by default; we also wait for the matmuls' to be on

    @staticmethod
    def current() -> "Precision":
        matmuls, f16_accumulation, convolutions = read_switches()
        return Precision(matmuls == "tf32", f16_accumulation, matmuls == convolutions == "tf32")

    def types(self, lhs: DType, rhs: DType, result: DType, follows: Follows = Follows.MATMULS) -> Types:
        """Returns the types in which these switches multiply tensors of the given types."""
        is_convolution = follows is Follows.CONVOLUTIONS
        if lhs is DType.F32 and (self.tf32_convolutions if is_convolution else self.tf32):
            lhs = rhs = DType.TF32
        is_narrow = self.f16_accumulation and lhs is result is DType.F16 and not is_convolution
        accumulator = DType.F16 if is_narrow else accumulator_dtype(lhs)
        is_noted = lhs in _SWITCHED or follows is Follows.FORWARD_PASS
        return Types(lhs, rhs, accumulator, result, follows=follows if is_noted else None)

    def applied_to(self, spec: Spec) -> Spec:
        """Returns the spec as it must run under these switches."""
        region, types = spec.region, spec.region.types
        if types.follows not in (None, Follows.FORWARD_PASS):
            now = self.types(storage_dtype(types.lhs), storage_dtype(types.rhs), types.result, types.follows)
            # A prologue's scale may have moved past the sum, which f16 could then not hold.
            is_plain = all(plain(operand) for product in region.products for operand in product.operands)
            accumulator = now.accumulator if is_plain or now.accumulator is not DType.F16 else types.accumulator
            region = replace(region, types=replace(types, lhs=now.lhs, rhs=now.rhs, accumulator=accumulator))
        if region.softmax:  # its sums are rescaled and divided, and may be far larger than its result
            region = replace(region, types=replace(region.types, accumulator=accumulator_dtype(region.types.lhs)))
        autotune_vendor, candidate = spec.asked or (spec.autotune_vendor, spec.candidate)
        spec = replace(spec, region=region, autotune_vendor=autotune_vendor, candidate=candidate, asked=None)
        if self._library_agrees(spec):
            return spec
        ours = 0 if candidate == "vendor" else candidate
        return replace(spec, autotune_vendor=False, candidate=ours, asked=(autotune_vendor, candidate))

    def _library_agrees(self, spec: Spec) -> bool:
        """Returns whether torch's `mm` now multiplies as the region must. A convolution may need more precision.

        For a product that both passes compute, the library must also round the operands as our kernels do.
        """
        if spec.region.from_sdpa:
            return True  # its rival is no `mm`, and the switches don't bear on SDPA's fused kernels
        types = spec.region.types
        is_recomputed = types.follows is Follows.FORWARD_PASS
        if types.lhs is DType.F16:
            sums_too_narrowly = self.f16_accumulation and types.accumulator is not DType.F16
            return not sums_too_narrowly and not (is_recomputed and spec.target.arch.flushes_f16)
        return not (self.tf32 if types.lhs is DType.F32 else types.lhs is DType.TF32 and is_recomputed)


_SWITCHED = DType.F32, DType.TF32, DType.F16


def following_switches(spec: Spec, load: Callable[[Spec], Run]) -> Run:
    """Returns the function that runs the region as the switches stand. `load` gives that of one fixed spec."""
    as_compiled = load(spec)
    if spec.region.types.follows is None:
        return as_compiled
    runs: dict[object, Run] = {}

    def run(*args: Any) -> None:
        switches = read_switches()
        if switches not in runs:
            runs[switches] = load(Precision.current().applied_to(spec))
        return runs[switches](*args)

    return run
