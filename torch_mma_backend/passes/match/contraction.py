"""A matched contraction, and the refusal to match one."""

from dataclasses import dataclass

from torch.fx import Node

from ...ir.indexing import IndexMap
from ...ir.program import Memory
from ...ir.region import Types
from ...ir.sizes import Size
from ...targets import Target


@dataclass(frozen=True)
class Placed:
    node: Node
    index_map: IndexMap


@dataclass(frozen=True)
class Contraction:
    """`node = alpha * scales * (lhs @ rhs) + beta * bias`."""

    node: Node
    target: Target
    types: Types
    batch: Size
    m: Size
    n: Size
    k: Size
    lhs: Placed
    rhs: Placed
    result: IndexMap
    bias: Placed | None = None
    alpha: float = 1
    beta: float = 1
    scales: tuple[Placed, ...] = ()
    block_scales: tuple[Memory, ...] = ()  # those that vary along K
    groups: tuple[Node, int, str] | None = None  # their ends, their count and their axis

    @property
    def widens_nvfp4(self) -> bool:
        """Whether the chip has no instruction for it, so that prologues apply the block scales."""
        return bool(self.block_scales) and self.types.scaling is None
