"""Autograd for fake CUDA tensors on a machine with no GPU.

torch's engine asks the driver about streams before it starts. Its nodes need no driver, so this calls them in the
engine's order, and AOTAutograd traces the same backward graph.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import get_gradient_edge
from torch.fx import traceback

Edge = tuple[Any, int]  # a node, and which of its forward operator's results


@contextmanager
def without_a_driver() -> Iterator[None]:
    engine = torch.autograd._engine_run_backward

    def run(
        outputs: Sequence[Any], seeds: Sequence[Any], retain: bool, create: bool, inputs: Any, *rest: Any, **kw: Any
    ) -> Any:
        if not any(getattr(each, "is_cuda", False) for each in outputs):
            return engine(outputs, seeds, retain, create, inputs, *rest, **kw)
        with torch.set_grad_enabled(create):
            return _gradients(outputs, seeds, inputs)

    with mock.patch.object(torch.autograd, "_engine_run_backward", run):
        yield


def _gradients(outputs: Sequence[Tensor], seeds: Sequence[Tensor], inputs: Sequence[Tensor]) -> tuple[Any, ...]:
    sums: dict[Edge, Tensor] = {}

    def add(edge: Edge, gradient: Tensor) -> None:
        wanted = edge[0]._input_metadata[edge[1]]
        gradient = gradient.sum_to_size(wanted.shape).to(wanted.dtype)
        sums[edge] = sums[edge] + gradient if edge in sums else gradient

    starts, ends = [_edge(each) for each in outputs], [_edge(each) for each in inputs]
    for edge, seed in zip(starts, seeds, strict=True):
        add(edge, seed)
    for node in _between(starts, ends):
        given = [sums.get((node, i)) for i in range(len(node._input_metadata))]
        with _traced_as_backward_of(node):
            for edge, gradient in zip(node.next_functions, _call(node, given), strict=True):
                if edge[0] is not None and gradient is not None:
                    add(edge, gradient)
    return tuple(sums.get(edge) for edge in ends)


@contextmanager
def _traced_as_backward_of(node: Any) -> Iterator[None]:
    """What AOTAutograd's hooks on the node would do. It is how a gradient's operators get their module's name."""
    traceback.set_grad_fn_seq_nr(node._sequence_nr())
    getattr(traceback, "_mark_autograd_backward", lambda: None)()
    try:
        yield
    finally:
        traceback.reset_grad_fn_seq_nr()
        getattr(traceback, "_reset_autograd_backward", lambda: None)()


def _edge(tensor: Tensor) -> Edge:
    edge = get_gradient_edge(tensor)
    return edge.node, edge.output_nr


def _between(starts: Sequence[Edge], ends: Sequence[Edge]) -> list[Any]:
    """The nodes that lead from a start to an end, the latest of the forward pass first."""
    reached, unseen = set(), [node for node, _ in starts]
    while unseen:
        if (node := unseen.pop()) is not None and node not in reached:
            reached.add(node)
            unseen += (each for each, _ in node.next_functions)
    leading, found = {node for node, _ in ends}, []
    for node in sorted(reached, key=lambda node: node._sequence_nr()):
        if any(each in leading for each, _ in node.next_functions):
            leading.add(node)
            found.append(node)
    return found[::-1]


def _call(node: Any, given: list[Tensor | None]) -> Sequence[Tensor | None]:
    """A gradient for each of the node's `next_functions`."""
    if not isinstance(node, BackwardCFunction):
        results = node(*given)
        return results if isinstance(results, tuple) else (results,)
    # An `autograd.Function` takes zeros for a missing gradient, and also answers for arguments that are no tensors.
    device = next((each.device for each in given if each is not None), None)
    filled = [
        torch.zeros(kind.shape, dtype=kind.dtype, device=device) if each is None else each
        for each, kind in zip(given, node._input_metadata, strict=True)  # type: ignore[attr-defined]
    ]
    results = node.apply(*filled)
    results = results if isinstance(results, tuple) else (results,)
    needed = (each for each, needs in zip(results, node.needs_input_grad, strict=False) if needs)
    return [None if each is None else next(needed) for each, _ in node.next_functions]
