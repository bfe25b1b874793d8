"""From a name or a device to its target."""

import dataclasses
import re
from typing import Any

from torch_mma_backend import errors
from torch_mma_backend.targets.chips import SIBLINGS, TARGETS, Target
from torch_mma_backend.targets.intrinsic import Family, Intrinsic

_KNOWN = TARGETS | SIBLINGS
_MOST_UNITS_IN_A_DIE = 40


def lookup(name: str) -> Target:
    """The target of this name, which may carry features: "gfx942:sramecc+:xnack-", "sm_90a"."""
    target = _find(name) if isinstance(name, str) else None
    if target is None:
        raise errors.unknown("target", name, _KNOWN)
    return target


def intrinsics(target: str) -> tuple[Intrinsic, ...]:
    """The matrix instructions of a target, whether or not Triton can reach them."""
    return lookup(target).arch.intrinsics


def from_device(properties: Any) -> Target | None:
    """The target for `torch.cuda.get_device_properties(...)`, or None for a GPU that we don't know."""
    # CUDA builds have gcnArchName too, where it holds the marketing name.
    isa = getattr(properties, "gcnArchName", "")
    target = _find(isa if isa.startswith("gfx") else f"sm_{properties.major}{properties.minor}")
    if target is None:
        return None
    units = properties.multi_processor_count
    if target.arch.intrinsics[0].family is Family.WMMA:
        units *= 2  # HIP counts RDNA's workgroup processors, which are pairs of CUs
    # A partitioned MI300 shows only some of its dies, and HIP reports the L2 of one.
    dies = min(target.dies, -(-units // _MOST_UNITS_IN_A_DIE))
    die_l2 = target.l2_bytes // target.dies
    reported = getattr(properties, "L2_cache_size", 0) or die_l2
    return dataclasses.replace(
        target,
        chip=properties.name or target.chip,
        units=units,
        dies=dies,
        l2_bytes=reported * dies if reported <= die_l2 else reported,
    )


def _find(name: str) -> Target | None:
    bare = name.strip().lower().partition(":")[0]
    if match := re.fullmatch(r"sm_?(\d+)[af]?", bare):
        bare = f"sm_{match[1]}"
    return _KNOWN.get(bare)
