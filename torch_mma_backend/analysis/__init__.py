"""Facts about a region on a target. Everything here is a pure function, and knows of no kernel.

narrow_dimension.py   which of M and N is narrow, dynamic sizes included
intrinsic.py          which MMA instructions may multiply its types
accumulator.py        in what type they sum, and how the sum is cast
ranges.py             the ranges that a dynamic size is cut into
work.py               the FLOPs, bytes and instructions that the cost model needs
addressing.py         what TMA can describe, when offsets need 64 bits, and what a stride wastes
problem.py            all of that for one range of sizes, and what an estimate of a kernel holds
"""
