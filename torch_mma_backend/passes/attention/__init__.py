"""Finds attention, and makes one region of it: a product, a pointwise program, a softmax and a second product.

It runs on the joint graph, because Inductor's own passes there respell a softmax, or store its mask for a call of SDPA.

form.py         takes each attention in turn, and claims or refuses its region
written_out.py  finds the two products around a sum of exponentials, and reads all that lies between them
sdpa.py         reads a call of SDPA that has few queries
scores.py       reads the scores as a program, in which masks and biases are computed from positions
constants.py    works out the numbers that a program spells as tensors
softmax.py      finds in that program the softmax, however it is spelled, and its sink
operands.py     reads queries, keys and values from beneath their repeats, and lays out the rows
sizes.py        simplifies dynamic sizes, and says which of them get a guard

fold.py runs later, on the attention that is left: it spares the vendor's kernels the repeats of keys and values.
"""
