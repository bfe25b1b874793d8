"""Compile a Triton kernel for a named target, read its machine code, and launch it."""

import hashlib
import json
import os
import re
import subprocess
import sys
import tempfile
import textwrap
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import triton
from triton import TritonError, knobs
from triton._C.libtriton import get_cache_invalidating_env_vars
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import get_ptxas
from triton.compiler.compiler import ASTSource, CompiledKernel, make_backend
from triton.runtime.cache import _base32, get_cache_key, get_cache_manager
from triton.runtime.driver import driver
from triton.runtime.errors import OutOfResources
from triton.runtime.jit import JITFunction

from torch_mma_backend.compat import triton_release
from torch_mma_backend.compat.gate import compiling
from torch_mma_backend.errors import CompileError, MmaError, OptionError

from . import carried_kernels
from .descriptors import unwrap
from .gate import PARSING

__all__ = ["OutOfResources"]

Launcher = Callable[[tuple[int, int, int], int, tuple[Any, ...]], None]

# What Triton raises when the files of a cache entry are not what it wrote.
_DAMAGE = (ValueError, KeyError, TypeError, AttributeError, StopIteration)
# What Triton, MLIR, LLVM and the assemblers raise for a kernel that they can't build.
_FAILURES = (
    *_DAMAGE, TritonError, RuntimeError, AssertionError, ArithmeticError, LookupError, MemoryError, OSError,
    subprocess.SubprocessError,
)  # fmt: skip
_CHECKSUM = "mma.sha256"

# The destructor reads this, and would print an error for a kernel that a damaged entry left half built.
CompiledKernel.module = None


def _parse_in_turn(function: JITFunction, parse: Any = JITFunction.parse) -> Any:
    with PARSING:
        return parse(function)


if sys.version_info < (3, 11, 8) or (3, 12) <= sys.version_info < (3, 12, 2):
    JITFunction.parse = _parse_in_turn


@dataclass(frozen=True)
class MachineCode:
    """What the compiler made of a kernel."""

    assembly: str  # PTX or AMDGCN
    shared_bytes: int
    registers: int  # per lane, accumulation registers included
    spills: int  # 32-bit vector registers; on NVIDIA, all of a thread's local memory in words
    tensor_memory_columns: int
    assembler_notes: tuple[str, ...] = ()  # where ptxas had to wait for a wgmma, such as "(C7515) ... serialized ..."

    @property
    def serialises_wgmma(self) -> bool:
        return any("serialized" in note for note in self.assembler_notes)


def gpu_target(target: str) -> GPUTarget:
    """Return Triton's record for a name such as "gfx942" or "sm_90"."""
    if re.fullmatch(r"sm_\d+", target):
        return GPUTarget("cuda", int(target[3:]), 32)
    if re.fullmatch(r"gfx[0-9a-f]+", target):
        return GPUTarget("hip", target, 64 if target.startswith("gfx9") else 32)
    raise OptionError(f"Unknown target {target!r}. Targets are named like 'gfx942' or 'sm_90'.")


def compile_kernel(
    kernel: JITFunction,
    target: str,
    signature: Mapping[str, str],
    constants: Mapping[str, object],
    divisible: Collection[str],
    small: Collection[str],
    options: Mapping[str, object],
) -> CompiledKernel:
    """Build machine code without a driver. Any number of threads may call this at once.

    `divisible` names the integers and pointers that are multiples of 16, and `small` the pointers whose
    accesses stay within 2 GB. A parameter in `constants` is a constexpr, whatever `signature` says.
    Raises CompileError, whatever went wrong.
    """
    gpu = gpu_target(target)
    types = {name: "constexpr" if name in constants else signature[name] for name in kernel.arg_names}
    attributes = {}
    for index, (name, kind) in enumerate(types.items()):
        promises = []
        if name in divisible and kind[0] in "*iu":
            promises.append(["tt.divisibility", 16])
        if name in small and kind[0] == "*" and gpu.backend == "hip":
            promises.append(["tt.pointer_range", 32])
        if promises:
            attributes[index,] = promises
    # `debug` enables tl.device_assert, and would otherwise add an overflow check to all int32 arithmetic.
    options = {"sanitize_overflow": False, **options}
    cache = knobs.cache.dir
    if not cache:
        raise CompileError("Triton has no cache folder. Set TRITON_CACHE_DIR to a writable folder.")
    with compiling(), _as_compile_error(kernel.__name__):
        return _compile_or_repair(ASTSource(kernel, types, dict(constants), attributes), gpu, options)


@contextmanager
def _as_compile_error(name: str) -> Iterator[None]:
    try:
        yield
    except CompileError:
        raise
    except _FAILURES as error:
        if isinstance(error, OSError) and _concerns_cache(error):
            raise CompileError(
                f"Triton can't use its cache folder {knobs.cache.dir} ({error}). "
                "Set TRITON_CACHE_DIR to a writable folder."
            ) from error
        # The front end quotes the kernel first, and says what is wrong with it last.
        cause = getattr(error, "error_message", None) or str(error)
        summary = textwrap.shorten(f"{type(error).__name__}: {cause}", 300)
        raise CompileError(f"Triton failed on {name} with {summary}") from error


def _concerns_cache(error: OSError) -> bool:
    path, folder = (Path(os.path.abspath(name)) for name in (error.filename or knobs.cache.dir, knobs.cache.dir))
    return path.is_relative_to(folder) or folder.is_relative_to(path)


def _compile_or_repair(source: ASTSource, gpu: GPUTarget, options: dict[str, object]) -> CompiledKernel:
    local_hash, portable_hash = _hashes(source, gpu, options)
    carried_kernels.restore(portable_hash, local_hash)
    for _ in range(2):
        cause: Exception | None = None
        try:
            compiled = triton.compile(source, target=gpu, options=options)
        except _DAMAGE as error:
            cause = error
            entry = Path(knobs.cache.dir, _base32(local_hash))
            if not any(entry.glob("__grp__*")):
                raise
        else:
            entry = Path(knobs.cache.dir, _base32(compiled.hash))
            if _matches_checksum(compiled, entry):
                carried_kernels.carry(portable_hash, entry)
                return compiled
        # Without its index the entry is a miss, and Triton replaces each file atomically. Removing the
        # whole folder could break another process that is writing to it.
        try:
            for file in [*entry.glob("__grp__*"), entry / _CHECKSUM]:
                file.unlink(missing_ok=True)
        except OSError as error:
            cause = error
            break
    raise CompileError(
        f"Triton's cache entry for {source.name} is damaged. Delete {entry}, or set TRITON_CACHE_DIR to another folder."
    ) from cause


def _hashes(source: ASTSource, gpu: GPUTarget, options: dict[str, object]) -> tuple[str, str]:
    """Return Triton's hash of a kernel, and one that doesn't depend on the folder in which Triton is installed."""
    backend = make_backend(gpu)
    parsed = backend.parse_options(dict(options))

    def digest() -> str:
        key = get_cache_key(source, backend, parsed, env_vars=get_cache_invalidating_env_vars())
        return hashlib.sha256(key.encode()).hexdigest()

    local = digest()
    if gpu.backend == "hip" and triton_release() < (3, 9):  # these hash the paths of Triton's own libraries
        object.__setattr__(parsed, "extern_libs", ())
    return local, digest()


def _matches_checksum(compiled: CompiledKernel, entry: Path) -> bool:
    """Compare with the checksum left by the first use of this entry, or leave one."""
    metadata = json.dumps(compiled.metadata._asdict(), default=vars, sort_keys=True)
    digest = hashlib.sha256(compiled.kernel + (metadata + assembly_of(compiled)).encode()).digest()
    with suppress(OSError):
        if recorded := (entry / _CHECKSUM).read_bytes():
            return recorded == digest
    with suppress(OSError):  # A read-only cache is still good for what it holds.
        (entry / _CHECKSUM).write_bytes(digest)
    return True


def assembly_of(compiled: CompiledKernel) -> str:
    """Return the kernel's PTX or its AMDGCN."""
    if assembly := compiled.asm.get("ptx") or compiled.asm.get("amdgcn"):
        return assembly
    raise MmaError(f"Triton kept no assembly for {compiled.name}. Unset TRITON_STORE_BINARY_ONLY.")


def disassemble(compiled: CompiledKernel) -> str:
    """Return the SASS of an NVIDIA kernel, read from the very bytes that would be loaded."""
    with _as_compile_error(compiled.name):
        return _kept(compiled, "mma.sass", lambda: _read_cubin(compiled, knobs.nvidia.nvdisasm.path, "--print-code"))


def inspect_kernel(compiled: CompiledKernel) -> MachineCode:
    """Return the assembly of a kernel and the resources it takes, found without a driver."""
    assembly = assembly_of(compiled)
    notes = ""
    if compiled.metadata.target.backend == "cuda":
        with _as_compile_error(compiled.name):
            usage = _kept(compiled, "mma.usage", lambda: _resource_usage(compiled))
            notes = (
                _kept(compiled, "mma.ptxas", lambda: _ptxas_notes(compiled)) if "wgmma.mma_async" in assembly else ""
            )
        registers = _number("REG", usage)
        spills = (_number("STACK", usage) + _number("LOCAL", usage)) // 4
    else:
        # vgpr_count includes the accumulation registers, except on gfx908, where they are a file apart.
        apart = _number("; NumVgprs", assembly) + _number("; NumAgprs", assembly, default=0)
        registers = max(_number(".vgpr_count", assembly), apart)
        spills = _number(".vgpr_spill_count", assembly)
    shared_bytes, columns = on_chip_memory(compiled)
    return MachineCode(assembly, shared_bytes, registers, spills, columns, tuple(notes.splitlines()))


def on_chip_memory(compiled: CompiledKernel) -> tuple[int, int]:
    """Return the bytes of shared memory, and the columns of tensor memory, that one program takes."""
    return compiled.metadata.shared, getattr(compiled.metadata, "tmem_size", None) or 0


def _kept(compiled: CompiledKernel, name: str, make: Callable[[], str]) -> str:
    """Return a tool's output for a kernel, and keep it in the kernel's cache entry with a checksum of both."""
    cache = get_cache_manager(compiled.hash)
    if path := cache.get_file(name):
        checksum, _, stored = Path(path).read_bytes().partition(b"\n")
        if checksum == hashlib.sha256(compiled.kernel + stored).hexdigest().encode():
            return stored.decode()
    text = make()
    with suppress(OSError):
        cache.put(f"{hashlib.sha256(compiled.kernel + text.encode()).hexdigest()}\n{text}".encode(), name)
    return text


def _ptxas_notes(compiled: CompiledKernel) -> str:
    """Triton throws ptxas's log away, so run ptxas once more, and return its notes on waits, one to a line."""
    with tempfile.NamedTemporaryFile("w", suffix=".ptx") as file:
        file.write(assembly_of(compiled))
        file.flush()
        contraction = f"--fmad={str(compiled.metadata.enable_fp_fusion).lower()}"
        command = [get_ptxas(90).path, "-v", contraction, "--gpu-name=sm_90a", file.name, "-o", os.devnull]
        log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    return "\n".join(re.findall(r"\(C75\d\d\).*?(?= in (?:the )?function '|$)", log, re.MULTILINE))


def _resource_usage(compiled: CompiledKernel) -> str:
    usage = _read_cubin(compiled, knobs.nvidia.cuobjdump.path, "--dump-resource-usage")
    return usage.partition(f"Function {compiled.name}:")[2]


def _read_cubin(compiled: CompiledKernel, tool: str, option: str) -> str:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.kernel)
        file.flush()
        result = subprocess.run([tool, option, file.name], capture_output=True, text=True, check=False)
    if result.returncode:
        raise MmaError(f"{Path(tool).name} can't read {compiled.name}: {result.stderr.strip()}")
    return result.stdout


def _number(label: str, text: str, default: int | None = None) -> int:
    """Return the number after the last `label:`. A kernel follows the functions that it calls."""
    if found := re.findall(rf"{re.escape(label)}:\s*(\d+)", text):
        return int(found[-1])
    if default is None:
        raise MmaError(f"Triton {triton.__version__} reported no {label.strip('.; ')} for a kernel.")
    return default


def current_device() -> int:
    return (driver._active or driver.active).get_current_device()


def current_stream(device: int) -> int:
    return (driver._active or driver.active).get_current_stream(device)


def direct_launcher(compiled: CompiledKernel) -> Launcher:
    """Load a kernel on the current device, and return `launch(grid, stream, args)`.

    `args` holds every parameter, constexprs too, and a pointer may be an int. Nothing checks them against
    what the kernel was compiled for. Raises OutOfResources if the kernel does not fit the device.
    """
    compiled._init_handles()
    run = compiled.run
    function = compiled.function
    metadata = compiled.packed_metadata
    call, fixed, packed = _shortcut(run, function, metadata)
    call, encode = (call, None) if call is run else unwrap(call, compiled)
    runtime = knobs.runtime

    # The closure keeps `compiled` alive, which matters since Triton unloads a collected kernel.
    def launch(grid: tuple[int, int, int], stream: int, args: tuple[Any, ...]) -> None:
        enter, leave = runtime.launch_enter_hook, runtime.launch_exit_hook
        if getattr(enter, "calls", enter) or getattr(leave, "calls", leave):
            details = compiled.launch_metadata(grid, stream, *args)
            run(*grid, stream, function, metadata, details, enter, leave, *args)
        elif packed:
            call(*grid, stream, *fixed, encode(args) if encode else args)
        else:
            call(*grid, stream, *fixed, *(encode(args) if encode else args))

    return launch


def _shortcut(run: Any, function: int, metadata: object) -> tuple[Callable[..., None], tuple[Any, ...], bool]:
    """Return what to call, its arguments between the stream and the kernel's, and whether the kernel's are a tuple.

    NVIDIA's launcher is a Python method that allocates scratch memory and then calls C. Where there is
    nothing to allocate, and we know this version's argument order, we skip the method.
    """
    no_hooks = (metadata, None, None, None)
    if type(run).__name__ == "CudaLauncher" and not any(
        getattr(run, name, 0) for name in ("global_scratch_size", "profile_scratch_size", "gsan_enabled")
    ):
        if triton_release() == (3, 6) and not hasattr(run, "kernel_signature"):
            flags = (run.launch_cooperative_grid, run.launch_pdl)
            return run.launch, (function, *flags, None, None, *no_hooks), False
        if triton_release() in ((3, 8), (3, 9)):
            flags = (run.launch_cooperative_grid, run.launch_pdl)
            layout = (run.arg_annotations, run.kernel_signature)
            return run.launch, (function, *flags, *no_hooks, None, None, *layout), True
    return run, (function, *no_hooks), False
