"""A `torch.compile` backend that turns matmuls into fused Triton kernels for matrix cores.

`torch.compile(model, backend="mma")` needs no import. This package has what looks inside, and what adds
our passes to compilations that others start.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .errors import MmaError, OptionError

if TYPE_CHECKING:
    from .hosting import enable, inductor_options
    from .models.checkpoints import load_quantised
    from .models.loss import loss_only
    from .runtime.warming import warm_up
    from .targets import intrinsics
    from .tools.report.comparison import compare
    from .tools.report.plan import plan
    from .tools.report.report import Report, explain, what_ran

__version__ = "0.2.0"

__all__ = ["MmaError", "OptionError", "Report", "compare", "explain", "intrinsics", "plan", "what_ran"]
__all__ += ["enable", "inductor_options", "load_quantised", "loss_only", "warm_up"]
_HOMES = {
    **dict.fromkeys(["Report", "explain", "what_ran"], "tools.report.report"),
    **dict.fromkeys(["enable", "inductor_options"], "hosting"),
    "compare": "tools.report.comparison",
    "intrinsics": "targets",
    "load_quantised": "models.checkpoints",
    "loss_only": "models.loss",
    "plan": "tools.report.plan",
    "warm_up": "runtime.warming",
}


def __getattr__(name: str) -> Any:
    """Imports a public name at its first use, since Inductor takes seconds to load and few programs need our tools."""
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
