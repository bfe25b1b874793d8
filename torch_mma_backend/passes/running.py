"""Runs a pass. `TORCH_LOGS=+torch_mma_backend.ir` prints the IR after it.

A fault in our own passes, planning or code generation must not stop a model. Inductor compiles that work instead.
"""

import logging
import re
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from torch.fx import Graph, Node, map_arg

log = logging.getLogger(__name__)
Result = TypeVar("Result")
FAILED_PASSES = "mma_failed_passes"  # in the meta of a node: the reasons, for the report
ir_log = logging.getLogger("torch_mma_backend.ir")


@dataclass(frozen=True)
class Failure:
    reason: str  # for the report


def attempt(doing: str, work: Callable[[], Result]) -> Result | Failure:
    """Return the result of `work`. If that raises, warn the user; the caller takes back whatever it had changed."""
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


def attempt_passes(doing: str, graph: Graph, edit: Callable[[], object]) -> Failure | None:
    """Run passes that edit the graph. If one fails, the graph is put back as it was, and its nodes keep the reason."""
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


def is_dumping() -> bool:
    """Whether the IR's logger itself was named. The dumps would drown the rest of the package's log."""
    return ir_log.level == logging.DEBUG


def dump(title: str, ir: object) -> None:
    if is_dumping():
        ir_log.debug("%s:\n%s", title, _text(ir))


def run_pass(step: partial[Result], ir: object) -> Result:
    """Run a pass that may change `ir`, which is an FX graph or the decisions about its regions, and dump that."""
    if not is_dumping():
        return step()
    before = _text(ir)
    result = step()
    after = _text(ir)
    ir_log.debug("After %s:%s", step.func.__name__, " no change" if after == before else f"\n{after}")
    return result


def _text(ir: object) -> str:
    """Print the IR, without the long JSON strings in which a graph's calls carry their regions."""
    if not isinstance(ir, Graph):
        return str(ir)
    return re.sub(r"'[\[{].{80,}?[\]}]'", "...", ir.python_code("self", verbose=True).src.strip())
