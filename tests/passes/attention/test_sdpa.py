"""A decode step's call of SDPA becomes a region. Any other stays the vendor's, with a reason."""

import math
from contextlib import nullcontext, suppress

import pytest
import torch
import torch.nn.functional as F

from tests.passes.attention.running import attention_in, ran, tensors
from tests.passes.attention.spellings import REPEATS, expanded
from tests.support import DEVICE, NVIDIA, compiled, launches, meta, slow_or_full
from torch_mma_backend.ir.attention import parts_of

aten = torch.ops.aten
sdpa = F.scaled_dot_product_attention


def decode(q, k, v, lengths):
    seen = torch.arange(k.shape[2], device=q.device) < lengths[:, None, None, None]
    return sdpa(q, expanded(k), expanded(v), seen).transpose(1, 2).flatten(2)


@pytest.mark.parametrize("candidate", [0, pytest.param("vendor", marks=pytest.mark.slow)])
@pytest.mark.seam
def test_a_decode_step_reads_its_cache_once_and_an_empty_row_gives_zeros(candidate):
    args = [*tensors(1, kv_heads=2, dtype=torch.bfloat16), torch.tensor([0, 30]).to(DEVICE)]
    result = ran(decode, args, candidate=candidate)
    assert (result.region.batch, result.region.m, result.region.from_sdpa) == (4, 2, True)
    assert result.largest == 2 * 4 * 16


CALLS = {
    "enable_gqa": lambda q, k, v, bias: sdpa(q, k, v, enable_gqa=True, scale=0.4),
    "a bias for each head": lambda q, k, v, bias: sdpa(q, k, v, bias, enable_gqa=True),
    "a mask of two dimensions": lambda q, k, v, bias: sdpa(q, k, v, bias[0, 0] > 0, enable_gqa=True),
    "causal": lambda q, k, v, bias: sdpa(q, expanded(k), expanded(v), is_causal=True),
    "repeat": lambda q, k, v, bias: sdpa(q, REPEATS["repeat"](k), REPEATS["repeat"](v), bias),
    "one key head": lambda q, k, v, bias: sdpa(q, k[:, :1].expand(-1, 4, -1, -1), v[:, 1:].expand(-1, 4, -1, -1)),
    "part of a cache": lambda q, k, v, bias: sdpa(q, expanded(k[:, :, 5:30]), expanded(v)[:, :, 5:30], bias[..., :25]),
    "a growing cache": lambda q, k, v, bias: sdpa(q, *[expanded(torch.cat([k, v[:, :, :1]], 2))] * 2),
}


@pytest.mark.parametrize("name", [pytest.param(name, marks=slow_or_full("bias" in name)) for name in CALLS])
def test_a_few_drafted_tokens(name):
    assert ran(CALLS[name], [*tensors(3, kv_heads=2), torch.randn(2, 4, 3, 37).to(DEVICE)]).region.m in (6, 12)


@pytest.mark.slow
@pytest.mark.full
def test_the_cache_and_the_batch_may_grow():
    def call(sequences, keys):
        shapes = (sequences, 4, 1, 16), *[(sequences, 2, keys, 16)] * 2
        return [*(torch.randn(shape).to(DEVICE) for shape in shapes), torch.arange(sequences).to(DEVICE) + 20]

    def attend(q, k, v, lengths):
        seen = torch.arange(k.shape[2], device=q.device) < lengths[:, None, None, None]
        return sdpa(q, k, v, seen, enable_gqa=True)

    result = ran(attend, call(3, 37), call(5, 300), dynamic=True)
    assert (result.graphs, result.region.m) == (1, 2)


@pytest.mark.slow
@pytest.mark.compilers(machine_code=False, loops="aten")
def test_values_of_another_length_than_the_keys_never_reach_our_kernel():
    """They are longer, since the CPU's own kernel would read past the end of shorter ones."""
    attend = compiled(lambda q, k, v: sdpa(q, k, v), NVIDIA, dynamic=None)
    for length, is_ours in (50, True), (60, False):
        q, k, _ = tensors(1, 50)
        v = torch.randn(2, 4, length, 16).to(DEVICE)
        for tensor in k, v:
            torch._dynamo.maybe_mark_dynamic(tensor, 2)
        with launches() as kernels, nullcontext() if is_ours else suppress(RuntimeError):
            attend(q, k, v)
        assert bool(kernels) == is_ours


@pytest.mark.slow
@pytest.mark.full
def test_autocast_reads_a_wide_cache_once():
    def attend(q, k, v, lengths):
        with torch.autocast(q.device.type, torch.bfloat16):
            return decode(q, k, v, lengths)

    result = ran(attend, [*tensors(1, kv_heads=2), torch.tensor([9, 30]).to(DEVICE)])
    assert (result.region.m, result.largest) == (2, 2 * 4 * 16)


def _cudnn(q, k, v, lengths):
    bias = torch.where(torch.arange(k.shape[2], device=q.device) < lengths[:, None, None, None], 0, -math.inf)
    return aten._scaled_dot_product_cudnn_attention(q, k, v, bias.to(q.dtype), False)[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fn", "operator"),
    [(decode, "efficient"), (lambda q, k, v, _: sdpa(q, k, v, enable_gqa=True), "flash"), (_cudnn, "cudnn")],
)
@pytest.mark.seam
def test_each_of_a_gpus_operators(fn, operator):
    """With 1,001 keys, the efficient kernel's mask is padded, sliced and expanded."""
    cache = meta(16, 4, 1001, 128)
    (finding,) = attention_in(fn, meta(16, 8, 1, 128), cache, meta(*cache.shape), meta(16, dtype=torch.int64))
    assert finding.claimed, finding.reason
    assert operator in finding.op
    region = finding.spec.region
    assert (region.batch, region.m, region.keys) == (64, 2, 1001)
    assert all("n" not in op.memory.access.axes for op in parts_of(region).scores if op.kind == "load")


@pytest.mark.slow
def test_what_stays_the_vendors_says_why():
    def reason(fn, queries=1, dynamic=None, grad=False):
        q = meta(2, 8, queries, 64, grad=grad)
        finding, *_ = attention_in(fn, q, meta(2, 8, 512, 64), meta(2, 8, 512, 64), dynamic=dynamic)
        assert not finding.claimed
        return finding.reason

    assert "many queries" in reason(sdpa, 128)
    assert "dynamic number of queries" in reason(sdpa, 4, dynamic=True)
    assert "dropout" in reason(lambda q, k, v: sdpa(q, k, v, dropout_p=0.1))
    assert "logsumexp" in reason(lambda q, k, v: aten._scaled_dot_product_flash_attention(q, k, v)[:2])
    assert "causal" in reason(lambda q, k, v: aten._scaled_dot_product_flash_attention(q, k, v, 0.0, True)[0], 4)
