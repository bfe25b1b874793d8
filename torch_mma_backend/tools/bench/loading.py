"""The benchmark's `loading` suite: the most memory that `mma.load_quantised` holds, beside the checkpoint's size.

It needs no GPU. Each checkpoint has random tensors, and is loaded in a new process.
"""

import json
import multiprocessing
import re
import tempfile
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import torch

from ...errors import unknown
from ...models.checkpoints import load_quantised, model_class, read_config
from ...models.checkpoints.folder import require_transformers
from ...models.checkpoints.methods import Layer, Settings, method_of
from ...runtime.files import replace_whole
from ..text import plain_table
from ..workloads.formats import RandomLayer
from ..workloads.program import Draw

MOST = 1.3  # times the checkpoint's size

_SMOLLM2 = {
    "model_type": "llama", "hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30,
    "num_attention_heads": 9, "num_key_value_heads": 3, "vocab_size": 49152, "tie_word_embeddings": True,
}  # fmt: skip
_EXPERTS = {
    "model_type": "qwen3_moe", "hidden_size": 1024, "moe_intermediate_size": 512, "num_hidden_layers": 4,
    "num_attention_heads": 8, "num_key_value_heads": 2, "vocab_size": 4096, "num_experts": 32,
}  # fmt: skip
_MODELS = {"smollm2-135m": _SMOLLM2, "experts": _EXPERTS}


def _compressed(**weights: Any) -> dict[str, Any]:
    group = {"targets": ["Linear"], "weights": {"num_bits": 4, **weights}}
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}}


_METHODS = {
    "gptq": {"quant_method": "gptq", "bits": 4, "group_size": 64},
    "gptq-act-order": {"quant_method": "gptq", "bits": 4, "group_size": 64, "desc_act": True},
    "awq": {"quant_method": "awq", "bits": 4, "group_size": 64},
    "compressed-tensors": _compressed(group_size=64),
    "nf4": {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"},
    "nvfp4": _compressed(type="float", group_size=16),
    "mxfp4": _compressed(type="float", group_size=32),
    "fp8": {"quant_method": "fp8"},
}
_CONFIGS = {
    f"{model}.load.{method}": sizes | {"dtype": "bfloat16", "quantization_config": settings}
    for model, sizes in _MODELS.items()
    for method, settings in _METHODS.items()
}


def select(patterns: Sequence[str]) -> list[str]:
    names = [name for name in _CONFIGS if any(fnmatchcase(name, f"*{pattern.lower()}*") for pattern in patterns)]
    if not names:
        raise unknown("problem", patterns[0], _CONFIGS, listed=False)
    return names


def run(names: Sequence[str], file: Path | None = None) -> int:
    """Prints the table. The status is 1 if a peak passes the limit."""
    require_transformers()
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__, "transformers.modeling_utils"])
    rows: list[dict[str, Any]] = []
    # Memory that a process has freed would hide a later peak, so each task has a process of its own.
    with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        for name in names:
            with tempfile.TemporaryDirectory() as folder:
                size = pool.submit(_write, Path(folder), _CONFIGS[name]).result()
                rows.append({"name": name, "checkpoint_bytes": size, "peak_bytes": pool.submit(_peak, folder).result()})
    if file:
        replace_whole(file, json.dumps({"problems": rows}, indent=1) + "\n", "The benchmark's file")
    ratios = [row["peak_bytes"] / row["checkpoint_bytes"] for row in rows]
    cells = [
        {
            "Problem": row["name"],
            "Checkpoint, MB": f"{row['checkpoint_bytes'] / 1e6:.0f}",
            "Peak, MB": f"{row['peak_bytes'] / 1e6:.0f}",
            "Ratio": f"{ratio:.2f}",
        }
        for row, ratio in zip(rows, ratios, strict=True)
    ]
    print(plain_table(f"Resident memory while loading, above the process's own (the limit is {MOST})", cells))
    return int(max(ratios) >= MOST)


def _write(folder: Path, values: dict[str, Any]) -> int:
    """Writes a checkpoint whose experts are stored apart, and returns its size."""
    from safetensors.torch import save_file

    (folder / "config.json").write_text(json.dumps(values))
    config = read_config(folder)
    with torch.device("meta"):
        model = model_class(config)(config)
    shapes: dict[str, Any] = {}
    for name, parameter in model.named_parameters():
        module, _, own = name.rpartition(".")
        parts = ("gate_proj", "up_proj") if own == "gate_up_proj" else (own,)
        if parameter.dim() == 3:
            experts, n, k = parameter.shape
            shapes |= {f"{module}.{i}.{part}.weight": (n // len(parts), k) for i in range(experts) for part in parts}
        else:
            shapes[name] = parameter.shape
    method = method_of(Settings(values["quantization_config"], "config.json"))
    draw = Draw("cpu")
    tensors = {name: draw.normal(*shape) for name, shape in shapes.items() if not name.endswith("_proj.weight")}
    for name in shapes.keys() - tensors.keys():
        layer = Layer(name, name, *shapes[name])
        layout = method.scheme(layer).format
        names = [layer.name(stored.name) for stored in layout.stored(layer.n, layer.k).values()]
        tensors |= zip(names, RandomLayer(layout).random(draw, layer.n, layer.k), strict=False)
        if layout.label == "nf4":
            state = json.dumps({"shape": [layer.n, layer.k], "blocksize": 64}).encode()
            tensors[f"{name}.quant_state.bitsandbytes__nf4"] = torch.tensor(list(state), dtype=torch.uint8)
    save_file(tensors, folder / "model.safetensors")
    return (folder / "model.safetensors").stat().st_size


def _peak(folder: str) -> int:
    load_quantised(folder, device="meta")  # imports the model's code, which is part of the process's own memory
    own = _status("VmRSS")
    load_quantised(folder)
    return _status("VmHWM") - own


def _status(field: str) -> int:
    """Returns one of the sizes that Linux keeps for this process, in bytes."""
    (kilobytes,) = re.findall(rf"^{field}:\s*(\d+) kB", Path("/proc/self/status").read_text(), re.MULTILINE)
    return 1024 * int(kilobytes)
