"""What each checkpoint format moves and holds at a real size, and what `explain` makes of a quantised config."""

import json
from unittest import mock

import pytest
import torch

import torch_mma_backend as mma
from tests.support import GPU, entries, findings, slow_or_full
from torch_mma_backend.analysis.work import bytes_read
from torch_mma_backend.models.checkpoints import pack_as_configured
from torch_mma_backend.runtime import autotune
from torch_mma_backend.runtime.check import Choice
from torch_mma_backend.strategies.vendor import VENDOR
from torch_mma_backend.tools.cli import main
from torch_mma_backend.tools.workloads import loading, steps
from torch_mma_backend.tools.workloads.formats import FORMATS
from torch_mma_backend.tools.workloads.program import Draw

M = 16
N = 14336
K = 4096
SLOW = pytest.mark.slow


def layer(name, n=N):
    x = torch.empty(M, K, dtype=torch.bfloat16, device="meta")
    return FORMATS[name].linear, x, *FORMATS[name].random(Draw("meta"), n, K)


@pytest.mark.skipif(bool(GPU), reason="it stands in for a GPU")
@pytest.mark.parametrize(
    ("name", "target"),
    [
        pytest.param(name, target, marks=[] if (name, target) == ("nf4", "sm_90") else slow_or_full(i % 2 == j))
        for i, name in enumerate(FORMATS)
        for j, target in enumerate(("sm_90", "gfx942"))
    ],
)
def test_bytes_are_within_a_tenth_of_the_packed_weight(name, target):
    fn, *args = layer(name)
    least = sum(tensor.nbytes for tensor in args) + M * N * 2
    with torch.no_grad():
        ours = mma.compare(fn, *args, target=target).to_dict()["mma"]
    assert least <= ours["bytes"] <= 1.1 * least
    assert ours["peak_bytes"] < least + N * K / 8


def test_the_report_says_what_the_vendors_path_would_hold():
    (entry,) = entries(*layer("compressed-tensors", 128), coverage="auto")
    assert "holds 1.05 MB" in entry["decisions"]["vendor"]


@pytest.mark.parametrize(("free", "fits"), [(200e6, False), (300e6, True)])
def test_the_vendor_never_writes_a_wide_weight_that_does_not_fit(free, fits):
    (found,) = findings(*layer("nf4"), coverage="auto")
    spec = found.spec
    (variant,) = found.spec.plan.variants
    on_a_gpu = {"device": torch.device("cuda"), "itemsize": 2, "shape": (), "stride": tuple, "data_ptr": int}
    args = [mock.Mock(**on_a_gpu) for _ in spec.region.buffers]
    times = {VENDOR: 1.0, variant.schedule: 2.0}
    memory = {"mem_get_info": lambda _: (free, 0), "memory_reserved": lambda _: 0, "memory_allocated": lambda _: 0}

    def measured(spec, variant, schedules, *unused):
        return autotune._Record(autotune.Method.ALONE, {schedule: times.get(schedule) for schedule in schedules})

    with mock.patch.multiple(torch.cuda, **memory), mock.patch.object(autotune, "_measure", measured):
        choice = autotune.decide(spec, variant, Choice(variant.schedule), args, lambda call: 0)
    assert (choice.schedule == VENDOR) == fits
    assert fits or "would write 117 MB of operands, and 200 MB are free" in choice.notes[0]


def saved(path, quantization_config, kind="llama", **sizes):
    transformers = pytest.importorskip("transformers")
    config = transformers.AutoConfig.for_model(kind, num_hidden_layers=1, **sizes)
    config.architectures = [transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)].__name__]
    (path / "config.json").write_text(json.dumps(config.to_dict() | {"quantization_config": quantization_config}))
    return str(path)


def packed_findings(path, length):
    model = loading.from_hub(path, torch.bfloat16, weights=False)
    said = pack_as_configured(model)
    inputs = steps.example_inputs(model, 1, length)
    with torch.no_grad():
        found = findings(lambda inputs: model(**inputs).logits, inputs, target="sm_90", coverage="auto")
    packed = [
        finding for finding in found if finding.spec and bytes_read(finding.spec.region.products[0].rhs, "kn") < 0.8
    ]
    return said, packed, [note for finding in found for note in finding.notes if "dequantised weight" in note]


_INT4 = {"weights": {"num_bits": 4, "group_size": 128, "symmetric": True}, "targets": ["Linear"]}
_PACKED = {"format": "pack-quantized", "config_groups": {"group_0": _INT4}, "ignore": ["lm_head", "re:.*down_proj"]}
CONFIGS = {
    "gptq": ({"quant_method": "gptq", "bits": 4, "group_size": -1, "modules_to_not_convert": ["self_attn"]}, 3),
    "gptq-act-order": ({"quant_method": "gptq", "bits": 4, "group_size": 128, "desc_act": True}, 7),
    "awq": ({"quant_method": "awq", "bits": 4, "group_size": 64, "version": "GEMM"}, 7),
    "nf4": ({"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}, 7),
    "compressed-tensors": ({"quant_method": "compressed-tensors", **_PACKED}, 6),
}


@pytest.mark.sampled
@pytest.mark.parametrize("name", [pytest.param(name, marks=() if name == "gptq" else SLOW) for name in CONFIGS])
def test_a_configs_weights_are_read_packed(name, tmp_path):
    config, count = CONFIGS[name]
    said, packed, written = packed_findings(saved(tmp_path, config), 4)
    assert said.startswith(f"{count} of its weights are {name},")
    assert (sum(finding.products for finding in packed), written) == (count, [])


@SLOW
def test_gpt_oss_experts_read_mxfp4(tmp_path):
    config = {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn", "lm_head"]}
    path = saved(tmp_path, config, "gpt_oss", num_local_experts=32, layer_types=["full_attention"])
    said, packed, written = packed_findings(path, 16)
    assert said.startswith("2 of its weights are mxfp4")
    assert ([finding.spec.region.groups.count for finding in packed], written) == ([32, 32], [])


def test_an_unknown_method_is_named(tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2, "vocab_size": 64}
    path = saved(tmp_path, {"quant_method": "hqq"}, **sizes)
    with mock.patch("torch_mma_backend.tools.cli.commands.explain_step") as explain_step:
        assert main(["explain", path, "--target", "sm_80"]) == 0
    _, subject, *_ = explain_step.call_args.args
    assert "We don't know its quantization_config (method 'hqq')" in subject.details
