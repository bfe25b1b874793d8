"""Machine code and tuning in torch's cache artifacts. tests/manual/test_recipes.py loads them in a new process."""

import itertools
import json
import os
import subprocess
from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

import pytest
import torch
from torch._inductor.runtime.cache_dir_utils import cache_dir
from torch.compiler._cache import CacheArtifactManager
from triton import knobs
from triton.backends.amd import compiler as amd

from tests.compat.test_compiler import compile_copy, compile_matmul
from tests.harness.schedules import tiled
from torch_mma_backend.compat import artifacts, triton_release
from torch_mma_backend.compat.compiler import disassemble, inspect_kernel
from torch_mma_backend.runtime import tuning
from torch_mma_backend.strategies.vendor import VENDOR

pytestmark = pytest.mark.seam

KEY = tuning.Key("H100", "3.8.0", "a problem")
OURS = tiled((16, 32, 64))


@pytest.fixture
def machine(tmp_path):
    """A context with empty caches and no tuning file, which loads the given artifacts and lists what it compiles."""
    folders = (tmp_path / str(i) for i in itertools.count())

    @contextmanager
    def new(saved=None):
        folder = next(folders)
        names = "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", tuning.VARIABLE
        compiled = []

        def listen(src, cache_hit, **details):
            compiled.extend([] if cache_hit else [src.name])

        with (
            mock.patch.dict(os.environ, {name: str(folder / name) for name in names}),
            CacheArtifactManager.with_fresh_cache(),
            knobs.compilation.scope(),
        ):
            knobs.compilation.listener = listen
            if saved:
                assert torch.compiler.load_cache_artifacts(saved)
            yield compiled

    return new


def save():
    return torch.compiler.save_cache_artifacts()[0]


def test_a_new_machine_runs_no_compiler_assembler_or_disassembler(machine):
    def read():
        kernel = compile_matmul("sm_90")
        return kernel.kernel, inspect_kernel(kernel), disassemble(kernel)

    with machine() as compiled:
        want = read()
        saved = save()
    assert compiled == ["matmul"]
    for _ in range(2):  # the second machine passes on what it has used
        with machine(saved) as compiled, mock.patch.object(subprocess, "Popen", side_effect=AssertionError):
            assert read() == want
            saved = save()
        assert not compiled


def test_triton_may_be_installed_elsewhere_and_other_kernels_still_compile(machine, tmp_path):
    (tmp_path / "elsewhere").symlink_to(os.path.dirname(amd.__file__))
    with machine():
        want = compile_copy()
        saved = save()
    with machine(saved) as compiled:
        with mock.patch.object(amd, "__file__", str(tmp_path / "elsewhere" / "compiler.py")):
            got = compile_copy()
        assert (got.hash != want.hash) == (triton_release() < (3, 9))
        assert (got.kernel, compiled) == (want.kernel, [])
        assert compile_copy("gfx90a").kernel != want.kernel
        assert compiled == ["copy"]


def test_a_second_save_has_all_of_the_first(machine):
    with machine():
        compile_copy()
        save()
        tuning.store().put(KEY, {OURS: 1.0})
        tuning.store().get(KEY)
        saved = save()
    with machine(saved) as compiled:
        compile_copy()
        assert (compiled, tuning.store().get(KEY)) == ([], {OURS: 1.0})


@pytest.mark.parametrize("steps", ["ours save autotune ours", "ours save autotune", "pgo save pgo save ours save pgo"])
def test_every_save_is_whole_whoever_records_first(steps, machine):
    want = []
    with machine():
        CacheArtifactManager._ensure_cache_artifacts_registered()
        for i, step in enumerate(steps.split()):
            if step == "save":
                save()
            elif step == "ours":
                artifacts.carry(str(i), dict)
                want.append(f"mma/{i}")
            else:
                CacheArtifactManager.record_artifact(step, str(i), {} if step == "autotune" else b"")
                want.append(str(i))
        saved, info = torch.compiler.save_cache_artifacts()
    loaded = itertools.chain(*CacheArtifactManager.deserialize(saved).values())
    assert sorted(found.key for found in loaded) == sorted(itertools.chain(*info.artifacts.values())) == sorted(want)


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[: len(text) // 2],
        lambda text: "[]",
        lambda text: json.dumps({name: part[:-12] for name, part in json.loads(text).items()}),
        lambda text: json.dumps({name: part for name, part in json.loads(text).items() if "hsaco" not in name}),
    ],
    ids=["cut short", "no object", "its files cut short", "no machine code"],
)
def test_a_damaged_kernel_is_compiled(damage, machine):
    with machine():
        want = compile_copy().kernel
        saved = save()
    with machine(saved) as compiled:
        (path,) = artifacts.loaded_path("kernels").iterdir()
        path.write_text(damage(path.read_text()))
        assert (compile_copy().kernel, compiled) == (want, ["copy"])


def test_a_kernel_that_left_the_cache_is_reported_and_the_rest_is_saved(machine, caplog):
    with machine():
        compile_copy()
        os.rename(knobs.cache.dir, f"{cache_dir()}-moved")
        tuning.store().put(KEY, {OURS: 1.0})
        tuning.store().get(KEY)
        saved = save()
    assert "no longer in Triton's cache" in caplog.text
    with machine(saved):
        assert tuning.store().get(KEY) == {OURS: 1.0}


def test_loaded_times_add_to_the_tuning_file_and_leave_it_as_it_is(machine):
    unused = replace(KEY, problem="of another model")
    with machine():
        tuning.merge_into(tuning.default_path(), {KEY: {OURS: 1.0, VENDOR: 2.0}, unused: {OURS: 5.0}})
        tuning.store().get(KEY)
        saved = save()
    with machine(saved):
        assert tuning.store().get(KEY) == {OURS: 1.0, VENDOR: 2.0}
        for other in unused, replace(KEY, chip="MI300X"), replace(KEY, triton="3.9.0"):
            assert not tuning.store().get(other)
        tuning.merge_into(tuning.default_path(), {KEY: {OURS: 3.0}})
        assert tuning.store().get(KEY) == {OURS: 3.0, VENDOR: 2.0}
        assert tuning.read(tuning.default_path()) == {KEY: {OURS: 3.0}}
        (path,) = artifacts.loaded_path("tuning").iterdir()
        for text in "{", path.read_text().replace(f'"format": {tuning.FORMAT}', '"format": 99'):
            path.write_text(text)
            assert tuning.store().get(KEY) == {OURS: 3.0}
