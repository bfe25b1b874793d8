"""Launches our kernels through Triton's real C launcher, over libcuda.c, and prints what the library was given.

Run it as a module, with a folder to build in. A library can't be unloaded, so it needs a process of its own.
"""

import ctypes
import json
import os
import re
import subprocess
import sys
from pathlib import Path
from unittest import mock

import torch
from triton import knobs
from triton.backends.nvidia import driver as nvidia
from triton.runtime.driver import driver
from triton.tools.tensor_descriptor import TensorDescriptor

from tests.harness.built import spec_for
from tests.harness.schedules import changed
from tests.programs.regions import ROWS, product
from torch_mma_backend.compat import compiler
from torch_mma_backend.runtime.module import module_for

STREAM = 0x7F12_3456_7890
_POINTERS = ctypes.POINTER(ctypes.c_void_p)
_ON_LAUNCH = ctypes.CFUNCTYPE(
    None, ctypes.c_void_p, ctypes.c_void_p, ctypes.POINTER(ctypes.c_uint), ctypes.c_int, _POINTERS
)


def install(folder):
    """Build and load the library, and make Triton's own NVIDIA driver the active one."""
    path = Path(folder, "libcuda.so.1")
    include = Path(nvidia.__file__).with_name("include")
    source = Path(__file__).with_suffix(".c")
    subprocess.run(
        ["gcc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-I", include, source, "-o", path], check=True
    )
    os.environ["TRITON_LIBCUDA_PATH"] = str(folder)
    library = ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL)
    real = nvidia.CudaDriver()
    # These are torch's, which has no device.
    real.get_current_device, real.get_current_stream = lambda: 0, lambda device=None: STREAM
    real.get_device_capability = lambda device=None: (9, 0)
    driver.set_active(real)
    return library


def ptx_parameters(ptx):
    """The size of each of the kernel's parameters, in bytes."""
    declared = re.search(r"\.entry \w+\((.*?)\)", ptx, re.S)[1].split(",")
    found = (re.search(r"\.[bsuf](\d+)\b.*?\w+(?:\[(\d+)\])?\s*$", parameter, re.S) for parameter in declared)
    return [int(match[1]) // 8 * int(match[2] or 1) for match in found]


def decoded(data):
    if len(data) < 128:
        return int.from_bytes(data, "little", signed=True)
    address, element_bytes, rank, *words = memoryview(data).cast("Q")
    sizes, stride_bytes, box = (words[start : start + rank][::-1] for start in (0, 3, 6))
    return {
        "address": address,
        "sizes": sizes,
        "strides": [stride // element_bytes for stride in stride_bytes],
        "box": box,
    }


def meant(args, compiled):
    """What the machine code should find in its parameters. The last two are scratch pointers."""
    values = []
    for arg, kind in zip(args, compiled.src.signature.values(), strict=True):
        if isinstance(arg, TensorDescriptor):
            fields = {"sizes": list(arg.shape), "strides": list(arg.strides), "box": list(arg.block_shape)}
            values += [{"address": arg.base.data_ptr(), **fields}, *arg.shape, *arg.strides]
        elif kind != "constexpr":
            values.append(arg)
    return [*values, 0, 0]


class Recorder:
    """`launches` gains a record of each launch: what we meant, and what the library got."""

    def __init__(self, library):
        self.launches = []
        self._direct_launcher = compiler.direct_launcher
        self._encodings = ctypes.c_int.in_dll(library, "encodings")
        self._callback = _ON_LAUNCH(self._on_launch)
        ctypes.c_void_p.in_dll(library, "on_launch").value = ctypes.cast(self._callback, ctypes.c_void_p).value

    def direct_launcher(self, compiled):
        launch = self._direct_launcher(compiled)
        wrapper = nvidia.CudaLauncher.__call__

        def recorded(grid, stream, args):
            metadata = compiled.metadata
            self._sizes = ptx_parameters(compiled.asm["ptx"])
            threads = int(re.search(r"\.reqntid (\d+)", compiled.asm["ptx"])[1])
            ours = {
                "function": compiled.function, "stream": STREAM, "pdl": metadata.launch_pdl,
                "grid_block_shared": [*grid, threads, 1, 1, metadata.shared], "parameters": meant(args, compiled),
            }  # fmt: skip
            self.launches.append({"name": compiled.name, "meant": ours})
            self._encodings.value = 0
            with mock.patch.object(nvidia.CudaLauncher, "__call__", autospec=True, side_effect=wrapper) as long_way:
                launch(grid, stream, args)
            self.launches[-1]["shortcut"] = not long_way.called
            self.launches[-1]["encodings"] = self._encodings.value

        return recorded

    def _on_launch(self, function, stream, grid_block_shared, pdl, parameters):
        self.launches[-1]["got"] = {
            "function": function,
            "stream": stream,
            "pdl": bool(pdl),
            "grid_block_shared": grid_block_shared[:7],
            "parameters": [decoded(ctypes.string_at(parameters[i], size)) for i, size in enumerate(self._sizes)],
        }


def launch(region, rows, n, k, skew=0, device="cpu", **changes):
    spec = spec_for(region, "sm_90")
    variant = next(variant for variant in spec.plan.variants if rows <= dict(variant.limits).get("m", rows))
    schedule = changed(variant.schedule, **changes)
    a = torch.empty(rows * k + skew, dtype=torch.bfloat16, device=device)[skew:].view(rows, k)
    symbols = [rows for _ in region.symbols]
    module_for(spec, variant, schedule).launch(schedule)(a, a.new_empty(n, k), a.new_empty(rows, n), *symbols)


def relaunch():
    """The same tensors twice, then fewer of their rows, and then another output."""
    spec = spec_for(product(ROWS, 2048, 1024), "sm_90")
    run = module_for(spec).launch(spec.plan.variants[-1].schedule)
    a, b, out = (torch.empty(shape, dtype=torch.bfloat16) for shape in [(4105, 1024), (2049, 1024), (4106, 2048)])
    for rows, first in (4104, 0), (4104, 0), (4100, 0), (4100, 1):
        run(a[:rows], b[1:], out[first : first + rows], rows)


SCENES = {
    "tiled": lambda: launch(product(64, 256, 256), 64, 256, 256),
    "split K with PDL": lambda: launch(product(16, 256, 8192), 16, 256, 8192, dependent_launch=True),
    "TMA": lambda: launch(product(ROWS, 2048, 1024), 4099, 2048, 1024),
    "TMA again": relaunch,
    "misaligned for TMA": lambda: launch(product(ROWS, 2048, 1024), 4099, 2048, 1024, skew=4),
    "64-bit sizes": lambda: launch(product(ROWS, 16, 16), 2**31 + 5, 16, 16, device="meta"),
}

if __name__ == "__main__":
    recorder = Recorder(install(sys.argv[1]))
    seen = {}
    with mock.patch.object(compiler, "direct_launcher", recorder.direct_launcher):
        for hooked in False, True:
            if hooked:  # as a profiler does, which must see every launch
                knobs.runtime.launch_enter_hook.add(lambda details: None)
            for name, scene in SCENES.items():
                recorder.launches = seen.setdefault("hooked" if hooked else "plain", {})[name] = []
                scene()
    print(json.dumps(seen))
