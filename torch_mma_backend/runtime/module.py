"""Loads a generated file, and gives its launch functions, its kernels and their machine code."""

import hashlib
import linecache
import sys
import types
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from typing import Any

import torch

from ..compat import triton_release
from ..compat.compiler import MachineCode
from ..compat.descriptors import describe
from ..compat.gate import compiling
from ..errors import CompileError
from ..planning.launches import generate
from ..planning.plan import Plan, Variant
from ..strategies.schedule import Candidate, Schedule
from .cpu_library import CpuLibrary
from .kernels import GpuKernel, InterpretedKernel, LoadedKernel
from .spec import Spec

Run = Callable[..., None]

# What a fault in our own code generation raises. MalformedIR is an AssertionError.
_OUR_FAULTS = (
    AssertionError, ArithmeticError, AttributeError, LookupError, NameError, RuntimeError, StopIteration, SyntaxError,
    TypeError, ValueError,
)  # fmt: skip


class LoadedModule:
    """Runs the file as it was generated, but for the objects behind the names of its kernels and descriptors."""

    def __init__(self, spec: Spec, plan: Plan) -> None:
        try:
            self.generated = generate(spec.region, plan, replace(spec.target, triton=triton_release()))
            self.namespace = _execute(self.generated.name, self.generated.source)
        except _OUR_FAULTS as error:
            raise CompileError(f"Generating its code failed with {type(error).__name__}: {error}") from error
        if spec.interpreted:
            self.namespace["torch"] = CpuLibrary(swizzled_scales=spec.target.arch.platform.swizzles_mx_scales)
        else:
            self.namespace["TensorDescriptor"] = describe
        stand_in = InterpretedKernel if spec.interpreted else GpuKernel
        for kernel in (kernel for launch in self.generated.launches.values() for kernel in launch.kernels):
            self.namespace[kernel.name] = stand_in(kernel, self.namespace[kernel.name])

    def launch(self, schedule: Schedule) -> Run:
        """Returns the file's function for a schedule. It takes what the file's `run` takes, and no empty sizes."""
        return self.namespace[self.generated.launches[schedule].name]

    def rehearse(self, schedule: Schedule, args: Sequence[Any]) -> None:
        """Loads the machine code that a launch with these meta tensors would, and launches nothing."""
        names = dict(self.namespace)
        for name, value in self.namespace.items():
            if isinstance(value, LoadedKernel):
                names[name] = defaultdict(lambda load=value.load: load)  # type: ignore[misc]
            elif isinstance(value, types.FunctionType) and value.__globals__ is self.namespace:
                names[name] = types.FunctionType(value.__code__, names, name, value.__defaults__)
        names["torch"] = _NoLibrary()
        names[self.generated.launches[schedule].name](*args)

    def kernels(self, schedule: Schedule) -> list[LoadedKernel]:
        return [self.namespace[kernel.name] for kernel in self.generated.launches[schedule].kernels]

    def product(self, schedule: Schedule) -> LoadedKernel:
        """Returns the schedule's first kernel that multiplies. A norm's kernel may come before it."""
        launch = self.generated.launches[schedule]
        step = Candidate(schedule, launch.steps).product
        assert step, "the library multiplies"
        return self.namespace[launch.built[step.suffix].name]

    def compile(self, schedule: Schedule) -> None:
        """Raises CompileError unless the machine code for the usual call compiles, fits, and is free of hazards."""
        self.machine_code(schedule)

    def machine_code(self, schedule: Schedule) -> list[MachineCode]:
        return [kernel.machine_code() for kernel in self.kernels(schedule)]


class _NoLibrary:
    """Stands in for torch, with functions that do nothing."""

    def __getattr__(self, name: str) -> Any:
        found = getattr(torch, name)
        return (lambda *args, **kwargs: torch.empty(0, device="meta")) if callable(found) else found


@lru_cache(maxsize=1024)
def module_for(spec: Spec, variant: Variant | None = None, schedule: Schedule | None = None) -> LoadedModule:
    """Loads the region's file, or for a schedule other than a range's planned one, a file with just that schedule."""
    if variant is None or schedule is None:
        return LoadedModule(spec, spec.plan)
    if schedule == variant.schedule:
        with suppress(CompileError):  # the kernel that can't be generated may be another range's
            return module_for(spec)
    alone = replace(variant, limits=(), schedule=schedule, reason=f"in place of {variant.schedule}")
    return LoadedModule(spec, replace(spec.plan, variants=(alone,)))


def build(spec: Spec, variant: Variant, schedule: Schedule) -> Run:
    """Returns a candidate's launch function, once its usual machine code is accepted. Raises CompileError."""
    module = module_for(spec, variant, schedule)
    module.compile(schedule)
    return module.launch(schedule)


def _execute(name: str, source: str) -> dict[str, Any]:
    """Runs a file from memory, so that there is none to go stale. Triton reads its source through `linecache`."""
    module = types.ModuleType(f"{name}_{hashlib.sha256(source.encode()).hexdigest()[:16]}")
    module.__file__ = f"{module.__name__}.py"
    linecache.cache[module.__file__] = len(source), None, source.splitlines(keepends=True), module.__file__
    sys.modules[module.__name__] = module
    with compiling():
        exec(compile(source, module.__file__, "exec"), vars(module))
    return vars(module)
