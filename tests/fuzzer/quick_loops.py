"""Builds Inductor's own C++ loops in a tenth of the time: unoptimised, not vectorised, and a graph's all at once."""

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
_NUMBERS = {"int64_t": ctypes.c_int64, "float": ctypes.c_float, "double": ctypes.c_double}


@cache
def _folder():
    """With the precompiled header. It goes when the process ends."""
    folder = tempfile.TemporaryDirectory()
    header = Path(folder.name, "prefix.h")
    header.write_text(_PREFIX)
    subprocess.run(["g++", *_FLAGS, "-x", "c++-header", header], check=True)
    return folder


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
        folder = _folder().name
        _, path = tempfile.mkstemp(".so", dir=folder)
        command = ["g++", *_FLAGS, "-include", f"{folder}/prefix.h", "-pipe", "-shared", "-x", "c++", "-", "-o", path]
        subprocess.run(command, input="\n".join(self.sources), text=True, check=True)
        return ctypes.CDLL(path)


def _argument(kind, value):
    return ctypes.c_void_p(value.data_ptr()) if kind.endswith("*") else _NUMBERS[kind.removeprefix("const ")](value)


@contextmanager
def quick_loops():
    ctypes.CDLL(str(_TORCH / "lib" / "libc10.so"), ctypes.RTLD_GLOBAL)  # for the errors that a loop may raise
    libraries = [_Library()]

    def kernel(self, types, source):
        if libraries[-1].built:
            libraries.append(_Library())
        return libraries[-1].kernel(types, source)

    with (
        torch._inductor.config.patch({"cpp.vec_isa_ok": False, "cpp.threads": 1}),
        mock.patch.object(AsyncCompile, "cpp_pybinding", kernel),
    ):
        yield
