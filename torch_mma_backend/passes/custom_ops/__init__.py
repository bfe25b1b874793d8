"""The operators that the passes put into a graph, `torch.ops.mma`."""
