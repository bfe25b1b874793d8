"""Files of formats 2 and 3, as users have them: their names for problems hold, and their winners run."""

import json
from dataclasses import replace
from functools import cache
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_leaves

from tests.harness.built import spec_for, traced
from tests.harness.cures import needs, without_cure
from tests.programs.regions import ROWS, product
from tests.runtime.format_2_programs import FP8, PROGRAMS, WINNERS, example
from tests.support import GPU, assert_same, compiled, launches, meta, whole
from torch_mma_backend.ir.operators import OPERATORS, STRUCTURAL
from torch_mma_backend.runtime import tuning
from torch_mma_backend.runtime.admission import settle
from torch_mma_backend.runtime.check import choices
from torch_mma_backend.runtime.clocks import Method
from torch_mma_backend.runtime.tuning.keys import problem_name
from torch_mma_backend.strategies.vendor import VENDOR
from torch_mma_backend.targets.hazards import PING_PONG_READS

FORMAT_2 = Path(__file__).with_name("tuning_format_2.json")
FORMAT_3 = Path(__file__).with_name("tuning_format_3.json")
pytestmark = pytest.mark.skipif(bool(GPU), reason="their records are for the catalogue's chips")
both_formats = pytest.mark.parametrize("path", [FORMAT_2, FORMAT_3], ids=["format 2", "format 3"])


@pytest.fixture(autouse=True)
def with_the_files_triton(monkeypatch):
    monkeypatch.setattr(tuning, "require_triton", lambda: "3.8.0")


def install(path):
    tuning.default_path().write_bytes(path.read_bytes())


@cache
def spec_of(name):
    target, fn, args = example(name, meta)
    return spec_for(traced(fn, *args, target=target), target, interpreted=True, tuned=True, autotune_vendor=True)


def served(name):
    (variant,) = spec_of(name).plan.variants
    return settle(spec_of(name), variant, (), None, {})


def name_of(fn, *args):
    return problem_name(traced(fn, *args), ())


def test_a_problems_name_never_changes():
    region = product(16, 4096, 4096, epilogue=("residual",))
    assert problem_name(region, (("m", 16),)) == "bfloat16 1x16 n=4096 k=4096 m<=16 #c962f64e6224"


def test_a_file_of_format_3_is_written_as_it_was_read(tmp_path):
    tuning.merge_into(tmp_path / "copy.json", tuning.read(FORMAT_3))
    assert json.loads((tmp_path / "copy.json").read_text()) == json.loads(FORMAT_3.read_text())


def test_top_2_and_top_32_have_different_names():
    x = meta(64, 64)
    w = meta(8192, 64)
    assert name_of(lambda x, w: F.linear(x, w).topk(2), x, w) != name_of(lambda x, w: F.linear(x, w).topk(32), x, w)


def test_fp8_has_another_name_with_fast_accumulation():
    def name(is_fast):
        def scaled_mm(x, w, scale):
            return torch._scaled_mm(x, w.T, scale, scale, out_dtype=torch.bfloat16, use_fast_accum=is_fast)

        return name_of(scaled_mm, meta(32, 512, dtype=FP8), meta(128, 512, dtype=FP8), meta(dtype=torch.float32))

    assert name(True) != name(False)


@both_formats
@pytest.mark.parametrize("name", ["vendor", "top-k"])
def test_a_changed_cost_orphans_no_record(name, path):
    install(path)
    spec = spec_of(name)
    (variant,) = spec.plan.variants
    before = tuning.times_for(spec, variant, Method.IN_GRAPH)

    def costlier(table):
        return mock.patch.dict(table, {kind: replace(row, cost=row.cost + 7) for kind, row in table.items()})

    with costlier(OPERATORS), costlier(STRUCTURAL):
        assert tuning.times_for(spec, variant, Method.IN_GRAPH) == before != {}


@pytest.mark.parametrize("is_old", [True, False])
def test_only_an_old_record_serves_the_smaller_ranges_that_had_its_plan(is_old):
    spec = spec_for(product(ROWS, 128256, 4096), "sm_100")
    narrowest, *_, shared, largest = spec.plan.variants
    key = tuning.key_of(spec, largest)
    old_key = replace(key, problem=tuning.migration.problem_name(spec.region, ()))
    times = {VENDOR: 2.0, largest.schedule: 1.0}
    tuning.store().put(old_key if is_old else key, times)
    found = [tuning.times_for(spec, variant, Method.ALONE) for variant in (narrowest, shared, largest)]
    assert found == [{}, times if is_old else {}, times]
    tuning.store().put(replace(tuning.key_of(spec, shared), method=Method.IN_GRAPH), times)
    assert not tuning.times_for(spec, shared, Method.ALONE)


def test_a_file_of_format_2_opens_whole_and_a_write_keeps_every_record():
    install(FORMAT_2)
    old = tuning.read(FORMAT_2)
    assert list(map(len, old.values())) == [len(row["times"]) for row in json.loads(FORMAT_2.read_text())["records"]]
    new = tuning.read(FORMAT_3)
    tuning.merge_into(tuning.default_path(), new)
    assert json.loads(tuning.default_path().read_text())["format"] == 3
    assert tuning.read(tuning.default_path()) == old | new


@pytest.mark.slow
@pytest.mark.compilers(machine_code=False)
@pytest.mark.parametrize("name", PROGRAMS)
def test_each_winner_serves_from_either_format_and_after_a_rewrite(name, tmp_path, monkeypatch):
    tuning.merge_into(rewritten := tmp_path / "rewritten.json", tuning.read(FORMAT_2))
    for path in FORMAT_2, FORMAT_3, rewritten:
        monkeypatch.setenv(tuning.VARIABLE, str(path))
        choice = served(name)
        assert choice.notes[-1].startswith(f"autotuned: {WINNERS[name]} took 1.0 us"), path.name
        assert str(choice.schedule) == WINNERS[name]


@pytest.mark.sampled
@pytest.mark.slow
@pytest.mark.parametrize("name", PROGRAMS)
def test_each_old_winner_compiles_with_no_hazard(name):
    install(FORMAT_2)
    assert str(served(name).schedule) == WINNERS[name]


@pytest.mark.numeric
@pytest.mark.no_twin("it runs what the file says")
@pytest.mark.compilers(machine_code=False, loops="aten")
@pytest.mark.parametrize("name", ["top-k", "separate norm", "split K", "dequantising", "vendor"])
def test_an_old_winner_gives_eagers_numbers(name):
    install(FORMAT_2)
    target, fn, args = example(name, lambda *shape, dtype: whole(*shape, dtype=dtype, low=0, high=1))
    with launches() as kernels:
        got = compiled(fn, target, coverage="auto" if name == "vendor" else "all")(*args)
    assert_same(tree_leaves(got)[0], tree_leaves(fn(*args))[0])  # a top-k's positions have ties
    (choice,) = choices.values()
    assert str(choice.schedule) == WINNERS[name]
    assert [kernel.context.config for kernel in kernels if kernel.context.region.products] == choice.schedule.configs


@needs(PING_PONG_READS)
def test_an_old_winner_with_a_hazard_gives_way_to_the_next_fastest():
    install(FORMAT_2)
    with without_cure("PING_PONG_READS"):
        choice = served("ping-pong")
    assert str(choice.schedule) != WINNERS["ping-pong"]
    assert choice.notes[-1].startswith(f"autotuned: {choice.schedule} took 2.0 us")
    assert tuning.default_path().read_bytes() == FORMAT_2.read_bytes()
