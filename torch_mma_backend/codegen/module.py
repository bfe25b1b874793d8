"""Links a region's kernels, their helpers and their launches into one stand-alone file."""

import ast
from collections.abc import Mapping, Sequence
from pathlib import Path

from ..analysis.ranges import Limits
from ..ir.region import Region
from .kernel import Kernel
from .kernel_ir.nodes import Call, Global, operands, statements, walk
from .printers.launcher import print_dispatcher, print_example, print_launch
from .steps import Launch

_ALWAYS_IMPORTED = "import torch\nimport triton\nimport triton.language as tl\n"
_IMPORTS = {
    "libdevice": "from triton.language.extra import libdevice\n",
    "TensorDescriptor": "from triton.tools.tensor_descriptor import TensorDescriptor\n",
}


def link(region: Region, header: str, launches: Sequence[Launch], ranges: Mapping[Limits, str]) -> str:
    """The source of a file that defines `run`, which takes the region's inputs, outputs and symbols.

    `ranges` names the launch for each range of sizes.
    """
    kernels = [kernel for launch in launches for kernel in launch.kernels]
    used = {each for kernel in kernels for each in _outside_names(kernel)}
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
    """The helpers and the modules that a kernel and its launch call on."""
    values = [*map(operands, statements(kernel.body)), *(parameter.argument for parameter in kernel.parameters)]
    names = (
        each.function if isinstance(each, Call) else each.name
        for each in walk(values)
        if isinstance(each, Call | Global)
    )
    return {name.partition(".")[0] for name in names}


def _read_helpers() -> dict[str, str]:
    """The source of each function of `helpers.py`. None of them calls another."""
    source = Path(__file__).with_name("helpers.py").read_text(encoding="utf-8")
    lines, functions = source.splitlines(keepends=True), ast.parse(source).body
    return {
        each.name: "".join(lines[each.decorator_list[0].lineno - 1 : each.end_lineno])
        for each in functions
        if isinstance(each, ast.FunctionDef)
    }


_HELPERS = _read_helpers()  # on import: the compiler's threads must not parse at once
