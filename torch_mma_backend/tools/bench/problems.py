"""The benchmark's suites: each problem's program and sizes, its FLOPs and bytes, and what is timed beside it."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from importlib import resources
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode

from ...errors import unknown
from .. import workloads
from ..workloads import attention, layers, quantised, reductions
from ..workloads import other_models as others
from ..workloads.decoders import LLAMA_1B, LLAMA_8B, SMOLLM2, Decoder
from ..workloads.formats import FORMATS
from ..workloads.matmuls import Row, matmul, widths
from ..workloads.program import Draw, Function, Program, Recipe

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
READS_A_CACHE = "decode attention"  # the phase that is held to a copy's bandwidth at any size
_INT_MM_ROWS = 32  # cuBLAS's int8 product refuses 16 rows or fewer

aten = torch.ops.aten


@dataclass(frozen=True)
class Rival:
    """Another way to do a problem's work, which is timed beside it. `prepare` converts the problem's tensors."""

    function: Function
    prepare: Callable[..., tuple[Any, ...]] = lambda *tensors: tensors


@dataclass(frozen=True, eq=False)
class Problem:
    name: str
    phase: str
    recipe: Callable[..., Program]
    sizes: tuple[Any, ...]  # what the recipe takes after its `Draw`
    flops: int
    weight_bytes: int  # those that one call reads
    traffic: int  # the bytes of the operands, and of one result
    dtype: torch.dtype = torch.bfloat16
    rivals: Mapping[str, Rival] = field(default_factory=dict)

    def program(self, device: str) -> Program:
        """Draws fresh inputs. The device may be "meta"."""
        return self.recipe(Draw(device, self.dtype), *self.sizes)


def from_row(row: Row) -> Problem:
    """Makes the problem of one row of matmuls.json."""
    batch, m, k = (row[key] for key in ("batch", "M", "K"))
    n = sum(widths(row))
    dtype = _DTYPES[row["dtype"]]
    rows = m if row.get("op") == "_grouped_mm" else batch * m
    elements = {"A": rows * k, "B": k * n * (1 if "batch_stride=0" in row["layout"]["B"] else batch)}
    weight_bytes = elements.get(row["param"], 0) * dtype.itemsize
    traffic = (sum(elements.values()) + rows * row["N"]) * dtype.itemsize
    return Problem(row["name"], row["phase"], matmul, (row,), 2 * rows * n * k, weight_bytes, traffic, dtype)


def matmuls() -> list[Problem]:
    return list(map(from_row, json.loads(resources.files(workloads).joinpath("matmuls.json").read_bytes())))


# A layer's name, N for each of its weights, K, and its epilogue.
_SMALL_LAYERS = (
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


def small() -> list[Problem]:
    """With weights under 15M elements and up to 256 rows, a launch is short and cuBLAS is far from the roofline."""
    return [
        from_row({
            "name": f"{layer}.small.m{rows}", "model": layer.rpartition(".")[0], "phase": "decode", "dtype": "bf16",
            "batch": 1, "M": rows, "N": ns[0] if epilogue == "swiglu" else sum(ns), "K": k,
            "siblings_N": ns, "layout": {"A": "row", "B": "col"}, "param": "B", "epilogue": epilogue,
        })
        for layer, ns, k, epilogue in _SMALL_LAYERS
        for rows in (1, 8, 32, 128, 256)
    ]  # fmt: skip


def _for_scaled_mm(x: Tensor, weight: Tensor, scales: Tensor) -> tuple[Tensor, ...]:
    """torch has no weight-only fp8 kernel, so its rival gets fp8 activations for free."""
    return x.to(weight.dtype), weight, torch.ones(len(x), 1, device=x.device), scales.float()[None]


def _for_tinygemm(x: Tensor, packed: Tensor, scales: Tensor, offsets: Tensor) -> tuple[Tensor, ...]:
    groups = torch.cat((scales, offsets), -1).transpose(0, 1).contiguous()
    return x, aten._convert_weight_to_int4pack(packed, 8), groups


def _padded(x: Tensor, weight: Tensor, row_scales: Tensor, column_scales: Tensor) -> tuple[Tensor, ...]:
    below = (0, 0, 0, max(_INT_MM_ROWS - len(x), 0))
    return F.pad(x, below), weight, F.pad(row_scales, below), column_scales


_TINYGEMM = Rival(lambda x, w, groups: aten._weight_int4pack_mm(x, w, quantised.GROUP, groups), _for_tinygemm)
# Each format's recipe, and torch's own kernel for it. A name that starts with `w_` quantises only the weight.
PLAIN_FORMATS: dict[str, tuple[Recipe, Rival | None]] = {
    "w_int8": (quantised.w8a16(torch.int8, scales_result=True), Rival(aten._weight_int8pack_mm)),
    "w_fp8": (quantised.w8a16(torch.float8_e4m3fn, scales_result=True), Rival(quantised.scaled_mm, _for_scaled_mm)),
    "w_int4": (quantised.w4a16(has_offsets=True, high_first=True), _TINYGEMM),
    "int8": (quantised.w8a8, Rival(quantised.scaled_int_mm, _padded)),
    "fp8": (quantised.fp8(by_row=True), Rival(quantised.scaled_mm)),
}
_PROJECTIONS = {"qkv": (6144, 4096), "o": (4096, 4096), "gate_up": (28672, 4096), "down": (4096, 14336)}


def in_format(name: str, kind: str, m: int, n: int, k: int) -> Problem:
    """Makes a quantised layer, which is timed beside the same layer in bf16 and any kernel of torch's own."""
    recipe, own = PLAIN_FORMATS.get(kind) or (quantised.checkpoint(kind), None)
    x, *weights = recipe(Draw("meta"), m, n, k).tensors
    weight_bytes = sum(tensor.nbytes for tensor in weights)
    traffic = weight_bytes + x.nbytes + m * n * torch.bfloat16.itemsize
    bf16 = Rival(F.linear, lambda x, *rest: layers.linear(Draw(x.device), m, n, k).tensors[:2])
    rivals = {"bf16": bf16} | ({"torch": own} if own else {})
    return Problem(name, "decode", recipe, (m, n, k), 2 * m * n * k, weight_bytes, traffic, rivals=rivals)


def quantised_layers() -> list[Problem]:
    return [
        in_format(f"llama3-8b.{layer}.{kind}.m{m}", kind, m, n, k)
        for kind in (*PLAIN_FORMATS, *FORMATS)
        for layer, (n, k) in _PROJECTIONS.items()
        for m in (1, 4, 16)
    ]


def decoder(name: str, model: Decoder, batch: int, tokens: int, context: int) -> Problem:
    size = 2 * (model.layers * sum(n * k for n, k in model.shapes) + model.vocabulary * model.width)  # in bytes
    phase = "decode" if tokens == 1 else "prefill"
    return Problem(name, phase, model.program, (batch, tokens, context), batch * tokens * size, size, size)


def loss_step(name: str, model: Decoder, tokens: int) -> Problem:
    weights = model.vocabulary * model.width
    sizes = tokens, model.vocabulary, model.width
    return Problem(name, "train", reductions.cross_entropy, sizes, 6 * tokens * weights, 2 * weights, 4 * weights)


def expert_layer(name: str, tokens: int, width: int, hidden: int, count: int, active: int) -> Problem:
    """Makes the problem of a layer of experts, whose bytes are those of the experts that its tokens reach."""
    weights = 3 * width * hidden
    reached = 2 * weights * min(tokens * active, count)
    phase = "decode" if tokens <= 16 else "prefill"
    sizes = tokens, width, hidden, count, active
    return Problem(name, phase, layers.expert_layer, sizes, 2 * tokens * active * weights, reached, reached)


def models() -> list[Problem]:
    return [
        decoder("llama3-8b.model.decode.b1", LLAMA_8B, 1, 1, 512),
        decoder("llama3-8b.model.decode.b16", LLAMA_8B, 16, 1, 512),
        decoder("llama3-8b.model.prefill.t2048", LLAMA_8B, 1, 2048, 2048),
        decoder("llama3.2-1b.model.decode.b1", LLAMA_1B, 1, 1, 512),
        loss_step("llama3.2-1b.loss.train.t4096", LLAMA_1B, 4096),
        decoder("smollm2-135m.model.decode.b1", SMOLLM2, 1, 1, 512),
        decoder("smollm2-135m.model.prefill.t512", SMOLLM2, 1, 512, 512),
        *(expert_layer(f"qwen3-30b-a3b.experts.t{tokens}", tokens, 2048, 768, 128, 8) for tokens in (1, 16, 4096)),
    ]


def _forward(name: str, recipe: Callable[..., Program], *sizes: Any) -> Problem:
    """Makes a problem whose FLOPs and bytes are counted in a run on the meta device."""
    program = recipe(Draw("meta"), *sizes)
    with FlopCounterMode(display=False) as counter:
        results = program.step(program.function)(*program.tensors)
    traffic = sum(tensor.nbytes for tensor in (*program.tensors, *results))
    return Problem(name, "forward", recipe, sizes, counter.get_total_flops(), 0, traffic)


def other_models() -> list[Problem]:
    return [
        _forward("dlrm", others.dlrm, 32768, 128),
        _forward("dit.block", others.dit, 32, 256, 1152),
        _forward("swin.block", others.swin, 128, 56, 96),
        _forward("convnext.block", others.convnext, 128, 56, 96),
        _forward("nerf", others.nerf, 2**20),
        _forward("mlp.64-wide", layers.mlp(64, 64, 64, 64, activation=torch.relu), 2**20, 16, 64),
        _forward("retrieval.max", reductions.search(lambda scores: scores.max(1)), 1024, 2**20, 128),
        _forward("retrieval.argmax", reductions.search(lambda scores: scores.argmax(1)), 1024, 2**20, 128),
        _forward("retrieval.top-10", reductions.search(lambda scores: scores.topk(10)), 1024, 2**20, 128),
        _forward("k-means", reductions.k_means, 2**20, 1024, 128),
        _forward("clip.loss", reductions.clip, 16384, 512),
        _forward("lora.per-sequence", others.lora, 16, 512, 4096),
        _forward("towers", others.towers, 26, 8192, 256, 128),
        _forward("update.lerp", others.shampoo, 8192, 8192, 1024),
        _forward("update.sub", others.descent, 4096, 4096, 1024),
        _forward("sigmoid-sums", reductions.sigmoid_sums, 16384, 16384, 512),
        _forward("recurrence", others.recurrence, 16, 256, 1024),
        _forward("alphafold.triangle", others.triangle, 384, 128),
        _forward("3x3-products", others.batched, 2**20, 3, 3),
    ]


def attending(name: str, recipe: Recipe, queries: int, keys: int, size: int) -> Problem:
    """Makes a problem of attention alone. A decode step's weights are its cache, and no mask lowers the FLOPs."""
    q, k, v, *rest = recipe(Draw("meta"), queries, keys, size).tensors
    traffic = sum(tensor.nbytes for tensor in (q, q, k, v, *rest))
    sizes = queries, keys, size
    return Problem(name, READS_A_CACHE, recipe, sizes, 4 * q.numel() * keys, k.nbytes + v.nbytes, traffic)


def written_out(name: str, layer: attention.WrittenOut, tokens: int, size: int) -> Problem:
    """Makes a prefill whose scores the program writes out, which is timed beside FlexAttention."""
    flex = Rival(torch.compile(layer.flex, dynamic=False), layer.with_block_mask)
    problem = attending(name, layer, tokens, tokens, size)
    return replace(problem, phase="prefill", weight_bytes=0, rivals={"flex": flex})


def attention_layers() -> list[Problem]:
    steps = (1, 2048), (1, 4096), (1, 32768), (16, 2048), (16, 4096)
    return [
        *(
            attending(f"llama3-8b.attention.decode.b{batch}.k{keys}", attention.decode_step(batch), 1, keys, 128)
            for batch, keys in steps
        ),
        written_out("gpt-oss.attention.prefill.t4096", attention.GPT_OSS, 4096, 64),
        written_out("gpt-oss.windowed-attention.prefill.t4096", attention.GPT_OSS_WINDOWED, 4096, 64),
        written_out("gemma2-9b.attention.prefill.t4096", attention.GEMMA_2, 4096, 256),
        written_out("t5-base.attention.prefill.t4096", attention.T5, 4096, 64),
    ]


SUITES = {
    "matmuls": matmuls,
    "small": small,
    "quantised": quantised_layers,
    "models": models,
    "other-models": other_models,
    "attention": attention_layers,
}


def select(suites: Sequence[str], patterns: Sequence[str]) -> list[Problem]:
    """Lists the problems whose whole name matches a pattern, or if none does, a part of whose name does."""
    problems = [problem for suite in dict.fromkeys(suites) for problem in SUITES[suite]()]
    chosen: dict[Problem, None] = {}
    for pattern in map(str.lower, patterns):
        whole = [problem for problem in problems if fnmatchcase(problem.name, pattern)]
        matching = whole or [problem for problem in problems if fnmatchcase(problem.name, f"*{pattern}*")]
        if not matching:
            raise unknown("problem", pattern, [problem.name for problem in problems], listed=False)
        chosen |= dict.fromkeys(matching)
    return list(chosen)
