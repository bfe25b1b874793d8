"""Data tiling: the layouts in which operands are packed for the matrix cores. `ir/encoding.py` has their record.

packing.py   which operands are packed, and the target-neutral request for an encoding
tiling.py    the encoding that a request becomes on a target, from its intrinsic's lane layouts
"""
