"""How a GPU times its candidates, from the first call to the tuning file, through the stand-in driver."""

import threading
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from statistics import median
from unittest import mock

import pytest
import torch

from tests.harness.built import loaded, spec_for
from tests.harness.schedules import changed
from tests.harness.stand_in_timing import timed_device
from tests.programs.regions import product
from tests.runtime.test_launch import tensors
from tests.support import GPU, findings, meta
from torch_mma_backend.compat import cuda as compat_cuda
from torch_mma_backend.ir import codec
from torch_mma_backend.runtime import autotune, clocks, loader, numeric_check, tuning
from torch_mma_backend.runtime.check import Choice, choices
from torch_mma_backend.runtime.clocks import Method
from torch_mma_backend.runtime.module import module_for
from torch_mma_backend.runtime.scratch import Scratch, Values
from torch_mma_backend.strategies.vendor import VENDOR
from torch_mma_backend.tools.measure import graph_clock

pytestmark = [pytest.mark.seam, pytest.mark.skipif(bool(GPU), reason="it stands in for a GPU")]

SHAPE = (16, 1024, 256)
DEFAULT = {"tuned": True, "autotune_vendor": True}


def setting(target="sm_90"):
    spec = spec_for(product(*SHAPE), target, **DEFAULT)
    (variant,) = spec.plan.variants
    return spec, variant, autotune.candidates(spec, variant, variant.schedule)


def stored():
    return {key.method: times for key, times in tuning.read(tuning.default_path()).items()}


@contextmanager
def gpu(target="sm_90", **flags):
    """Alone, the vendor is the fastest. In a graph, our third candidate is."""
    spec, variant, (_, *ours) = setting(target)
    third = module_for(spec, variant, ours[2]).kernels(ours[2])[0].kernel.name

    def microseconds(launch, in_graph):
        if launch.name == "vendor":
            return 4.0 if in_graph else 6.0
        return (3.0 if launch.name == third else 3.5) if in_graph else 7.0

    with loaded(spec.region, target, **DEFAULT, **flags) as (run, driver), timed_device(driver, microseconds) as device:
        yield run, device


@pytest.mark.parametrize("target", ["sm_90", "gfx942"])
def test_a_short_kernels_best_three_and_the_vendor_are_chained_through_more_weights_than_l2_holds(target):
    spec, variant, schedules = setting(target)
    args = tensors(*SHAPE)
    with gpu(target) as (run, device):
        run(*args)
        run(*args)
        kept = list(clocks._first_graphs.values())
    refined = [changed(variant.schedule, dependent_launch=True)] * spec.target.arch.has_pdl
    assert schedules == [VENDOR, variant.schedule, *variant.alternatives[:2], *refined]
    assert len(device.graphs) == len(schedules)
    for graph in device.graphs:
        activations, weights = ({launch.args[i] for launch in graph.launches} for i in (0, 1))
        assert len(weights) == len(graph.launches)
        assert len(weights) * args[1].nbytes >= 2 * spec.target.l2_bytes
        assert len(activations) == 1
        assert not {tensor.data_ptr() for tensor in args} & (activations | weights)
        assert (graph.mode, graph.thread is threading.main_thread()) == ("thread_local", False)
    assert len({graph.pool() for graph in device.graphs}) == 1
    assert kept == [device.graphs[0]]
    held = {graph.random_state for graph in device.graphs}
    assert (device.generator.state in held) == (not compat_cuda._CAPTURE_HOLDS_THE_GENERATOR)
    assert stored().keys() == {Method.IN_GRAPH, Method.HOST}
    times = [4.0, 3.5, 3.5, 3.0] + [3.5] * len(refined)
    assert stored()[Method.IN_GRAPH] == pytest.approx(dict(zip(schedules, times, strict=True)))
    assert choices[spec, variant].schedule == schedules[3]
    assert "chained in a graph" in choices[spec, variant].notes[-1]
    last = device.launches[-1]
    assert (last.name, last.stream, last.args[1]) == (device.graphs[3].launches[0].name, 0, args[1].data_ptr())


@pytest.mark.parametrize("why", ["it is long", "it can't be captured", "its capture is invalidated"])
def test_otherwise_all_are_timed_alone(why, monkeypatch):
    spec, variant, schedules = setting()
    with gpu() as (run, device):
        if why == "it is long":
            monkeypatch.setattr(autotune, "_SHORT", 1e-9)
        device.can_capture = why != "it can't be captured"
        device.spoils_captures = why == "its capture is invalidated"
        run(*tensors(*SHAPE))
    assert not device.recording_pools
    assert stored().keys() == ({Method.ALONE} if why == "it is long" else {Method.ALONE, Method.HOST})
    assert stored()[Method.ALONE] == pytest.approx(dict(zip(schedules, [6.0, 7.0, 7.0, 7.0, 7.0], strict=True)))
    assert choices[spec, variant].schedule == VENDOR


@pytest.mark.parametrize(
    ("ours", "vendors", "cuda_graphs", "vendor_serves"),
    [(12.0, 8.0, False, True), (12.0, 8.0, True, False), (8.4, 8.0, False, False), (3.9, 1.0, False, False)],
    ids=["bound by the host", "Inductor captures it", "within the host's noise", "hidden behind the device"],
)
def test_the_hosts_time_counts_unless_the_launch_is_captured(ours, vendors, cuda_graphs, vendor_serves):
    *_, schedules = setting()
    args = tensors(*SHAPE)
    for is_stored in False, True:
        with gpu(cuda_graphs=cuda_graphs) as (run, device):
            device.host_microseconds = lambda launch: vendors if launch.name == "vendor" else ours
            run(*args)
            assert bool(device.graphs) != is_stored
            run(*args)
            assert (device.launches[-1].name == "vendor") == vendor_serves
            (choice,) = choices.values()
            assert ("outside a CUDA graph" in choice.notes[-1]) == vendor_serves
            assert (choice.captured or choice).schedule == schedules[3]
            assert (choice.captured or choice).checked
            with mock.patch.object(torch.cuda, "is_current_stream_capturing", lambda: True):
                run(*args)
            assert device.launches[-1].name.endswith("x".join(map(str, schedules[3].config.tile)))
    assert stored()[Method.HOST] == pytest.approx(dict(zip(schedules, [vendors, *[ours] * 4], strict=True)))


@pytest.mark.parametrize("is_vendor_captured", [False, True])
def test_what_only_a_capture_gets_has_run_on_the_calling_thread_before_it(is_vendor_captured):
    """In the second process the tuning file and the remembered passes spare all other launches."""
    args = tensors(*SHAPE)

    def is_for_captures(launch):
        return (launch.name == "vendor") == is_vendor_captured

    def on_device(launch, in_graph):
        if threading.current_thread() is threading.main_thread():
            here.append((launch.name, args[1].data_ptr() in launch.args))
        return 3.0 if is_for_captures(launch) else 4.0

    for _ in range(2):
        here = []
        with loaded(product(*SHAPE), "sm_90", **DEFAULT) as (run, driver), timed_device(driver, on_device) as device:
            device.host_microseconds = lambda launch: 12.0 if is_for_captures(launch) else 8.0
            run(*args)
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.stream(torch.cuda.Stream()), torch.cuda.graph(graph):
                run(*args)
        (captured,) = graph.launches
        assert is_for_captures(captured)
        on_scratch, served = here
        assert on_scratch == (captured.name, False)
        assert served[0] != captured.name and served[1]


def test_a_captures_candidate_that_lacked_memory_for_its_check_is_checked_at_the_next_call():
    *_, schedules = setting()
    args = tensors(*SHAPE)

    def admit(check, schedule):
        if schedule != VENDOR:
            raise numeric_check.CannotJudge(numeric_check._NO_MEMORY)

    with gpu() as (run, device):
        device.host_microseconds = lambda launch: 8.0 if launch.name == "vendor" else 12.0
        with mock.patch.object(numeric_check.NumericCheck, "admit", admit):
            run(*args)
        assert [choice.captured.schedule for choice in choices.values()] == [VENDOR]
        run(*args)
        assert [(c.captured.schedule, c.captured.checked) for c in choices.values()] == [(schedules[3], True)]


@pytest.mark.parametrize("cuda_graphs", [False, True])
def test_a_region_knows_whether_inductor_captures_it(cuda_graphs):
    (found,) = findings(torch.mm, meta(8, 64), meta(64, 32), inductor={"triton.cudagraphs": cuda_graphs})
    assert found.spec.cuda_graphs == cuda_graphs


@pytest.mark.parametrize(
    ("shape", "short"), [((16, 14336, 4096), True), ((16, 128256, 4096), False), ((4096,) * 3, False)]
)
def test_what_is_short(shape, short):
    assert autotune._is_short(spec_for(product(*shape), "sm_90"), tensors(*shape, device="meta")) == short


def test_times_taken_in_different_ways_are_never_compared():
    spec, variant, (_, first, second, third, _) = setting()
    key = tuning.key_of(spec, variant)
    tuning.store().put(replace(key, method=Method.ALONE), {VENDOR: 0.2, first: 0.1})
    tuning.store().put(replace(key, method=Method.IN_GRAPH), {VENDOR: 9.0, first: 8.0, second: 7.0, third: 8.0})
    choice = autotune.decide(spec, variant, Choice(first), (), None)
    assert choice.schedule == second
    assert "0.1" not in choice.notes[-1]
    assert len(tuning.read(tuning.default_path())) == 2


def test_a_record_that_lacks_a_candidate_is_timed_anew_with_its_own_kernels_among_them():
    spec, variant, schedules = setting()
    theirs = changed(variant.schedule, stages=1)
    tuning.store().put(tuning.key_of(spec, variant), {theirs: 0.1})
    with gpu() as (run, _):
        run(*tensors(*SHAPE))
    records = stored()
    assert records[Method.ALONE] == {theirs: 0.1}
    assert list(records[Method.IN_GRAPH]) == [*schedules, theirs]
    assert choices[spec, variant].schedule == schedules[3]


def test_every_regions_candidates_are_built_side_by_side_unless_the_file_has_their_times():
    other = spec_for(product(16, 512, 256), "sm_90", **DEFAULT)
    (variant,) = other.plan.variants
    with gpu() as (run, _), mock.patch.object(autotune, "build", wraps=autotune.build) as building:
        run_other = loader.load(codec.dumps(other))
        run(*tensors(*SHAPE))
        built = [call.args[2] for call in building.call_args_list if call.args[0] == other]
        refined = changed(variant.schedule, dependent_launch=True)
        assert sorted(map(str, built)) == sorted(map(str, [VENDOR, *variant.alternatives[:2], refined]))
        run_other(*tensors(16, 512, 256))
        assert autotune.build_soon(other, variant) == []


def test_a_weight_on_the_left_rotates_too_and_keeps_its_layout_and_values():
    args = tensors(64, 4, 32, skew=3)
    scratch = Scratch(product(64, 4, 32), args)
    scratch.fill(Values.NORMAL)
    layers = scratch.layers(l2_bytes=16384)
    assert len({layer[0].data_ptr() for layer in layers}) == len(layers) == 8
    assert all(torch.equal(layer[0], layers[0][0]) and layer[0].data_ptr() % 16 == 6 for layer in layers)
    assert all(layer[2] is layers[0][2] for layer in layers)


def test_the_benchmarks_clock():
    with loaded(product(*SHAPE), "sm_90") as (run, driver), timed_device(driver, lambda *_: 500.0):
        samples = graph_clock([partial(run, *tensors(*SHAPE)) for _ in range(2)])
    assert median(samples) == pytest.approx(500)
