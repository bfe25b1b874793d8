"""Joins regions that have been formed already, where one reads what another writes.

links.py     the regions that may be joined, and how two become one in the dataflow
chaining.py  a region whose left operand is another's result
batches.py   a product over all rows, and a batched one that is added to it
"""

from ...graph.scope import Scope
from ..form import Decisions
from .batches import partners_across_a_batch
from .chaining import chained
from .links import Links


def form_chains(scope: Scope, decisions: Decisions) -> None:
    """In the graph's order, so a chain grows by one region at a time."""
    options = scope.settings.options
    if options.batch_invariant or not options.cross_region:
        return  # the number of rows decides what is joined, and with that the order of summation
    links = Links(scope, decisions)
    links.join_all(partners_across_a_batch)
    links.join_all(chained)
