"""What is chained at real sizes, and what that saves."""

import pytest
import torch
import torch.nn.functional as F

import torch_mma_backend as mma
from tests.harness.fusing import fused
from tests.programs.back_to_back import (
    at_any_size,
    mlp,
    mlp_arguments,
    specs_of,
    vision_arguments,
    vision_mlp,
    widths_of,
)
from tests.support import meta, whole

ROWS = 2**20
vendors = pytest.mark.parametrize("target", ["sm_90", "gfx942"])


@pytest.mark.sampled
@pytest.mark.slow
@vendors
@pytest.mark.parametrize(("places", "width"), [(3136, 96), (3136, 128)])
def test_an_early_vision_stage_never_writes_its_hidden_layer(target, places, width):
    (spec,) = specs_of(vision_mlp, *vision_arguments(64, places, width), target=target, coverage="auto")
    assert [output.shape for output in spec.region.outputs] == [(64, places, width)]
    assert spec.plan.variants[0].schedule.kind == "chained"


@vendors
def test_loras_two_products_are_one_kernel(target):
    arguments = meta(8192, 4096), meta(4096, 16), meta(16, 4096)
    assert widths_of(lambda x, a, b: x @ a @ b, *arguments, target=target, coverage="auto") == [[16, 4096]]


@pytest.mark.parametrize(("length", "products"), [(512, [1, 2]), (1, [1, 1, 1])])
def test_an_adapter_for_each_sequence_joins_the_base_product_unless_tiles_would_be_padding(length, products):
    arguments = meta(16, length, 4096), meta(4096, 4096), meta(16, 4096, 16), meta(16, 16, 4096)
    specs = specs_of(lambda x, w, a, b: x @ w + x @ a @ b, *arguments, target="sm_90", coverage="auto")
    assert sorted(len(spec.region.products) for spec in specs) == products


@pytest.mark.parametrize(
    ("rows", "widths", "options"),
    [
        (256, (64, 64, 64), {}),
        (ROWS, (512, 2048, 512), {}),
        (ROWS, (64, 64, 64), {"cross_region": False}),
        (ROWS, (64, 64, 64), {"batch_invariant": True}),
        (ROWS, (64, 64, 64), {"data_tiling": "full"}),
    ],
    ids=["few rows", "wide", "switched off", "batch invariant", "packed"],
)
def test_what_stays_apart(rows, widths, options):
    assert widths_of(mlp, *mlp_arguments(rows, widths), **options) == [[n] for n in widths[1:]]


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, w, v: (x @ w).relu().T @ x,
        lambda x, w, v: x.T @ (x @ w).relu(),
        lambda x, w, v: (x @ w).relu().view(-1, 32) @ v[:32],
        lambda x, w, v: (x @ w).relu()[:, 16:] @ v[16:],
        lambda x, w, v: (x @ w).relu().roll(1, 0) @ v,
        lambda x, w, v: (h := (x @ w).relu()) @ v + h[0],
        lambda x, w, v: (h := (x @ w).relu()) @ (v * h.amax()),
    ],
    ids=["transposed", "on the right", "regrouped", "sliced", "shifted", "one row for all", "weights that wait"],
)
def test_a_reader_that_needs_other_rows_or_a_part_of_one_stays_apart(fn):
    specs = specs_of(fn, meta(ROWS, 64), meta(64, 64), meta(64, 64))
    assert [spec.region.is_chain for spec in specs] == [False, False]


@pytest.mark.numeric
def test_no_read_moves_past_a_write():
    def fn(x, w, v):
        hidden = (x @ w).relu()
        torch.ops.mma_test.bump_(v)
        torch.ops.mma_test.bump_(x)
        return hidden @ v

    def bump_(tensor: torch.Tensor) -> None:
        tensor.add_(1)

    torch.library.custom_op("mma_test::bump_", bump_, mutates_args=["tensor"])
    with at_any_size():
        fused(fn, (whole(40, 16), whole(16, 16), whole(16, 16)), exact=True)


def test_an_intermediate_that_is_used_elsewhere_is_stored_too():
    (spec,) = specs_of(lambda x, w: ((h := F.linear(x, w).relu()), F.linear(h, w)), meta(ROWS, 64), meta(64, 64))
    assert (len(spec.region.outputs), len(spec.region.passed_on), spec.region.on_chip) == (2, 1, set())


@pytest.mark.full
@pytest.mark.slow
def test_a_long_stack_becomes_several_chains():
    assert list(map(len, widths_of(mlp, *mlp_arguments(ROWS, [32] * 16)))) == [12, 3]


def test_dynamic_rows_are_chained_if_the_compiled_call_has_many():
    for rows, expected in (100, [[64], [4]]), (ROWS, [[64, 4]]):
        x, *parameters = mlp_arguments(rows, (64, 64, 4))
        torch._dynamo.mark_dynamic(x, 0)
        torch.compiler.reset()
        specs = specs_of(mlp, x, *parameters)
        assert [[section.n for section in spec.region.sections] for spec in specs] == expected
        assert all(spec.region.symbols for spec in specs)


@pytest.mark.slow
def test_a_training_step_moves_less_than_unchained_and_holds_no_more_than_one_layer_more():
    x, weights, biases = mlp_arguments(ROWS, [64] * 7)
    for tensor in (*weights, *biases):
        tensor.requires_grad_()
    chained, apart = (
        mma.compare(mlp, x, weights, biases, target="sm_90", backward=True, options={"mma.cross_region": on}).to_dict()[
            "mma"
        ]
        for on in (True, False)
    )
    assert chained["bytes"] < apart["bytes"]
    assert chained["launches"] < apart["launches"]
    assert chained["peak_bytes"] <= apart["peak_bytes"] + ROWS * 64 * 2
