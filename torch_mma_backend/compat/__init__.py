"""Every private torch or Triton name that we use, and every difference between their versions."""

import re

from torch_mma_backend.errors import MmaError

_OLDEST_TRITON = (3, 6)
_FIX = (
    "Run `pip install triton`. On ROCm, install the Triton of torch's own index instead: "
    "reinstalling torch from download.pytorch.org brings it."
)


def require_triton() -> str:
    """Return Triton's version, or an error that says how to get a usable Triton."""
    try:
        from triton import __version__ as version
    except ImportError as error:
        raise MmaError(f"The mma backend needs Triton, which can't be imported ({error}). {_FIX}") from error
    if _release(version) < _OLDEST_TRITON:
        oldest = ".".join(map(str, _OLDEST_TRITON))
        raise MmaError(f"The mma backend needs Triton {oldest} or later, not {version}. Remove it. {_FIX}")
    return str(version)


def triton_release() -> tuple[int, ...]:
    """Return Triton's major and minor version, such as `(3, 8)` for 3.8.1."""
    return _release(require_triton())


def _release(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:2]))
