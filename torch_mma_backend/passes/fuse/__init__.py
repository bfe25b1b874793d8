"""Forms a region around each contraction. It leaves the graph as it is.

For `relu(x @ w + b)`, in the order in which to read them:

form.py       takes each contraction in turn, and claims or refuses its region
regions.py    forms one region, which will run at the place of `x @ w`, its anchor
seeds.py      the seed: the product with its operands' prologues, its scales and its bias
reader.py     loads `x`, `w` and `b`, or computes them in the kernel where that spares a write
group.py      grows the fusion group, all that the kernel could compute: its members are `mm`, `add` and `relu`
translate.py  turns `add` and `relu` into operations of the epilogue
cut.py        chooses the members that the kernel writes, here `relu`, and leaves any others to Inductor

A side input is a tensor that the epilogue loads, as `b` is. Afterwards, back_to_back.py joins regions.
"""
