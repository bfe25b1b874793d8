"""Everything, apart from the graph, that the passes' result depends on."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import torch

from ..compat import require_triton
from ..ir import Region
from ..options import Options
from ..runtime.precision import Precision
from ..runtime.spec import Chip, Spec
from ..targets import Target


@dataclass(frozen=True)
class Settings:
    options: Options
    targets: Mapping[torch.device, Target]
    precision: Precision
    weights: frozenset[int] = frozenset()  # which of the graph's inputs are parameters
    freezing: bool = False
    cuda_graphs: bool = False
    max_autotune: bool = False
    deterministic: bool = False
    rounds_as_eager: bool = False  # no activation is approximated, or loses a rounding

    def spec(self, region: Region, target: Target, device: torch.device) -> Spec:
        options = self.options
        may_tune = options.candidate == "auto" and not (options.batch_invariant or self.deterministic)
        spec = Spec(
            region,
            Chip.of(target),
            interpreted=device.type != "cuda",
            batch_invariant=options.batch_invariant,
            tuned=may_tune,
            autotune_vendor=may_tune and options.coverage == "auto",
            max_autotune=may_tune and self.max_autotune,
            cuda_graphs=may_tune and self.cuda_graphs,
            candidate=options.candidate,
        )
        return self.precision.applied_to(spec)

    def for_graph(self, graph: torch.fx.Graph) -> "Settings":
        """Return the same settings for every graph, so a backward graph that compiles later keeps its forward's."""
        return self

    def key(self) -> str:
        """Return a key for Inductor's caches, which covers these settings, our source and Triton's version."""
        return hashlib.sha256(f"{_source_digest()} {require_triton()} {self}".encode()).hexdigest()


@cache
def _source_digest() -> str:
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
