"""Keeps a graph that changes an argument from running on arguments that overlap in a way that it was not traced with.

Dynamo guards on two arguments being one tensor, but not on their sharing memory. So after

    step(state, other);  step(state, state[:])

the second call would run a graph in which writing `state` leaves `other` as it was. Such a call runs in eager.
"""

import functools
import logging
from collections import defaultdict
from collections.abc import Callable, Sequence, Set
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule

from ..compat import storage

log = logging.getLogger(__name__)


class _View(NamedTuple):
    position: int  # among the arguments
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    is_changed: bool


_Overlap = tuple[int, list[tuple[int, int]]]  # a storage's bytes, and each of its arguments' position and offset


def _overlaps(args: Sequence[Any], tensors: Sequence[int], changed: Set[int]) -> list[_Overlap]:
    """Finds the storages in which a changed argument overlaps another. `tensors` and `changed` index `args`."""
    addresses = [storage.address(args[i]) for i in tensors]
    if len(set(addresses)) == len(addresses):
        return []
    sharing = defaultdict(list)
    for i, address in zip(tensors, addresses, strict=True):
        sharing[address].append(i)
    found = []
    for group in (group for group in sharing.values() if len(group) > 1 and not changed.isdisjoint(group)):
        views = tuple(_View(i, args[i].storage_offset(), args[i].shape, args[i].stride(), i in changed) for i in group)
        if _is_a_change_seen(views):
            found.append((args[group[0]].untyped_storage().nbytes(), [(view.position, view.offset) for view in views]))
    return found


@functools.lru_cache(maxsize=256)
def _is_a_change_seen(views: tuple[_View, ...]) -> bool:
    """Returns whether a changed view may overlap another. Keys and values that merely share an allocation don't."""
    base = torch.empty(0, device="meta")
    overlapping = storage.may_overlap([base.as_strided(view.shape, view.strides, view.offset) for view in views])
    return any(views[i].is_changed for i in overlapping)


def compile_guarded(compile: Callable[[], Any], gm: GraphModule, inputs: Sequence[Any]) -> Any:
    """Compiles one of Dynamo's graphs, and puts it behind a guard if the graph changes any of its inputs."""
    tensors = storage.plain_tensors(inputs)
    if not (changed := storage.changed_inputs(gm).intersection(tensors)):
        return compile()
    traced = _overlaps(inputs, tensors, changed)
    compiled = compile()

    @functools.cache
    def say_once() -> None:
        log.warning(
            "A compiled function changes an argument, and its arguments now share memory in another way than when it "
            "was compiled. Such calls run in eager. To have them compiled, give them a function of their own."
        )

    @functools.wraps(compiled)
    def run(*args: Any) -> Any:
        if _overlaps(args, tensors, changed) == traced:
            return compiled(*args)
        say_once()
        return gm(*args)

    return run
