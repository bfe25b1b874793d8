"""`torch-mma plan M N K`."""

import reprlib
from argparse import ArgumentParser, ArgumentTypeError, Namespace

from .arguments import add_options, add_outputs, add_target, below_power_of_two, write_outputs


def add_arguments(parser: ArgumentParser) -> None:
    for axis, meaning in ("m", "rows of A"), ("n", "columns of B"), ("k", "columns of A, and rows of B"):
        parser.add_argument(axis, metavar=axis.upper(), type=_size, help=f'{meaning}: a number, or "dynamic"')
    parser.add_argument("--dtype", default="float16", help="a float type, an fp8 type or int8 (default: %(default)s)")
    add_target(parser)
    add_options(parser)
    add_outputs(parser)


def _size(text: str) -> int | None:
    if text != "dynamic" and not text.isdecimal():
        raise ArgumentTypeError(f'{reprlib.repr(text)} is neither a whole number nor "dynamic"')
    return None if text == "dynamic" else below_power_of_two(text, 63)


def run(args: Namespace) -> int:
    from ..report.plan import plan

    write_outputs(plan(args.m, args.n, args.k, args.dtype, args.target, dict(args.options)), args)
    return 0
