"""The analysis against a plain interpreter: whatever it lets a write overwrite, no result may change."""

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.passes.graphs import scope_of
from tests.support import whole
from torch_mma_backend.compat.graph import copy_source
from torch_mma_backend.passes.graph.nodes import aten_name

STEPS = [
    lambda a, b: a.clone(),
    lambda a, b: a.permute(1, 0),
    lambda a, b: a.split(4)[0],
    lambda a, b: a + b,
    lambda a, b: a.slice_scatter(b[:2] + 1, 0, 0, 2),
    lambda a, b: a.slice_scatter(b[2:] * 2, 0, 2, 4),
]


class Thrifty(torch.fx.Interpreter):
    """Drops each copy that Inductor may drop, and makes each update in place that the analysis allows."""

    def __init__(self, scope):
        super().__init__(torch.fx.GraphModule({}, scope.graph))
        self.effects = scope.effects
        self.overwrites = 0

    def run_node(self, node):
        if source := copy_source(node):
            return self.env[source]
        if aten_name(node) == "slice_scatter" and self.effects.may_overwrite(node.args[0], node, {node}):
            self.overwrites += 1
            return self.env[node.args[0]].copy_(super().run_node(node))
        return super().run_node(node)


@settings(max_examples=30)
@given(st.lists(st.tuples(st.sampled_from(STEPS), st.integers(1, 3), st.integers(1, 3)), min_size=2, max_size=8))
def test_no_allowed_overwrite_changes_a_result_or_an_input(steps):
    def fn(x, y):
        values = [x, y, x + y]
        for step, left, right in steps:
            values.append(step(values[-left], values[-right]))
        return values[-1], values[len(values) // 2]

    args = whole(4, 4), whole(4, 4)
    copies = [tensor.clone() for tensor in args]
    torch.testing.assert_close((Thrifty(scope_of(fn, *args)).run(*copies), copies), (fn(*args), list(args)))


def test_a_tensor_that_nothing_reads_later_may_be_overwritten():
    def fn(x, y):
        total = x + y
        return total.sum(), total.clone().slice_scatter(y[:2], 0, 0, 2)

    (interpreter := Thrifty(scope_of(fn, whole(4, 4), whole(4, 4)))).run(whole(4, 4), whole(4, 4))
    assert interpreter.overwrites == 1
