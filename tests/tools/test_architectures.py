"""`explain` on the configs that Transformers gives current architectures, with only their later layers left out."""

import re

import pytest

from tests.support import GPU, slow_or_full
from torch_mma_backend.tools.cli import main
from torch_mma_backend.tools.report.entry import Entry

transformers = pytest.importorskip("transformers")
pytestmark = [pytest.mark.skipif(bool(GPU), reason="it stands in for a GPU"), pytest.mark.compilers(machine_code=False)]

# The layers that it takes to meet each kind: with a sliding window and without, or dense and with experts.
LAYERS = {
    "llama": 1, "qwen3": 1, "qwen3_moe": 1, "mistral": 1, "mixtral": 1, "gemma2": 2, "gemma3": 1, "gpt_oss": 2,
    "phi3": 1, "deepseek_v3": 4,
}  # fmt: skip
STEPS = {"prefill": "a prefill", "decode": "a decode step", "train": "a training step"}
IN_CI = [("gemma3", "decode")]


def saved(folder, kind, **changes):
    config = transformers.AutoConfig.for_model(kind, **changes)
    config.architectures = [transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)].__name__]
    config.save_pretrained(folder)
    return config


def changes(screen):
    """Ours beside Inductor's, in percent, for each figure."""
    rows = re.findall(r"^(Launches|Bytes moved|Peak memory)  .*  (\S+%|.*same)$", screen, re.MULTILINE)
    return {name: 0 if change.endswith("same") else float(change[:-1]) for name, change in rows}


@pytest.mark.parametrize(
    ("kind", "step"),
    [pytest.param(kind, step, marks=slow_or_full((kind, step) in IN_CI)) for kind in LAYERS for step in STEPS],
)
def test_explain(kind, step, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(Entry, "kernels", [])  # their machine code has tests of its own
    config = saved(tmp_path, kind)
    # A decode step lies past every sliding window.
    length = min(config.get_text_config().max_position_embeddings, 4224) - 1 if step == "decode" else 256
    words = f"--target sm_90 --step {step} --length {length} --layers {LAYERS[kind]} --brief"
    assert main(["explain", str(tmp_path), *words.split()]) == 0
    screen = capsys.readouterr().out
    lines = screen.splitlines()
    assert lines[0] == f"{config.architectures[0]}: {STEPS[step]} on sm_90"
    assert max(map(len, lines)) <= 100
    assert len(lines) <= 50
    assert "graph breaks" not in screen
    assert not re.search(r"\b(neg|rsqrt|pow|erf|convert_element_type)\b", screen)
    assert len(changes(screen)) == 3
    if step != "train":
        assert changes(screen)["Launches"] < 0
        assert re.search("SiLU|GELU", screen)
    if (kind, step) == ("qwen3_moe", "decode"):
        assert changes(screen)["Bytes moved"] > -20, "idle experts are idle under Inductor too"
