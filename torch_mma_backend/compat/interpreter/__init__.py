"""Runs an ordinary `@triton.jit` kernel on CPU tensors, in a process that also compiles kernels.

Triton's interpreter walks the grid. `launch` sets it up, `language` supplies the language, `semantic` its typing
rules, `builder` the operations and the memory, and `numerics` the number formats.
"""

from .launch import interpret

__all__ = ["interpret"]
