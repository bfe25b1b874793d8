import re
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import triton
import triton.language as tl
from triton import knobs
from triton.backends.nvidia.driver import CudaLauncher
from triton.runtime.driver import driver
from triton.tools.tensor_descriptor import TensorDescriptor

from tests.compat.kernels import copy, copy_tile, matmul
from tests.harness.stand_in import stand_in_driver
from torch_mma_backend.compat import require_triton
from torch_mma_backend.compat.compiler import (
    OutOfResources,
    compile_kernel,
    current_device,
    current_stream,
    direct_launcher,
    inspect_kernel,
)
from torch_mma_backend.compat.interpreter import interpret
from torch_mma_backend.errors import MmaError

pytestmark = pytest.mark.seam

SHARED = 64 * 1024


def compile_copy(target="gfx942", small=(), block=256, **options):
    signature = {"n": "i32", "out": "*fp32", "source": "*fp32"}
    return compile_kernel(copy, target, signature, {"BLOCK": block}, ["source", "out", "n"], small, options)


def compile_matmul(target):
    signature = dict.fromkeys("abc", "*fp16") | dict.fromkeys("mnk", "i32")
    constants = {"BM": 64, "BN": 32, "BK": 32, "ACC": tl.float32, "PRECISION": "ieee"}
    return compile_kernel(matmul, target, signature, constants, signature, "abc", {"num_stages": 2})


@pytest.mark.parametrize(
    ("target", "instruction"),
    [
        ("sm_80", "mma.sync"),
        ("sm_90", "wgmma"),
        ("sm_100", "tcgen05.mma"),
        ("sm_120", "mma.sync"),
        ("gfx908", "v_mfma"),
        ("gfx950", "v_mfma"),
        ("gfx1201", "v_wmma"),
    ],
)
def test_machine_code(target, instruction):
    code = inspect_kernel(compile_matmul(target))
    assert instruction in code.assembly
    assert code.shared_bytes > 0
    assert 16 < code.registers < 256
    assert code.spills == 0
    assert (code.tensor_memory_columns > 0) == (target == "sm_100")


@triton.jit
def hold(x, BLOCK: tl.constexpr):
    values = tl.load(x + tl.arange(0, BLOCK), volatile=True)
    tl.debug_barrier()
    tl.store(x + tl.arange(0, BLOCK), values)


@pytest.mark.parametrize(("target", "limit"), [("sm_90", {"maxnreg": 24}), ("gfx942", {"waves_per_eu": 8})])
def test_spills_are_counted(target, limit):
    options = {"num_warps": 1, **limit}
    compiled = compile_kernel(hold, target, {"x": "*fp32"}, {"BLOCK": 4096}, ["x"], [], options)
    assert inspect_kernel(compiled).spills > 0


def test_promises_reach_the_machine_code():
    assert "global_load_dwordx4" in inspect_kernel(compile_copy(num_warps=1)).assembly
    assert "buffer_load_dwordx4" in inspect_kernel(compile_copy(small=["source"], num_warps=1)).assembly


def test_threads_compile_while_another_interprets(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    out = torch.zeros(4)
    with ThreadPoolExecutor(2) as pool:
        jobs = [pool.submit(compile_copy, block=block) for block in (32, 64, 128)]
        while not all(job.done() for job in jobs):
            interpret(copy, (1,), [torch.ones(4), out, 4, 4])
    assert len({job.result().kernel for job in jobs}) == 3


@pytest.mark.parametrize("file", ["__grp__copy.json", "copy.json", "copy.hsaco", "copy.amdgcn"])
def test_a_damaged_cache_entry_is_rebuilt(file, tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    good = compile_copy()
    (path,) = tmp_path.glob(f"*/{file}")
    content = path.read_bytes()
    for damaged in (content[: len(content) // 2], content[:80] + b"\xff" * 8 + content[88:], b"[]"):
        path.write_bytes(damaged)
        again = compile_copy()
        assert (again.kernel, inspect_kernel(again)) == (good.kernel, inspect_kernel(good))


def test_a_damaged_entry_that_cannot_be_replaced_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    compile_copy()
    (path,) = tmp_path.glob("*/copy.json")
    path.write_text("{")
    monkeypatch.setattr(Path, "unlink", mock.Mock(side_effect=PermissionError))
    with pytest.raises(MmaError, match=f"Delete {re.escape(str(path.parent))}"):
        compile_copy()


def test_an_unusable_cache_folder_is_named(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("TRITON_CACHE_DIR", folder := str(tmp_path / "file" / "cache"))
    with pytest.raises(MmaError, match=f"{re.escape(folder)}.*TRITON_CACHE_DIR"):
        compile_copy()


def test_require_triton(monkeypatch):
    assert require_triton() == triton.__version__
    monkeypatch.setitem(sys.modules, "triton", None)
    with pytest.raises(MmaError, match="pip install triton"):
        require_triton()


def test_direct_launch():
    x = torch.zeros(16)
    previous = driver._active
    seen = []
    args = (x, x.data_ptr(), 16, 256)
    with stand_in_driver("gfx942", SHARED) as gpu:
        gpu.device = 1
        gpu.stream = 7
        launch = direct_launcher(compile_copy())
        launch((2, 1, 1), current_stream(current_device()), args)
        with mock.patch.object(knobs.runtime.launch_enter_hook, "calls", [seen.append]):
            launch((1, 1, 1), 0, args)
        gpu.device = 0
        with pytest.raises(AssertionError, match="loaded on device 1"):
            launch((1, 1, 1), 0, args)
    first, _ = gpu.launches
    assert (first.name, first.grid, first.stream, first.device) == ("copy", (2, 1, 1), 7, 1)
    assert first.attrs["n"] == {"tt.divisibility": 16}
    assert [details.get()["name"] for details in seen] == ["copy"]
    assert gpu.loads == [("copy", 1)]
    assert driver._active is previous


def test_the_shortcut_calls_c_as_tritons_own_launcher_does():
    compiled = compile_copy("sm_90", launch_pdl=True)
    to_c = mock.Mock()
    args = (32, 64, 16, 256)
    with stand_in_driver("sm_90", SHARED) as gpu:
        gpu.launcher_cls = CudaLauncher
        gpu.launch = to_c
        stubs = {
            "compile_module_from_src": lambda **_: SimpleNamespace(launch=to_c),
            "library_dirs": list,
            "annotate_arguments": tuple,
            "make_kernel_signature": list,
        }
        with mock.patch.dict(CudaLauncher.__init__.__globals__, stubs):
            launch = direct_launcher(compiled)
        with mock.patch.object(CudaLauncher, "__call__", side_effect=AssertionError("no shortcut")):
            launch((2, 3, 4), 7, args)
        compiled.run(2, 3, 4, 7, compiled.function, compiled.packed_metadata, None, None, None, *args)
    ours, theirs = to_c.call_args_list
    assert ours == theirs


@pytest.mark.parametrize(
    ("grid", "args", "complaint"),
    [
        ((1, 1, 1), (0, 0, 16), "takes 4 arguments"),
        ((1, 1, 1), (4, 0, 16, 256), "source was promised"),
        ((1, 1, 1), (0, 0, 17, 256), "n was promised"),
        ((1, 1, 1), (0, 0, 2**31, 256), "does not fit i32"),
        ((1, 1, 1), (0, 0, 16.0, 256), "must be an int"),
        ((1, 1, 1), (torch.zeros(4).half(), 0, 16, 256), r"is not a \*fp32"),
        ((1, 65536, 1), (0, 0, 16, 256), "exceeds the limits"),
    ],
)
def test_the_stand_in_refuses_bad_launches(grid, args, complaint):
    with stand_in_driver("gfx942", SHARED), pytest.raises(AssertionError, match=complaint):
        direct_launcher(compile_copy())(grid, 0, args)


def test_the_stand_in_checks_descriptors():
    signature = dict.fromkeys(["source", "out"], "tensordesc<bf16[8, 16]>")
    good, bad = (TensorDescriptor.from_tensor(torch.zeros(8, 32).bfloat16(), [8, n]) for n in (16, 32))
    with stand_in_driver("sm_90", SHARED):
        launch = direct_launcher(compile_kernel(copy_tile, "sm_90", signature, {}, [], [], {}))
        launch((1, 1, 1), 0, (good, good))
        with pytest.raises(AssertionError, match="out is not a tensordesc"):
            launch((1, 1, 1), 0, (good, bad))


def test_a_kernel_that_does_not_fit_is_refused():
    with stand_in_driver("sm_80", 1024), pytest.raises(OutOfResources, match="shared memory"):
        direct_launcher(compile_matmul("sm_80"))


def test_plain_launches_follow_the_stand_in():
    x = torch.zeros(16)
    for target, arch, record in [("sm_90", 90, True), ("gfx942", "gfx942", True), ("sm_90", 90, False)]:
        with stand_in_driver(target, SHARED, record) as gpu:
            copy[(3,)](x, x, 1, BLOCK=256)
        assert [(x.grid, x.metadata.target.arch) for x in gpu.launches] == [((3, 1, 1), arch)] * record
