"""Prints the host function that runs a region under one schedule."""

from dataclasses import dataclass

from ..ir.dtype import DType
from ..ir.plan import Kind, Schedule
from ..ir.region import Buffer, Region
from ..ir.sizes import bounds, typical
from ..planning.fission import pointwise_schedule, split_k
from ..planning.vendor import LibraryCall, VendorPath, View, vendor_path
from ..targets import Target
from .kernel import MAX_PROGRAMS, Kernel, print_kernel
from .text import Lines, atom, sequence, show


@dataclass(frozen=True)
class Launch:
    name: str
    source: str
    kernels: tuple[Kernel, ...]
    fallback: "Launch | None" = None


def arguments(region: Region) -> str:
    """What every host function takes: inputs, outputs, then symbols."""
    return ", ".join([*(buffer.name for buffer in region.buffers), *(symbol.name for symbol in region.symbols)])


def print_launch(
    name: str, region: Region, schedule: Schedule, target: Target, rows: int, fallback: Launch | None = None
) -> Launch:
    """`name` is the first kernel's, and `rows` is how many to expect."""
    out, kernels = Lines(), []

    def call(suffix: str, part: Region, how: Schedule) -> None:
        kernel = print_kernel(name + suffix, part, how, target)
        if fallback:
            with out.block(f"if {_unfit_for_tma(kernel)}"):
                out(f"return {fallback.name}({arguments(region)})")
        _call(out, kernel)
        kernels.append(kernel)

    with out.block(f"def launch_{name}({arguments(region)})"):
        if schedule.kind is Kind.VENDOR:
            path = vendor_path(region, target)
            assert isinstance(path, VendorPath), path
            for i, part in enumerate(path.copies):
                _allocate(out, part.outputs[0], region)
                call(f"_operand{i}", part, pointwise_schedule(part, typical(part.m, rows), schedule))
            for buffer in path.products if not path.calls[0].allocates else ():
                _allocate(out, buffer, region)
            for each in path.calls:
                out(_library_call(each, region))
            if path.epilogue:
                call("", path.epilogue, pointwise_schedule(path.epilogue, rows, schedule))
        elif schedule.split_k > 1:
            products, rest, workspace = split_k(region, schedule.split_k)
            _allocate(out, workspace, region)
            call("", products, schedule)
            call("_sum", rest, pointwise_schedule(rest, rows, schedule))
        else:
            call("", region, schedule)
    return Launch(f"launch_{name}", str(out), tuple(kernels), fallback)


def _call(out: Lines, kernel: Kernel) -> None:
    passed = [parameter.argument for parameter in kernel.parameters]
    passed += [f"{option}={value!r}" for option, value in kernel.options.items()]

    def launch(programs: str) -> None:
        with out.block(f"{kernel.name}[({programs},)]", opener="("):
            for argument in passed:
                out(f"{argument},")
        out(")")

    if kernel.context.chunked:
        limit = MAX_PROGRAMS[kernel.context.target.arch.vendor]
        out(f"programs = {show(kernel.programs)}")
        with out.block(f"for first in range(0, programs, {limit})"):
            launch(f"min(programs - first, {limit})")
    else:
        launch(show(kernel.programs))


def _allocate(out: Lines, buffer: Buffer, region: Region) -> None:
    """From torch's allocator on each call, which makes it safe across streams and in CUDA graphs."""
    out(f"{buffer.name} = {region.outputs[0].name}.new_empty(({sequence(buffer.shape)}), dtype=torch.{buffer.dtype})")


def _unfit_for_tma(kernel: Kernel) -> str:
    context = kernel.context
    addresses = " | ".join(f"{tensor}.data_ptr()" for tensor in sorted(context.described))
    tests = [f"{atom(addresses)} % 16", *(f"{atom(size)} % {run}" for size, run in context.unproven.items())]
    tests += dict.fromkeys(f"{show(p.k)} == 0" for p in context.region.products if bounds(p.k)[0] <= 0)
    tests += [context.is_wide] if context.large_offsets else []
    return " or ".join(tests)


def _library_call(call: LibraryCall, region: Region) -> str:
    def argument(value: View | DType | float | None) -> str:
        if value is None:
            return f"{region.outputs[0].name}.new_ones((), dtype=torch.float32)"
        if not isinstance(value, View):
            return f"torch.{value}" if isinstance(value, DType) else repr(value)
        start = f", {value.tensor}.storage_offset() + {show(value.offset)}" if value.offset != 0 else ""
        view = f"{value.tensor}.as_strided([{sequence(value.shape)}], [{sequence(value.strides)}]{start})"
        return f"{view}.view(torch.{value.dtype})" if value.dtype else view

    passed = [*map(argument, call.arguments), *(f"{name}={argument(value)}" for name, value in call.options)]
    if call.allocates:
        return f"{call.result.tensor} = torch.{call.function}({', '.join(passed)})"
    return f"torch.{call.function}({', '.join(passed)}, out={argument(call.result)})"
