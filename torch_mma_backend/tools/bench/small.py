"""Weights under 15M elements at up to 256 rows, where a launch is short and cuBLAS is far from the roofline."""

from functools import cache

from ..workloads.matmuls import Problem, from_row

ROWS = 1, 8, 32, 128, 256

# The layer, N (one for each sibling), K, and the epilogue.
_LAYERS = (
    ("gpt2.qkv", (2304,), 768, "bias"),
    ("gpt2.up", (3072,), 768, "bias, gelu_tanh"),
    ("gpt2.down", (768,), 3072, "bias, residual add"),
    ("bert-large.o", (1024,), 1024, "bias, residual add"),
    ("qwen2.5-0.5b.qkv", (896, 128, 128), 896, "bias"),
    ("qwen2.5-0.5b.gate_up", (4864, 4864), 896, "swiglu"),
    ("qwen2.5-0.5b.down", (896,), 4864, "residual add"),
    ("llama3.2-1b.qkv", (2048, 512, 512), 2048, "none"),
    ("llama3.2-3b.o", (3072,), 3072, "residual add"),
    ("llama3-8b.k", (1024,), 4096, "none"),
    ("llama3-70b-tp8.qkv", (1280,), 8192, "none"),
    ("deepseek-v3.kv_a", (576,), 7168, "none"),
)


@cache
def small() -> tuple[Problem, ...]:
    return tuple(
        from_row({
            "name": f"{layer}.small.m{rows}", "model": layer.rpartition(".")[0], "phase": "decode", "dtype": "bf16",
            "batch": 1, "M": rows, "N": widths[0] if epilogue == "swiglu" else sum(widths), "K": k,
            "siblings_N": widths, "layout": {"A": "row", "B": "col"}, "param": "B", "epilogue": epilogue,
        })
        for layer, widths, k, epilogue in _LAYERS
        for rows in ROWS
    )  # fmt: skip
