"""Rewrites of a kernel's IR, in the order in which they run. Each takes the body and the context."""

from .cleanup import advance_pointers, hoist_invariants, remove_dead_code
from .fp8 import promote_fp8_sums
from .hazards import stage_loops_themselves, wait_for_register_operands
from .traps import defer_traps
from .waits import keep_barriers_out_of_k_loops, sink_wait

REWRITES = (
    hoist_invariants,
    advance_pointers,
    defer_traps,
    promote_fp8_sums,
    remove_dead_code,
    wait_for_register_operands,
    stage_loops_themselves,
    keep_barriers_out_of_k_loops,
    sink_wait,
)
