"""What `explain` and `run` take: a prefill, a decode or a training step, of a model from a folder or a Python file."""

import json
from unittest import mock

import pytest
import torch

from tests.support import AMD, launches, regions
from torch_mma_backend.tools.cli import main
from torch_mma_backend.tools.workloads import loading

FILE = """# caf\u00e9
import torch

def build():
    return torch.nn.Sequential(torch.nn.Linear(32, 16), torch.nn.ReLU()), (torch.randn(4, 32),)

def by_keyword():
    return (lambda x, w: x @ w), {"x": torch.randn(4, 32), "w": torch.randn(32, 16)}

def no_inputs():
    return torch.nn.Linear(32, 16)

def sized(width):
    pass
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)  # which also undoes the command's own addition
    (tmp_path / "net.py").write_text(FILE, encoding="utf-8")
    return tmp_path


@pytest.fixture
def llama():
    from tests.models.zoo import small

    small("llama").save_pretrained("llama")
    return "llama"


def explained(capsys, words):
    assert main(["explain", *words.split(), "--target", "sm_80", "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def error_line(capsys, words):
    assert main([*words.split(), "--target", "sm_80"]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    return line


def test_a_function_in_a_file_however_it_was_saved(capsys, folder):
    (folder / "NET 2.PY").write_text(FILE, encoding="utf-8-sig", newline="\r\n")
    assert main(["explain", "NET 2.PY:build", "--target", "sm_80", "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert found == explained(capsys, "net.py:build")
    assert [(entry["m"], entry["fused"], entry["dtype"]) for entry in found["matmuls"]] == [(4, ["relu"], "float32")]
    assert explained(capsys, "net.py:by_keyword --dtype float16")["matmuls"][0]["dtype"] == "float16"


@pytest.mark.numeric
def test_run_a_training_step_from_a_file(capsys):
    with launches() as kernels:
        assert main(["run", "net.py:build", "--step", "train", "--target", AMD]) == 0
    out = capsys.readouterr().out
    assert len(regions(kernels)) >= 2
    assert "(backward)" in out
    assert float(out.rpartition("Largest error against eager")[2].partition(": ")[2].partition(",")[0]) < 1e-4


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("net.py", "Name a function in the file"),
        ("other.py:build", "There is no file other.py"),
        ("net.py:biuld", "Did you mean 'build'?"),
        ("net.py:no_inputs", "must return a model and its inputs"),
        ("net.py:sized", "must take no arguments"),
        ("net.py:build --step decode", "makes a cache for a Transformers model"),
        ("net.py:by_keyword --step train", "requires a gradient"),
        ("wide.py:build", "wide.py can't be imported"),
        ("./missing", "There is no folder ./missing"),
        (".", "has no config.json"),
    ],
)
def test_a_wrong_model_is_one_line(model, message, capsys, folder):
    pytest.importorskip("transformers")
    (folder / "wide.py").write_text(FILE, encoding="utf-16")
    assert message in error_line(capsys, f"explain {model}")


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        ("GatedRepoError", "someone/model is gated"),
        ("RepositoryNotFoundError", "neither a folder nor a model on the Hugging Face Hub"),
        ("LocalEntryNotFoundError", "the Hugging Face Hub didn't provide it"),
    ],
)
def test_the_hubs_refusal_is_one_line(kind, message, capsys):
    pytest.importorskip("transformers")
    from huggingface_hub import errors

    how = {} if kind.startswith("Local") else {"response": mock.Mock(headers={})}
    with mock.patch("transformers.utils.hub.hf_hub_download", side_effect=getattr(errors, kind)("No.\nNo.", **how)):
        assert message in error_line(capsys, "explain someone/model")


def test_a_missing_extra_is_one_line(capsys):
    with mock.patch.dict("sys.modules", transformers=None):
        assert "torch-mma-backend[models]" in error_line(capsys, "run someone/model")


@pytest.mark.slow
def test_a_training_step_has_two_gradients_for_each_matmul(llama, capsys):
    """The loss has no gradient on the meta device, which once lost all that lies behind it."""
    entries = explained(capsys, f"{llama} --step train --length 16")["matmuls"]
    forward, backward = (sum(e["flops"] for e in entries if e["gradient"] == side) for side in (False, True))
    assert backward == 2 * forward > 0
    assert {"lm_head"} < {name for entry in entries if entry["gradient"] for name in entry["modules"]}


@pytest.mark.slow
@pytest.mark.numeric
def test_a_decode_step_is_one_token_that_attends_to_its_cache(llama, capsys):
    found = explained(capsys, f"{llama} --step decode --batch 2 --length 20")
    assert {entry["m"] for entry in found["matmuls"]} == {2}
    assert [(entry["m"], entry["n"]) for entry in found["attention"]] == [(1, 21)]
    assert main(["run", llama, "--step", "decode", "--dtype", "float32", "--target", AMD]) == 0
    assert float(capsys.readouterr().out.rpartition("['logits']: ")[2].partition(",")[0]) < 1e-4


def test_a_decode_step_can_be_repeated(llama):
    model = loading.from_hub(llama, torch.float32, weights=True)
    step = loading.decode_step(model, 2, 5)
    whole = loading.whole_step(model, 2, 6, trains=False)
    for _ in range(2):
        torch.testing.assert_close(step()["output['logits']"], whole()["output['logits']"][:, -1:])
