"""For tests that take a known hazard's cure away, to see that something else would notice."""

from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

import pytest

from tests.support import forget_kernels
from torch_mma_backend.codegen.kernel_ir.nodes import Effect, map_statements
from torch_mma_backend.codegen.rewrites import REWRITES
from torch_mma_backend.compat import triton_release
from torch_mma_backend.targets import hazards


def is_present(hazard):
    return triton_release() < hazard.fixed_in


def needs(hazard):
    return pytest.mark.skipif(not is_present(hazard), reason="this Triton is free of it")


@contextmanager
def generating_with(name, replacement):
    """Kernels are generated afresh, with a name in `codegen` replaced."""
    forget_kernels()
    try:
        with mock.patch(f"torch_mma_backend.codegen.{name}", replacement):
            yield
    finally:
        forget_kernels()


def without_cure(name):
    """`name` is a hazard's, such as "WGMMA_OPERAND"."""
    return generating_with(f"rewrites.hazards.{name}", replace(getattr(hazards, name), targets=()))


def without_calls(function):
    """Kernels lose every statement that calls a function for its effect, such as "tl.debug_barrier"."""

    def dropped(statement):
        return () if isinstance(statement, Effect) and statement.call.function == function else (statement,)

    return generating_with("kernel.REWRITES", (*REWRITES, lambda body, context: map_statements(body, dropped)))
