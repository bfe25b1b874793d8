"""The manual's recipes, as they are written: our kernels run, and the results are eager's."""

import os
import re
import subprocess
import sys
from unittest import mock

import pytest
import torch
from torch._inductor.utils import fresh_cache

import torch_mma_backend as mma
from tests.manual.test_docs import RECIPES, ROOT
from tests.support import AMD, DEVICE, assert_same, launches, options_for, rand, regions

pytestmark = [pytest.mark.numeric, pytest.mark.slow]
pytest.importorskip("transformers", reason="the recipes need the `dev` extra")

# The code blocks under each heading.
BLOCKS = {
    section.partition("\n")[0]: found
    for section in re.split(r"^#+ ", RECIPES.read_text(), flags=re.MULTILINE)
    if (found := re.findall(r"^```python\n(.*?)^```", section, re.DOTALL | re.MULTILINE))
}
(START,) = BLOCKS.pop("Recipes")
SAVE, LOAD = BLOCKS.pop("Saving and loading")
NEEDS = {"Trainer with LoRA": "peft", "diffusers": "diffusers"}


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


@pytest.mark.parametrize("heading", BLOCKS)
def test_a_recipe_runs_our_kernels_and_leaves_inductor_plain(heading):
    pytest.importorskip(NEEDS.get(heading, "torch"), reason="this needs the `dev` extra")
    (code,) = BLOCKS[heading]
    with launches() as kernels:
        got = run(code)["result"]
    entries = [entry for entry in mma.what_ran().to_dict()["matmuls"] if entry["claimed"]]
    assert len(regions(kernels)) >= 2 * len(entries) > 0  # each runs for several steps or blocks
    assert any(entry["gradient"] for entry in entries) == (heading == "Trainer with LoRA")
    with launches() as kernels:
        a = rand(4, 16)
        b = rand(16, 8)
        assert_same(torch.compile(lambda a, b: a @ b)(a, b), a @ b)
        with torch.compiler.set_stance("force_eager"):
            want = run(code)["result"]
    assert not kernels
    if heading == "Trainer with LoRA":  # an adapter's B starts at zero and stays small, which would hide an error
        got, want = ({name: x / want[name].abs().max() for name, x in tensors.items()} for tensors in (got, want))
        assert all(tensor.isfinite().all() for tensor in want.values())
    assert_same(got, want)


@pytest.mark.compilers(loops="optimised")
def test_saved_artifacts_run_our_kernels_in_a_new_process(tmp_path):
    with fresh_cache():
        names = run(SAVE)
        layer = names["layer"]
        args = (names["x"], names["w"])
        ahead = torch.compile(layer, fullgraph=True, backend="mma", options=options_for(AMD)).aot_compile((args, {}))
        ahead.save_compiled_function("backend.aot")
        with mma.enable(options_for(AMD)):
            torch.compile(layer, fullgraph=True).aot_compile((args, {})).save_compiled_function("enabled.aot")
            artifact = torch._inductor.standalone_compile(names["graph"], args, dynamic_shapes="from_example_inputs")
            artifact.save(path="enabled.bin")
    script = f"""
import torch
from torch.utils._pytree import tree_leaves
from tests.support import assert_same, launches, regions
x, w = torch.randn(4, 64, device={DEVICE!r}), torch.randn(64, 32, device={DEVICE!r})
with launches() as kernels:
    exec({LOAD!r})
    results = [*result, torch._inductor.CompiledArtifact.load(path="enabled.bin")(x, w)]
    for name in "backend.aot", "enabled.aot":
        results.append(torch.compiler.load_compiled_function(open(name, "rb"))(x, w))
assert_same(tree_leaves(results), [(x @ w).relu()] * 5)
assert len(regions(kernels)) == 5, kernels
"""
    env = os.environ | {"PYTHONPATH": str(ROOT), "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "empty")}
    done = subprocess.run([sys.executable, "-c", script], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
