"""A report names what is fused in a model's words, however the program spells it."""

import pytest
import torch
import torch.nn.functional as F

import torch_mma_backend as mma
from tests.models.decoders import Layer
from tests.support import findings, meta, options_for
from torch_mma_backend.tools.measure import Step
from torch_mma_backend.tools.report.entry import Entry
from torch_mma_backend.tools.report.report import explain_step
from torch_mma_backend.tools.text import Subject

pytestmark = pytest.mark.seam


def words(fn, *args):
    with torch.no_grad():
        return [", ".join(Entry(finding).computes) for finding in findings(fn, *args, target="sm_90") if finding.spec]


def tanh_gelu(y):
    return 0.5 * y * (1 + torch.tanh(0.7978845608 * (y + 0.044715 * y**3)))


CURVES = [
    (F.silu, "SiLU"),
    (lambda y: y * torch.sigmoid(y), "SiLU"),
    (lambda y: y / 2 * (1 + torch.tanh(y / 2)), "SiLU"),
    (F.gelu, "GELU"),
    (tanh_gelu, "GELU"),
    (lambda y: y * torch.sigmoid(1.702 * y), "QuickGELU"),
    (torch.sigmoid, "sigmoid"),
    (lambda y: F.relu(y).square(), "squared ReLU"),
    (lambda y: F.leaky_relu(y, 0.2), "leaky ReLU"),
    (lambda y: 30 * torch.tanh(y / 30), "soft cap"),
    (lambda y: F.silu(3 * y).sin(), "SiLU, sin"),
    (lambda y: y / (2 + torch.exp(-y)), "exp"),  # it is nearly spelled like SiLU
    (lambda y: y * 0.5, "scale"),
]


@pytest.mark.parametrize("dtype", [torch.bfloat16, pytest.param(torch.float32, marks=pytest.mark.slow)])
def test_activations(dtype):
    def fn(xs, w):
        return [curve(x @ w) for x, (curve, _) in zip(xs, CURVES, strict=True)]

    xs = [meta(16 + i, 64, dtype=dtype) for i in range(len(CURVES))]
    assert words(fn, xs, meta(64, 64, dtype=dtype)) == [name for _, name in CURVES]


@pytest.mark.parametrize("rows", [1, pytest.param(8, marks=pytest.mark.slow)])
def test_a_bias_is_no_residual_and_a_layer_norm_no_rms_norm(rows):
    def fn(x, w, v, vector):
        h = x + F.linear(F.layer_norm(x, [256], vector, vector), w)
        return F.linear(F.rms_norm(h.cumsum(-1), [256], vector), v, vector)

    assert words(fn, meta(rows, 256), meta(256, 256), meta(256, 256), meta(256)) == [
        "LayerNorm, residual",
        "RMSNorm, bias",
    ]


@pytest.mark.parametrize(
    ("changes", "first"),
    [
        ({"head_norms": True}, "RMSNorm, per-head RMSNorm, rotary embedding, cache write"),
        pytest.param({"neighbours": True}, "RMSNorm, rotary embedding, cache write", marks=pytest.mark.slow),
    ],
)
def test_a_decoder_layer(changes, first):
    with torch.device("meta"):
        layer = Layer(512, 1024, 4, 2, 128, **changes).bfloat16()
    assert words(layer, *layer.example(2, 1, 64)) == [first, "residual", "RMSNorm, gated SiLU", "residual"]


@pytest.mark.slow
def test_attention_and_experts():
    def fn(q, k, v, x, w, ends, order):
        scores = 50 * torch.tanh(q @ k.mT / 50)
        is_later = torch.ones(256, 256, dtype=torch.bool, device=q.device).triu(1)
        rows = torch._grouped_mm(x[order], w.mT, ends)
        return scores.masked_fill(is_later, -torch.inf).softmax(-1) @ v, torch.empty_like(rows).index_put([order], rows)

    experts = meta(32, 64), meta(4, 64, 64), meta(4, dtype=torch.int32), meta(32, dtype=torch.int64)
    with torch.no_grad():
        found = mma.explain(fn, *(meta(4, 256, 64) for _ in range(3)), *experts, target="sm_90")
    assert [entry["computes"] for entry in found.to_dict()["attention"]] == [["attention", "soft cap", "mask"]]
    assert [entry["computes"] for entry in found.to_dict()["matmuls"]] == [["experts", "gather", "scatter"]]
    assert "Attention is ours in 1 call" in str(found)
    assert found.to_dict()["flop_share_includes"] == ["matmuls", "convolutions", "attention that is ours"]


@pytest.mark.slow
def test_a_gradient_names_its_activation():
    def fn(x, w, v):
        return F.gelu(x @ w) @ v

    args = (meta(64, 512, grad=True), meta(512, 1024), meta(1024, 512))
    report = explain_step(Step(fn, args, backward=True), Subject("fn"), options_for("sm_90"), False, compares=False)
    assert ["GELU's gradient"] in [entry["computes"] for entry in report.to_dict()["matmuls"] if entry["gradient"]]


@pytest.mark.slow
def test_reductions_and_quantised_weights():
    def fn(x, y, z, w, packed, scales):
        return (x @ w.T).float().logsumexp(-1), (y @ w.T).topk(4), z @ (packed.to(z.dtype) * scales).T

    weights = meta(65536, 128), meta(256, 128, dtype=torch.int8), meta(256, 128)
    found = words(fn, meta(512, 128), meta(64, 128), meta(4, 128), *weights)
    assert sorted(found) == ["dequantisation", "log-sum-exp", "top-4"]
