"""Prints a region's stand-alone file: its kernels and helpers, a launch for each candidate, `run`, and an example."""

import ast
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from ..analysis.ranges import Limits, condition
from ..ir import DType, Region, Size, Symbol
from ..ir.sizes import bounds, divides, normal, typical
from .kernel import FIRST_PROGRAM, Kernel
from .kernel_ir import ops
from .kernel_ir.nodes import Call, Global, operands, statements, walk
from .kernel_ir.printing import indented, text
from .parameters import Aligned, Guard, Multiple, Within
from .steps import Allocate, Bind, KernelStep, Launch, LibraryCall, Release, Step, View

_ALWAYS_IMPORTED = "import torch\nimport triton\nimport triton.language as tl\n"
_IMPORTS = {
    "libdevice": "from triton.language.extra import libdevice\n",
    "TensorDescriptor": "from triton.tools.tensor_descriptor import TensorDescriptor\n",
}
_EXAMPLE_SIZE = 16
_BATCH_DIMENSIONS = "sequence", "head"


def link(region: Region, header: str, launches: Sequence[Launch], ranges: Mapping[Limits, str]) -> str:
    """Returns the source of a file that defines `run`, which takes the region's inputs, outputs and symbols.

    `ranges` names the launch for each range of sizes.
    """
    kernels = [kernel for launch in launches for kernel in launch.kernels]
    used = {name for kernel in kernels for name in _outside_names(kernel)}
    functions = [
        *(source for helper, source in _HELPERS.items() if helper in used),
        *(kernel.source for kernel in kernels),
        *map(print_launch, launches),
        print_dispatcher(region, ranges),
        print_example(region),
    ]
    imports = _ALWAYS_IMPORTED + "".join(line for use, line in _IMPORTS.items() if use in used)
    return "\n\n".join([f'"""{header}\n"""\n\n{imports}', *functions])


def _outside_names(kernel: Kernel) -> set[str]:
    """Returns the helpers and the modules that a kernel and its launch call on."""
    values = [*map(operands, statements(kernel.body)), *(parameter.argument for parameter in kernel.parameters)]
    names = [value.function for value in walk(values) if isinstance(value, Call)]
    names += [value.name for value in walk(values) if isinstance(value, Global)]
    return {name.partition(".")[0] for name in names}


def _read_helpers() -> dict[str, str]:
    """Returns the source of each function of `helpers.py`. None of them calls another."""
    source = Path(__file__).with_name("helpers.py").read_text(encoding="utf-8")
    lines, functions = source.splitlines(keepends=True), ast.parse(source).body
    return {
        function.name: "".join(lines[function.decorator_list[0].lineno - 1 : function.end_lineno])
        for function in functions
        if isinstance(function, ast.FunctionDef)
    }


_HELPERS = _read_helpers()  # on import: the compiler's threads must not parse at once


def print_launch(launch: Launch) -> str:
    arguments = _arguments(launch.region)
    lines = []
    if launch.fallback:
        lines += [f"if {' or '.join(_failures(launch.guards))}:", f"    return {launch.fallback.name}({arguments})"]
    lines += [line for step in launch.steps for line in _step(step, launch)]
    return _function(launch.name, arguments, lines)


def print_dispatcher(region: Region, ranges: Mapping[Limits, str]) -> str:
    """Prints `run`, which calls the function of the first range of sizes that a call is within."""
    lines = []
    if empty := [f"{_size(size)} == 0" for size in (region.batch, region.m, region.n) if bounds(size)[0] <= 0]:
        lines += [f"if {' or '.join(empty)}:", "    return"]
    lines += _copies_of_overlapping_inputs(region)
    for axis in dict.fromkeys(axis for limits in ranges for axis, _ in limits):
        lines.append(f"{axis} = {_size(getattr(region, axis))}")
    for limits, launch in ranges.items():
        call = f"return {launch}({_arguments(region)})"
        lines += [f"if {condition(limits)}:", f"    {call}"] if limits else [call]
    return _function("run", _arguments(region), lines)


def _copies_of_overlapping_inputs(region: Region) -> Iterator[str]:
    """Copies each input that overlaps an output which is written in place. Only a call can show that it does."""
    for output in (buffer for buffer in region.outputs if buffer.mutated):
        yield f"written = {output.name}.data_ptr()"
        for read in (buffer for buffer in region.inputs if not buffer.on_host):
            before, after = _size(-read.span * read.dtype.bytes), _size(output.span * output.dtype.bytes)
            yield f"if {before} < {read.name}.data_ptr() - written < {after}:"
            copy = f"{read.name}.as_strided({_sizes([read.span])}, [1]).clone()"
            yield f"    {read.name} = {copy}.as_strided({_sizes(read.shape)}, {_sizes(read.strides)})"


def print_example(region: Region) -> str:
    """Prints `example` and a main block, so that the file also runs as a script."""
    lines = ['"""Arguments for `run`, with random inputs."""']
    lines += [f"{symbol} = {typical(symbol, _EXAMPLE_SIZE * symbol.multiple_of)}" for symbol in region.example_symbols]
    for buffer in region.buffers:
        place = '"cpu"' if buffer.on_host else "device"
        values = "randn" if buffer.dtype.is_float and buffer in region.inputs else "zeros"
        flat = f"torch.{values}({_size(buffer.span)}, device={place}).to(torch.{buffer.dtype})"
        lines.append(f"{buffer.name} = {flat}.as_strided({_sizes(buffer.shape)}, {_sizes(buffer.strides)})")
    main = ["args = example()", "run(*args)", f"print(*args[{len(region.inputs)}:{len(region.buffers)}], sep='\\n')"]
    example = _function("example", 'device="cuda"', [*lines, f"return {_arguments(region)}"])
    return "\n".join([example, "", 'if __name__ == "__main__":', *indented(main), ""])


def _function(name: str, parameters: str, lines: list[str]) -> str:
    return "\n".join([f"def {name}({parameters}):", *indented(lines), ""])


def _arguments(region: Region) -> str:
    """Lists what every host function takes: inputs, outputs, then symbols."""
    return ", ".join([*(buffer.name for buffer in region.buffers), *(symbol.name for symbol in region.symbols)])


def _failures(guards: list[Guard]) -> Iterator[str]:
    if aligned := [f"{guard.tensor}.data_ptr()" for guard in guards if isinstance(guard, Aligned)]:
        yield f"({' | '.join(aligned)}) % 16"
    for guard in guards:
        if isinstance(guard, Multiple):
            yield text(ops.size(guard.size) % guard.of)
        if isinstance(guard, Within) and guard.least is not None:
            yield f"{text(guard.value)} < {guard.least}"
        if isinstance(guard, Within) and guard.limit is not None:
            yield f"{text(guard.value)} >= 2**{guard.limit.bit_length() - 1}"


def _step(step: Step, launch: Launch) -> list[str]:
    like = launch.region.outputs[0].name  # a tensor on the launch's device
    match step:
        case Allocate(buffer):
            return [f"{buffer.name} = {like}.new_empty({_sizes(buffer.shape)}, dtype=torch.{buffer.dtype})"]
        case Release(buffer):
            return [f"del {buffer.name}"]
        case Bind(symbol, value):
            return [f"{symbol} = {value}"]
        case KernelStep(suffix=suffix):
            return _kernel_launch(launch.built[suffix])
    return _in_runs(step, launch.region)


def _kernel_launch(kernel: Kernel) -> list[str]:
    passed = [text(parameter.argument) for parameter in kernel.parameters]
    passed += [f"{option}={value!r}" for option, value in kernel.options.items()]
    arguments = [*(f"    {argument}," for argument in passed), ")"]
    if not kernel.in_parts:
        return [f"{kernel.name}[({text(kernel.programs)},)](", *arguments]
    first = FIRST_PROGRAM.name
    limit = kernel.context.target.arch.platform.max_programs
    call = [f"{kernel.name}[(min(programs - {first}, {limit}),)](", *arguments]
    return [f"programs = {text(kernel.programs)}", f"for {first} in range(0, programs, {limit}):", *indented(call)]


def _in_runs(call: LibraryCall, region: Region, dimension: int = 0) -> list[str]:
    """Prints a call, in a loop over each of its first two dimensions that may be longer than the library allows."""
    if call.batch_limit is None or dimension == len(_BATCH_DIMENSIONS):
        return _library_call(call, region)
    size = call.result.shape[dimension]
    if bounds(size)[1] <= call.batch_limit:
        return _in_runs(call, region, dimension + 1)
    first = Symbol(f"first_{_BATCH_DIMENSIONS[dimension]}")
    count = Symbol(f"{_BATCH_DIMENSIONS[dimension]}_count", low=1, high=call.batch_limit)

    def cut(view: View) -> View:
        shape = (*view.shape[:dimension], count, *view.shape[dimension + 1 :])
        return replace(view, shape=shape, offset=normal(view.offset + first * view.strides[dimension]))

    arguments = tuple(view and cut(view) for view in call.arguments)
    options = tuple((name, cut(value) if isinstance(value, View) else value) for name, value in call.options)
    run = replace(call, arguments=arguments, options=options, result=cut(call.result))
    body = [f"{count} = min({_size(size - first)}, {call.batch_limit})", *_in_runs(run, region, dimension + 1)]
    return [f"for {first} in range(0, {_size(size)}, {call.batch_limit}):", *indented(body)]


def _library_call(call: LibraryCall, region: Region) -> list[str]:
    given = {buffer.name for buffer in region.buffers}  # the allocator aligns the others
    guarded = dict.fromkeys(view for view in call.read if view.needs_alignment and view.tensor in given)
    names = {view: f"aligned{i}" for i, view in enumerate(guarded)}
    lines = [line for view, name in names.items() for line in _aligned(name, view, region.buffer(view.tensor).dtype)]

    def argument(value: View | DType | float | None) -> str:
        if value is None:
            return f"{region.outputs[0].name}.new_ones((), dtype=torch.float32)"
        if not isinstance(value, View):
            return f"torch.{value}" if isinstance(value, DType) else repr(value)
        return names.get(value) or _view(value)

    passed = [*map(argument, call.arguments), *(f"{name}={argument(value)}" for name, value in call.options)]
    if call.allocates:
        return [*lines, f"{call.result.tensor} = torch.{call.function}({', '.join(passed)})"]
    if call.is_copied:
        return [*lines, f"{argument(call.result)}.copy_(torch.{call.function}({', '.join(passed)}))"]
    out = f"({argument(call.result)}, {argument(call.positions)})" if call.positions else argument(call.result)
    return [*lines, f"torch.{call.function}({', '.join(passed)}, out={out})"]


def _aligned(name: str, view: View, dtype: DType) -> list[str]:
    """Names a view, or a copy of it if the call's pointer or one of its dynamic strides is misaligned."""
    run = 16 // dtype.bytes
    strides = dict.fromkeys(stride for stride in view.strides[:-1] if not divides(run, stride))
    failures = [f"{name}.data_ptr() % 16", *(text(ops.size(stride) % run) for stride in strides)]
    copy = f"{name} = {name}.clone(memory_format=torch.contiguous_format)"
    return [f"{name} = {_view(view)}", f"if {' or '.join(failures)}:", f"    {copy}"]


def _view(view: View) -> str:
    start = f", {view.tensor}.storage_offset() + {_size(view.offset)}" if view.offset != 0 else ""
    strided = f"{view.tensor}.as_strided({_sizes(view.shape)}, {_sizes(view.strides)}{start})"
    return f"{strided}.view(torch.{view.dtype})" if view.dtype else strided


def _size(size: Size) -> str:
    return text(ops.size(size))


def _sizes(sizes: Iterable[Size]) -> str:
    return text([ops.size(size) for size in sizes])
