"""Runs our kernels' machine code with no GPU, and looks for races. `docs/machine-code.md` says what is modelled.

launches     runs a program's regions in the interpreter, under the schedules that a test picks
watching     shows each load and store of the interpreter
races        finds races between programs in those accesses
recording    keeps one interpreted launch with its assembly
execution    runs that assembly in `ptx` or `amdgcn`, and compares what it writes
"""
