"""Loads, compiles, launches and interprets generated kernels."""
