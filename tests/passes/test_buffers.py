"""Inductor's buffers between our regions are no larger than without us."""

from unittest import mock

import pytest
import torch

import torch_mma_backend as mma
from tests.support import assert_same, compiled, findings, launches, meta, rand, whole
from torch_mma_backend.compat import lowering


def with_sinks(q, k, v, sinks):
    """Attention as gpt-oss has it, whose softmax has one more column than there are keys."""
    scores = torch.cat([q @ k.mT * 0.125, sinks.expand(-1, q.shape[1], 1)], -1)
    return (scores - scores.amax(-1, keepdim=True)).softmax(-1)[..., :-1] @ v


def arguments(make):
    return [make(shape) for shape in [(2, 16, 16), (2, 1024, 16), (2, 1024, 16), (2, 1, 1)]]


@pytest.mark.numeric
@pytest.mark.compilers(machine_code=False)
def test_a_batched_product_reads_rows_that_are_padded_as_inductor_pads_them():
    args = arguments(lambda shape: rand(*shape, dtype=torch.float16))
    with launches() as kernels:
        assert_same(compiled(with_sinks, cross_region=False)(*args), with_sinks(*args))
    assert (16 * 1088, 1088, 1) in [buffer.strides for kernel in kernels for buffer in kernel.context.region.inputs]


@pytest.mark.slow
@pytest.mark.numeric
@pytest.mark.no_twin("it names its candidate")
@pytest.mark.compilers(machine_code=False)
@pytest.mark.parametrize("candidate", [0, "vendor"])
def test_an_epilogue_writes_padded_rows_for_any_view_of_them(candidate):
    def program(q, k, v):
        hidden = (q @ k.mT).relu()
        return hidden @ v, hidden.mT @ q, hidden[:, 3:, 1:] @ v[:, 1:]

    args = [whole(2, rows, 16, low=-1, high=1) for rows in (16, 1027, 1027)]
    with launches() as kernels:
        assert_same(compiled(program, candidate=candidate)(*args), program(*args), exact=True)
    assert (16 * 1056, 1056, 1) in [buffer.strides for kernel in kernels for buffer in kernel.context.region.outputs]


@pytest.mark.slow
@pytest.mark.numeric
@pytest.mark.no_twin("it is about Inductor's loops")
@pytest.mark.compilers(machine_code=False)
def test_a_long_expression_is_stored_before_its_cast_to_f32():
    def program(x, w, other):
        return ((x @ w).flip(0) * other).softmax(-1)

    args = [whole(16, 16, dtype=torch.bfloat16) for _ in range(3)]
    stored = []
    realize = lowering.ir.StorageBox.realize

    def noting(box):
        stored.extend([box.get_dtype()] * isinstance(box.data, lowering.ir.Pointwise))
        return realize(box)

    with mock.patch.object(lowering.ir.StorageBox, "realize", noting):
        got = compiled(program, inductor={"realize_reads_threshold": 1, "fx_graph_cache": False})(*args)
    assert_same(got, program(*args))
    assert stored[0] is torch.bfloat16


@pytest.mark.parametrize("use", ["returned", "flattened"])
def test_an_operand_whose_strides_matter_elsewhere_keeps_them(use):
    def program(x, v):
        weights = x.softmax(-1)
        if use == "flattened":
            return weights.view(2, 1025, 16) @ v[:, :16]
        return weights, weights @ v

    (found,) = findings(program, meta(2, 16, 1025), meta(2, 1025, 16))
    assert (16 * 1025, 1025, 1) in [buffer.strides for buffer in found.spec.region.inputs]


@pytest.mark.slow
@pytest.mark.full
def test_gpt_oss_holds_no_more_at_prefill_than_under_inductor_where_its_scores_are_stored():
    transformers = pytest.importorskip("transformers")
    config = transformers.GptOssConfig(
        num_local_experts=4, num_hidden_layers=1, layer_types=["full_attention"], vocab_size=256, pad_token_id=0
    )
    with torch.device("meta"):
        model = transformers.AutoModel.from_config(config, dtype=torch.bfloat16).eval()
    tokens = meta(1, 2048, dtype=torch.int64)
    with torch.no_grad():
        found = mma.compare(
            lambda ids, mask: model(ids, mask, use_cache=False)[0],
            tokens,
            torch.ones_like(tokens),
            target="sm_90",
            options={"mma.cross_region": False},
        ).to_dict()
    assert found["mma"]["peak_bytes"] <= 1.05 * found["inductor"]["peak_bytes"]
