"""What Dynamo and AOTAutograd record of where a node came from."""

import operator

from torch.fx import Node


def aten_call(node: Node) -> object:
    """A key that the nodes of one call of an ATen operator share, once it is decomposed."""
    traced = tuple(source.name for source in node.meta.get("from_node", ()))
    return str(node.meta.get("original_aten", node)), traced, autograd_node(node)


def autograd_node(node: Node) -> int | None:
    """A number that a forward node shares with the nodes that compute its gradient."""
    return node.meta.get("seq_nr")


def traced_function(node: Node) -> object:
    """The function, or the method's name, of the call in Dynamo's graph."""
    stack = node.meta.get("source_fn_stack")
    return stack[-1][1] if stack else None


def is_step_of_addcmul(node: Node) -> bool:
    """torch 2.11 traces `addcmul_` as Python's own `a * b * value`, which only the source's text tells apart."""
    last_line = node.meta.get("stack_trace", "").rpartition('File "')[2]
    return traced_function(node) is operator.mul and "addcmul_" in last_line


def are_at_one_place(first: Node, second: Node) -> bool:
    """Whether they come from one expression of the source, or before torch 2.14 from one line."""
    return first.meta.get("stack_trace") == second.meta.get("stack_trace")


def round_as_eager(node: Node) -> None:
    """Do for one node what Inductor's option `emulate_precision_casts` does for all."""
    node.meta["low_precision_pointwise_barrier"] = True
