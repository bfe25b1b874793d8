"""The main job on real input: a pretrained model generates, under default options, into a static cache."""

import functools

import pytest
import torch

from tests.models.zoo import pretrained, tokenizer
from tests.support import DEVICE, compiled, launches, runnable

pytestmark = [pytest.mark.numeric, pytest.mark.pretrained]
NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.mark.full
@pytest.mark.parametrize("beams", [1, 3], ids=["greedy", "beam search"])
@pytest.mark.parametrize("target", runnable("sm_90", "gfx942"))
def test_smollm2_generates_eagers_tokens(target, beams):
    model = pretrained(NAME, "AutoModelForCausalLM", torch.bfloat16)
    prompt = tokenizer(NAME)("The capital of France is", return_tensors="pt").to(DEVICE)
    search = {
        "do_sample": False,
        "num_beams": beams,
        "max_new_tokens": 5,
        "cache_implementation": "static",
        "disable_compile": True,
    }
    want = model.generate(**prompt, **search)
    prefill = model.forward
    decode = compiled(model.forward, target, coverage="auto")

    @functools.wraps(prefill)
    def forward(**inputs):
        """As `generate()` compiles a greedy search. It leaves a beam search to the user."""
        return (decode if inputs["input_ids"].shape[1] == 1 else prefill)(**inputs)

    model.forward = forward
    with launches() as kernels:
        got = model.generate(**prompt, **search)
    assert torch.equal(got, want), tokenizer(NAME).batch_decode([*got, *want])
    assert " Paris" in tokenizer(NAME).decode(got[0])
    written = sum(output.mutated for kernel in kernels for output in kernel.context.region.outputs)
    assert written >= model.config.num_hidden_layers * (search["max_new_tokens"] - 1), "the cache is not ours to write"
