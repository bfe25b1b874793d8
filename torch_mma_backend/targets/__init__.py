"""Hardware as data: instructions, lane layouts, architectures and chips."""

from torch_mma_backend.targets.architecture import Architecture
from torch_mma_backend.targets.chips import SIBLINGS, TARGETS, Target
from torch_mma_backend.targets.detect import from_device, intrinsics, lookup
from torch_mma_backend.targets.emission import emits_scaled, emitted
from torch_mma_backend.targets.intrinsic import Intrinsic, Opcode
from torch_mma_backend.targets.layout import Axis, LaneLayout, Layouts
from torch_mma_backend.targets.ldmatrix import LDMATRIX, Ldmatrix
from torch_mma_backend.targets.shared_loads import SharedLoad, shared_load

__all__ = [
    "LDMATRIX",
    "SIBLINGS",
    "TARGETS",
    "Architecture",
    "Axis",
    "Intrinsic",
    "LaneLayout",
    "Layouts",
    "Ldmatrix",
    "Opcode",
    "SharedLoad",
    "Target",
    "emits_scaled",
    "emitted",
    "from_device",
    "intrinsics",
    "lookup",
    "shared_load",
]
