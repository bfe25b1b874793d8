"""Runs PTX in NumPy, with each register an array over a block's threads. It is written from the PTX ISA.

It covers what Triton emits for sm_80 to sm_90, and raises NotImplementedError on anything else. Asynchronous work
lands as late as the ISA allows, and its destination is poison until then.
"""
