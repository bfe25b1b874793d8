"""From a region and a schedule to kernel IR.

`scheduler` gives each program its tiles, and `tile` does the work on one: `statistics`, the K loops, `epilogue`.
`chain` takes a tile of rows through several products.
`programs` expands pointwise programs over a `frame`, loading through `pointers` or `descriptors`.
"""
