"""Every strategy that the search knows, on each of a few programs that it accepts. A new one is taken in by itself."""

from functools import cache

import pytest
import torch
import torch.nn.functional as F

from tests.harness.built import spec_for, traced
from tests.programs.attention import Layer
from tests.programs.back_to_back import at_any_size
from tests.support import DEVICE, GPU, NVIDIA, meta
from torch_mma_backend.codegen.config import Scheduler
from torch_mma_backend.codegen.steps import Allocate, KernelStep, Release
from torch_mma_backend.families.gemm import Gemm
from torch_mma_backend.ir import DType
from torch_mma_backend.planning.search import planned, schedules, valid_among
from torch_mma_backend.runtime import tuning
from torch_mma_backend.runtime.module import module_for
from torch_mma_backend.runtime.reference import run_reference
from torch_mma_backend.strategies import STRATEGIES, TopK
from torch_mma_backend.strategies.schedule import Search


def normalised(x, w):
    return F.linear(F.rms_norm(x, x.shape[-1:]), w)


# A function, and the shapes of its bf16 arguments
PROGRAMS = {
    "an epilogue": (lambda x, w, b: F.linear(x, w, b).relu(), [(24, 1024), (72, 1024), (72,)]),
    "a horizontal fusion": (lambda x, q, k: (F.linear(x, q), F.linear(x, k)), [(24, 64), (72, 64), (40, 64)]),
    "a norm": (normalised, [(8, 256), (72, 256)]),
    "a top-k": (lambda x, w: F.linear(x, w).topk(4), [(24, 64), (1100, 64)]),
    "a back-to-back GEMM": (lambda x, a, b: F.linear(F.linear(x, a).relu(), b), [(200, 32), (64, 32), (16, 64)]),
}
ATTENTION = Layer(kv_heads=1, group=4, queries=1, keys=300, head_size=16, dtype=DType.F32, sinks=True)
every_strategy = pytest.mark.parametrize("strategy", STRATEGIES, ids=lambda strategy: strategy.strategy)


@cache
def spec_of(name):
    fn, shapes = PROGRAMS[name]
    with at_any_size():
        return spec_for(traced(fn, *(meta(*shape) for shape in shapes), target=NVIDIA), NVIDIA, interpreted=not GPU)


def best_offers(strategy):
    """For each program that the strategy accepts: its spec, and the cheapest of the strategy's candidates."""
    found = []
    for spec in *map(spec_of, PROGRAMS), spec_for(ATTENTION.region, NVIDIA, interpreted=not GPU):
        problem = spec.problem(spec.plan.variants[0])
        offers = () if strategy.refusal(problem) else strategy.offers(problem, Search(schedules, planned))
        if candidates := [schedule.candidate(problem) for schedule in offers]:
            found.append((spec, min(candidates, key=lambda candidate: candidate.seconds)))
    assert found, f"add a program that {strategy.strategy!r} accepts to PROGRAMS"
    return found


@every_strategy
def test_steps_write_what_they_read_and_cost_their_sum(strategy):
    for spec, candidate in best_offers(strategy):
        exist = {buffer.name for buffer in spec.region.buffers}
        written = {buffer.name for buffer in spec.region.inputs}
        seconds = 0
        for step in candidate.steps:
            if isinstance(step, Allocate):
                exist.add(step.buffer.name)
            elif isinstance(step, Release):
                exist.remove(step.buffer.name)
            elif isinstance(step, KernelStep):
                written |= {store.memory.tensor for section in step.region.sections for store in section.stores}
                assert {memory.tensor for memory in step.region.memories()} <= exist & written, step.role
                assert step.estimate.cost.seconds > 0
                seconds += step.estimate.cost.seconds
        assert written >= {buffer.name for buffer in spec.region.outputs}
        assert candidate.seconds == pytest.approx(seconds)


@every_strategy
def test_a_winner_comes_back_from_a_tuning_file(strategy, tmp_path):
    for i, (spec, candidate) in enumerate(best_offers(strategy)):
        variant = spec.plan.variants[0]
        key = tuning.key_of(spec, variant)
        tuning.merge_into(tmp_path / f"{i}.json", {key: {candidate.schedule: 1.0}})
        stored = tuning.read(tmp_path / f"{i}.json")[key]
        assert valid_among(stored, spec.problem(variant), variant) == [candidate.schedule]


@pytest.mark.numeric
@pytest.mark.no_twin("the schedule is chosen by hand")
@pytest.mark.compilers(machine_code=False)
@every_strategy
def test_numbers(strategy):
    for spec, candidate in best_offers(strategy):
        region = spec.region
        inputs = [torch.randint(-1, 2, buffer.shape).to(DEVICE, buffer.dtype.torch) for buffer in region.inputs]
        ours, wanted = (
            [torch.ones(buffer.shape, dtype=buffer.dtype.torch, device=DEVICE) for buffer in region.outputs]
            for _ in range(2)
        )
        module_for(spec, spec.plan.variants[0], candidate.schedule).launch(candidate.schedule)(*inputs, *ours)
        run_reference(region, *inputs, *wanted)
        torch.testing.assert_close(ours, wanted)


@pytest.mark.numeric
@pytest.mark.skipif(GPU, reason="the tile is AMD's, and is chosen by hand")
@pytest.mark.no_twin("the schedule is chosen by hand")
@pytest.mark.compilers(machine_code=False)
def test_a_top_k_knows_where_each_subtile_starts():
    fn, shapes = PROGRAMS["a top-k"]
    spec = spec_for(traced(fn, *(meta(*shape) for shape in shapes), target="gfx942"), "gfx942", interpreted=True)
    schedule = TopK(Gemm((256, 256, 32), 8, 2, scheduler=Scheduler.SWEEP, mfma_size=16))
    assert schedule.config.subtiles == 4
    x, w = (torch.randint(-2, 3, shape).bfloat16() for shape in shapes)
    outputs = [torch.zeros(buffer.shape, dtype=buffer.dtype.torch) for buffer in spec.region.outputs]
    module_for(spec, spec.plan.variants[0], schedule).launch(schedule)(x, w, *outputs)
    (positions,) = (output for output in outputs if output.dtype is torch.int64)
    assert torch.equal(positions, F.linear(x, w).argsort(dim=1, descending=True, stable=True)[:, :4])
