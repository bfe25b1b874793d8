"""Mends Inductor's rule for fusing a read of a buffer with a write to it, in the graphs that have our passes.

The two may share a loop only if each iteration reads what it then writes. Up to torch 2.14, Inductor checks that only
for a buffer's first write, because a write gives the buffer a new name (pytorch issue 198270). So it would turn

    history[:, -1] = x @ w;  history.copy_(history.roll(-1, 1))

into one loop that reads what it has written.
"""

from typing import Any

from torch._inductor import config
from torch._inductor.scheduler import Scheduler

from .inductor import has_our_passes

_inductors_rule = Scheduler.fusable_weak_dep


def _may_fuse(scheduler: Any, dependency: Any, reader: Any, writer: Any) -> bool:
    if not _inductors_rule(scheduler, dependency, reader, writer):
        return False
    if not has_our_passes(config.post_grad_custom_pre_pass):
        return True
    names = scheduler.mutation_real_name
    (write,) = (each for each in writer.read_writes.writes if each.name == dependency.mutating_buf)
    reads = (each for each in reader.read_writes.reads if names.get(each.name) == names[write.name])
    return all(type(read) is type(write) and (read.index, read.size) == (write.index, write.size) for read in reads)


def mend_fusion_rule() -> None:
    Scheduler.fusable_weak_dep = _may_fuse  # type: ignore[method-assign,assignment]
