"""The manual's recipes, as they are written: our kernels run, and the results are eager's."""

import os
import re
import subprocess
import sys
from unittest import mock

import pytest
import torch
from torch._inductor.utils import fresh_cache
from torch.compiler._cache import CacheArtifactManager

import torch_mma_backend as mma
from tests.manual.test_docs import RECIPES, ROOT
from tests.support import AMD, DEVICE, assert_same, forget_kernels, launches, options_for, rand, regions
from torch_mma_backend.ir import DType
from torch_mma_backend.testing import autotuning

pytestmark = [pytest.mark.numeric, pytest.mark.slow]
pytest.importorskip("transformers", reason="the recipes need the `dev` extra")

# The code blocks under each heading.
BLOCKS = {
    section.partition("\n")[0]: found
    for section in re.split(r"^#+ ", RECIPES.read_text(), flags=re.MULTILINE)
    if (found := re.findall(r"^```python\n(.*?)^```", section, re.DOTALL | re.MULTILINE))
}
(START,) = BLOCKS.pop("Recipes")
SAVE_CACHE, LOAD_CACHE = BLOCKS.pop("A new machine")
SAVE, LOAD = BLOCKS.pop("Graphs compiled ahead of time")
SERVING = "Serving a 4-bit model"
NEEDS = {"Fine-tuning": "peft", "diffusers": "diffusers"}


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    """Trainer leaves its choice of compiler in the environment, and on a GPU turns TF32 on."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("transformers.training_args.is_torch_tf32_available", lambda: False)
    with mock.patch.dict(os.environ):
        yield


def run(code):
    torch.manual_seed(0)
    exec(compile(START + code, RECIPES.name, "exec"), names := {"__name__": __name__})
    return names


def packed_weights(kernel):
    """How many weights a launch unpacks from integers."""
    return sum(
        section.n * product.k
        for section in kernel.context.region.sections
        for product in section.products
        if any(op.dtype in (DType.I32, DType.U8) for op in product.rhs)
    )


@pytest.mark.parametrize("heading", BLOCKS)
def test_a_recipe_runs_our_kernels_and_leaves_inductor_plain(heading):
    pytest.importorskip(NEEDS.get(heading, "torch"), reason="this needs the `dev` extra")
    (code,) = BLOCKS[heading]
    if heading == SERVING:
        from tests.models.checkpoints.writers import write

        write(run("")["small_llama"]().half(), "llama-gptq", "gptq")
    with launches() as kernels:
        got = run(code)["result"]
    entries = [entry for entry in mma.what_ran().to_dict()["matmuls"] if entry["claimed"]]
    assert len(regions(kernels)) >= 2 * len(entries) > 0  # each runs for several steps or blocks
    assert any(entry["gradient"] for entry in entries) == (heading == "Fine-tuning")
    if heading == SERVING:
        assert sum(map(packed_weights, regions(kernels))) == 3 * (4 * 64 * 64 + 3 * 64 * 128)  # all, in three steps
    with launches() as kernels:
        a = rand(4, 16)
        b = rand(16, 8)
        assert_same(torch.compile(lambda a, b: a @ b)(a, b), a @ b)
        with torch.compiler.set_stance("force_eager"):
            want = run(code)["result"]
    assert not kernels
    if heading == "Fine-tuning":  # an adapter's B starts at zero and stays small, which would hide an error
        got, want = ({name: x / want[name].abs().max() for name, x in tensors.items()} for tensors in (got, want))
        assert all(tensor.isfinite().all() for tensor in want.values())
    if heading == SERVING:  # generate() widens the logits, which the model computed in f16
        got, want = ((tokens, torch.stack(logits).half()) for tokens, logits in (got, want))
    assert_same(got, want)


@pytest.mark.compilers(loops="optimised")
@pytest.mark.no_twin("it autotunes by itself")
def test_saved_artifacts_run_our_kernels_in_a_new_process_that_compiles_and_times_none(tmp_path):
    forget_kernels()
    clock = mock.Mock(side_effect=lambda kind: 2.0 if kind == "vendor" else 1.0)
    with fresh_cache(), CacheArtifactManager.with_fresh_cache(), autotuning(clock):
        names = run(SAVE_CACHE + SAVE)
        assert clock.called
        layer = names["layer"]
        args = (names["x"], names["w"])
        ahead = torch.compile(layer, fullgraph=True, backend="mma", options=options_for(AMD)).aot_compile((args, {}))
        ahead.save_compiled_function("backend.aot")
        with mma.enable(options_for(AMD)):
            torch.compile(layer, fullgraph=True).aot_compile((args, {})).save_compiled_function("enabled.aot")
            artifact = torch._inductor.standalone_compile(names["graph"], args, dynamic_shapes="from_example_inputs")
            artifact.save(path="enabled.bin")
    script = f"""
import sys
from pathlib import Path
import torch
assert torch.compiler.load_cache_artifacts(Path("layer.cache").read_bytes())
assert "torch_mma_backend" not in sys.modules
from torch.utils._pytree import tree_leaves
from triton import knobs
from tests.support import assert_same, launches, regions
from torch_mma_backend.ir import DType
from torch_mma_backend.testing import autotuning
options, hits, timed = {names["options"]!r}, [], []
knobs.compilation.listener = lambda src, cache_hit, **details: src.name.startswith("mma") and hits.append(cache_hit)
def layer(x, w):
    return (x @ w).relu()
x, w = torch.randn(4, 64, device={DEVICE!r}), torch.randn(64, 32, device={DEVICE!r})
with autotuning(lambda kind: timed.append(kind) or 1.0), launches() as kernels:
    exec({LOAD_CACHE!r})
    results = [result]
    exec({LOAD!r})
    results += [*result, torch._inductor.CompiledArtifact.load(path="enabled.bin")(x, w)]
    for name in "backend.aot", "enabled.aot":
        results.append(torch.compiler.load_compiled_function(open(name, "rb"))(x, w))
assert_same(tree_leaves(results), [(x @ w).relu()] * 6)
assert len(regions(kernels)) == 6, kernels
assert hits and all(hits) and not timed, (hits, timed)
"""
    empty = {name: str(tmp_path / name) for name in ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")}
    env = os.environ | empty | {"PYTHONPATH": str(ROOT)}
    done = subprocess.run([sys.executable, "-c", script], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
