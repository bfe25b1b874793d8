"""Checks a planned schedule against its machine code, and moves on to the next if it doesn't fit."""

import logging
from dataclasses import dataclass
from functools import lru_cache

from ..errors import MmaError
from ..ir.plan import Schedule, Variant
from ..targets import Target
from .program import Program, program_for
from .spec import Spec

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Settled:
    schedule: Schedule
    program: Program
    passed_over: tuple[str, ...] = ()  # why each better-ranked schedule was not taken


def overflow(program: Program, schedule: Schedule, target: Target) -> str | None:
    """Why the machine code can't be launched, if it can't."""
    for code in program.machine_code(schedule):
        if code.shared_bytes > target.arch.shared_bytes:
            return f"it needs {code.shared_bytes} bytes of shared memory, of {target.arch.shared_bytes}"
        if code.tensor_memory_columns > target.arch.tensor_memory_columns:
            return f"it needs {code.tensor_memory_columns} columns of tensor memory"
    return None


@lru_cache(maxsize=4096)
def settle(spec: Spec, variant: Variant) -> Settled:
    """The best-ranked schedule that fits and doesn't spill; failing that, the one that spills least."""
    passed_over: list[str] = []
    spilling: dict[int, Settled] = {}
    for schedule in (variant.schedule, *variant.alternatives):
        program = program_for(spec, variant, schedule)
        problem = overflow(program, schedule, spec.target)
        if problem is None:
            spills = sum(code.spills for code in program.machine_code(schedule))
            if not spills:
                return Settled(schedule, program, tuple(passed_over))
            if spills in spilling and _uses_stack(spec):
                break
            spilling.setdefault(spills, Settled(schedule, program, tuple(passed_over)))
            problem = f"it spills {spills} registers"
        log.info("%s: passed over %s, as %s", program.generated.name, schedule, problem)
        passed_over.append(f"{schedule}: {problem}")
    if not spilling:
        raise MmaError(f"No kernel for this matmul fits {spec.target.name}. " + "; ".join(passed_over))
    return spilling[min(spilling)]


def _uses_stack(spec: Spec) -> bool:
    """NVIDIA's trigonometry keeps a table on the stack, which no other tile would be rid of."""
    return any(op.kind in ("sin", "cos", "tan") for op in spec.region.ops())
