"""Keeps a product out of memory where the program only reduces it, as a search and a loss do.

Where a loss must store its logits, their kernel still takes the softmax's statistics, which spares reading them back.

products.py   follows a product to all that uses it
split.py      cuts each reduction in two: runs, for the product's kernel, and their combination, for Inductor
recompute.py  lets a backward pass compute the product again, a band of columns at a time
joint.py      decides between that and saving the product, and respells the forward pass for a later split
unrounded.py  keeps in f32 what both passes make of the product
editor.py     adds nodes, such as those of a slice of a value, and takes them away again
"""
