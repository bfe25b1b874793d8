"""Prints the host function that runs a region under one schedule."""

from dataclasses import dataclass

from ..ir.plan import Kind, Schedule
from ..ir.program import Program
from ..ir.region import Buffer, Region, plain
from ..ir.sizes import Size, bounds, typical
from ..planning.vendor import library_call
from ..targets import Target
from . import two_pass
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
            operands, products = two_pass.before_vendor(region)
            for i, part in enumerate(operands):
                _allocate(out, part.outputs[0], region)
                call(f"_operand{i}", part, two_pass.epilogue_schedule(part, typical(part.m, rows), schedule))
            if rest := _vendor(out, products):
                call("", rest, two_pass.epilogue_schedule(rest, rows, schedule))
        elif schedule.split_k > 1:
            products, rest, workspace = two_pass.split_k(region, schedule.split_k)
            _allocate(out, workspace, region)
            call("", products, schedule)
            call("_sum", rest, two_pass.epilogue_schedule(rest, rows, schedule))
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


def _view(operand: Program, extents: dict[str, Size]) -> str:
    memory = plain(operand)
    assert memory
    return _strided(memory.tensor, extents, [memory.access.stride(axis) for axis in extents], memory.access.offset)


def _strided(tensor: str, extents: dict[str, Size], strides: list[Size], offset: Size) -> str:
    start = f", {tensor}.storage_offset() + {show(offset)}" if offset != 0 else ""
    return f"{tensor}.as_strided([{sequence(extents.values())}], [{sequence(strides)}]{start})"


def _vendor(out: Lines, region: Region) -> Region | None:
    """Print the library's calls. Returns what is left for a kernel of ours, if anything is."""
    batch = {"b": region.batch} if region.batch != 1 else {}
    plain_name, adding_name = ("bmm", "baddbmm") if batch else ("mm", "addmm")
    plain_name = plain_name if region.types.lhs.is_float else "_int_mm"

    def operands(i: int, j: int) -> str:
        section = region.sections[i]
        each = section.products[j]
        lhs = _view(each.lhs, batch | {"m": region.m, "k": each.k})
        return f"{lhs}, {_view(each.rhs, batch | {'k': each.k, 'n': section.n})}"

    calls = [library_call(region, section) for section in region.sections]
    if all(calls):
        for i, (section, call) in enumerate(zip(region.sections, calls, strict=True)):
            assert call
            extents = batch | {"m": region.m, "n": section.n}
            name = f"{adding_name}({_view(call.bias, extents)}, " if call.bias else f"{plain_name}("
            out(f"torch.{name}{operands(i, 0)}, out={_view(call.result, extents)})")
        return None

    rest, buffers = two_pass.after_vendor(region)
    for (i, accumulator), buffer in buffers.items():
        _allocate(out, buffer, region)
        result = buffer.name if batch else f"{buffer.name}[0]"
        first, *others = (j for j, each in enumerate(region.sections[i].products) if each.accumulator == accumulator)
        out(f"torch.{plain_name}({operands(i, first)}, out={result})")
        for j in others:
            out(f"{result}.{adding_name}_({operands(i, j)})")
    return rest
