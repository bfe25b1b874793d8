"""One program in two processes, of which the second has only the first one's cache artifacts."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import NVIDIA, options_for

PROGRAM = f"""
import json, subprocess, sys
from pathlib import Path
import torch
if (saved := Path("artifacts")).exists():
    torch.compiler.load_cache_artifacts(saved.read_bytes())
from torch._dynamo.utils import counters
from triton import knobs
import torch_mma_backend as mma
from tests.support import assert_same, launches, rand, regions
from torch_mma_backend.testing import autotuning

compiled, tools, timed = [], [], []
knobs.compilation.listener = lambda src, cache_hit, **_: cache_hit or compiled.append(src.name)
sys.addaudithook(lambda event, args: event == "subprocess.Popen" and tools.append(list(map(str, args[1]))))

def clock(kind):
    timed.append(kind)
    return 9.0 if kind == "vendor" else 5.0 - len(timed) % 3  # so that the planned kernel needn't win

def layer(x, w):
    return (x @ w).relu()

run = torch.compile(layer, backend="mma", options={options_for(NVIDIA)!r})
w = rand(64, 64, dtype=torch.float16)
with autotuning(clock), launches() as kernels:
    torch._dynamo.mark_dynamic(first := rand(8, 64, dtype=torch.float16), 0, min=2, max=64)
    run(first, w)
    ranges = mma.warm_up() + 1
    for rows in 2, 17, 64:
        x = rand(rows, 64, dtype=torch.float16)
        assert_same(run(x, w), layer(x, w))
saved.write_bytes(torch.compiler.save_cache_artifacts()[0])
names = [Path(tool[0]).name for tool in tools if "--version" not in tool]
print(json.dumps({{
    "compiled": len(compiled),
    "timed": len(timed),
    "tools": [name for name in names if name in ("ptxas", "nvdisasm", "cuobjdump")],
    "graph hits": counters["inductor"]["fxgraph_cache_hit"],
    "ranges": ranges,
    "served": [kernel.name for kernel in regions(kernels)],
}}))
"""


@pytest.mark.slow
@pytest.mark.full
def test_every_range_runs_as_it_did_with_no_compiler_and_no_clock(tmp_path):
    def machine(name):
        empty = {
            variable: str(tmp_path / name / variable) for variable in ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")
        }
        env = os.environ | empty | {"PYTHONPATH": str(Path(__file__).parents[2])}
        done = subprocess.run([sys.executable, "-c", PROGRAM], env=env, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout.splitlines()[-1])

    first = machine("first")
    assert first["compiled"] > first["ranges"] > 1
    assert first["timed"]
    assert "ptxas" in first["tools"]
    assert len(first["served"]) == 4
    assert machine("second") == first | {"compiled": 0, "timed": 0, "tools": [], "graph hits": 1}
