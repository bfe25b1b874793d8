"""The namespace of our operators, `torch.ops.mma`."""

import torch

LIBRARY = torch.library.Library("mma", "DEF")
