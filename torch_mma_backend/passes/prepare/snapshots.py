"""Keeps a copy of a cache, taken between two writes to it, from becoming the cache itself.

    cache[i] = a;  before = cache.clone();  cache[j] = b;  return before

Inductor drops the clone, makes the first write in place, and returns the cache, which the second write has changed.
"""

import torch
from torch.fx import Graph, Node

from ..graph.nodes import RESHAPES, aten_name, base_of, call_beside

_UPDATES = ("index_put", "_unsafe_index_put", "slice_scatter", "select_scatter")


def keep_snapshots(graph: Graph) -> None:
    returned = {base_of(each) for each in graph.output_node().all_input_nodes}
    for write in graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default):
        later = base_of(write.args[1]) if isinstance(write.args[1], Node) else write
        while aten_name(later) in (*_UPDATES, *RESHAPES) and isinstance(earlier := later.args[0], Node):
            if earlier in returned and aten_name(earlier) in _UPDATES:
                with graph.inserting_after(earlier):
                    copy = call_beside(earlier, torch.ops.prims.rev.default, earlier, [])  # a copy that Inductor keeps
                for user in earlier.users.keys() - {later, copy}:
                    user.replace_input_with(earlier, copy)
            later = earlier
