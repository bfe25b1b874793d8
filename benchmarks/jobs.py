"""Launches, bytes and peak memory of Transformers' own steps on an H100, beside Inductor's. Needs no GPU or download.

`python -m benchmarks.jobs [PART OF A NAME ...]` prints a row for each job. Its step is that of `torch-mma explain`.
"""

import sys
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
import transformers

from torch_mma_backend.tools.report.comparison import count_step
from torch_mma_backend.tools.workloads.steps import Job, step_of
from torch_mma_backend.tools.workloads.training import with_tf32

_EIGHT_B = {"hidden_size": 4096, "num_attention_heads": 32, "num_key_value_heads": 8}
_GEMMA = {"num_attention_heads": 16, "num_key_value_heads": 8}
_LLAMA = {"vocab_size": 128256, "num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 8192}
# Each model's type, and the sizes in which it differs from that type's default config.
MODELS: dict[str, tuple[str, dict[str, Any]]] = {
    "Llama 8B": ("llama", _LLAMA | {"intermediate_size": 14336}),
    "Llama 1B": ("llama", _LLAMA | {"hidden_size": 2048, "intermediate_size": 8192, "tie_word_embeddings": True}),
    "Qwen3-8B": ("qwen3", _EIGHT_B | {"intermediate_size": 12288}),
    "Gemma 2 9B": ("gemma2", _GEMMA | {"hidden_size": 3584, "intermediate_size": 14336}),
    "Gemma 3 12B": ("gemma3_text", _GEMMA | {"hidden_size": 3840, "intermediate_size": 15360, "sliding_window": 1024}),
    "Qwen3-30B-A3B": ("qwen3_moe", {"num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128}),
    "gpt-oss-20b": ("gpt_oss", {"num_local_experts": 32}),
    "DeepSeek-V3": ("deepseek_v3", {"first_k_dense_replace": 0}),
}


@dataclass(frozen=True)
class Row:
    model: str
    job: Job
    attention: str = ""  # which of a model's two kinds of layer is counted: "sliding" or "full"

    @property
    def name(self) -> str:
        job = self.job
        sizes = f"{job.batch} x {job.length + (job.kind == 'decode'):,}"
        parts = job.kind, self.model, self.attention, sizes, "loss_only" * job.loss_only
        return ", ".join(filter(None, parts))


_DECODE = Job("decode", 16, 4095)
ROWS = (
    Row("Llama 8B", Job("decode", 1, 511)),
    Row("Llama 8B", _DECODE),
    Row("Qwen3-8B", _DECODE),
    Row("Gemma 3 12B", _DECODE, "sliding"),
    Row("Qwen3-30B-A3B", Job("decode", 1, 511)),
    Row("gpt-oss-20b", _DECODE, "sliding"),
    Row("gpt-oss-20b", _DECODE, "full"),
    Row("DeepSeek-V3", Job("decode", 16, 511)),
    Row("Llama 8B", Job("prefill", 4, 512)),
    Row("Gemma 2 9B", Job("prefill", 1, 4096), "full"),
    Row("gpt-oss-20b", Job("prefill", 1, 4096), "full"),
    Row("Llama 1B", Job("train", 8, 2048, torch.bfloat16, tf32=True)),
    Row("Llama 1B", Job("train", 8, 2048, torch.bfloat16, loss_only=True, tf32=True)),
)


def config_of(model: str, layers: int) -> Any:
    kind, sizes = MODELS[model]
    return transformers.AutoConfig.for_model(kind, num_hidden_layers=layers, **sizes)


@cache
def count(name: str, job: Job, layers: int) -> list[tuple[int, int]]:
    """Returns ours and Inductor's launches, bytes and peak memory, for so many of the model's first layers."""
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config_of(name, layers), dtype=torch.bfloat16).eval()
    step, _ = step_of(model, None, job, "meta")
    with with_tf32() if job.tf32 else nullcontext():
        return [(figure.ours, figure.theirs) for figure in count_step(step, {"mma.target": "sm_90"}).figures]


def figures(row: Row) -> list[tuple[int, int]]:
    """A training step is counted whole, with one layer.

    Otherwise launches and bytes are what the next layer of the row's kind adds after the first, and the peak is that of
    the first two layers.
    """
    if row.job.kind == "train":
        return count(row.model, row.job, 1)
    before = config_of(row.model, 8).layer_types.index(f"{row.attention}_attention", 1) if row.attention else 1
    without, within = (count(row.model, row.job, layers)[:2] for layers in (before, before + 1))
    added = [(more[0] - less[0], more[1] - less[1]) for less, more in zip(without, within, strict=True)]
    return [*added, count(row.model, row.job, 2)[2]]


def cells(row: Row) -> list[str]:
    launches, *amounts = figures(row)
    return [*map(str, launches), *(f"{size / 1e6:,.{int(size < 1e7)}f}" for pair in amounts for size in pair)]


if __name__ == "__main__":
    print(
        "| Job | Our launches | Inductor's | Our MB | Inductor's | Our peak MB | Inductor's |",
        "|---" * 7 + "|",
        sep="\n",
    )
    for row in ROWS:
        if any(part.lower() in row.name.lower() for part in sys.argv[1:] or [""]):
            print("| " + " | ".join([row.name, *cells(row)]) + " |", flush=True)
