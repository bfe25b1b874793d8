"""Runs our passes over a program's graphs, without generating code, and gathers what they find."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from torch.fx import Graph, GraphModule

from ...backend import compile_with_passes, devices_of
from ...compat import dynamo, inductor
from ...compat.stand_in import GPU, stand_in_gpu
from ...compat.traced import Traced
from ...errors import OptionError
from ...options import Options
from ...runtime.history import Finding
from ...targets import Target
from ..measure import NO_GRADIENT
from .counts import Recording
from .tracing import properties_of


@dataclass
class Survey:
    """Takes a program's graphs from `trace`. With `backward`, the passes run on their backward graphs too."""

    target: Target
    options: Options
    patches: Mapping[str, Any]
    backward: bool
    recording: Recording = field(default_factory=Recording)
    _found: dict[Traced, list[Finding]] = field(default_factory=dict)

    def add(self, gm: GraphModule, inputs: Sequence[Any]) -> Callable[..., None]:
        """Takes a graph from Dynamo. What it returns takes each call's arguments."""
        devices = devices_of(gm, inputs)
        graph = Traced(gm, inputs, devices)
        if not (self.backward or graph.is_meta):  # the passes get the graph as `torch.compile` would give it
            self._found[graph] = self._passes(gm, inputs, dict.fromkeys(devices, self.target))
        elif graph.has_floats:  # Dynamo must hear now if it has to trace again, with some of them as constants
            self._on_gpu(graph, may_retrace=True)
        return self.recording.calls_of(graph)

    def findings(self) -> list[Finding]:
        """Lists a graph's findings once for each of its calls, as the comparison counts its launches."""
        if self.backward and not self.recording.needs_gradients:
            raise OptionError(NO_GRADIENT)
        graphs = self.recording.graphs
        on_gpu = self.backward or any(graph.is_meta for graph in graphs)
        by_graph = {graph: self._on_gpu(graph) for graph in dict.fromkeys(graphs)} if on_gpu else self._found
        findings = [finding for graph in graphs for finding in by_graph[graph]]
        if inductor.needs_native_wrapper(self.patches):
            return [replace(found, claimed=False, reason=inductor.NATIVE_WRAPPER, fused=()) for found in findings]
        return findings

    def _on_gpu(self, graph: Traced, *, may_retrace: bool = False) -> list[Finding]:
        with (
            stand_in_gpu(properties_of(self.target)),
            dynamo.uncached(),
            dynamo.backward_at_once(self.backward),
            graph.on_gpu(may_retrace=may_retrace) as (gm, inputs),
        ):
            return self._passes(gm, inputs, {GPU: self.target})

    def _passes(self, gm: GraphModule, inputs: Sequence[Any], targets: Mapping[Any, Target]) -> list[Finding]:
        findings: list[Finding] = []

        def record(graph: Graph, found: list[Finding]) -> None:
            findings.extend(found)

        compile_with_passes(gm, inputs, self.options, self.patches, targets, record, inner_compile=dynamo.passes_only)
        return findings
