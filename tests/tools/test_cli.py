"""The `torch-mma` command."""

import io
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import torch_mma_backend as mma
from tests.support import GPU
from torch_mma_backend.tools.cli import main

CHECKOUT = Path(__file__).parents[2]


def test_the_version_is_the_changelogs_and_needs_no_torch():
    command = [sys.executable, "-X", "importtime", "-m", "torch_mma_backend", "--version"]
    result = subprocess.run(command, cwd=CHECKOUT, capture_output=True, text=True, check=True)
    assert result.stdout == f"torch-mma {mma.__version__}\n"
    assert not re.search(r" torch$", result.stderr, re.MULTILINE)
    assert re.search(r"^## (\S+)", (CHECKOUT / "CHANGELOG.md").read_text(), re.MULTILINE)[1] == mma.__version__


def test_a_missing_triton_is_one_line(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "triton", None)
    assert main(["targets"]) == 1
    assert "needs Triton" in capsys.readouterr().err


def test_targets(capsys):
    assert main(["targets"]) == main(["targets", "sm_120"]) == 0
    out = capsys.readouterr().out
    assert "gfx1201" in out
    assert "ldmatrix.sync.aligned.m16n16" in out


def test_tables_print_on_an_ascii_terminal(monkeypatch):
    monkeypatch.setattr(sys, "stdout", terminal := io.TextIOWrapper(io.BytesIO(), encoding="ascii"))
    assert main(["targets"]) == 0
    assert b"gfx1201" in terminal.buffer.getvalue()


def test_plan(capsys, tmp_path):
    arguments = ["--target", "GFX942", "--dtype", "bf16", "--json", "--html", str(tmp_path / "report.html")]
    assert main(["plan", "16", "256", "512", *arguments, "--kernels", str(tmp_path / "kernels")]) == 0
    assert json.loads(capsys.readouterr().out)["kernels"][0]["intrinsic"] == "v_mfma_f32_16x16x16_bf16"
    assert len([*tmp_path.glob("*.html"), *tmp_path.glob("kernels/*.py")]) == 2


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("plan 1 1 1 --target sm_91", "Did you mean 'sm_"),
        ("plan 1 1 1 --target sm_90 --dtype halff", "Unknown dtype"),
        ("bench --filter lama3-8b.o.decode.m2", "Did you mean 'llama3-8b.o.decode.m1'"),
        ("bench --resume", "needs --json"),
        ("tuning import missing.json", "missing.json"),
    ],
)
def test_a_mistake_is_one_line(words, message, capsys):
    assert main(words.split()) == 1
    assert message in capsys.readouterr().err


@pytest.mark.slow
def test_explain_needs_only_a_config(capsys, tmp_path, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")  # where a layer's name must still stay on one line
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_key_value_heads": 8, "num_hidden_layers": 2}
    transformers.LlamaConfig(architectures=["LlamaForCausalLM"], **sizes).save_pretrained(tmp_path)
    assert main(["explain", str(tmp_path), "--target", "gfx942", "--length", "1"]) == 0
    out = capsys.readouterr().out
    assert "model.layers.0.mlp.gate_proj" in out
    assert "15 of 15 matmuls are ours, in 9 launches" in out
    assert out.startswith("LlamaForCausalLM: a prefill on gfx942\n")
    assert re.match(r"Against Inductor, it has \d\d% fewer launches", out.partition("\n\n")[2])
    assert out.index("model.layers.*.mlp.{gate_proj") < out.index("v_proj}") < out.index("Kernels, the")


@pytest.mark.slow
def test_run_a_model_from_a_folder(capsys, tmp_path):
    from tests.models.zoo import small

    small("t5").save_pretrained(tmp_path)
    assert main(["run", str(tmp_path)]) == 0
    assert "Largest error against eager in output['logits']" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.skipif(bool(GPU), reason="a GPU's machine may have no network, to build with")
def test_the_demo_runs_from_a_wheel_outside_the_checkout(tmp_path):
    source = tmp_path / "source"
    site = tmp_path / "site"
    shutil.copytree(CHECKOUT, source, ignore=shutil.ignore_patterns(".*", "*.egg-info", "build"))
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", site, source], check=True)
    demo = subprocess.run(
        [site / "bin" / "torch-mma", "demo"],
        env=os.environ | {"PYTHONPATH": str(site)},
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert demo.returncode == 0, demo.stderr
    lines = demo.stdout.splitlines()
    assert lines[0] == "LlamaLayer: a forward pass on gfx942"
    assert lines[3].startswith("Against Inductor, it has")
    assert max(map(len, lines)) <= 100
    assert len(lines) <= 40
    for words in "RMSNorm, gated SiLU", "rotary embedding", "interpreter":
        assert words in demo.stdout
    assert "Matrix instructions in the assembly: v_mfma" in demo.stdout
    assert (site / "torch_mma_backend" / "tools" / "workloads" / "matmuls.json").exists()
    assert (site / f"torch_mma_backend-{mma.__version__}.dist-info").exists()
