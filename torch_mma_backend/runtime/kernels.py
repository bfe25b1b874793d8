"""Stand-ins for a generated file's kernels: `kernel[grid](...)` then interprets, or launches directly."""

import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import triton.language as tl

from ..codegen.kernel import Kernel
from ..codegen.parameters import Role
from ..compat import compiler
from ..compat.compiler import MachineCode, current_device, current_stream
from ..compat.interpreter import interpret
from ..errors import CompileError, MmaError
from .assembly import Assembly
from .hazards import find_hazards

_ALIGNED = (Role.POINTER, Role.STRIDE)

# Which machine code a launch needs: its device, a bit for each misaligned argument, and whether offsets have 64 bits
_Key = tuple[int, int, bool]


class Rejected(CompileError):
    """The kernel must not run. Another candidate steps in, with no warning of a failed compile."""


class TooLarge(Rejected):
    """The kernel doesn't fit the chip, although the planner's rough estimate said that it would."""


class NeedsNewerTriton(Rejected):
    """This version of Triton is known to fail on the kernel, so it is not asked to compile it."""


class Hazardous(Rejected):
    """The machine code has one of the known hazards of `targets/hazards.py`."""


class LoadedKernel:
    """A kernel's Triton function, which can be compiled for its target with no GPU."""

    def __init__(self, kernel: Kernel, function: Any) -> None:
        self.kernel = kernel
        self.function = function
        self._machine_code: MachineCode | None = None
        roles = [parameter.role for parameter in kernel.parameters]
        self._pointers = roles.count(Role.POINTER)
        self._aligned = [i for i, role in enumerate(roles) if role in _ALIGNED]
        self._chooses_index = Role.INDEX in roles
        self._loaded: dict[_Key, Any] = {}
        self._admitted: dict[_Key, Any] = {}  # those that have passed; a check loads the code that it judges too

    def signature(self, wide: bool) -> dict[str, str]:
        wide = wide or self.kernel.context.always_wide
        return {p.name: p.type or ("i64" if wide else "i32") for p in self.kernel.parameters}

    def compile(self, misaligned: frozenset[str] = frozenset(), wide: bool = False) -> Any:
        """Compiles machine code that trusts every pointer and stride to be aligned, except those named.

        All that is ever launched comes from here. Raises `Rejected` for machine code that must not run.
        """
        kernel = self.kernel
        if kernel.specialises_nested_loops and kernel.context.target.triton < (3, 8):
            raise NeedsNewerTriton("before 3.8, Triton specialises warps only in a flattened loop")
        wide = wide or kernel.context.always_wide
        compiled = compiler.compile_kernel(
            self.function,
            kernel.context.target.name,
            self.signature(wide),
            {p.name: tl.int64 if wide else tl.int32 for p in kernel.parameters if p.role is Role.INDEX},
            {p.name for p in kernel.parameters if p.role in _ALIGNED} - misaligned,
            () if wide else {p.name for p in kernel.parameters if p.role is Role.POINTER},
            kernel.options,
        )
        arch = kernel.context.target.arch
        shared_bytes, columns = compiler.on_chip_memory(compiled)
        if shared_bytes > arch.shared_bytes:
            raise TooLarge(f"it needs {shared_bytes} bytes of shared memory, of {arch.shared_bytes}")
        if columns > arch.tensor_memory_columns:
            raise TooLarge(f"it needs {columns} columns of tensor memory, of {arch.tensor_memory_columns}")
        assembly = Assembly(compiler.assembly_of(compiled))
        for hazard, evidence in find_hazards(kernel, assembly, partial(compiler.disassemble, compiled)):
            raise Hazardous(f"it {hazard.harm} ({evidence})")
        return compiled

    def compile_for(self, args: Sequence[Any]) -> Any:
        """Compiles the machine code that a launch with these arguments needs."""
        _, misaligned, wide = self._key(0, self._with_addresses(args))
        names = (parameter.name for i, parameter in enumerate(self.kernel.parameters) if misaligned >> i & 1)
        return self.compile(frozenset(names), wide)

    def load(self, *args: Any, **options: object) -> None:
        """Makes that machine code ready."""
        if (key := self._key(self._device(), self._with_addresses(args))) not in self._admitted:
            self._admit(key, args)

    def _with_addresses(self, args: Sequence[Any]) -> list[Any]:
        values = list(args)
        for i in range(self._pointers):
            values[i] = args[i].data_ptr()
        return values

    def _key(self, device: int, values: Sequence[Any]) -> _Key:
        misaligned = 0
        for i in self._aligned:
            if values[i] & 15:
                misaligned |= 1 << i
        return device, misaligned, self._chooses_index and values[-1] is tl.int64

    def _admit(self, key: _Key, args: Sequence[Any]) -> Any:
        """Returns the launcher. Raises CompileError if the call that is being served must not have it."""
        has_passed = serving.admits()
        if (launcher := self._loaded.get(key)) is None:
            launcher = self._loaded[key] = self._launcher(self.compile_for(args))
        if has_passed:
            self._admitted[key] = launcher
        return launcher

    def _device(self) -> int:
        raise NotImplementedError

    def _launcher(self, compiled: Any) -> Any:
        raise NotImplementedError

    def machine_code(self) -> MachineCode:
        """Returns the machine code for the usual call: aligned, with 32-bit offsets where they can do."""
        if self._machine_code is None:
            self._machine_code = compiler.inspect_kernel(self.compile())
        return self._machine_code


class InterpretedKernel(LoadedKernel):
    """Compiles the machine code that a GPU would launch for each call, and then interprets the source."""

    def __getitem__(self, grid: tuple[int]) -> Callable[..., None]:
        return partial(self._launch, grid)

    def _launch(self, grid: tuple[int], *args: Any, **options: object) -> None:
        self.load(*args)
        interpret(self.function, grid, args, self.signature(any(arg is tl.int64 for arg in args)))

    def _device(self) -> int:
        return 0

    def _launcher(self, compiled: Any) -> Any:
        return self.function  # the interpreter needs only to know that it compiles


class GpuKernel(LoadedKernel):
    """Launches cached machine code, having made the checks that Triton's own launch would make."""

    def __init__(self, kernel: Kernel, function: Any) -> None:
        super().__init__(kernel, function)
        self._limit = kernel.context.target.arch.platform.max_programs

    def __getitem__(self, grid: tuple[int]) -> Callable[..., None]:
        return partial(self._launch, grid[0])

    def _launch(self, programs: int, *args: Any, **options: object) -> None:
        values = self._with_addresses(args)
        device = current_device()
        key = self._key(device, values)
        launcher = self._admitted.get(key) or self._admit(key, args)
        if programs > self._limit:
            raise MmaError(f"{self.kernel.name} needs {programs} programs, and a grid has at most {self._limit}.")
        launcher((programs, 1, 1), current_stream(device), tuple(values))

    def _device(self) -> int:
        return current_device()

    def _launcher(self, compiled: Any) -> compiler.Launcher:
        try:
            return compiler.direct_launcher(compiled)
        except compiler.OutOfResources as error:
            raise TooLarge(str(error)) from error


class _Call(threading.local):
    """The call that is being served. `pending` holds a function that checks its machine code, and the call's args.

    The function raises CompileError for code that is wrong, and returns False if a later call must ask again.
    """

    pending: tuple[Callable[[Sequence[Any]], bool], Sequence[Any]] | None = None

    def admits(self) -> bool:
        """Runs the check once for each call, since it covers all of the launch's kernels."""
        if self.pending is None:
            return False
        admit, args = self.pending
        verdict = admit(args)
        self.pending = (lambda _: verdict), ()
        return verdict


serving = _Call()
