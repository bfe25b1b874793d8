"""Builds Inductor's own C++ loops in a twentieth of the time: unoptimised, scalar, and a graph's all at once.

They are built against `prefix.h` where that has all they need, and otherwise against Inductor's prefix.
"""

import ctypes
import hashlib
import subprocess
import tempfile
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from unittest import mock

import torch
from filelock import FileLock
from torch._inductor.async_compile import AsyncCompile
from torch._inductor.runtime.cache_dir_utils import cache_dir

_TORCH = Path(torch.__file__).parent
_FLAGS = ["-std=c++20", "-O0", "-fPIC", "-w", f"-I{_TORCH / 'include'}"]
_FOLDER = Path(cache_dir(), "quick_loops")
_PREFIX = "#include <torch/csrc/inductor/cpp_prefix.h>"
_SMALL_PREFIX = Path(__file__).with_name("prefix.h").read_text()
_NUMBERS = {"int64_t": ctypes.c_int64, "float": ctypes.c_float, "double": ctypes.c_double}
_INDUCTORS_BUILD = AsyncCompile.cpp_pybinding

# A loop's entry returns the message of a failed check, such as that of an index, since ctypes can't catch one.
_ENTRY = """
#define kernel {name}_loops
{source}
#undef kernel
extern "C" const char* {name}({parameters}) {{
  try {{ {name}_loops({arguments}); }} catch (const std::exception& error) {{ return strdup(error.what()); }}
  return nullptr;
}}
"""


@cache
def _precompiled(prefix):
    """Precompiles a header once for all the processes that share Inductor's cache, and returns its path."""
    header = _FOLDER / f"{hashlib.sha256(repr((prefix, _FLAGS, torch.__version__)).encode()).hexdigest()[:16]}.h"
    with FileLock(header.with_suffix(".lock")):
        if not header.with_suffix(".h.gch").exists():
            header.write_text(prefix)
            subprocess.run(["g++", *_FLAGS, "-x", "c++-header", header, "-o", header.with_suffix(".part")], check=True)
            header.with_suffix(".part").rename(header.with_suffix(".h.gch"))
    return header


@cache
def _build(source):
    for library in _TORCH / "lib" / "libc10.so", "libm.so.6":  # the loops aren't linked against what they call
        ctypes.CDLL(str(library), ctypes.RTLD_GLOBAL)
    # The loader knows a library by its path, so each gets a name that no other has had.
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, f"{hashlib.sha256(source.encode()).hexdigest()[:16]}.so")
        for prefix, linking in (_SMALL_PREFIX, ["-nostartfiles", "-nodefaultlibs", "-lgcc"]), (_PREFIX, []):
            command = ["g++", *_FLAGS, "-include", _precompiled(prefix), "-pipe", "-shared", "-xc++", "-"]
            built = subprocess.run([*command, "-o", library, *linking], input=source, text=True, capture_output=True)
            if built.returncode == 0:
                return ctypes.CDLL(str(library))
    raise RuntimeError(built.stderr)


class _Library:
    """Takes sources until one of its kernels is called."""

    def __init__(self):
        self.sources = []
        self.whole = None

    def kernel(self, types, source):
        name = f"kernel_{len(self.sources)}"
        arguments = [f"argument_{i}" for i in range(len(types))]
        parameters = ", ".join(map("{} {}".format, types, arguments))
        source = source.replace(_PREFIX, "")
        entry = _ENTRY.format(name=name, source=source, parameters=parameters, arguments=", ".join(arguments))
        self.sources.append(entry)

        def call(*args):
            self.whole = self.whole or "".join(self.sources)
            function = getattr(_build(self.whole), name)
            function.restype = ctypes.c_char_p
            if failure := function(*map(_argument, types, args)):
                raise RuntimeError(failure.decode())

        return call


def _argument(kind, value):
    return ctypes.c_void_p(value.data_ptr()) if kind.endswith("*") else _NUMBERS[kind.removeprefix("const ")](value)


@contextmanager
def _loops(build, **settings):
    with (
        torch._inductor.config.patch({f"cpp.{name}": value for name, value in settings.items()}),
        mock.patch.object(AsyncCompile, "cpp_pybinding", build),
    ):
        yield


def quick_loops():
    library = _Library()

    def build(self, types, source):
        nonlocal library
        if library.whole:
            library = _Library()
        return library.kernel(types, source)

    return _loops(build, simdlen=1, threads=1)


def optimised_loops():
    """Has Inductor vectorise and build its loops as it does for users, even inside `quick_loops`."""
    return _loops(_INDUCTORS_BUILD, simdlen=None, threads=-1)
