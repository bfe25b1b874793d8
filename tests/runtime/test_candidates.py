"""`mma.candidate`, and what steps in when a kernel doesn't compile or its machine code is poor."""

import json
import warnings
from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
import triton

import torch_mma_backend as mma
from tests.harness.built import spec_for
from tests.programs.regions import product
from tests.support import (
    AMD,
    NVIDIA,
    assert_same,
    both_vendors,
    check,
    compiled,
    forget_kernels,
    kernel_that_ran,
    launches,
    whole,
)
from torch_mma_backend.compat import compiler
from torch_mma_backend.ir.verify import MalformedIR
from torch_mma_backend.runtime import module
from torch_mma_backend.runtime.check import choices, compile_and_check, ranked_schedules
from torch_mma_backend.testing import autotuning

pytestmark = pytest.mark.numeric


@pytest.fixture(autouse=True)
def nothing_is_loaded():
    forget_kernels()
    yield
    forget_kernels()


def layer(x, w, b):
    return F.linear(x, w, b).relu()


def arguments():
    return whole(24, 64, dtype=torch.float16), whole(48, 64, dtype=torch.float16), whole(48, dtype=torch.float16)


@contextmanager
def failing(when, error=RuntimeError):
    """Triton fails on the kernels for which `when(source)` holds."""
    original = triton.compile

    def compile_(source, **options):
        if source.name.startswith("mma_") and when(source):
            raise error("PassManager::run failed")
        return original(source, **options)

    with mock.patch.object(triton, "compile", compile_), warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        yield
    assert len([warning for warning in seen if "could not be compiled" in str(warning.message)]) == 1


@both_vendors
def test_each_rank_runs_another_kernel_and_the_last_serves_all_above(target):
    sources = []
    for rank in 0, 1, 2, 99, "100":
        torch.compiler.reset()
        (kernel,) = check(layer, *arguments(), target=target, exact=True, candidate=rank)
        sources.append((kernel.source, str(kernel.options)))
    assert len(set(sources[:3])) == 3
    assert sources[3] == sources[4]


@pytest.mark.parametrize("value", [-1, 1.5, True, "best", "9" * 5000])
def test_a_bad_candidate_is_an_error(value):
    with pytest.raises(mma.OptionError, match="auto, vendor, or a rank"):
        mma.plan(8, 8, 8, torch.float16, "sm_90", {"mma.candidate": value})


@pytest.mark.parametrize("error", [RuntimeError, AssertionError, IndexError, MemoryError])
def test_the_next_candidate_steps_in(error):
    names = []
    with failing(lambda source: (names.append(source.name), source.name == names[0])[1], error):
        (kernel,) = check(layer, *arguments(), exact=True)
    assert kernel.name != names[0]
    assert "PassManager::run failed" in kernel_that_ran()["notes"][0]


@pytest.mark.parametrize("error", [MalformedIR("A kernel reads acc as f32"), KeyError("k"), NotImplementedError()])
@pytest.mark.parametrize("survivor", ["the next", "vendor", None])
def test_a_failure_of_our_own_code_generation_is_a_failed_candidate(error, survivor):
    """The passes try the planned kernels first, so this is what a graph from Inductor's cache would meet."""
    generate = module.generate
    seen = []
    run = compiled(layer, coverage="auto")
    args = arguments()
    run(*args)
    forget_kernels()

    def faulty(region, plan, target):
        seen.append(schedule := plan.variants[0].schedule)
        if not (schedule != seen[0] if survivor == "the next" else schedule.kind == survivor):
            raise error
        return generate(region, plan, target)

    with mock.patch.object(module, "generate", faulty):
        with autotuning(), pytest.warns(UserWarning, match=f"could not be compiled.*{type(error).__name__}") as said:
            assert_same(run(*args), layer(*args), exact=True)
        assert type(error).__name__ in json.dumps(mma.what_ran().to_dict())
    (choice,) = choices.values()
    assert len([warning for warning in said if "mma" in str(warning.message)]) == 1
    assert (choice.schedule.kind, choice.by_reference) == (
        "tiled" if survivor == "the next" else "vendor",
        not survivor,
    )


def test_one_range_that_cannot_be_generated_leaves_the_others_their_kernels():
    generate = module.generate
    run = compiled(layer, dynamic=True)
    args = arguments()
    run(*args)
    forget_kernels()

    def faulty(region, plan, target):
        if len(plan.variants) > 1:
            raise MalformedIR("One of them")
        return generate(region, plan, target)

    with mock.patch.object(module, "generate", faulty):
        assert_same(run(*args), layer(*args), exact=True)
        assert kernel_that_ran()["kind"] == "tiled"


def test_then_the_vendor():
    with failing(lambda source: "vendor" not in source.name):
        assert check(layer, *arguments(), exact=True) == []
    assert kernel_that_ran()["kind"] == "vendor"


def test_and_with_no_kernel_at_all_torch_itself(tmp_path):
    def two_layers(x, w, b):
        return (layer(x, w, b) @ w).clamp(max=9)

    args = arguments()
    with failing(lambda source: True), launches() as kernels:
        assert_same(compiled(two_layers)(*args), two_layers(*args), exact=True)
    assert not kernels
    assert "own operators" in str(mma.what_ran())
    assert mma.what_ran().save_kernels(tmp_path) == []


def test_a_later_call_whose_own_machine_code_fails_steps_down_too():
    x, w, b = arguments()
    run = compiled(lambda x, w, b, rows: layer(x[:rows], w, b), AMD, dynamic=True)
    run(x, w, b, 20)
    with failing(lambda source: "vendor" not in source.name):
        odd = whole(24, 67, dtype=x.dtype), whole(48, 67, dtype=x.dtype), b
        assert_same(run(*odd, 20), layer(odd[0][:20], *odd[1:]), exact=True)
    assert kernel_that_ran()["kind"] == "vendor"


@pytest.mark.parametrize(
    ("flaw", "words"),
    [
        ({"spills": 7}, "spills 7 registers"),
        ({"assembler_notes": ("(C7515) wgmma.mma_async instructions are serialized",)}, "serialises its wgmma (C7515)"),
        ({"shared_bytes": 200_000}, "occupancy is 1"),
    ],
)
def test_poor_machine_code_counts_against_a_candidate(flaw, words):
    spec = spec_for(product(64, 65536, 128), "sm_90")
    (variant,) = spec.plan.variants
    original = compiler.inspect_kernel
    calls = []

    def inspect(kernel):
        calls.append(kernel)
        return replace(original(kernel), **flaw) if len(calls) == 1 else original(kernel)

    with mock.patch.object(compiler, "inspect_kernel", inspect):
        choice = compile_and_check(spec, variant)
    assert choice.schedule in ranked_schedules(spec, variant)[1:]
    assert words in choice.notes[0]
    assert not choice.failures


def test_the_interpreter_runs_what_was_compiled():
    with mock.patch.object(triton, "compile", wraps=triton.compile) as compiling:
        (kernel,) = check(layer, *arguments(), target=NVIDIA)
    assert kernel.name in {call.args[0].name for call in compiling.call_args_list}
