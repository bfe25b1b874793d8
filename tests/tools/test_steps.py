"""What `explain` and `run` take: a prefill, a decode or a training step, of a model from a folder or a Python file."""

import json
import re
from unittest import mock

import pytest
import torch

import torch_mma_backend as mma
from tests.support import AMD, launches, meta, regions
from torch_mma_backend.compat.dispatch import named_tensors
from torch_mma_backend.tools.cli import main
from torch_mma_backend.tools.workloads import loading, steps

FILE = """# caf\u00e9
import torch

def build():
    return torch.nn.Sequential(torch.nn.Linear(32, 16), torch.nn.ReLU()), (torch.randn(4, 32),)

def by_keyword():
    return (lambda x, w: x @ w), {"x": torch.randn(4, 32), "w": torch.randn(32, 16)}

def no_inputs():
    return torch.nn.Linear(32, 16)

def branching():
    return (lambda x: x @ x if x.sum() > 0 else x), (torch.randn(4, 4),)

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
        ("net.py:build --loss-only", "needs --step train"),
        ("net.py:build --layers 1", "needs a Transformers model"),
        ("net.py:branching", "depends on its tensors' values, which net.py reads in line 14"),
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
@pytest.mark.full
@pytest.mark.compilers(machine_code=False)
def test_run_keeps_a_checkpoints_weights_packed(capsys, folder):
    from tests.models.checkpoints.writers import write
    from tests.models.zoo import small

    write(small("llama", hidden_size=128, intermediate_size=128, head_dim=32).cpu(), folder / "packed", "gptq")
    assert main(["run", "packed", "--target", AMD, "--brief"]) == 0
    out = capsys.readouterr().out
    assert "dequantisation" in out
    assert float(out.rpartition("['logits']: ")[2].partition(",")[0]) < 5e-3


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
    rows = 2  # the heads of a group
    assert [(entry["m"], entry["n"], entry["claimed"]) for entry in found["attention"]] == [(rows, 21, True)]
    assert main(["run", llama, "--step", "decode", "--dtype", "float32", "--target", AMD]) == 0
    assert float(capsys.readouterr().out.rpartition("['logits']: ")[2].partition(",")[0]) < 1e-4


@pytest.mark.parametrize("kind", ["llama", "gemma3_text"])
def test_a_decode_step_can_be_repeated_also_past_a_sliding_window(kind):
    from tests.models.zoo import small

    model = small(kind, **({"sliding_window": 4} if kind != "llama" else {}))
    step = steps.decode_step(model, 2, 5)
    want = steps.whole_step(model, 2, 6, trains=False)()["output['logits']"][:, -1:]
    for same in step, step, steps.prefill_step(model, 2, 6):
        torch.testing.assert_close(same.results()["output['logits']"], want)


@pytest.mark.parametrize("kind", ["llama", "gemma3_text"])
def test_a_step_has_the_inputs_that_generate_gives_the_model(kind):
    from tests.models.zoo import small

    def layouts(inputs):
        return {name: (x.shape, x.dtype) for name, x in named_tensors(dict(inputs), "").items()}

    model = small(kind, **({"sliding_window": 4} if kind != "llama" else {}))
    prompts = steps.example_inputs(model, 2, 5)["input_ids"]
    mask = torch.ones_like(prompts)
    mask[0, 0] = 0
    calls = []
    model.register_forward_pre_hook(lambda module, args, kwargs: calls.append(layouts(kwargs)), with_kwargs=True)
    how = {"attention_mask": mask, "use_cache": True, "eos_token_id": None, "disable_compile": True}
    model.generate(prompts, max_new_tokens=1, **how)
    model.generate(prompts, max_new_tokens=2, cache_implementation="static", **how)
    prefill, _, decode = calls
    assert layouts(steps.prefill_step(model, 2, 5).kwargs) == prefill
    assert layouts(steps.decode_step(model, 2, 5).kwargs) == decode


@pytest.mark.slow
@pytest.mark.full
@pytest.mark.compilers(machine_code=False)
def test_trainers_step_holds_its_logits_unless_it_is_asked_not_to(capsys):
    from tests.models.zoo import small

    config = small("llama").config
    config.vocab_size = 150_000
    config.max_position_embeddings = 32768
    config.architectures = ["LlamaForCausalLM"]
    config.save_pretrained("wide")
    peaks = []
    for flags in [], ["--loss-only"]:
        words = "explain wide --step train --length 32768 --autocast --target sm_90 --brief"
        assert main([*words.split(), *flags]) == 0
        screen = capsys.readouterr().out
        assert "In float32" in screen
        peaks.append(float(re.search(r"Peak memory +([\d.]+) GB", screen)[1]))
    logits = 32768 * 150_000 / 1e9
    assert peaks[0] > 4 * logits
    assert peaks[1] < logits


@pytest.mark.slow
@pytest.mark.compilers(machine_code=False)
def test_a_decode_step_under_autocast_and_its_page(llama, capsys, folder):
    found = explained(capsys, f"{llama} --step decode --autocast float16 --html page.html")
    assert (found["model"], found["step"]) == ("LlamaForCausalLM", "a decode step")
    assert {entry["dtype"] for entry in found["matmuls"] if entry["claimed"]} == {"float16"}
    assert "model.layers.0.mlp.down_proj" in {name for entry in found["matmuls"] for name in entry["modules"]}
    page = (folder / "page.html").read_text()
    assert "<h1>LlamaForCausalLM: a decode step on sm_80</h1>" in page
    assert "From llama. In float32, on a random batch of 1, with 1 token after 128 tokens, under autocast" in page


@pytest.mark.slow
@pytest.mark.compilers(machine_code=False)
def test_compare_on_a_meta_model_with_its_default_cache(llama):
    model = loading.from_hub(llama, torch.bfloat16, weights=False)
    found = mma.compare(model, meta(1, 16, dtype=torch.int64), use_cache=True, target="sm_90").to_dict()
    assert 0 < found["mma"]["launches"] < found["inductor"]["launches"]
