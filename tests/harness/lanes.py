"""Enumerates a lane layout, so that tests can compare it with Triton's and with the ISA manuals' tables."""

import itertools


def coordinates(layout, lane):
    """What `lane` holds, in row-major order of the outer indices and then the element indices."""
    places = [lane // axis.stride % axis.thread if axis.stride else 0 for axis in layout.axes]
    return [
        tuple(
            (o * axis.thread + place) * axis.element + e
            for axis, place, o, e in zip(layout.axes, places, outer, element, strict=True)
        )
        for outer in itertools.product(*map(range, layout.outer))
        for element in itertools.product(*map(range, layout.element))
    ]
