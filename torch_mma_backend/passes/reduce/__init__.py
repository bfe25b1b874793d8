"""Keeps a product out of memory where the program only reduces it, as a search and a loss do.

family.py     follows a product to all that uses it
split.py      cuts each reduction in two: runs, for the product's kernel, and their combination, for Inductor
recompute.py  lets a backward pass compute the product again, a band of columns at a time
unrounded.py  keeps that product in f32, so that both passes have the same values
joint.py      decides on that, and respells the forward pass so that it can be split later
sources.py    saves what that is computed from, as the forward pass had it
slicing.py    rebuilds a value for a slice of one of its dimensions
editor.py     adds nodes, and takes them away again
"""
