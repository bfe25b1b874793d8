"""At real sizes and by default, a loaded layer takes the dequantising loop and reads only its packed bytes."""

import json

import pytest
import torch

import torch_mma_backend as mma
from tests.models.zoo import transformers
from tests.support import GPU, findings, meta, slow_or_full
from torch_mma_backend.analysis.work import bytes_read

from tests.models.checkpoints.writers import FORMATS  # isort: skip

pytestmark = pytest.mark.skipif(bool(GPU), reason="it stands in for a GPU")
# Each format, and the most bytes that a product may read for a weight.
CASES = {
    "gptq": 0.6, "gptq-short-group": 0.55, "gptq-act-order": 0.7, "gptq-8-bit": 1.1, "awq": 0.6,
    "int4-zero-points": 0.6, "nf4-nested": 0.6, "nvfp4": 0.6, "mxfp4": 0.55, "fp8": 1.05, "int8": 1.05,
}  # fmt: skip


@pytest.mark.parametrize("kind", ["qwen3", "qwen3_moe"])
@pytest.mark.parametrize("name", [pytest.param(name, marks=slow_or_full(name == "gptq-short-group")) for name in CASES])
def test_the_plan_reads_the_weights_packed(name, kind, tmp_path):
    sizes = {"hidden_size": 2880 if "short" in name else 2048, "intermediate_size": 6144, "num_hidden_layers": 1}
    config = transformers.AutoConfig.for_model(kind, **sizes).to_dict() | {"quantization_config": FORMATS[name][1]}
    (tmp_path / "config.json").write_text(json.dumps(config))
    model = mma.load_quantised(tmp_path, device="meta", dtype=torch.bfloat16)
    for parameter in model.parameters():
        if name.startswith(("gptq", "awq")) and parameter.dim() > 1 and parameter.dtype == torch.bfloat16:
            parameter.data = parameter.data.half()  # as their scales are stored
    module = model.model.layers[0].mlp
    inputs = [meta(4, sizes["hidden_size"])]
    if kind == "qwen3_moe":
        module = module.experts
        inputs += [meta(4, 8, dtype=torch.int64), meta(4, 8)]
    with torch.no_grad():
        found = findings(module, *inputs, target="sm_90", coverage="auto")
    assert found and all(finding.spec for finding in found)
    for finding in found:
        assert not [note for note in finding.notes if "dequantised weight" in note]
        assert max(bytes_read(product.rhs, "kn") for product in finding.spec.region.products) <= CASES[name]
        (variant,) = finding.spec.plan.variants
        assert variant.schedule.config.family == "dequantising" or name == "gptq-act-order"
