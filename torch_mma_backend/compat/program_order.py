"""Makes the interpreter run a grid's programs in a random order, as a GPU may."""

import random
from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

from .interpreter.builder import BUILDER

_start_program = type(BUILDER).set_grid_idx  # Triton's own, so that one shuffle can be nested in another


def shuffled_programs() -> AbstractContextManager[Any]:
    """Give each launch an order of its own. The orders are the same in every run."""
    generator = random.Random(0)
    order: list[int] = []

    def start_another(builder: Any, x: int, y: int, z: int) -> None:
        if x == y == z == 0:
            order[:] = generator.sample(range(builder.grid_dim[0]), builder.grid_dim[0])
        _start_program(builder, order[x], y, z)

    return mock.patch.object(type(BUILDER), "set_grid_idx", start_another)
