"""Remembers which kernels have passed the numeric check on which GPU.

Each pass is an empty file, named by a digest, in a folder beside the tuning file. It is no part of that file, which
people ship to other machines.
"""

import hashlib
import math
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from ..compat import require_triton
from ..planning.plan import Variant
from ..strategies.schedule import Schedule
from . import tuning
from .module import module_for
from .spec import Spec

_in_this_process: set[Path] = set()  # for where the folder can't be written


def mark_of(spec: Spec, variant: Variant, schedule: Schedule, args: Sequence[Any]) -> Path:
    """Returns the file that records a pass, by the kernel, the range, the GPU, and the layouts that specialise code."""
    tensors = args[: len(spec.region.buffers)]
    device = tensors[len(spec.region.inputs)].device
    gpu = str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else device.type
    layouts = [
        (tensor.data_ptr() % 16 == 0, tensor.nbytes >= 2**31, [math.gcd(stride, 16) for stride in tensor.stride()])
        for tensor in tensors
    ]
    source = module_for(spec, variant, schedule).generated.source
    facts = source, schedule, variant.limits, layouts, gpu, require_triton(), torch.__version__
    return Path(f"{tuning.default_path()}.passed", hashlib.sha256(repr(facts).encode()).hexdigest())


def has(mark: Path) -> bool:
    with suppress(OSError):
        return mark in _in_this_process or mark.exists()
    return False


def add(mark: Path) -> None:
    _in_this_process.add(mark)
    with suppress(OSError):
        mark.parent.mkdir(parents=True, exist_ok=True)
        mark.touch()


def remove(mark: Path) -> None:
    """Forgets a pass, since a kernel that has failed once is not trusted for having passed before."""
    _in_this_process.discard(mark)
    with suppress(OSError):
        mark.unlink()
