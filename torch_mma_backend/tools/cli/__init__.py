"""The `torch-mma` command. It imports torch only after its arguments are parsed, so that `--help` is quick."""

import io
import os
import sys
from collections.abc import Sequence

from ...compat import require_triton
from ...errors import MmaError
from .arguments import make_parser

_INTERRUPTED = 130
_BROKEN_PIPE = 141


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    try:
        args = make_parser().parse_args(argv)
        require_triton()
        from ...backend import register
        from . import commands

        register()
        status = getattr(commands, args.command.replace("-", "_"))(args)
        sys.stdout.flush()
        return status or 0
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
    """Finds the error behind this one that is the user's to fix. torch.compile wraps what a backend raises."""
    while error is not None and not isinstance(error, MmaError | OSError):
        error = getattr(error, "inner_exception", None)
    return error
