"""Two weights side by side in one dot."""

import pytest
import torch
import torch.nn.functional as F

from tests.harness.built import build, spec_for
from tests.harness.schedules import changed
from tests.programs.regions import product
from tests.support import AMD, NVIDIA, assert_same, check, compiled, findings, launches, whole
from torch_mma_backend.runtime.check import ranked_schedules

BF16 = {"dtype": torch.bfloat16}
FORMS = {
    "two tensors": lambda x, w, v: F.linear(x, w).relu() * F.linear(x, v),
    "halves": lambda x, w, v: (y := F.linear(x, w).chunk(2, -1))[0].relu() * y[1],
    "interleaved": lambda x, w, v: (y := F.linear(x, w))[:, ::2].relu() * y[:, 1::2],
    "columns": lambda x, w, v: (x @ w.T.contiguous()).relu() * (x @ v.T.contiguous()),
}


def rank_of_one_dot(fn, args, target):
    (found,) = findings(fn, *args, target=target)
    return [schedule.config.one_dot for schedule in ranked_schedules(found.spec, found.spec.plan.variants[0])].index(
        True
    )


@pytest.mark.numeric
@pytest.mark.seam
@pytest.mark.parametrize(("form", "target"), list(zip(FORMS, [AMD, NVIDIA, AMD, NVIDIA], strict=True)))
def test_ragged_tiles_give_eagers_numbers(form, target):
    args = whole(19, 72, **BF16), whole(88, 72, **BF16), whole(88, 72, **BF16)
    rank = rank_of_one_dot(FORMS[form], args, target)
    (kernel,) = check(FORMS[form], *args, target=target, candidate=rank, exact=True)
    assert kernel.context.config.one_dot and kernel.source.count("tl.dot(") == 1


@pytest.mark.numeric
def test_a_misaligned_weight_gets_two_dots():
    fn = FORMS["two tensors"]
    x = whole(19, 72, **BF16)
    w = whole(88, 72, **BF16)
    v = whole(88 * 72 + 1, **BF16)[1:].view(88, 72)
    with torch.no_grad(), launches() as kernels:
        assert_same(compiled(fn, AMD, candidate=rank_of_one_dot(fn, (x, w, v), AMD))(x, w, v), fn(x, w, v), exact=True)
    assert [kernel.context.config.one_dot for kernel in kernels] == [False]


@pytest.mark.seam
@pytest.mark.slow
def test_a_large_gate_and_up_on_gfx942_has_the_ping_pong_schedule():
    built = build(product(4096, 14336, 4096, weights=2), "gfx942").assert_sound()
    assert (built.schedule.config.one_dot, built.schedule.config.warps) == (True, 8)
    assert "s_setprio" in built.assembly.main_loop and "load_ushort" not in built.assembly.main_loop


@pytest.mark.seam
def test_a_dependent_launch_finds_both_weights_before_it_waits():
    region = product(16, 4096, 4096, weights=2)
    schedule = spec_for(region, "sm_90").plan.variants[0].schedule
    assert schedule.config.one_dot
    text = build(region, "sm_90", changed(schedule, dependent_launch=True)).assert_sound().code.assembly
    assert text.index("prefetch") < text.index("griddepcontrol.wait") < text.index("cp.async")
