"""Which values are activations that a kernel may approximate."""

import pytest
import torch

from tests.passes.graphs import scope_of
from tests.programs.activations import SPELLINGS
from torch_mma_backend.analysis.activations import FUNCTIONS, Curve, find_activations
from torch_mma_backend.analysis.work import arithmetic
from torch_mma_backend.passes.fuse.form import form_regions

BF16 = torch.bfloat16
F32 = torch.float32
cast = torch.ops.prims.convert_element_type


def section_of(epilogue):
    scope = scope_of(lambda x, w, z: epilogue(x @ w, z), *(torch.empty(16, 16, dtype=BF16) for _ in range(3)))
    (claimed,) = form_regions(scope, failed={}).claimed.values()
    return claimed.fused.region.sections[0]


def found_in(epilogue):
    section = section_of(epilogue)
    assert any(op.kind in FUNCTIONS for op in section.epilogue)
    found = find_activations(section.epilogue, frozenset(store.value for store in section.stores))
    return [(activation.curve, activation.gated) for activation in found.values()]


@pytest.mark.parametrize(
    ("names", "cost"),
    [
        (["gelu by hand"], 11),
        (["new-gelu", "fast-gelu", "x times a cdf"], 7),
        (["quick-gelu", "x times its sigmoid", "x over a sum"], 5),
        (["sigmoid"], 5),  # with its negation
        (["tanh"], 9),
    ],
)
def test_a_spelling_costs_its_curve_and_three_casts(names, cost):
    for name in names:
        assert arithmetic(section_of(lambda y, z, name=name: SPELLINGS[name](y)).epilogue, "mn") == cost + 3, name


CASES = {
    "a gate": (lambda y, z: y * y.sigmoid() * z, [(Curve.SIGMOID, True)]),
    "a gate in f32": (lambda y, z: cast(cast(y, F32).sigmoid() * z, BF16), [(Curve.SIGMOID, False)]),
    "another value's gate": (lambda y, z: y * (y + z).sigmoid(), [(Curve.SIGMOID, False)]),
    "a gate that is stored too": (lambda y, z: (gate := y.sigmoid(), y * gate), [(Curve.SIGMOID, False)]),
    "a cast to another type": (lambda y, z: y * cast(cast(y.sigmoid(), torch.float16), BF16), [(Curve.SIGMOID, False)]),
    "a factor that may overflow": (lambda y, z: (4 * y) * y.sigmoid(), [(Curve.SIGMOID, False)]),
    "terms that cancel": (lambda y, z: y * (y - y * y * y).sigmoid(), [(Curve.SIGMOID, False)]),
    "an f32 result": (lambda y, z: cast(y, F32).tanh(), []),
    "a sum in f32": (lambda y, z: cast(cast(y, F32).tanh() - z, BF16), []),
    "another divisor": (lambda y, z: y / (2 + (-y).exp()), []),
}


@pytest.mark.parametrize("name", CASES)
def test_how_much_is_approximated(name):
    epilogue, expected = CASES[name]
    assert found_in(epilogue) == expected
