"""The operator that copies a tensor where the graph says. Inductor neither drops it nor puts it off."""

import torch

from ...compat import lowering
from .library import LIBRARY

LIBRARY.define("snapshot(Tensor tensor) -> Tensor")
SNAPSHOT = torch.ops.mma.snapshot.default

torch.fx.node.has_side_effect(SNAPSHOT)  # so it stays in the forward pass, even if only the backward pass reads it
LIBRARY.impl(SNAPSHOT, torch.clone, "CompositeExplicitAutograd")
lowering.register(SNAPSHOT, lowering.stored_copy_of)
