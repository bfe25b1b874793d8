"""From a region and a schedule to kernel IR.

`scheduler` gives each program its tiles, and `tile` does the work on one: `statistics`, the K loops, `epilogue`.
`programs` expands pointwise programs over a `frame`, loading through `pointers` or `descriptors`.
"""
