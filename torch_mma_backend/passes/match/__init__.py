"""Finds contractions, and maps their tensors onto the axes b, m, n and k."""
