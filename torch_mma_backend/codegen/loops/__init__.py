"""K loops. A main loop is a way to load operands, paired with a way to multiply them.

Loads        PointerLoads, TmaLoads
Multiplier   Dot, Gemv, BlockScaledDot, MxDot, and Swapped around any dot
"""

from .main_loop import emit_loops

__all__ = ["emit_loops"]
