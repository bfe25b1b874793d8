"""No two programs of a kernel race, nor do two warps of one, and the detector would see it if they did."""

import pytest
import torch
import torch.nn.functional as F

from tests.emulators.cases import BY_NAME, IN_CI
from tests.emulators.execution import emulate
from tests.emulators.launches import one_of_each_kind, planned
from tests.emulators.races import POISON, find_races
from tests.emulators.recording import record
from tests.harness.cures import generating_with, without_calls
from torch_mma_backend.codegen.lowering import schedulers
from torch_mma_backend.targets import lookup
from torch_mma_backend.tools.workloads.program import NotOnTarget

TARGETS = ["sm_90", "gfx942"]
SAMPLE = ("norm.between-products", "rotary.decode", "reduce.top-k", "reduce.loss", "experts.unsorted", "chain.held")


def normal(*shapes):
    return [torch.randn(shape).bfloat16() for shape in shapes]


def descend(weight, x, w):
    weight.sub_(0.02 * (x @ w))


def swap(state, x, w):
    """No value flows from the load of `state` to its store."""
    y = x @ w
    before = state * y
    state.copy_(y)
    return before


def delayed_scaling(last, x, w):
    """Each of the last step's maxima is read by 128 columns, and so by several warps."""
    y = (x @ w).unflatten(1, (-1, 128))
    top = y.abs().amax(-1)
    scaled = y / last[..., None]
    last.copy_(top)
    return scaled


@pytest.mark.slow
@pytest.mark.parametrize(("fn", "columns"), [(descend, 256), (swap, 256), (delayed_scaling, 2)])
def test_an_update_in_place(fn, columns):
    assert find_races(fn, normal((70, columns), (70, 48), (48, 256)), TARGETS) == []


@IN_CI
def test_delayed_scaling_in_the_machine_code():
    args = normal((16, 32), (16, 256), (256, 4096))
    for launch in record(delayed_scaling, args, ["sm_90", "sm_80"], pick=lambda ranked: one_of_each_kind(ranked)[:2]):
        emulate(launch)


@pytest.mark.sampled
@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.full] * (name not in SAMPLE)) for name in BY_NAME]
)
def test_a_case_of_gpu_check(name, target):
    case = BY_NAME[name]
    try:
        call = case.programs(lookup(target), "cpu", reduced=True)[0]
    except NotOnTarget as error:
        pytest.skip(str(error))
    for codes in (tensor for tensor in call.tensors if tensor.dtype == torch.uint8):
        codes[codes == POISON] -= 1  # in a snapshot, which Inductor writes unwatched, it would pass for unwritten
    assert find_races(call.function, call.tensors, [target], backward=case.backward, options=case.options) == []


def findings_of(fn, *shapes):
    return "\n".join(find_races(fn, normal(*shapes), ["sm_90"], planned))


def test_a_missing_barrier_is_found():
    with without_calls("tl.debug_barrier"):
        assert "overwritten by the program that read it" in findings_of(swap, (70, 256), (70, 48), (48, 256))


def test_two_programs_on_one_tile_are_found():
    with generating_with("lowering.schedulers._PROGRAM", schedulers._PROGRAM // 2):
        found = findings_of(F.linear, (64, 48), (256, 48))
        in_place = findings_of(descend, (64, 256), (64, 48), (48, 256))
    assert "out is written by one program and written by another" in found
    assert "8192 of 16384 elements of out are never written" in found
    assert "is written by one program and read by another" in in_place


def test_a_read_of_a_workspace_that_nobody_wrote_is_found():
    def split(schedules):
        return [schedule for schedule in schedules if schedule.strategy == "split K"][:1]

    with without_calls("tl.store"):
        found = find_races(F.linear, normal((16, 8192), (32, 8192)), ["sm_90"], split)
    assert any("is read where nobody wrote" in finding for finding in found)


def test_a_read_between_a_tensors_rows_is_found():
    x, w = normal((16, 64), (32, 40))
    with generating_with("lowering.k_loop.divides", lambda depth, k: True):
        found = find_races(F.linear, [x[:, :40], torch.cat((w, w))[:32]], ["sm_90"], planned)
    assert any("is read outside its own elements" in finding for finding in found)
