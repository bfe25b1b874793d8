"""A fault in our own passes, planning or code generation must not stop a model. Inductor compiles that work instead."""

import logging
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from torch.fx import Graph, Node, map_arg

log = logging.getLogger(__name__)
Result = TypeVar("Result")
FAILED_PASSES = "mma_failed_passes"  # in the meta of a node: the reasons, for the report


@dataclass(frozen=True)
class Failure:
    reason: str  # for the report


def attempt(doing: str, work: Callable[[], Result]) -> Result | Failure:
    """The result of `work`. If that raises, the user is warned, and the caller takes back whatever it had changed."""
    try:
        return work()
    except Exception as error:  # the one place that hands a failed region to Inductor
        if isinstance(error, Warning):
            raise  # the user has made an error of it, as our tests have of the one below
        log.debug("The failure while %s:", doing, exc_info=True)
        cause = str(error).strip().partition("\n")[0]
        reason = f"we failed while {doing}, with {type(error).__name__}{f': {cause}' if cause else ''}"
        warnings.warn(
            f"The mma backend leaves some work to Inductor, because {reason}. This is a fault of ours, so please "
            "report it, with the traceback that TORCH_LOGS=+torch_mma_backend prints.",
            stacklevel=2,
        )
        return Failure(reason)


def attempt_pass(doing: str, graph: Graph, edit: Callable[[], None]) -> Failure | None:
    """Run a pass that edits the graph. If it fails, the graph is put back as it was, and its nodes keep the reason."""
    before = [(node, node.target, node.args, node.kwargs, dict(node.meta)) for node in graph.nodes]
    if not isinstance(failure := attempt(doing, edit), Failure):
        return None
    output = graph.output_node()
    stale = [node for node in graph.nodes if node.op not in ("placeholder", "output")]
    rebuilt: dict[Node, Node] = {}
    for node, target, args, kwargs, meta in before:
        if node.op in ("placeholder", "output"):
            rebuilt[node] = node
        else:
            with graph.inserting_before(output):
                rebuilt[node] = graph.create_node(node.op, target, name=node.name)
        rebuilt[node].args, rebuilt[node].kwargs = map_arg((args, kwargs), rebuilt.__getitem__)
        rebuilt[node].meta = meta | {FAILED_PASSES: (*meta.get(FAILED_PASSES, ()), failure.reason)}
    for node in stale:
        node.args, node.kwargs = (), {}
    for node in stale:
        graph.erase_node(node)
    return failure
