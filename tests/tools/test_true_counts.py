"""Reports count both sides by one rule, and describe what `torch.compile` would run on the target."""

import re

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import torch_mma_backend as mma
from tests.support import findings, meta
from torch_mma_backend.families.gemm.tma import tma_refusal

pytestmark = pytest.mark.seam


def counts(fn, *args, **kwargs):
    found = mma.compare(fn, *args, target="sm_90", **kwargs).to_dict()
    return found["mma"], found["inductor"]


@pytest.mark.parametrize(("rows", "candidate"), [(8, "auto"), (8, "vendor"), (256, "auto")])
def test_rows_reach_as_many_experts_whoever_multiplies_them(rows, candidate):
    args = meta(rows, 2048), meta(128, 768, 2048), meta(128, dtype=torch.int32)
    sides = counts(lambda x, w, ends: torch._grouped_mm(x, w.mT, ends), *args, options={"mma.candidate": candidate})
    ours, theirs = (side["bytes"] for side in sides)
    assert theirs == 2 * (rows * 2048 + min(rows, 128) * 768 * 2048 + rows * 768) + 4 * 128
    copy = 2 * 2 * rows * 768 + 4  # the vendor's grouped GEMM can't write into a given tensor
    assert ours == theirs + (copy if candidate == "vendor" else 0)


@pytest.mark.parametrize("candidate", ["auto", "vendor"])
def test_a_tensor_that_is_both_operands_counts_once_on_every_path(candidate):
    ours, theirs = counts(lambda x: x @ x.T, meta(128, 256), options={"mma.candidate": candidate})
    assert ours["bytes"] == theirs["bytes"] == 2 * (128 * 256 + 128 * 128)


def test_gathered_rows_count_once_however_many_heads_share_them():
    def fn(x, w, table, positions):
        return (x @ w).view(64, 8, 128) * table[positions][:, None]

    ours, theirs = counts(fn, meta(64, 256), meta(256, 1024), meta(8192, 128), meta(64, dtype=torch.int64))
    product = 2 * 64 * 1024
    least = 2 * (64 * 256 + 256 * 1024 + 64 * 128) + 8 * 64 + product
    assert theirs["bytes"] == least + 2 * product
    assert least <= ours["bytes"] <= theirs["bytes"]


def test_dropout_under_checkpointing():
    def step(x, w):
        return checkpoint(lambda x: F.linear(F.dropout(x, 0.05), w).tanh(), x, use_reentrant=False)

    for side in counts(step, meta(256, 512, grad=True), meta(512, 512, grad=True), backward=True):
        assert side["backward"]["launches"] >= 3  # the product again, and its two gradients


def test_a_tensor_that_the_program_makes_from_data():
    def roll(cache, x, w):
        cache = cache.roll(-1, 0)
        cache[torch.tensor([-1], device=device)] = x @ w
        return torch.cat([torch.tensor([], dtype=x.dtype, device=x.device), cache])

    device = torch.device("meta")
    ours, theirs = counts(roll, meta(16, 64), meta(1, 64), meta(64, 64))
    assert 0 < ours["launches"] <= theirs["launches"]


def scaled(x, w):
    """It reads a type that autocast decides."""
    y = F.linear(x, w)
    return F.linear(y.float().relu().to(y.dtype), w).to(y.dtype)


def under_autocast(device_type):
    def fn(x, w):
        with torch.autocast(device_type or x.device.type, torch.bfloat16):
            return scaled(x, w)

    return fn


@pytest.mark.compilers(machine_code=False)
@pytest.mark.parametrize("inside", ["no", "cpu", "cuda", None])
def test_autocast_acts_on_meta_tensors(inside):
    args = meta(512, 512, dtype=torch.float32), meta(512, 512, dtype=torch.float32)
    with torch.autocast("cpu", torch.bfloat16, enabled=inside == "no"):
        report = mma.explain(scaled if inside == "no" else under_autocast(inside), *args, target="sm_90")
    entries = report.to_dict()["matmuls"]
    assert {entry["dtype"] for entry in entries} == {"bfloat16"}
    assert re.search(r"out \w+: bf16\[512, 512\]", entries[-1]["ir"])
    assert not torch.is_autocast_enabled("cuda")


@pytest.mark.compilers(machine_code=False)
def test_meta_tensors_take_the_gpus_branch_also_after_a_graph_break():
    def fn(x, w):
        y = x @ w + torch.ones(64, device=x.device)
        torch._dynamo.graph_break()
        return (y @ w).relu() if y.is_cuda else y

    with torch.autocast("cpu", torch.float16):
        report = mma.explain(fn, *(meta(64, 64, dtype=torch.float32) for _ in range(2)), target="sm_90")
    assert [entry["dtype"] for entry in report.to_dict()["matmuls"]] == ["float16"] * 2


def test_inductor_folds_constants_as_it_would_on_a_gpu():
    _, theirs = counts(lambda x: (x @ x) * torch.ones_like(x) @ x, meta(64, 64))
    assert [call["name"] for call in theirs["calls"]] == ["mm", "mm"]


@pytest.mark.slow
@pytest.mark.compilers(machine_code=False)
def test_a_loss_is_explained_and_counted_as_one_plan():
    def loss(x, head, labels):
        return F.cross_entropy(F.linear(x, head).float(), labels)

    args = meta(1024, 256, grad=True), meta(32768, 256, grad=True), meta(1024, dtype=torch.int64)
    (entry,) = mma.explain(loss, *args, target="sm_90").to_dict()["matmuls"]
    ours, _ = counts(loss, *args, backward=True)
    assert "bf16[1024, 32768]" in entry["ir"], "the backward pass needs the logits"
    (forward,) = (call["name"] for call in ours["calls"] if call["name"].startswith("mma_") and not call["backward"])
    assert entry["kernels"][0]["name"].startswith(forward)


@pytest.mark.slow
def test_a_top_k_is_reported_and_priced_on_the_grid_that_it_launches():
    report = mma.explain(lambda q, docs: (q @ docs.T).topk(10), meta(1024, 128), meta(2**20, 128), target="sm_90")
    ((kernel,),) = (entry["kernels"] for entry in report.to_dict()["matmuls"])
    assert f"{kernel['name']}[({kernel['programs']},)]" in kernel["source"]
    assert f"{kernel['programs']} tiles" in kernel["reason"]
    assert kernel["waves"] == kernel["programs"] / (132 * kernel["occupancy"])


def test_an_aligned_operand_of_one_row_is_not_called_misaligned():
    (found,) = findings(F.linear, meta(4096, 1024), meta(1, 1024), target="sm_90")
    assert "is a single row or column" in str(tma_refusal(found.spec.region, found.spec.target))


@pytest.mark.parametrize("candidate", ["auto", "vendor"])
def test_attention_reads_each_tensor_once_on_every_path(candidate):
    q = meta(64, 8, 1, 128)
    cache = meta(64, 8, 256, 128), meta(64, 8, 256, 128)
    ours, theirs = counts(F.scaled_dot_product_attention, q, *cache, options={"mma.candidate": candidate})
    assert [call["name"][:4] for call in ours["calls"]] == ["mma_"]
    assert theirs["bytes"] == 2 * q.nbytes + 2 * cache[0].nbytes
    copies = candidate == "vendor"  # SDPA can't write into a given tensor
    assert (ours["second_passes"], ours["bytes"]) == (copies, theirs["bytes"] + copies * 2 * q.nbytes)


@pytest.mark.compilers(machine_code=False)
def test_attention_that_trains_is_counted_once_and_says_why_it_is_left():
    def fn(q, k, v):
        return (q @ k.mT).tanh().softmax(-1) @ v

    report = mma.explain(fn, *(meta(2, 64, 32, grad=True) for _ in range(3)), target="sm_90")
    found = report.to_dict()
    assert sum(entry["flops"] for kind in ("matmuls", "attention") for entry in found[kind]) == 2 * 2 * 2 * 64 * 64 * 32
    screen = " ".join(report.first_screen().split())
    assert "In 1 call, attention stays written out" in screen
    assert "needs a gradient" in screen
