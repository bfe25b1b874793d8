"""A way round a slow spot in CPython's stack of frames.

That stack grows in chunks of 16 KB, each of which is unmapped as soon as it is empty. A hot loop whose calls happen to
cross a chunk's end therefore maps memory on every call, which can make an interpreted kernel twice as slow.
"""

from collections.abc import Callable
from typing import TypeVar

Result = TypeVar("Result")


def with_stack_room(work: Callable[[], Result]) -> Result:
    """Do the work in a chunk that has room for over a thousand frames."""
    return work()


# A frame of just over 256 KB gets a chunk of 512 KB, and never touches its own half.
with_stack_room.__code__ = with_stack_room.__code__.replace(co_stacksize=2**15)
