"""Finds the target for a name or for a device."""

import dataclasses
import math
import re
from typing import Any

from torch_mma_backend import errors
from torch_mma_backend.targets.chips import PACKAGES, RATE_FACTORS, SIBLINGS, TARGETS, TRANSFERS, Target, rate_name
from torch_mma_backend.targets.intrinsic import Intrinsic, Opcode

_KNOWN = TARGETS | SIBLINGS
_MIG_EIGHTHS = {1: 1, 2: 2, 3: 4, 4: 4}  # of the memory, by compute slices
_HBM_BUS_BITS = {"nvidia": 5120, "amd": 8192}  # the narrowest of the HBM packages that split eight ways
_MOST_OVER_NOMINAL = 1.75  # beyond this, the driver's memory clock is not the one that we take it for


def lookup(name: str) -> Target:
    """Return the target of this name, which may carry features: "gfx942:sramecc+:xnack-", "sm_90a"."""
    target = _find(name) if isinstance(name, str) else None
    if target is None:
        raise errors.unknown("target", name, _KNOWN)
    return target


def intrinsics(target: str) -> tuple[Intrinsic, ...]:
    """Return the matrix instructions of a target, whether or not Triton can reach them."""
    return lookup(target).arch.intrinsics


def from_device(properties: Any) -> Target | None:
    """Return the target for `torch.cuda.get_device_properties(...)`, or None for a GPU that we don't know."""
    # CUDA builds have gcnArchName too, where it holds the marketing name.
    isa = getattr(properties, "gcnArchName", "")
    target = _find(isa if isa.startswith("gfx") else f"sm_{properties.major}{properties.minor}")
    if target is None:
        return None
    units = properties.multi_processor_count
    if target.arch.intrinsics[0].opcode is Opcode.WMMA:
        units *= 2  # HIP counts RDNA's workgroup processors, which are pairs of CUs
    name = properties.name or target.chip
    xcds, all_xcds = _xcds(target, name, units)
    # HIP reports the L2 of one XCD.
    xcd_l2 = target.l2_bytes // target.xcds
    reported = getattr(properties, "L2_cache_size", 0) or xcd_l2
    megahertz = (getattr(properties, "clock_rate", 0) or 0) / 1000 or target.megahertz  # reported in kHz
    speed = megahertz / target.megahertz
    factors = next((factors for pattern, factors in RATE_FACTORS if re.search(pattern, name)), {})
    return dataclasses.replace(
        target,
        chip=name,
        units=units,
        xcds=xcds,
        l2_bytes=reported * xcds if reported <= xcd_l2 else reported,
        memory_bytes=getattr(properties, "total_memory", 0) or target.memory_bytes,
        bandwidth=_bandwidth(target, properties, _mig_share(name) * xcds / all_xcds),
        megahertz=megahertz,
        unit_rates=tuple((dtype, rate * speed * factors.get(rate_name(dtype), 1)) for dtype, rate in target.unit_rates),
        unit_vector_rate=target.unit_vector_rate * speed,
    )


def _xcds(target: Target, name: str, units: int) -> tuple[int, int]:
    """Count the XCDs of this device, and of the package that it may be a partition of. Some drivers give no name."""
    packages = PACKAGES.get(target.name)
    if packages is None:
        return 1, 1

    def likeness(package: tuple[str, int, int]) -> tuple[bool, ...]:
        product, all_units, all_xcds = package
        return units == all_units, units < all_units and units % (all_units // all_xcds) == 0, product in name

    _, all_units, all_xcds = max(packages, key=likeness)
    return min(math.ceil(units * all_xcds / all_units), all_xcds), all_xcds


def _mig_share(name: str) -> float:
    """Return the share of the memory that an instance such as "MIG 3g.40gb" has."""
    profile = re.search(r"\bMIG (?:\d+c\.)?(\d)g\.", name)
    return _MIG_EIGHTHS.get(int(profile[1]), 8) / 8 if profile else 1


def _bandwidth(target: Target, properties: Any, share: float) -> float:
    """Return the bytes per second of a device that has this share of its package's memory."""
    kilohertz, bits = (getattr(properties, field, 0) or 0 for field in ("memory_clock_rate", "memory_bus_width"))
    reported = TRANSFERS.get(target.name, 0) * kilohertz * 1000 * bits / 8
    if not 0 < reported < _MOST_OVER_NOMINAL * target.bandwidth:
        return target.bandwidth * share
    # A partition reports either its own part of the bus, or all of it.
    whole_bus = bits >= _HBM_BUS_BITS[target.arch.vendor]
    return reported * share if whole_bus else reported


def _find(name: str) -> Target | None:
    bare = name.strip().lower().partition(":")[0]
    if match := re.fullmatch(r"sm_?(\d+)[af]?", bare):
        bare = f"sm_{match[1]}"
    return _KNOWN.get(bare)
