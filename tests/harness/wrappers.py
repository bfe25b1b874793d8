"""Checks each wrapper that Inductor writes, whatever the values: its reuse of buffers, and its streams."""

import builtins
from collections import defaultdict
from contextlib import contextmanager, nullcontext
from unittest import mock

import torch
from torch._dynamo.variables import streams
from torch._inductor import ir
from torch._inductor.codegen.wrapper import PythonWrapperCodegen
from torch._inductor.dependencies import WeakDep
from torch._inductor.virtualized import V

from tests.support import GPU

# On a CPU, Inductor's wrapper enters streams that it has not defined, and nothing can wait for one.
_STREAMS = dict.fromkeys(["default_stream", "stream1", "stream2", "stream3"], nullcontext())

_stream_by_index = streams._get_stream_by_index


class IdleStream(nullcontext):
    def wait_stream(self, other):
        pass


def _idle_at_run_time(index):
    return _stream_by_index(index) if torch.compiler.is_compiling() else IdleStream()


@contextmanager
def checked_wrappers():
    """Yields a list, which gains a sentence for each fault."""
    faults = []
    reuse = PythonWrapperCodegen.make_buffer_reuse
    generate = PythonWrapperCodegen.generate

    def checked_reuse(wrapper, old, new, *args, **kwargs):
        faults.extend(_early_reuse(old.get_name(), new.get_name()))
        return reuse(wrapper, old, new, *args, **kwargs)

    def checked_generate(wrapper, *args, **kwargs):
        faults.extend(_unordered_reads())
        return generate(wrapper, *args, **kwargs)

    with (
        mock.patch.multiple(PythonWrapperCodegen, make_buffer_reuse=checked_reuse, generate=checked_generate),
        mock.patch.multiple(builtins, create=True, **_STREAMS),
        nullcontext() if GPU else mock.patch.object(streams, "_get_stream_by_index", _idle_at_run_time),
    ):
        yield faults


def _allocation(name):
    """The buffer that owns the memory: beneath the names that writes give, and beneath the pieces of a `cat`."""
    name = V.graph.scheduler.mutation_real_name.get(name, name)
    layout = getattr(V.graph.try_get_buffer(name), "layout", None)
    return _allocation(layout.view.get_name()) if isinstance(layout, ir.NonOwningLayout) else name


def _kernels():
    """Each launch, with the allocations that it reads and those that it writes."""
    for node in V.graph.scheduler.nodes:
        if not isinstance(getattr(node, "node", None), ir.NopKernel):
            reads = {_allocation(dep.name) for dep in node.read_writes.reads if not isinstance(dep, WeakDep)}
            yield node, reads, {_allocation(name) for name in node.get_buffer_names()}


def _early_reuse(old, new):
    is_taken = False
    for node, reads, writes in _kernels():
        if is_taken and old in reads:
            yield f"{new} takes the memory of {old}, which {node.get_name()} has yet to read"
        is_taken |= new in writes


def _unordered_reads():
    """Of what one of our calls writes, or by one of them, with no wait between the streams."""
    writers = defaultdict(list)
    waited = {}  # for a waiting stream and another: the position of the last wait
    for position, (node, reads, writes) in enumerate(_kernels()):
        operation = node.get_nodes()[0].node
        if "wait_stream" in str(getattr(operation, "op_overload", "")):
            waited[tuple(operation.constant_args)] = position
            continue
        stream = getattr(operation, "stream_idx", None)
        is_ours = hasattr(operation, "call")
        for name in reads:
            for when, theirs, was_ours in writers[name]:
                is_ordered = stream == theirs or None in (stream, theirs) or waited.get((stream, theirs), -1) > when
                if not is_ordered and (is_ours or was_ours):
                    yield f"{node.get_name()} reads {name} on stream {stream}, without waiting for stream {theirs}"
        for name in writes:
            writers[name].append((position, stream, is_ours))
