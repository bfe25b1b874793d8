"""IREE's MMA config: which instruction, and how subgroups share a workgroup's tile."""

from dataclasses import dataclass
from math import gcd

MNK = tuple[int, int, int]


@dataclass(frozen=True)
class Budget:
    """The most that a distribution may use. All three are powers of two."""

    subgroups: int  # in a workgroup
    mn_tiles: int  # accumulator tiles in a subgroup
    k_tiles: int  # instructions along K in one step of the loop


@dataclass(frozen=True)
class Distribution:
    subgroups: tuple[int, int]  # along M and N
    tiles: MNK  # instructions that one subgroup runs along M, N and K

    def tile(self, shape: MNK) -> MNK:
        """The workgroup's tile, for an instruction of this shape."""
        return (
            self.subgroups[0] * self.tiles[0] * shape[0],
            self.subgroups[1] * self.tiles[1] * shape[1],
            self.tiles[2] * shape[2],
        )


def distribute(sizes: MNK, shape: MNK, budget: Budget) -> Distribution:
    """Spend the budget on a problem of `sizes`, which are rounded up to whole instructions.

    M gets the square root of the budget if it has more than enough tiles for that, and N the rest.
    Otherwise N is served first. 256x256x256 on 16x16x16 with Budget(4, 8, 2) gives subgroups (2, 2) and
    tiles (2, 4, 2): a 64x128x32 tile.
    """
    count_m, count_n, count_k = (-(-size // step) for size, step in zip(sizes, shape, strict=True))
    root_subgroups = 1 << (budget.subgroups.bit_length() // 2)
    root_tiles = 1 << ((budget.mn_tiles.bit_length() - 1) // 2)
    share = root_subgroups * root_tiles
    if count_m > share and count_m % share == 0:
        subgroups_m, tiles_m = root_subgroups, root_tiles
        subgroups_n, tiles_n = _serve(count_n, budget.subgroups // subgroups_m, budget.mn_tiles // tiles_m)
    else:
        subgroups_n, tiles_n = _serve(count_n, budget.subgroups, budget.mn_tiles)
        subgroups_m, tiles_m = _serve(count_m, budget.subgroups // subgroups_n, budget.mn_tiles // tiles_n)
    return Distribution((subgroups_m, subgroups_n), (tiles_m, tiles_n, gcd(count_k, budget.k_tiles)))


def _serve(count: int, subgroups: int, tiles: int) -> tuple[int, int]:
    taken = gcd(count, subgroups)
    return taken, gcd(count // taken, tiles)
