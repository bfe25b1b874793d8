"""From a region and a schedule to a file of Triton source. Everything here is a pure function.

launch.py     the launch plan: workspaces, guards, kernels and library calls, as data
kernel.py     one kernel: lower, rewrite, verify
  lowering/   a tile scheduler, each tile's loads and stores, and its epilogue, as kernel IR
  loops/      the K loops: how operands are loaded, and how they are multiplied
  rewrites/   named functions from kernel IR to kernel IR
printers/     kernel IR as Triton, and a launch plan as Python
module.py     links them, with the helpers that they call, into one file
"""
