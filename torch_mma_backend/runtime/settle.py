"""Checks a planned schedule against its machine code, and moves on to the next if it doesn't fit."""

import logging
import os
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache, lru_cache

from ..errors import MmaError
from ..ir.plan import Schedule, Variant
from ..targets import Target
from .history import Choice
from .program import Program, program_for
from .spec import Spec

log = logging.getLogger(__name__)

_MAX_THREADS = 16


def overflow(program: Program, schedule: Schedule, target: Target) -> str | None:
    """Why the machine code can't be launched, if it can't."""
    for code in program.machine_code(schedule):
        if code.shared_bytes > target.arch.shared_bytes:
            return f"it needs {code.shared_bytes} bytes of shared memory, of {target.arch.shared_bytes}"
        if code.tensor_memory_columns > target.arch.tensor_memory_columns:
            return f"it needs {code.tensor_memory_columns} columns of tensor memory"
    return None


@cache
def compilers() -> ThreadPoolExecutor:
    """Threads will do, since Triton and ptxas work outside the interpreter lock."""
    return ThreadPoolExecutor(min(os.cpu_count() or 1, _MAX_THREADS), "mma-compile")


@lru_cache(maxsize=4096)
def settle_soon(spec: Spec, variant: Variant) -> Future[Choice]:
    """Start compiling, beside whatever else is being compiled."""
    return compilers().submit(_settle, spec, variant)


def settle(spec: Spec, variant: Variant) -> Choice:
    """The best-ranked schedule that fits and doesn't spill; failing that, the one that spills least."""
    future = settle_soon(spec, variant)
    if future.exception():
        settle_soon.cache_clear()  # the cause, such as a full disk, may be gone next time
    return future.result()


os.register_at_fork(after_in_child=compilers.cache_clear)
os.register_at_fork(after_in_child=settle_soon.cache_clear)


def _settle(spec: Spec, variant: Variant) -> Choice:
    passed_over: list[str] = []
    spilling: dict[int, Choice] = {}
    for schedule in (variant.schedule, *variant.alternatives):
        program = program_for(spec, variant, schedule)
        problem = overflow(program, schedule, spec.target)
        if problem is None:
            spills = sum(code.spills for code in program.machine_code(schedule))
            if not spills:
                return Choice(schedule, tuple(passed_over))
            if spills in spilling and _uses_stack(spec):
                break
            spilling.setdefault(spills, Choice(schedule, tuple(passed_over)))
            problem = f"it spills {spills} registers"
        log.info("%s: passed over %s, as %s", program.generated.name, schedule, problem)
        passed_over.append(f"passed over {schedule}: {problem}")
    if not spilling:
        raise MmaError(f"No kernel for this matmul fits {spec.target.name}. " + "; ".join(passed_over))
    return spilling[min(spilling)]


def _uses_stack(spec: Spec) -> bool:
    """NVIDIA's trigonometry keeps a table on the stack, which no other tile would be rid of."""
    return any(op.kind in ("sin", "cos", "tan") for op in spec.region.ops())
