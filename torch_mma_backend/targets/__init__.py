"""Hardware as data: instructions, lane layouts, architectures and chips."""

# ruff: noqa: F401
from torch_mma_backend.targets.architecture import Architecture
from torch_mma_backend.targets.chips import SIBLINGS, TARGETS, Target
from torch_mma_backend.targets.detect import from_device, intrinsics, lookup
from torch_mma_backend.targets.emission import SharedLoad, emits_scaled, emitted, shared_load
from torch_mma_backend.targets.intrinsic import Axis, Intrinsic, LaneLayout, Layouts, Opcode
from torch_mma_backend.targets.ldmatrix import LDMATRIX, Ldmatrix
