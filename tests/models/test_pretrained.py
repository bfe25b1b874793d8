"""Pretrained models: the distance from float64 beside eager's own, and the task's answer."""

import pytest
import torch

from tests.models.zoo import pretrained, tokenizer
from tests.support import DEVICE, options_for, runnable
from torch_mma_backend.testing import assert_accurate

pytestmark = [pytest.mark.numeric, pytest.mark.pretrained]
F16 = torch.float16
BF16 = torch.bfloat16
F32 = torch.float32
FULL = [pytest.mark.full]


def cases(*rows):
    """A row is a type, a target, whether shapes are dynamic, and perhaps marks."""
    return pytest.mark.parametrize(
        ("dtype", "target", "dynamic"),
        [
            pytest.param(
                dtype,
                *runnable(target),
                dynamic,
                marks=marks[0] if marks else [],
                id=f"{str(dtype)[6:]}-{target}-{'dynamic' if dynamic else 'static'}",
            )
            for dtype, target, dynamic, *marks in rows
        ],
    )


def encode(name, *texts):
    return dict(tokenizer(name)(list(texts), return_tensors="pt", padding=len(texts) > 1).to(DEVICE))


def accurate(model, inputs, target, dynamic, report, left=()):
    result = report(assert_accurate(model, dynamic=dynamic, options=options_for(target), **inputs))
    assert set(result.matmuls.vendor_flops) <= set(left)
    return result.output


BOTH_TYPES_ON_BOTH_VENDORS = cases(
    (F16, "gfx942", False), (BF16, "sm_90", False, FULL), (BF16, "gfx942", True, FULL), (F16, "sm_90", True, FULL)
)


@BOTH_TYPES_ON_BOTH_VENDORS
def test_gpt2(dtype, target, dynamic, report):
    name = "distilbert/distilgpt2"
    # GPT-2's error is nearly one number for each token, so a comparison with eager's needs many tokens.
    text = (
        "After three days of talks in Geneva, which had begun badly and ended long past midnight, the two delegations "
        "signed a treaty on trade, fishing and the use of rivers. The first to speak was the President of the United"
    )
    inputs = encode(name, text) | {"use_cache": False}
    output = accurate(pretrained(name, "AutoModelForCausalLM", dtype), inputs, target, dynamic, report)
    assert tokenizer(name).decode(output.logits[0, -1].argmax()) == " States"


@cases(
    (BF16, "gfx942", False, FULL),
    (F16, "sm_90", True, FULL),
    (F16, "gfx942", False, FULL),
    (BF16, "sm_90", False, FULL),
    (F32, "gfx90a", True, FULL),
)
def test_bert(dtype, target, dynamic, report):
    name = "sentence-transformers/all-MiniLM-L6-v2"
    inputs = encode(name, "A cat sleeps.", "A kitten naps.", "Shares fell sharply.")
    output = accurate(pretrained(name, "AutoModel", dtype), inputs, target, dynamic, report)
    cat, kitten, shares = (output.last_hidden_state.float() * inputs["attention_mask"][..., None]).sum(1)
    assert torch.cosine_similarity(cat, kitten, 0) > torch.cosine_similarity(cat, shares, 0) + 0.3


@cases((F16, "gfx1100", False, FULL), (F32, "sm_80", True, FULL))
def test_t5(dtype, target, dynamic, report):
    name = "google-t5/t5-small"
    start = torch.tensor([[0, *tokenizer(name).encode("Das", add_special_tokens=False)]], device=DEVICE)
    inputs = encode(name, "translate English to German: The house is small.") | {
        "decoder_input_ids": start,
        "use_cache": False,
    }
    output = accurate(pretrained(name, "AutoModelForSeq2SeqLM", dtype), inputs, target, dynamic, report)
    assert tokenizer(name).decode(output.logits[0, -1].argmax()).strip() == "Haus"


@cases((BF16, "gfx950", False, FULL))
def test_vit(dtype, target, dynamic, report):
    model = pretrained("google/vit-base-patch16-224", "AutoModelForImageClassification", dtype)
    stripes = (torch.arange(224) // 8 % 2 * 2.0 - 1).expand(1, 3, 224, 224).contiguous().to(DEVICE, dtype)
    output = accurate(model, {"pixel_values": stripes}, target, dynamic, report)
    assert output.logits.argmax() == model(stripes).logits.argmax()


@cases((F16, "sm_100", False, FULL))
def test_whisper(dtype, target, dynamic, report):
    model = pretrained("openai/whisper-tiny", "AutoModelForSpeechSeq2Seq", dtype)
    start = torch.tensor([[model.config.decoder_start_token_id]], device=DEVICE)
    inputs = {
        "input_features": torch.zeros(1, 80, 3000).normal_(-0.5, 0.1).to(DEVICE, dtype),
        "decoder_input_ids": start,
        "use_cache": False,
    }
    output = accurate(model, inputs, target, dynamic, report, left=["convolution"])  # its windows overlap
    assert output.logits.argmax() == model(**inputs).logits.argmax()


@cases((BF16, "sm_120", False, FULL), (F16, "gfx1201", True, FULL))
def test_smollm2(dtype, target, dynamic, report):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    inputs = encode(name, "The capital of France is") | {"use_cache": False}
    output = accurate(pretrained(name, "AutoModelForCausalLM", dtype), inputs, target, dynamic, report)
    assert tokenizer(name).decode(output.logits[0, -1].argmax()) == " Paris"
