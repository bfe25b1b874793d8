"""A process that forks while its other threads use Triton."""

import multiprocessing
import threading
import time
from contextlib import ExitStack, contextmanager

import pytest
import torch
import triton
import triton.language as tl

from torch_mma_backend.compat import gate
from torch_mma_backend.compat.interpreter import launch as interpreter

pytestmark = [pytest.mark.seam, pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")]


@triton.jit
def store_seven(out):
    tl.store(out, 7)


@contextmanager
def in_mid_kernel():
    with gate.interpreting(), interpreter._patched():
        yield


def language():
    return [vars(owner).get(name) for (owner, name), _ in interpreter._replacements()]


def child(unpatched):
    assert language() == unpatched
    out = torch.zeros(1, dtype=torch.int32)
    worker = threading.Thread(target=interpreter.interpret, args=(store_seven, (1,), (out,)))
    worker.start()
    worker.join()
    with gate.compiling():
        assert out.item() == 7


def exit_code(target, *args):
    process = multiprocessing.get_context("fork").Process(target=target, args=args)
    process.start()
    process.join(20)
    process.kill()
    return process.exitcode


@pytest.mark.parametrize("busy", [in_mid_kernel, gate.compiling])
def test_a_child_can_interpret_and_compile(busy):
    unpatched = language()
    entered = threading.Event()

    def work():
        with busy():
            entered.set()
            time.sleep(0.3)

    thread = threading.Thread(target=work)
    thread.start()
    entered.wait()
    assert exit_code(child, unpatched) == 0
    thread.join()


@pytest.mark.parametrize("held", [[gate.compiling], [gate.compiling, gate.compiling], [gate.interpreting]])
def test_a_thread_that_forks_does_not_wait_for_itself(held):
    with ExitStack() as stack:
        for lock in held:
            stack.enter_context(lock())
        assert exit_code(int) == 0
    child(language())
