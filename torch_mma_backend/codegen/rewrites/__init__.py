"""Rewrites of a kernel's IR, in the order in which they run. Each takes the body and the context."""

from .barriers import keep_barriers_out_of_k_loops
from .cleanup import advance_pointers, hoist_invariants, remove_dead_code
from .fp8 import promote_fp8_sums
from .pdl import sink_wait
from .ping_pong import stage_loops_themselves
from .traps import defer_traps
from .wgmma import wait_for_register_operands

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
