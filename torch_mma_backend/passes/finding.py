"""What the passes did with one launch's worth of matmuls, or why they left one alone."""

from dataclasses import dataclass

from torch.fx import Node

from ..ir.sizes import Size
from ..runtime.spec import Spec


@dataclass(frozen=True)
class Finding:
    op: str
    batch: Size
    m: Size
    n: Size
    k: Size
    dtype: str
    claimed: bool
    reason: str
    modules: tuple[str, ...] = ()
    fused: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    spec: Spec | None = None  # also for a region that we could have run


def module_of(node: Node) -> str:
    """The path of the module that the node came from, as `named_modules` gives it; empty if none."""
    stack = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack") or {}
    return str(next(reversed(stack.values()))[0]) if stack else ""
