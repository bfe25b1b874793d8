"""Mends three faults of Inductor's, in the graphs that have our passes."""

import re
from typing import Any

from torch._inductor import config
from torch._inductor.codegen.wrapper import PythonWrapperCodegen
from torch._inductor.dependencies import StarDep, WeakDep
from torch._inductor.scheduler import Scheduler, SchedulerNode
from torch._inductor.virtualized import V

from .inductor import has_our_passes

_inductors_rule = Scheduler.fusable_weak_dep
_inductors_return = PythonWrapperCodegen.generate_return
_inductors_resize = SchedulerNode.recompute_size_and_body


def _may_fuse(scheduler: Any, dependency: Any, reader: Any, writer: Any) -> bool:
    """Let a read and a write share a loop only if each iteration reads what it writes.

    Up to 2.14, Inductor checks that only for a buffer's first write, because a write gives the buffer a new name
    (pytorch issue 198270). So `history[:, -1] = x @ w; history.copy_(history.roll(-1, 1))` would become one loop that
    reads what it has written.
    """
    if not _inductors_rule(scheduler, dependency, reader, writer):
        return False
    if not has_our_passes(config.post_grad_custom_pre_pass):
        return True
    names = scheduler.mutation_real_name
    (write,) = (dep for dep in writer.read_writes.writes if dep.name == dependency.mutating_buf)
    reads = (dep for dep in reader.read_writes.reads if names.get(dep.name) == names[write.name])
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


def _return_with_shared_versions(wrapper: Any, results: list[str]) -> None:
    """Give a forward graph's views of one buffer one version counter, as real views have.

    Otherwise autograd would not notice that the caller has changed the logits, of which it saved another view.
    """
    is_forward = type(wrapper) is PythonWrapperCodegen and not (V.graph.is_backward or V.graph.is_inference)
    if is_forward and has_our_passes(config.post_grad_custom_pre_pass):
        buffers = [re.sub(r"^reinterpret_tensor\((\w+),.*", r"\1", result) for result in results]
        results = list(results)
        for i, buffer in enumerate(buffers):
            if buffer != results[i] and buffers.count(buffer) > 1:
                wrapper.wrapper_call.writeline(f"mma_view{i} = {buffer}.detach(); mma_view{i}.data = {results[i]}")
                results[i] = f"mma_view{i}"
    _inductors_return(wrapper, results)


def mend_inductor() -> None:
    SchedulerNode.recompute_size_and_body = _resize_loop  # type: ignore[method-assign,assignment]
    Scheduler.fusable_weak_dep = _may_fuse  # type: ignore[method-assign,assignment]
    PythonWrapperCodegen.generate_return = _return_with_shared_versions  # type: ignore[method-assign,assignment]
