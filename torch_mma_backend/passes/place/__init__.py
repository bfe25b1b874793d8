"""Passes over all of a graph's regions, which say where their tensors lie in memory."""
