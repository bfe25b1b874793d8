"""Attention that is no region of ours still reads its keys and values once, where that is safe and no slower."""

import pytest
import torch
import torch.nn.functional as F

import torch_mma_backend as mma
from tests.passes.attention.running import ran, tensors
from tests.passes.attention.spellings import REPEATS, expanded
from tests.support import DEVICE, NVIDIA, assert_same, compiled, meta, slow_or_full

sdpa = F.scaled_dot_product_attention
KEYS = 100
REPEATED = 2 * 4 * KEYS * 16  # the elements of keys that are repeated for each query head


def repeats(in_ci):
    return [pytest.param(name, marks=[] if name == in_ci else slow_or_full(name == "repeat")) for name in REPEATS]


@pytest.mark.parametrize("name", repeats("expand"))
def test_products_whose_probabilities_are_returned(name):
    def attend(q, k, v):
        probabilities = (q @ REPEATS[name](k).mT * 0.25).softmax(-1)
        return probabilities @ REPEATS[name](v), probabilities

    assert ran(attend, tensors(3, KEYS, kv_heads=2)).largest < REPEATED


@pytest.mark.parametrize("name", repeats(None))
@pytest.mark.seam
def test_sdpa_with_many_queries(name):
    def attend(q, k, v, mask):
        return sdpa(q.transpose(1, 2).contiguous().transpose(1, 2), REPEATS[name](k), REPEATS[name](v), mask)

    assert ran(attend, [*tensors(20, KEYS, kv_heads=2), torch.randn(2, 1, 20, KEYS).to(DEVICE)]).largest < REPEATED


@pytest.mark.parametrize("queries", [1, 3])
@pytest.mark.parametrize("shape", [(2, 4, -1), (1, 4, 1), (2, 1, -1), (2, 1, 1), (-1,)])
@pytest.mark.parametrize("name", ["expand", "repeat"])
@pytest.mark.slow
@pytest.mark.full
def test_a_mask_of_any_shape(name, shape, queries):
    def attend(q, k, v, mask):
        return sdpa(q, REPEATS[name](k), REPEATS[name](v), mask)

    mask = torch.randn(*(queries if size == -1 else size for size in shape), KEYS).to(DEVICE)
    assert ran(attend, [*tensors(queries, KEYS, kv_heads=2), mask], cross_region=False).largest < REPEATED


@pytest.mark.slow
@pytest.mark.parametrize(("name", "is_folded"), [("expand", True), ("repeat", False)])
@pytest.mark.full
def test_a_causal_flag_needs_a_kernel_that_knows_the_groups(name, is_folded):
    def attend(q, k, v):
        return sdpa(q, REPEATS[name](k), REPEATS[name](v), is_causal=True)

    assert (ran(attend, tensors(20, KEYS, kv_heads=2)).largest < REPEATED) == is_folded


@pytest.mark.slow
@pytest.mark.full
def test_dynamic_sizes_a_cast_and_a_write_to_the_cache():
    def attend(q, k, v):
        k[:, :, 2] = 1
        probabilities = (q @ (expanded(k).float() * 0.25).mT).softmax(-1)
        return probabilities @ expanded(v).float(), probabilities

    def call(queries, keys):
        q, k, v = tensors(queries, keys, kv_heads=2)
        return [q, k.bfloat16(), v.bfloat16()]

    def in_any_type(q, k, v):
        return attend(q.float(), k, v)

    result = ran(in_any_type, call(3, KEYS), call(5, 41), dynamic=True)
    assert result.graphs == 1
    assert result.largest < REPEATED


@pytest.mark.slow
@pytest.mark.compilers(machine_code=False, loops="aten")
@pytest.mark.full
def test_gradients_are_eagers():
    def loss(q, k, v):
        written_out = (q @ expanded(k).mT).tanh().softmax(-1) @ expanded(v)
        return sdpa(written_out, expanded(k), expanded(v), is_causal=True).square().sum()

    args = [tensor.requires_grad_() for tensor in tensors(kv_heads=2)]
    assert_same(*(torch.autograd.grad(fn(*args), args) for fn in (compiled(loss, NVIDIA), loss)))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("queries", "is_folded"), [(1, True), (64, True), pytest.param(4096, False, marks=pytest.mark.full)]
)
def test_on_a_gpu_the_mask_never_grows_by_more_than_is_spared(queries, is_folded):
    def attend(q, k, v, mask):
        return sdpa(q, expanded(k, 4), expanded(v, 4), mask)

    cache = meta(2, 8, 4099, 128)
    args = meta(2, 32, queries, 128), cache, meta(*cache.shape), meta(2, 1, queries, 4099, dtype=torch.bool)
    counts = mma.compare(attend, *args, target="sm_90", options={"mma.cross_region": False}).to_dict()
    ours, theirs = (counts[side]["bytes"] for side in ("mma", "inductor"))
    assert ours < theirs / 4 if is_folded else ours == theirs
    assert queries > 1 or ours < 1.01 * 2 * cache.nbytes
