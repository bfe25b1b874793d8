"""`torch-mma gpu-check`: what its cases reach, what its oracle notices, and what a crash loses."""

import json
import os
import signal
import time
from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch

from tests.chains.programs import at_any_size
from tests.support import GPU, NVIDIA, findings, runnable
from torch_mma_backend.ir.plan import Kind
from torch_mma_backend.planning.vendor import vendor_path
from torch_mma_backend.targets import lookup
from torch_mma_backend.tools.cli import main
from torch_mma_backend.tools.commands import gpu_check
from torch_mma_backend.tools.gpu_check.case import Call, Case
from torch_mma_backend.tools.gpu_check.cases import CASES, LINEAR
from torch_mma_backend.tools.gpu_check.judge import judge, options_of, relative_error, torch_settings
from torch_mma_backend.tools.gpu_check.workers import Setup, jobs_of, run_jobs
from torch_mma_backend.tools.trial import Trial

SLOW, FULL, SEAM = pytest.mark.slow, pytest.mark.full, pytest.mark.seam
QUICK = {"int4-weights.prefill", "mxfp4", "experts.gathered-and-gated"}
SMALL = Case("small", LINEAR, (8, 32, 32), candidates=("auto",))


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
    call = case.calls(target, "meta")[0]
    with torch_settings(case):
        found = findings(call.function, *call.tensors, target="sm_90", inductor=options_of(case, "auto", target))
    assert found
    reached = set()
    for each in found:
        assert each.claimed, each.reason
        schedule = each.spec.plan.variants[0].schedule
        traits = {
            "wgmma": (schedule.intrinsic or "").startswith("wgmma"),
            "tma": schedule.kind is Kind.PERSISTENT,
            "split-k": schedule.split_k > 1,
            "swap": schedule.swap,
            "gemv": schedule.kind is Kind.GEMV,
            "chained": schedule.kind is Kind.CHAINED,
        }
        reached |= {trait for trait in traits if traits[trait]}
        if "vendor" in case.candidates and case.name != "mxfp8":  # which is the vendor's only where MX is native
            assert not isinstance(path := vendor_path(each.spec.region, target), str), path
    assert reached >= set(case.reaches.split())


def runs():
    """CI takes each case once, by turns on either vendor and under each of its candidates."""
    for i, case in enumerate(CASES):
        for target in runnable("sm_90", "gfx942"):
            for candidate in case.candidates:
                sampled = (target, candidate) == (("sm_90", "gfx942")[i % 2], case.candidates[i % len(case.candidates)])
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
    a, b = torch.randn(64, 4096, dtype=torch.float64), torch.randn(4096, 64, dtype=torch.float64)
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
        return replace(LINEAR(*sizes), exact=lambda x, w, b: x @ w.T)

    def no_matmul(draw, *sizes):
        return Call(lambda x: x.view(-1), (draw.normal(4, 4),))

    verdicts = [judge(replace(SMALL, recipe=each), 0, lookup(NVIDIA), bool(GPU)) for each in (other_oracle, no_matmul)]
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
        ("auto", "passed"),
        ("vendor", "passed"),
        (1, "passed"),
    ]
    assert rows[1]["reached"] == ["vendor"]
    assert "3 passed" in capsys.readouterr().out


def test_an_unknown_case_is_named(tmp_path, capsys):
    assert main(["gpu-check", "--target", NVIDIA, "--filter", "mxfp5", "--out", str(tmp_path)]) == 1
    assert "Did you mean 'mxfp" in capsys.readouterr().err


@pytest.mark.parametrize("in_checkout", [True, False])
def test_on_a_gpu_the_cases_come_first_then_the_tests_then_a_benchmark(in_checkout, monkeypatch, tmp_path, capsys):
    steps = []
    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    monkeypatch.setattr("torch.cuda.get_device_properties", lambda: type("Device", (), {"total_memory": 80 << 30}))
    monkeypatch.setattr(Trial, "choose", lambda name: Trial(lookup("sm_90"), True, False))
    monkeypatch.setattr(gpu_check, "cases", lambda *args: steps.append((["cases"], args[-1])) or 0)
    monkeypatch.setattr(gpu_check, "step", lambda module, log, seconds: steps.append((module, seconds)) or 0)
    if not in_checkout:
        monkeypatch.setattr(gpu_check, "_CHECKOUT", tmp_path)
    assert main(["gpu-check", "--out", str(tmp_path)]) == 0
    first, *tests, (bench, _) = steps
    assert first == (["cases"], 225)
    assert [module[0] for module, _ in tests] == (["pytest"] if in_checkout else [])
    monkeypatch.undo()
    assert main([*bench[1:], "--list"]) == 0
    assert "llama3-8b.down.w_int4.m16" in capsys.readouterr().out


def test_a_step_that_is_cut_short_keeps_its_log(tmp_path):
    program = "print('so far'); import time; time.sleep(60)"
    assert gpu_check.step(["timeit", "-n1", program], tmp_path / "log", 1) != 0
    assert (tmp_path / "log").read_text().startswith("so far")
