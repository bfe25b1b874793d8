"""From a region and a config to kernel IR.

`schedulers` give each program its tiles, and `tile` does the work on one: statistics, the family's main loop around a
`k_loop`, and the `epilogue`. `programs` expands pointwise programs over a `frame`, with its `reductions`, and loads
through `pointers` or `descriptors`.
"""
