"""Runs AMDGCN assembly in NumPy, a wave at a time, with each vector register an array over the wave's lanes.

It covers what Triton emits for CDNA3, CDNA4 and RDNA, and raises NotImplementedError on anything else. A load's
destination must not be used before an s_waitcnt has covered it.
"""
