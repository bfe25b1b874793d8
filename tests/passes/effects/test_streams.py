"""No work moves from one stream to another, or past a wait."""

import pytest
import torch
import torch.nn.functional as F

from tests.fuzzer.check import HAS_STREAMS
from tests.passes.effects.running import as_shipped
from tests.support import DEVICE, assert_same, launches, whole

pytestmark = [
    pytest.mark.compilers(machine_code=False),
    pytest.mark.numeric,
    pytest.mark.seam,
    pytest.mark.skipif(not HAS_STREAMS, reason="Inductor runs everything on one stream"),
]


def test_siblings_share_a_launch_only_on_one_stream():
    side = torch.Stream(DEVICE)
    main = torch.Stream(DEVICE)

    def overlapped(x, gate, up, router):
        side.wait_stream(main)
        with side:
            first = F.linear(x, gate).relu()
            second = F.linear(x, up).relu()
        with main:
            weights = F.linear(x, router).relu()
        main.wait_stream(side)
        with main:
            return first, second, weights + F.linear(x, router * 2).relu()

    x, gate, up, router = args = whole(9, 16), whole(32, 16), whole(24, 16), whole(8, 16)
    with torch.no_grad(), launches() as kernels:
        got = as_shipped(overlapped)(*args)
    want = [F.linear(x, tensor).relu() for tensor in (gate, up, router)]
    assert_same(got, (*want[:2], 3 * want[2]), exact=True)
    assert [[section.n for section in kernel.context.region.sections] for kernel in kernels] == [[32, 24], [8], [8]]
