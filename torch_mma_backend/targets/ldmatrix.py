"""The 18 forms of NVIDIA's ldmatrix, which moves matrices from shared memory to registers."""

from dataclasses import dataclass

PREFIX = "ldmatrix.sync.aligned"


@dataclass(frozen=True)
class Ldmatrix:
    shape: tuple[int, int]
    count: int  # matrices loaded at once
    transposed: bool
    element: str  # as in PTX; "b8x16.b4x16_p64" pads 4-bit values to bytes
    since: int  # the first compute capability that has it

    @property
    def name(self) -> str:
        rows, columns = self.shape
        layout = ".trans" if self.transposed else ""
        return f"{PREFIX}.m{rows}n{columns}.x{self.count}{layout}.shared.{self.element}"

    @property
    def registers(self) -> int:
        """Return the 32-bit registers that each lane receives."""
        return self.count * self.shape[0] // 8


_PADDED = ("b8x16.b6x16_p32", "b8x16.b4x16_p64")

LDMATRIX = (
    *(Ldmatrix((8, 8), count, transposed, "b16", 75) for transposed in (False, True) for count in (1, 2, 4)),
    *(Ldmatrix((8, 16), count, False, element, 100) for element in _PADDED for count in (1, 2, 4)),
    *(Ldmatrix((16, 16), count, True, element, 100) for element in ("b8", *_PADDED) for count in (1, 2)),
)


def forms(capability: int) -> tuple[Ldmatrix, ...]:
    return tuple(form for form in LDMATRIX if form.since <= capability)
