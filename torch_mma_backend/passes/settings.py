"""Everything, apart from the graph, that the passes' result depends on."""

import hashlib
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import torch

from ..compat import require_triton
from ..ir.dtype import DType
from ..ir.region import Region, Types
from ..options import Options
from ..planning.selection import accumulator_dtype
from ..runtime.spec import Chip, Spec
from ..targets import Target


@dataclass(frozen=True)
class Precision:
    """torch's own switches."""

    tf32: bool = False
    f16_accumulation: bool = False
    tf32_convolutions: bool = False

    @staticmethod
    def current() -> "Precision":
        matmul = torch.backends.cuda.matmul
        tf32 = matmul.fp32_precision == "tf32"
        convolutions = torch.backends.cudnn.conv.fp32_precision == "tf32"  # type: ignore[attr-defined]
        return Precision(tf32, matmul.allow_fp16_accumulation, tf32 and convolutions)

    def types(self, lhs: DType, rhs: DType, result: DType) -> Types:
        if lhs is DType.F32 and self.tf32:
            lhs = rhs = DType.TF32
        narrow = self.f16_accumulation and lhs is result is DType.F16
        return Types(lhs, rhs, DType.F16 if narrow else accumulator_dtype(lhs), result)


@dataclass(frozen=True)
class Settings:
    options: Options
    targets: tuple[tuple[torch.device, Target], ...]
    precision: Precision
    weights: frozenset[int] = frozenset()  # which of the graph's inputs are parameters
    freezing: bool = False
    cuda_graphs: bool = False
    max_autotune: bool = False
    deterministic: bool = False

    def target(self, device: torch.device) -> Target | None:
        return dict(self.targets).get(device)

    def spec(self, region: Region, target: Target, device: torch.device) -> Spec:
        options = self.options
        may_tune = options.candidate == "auto" and not (options.batch_invariant or self.deterministic)
        # A convolution may have to keep all of f32 where torch's `mm` would use tf32.
        vendor_rounds = self.precision.tf32 and region.types.lhs is DType.F32
        return Spec(
            region,
            Chip.of(target),
            interpreted=device.type != "cuda",
            batch_invariant=options.batch_invariant,
            tuned=may_tune,
            autotune_vendor=may_tune and options.coverage == "auto" and not vendor_rounds,
            max_autotune=may_tune and self.max_autotune,
            candidate=0 if vendor_rounds and options.candidate == "vendor" else options.candidate,
        )

    @property
    def key(self) -> str:
        """For Inductor's caches."""
        return hashlib.sha256(f"{_source_digest()} {require_triton()} {self}".encode()).hexdigest()


@cache
def _source_digest() -> str:
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
