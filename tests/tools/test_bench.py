"""The benchmark from end to end, with an injected clock. Its kernels are interpreted where there is no GPU."""

import itertools
import json
import os
from dataclasses import replace
from unittest import mock

import pytest
import torch

from tests.support import DEVICE, NVIDIA, check, launches
from torch_mma_backend.errors import MmaError
from torch_mma_backend.runtime.autotune import time_candidates
from torch_mma_backend.runtime.numeric_check import NumericCheck
from torch_mma_backend.targets import lookup
from torch_mma_backend.tools import measure
from torch_mma_backend.tools.bench import suite
from torch_mma_backend.tools.bench.measure import Bench
from torch_mma_backend.tools.bench.problems import (
    PLAIN_FORMATS,
    attending,
    decoder,
    from_row,
    in_format,
    loss_step,
    matmuls,
    select,
)
from torch_mma_backend.tools.cli import main
from torch_mma_backend.tools.workloads import attention
from torch_mma_backend.tools.workloads.decoders import Decoder
from torch_mma_backend.tools.workloads.layers import expert_layer
from torch_mma_backend.tools.workloads.program import Draw

pytestmark = pytest.mark.numeric
TARGET = replace(lookup(NVIDIA), l2_bytes=8192)


def problem(name="tiny", m=8):
    layout = {"A": "row", "B": "col"}
    row = {"name": name, "model": "", "phase": "decode", "batch": 1, "M": m, "N": 32, "K": 64, "dtype": "fp16"}
    return from_row(row | {"layout": layout, "param": "B", "epilogue": "bias, relu"})


def bench(*peers, sweep=False):
    ticks = itertools.count(1)

    def clock(calls):
        for call in calls:
            call()
        return [float(next(ticks))] * 3

    return Bench(TARGET, clock, {}, peers, sweep, DEVICE)


@pytest.mark.slow
def test_a_run_its_file_its_plots_and_its_resumption(tmp_path, capsys):
    pytest.importorskip("matplotlib")
    file = tmp_path / "results.json"
    problems = [problem("first"), problem("second", 1)]
    with launches() as kernels:
        assert suite.run(bench("eager", "inductor"), problems[:1], file) == 0
    assert len(kernels) > 2, "weights are rotated"
    assert suite.run(bench("eager"), problems, file, resume=True, plot_folder=tmp_path) == 0
    rows = json.loads(file.read_text())["problems"]
    assert [row["times_us"] for row in rows] == [{"mma": 2, "eager": 3, "inductor": 4}, {"mma": 2, "eager": 3}]
    assert "Geometric mean over 2: 1.500" in capsys.readouterr().out
    assert {"ratios.png", "roofline.png"} <= {file.name for file in tmp_path.iterdir()}
    with pytest.raises(MmaError, match="its sweep was False"):
        suite.run(bench(sweep=True), problems, file, resume=True)


def test_a_wrong_result_gets_no_time(capsys):
    with mock.patch.object(
        Bench, "_ours", lambda self, program: lambda *tensors: [1.01 * program.function(*tensors)[0]]
    ):
        assert suite.run(bench("eager"), [problem()]) == 1
    assert "tiny, mma: wrong" in capsys.readouterr().out


def test_the_time_budget(capsys):
    assert suite.run(bench(), [problem()], seconds=1e-9) == 0
    assert "1 problems left" in capsys.readouterr().err


def test_the_sweep_reports_the_cost_models_loss(capsys):
    """The planned kernel is timed first, and takes a quarter longer than the others."""
    ticks = itertools.chain([1.0, 5.0], itertools.repeat(4.0))  # a copy comes before it
    timed = []

    def the_first_few(check, schedules, *rest):
        variant = check.variant
        timed.extend(schedules)
        assert {s for removal in variant.removals for s in removal.schedules} <= set(schedules)
        assert variant.removals
        return time_candidates(check, schedules[:3], *rest)

    with mock.patch("torch_mma_backend.tools.bench.measure.autotune", time_candidates=the_first_few):
        assert suite.run(replace(bench(sweep=True), clock=lambda calls: [next(ticks)] * 3), [problem()]) == 0
    assert "The cost model loses 25.0%" in capsys.readouterr().out
    assert len(timed) == len(set(timed)) > 3


@pytest.mark.parametrize("wrong", [1, 2], ids=["the planned one", "all"])
def test_a_sweep_that_meets_a_wrong_kernel_names_it_and_fails(wrong, tmp_path, capsys):
    def the_first_two(check, schedules, *rest):
        return time_candidates(check, schedules[:2], *rest)

    with (
        mock.patch("torch_mma_backend.tools.bench.measure.autotune", time_candidates=the_first_two),
        mock.patch.object(NumericCheck, "_judge", side_effect=["its numbers are wrong"] * wrong + [None]),
        pytest.warns(UserWarning, match="failed its check"),
    ):
        assert suite.run(bench(sweep=True), [problem()], tmp_path / "file") == 1
    assert f"mma: {wrong} of 2 failed the check" in capsys.readouterr().out
    (row,) = json.loads((tmp_path / "file").read_text())["problems"]
    assert (list(row["dropped"].values()), len(row["candidates_us"])) == (["its numbers are wrong"] * wrong, 2 - wrong)


ROW = {"name": "tiny", "phase": "decode", "flops": 8, "traffic": 8, "weight_bytes": 8, "times_us": {"mma": 2.0}}


def resume(file, row):
    suite.run(bench(), [], file)
    file.write_text(json.dumps(json.loads(file.read_text()) | {"problems": [row]}))
    return suite.run(bench(), [problem()], file, resume=True)


def test_the_speed_up_is_against_the_fastest_peer(tmp_path, capsys):
    assert resume(tmp_path / "file", ROW | {"times_us": {"mma": 2, "eager": 7, "inductor": 5, "bf16": 1}}) == 0
    assert "Geometric mean over 1: 2.500" in capsys.readouterr().out


@pytest.mark.parametrize(
    "damage",
    [{"times_us": {"mma": wrong}} for wrong in ("x", 0, 10**400, None)]
    + [{"times_us": 1}, {"ran": [1]}, {"phase": None}],
)
def test_a_damaged_file_is_not_resumed(damage, tmp_path):
    with pytest.raises(MmaError, match="results are damaged"):
        resume(tmp_path / "file", ROW | damage)


def test_a_deep_or_a_large_file_is_not_resumed(tmp_path):
    (file := tmp_path / "file").write_text("[" * 1_000_000)
    with pytest.raises(MmaError, match="can't be resumed"):
        suite.run(bench(), [], file, resume=True)
    os.truncate(file, 8 << 30)
    with pytest.raises(MmaError, match="limit of 64 MB"):
        suite.run(bench(), [], file, resume=True)


@pytest.mark.sampled
@pytest.mark.slow
@pytest.mark.parametrize(
    "make",
    [
        *(lambda kind=kind: in_format(kind, kind, 4, 64, 256) for kind in PLAIN_FORMATS),
        lambda: loss_step("loss", Decoder(32, 96, 4, 2, 1, 200), 12),
        lambda: decoder("decoder", Decoder(64, 96, 4, 2, 1, 50), 2, 1, 8),
        lambda: attending("decode", attention.decode_step(1), 1, 40, 16),
        problem,
    ],
    ids=[*PLAIN_FORMATS, "loss", "decoder", "attention", "max-autotune"],
)
def test_every_kind_of_problem(make):
    peers = ["eager", "max-autotune"][: 1 + (make is problem)]
    row = bench(*peers).row(make())
    assert {"mma", *peers} <= set(row["times_us"]), row["errors"]
    assert row["ran"]


def test_with_no_gpu_it_says_that_nothing_was_measured(capsys, tmp_path):
    words = ["bench", "--target", "gfx908", "--filter", "llama3-8b.o.decode.m16", "--json", str(tmp_path / "file")]
    assert main(words) == main([*words, "--resume"]) == 0
    out = capsys.readouterr().out
    assert "not measured" in out
    assert "v_mfma" in out


def test_the_graph_clock_divides_by_what_it_captured():
    call = mock.Mock()
    with (
        mock.patch.object(torch.cuda, "synchronize"),
        mock.patch.object(measure, "do_bench_cudagraph", lambda one_round, **_: one_round() or [0.625] * 10),
    ):
        samples = measure.graph_clock([call] * 5)
    assert call.call_count == 5
    assert set(samples) == {2500 / 20}


def test_decode_attention_is_held_to_a_copy_from_2048_keys(tmp_path, capsys):
    (shortest,) = select(["attention"], ["decode.b1.k2048"])
    assert shortest.weight_bytes == 2 * 8 * 2048 * 128 * 2
    assert shortest.traffic == pytest.approx(shortest.weight_bytes, rel=0.01)
    resume(tmp_path / "file", ROW | {"phase": shortest.phase})
    assert "%" in next(line for line in capsys.readouterr().out.splitlines() if "tiny" in line)


@pytest.mark.slow
@pytest.mark.full
@pytest.mark.no_twin("no kernel of ours runs")
@pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
def test_flex_attention_is_timed_on_the_same_function():
    problems = select(["attention"], ["prefill"])
    assert [list(problem.rivals) for problem in problems] == [["flex"]] * 4
    for layer in (problem.recipe for problem in problems):
        tensors = layer(Draw(DEVICE, torch.float32), 150, 200, 16).tensors
        torch.testing.assert_close(layer.flex(*layer.with_block_mask(*tensors)), layer.forward(*tensors))


def test_there_are_79_problems_and_each_has_a_reference():
    assert len(matmuls()) == 79
    for problem in matmuls():
        if "experts" not in problem.name:  # their groups have no sizes on the meta device
            program = problem.program("meta")
            assert [t.shape for t in program.reference()] == [t.shape for t in program.function(*program.tensors)]


def test_the_reference_of_experts_is_a_product_for_each_group():
    row = {"name": "", "model": "", "phase": "", "batch": 3, "M": 20, "N": 16, "K": 32, "dtype": "bf16", "param": "B"}
    program = from_row(row | {"layout": {"B": "col"}, "epilogue": "none", "op": "_grouped_mm"}).program("cpu")
    x, weights, ends = program.tensors
    expert_of_row = torch.bucketize(torch.arange(20), ends, right=True)
    torch.testing.assert_close(program.reference(), [(x.double()[:, None] @ weights.double()[expert_of_row])[:, 0]])


def test_the_small_suite_has_weights_under_15m_elements_at_up_to_256_rows():
    problems = select(["small"], ["*"])
    assert len({problem.name for problem in problems}) == 60
    assert {len(problem.program("meta").tensors[0]) for problem in problems} == {1, 8, 32, 128, 256}
    for problem in problems:
        program = problem.program("meta")
        assert problem.flops == len(program.tensors[0]) * problem.weight_bytes
        assert problem.weight_bytes < 2 * 15e6
        assert [t.shape for t in program.reference()] == [t.shape for t in program.function(*program.tensors)]


def test_the_small_suite_compiles_without_a_gpu(capsys):
    assert main(["bench", "--target", "gfx942", "--suite", "small", "--filter", "0.5b.gate_up.small.m32"]) == 0
    assert "v_mfma" in capsys.readouterr().out


@pytest.mark.numeric
@pytest.mark.compilers(machine_code=False)
def test_the_layer_of_experts_is_two_kernels_that_give_each_token_its_experts():
    program = expert_layer(Draw(DEVICE), 5, 32, 16, 8, 2)
    x, chosen, shares, gate_up, down = (t.double() if t.is_floating_point() else t for t in program.tensors)
    gate, up = torch.einsum("tk,tank->tan", x, gate_up[chosen]).chunk(2, -1)
    want = torch.einsum("tak,tank,ta->tn", torch.nn.functional.silu(gate) * up, down[chosen], shares)
    torch.testing.assert_close(program.reference(), [want])
    assert len(check(program.function, *program.tensors, target=NVIDIA)) == 2
