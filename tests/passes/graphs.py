"""A traced graph, for the tests that call a pass directly."""

import torch
from torch.fx.experimental.proxy_tensor import make_fx

from tests.support import AMD, DEVICE
from torch_mma_backend.options import Options
from torch_mma_backend.passes.graph.scope import Scope
from torch_mma_backend.passes.settings import Precision, Settings
from torch_mma_backend.targets import lookup


def scope_of(fn, *args):
    graph = make_fx(fn, tracing_mode="fake")(*args).graph
    targets = {torch.empty(0, device=DEVICE).device: lookup(AMD)}
    return Scope(graph, Settings(Options(coverage="all"), targets, Precision()))
