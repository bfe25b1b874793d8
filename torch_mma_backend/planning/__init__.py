"""Chooses among the strategies' candidates, and says what pays. Everything here is a pure function.

search.py       the one search, from a region and a target to a plan
filters.py      what machine code has shown to be bad, whatever the cost model says
plan.py         what the search decides
launches.py     a plan's candidates, built and linked into one file
coverage.py     whether a region is ours at all
payoffs.py      whether a fusion pays: a prologue, a shared norm, a back-to-back GEMM, a reduction
"""
