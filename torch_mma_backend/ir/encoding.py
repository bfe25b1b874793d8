"""How a matrix is cut into tiles and laid out in memory, and the way back."""

import math
from dataclasses import asdict, dataclass

import torch

TILE_INDICES = (0, 1)


@dataclass(frozen=True)
class Encoding:
    """A tiled layout, in IREE's terms.

    A (K, N) weight for a 16x16x16 MFMA, for example, may have

        inner_tiles  (16, 32)            a tile is 16 of N by 32 of K ...
        inner_dims   (1, 0)              ... as its first axis is the matrix's dimension 1
        expanded     (16, 2, 4, 4)       N by lane; K by instruction, lane and element
        permutation  (0, 1, 4, 2, 3, 5)  memory order, after the two tile indices

    so it is stored as [N/16, K/32, 4, 16, 2, 4]: 64 lanes in order, each with 8 adjacent values.
    """

    inner_tiles: tuple[int, int]
    inner_dims: tuple[int, int]
    expanded: tuple[int, ...]
    permutation: tuple[int, ...]

    def __post_init__(self) -> None:
        if sorted(self.inner_dims) != [0, 1]:
            raise ValueError(f"inner_dims must be (0, 1) or (1, 0), not {self.inner_dims}")
        prefixes = {math.prod(self.expanded[:count]) for count in range(len(self.expanded) + 1)}
        if math.prod(self.expanded) != math.prod(self.inner_tiles) or self.inner_tiles[0] not in prefixes:
            raise ValueError(f"{self.expanded} does not split the axes of a {self.inner_tiles} tile")
        complete = sorted(self.permutation) == list(range(len(self.expanded) + 2))
        if not complete or self.permutation[:2] != TILE_INDICES:
            raise ValueError(f"{self.permutation} must be 0, 1 and then an order of the tile's factors")

    @property
    def order(self) -> tuple[int, ...]:
        """The permutation without the tile indices: it takes `expanded` to `memory_shape`."""
        return tuple(position - 2 for position in self.permutation[2:])

    @property
    def inverse(self) -> tuple[int, ...]:
        """The permutation that takes `memory_shape` back to `expanded`."""
        return tuple(map(self.order.index, range(len(self.expanded))))

    @property
    def memory_shape(self) -> tuple[int, ...]:
        """A tile's factors, slowest in memory first."""
        return tuple(self.expanded[position] for position in self.order)

    @property
    def transposed(self) -> bool:
        """Whether a tile's first axis runs along the matrix's columns, as for a right operand."""
        return self.inner_dims == (1, 0)

    def to_dict(self) -> dict[str, list[int]]:
        return {name: list(sizes) for name, sizes in asdict(self).items()}


def pack(x: torch.Tensor, encoding: Encoding) -> torch.Tensor:
    """Packs [..., rows, cols] into a contiguous [..., outer0, outer1, *memory_shape], padded with zeros."""
    if encoding.transposed:
        x = x.transpose(-1, -2)
    *batch, size0, size1 = x.shape
    tile0, tile1 = encoding.inner_tiles
    outer0 = (size0 + tile0 - 1) // tile0
    outer1 = (size1 + tile1 - 1) // tile1
    x = torch.nn.functional.pad(x, (0, outer1 * tile1 - size1, 0, outer0 * tile0 - size0))
    x = x.reshape(*batch, outer0, tile0, outer1, tile1).transpose(-2, -3)
    x = x.reshape(*batch, outer0, outer1, *encoding.expanded)
    return _permute_last(x, encoding.order).contiguous()


def unpack(packed: torch.Tensor, encoding: Encoding, rows: int, cols: int) -> torch.Tensor:
    """Returns the [..., rows, cols] matrix that `pack` was given."""
    *batch, outer0, outer1 = packed.shape[: packed.dim() - len(encoding.expanded)]
    tile0, tile1 = encoding.inner_tiles
    x = _permute_last(packed, encoding.inverse).reshape(*batch, outer0, outer1, tile0, tile1)
    x = x.transpose(-2, -3).reshape(*batch, outer0 * tile0, outer1 * tile1)
    if encoding.transposed:
        x = x.transpose(-1, -2)
    return x.narrow(-2, 0, rows).narrow(-1, 0, cols)


def _permute_last(x: torch.Tensor, order: tuple[int, ...]) -> torch.Tensor:
    kept = x.dim() - len(order)
    return x.permute(*range(kept), *(kept + position for position in order))
