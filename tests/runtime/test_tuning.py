"""The tuning file."""

import codecs
import json
import multiprocessing
import os
import signal
import stat
import threading
from pathlib import Path
from unittest import mock

import pytest

from tests.harness.built import spec_for
from tests.harness.schedules import tiled, vector
from tests.programs.regions import ROWS, product
from torch_mma_backend.errors import MmaError
from torch_mma_backend.ir.sizes import Symbol
from torch_mma_backend.planning.search import rank
from torch_mma_backend.runtime import autotune, files, tuning
from torch_mma_backend.runtime.check import Choice
from torch_mma_backend.strategies.vendor import VENDOR
from torch_mma_backend.tools.cli import main

FORMAT_1 = Path(__file__).with_name("tuning_format_1.json")
KEY = tuning.Key("chip", "3.8.0", "problem")
TIMES = {VENDOR: 2.5, tiled((16, 32, 64)): None}
fork = multiprocessing.get_context("fork")


def test_a_file_of_format_1_opens_whole():
    """Users have such files. Never change this one: add a file for each new format."""
    records = tuning.read(FORMAT_1)
    spec = spec_for(product(16, 4096, 4096, epilogue=("residual",)), "sm_90")
    ((key, times),) = records.items()
    assert key.problem == tuning.migration.problem_name(spec.region, ())
    assert times == {
        VENDOR: 2.0,
        tiled((16, 32, 256), 4, 5, "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32"): 1.0,
        tiled((16, 64, 128), split_k=4, swap=True, dependent_launch=True): None,
    }


@pytest.mark.parametrize(
    "save", [lambda text: codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode(), lambda text: text.encode("utf-16")]
)
def test_a_file_that_an_editor_saved_reads_the_same(save, tmp_path):
    (tmp_path / "saved.json").write_bytes(save(FORMAT_1.read_text()))
    assert tuning.read(tmp_path / "saved.json") == tuning.read(FORMAT_1)


def test_whole_numbers_written_with_a_point_are_read_as_integers(tmp_path):
    (tmp_path / "saved.json").write_text(json.dumps(json.loads(FORMAT_1.read_text(), parse_int=float)))
    (saved,), (clean,) = (tuning.read(path).values() for path in (tmp_path / "saved.json", FORMAT_1))
    assert saved == clean
    assert list(map(repr, saved)) == list(map(repr, clean))  # 16.0 equals 16, but is no tile size in Triton


def test_keys_tell_problems_apart_and_ignore_the_names_of_symbols():
    def key(*shape, target="sm_90", **details):
        spec = spec_for(product(*shape, **details), target)
        return tuning.key_of(spec, spec.plan.variants[0])

    assert key(ROWS, 64, 64) == key(Symbol("s77"), 64, 64)
    keys = [key(8, 64, 64), key(9, 64, 64), key(8, 64, 64, layout="nn"), key(8, 64, 64, epilogue=("gelu",))]
    assert len({*keys, key(8, 64, 64, target="sm_80"), key(8, 64, 64, weights=2)}) == 6


def test_a_stored_schedule_that_is_not_a_candidate_is_never_run():
    spec = spec_for(product(16, 256, 256), "sm_90", tuned=True)
    (variant,) = spec.plan.variants
    tuning.store().put(tuning.key_of(spec, variant), {vector((1, 4, 64)): 0.1})
    assert autotune.decide(spec, variant, Choice(variant.schedule), (), None).schedule == variant.schedule


@pytest.mark.parametrize(
    ("text", "why"),
    [
        ("", "damaged"),
        (FORMAT_1.read_text()[:-30], "damaged"),
        ("[1]", "damaged"),
        (FORMAT_1.read_text().replace("2.0", '"fast"'), "not a number"),
        (FORMAT_1.read_text().replace("tiled", "wavy"), "wavy"),
        (FORMAT_1.read_text().replace("2.0", "9" * 400), "not a number"),
        (FORMAT_1.read_text().replace("2.0", "9" * 5000), "damaged"),
        *(
            (FORMAT_1.read_text().replace('bf16.f32"', f'bf16.f32", "{field}": {value}'), f"damaged.*{field}")
            for field, value in [
                ("warps", '"x"'), ("warps", "true"), ("warps", "4.5"), ("warps", "null"), ("warps", "-4"),
                ("kpack", "9" * 400), ("split_k", '{"sum": []}'), ("swap", "1"), ("intrinsic", "3"), ("kind", "null"),
                ("tile", '"abc"'), ("tile", "[16, 16]"), ("tile", '[16, 16, "16"]'), ("accumulator", "[]"),
                ("colour", "1"),
            ]
        ),
        (FORMAT_1.read_text().replace('"chip"', '"method": "guessed", "chip"'), "guessed"),
        (json.dumps({"format": tuning.FORMAT + 1}), "Upgrade"),
    ],
    ids=lambda text: text[-24:],
)  # fmt: skip
def test_a_damaged_or_newer_file_is_reported_and_left_in_place(text, why):
    tuning.default_path().write_text(text)
    with pytest.raises(MmaError, match=why):
        tuning.read(tuning.default_path())
    with pytest.warns(UserWarning, match=why) as warned:
        assert tuning.store().get(KEY) == {}
        tuning.store().put(KEY, TIMES)
    assert len(warned) == 1
    assert tuning.store().get(KEY) == TIMES
    assert tuning.default_path().read_text() == text


def test_a_file_that_cannot_be_written_is_a_warning(tmp_path):
    (tmp_path / "file").touch()
    with pytest.warns(UserWarning, match="last for this process"):
        tuning.TuningFile(tmp_path / "file" / "tuning.json").put(KEY, TIMES)


def add(path, writer):
    for i in range(10):
        tuning.merge_into(path, {tuning.Key("chip", str(writer), str(i)): TIMES})


def die_in_mid_write(path):
    with mock.patch.object(Path, "replace", lambda *paths: os.kill(os.getpid(), signal.SIGKILL)):
        add(path, "killed")


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_processes_lose_none_of_each_others_records_even_if_one_is_killed():
    path = tuning.default_path()
    writers = [
        fork.Process(target=die_in_mid_write, args=(path,)),
        *(fork.Process(target=add, args=(path, i)) for i in range(4)),
    ]
    for step in (fork.Process.start, fork.Process.join):
        for writer in writers:
            step(writer)
    assert [writer.exitcode for writer in writers] == [-signal.SIGKILL, 0, 0, 0, 0]
    assert len(tuning.read(path)) == 40


def test_export_and_import(tmp_path, capsys):
    assert main(["tuning", "export", str(tmp_path / "ship.json")]) == 1
    assert main(["tuning", "import", str(FORMAT_1)]) == main(["tuning", "export", str(tmp_path / "ship.json")]) == 0
    assert tuning.read(tmp_path / "ship.json") == tuning.read(FORMAT_1)
    assert main(["tuning", "show"]) == 0
    assert "16x32x256" in capsys.readouterr().out


@pytest.mark.parametrize("target", ["sm_90", "sm_100", "gfx942"])
def test_every_schedule_that_is_written_can_be_read(target):
    times = {}
    for shape in (1, 512, 4096), (16, 512, 4096), (2048, 2048, 2048):
        spec = spec_for(product(*shape), target)
        times |= {candidate.schedule: 1.5 for candidate in rank(spec.problem(spec.plan.variants[0]))[0]}
    tuning.merge_into(tuning.default_path(), {KEY: times})
    assert tuning.read(tuning.default_path()) == {KEY: times}


def test_a_file_may_have_64_mb_and_no_more():
    path = tuning.default_path()
    path.write_bytes(FORMAT_1.read_bytes().ljust(64 << 20))
    assert tuning.read(path) == tuning.read(FORMAT_1)
    for size in (64 << 20) + 1, 8 << 30:
        os.truncate(path, size)
        with pytest.warns(UserWarning, match="limit of 64 MB"):
            assert tuning.TuningFile(path).get(KEY) == {}


@pytest.mark.parametrize("record", [b"{},", b"[],", b"0,", b'"ab",'])
def test_64_mb_of_empty_records_are_refused_before_they_are_parsed(record):
    path = tuning.default_path()
    path.write_bytes(b'{"format": 2, "records": [' + record * ((63 << 20) // len(record)) + b"{}]}")
    with mock.patch.object(json, "loads") as parsing, pytest.raises(MmaError, match="more values than the limit"):
        tuning.read(path)
    assert not parsing.called


def test_64_mb_of_real_records_are_within_the_limit_on_values():
    for sample in FORMAT_1, FORMAT_1.with_name("tuning_released.json"):
        data = sample.read_bytes()
        assert files._count_values(data) / len(data) * files.MAX_BYTES < files.MAX_VALUES


def test_a_file_never_grows_past_what_can_be_read(monkeypatch):
    tuning.merge_into(path := tuning.default_path(), {KEY: TIMES})
    monkeypatch.setattr(files, "MAX_BYTES", path.stat().st_size)
    with pytest.raises(MmaError, match="would grow larger"):
        tuning.merge_into(path, tuning.read(path) | {tuning.Key("another", "", ""): TIMES})
    assert tuning.read(path) == {KEY: TIMES}


def test_pipes_and_devices(tmp_path, monkeypatch):
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=pipe.write_bytes, args=(FORMAT_1.read_bytes(),), daemon=True).start()
    assert tuning.read(pipe) == tuning.read(FORMAT_1)
    monkeypatch.setattr(files, "_PIPE_SECONDS", 0.05)
    with pytest.raises(MmaError, match="sent nothing"):
        tuning.read(pipe)
    with pytest.raises(MmaError, match="limit of 64 MB"):
        tuning.read(Path("/dev/zero"))
    with pytest.warns(UserWarning, match="must be a regular file"):
        assert tuning.TuningFile(pipe).get(KEY) == {}
    with pytest.raises(MmaError, match="must be a regular file"):
        tuning.merge_into(pipe, {KEY: TIMES})


@pytest.mark.parametrize("mode", [0o600, 0o664, 0o444])
def test_writing_keeps_the_permissions(mode):
    tuning.merge_into(path := tuning.default_path(), {KEY: TIMES})
    path.chmod(mode)
    tuning.merge_into(path, tuning.read(FORMAT_1))
    assert (stat.S_IMODE(path.stat().st_mode), len(tuning.read(path))) == (mode, 2)
