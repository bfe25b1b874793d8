"""The ways to run a region as a list of steps. Each is a subclass of `schedule.Schedule`."""

from .late_scale import LateScale
from .layer_by_layer import LayerByLayer
from .schedule import Fused, Schedule
from .separate_norm import SeparateNorm
from .split_k import SplitK
from .split_keys import SplitKeys
from .top_k import TopK

# The search asks these. The cost model can't price the library, so `vendor.Vendor` only meets the others in a timing.
STRATEGIES: tuple[type[Schedule], ...] = (Fused, SplitK, SplitKeys, TopK, LateScale, SeparateNorm, LayerByLayer)
