"""Thin printers, which decide nothing: `kernel` prints kernel IR as Triton, and `launcher` a launch plan as Python."""
