"""Planning for chains, in which a program takes its rows through several products.

layout.py    how each section's columns are computed, and what can't be chained
cost.py      the resources and the time of a chained kernel
planner.py   its candidates, beside the unchained form, and whether chaining pays at all
"""
