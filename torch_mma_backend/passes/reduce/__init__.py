"""Keeps a product out of memory where the program only reduces it, as a search and a loss do.

products.py   follows a product to all that uses it
split.py      cuts each reduction in two: runs, for the product's kernel, and their combination, for Inductor
recompute.py  lets a backward pass compute the product again, a band of columns at a time
joint.py      decides on that, keeps that product in f32, and respells the forward pass for a later split
editor.py     adds nodes, such as those of a slice of a value, and takes them away again
"""
