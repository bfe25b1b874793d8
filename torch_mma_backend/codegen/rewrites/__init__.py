"""Rewrites of a kernel's IR, in the order in which they run. Each takes the body and the context."""

from .cleanup import advance_pointers, hoist_invariants, remove_dead_code
from .fp8 import promote_fp8_sums
from .pdl import sink_wait
from .traps import defer_traps

REWRITES = (hoist_invariants, advance_pointers, defer_traps, promote_fp8_sums, remove_dead_code, sink_wait)
