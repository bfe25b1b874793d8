"""Triton's real C launcher, over a stand-in libcuda: the machine code gets the arguments that we mean."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import GPU

pytestmark = [
    pytest.mark.seam,
    pytest.mark.skipif(bool(GPU), reason="it stands in for a GPU"),
    pytest.mark.skipif(not shutil.which("gcc"), reason="the stand-in library is built with gcc"),
]


def test_the_driver_gets_what_we_mean_by_the_shortcut_and_by_tritons_own_way(tmp_path):
    command = [sys.executable, "-m", "tests.harness.libcuda", tmp_path]
    child = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=600)
    assert child.returncode == 0, child.stderr
    seen = json.loads(child.stdout)
    for way, scenes in seen.items():
        for name, launches in scenes.items():
            assert launches, name
            for launch in launches:
                assert launch["shortcut"] == (way == "plain"), name
                for descriptor, ours in zip(descriptors(launch, "got"), descriptors(launch, "meant"), strict=True):
                    # A box's rows are as long as the swizzle at most, and the kernel copies several for one block.
                    assert ours["box"][-1] % descriptor["box"][-1] == 0
                    ours["box"][-1] = descriptor["box"][-1]
                assert launch["got"] == launch["meant"], name
    scenes = seen["plain"]
    assert [descriptor["sizes"] for descriptor in descriptors(*scenes["TMA"], "got")] == [
        [4099, 1024],
        [2048, 1024],
        [4099, 2048],
    ]
    assert [launch["encodings"] for launch in scenes["TMA again"]] == [3, 0, 2, 1]
    assert not descriptors(*scenes["misaligned for TMA"], "got")
    assert [launch["got"]["pdl"] for launch in scenes["split K with PDL"]] == [True, True]
    assert 2**31 + 5 in scenes["64-bit sizes"][0]["got"]["parameters"]


def descriptors(launch, side):
    return [parameter for parameter in launch[side]["parameters"] if isinstance(parameter, dict)]
