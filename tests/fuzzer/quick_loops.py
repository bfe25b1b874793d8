"""Builds Inductor's own C++ loops in a twentieth of the time: unoptimised, scalar, and a graph's all at once.

They are built against `prefix.h` where that has all they need, and otherwise against Inductor's prefix.
"""

import ctypes
import subprocess
import tempfile
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from unittest import mock

import torch
from torch._inductor.async_compile import AsyncCompile

_TORCH = Path(torch.__file__).parent
_FLAGS = ["-std=c++20", "-O0", "-fPIC", "-w", f"-I{_TORCH / 'include'}"]
_PREFIX = "#include <torch/csrc/inductor/cpp_prefix.h>"
_SMALL_PREFIX = f'#include "{Path(__file__).with_name("prefix.h")}"'
_NUMBERS = {"int64_t": ctypes.c_int64, "float": ctypes.c_float, "double": ctypes.c_double}


@cache
def _folder():
    """It goes when the process ends."""
    return tempfile.TemporaryDirectory()


@cache
def _precompiled(include):
    header = Path(tempfile.mkdtemp(dir=_folder().name), "header.h")
    header.write_text(include)
    subprocess.run(["g++", *_FLAGS, "-x", "c++-header", header], check=True)
    return header


class _Library:
    """Takes sources until one of its kernels is called."""

    def __init__(self):
        self.sources, self.built = [], None

    def kernel(self, types, source):
        name = f"kernel_{len(self.sources)}"
        self.sources.append(f"#define kernel {name}\n{source.replace(_PREFIX, '')}\n#undef kernel")

        def call(*args):
            self.built = self.built or self._build()
            getattr(self.built, name)(*map(_argument, types, args))

        return call

    def _build(self):
        with tempfile.NamedTemporaryFile(suffix=".so", dir=_folder().name, delete=False) as library:
            for include in _SMALL_PREFIX, _PREFIX:
                command = ["g++", *_FLAGS, "-include", _precompiled(include), "-pipe", "-shared", "-xc++", "-"]
                command += ["-o", library.name, *["-nostartfiles", "-nodefaultlibs", "-lgcc"] * (include != _PREFIX)]
                built = subprocess.run(command, input="\n".join(self.sources), text=True, capture_output=True)
                if built.returncode == 0:
                    return ctypes.CDLL(library.name)
        raise RuntimeError(built.stderr)


def _argument(kind, value):
    return ctypes.c_void_p(value.data_ptr()) if kind.endswith("*") else _NUMBERS[kind.removeprefix("const ")](value)


@contextmanager
def quick_loops():
    for library in _TORCH / "lib" / "libc10.so", "libm.so.6":  # the loops aren't linked against what they call
        ctypes.CDLL(str(library), ctypes.RTLD_GLOBAL)
    libraries = [_Library()]

    def kernel(self, types, source):
        if libraries[-1].built:
            libraries.append(_Library())
        return libraries[-1].kernel(types, source)

    with (
        torch._inductor.config.patch({"cpp.simdlen": 1, "cpp.threads": 1}),
        mock.patch.object(AsyncCompile, "cpp_pybinding", kernel),
    ):
        yield
