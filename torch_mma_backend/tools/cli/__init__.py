"""The `torch-mma` command.

A subcommand is a module with `add_arguments(parser)` and `run(args) -> int`. Only the one that was named is
imported, since torch takes seconds to load.
"""

import argparse
import io
import os
import sys
from collections.abc import Sequence
from importlib import import_module

from ...errors import MmaError

_COMMANDS = {
    "demo": "compile and run a transformer block; needs no GPU and no download",
    "targets": "list the GPUs that we know, or one's matrix instructions",
    "plan": "show the kernel for one matmul",
    "explain": "show what a model would gain over Inductor, and its kernels; needs no GPU and no weights",
    "run": "compile and run a model beside eager, and on a GPU time it against eager and Inductor",
    "bench": "time our kernels against eager and Inductor on a GPU",
    "tuning": "manage the results of autotuning",
    "gpu-check": "check every kind of kernel against float64 on a GPU, then run a short benchmark",
}
_INTERRUPTED, _BROKEN_PIPE = 130, 141


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    parser = argparse.ArgumentParser(
        prog="torch-mma",
        description='Look inside torch.compile(backend="mma"), which fuses matmuls into Triton kernels.',
    )
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    try:
        for name, summary in _COMMANDS.items():
            command = commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
            if words[:1] == [name]:
                chosen = import_module(f"{__package__}.{name.replace('-', '_')}")
                chosen.add_arguments(command)
        args = parser.parse_args(words)
        from ...backend import register

        register()
        status = chosen.run(args)
        sys.stdout.flush()
        return status
    except BrokenPipeError:
        # The reader, such as `head`, has had enough. Python would flush once more on its way out.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _BROKEN_PIPE
    except KeyboardInterrupt:
        return _INTERRUPTED
    except Exception as error:
        if (expected := _expected(error)) is None:
            raise
        print(f"torch-mma: {' '.join(str(expected).split())}", file=sys.stderr)
        return 1


def _expected(error: BaseException | None) -> BaseException | None:
    """The error behind this one that is the user's to fix. torch.compile wraps what a backend raises."""
    while error is not None and not isinstance(error, MmaError | OSError):
        error = getattr(error, "inner_exception", None)
    return error
