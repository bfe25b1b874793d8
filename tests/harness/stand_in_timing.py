"""Streams, events and CUDA graphs for the stand-in driver, so that the code which times a GPU runs unchanged.

Nothing is computed or measured. The device's time advances by what a test says that each launch takes.
"""

import threading
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest import mock

import torch

from torch_mma_backend.runtime import clocks

_CLEARING = 1000.0  # microseconds, which keep Triton's number of repeats small


class Device:
    """`microseconds(launch, in_graph)` prices a launch. The vendor's GEMM is a launch named "vendor"."""

    def __init__(self, driver, microseconds):
        self.driver = driver
        self.microseconds = microseconds
        self.now = 0.0
        self.host_microseconds = lambda launch: 1.0
        self.host_seconds = 0.0
        self.graphs = []
        self.capturing = None
        self.launches = []
        self.can_capture = True
        self.spoils_captures = False
        self.recording_pools = []  # to which the allocator sends a capture's memory
        self.generator = Generator()

    def append(self, launch):
        self.host_seconds += self.host_microseconds(launch) / 1e6
        if self.capturing is None:
            self.launches.append(launch)
            self.now += self.microseconds(launch, False)
        else:
            assert launch.stream == self.capturing.stream, "a launch on another stream is not captured"
            self.capturing.launches.append(launch)

    def clear_l2(self, buffer):
        self.now += _CLEARING

    def synchronize(self):
        assert self.capturing is None, "a capture can't wait for the device"

    @contextmanager
    def on(self, stream):
        before = self.driver.stream
        self.driver.stream = stream.number
        try:
            yield
        finally:
            self.driver.stream = before


class Generator:
    def __init__(self):
        self.state = object()

    def graphsafe_get_state(self):
        return self.state

    def graphsafe_set_state(self, state):
        self.state = state

    def clone_state(self):
        return object()


class Stream:
    def __init__(self, number):
        self.number = number

    def wait_stream(self, other):
        assert other.number != self.number


class Event:
    def __init__(self, device):
        self.device = device

    def record(self):
        self.time = self.device.now

    def elapsed_time(self, end):
        return (end.time - self.time) / 1000


class Graph:
    def __init__(self, device):
        self.device = device
        self.launches = []

    def pool(self):
        return self.memory

    def capture_begin(self, pool=None, capture_error_mode="global"):
        device = self.device
        self.memory = pool or object()
        self.random_state = device.generator.state
        assert device.driver.stream != 0, "the default stream can't be captured"
        if not device.can_capture:
            raise RuntimeError("operation not permitted when stream is capturing")
        self.stream = device.driver.stream
        self.mode = capture_error_mode
        self.thread = threading.current_thread()
        self.loads = len(device.driver.loads)
        device.capturing = self
        device.recording_pools.append(self.memory)

    def capture_end(self):
        assert len(self.device.driver.loads) == self.loads, "a kernel was loaded during the capture"
        self.device.capturing = None
        if self.device.spoils_captures:
            raise RuntimeError("operation failed due to a previous error during capture")
        self.device.recording_pools.remove(self.memory)
        self.device.graphs.append(self)

    def replay(self):
        self.device.now += sum(self.device.microseconds(launch, True) for launch in self.launches)


@contextmanager
def timed_device(driver, microseconds):
    """Within `stand_in_driver`. CPU tensors then pass for the GPU's."""
    device = Device(driver, microseconds)

    def vendor(*args, out):
        device.append(SimpleNamespace(name="vendor", stream=driver.stream, args=[tensor.data_ptr() for tensor in args]))

    @contextmanager
    def capture(graph):
        graph.capture_begin()
        yield
        graph.capture_end()

    def stop_recording(index, pool):
        device.recording_pools.remove(pool)

    cuda = {
        "Stream": lambda index=None: Stream(1),
        "stream": device.on,
        "current_stream": lambda index=None: Stream(driver.stream),
        "current_device": driver.get_current_device,
        "is_current_stream_capturing": lambda: device.capturing is not None,
        "set_device": lambda index: None,
        "default_generators": [device.generator],
        "synchronize": device.synchronize,
        "Event": lambda enable_timing: Event(device),
        "CUDAGraph": lambda: Graph(device),
        "graph": capture,
        "graph_pool_handle": object,
    }
    benchmarking = {
        "launches": device,
        "get_device_interface": lambda: torch.cuda,
        "get_empty_cache_for_benchmark": lambda: None,
        "clear_cache": device.clear_l2,
    }
    with ExitStack() as stack:
        stack.callback(clocks._capture_stream.cache_clear)
        stack.enter_context(mock.patch.multiple(torch.cuda, **cuda))
        stack.enter_context(mock.patch.multiple(driver, create=True, **benchmarking))
        stack.enter_context(mock.patch.object(torch._C, "_cuda_endAllocateToPool", stop_recording, create=True))
        stack.enter_context(mock.patch.object(torch.Tensor, "is_cuda", True))
        stack.enter_context(mock.patch.object(torch, "mm", vendor))
        stack.enter_context(mock.patch.dict(clocks._first_graphs, clear=True))
        stack.enter_context(mock.patch.object(clocks, "perf_counter", lambda: device.host_seconds))
        yield device
