"""`torch-mma gpu-check`: what its cases reach, what its oracle notices, and what a crash loses."""

import json
import os
import re
import signal
import subprocess
import time
from contextlib import nullcontext
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import triton
from torch._inductor.graph import GraphLowering
from torch._subclasses import FakeTensorMode

import torch_mma_backend as mma
from tests.harness.fake_cuda import H100, wrapper
from tests.programs.back_to_back import at_any_size
from tests.support import GPU, NVIDIA, findings, runnable
from torch_mma_backend.compat.dispatch import named_tensors
from torch_mma_backend.compat.stand_in import stand_in_gpu
from torch_mma_backend.targets import lookup
from torch_mma_backend.tools.cli import main
from torch_mma_backend.tools.gpu_check import steps as gpu_check
from torch_mma_backend.tools.gpu_check.cases import CASES, FAMILIES, Case
from torch_mma_backend.tools.gpu_check.judge import Verdict, judge, options_of, relative_error, torch_settings
from torch_mma_backend.tools.gpu_check.workers import Setup, jobs_of, run_jobs
from torch_mma_backend.tools.trial import Trial
from torch_mma_backend.tools.workloads.layers import linear
from torch_mma_backend.tools.workloads.program import Program

SLOW = pytest.mark.slow
FULL = pytest.mark.full
SEAM = pytest.mark.seam
QUICK = {"int4-weights.prefill", "mxfp4", "experts.gathered-and-gated"}
ONLY_SM_90 = {"experts.fp8"}  # torch traces its fnuz form only on an AMD GPU
SMALL = Case("small", linear, (8, 32, 32), candidates=("auto",))


def test_the_table_reaches_every_kind_of_kernel():
    assert len({case.name.lower() for case in CASES}) == len(CASES)
    assert {word for case in CASES for word in case.reaches.split()} >= {"wgmma", "tma", "split-k", "swap", "gemv"}
    assert jobs_of(CASES)[: len(CASES)] == [(case.name, case.candidates[0]) for case in CASES]
    assert len(set(jobs_of(CASES))) == sum(len(case.candidates) for case in CASES)


@pytest.mark.parametrize(
    "case", [pytest.param(case, id=case.name, marks=SEAM if case.name in QUICK else SLOW) for case in CASES]
)
def test_an_h100s_plan_reaches_what_the_row_says(case):
    target = lookup("sm_90")
    call = case.programs(target, "meta")[0]
    with torch_settings(case):
        options = options_of(case, "auto", target)
        found = findings(call.function, *call.tensors, target="sm_90", kinds=("matmul", "attention"), inductor=options)
    assert found
    reached = set()
    for finding in found:
        assert finding.claimed, finding.reason
        schedule = finding.spec.plan.variants[0].schedule
        traits = {
            "wgmma": (schedule.config.intrinsic or "").startswith("wgmma"),
            "tma": schedule.kind == "persistent",
            "split-k": schedule.config.split_k > 1,
            "swap": schedule.config.swap,
            "gemv": schedule.kind == "vector",
            "chained": schedule.kind == "chained",
            "attention": schedule.kind == "attention",
        }
        reached |= {trait for trait in traits if traits[trait]}
        if "vendor" in case.candidates and case.name != "mxfp8":  # which is the vendor's only where MX is native
            assert not finding.spec.vendor_refusal
    assert reached >= set(case.reaches.split())


def runs():
    """CI takes each case once, by turns on either vendor and under each of its candidates."""
    for i, case in enumerate(CASES):
        targets = ("sm_90",) if case.name in ONLY_SM_90 else ("sm_90", "gfx942")
        in_ci = targets[i % len(targets)], case.candidates[i % len(case.candidates)]
        for target in runnable(*targets):
            for candidate in case.candidates:
                sampled = (target, candidate) == in_ci
                marks = [SLOW, FULL] if not sampled else [SEAM] if case.name in QUICK else [SLOW]
                yield pytest.param(case, target, candidate, marks=marks, id=f"{case.name}-{target}-{candidate}")


@pytest.mark.parametrize(("case", "target", "candidate"), list(runs()))
def test_each_case_passes(case, target, candidate):
    with at_any_size() if "chained" in case.reaches and not GPU else nullcontext():
        verdict = judge(case, candidate, lookup(target), on_gpu=bool(GPU))
    assert verdict.status == "passed" or (GPU and verdict.status == "skipped"), verdict


def test_a_format_that_the_target_lacks_is_skipped():
    case = next(case for case in CASES if case.name == "fp8.decode")
    assert judge(case, "auto", lookup("sm_80"), on_gpu=False).status == "skipped"


def test_the_oracle_notices_one_lost_term_and_one_bad_element():
    a = torch.randn(64, 4096, dtype=torch.float64)
    b = torch.randn(4096, 64, dtype=torch.float64)
    exact = a @ b
    assert relative_error(exact.bfloat16(), exact, 2**-7) < 0.5
    assert relative_error((a[:, 1:] @ b[1:]).bfloat16(), exact, 2**-7) > 1
    for bad in exact[3, 5] + 16, torch.nan:
        spoiled = exact.bfloat16()
        spoiled[3, 5] = bad
        assert relative_error(spoiled, exact, 2**-7) > 1
    assert relative_error(exact.int() + 1, exact.int().double(), 0) > 1


def test_a_case_fails_if_it_is_wrong_or_no_kernel_of_ours_ran():
    def other_oracle(*sizes):
        return replace(linear(*sizes), exact=lambda x, w, b: x @ w.T)

    def no_matmul(draw, *sizes):
        return Program(lambda x: x.view(-1), (draw.normal(4, 4),))

    verdicts = [
        judge(replace(SMALL, recipe=recipe), 0, lookup(NVIDIA), bool(GPU)) for recipe in (other_oracle, no_matmul)
    ]
    assert [verdict.status for verdict in verdicts] == ["wrong", "failed"]


def troubled_cases():
    return [
        replace(SMALL, name="crashes", recipe=lambda *sizes: os.kill(os.getpid(), signal.SIGKILL)),
        replace(SMALL, name="raises", recipe=lambda *sizes: {}["key"]),
        replace(SMALL, name="hangs", recipe=lambda *sizes: time.sleep(3600)),
        SMALL,
    ]


@SLOW
def test_a_crash_or_a_hang_loses_only_its_own_case(tmp_path):
    setup = Setup(troubled_cases, lookup(NVIDIA), bool(GPU), tmp_path)
    crashes, raises, hangs, small = jobs_of(troubled_cases())
    verdicts = dict(run_jobs(setup, [crashes, small, raises], workers=1, seconds=600, patience=300))
    assert [verdict.status for verdict in verdicts.values()] == ["crashed", "passed", "failed"]
    assert (verdicts[crashes].detail, verdicts[raises].detail) == ("Killed", "KeyError: 'key'")
    assert "Traceback" in (tmp_path / "workers.log").read_text()
    verdicts = dict(run_jobs(setup, [hangs, crashes], workers=1, seconds=600, patience=2))
    assert [verdict.status for verdict in verdicts.values()] == ["hung", "crashed"]


def test_what_the_time_cuts_off_is_listed(tmp_path):
    jobs = jobs_of(troubled_cases())[2:]
    verdicts = dict(run_jobs(Setup(troubled_cases, lookup(NVIDIA), bool(GPU), tmp_path), jobs, 1, 0.1, 60))
    assert {job: verdict.status for job, verdict in verdicts.items()} == dict.fromkeys(jobs, "not run")


@SLOW
def test_the_command_writes_a_line_for_each_candidate(tmp_path, capsys):
    assert main(["gpu-check", "--target", NVIDIA, "--filter", "GEMV", "--workers", "1", "--out", str(tmp_path)]) == 0
    rows = [json.loads(line) for line in (tmp_path / "cases.jsonl").read_text().splitlines()]
    assert [(row["candidate"], row["status"]) for row in rows] == [
        (0, "passed"),
        ("vendor", "passed"),
        (1, "passed"),
        ("auto", "passed"),
    ]
    assert rows[1]["reached"] == ["vendor"]
    assert "4 passed" in capsys.readouterr().out


def test_an_unknown_case_is_named(tmp_path, capsys):
    assert main(["gpu-check", "--target", NVIDIA, "--filter", "mxfp5", "--out", str(tmp_path)]) == 1
    assert "Did you mean 'mxfp" in capsys.readouterr().err


@pytest.fixture
def an_h100(monkeypatch):
    device = SimpleNamespace(total_memory=80 << 30, name="NVIDIA H100 80GB HBM3")
    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    monkeypatch.setattr("torch.cuda.get_device_properties", lambda: device)
    monkeypatch.setattr(Trial, "choose", lambda name: Trial(lookup("sm_90"), True, False))


@pytest.mark.usefixtures("an_h100")
@pytest.mark.parametrize("in_checkout", [True, False])
def test_on_a_gpu_the_families_come_first_then_timings_then_the_rest(in_checkout, monkeypatch, tmp_path, capsys):
    steps = []
    monkeypatch.setattr(gpu_check, "cases", lambda trial, jobs, *rest: steps.append(jobs))
    monkeypatch.setattr(gpu_check, "step", lambda module, log, seconds: steps.append(module) or 0)
    if not in_checkout:
        monkeypatch.setattr(gpu_check, "_CHECKOUT", tmp_path)
    assert main(["gpu-check", "--out", str(tmp_path)]) == 0
    families, bench, others, *tests = steps
    assert families == [(name, 0) for name in FAMILIES.values()]
    assert sorted(map(str, families + others)) == sorted(map(str, jobs_of(CASES)))
    assert [module[0] for module in tests] == (["pytest"] if in_checkout else [])
    monkeypatch.undo()
    capsys.readouterr()
    assert main([*bench[1:], "--list"]) == 0
    problems = capsys.readouterr().out.split()
    assert "llama3-8b.down.w_int4.m16" in problems
    for name, kind in zip(problems, ["decode", "prefill", "int4|gptq", "experts"] * 3 + ["attention"], strict=True):
        assert re.search(kind, name)


def test_the_families_reach_every_kind_of_kernel():
    reached = {word for case in CASES if case.name in FAMILIES.values() for word in case.reaches.split()}
    assert reached >= {"wgmma", "tma", "split-k", "gemv", "chained", "attention"}


@pytest.mark.usefixtures("an_h100")
@pytest.mark.parametrize("trouble", [None, "case", "problem", "test", "benchmark"])
def test_it_ends_with_one_table_and_fails_only_for_what_went_wrong(trouble, monkeypatch, tmp_path, capsys):
    """The benchmark and the tests are both cut short."""

    def run_jobs(setup, jobs, *unused):
        for job in jobs:
            is_wrong = trouble == "case" and job == ("f32", 1)
            yield job, Verdict("wrong", "a | b\n<c>") if is_wrong else Verdict("passed", "", ("wgmma",), 0.25)

    def step(module, log, seconds):
        if module[0] == "pytest":
            outcome = "FAILED" if trouble == "test" else "PASSED"
            log.write_text(f"a.py::first PASSED [ 1%]\na.py::b[c d]\n[gw1] [  2%] {outcome} a.py::b[c d] \na.py::cut ")
            return None
        row = {"name": "llama", "times_us": {"mma": 8.0, "eager": 12.0, "inductor": 10.0}, "ran": ["tiled 16x32x64"]}
        wrong = {"name": "llama", "times_us": {}, "errors": {"mma": "wrong"}}
        (tmp_path / "bench.json").write_text(json.dumps({"problems": [wrong if trouble == "problem" else row]}))
        return -11 if trouble == "benchmark" else None

    monkeypatch.setattr(gpu_check, "run_jobs", run_jobs)
    monkeypatch.setattr(gpu_check, "step", step)
    (tmp_path / "cases.jsonl").write_text("of an earlier run")
    assert main(["gpu-check", "--out", str(tmp_path)]) == (trouble is not None)
    table = (tmp_path / "summary.md").read_text()
    assert capsys.readouterr().out.endswith(f"\n\n{table}")
    cells = [[cell.strip() for cell in re.split(r"(?<!\\)\|", line)[1:-1]] for line in table.splitlines()]
    rows = {check: rest for check, *rest in cells}
    assert {len(rest) for rest in rows.values()} == {2}
    assert rows["GPU"][0] == "NVIDIA H100 80GB HBM3"
    assert (rows["torch"][0], rows["Triton"][0]) == (torch.__version__, triton.__version__)
    assert rows["GEMV: gemv"] == ["passed", "wgmma; 25% of the error allowed"]
    assert rows["llama"][0] == ("failed" if trouble == "problem" else "8.0 us, 1.25x")
    assert rows["numeric tests"][0] == ("1 passed, 1 failed" if trouble == "test" else "2 passed")
    assert ("f32, candidate 1" in rows) == (trouble == "case")
    assert rows["gpu-check"][0] == ("FAILED" if trouble else "passed")


@SLOW
@pytest.mark.usefixtures("an_h100")
@pytest.mark.parametrize(("first_test", "status"), [("pass", 0), ("assert False", 1)])
def test_tests_that_are_cut_short_fail_it_only_if_one_has_failed(first_test, status, monkeypatch, tmp_path):
    (tmp_path / "tests").mkdir()
    (tmp_path / "tests" / "support.py").touch()
    (tmp_path / "tests" / "test_it.py").write_text(
        "import time, pytest\npytestmark = pytest.mark.numeric\n"
        f"def test_quick(): {first_test}\n"
        "def test_long(): open('started', 'w'); time.sleep(600)\n"
    )
    step = gpu_check.step
    wait = subprocess.Popen.wait

    def until_the_long_test_starts(process, timeout=None):
        if timeout and timeout > 60:
            while not (tmp_path / "started").exists() and process.poll() is None:
                time.sleep(0.1)
            timeout = 1
        return wait(process, timeout)

    monkeypatch.setattr(subprocess.Popen, "wait", until_the_long_test_starts)
    monkeypatch.setattr(gpu_check, "_CHECKOUT", tmp_path)
    monkeypatch.setattr(gpu_check, "cases", lambda *args: None)
    monkeypatch.setattr(gpu_check, "step", lambda module, *rest: step(module, *rest) if module[0] == "pytest" else 0)
    assert main(["gpu-check", "--workers", "1", "--out", str(tmp_path / "out")]) == status
    assert ("1 failed" if status else "1 passed") in (tmp_path / "out" / "summary.md").read_text()


def on_fake_gpu(tensor):
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="cuda")


@SEAM
@pytest.mark.skipif(bool(GPU), reason="it stands in for a GPU")
def test_torch_accepts_every_case_on_fake_cuda_tensors():
    """Some of torch's checks of shapes and layouts are made only for CUDA tensors."""
    for case in CASES:
        for call in case.programs(lookup("sm_90"), "meta"):
            with stand_in_gpu(H100), FakeTensorMode():
                assert named_tensors(call.function(*map(on_fake_gpu, call.tensors)), "")


@SEAM
@pytest.mark.skipif(bool(GPU), reason="it stands in for a GPU")
@pytest.mark.parametrize(
    "case", [pytest.param(case, id=case.name, marks=[] if case.name == "mxfp4" else FULL) for case in CASES]
)
def test_each_case_compiles_for_fake_cuda_tensors_with_its_backward_pass(case):
    """Dynamo, AOTAutograd, our passes and Inductor's wrapper, at the sizes that a GPU gets."""
    target = lookup("sm_90")
    wrappers = []
    codegen = GraphLowering.codegen
    call = case.programs(target, "meta")[0]
    options = options_of(case, case.candidates[0], target)

    def tensors():
        return call.function, [on_fake_gpu(tensor) for tensor in call.tensors]

    with torch_settings(case):
        text, _ = wrapper(tensors, backend="mma", options=options)
        assert "mma_region_0(" in text
        if case.backward:
            leaves = [tensor.requires_grad_(tensor.is_floating_point()) for tensor in call.tensors]
            with mock.patch.object(GraphLowering, "codegen", lambda graph: wrappers.append(graph) or codegen(graph)):
                mma.compare(call.function, *leaves, options=options, backward=True)
            assert [graph.is_backward for graph in wrappers] == [False, True] * 2  # ours, and then Inductor's


def test_a_step_that_is_cut_short_keeps_its_log(tmp_path):
    program = "print('so far'); import time; time.sleep(60)"
    assert gpu_check.step(["timeit", "-n1", program], tmp_path / "log", 1) != 0
    assert (tmp_path / "log").read_text().startswith("so far")
