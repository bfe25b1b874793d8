"""What all kernel families build their code from. Everything here is a pure function.

config.py     how one kernel runs, and what a family must supply
steps.py      the steps of a call: kernels, library calls and workspaces, as data
kernel.py     one kernel: lower, rewrite, verify
  lowering/   tile schedulers, loads, K loops, reductions and epilogues, as kernel IR
  kernel_ir/  typed expressions over tiles, and their source
  rewrites/   named functions from kernel IR to kernel IR
module.py     prints kernels and steps, with the helpers that they call, as one file
"""
