"""Regions are formed as records over an unchanged graph, and the rewrite follows the records."""

from dataclasses import replace

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.passes.graphs import scope_of
from tests.support import whole
from torch_mma_backend.ir import codec
from torch_mma_backend.ir.region import Store
from torch_mma_backend.ir.verify import verify_region
from torch_mma_backend.passes.custom_ops.region import REGION
from torch_mma_backend.passes.fuse.form import form_regions
from torch_mma_backend.passes.lower import rewrite
from torch_mma_backend.runtime.spec import Spec

STEPS = [torch.mm, torch.mm, torch.add, torch.mul, lambda a, b: a.relu(), lambda a, b: a.permute(1, 0), torch.atan2]


def calls(graph):
    return graph.find_nodes(op="call_function", target=REGION)


def mlp(x, w, v):
    return (x @ w).relu() @ v


@settings(max_examples=25)
@given(st.lists(st.tuples(st.sampled_from(STEPS), st.integers(1, 5), st.integers(1, 5)), min_size=1, max_size=10))
def test_forming_changes_nothing_and_the_rewritten_graph_is_in_order(steps):
    def fn(*values):
        values = list(values)
        for step, left, right in steps:
            values.append(step(values[-left], values[-right]))
        return values[-1], values[len(values) // 2]

    scope = scope_of(fn, *(whole(16, 16) for _ in range(5)))
    before = str(scope.graph)
    decisions = form_regions(scope, failed={})
    assert str(scope.graph) == before
    rewrite(scope, decisions, windows={})
    scope.graph.lint()
    assert len(calls(scope.graph)) == len(decisions.claimed)
    assert not scope.graph.find_nodes(op="call_function", target=torch.ops.aten.mm.default)
    assert all(node.users for node in scope.graph.nodes if node.op == "call_function")


def test_a_pass_between_forming_and_rewriting_can_give_two_regions_a_new_tensor():
    """The first region also writes its bare product, which is in no node of the graph, and the second reads that."""
    scope = scope_of(mlp, *(whole(16, 16) for _ in range(3)))
    decisions = form_regions(scope, failed={})
    flow = scope.flow
    first, second = decisions.claimed
    writer, reader = (decisions.claimed[call].fused for call in (first, second))
    hidden, v = reader.inputs
    assert flow.producer(hidden) is first

    handed = torch.fx.Graph().placeholder("handed")
    handed.meta = dict(hidden.meta)
    (section,) = writer.region.sections
    (out,) = writer.region.outputs
    store = Store(section.accumulator_values[0], replace(section.stores[0].memory, tensor="handed"))
    region = replace(
        writer.region,
        sections=(replace(section, stores=(*section.stores, store)),),
        outputs=(out, replace(out, name="handed")),
    )
    changes = {
        first: replace(writer, region=verify_region(region), outputs=[hidden, handed]),
        second: replace(reader, inputs=[handed, v]),
    }
    for call, fused in changes.items():
        decisions.claimed[call] = replace(decisions.claimed[call], fused=fused)
        flow.connect(call, fused.inputs, fused.outputs)
    rewrite(scope, decisions, windows={})

    scope.graph.lint()
    writes, reads = calls(scope.graph)
    assert codec.loads(Spec, writes.args[0]).region == region
    assert reads.args[1][0].args == (writes, 1)
