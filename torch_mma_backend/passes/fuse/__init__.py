"""Stage 3: forms a region around each contraction. It leaves the graph as it is."""
