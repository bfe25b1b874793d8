"""Transformers' own attention, unchanged: what it moves and holds at real sizes, and the tokens that it generates."""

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
from tests.models.zoo import example, small
from tests.support import DEVICE, GPU, NVIDIA, launches, options_for, slow_or_full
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
