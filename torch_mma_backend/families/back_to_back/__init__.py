"""Back-to-back GEMM: one program takes its rows through every product of a chain, and keeps them on chip.

layout.py     how each layer's columns are computed, and what can't be chained
estimate.py   the resources and the time
code.py       the kernel's body
"""

import itertools
from collections.abc import Hashable, Iterator
from functools import lru_cache

from ...analysis.problem import Problem
from ...codegen.config import Config, Context
from ...codegen.kernel_ir import ops
from ...codegen.kernel_ir.nodes import Index
from ...errors import Cause, Refusal
from ...ir import DType
from ...ir.sizes import next_power_of_two
from ...targets import Opcode
from .code import emit_chain
from .estimate import BackToBackEstimate
from .layout import MAX_HELD, Walk, walks

# Rows and warps. With 16 rows or more to each warp, a warp keeps its own rows from layer to layer.
_SHAPES = ((16, 4), (32, 4), (64, 4), (128, 4), (128, 8), (256, 8))
_N_CHUNKS = (32, 64, 128, 256)
_DEPTH_BYTES = (64, 128, 256, 512)


class BackToBack(Config):
    """The tile is a program's rows, the columns of an n_chunk, and a K loop's depth."""

    family = "back-to-back"
    kind = "chained"
    many_rows = 2**16

    @classmethod
    def refusal(cls, problem: Problem) -> Refusal | None:
        if not problem.region.is_chain:
            return Refusal(Cause.STRUCTURE, "no product takes another's result")
        if problem.region.softmax:
            return Refusal(Cause.STRUCTURE, "a softmax lies between its products")
        return None if problem.aligned else Refusal(Cause.LAYOUT, "its registers are estimated for wide loads")

    @classmethod
    def configs(cls, problem: Problem) -> Iterator[Config]:
        """Only those that fit the chip are offered."""
        chain = problem.region
        selection = problem.selection
        if not selection.intrinsics:
            return  # as for a chain that formed while tf32 was on, and is called while it is off
        has_chunks = set(walks(chain)) != {Walk.HELD}
        has_k_loop = any(product.k > MAX_HELD for product in chain.products)
        chunks = _N_CHUNKS if has_chunks else (next_power_of_two(max(chain.layer_widths)),)
        depths = [size // selection.lhs.bytes for size in _DEPTH_BYTES] if has_k_loop else [next_power_of_two(chain.k)]
        stages = (2, 3, 4) if (has_chunks or has_k_loop) and problem.target.arch.platform.has_cp_async else (2,)
        mfma_size = 16 if selection.intrinsics[0].opcode is Opcode.MFMA else 0
        shapes = (shape for shape in _SHAPES if shape[0] <= max(next_power_of_two(problem.sizes.m), _SHAPES[0][0]))
        for (rows, warps), n_chunk, depth, count in itertools.product(shapes, chunks, depths, stages):
            config = cls(
                (rows, n_chunk, depth), warps, count, accumulator=selection.accumulator,
                tf32=selection.lhs is DType.TF32, mfma_size=mfma_size,
            )  # fmt: skip
            estimate = config.estimate(problem)
            if estimate.intrinsic and estimate.resources.resident and not estimate.is_miscompiled:
                yield config.but(intrinsic=estimate.intrinsic.name)

    def estimate(self, problem: Problem) -> BackToBackEstimate:
        return _estimate(problem, self.but(intrinsic=None))

    @property
    def shape(self) -> Hashable:
        return self.tile[:2], self.warps

    def grid(self, context: Context) -> Index:
        return ops.size(context.region.batch) * ops.count_tiles(ops.size(context.region.m), self.tile[0])

    emit = staticmethod(emit_chain)

    @classmethod
    def decisions(cls, problem: Problem) -> dict[str, str]:
        layers = (f"{n} {walk}" for n, walk in zip(problem.region.layer_widths, walks(problem.region), strict=True))
        return {
            "accumulator": f"{problem.selection.accumulator}, narrowed to each layer's own type as in eager",
            "chain": f"a program takes its rows through every layer: {', '.join(layers)}",
        }


_estimate = lru_cache(maxsize=512)(BackToBackEstimate)  # the search asks again for those that `configs` has tried
