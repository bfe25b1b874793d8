"""What all kernel families build their code from. Everything here is a pure function.

config.py     how one kernel runs, and what a family must supply
steps.py      the steps of a call: kernels, library calls and workspaces, as data
kernel.py     one kernel: lower, rewrite, verify
  lowering/   tile schedulers, loads, K loops, reductions and epilogues, as kernel IR
  rewrites/   named functions from kernel IR to kernel IR
printers/     kernel IR as Triton, and steps as Python
module.py     links them, with the helpers that they call, into one file
"""
