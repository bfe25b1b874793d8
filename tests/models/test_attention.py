"""Transformers' own attention, unchanged: what it moves and holds at real sizes, and the tokens that it generates."""

import functools
from unittest import mock

import pytest
import torch

from tests.models.attention import (
    CACHE_BYTES,
    DECODERS,
    PREFILLS,
    decode_bytes,
    prefill,
    programs_for_one_sequence,
    score_bytes,
)
from tests.models.zoo import example, pretrained, small, tokenizer
from tests.support import DEVICE, GPU, NVIDIA, compiled, launches, options_for, slow_or_full
from torch_mma_backend.errors import Cause, Refusal
from torch_mma_backend.targets import lookup
from torch_mma_backend.testing import assert_accurate

stands_in = pytest.mark.skipif(bool(GPU), reason="it stands in for a GPU")


@stands_in
@pytest.mark.parametrize("name", [pytest.param(name, marks=slow_or_full(name == "Llama 8B")) for name in DECODERS])
def test_a_decode_step_reads_its_cache_once(name):
    assert CACHE_BYTES <= decode_bytes(name)[0] <= 1.15 * CACHE_BYTES


@pytest.mark.slow
@pytest.mark.full
@pytest.mark.parametrize("name", DECODERS)
def test_one_sequence_fills_an_h100(name):
    assert programs_for_one_sequence(name) >= lookup("sm_90").units == 132


@stands_in
@pytest.mark.parametrize("name", [pytest.param(name, marks=slow_or_full(name == "Gemma 2")) for name in PREFILLS])
def test_a_prefill_holds_no_scores(name):
    """T5 itself passes its attention a bias of the scores' size."""
    ours, theirs = prefill(name)
    scores = score_bytes(name)
    assert sum("attention" in call["name"] for call in ours["calls"]) == (6 if name == "T5" else 2)
    assert ours["peak_bytes"] - (name == "T5") * scores < scores / 2
    assert theirs["peak_bytes"] > 2 * scores


@pytest.mark.numeric
@pytest.mark.compilers(machine_code=False)
@pytest.mark.parametrize(
    ("name", "changes"),
    [
        pytest.param("gpt_oss", {"sliding_window": 8}, marks=slow_or_full(False)),
        pytest.param("llama", {}, marks=slow_or_full(False)),
        pytest.param("gpt2", {}, marks=slow_or_full(False)),
        pytest.param("t5", {}, marks=slow_or_full(False)),
        pytest.param("deepseek_v3", {}, marks=slow_or_full(False)),
        pytest.param("bert", {}, marks=slow_or_full(False)),
    ],
)
def test_a_padded_batch_is_as_close_to_float64_as_eager(name, changes):
    model = small(name, torch.float16, attn_implementation="eager", **changes)
    inputs = example(model, length=21)
    inputs["attention_mask"] = (torch.arange(21) < torch.tensor([[21], [13]])).long().to(DEVICE)
    with torch.no_grad(), launches() as kernels:
        assert_accurate(model, options=options_for(NVIDIA), **inputs)
    assert sum(bool(kernel.context.region.softmax) for kernel in kernels) == (3 if name == "t5" else 1)


@pytest.mark.numeric
@pytest.mark.pretrained
@pytest.mark.full
@pytest.mark.no_twin("each token takes many seconds")
@pytest.mark.compilers(machine_code=False, loops="aten")
@pytest.mark.parametrize(
    ("name", "task", "attention", "text", "word"),
    [
        ("HuggingFaceTB/SmolLM2-135M-Instruct", "AutoModelForCausalLM", "sdpa", "The capital of France is", "Paris"),
        (
            "google-t5/t5-small",
            "AutoModelForSeq2SeqLM",
            "sdpa",
            "translate English to German: The house is small.",
            "Haus",
        ),
        (
            "google-t5/t5-small",
            "AutoModelForSeq2SeqLM",
            "eager",
            "translate English to German: The house is small.",
            "Haus",
        ),
    ],
    ids=["SmolLM2", "T5", "T5 written out"],
)
def test_a_pretrained_model_generates_eagers_tokens(name, task, attention, text, word):
    """The other matmuls are left to the vendor, since interpreting them takes minutes for each token."""
    model = pretrained(name, task, torch.bfloat16)
    model.set_attn_implementation(attention)
    prompt = tokenizer(name)(text, return_tensors="pt").to(DEVICE)
    search = {"do_sample": False, "max_new_tokens": 4, "cache_implementation": "static", "disable_compile": True}
    want = model.generate(**prompt, **search)
    calls = [model.forward, *[compiled(model.forward, NVIDIA, coverage="auto")] * 3]

    @functools.wraps(model.forward)
    def forward(**inputs):
        """The first call fills the cache in eager, as `generate()` has it."""
        return calls.pop(0)(**inputs)

    model.forward = forward
    left = mock.patch("torch_mma_backend.passes.fuse.form.claim", return_value=Refusal(Cause.COST, "it is slow"))
    with left, launches() as kernels:
        got = model.generate(**prompt, **search)
    assert torch.equal(got, want), tokenizer(name).batch_decode([*got, *want])
    assert word in tokenizer(name).decode(got[0])
    layers = 12 if model.config.is_encoder_decoder else 30
    assert sum(bool(kernel.context.region.softmax) for kernel in kernels) == 3 * layers
