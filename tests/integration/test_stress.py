"""Extreme sizes, threads, processes and broken caches."""

import gc
import itertools
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from tests.support import AMD, DEVICE, NVIDIA, assert_same, both_vendors, check, compiled, launches, whole

pytestmark = pytest.mark.numeric
PROGRAM = f"""
import torch
from torch._dynamo.utils import counters
from tests.support import *
from torch_mma_backend.backend import register

register()
(kernel,) = check(lambda a, b: (a @ b).relu(), whole(20, 32), whole(32, 24), target={AMD!r}, exact=True)
assert mma.what_ran().to_dict()["matmuls"][0]["kernels"][0]["assembly"]
print("hits", counters["inductor"]["fxgraph_cache_hit"])
"""


@pytest.mark.slow
@pytest.mark.no_twin("a check would fill the 2 GB between the rows")
@both_vendors
@pytest.mark.parametrize("dynamic", [False, True])
def test_offsets_past_2_to_the_31(target, dynamic):
    """The pages between the rows are never touched, so they take no memory."""
    rows = torch.empty(2**31 + 2**21, dtype=torch.int8, device=DEVICE).as_strided((17, 32), (2**27 + 16, 1))
    rows.copy_(whole(17, 32, dtype=torch.int8))
    columns = whole(32, 24, dtype=torch.int8)
    with launches() as kernels:
        got = compiled(torch._int_mm, target, dynamic)(rows, columns)
    assert kernels
    assert_same(got, (rows.double() @ columns.double()).int(), exact=True)


@pytest.mark.full
def test_a_batch_above_65535():
    assert check(torch.bmm, whole(65540, 1, 2), whole(65540, 2, 1), target=NVIDIA, exact=True)


@pytest.mark.slow
def test_a_thousand_sizes_through_one_graph_in_flat_memory():
    run = compiled(lambda x, w: x @ w, dynamic=True)
    x = whole(42, 27)
    w = whole(27, 8)
    sizes = list(itertools.product(range(2, 42), range(2, 27)))[::-1]

    def objects_after(sizes):
        for m, k in sizes:
            a = x[:m, :k].contiguous().clone()
            b = w[:k].clone()
            assert torch.equal(run(a, b), a @ b)
        gc.collect()
        return len(gc.get_objects())

    with launches() as kernels:
        objects_after(sizes[::99])
    assert len(kernels) == 11
    with torch.compiler.set_stance("fail_on_recompile"):
        before = objects_after(sizes[:50])
        assert objects_after(sizes[50:]) - before < 100


@pytest.mark.slow
def test_calls_from_several_threads():
    run = compiled(lambda x, w: (x @ w).relu(), dynamic=True)
    w = whole(512, 24)
    inputs = [whole(rows, 512) for rows in (3, 40, 300, 9) * 3]
    with launches() as kernels, ThreadPoolExecutor(4) as pool:
        results = [run(inputs[0], w), *pool.map(run, inputs[1:], [w] * 11)]
    assert len(kernels) >= 12
    assert_same(results, [(x @ w).relu() for x in inputs], exact=True)


@pytest.mark.slow
@pytest.mark.seam
def test_processes_share_a_cache_whether_it_is_cold_warm_or_damaged(tmp_path):
    def start(triton="triton"):
        folders = {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "inductor"), "TRITON_CACHE_DIR": str(tmp_path / triton)}
        command = [sys.executable, "-c", PROGRAM]
        checkout = Path(__file__).parents[2]
        return subprocess.Popen(
            command, env=os.environ | folders, cwd=checkout, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        )

    for process in [start() for _ in range(4)]:
        assert "hits" in (output := process.communicate()[0]), output
    # What a process leaves that is killed in mid-write, or a full disk.
    for file in (tmp_path / "triton").rglob("mma_*"):
        file.write_bytes(file.read_bytes()[:100])
    (tmp_path / "a file").touch()
    warm = start()
    unwritable = start("a file/triton")
    assert "hits 1" in warm.communicate()[0]
    assert "Set TRITON_CACHE_DIR to a writable folder" in unwritable.communicate()[0]
