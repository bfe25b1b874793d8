"""Mends two faults in how Inductor fuses loops around a write, in the graphs that have our passes.

A read and a write may share a loop only if each iteration reads what it writes. Up to 2.14, Inductor checks that only
for a buffer's first write, because a write gives the buffer a new name (pytorch issue 198270). So it would turn

    history[:, -1] = x @ w;  history.copy_(history.roll(-1, 1))

into one loop that reads what it has written. `_resize_loop` mends the other fault.
"""

from typing import Any

from torch._inductor import config
from torch._inductor.dependencies import StarDep, WeakDep
from torch._inductor.scheduler import Scheduler, SchedulerNode

from .inductor import has_our_passes

_inductors_rule = Scheduler.fusable_weak_dep
_inductors_resize = SchedulerNode.recompute_size_and_body


def _may_fuse(scheduler: Any, dependency: Any, reader: Any, writer: Any) -> bool:
    if not _inductors_rule(scheduler, dependency, reader, writer):
        return False
    if not has_our_passes(config.post_grad_custom_pre_pass):
        return True
    names = scheduler.mutation_real_name
    (write,) = (each for each in writer.read_writes.writes if each.name == dependency.mutating_buf)
    reads = (each for each in reader.read_writes.reads if names.get(each.name) == names[write.name])
    return all(type(read) is type(write) and (read.index, read.size) == (write.index, write.size) for read in reads)


def _resize_loop(node: Any, *args: Any, **kwargs: Any) -> None:
    """To fuse two CPU loops, torch 2.11 resizes one, and then forgets which earlier writes and reads it must follow."""
    before = list(node.read_writes.reads)
    _inductors_resize(node, *args, **kwargs)
    if has_our_passes(config.post_grad_custom_pre_pass):
        after = node.read_writes.reads
        names = {read.name for read in after}
        for read in before:
            if isinstance(read, StarDep | WeakDep) and read not in after:
                node.add_fake_dep(read)
            elif read.name not in names:  # the name that an earlier write gave the buffer
                node.add_fake_dep(StarDep(read.name))


def mend_loop_fusion() -> None:
    SchedulerNode.recompute_size_and_body = _resize_loop  # type: ignore[method-assign,assignment]
    Scheduler.fusable_weak_dep = _may_fuse  # type: ignore[method-assign,assignment]
