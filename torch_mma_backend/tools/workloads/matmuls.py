"""Matmuls from real models, each with its epilogue, horizontal fusion and layouts, from the rows of matmuls.json."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .layers import rope, swiglu
from .program import Draw, Function, Program

Row = Mapping[str, Any]

_HEAD_SIZES = {"llama3-8b": 128, "qwen2.5-7b": 128}
_EXPERTS_PER_TOKEN = {"mixtral-8x7b": 2, "qwen1.5-moe-a2.7b": 4}
_GATHERED_FROM = 8
_ATTENTION_HEADS = 12
_PATCH = 16
_IMAGE = 224


def widths(row: Row) -> list[int]:
    """Lists N for each of the weights that share the row's input."""
    return row.get("siblings_N") or [row["N"]] * row.get("n_weights", 1)


def matmul(draw: Draw, row: Row) -> Program:
    operands, multiply = _products(draw, row)
    epilogue = _epilogue(draw, row)
    stages = [(multiply, len(operands)), *((operator, len(makers)) for operator, makers in epilogue)]

    def function(*tensors: Tensor) -> tuple[Tensor, ...]:
        values: list[Tensor] = []
        for operator, count in stages:
            results = operator(*values, *tensors[:count])
            values = results if isinstance(results, list) else [results]
            tensors = tensors[count:]
        return tuple(values)

    return Program(function, (*operands, *(make() for _, makers in epilogue for make in makers)))


def _matrix(draw: Draw, layout: str, batch: list[int], rows: int, columns: int, scale: float = 1.0) -> Tensor:
    order, _, detail = layout.partition(",")
    stored = [] if detail == "batch_stride=0" else batch
    if order == "col":
        return draw.normal(*stored, columns, rows, scale=scale).mT.expand(*batch, rows, columns)
    width = int(detail.removeprefix("lda=")) if detail.startswith("lda=") else columns
    return draw.normal(*stored, rows, width, scale=scale)[..., width - columns :]


def _products(draw: Draw, row: Row) -> tuple[list[Tensor], Function]:
    """Returns the operands, and the function that gives their products, bias included."""
    batch, m, n, k, layout = (row[key] for key in ("batch", "M", "N", "K", "layout"))
    small = k**-0.5
    biases = [draw.normal(width) for width in widths(row)] if row["epilogue"].startswith("bias") else []
    if row.get("op") == "convolution":
        images = draw.normal(m * _PATCH**2 // _IMAGE**2, k // _PATCH**2, _IMAGE, _IMAGE)
        filters = draw.normal(n, k // _PATCH**2, _PATCH, _PATCH, scale=small)
        return [images, filters, *biases], lambda x, w, b: F.conv2d(x, w, b, _PATCH).flatten(2).transpose(1, 2)
    if row.get("op") == "_grouped_mm":
        ends = torch.randint(batch, (m,)).bincount(minlength=batch).cumsum(0).to(draw.device, torch.int32)
        experts = _matrix(draw, layout["B"], [batch], k, n, small)
        return [draw.normal(m, k), experts, ends], lambda x, w, ends: F.grouped_mm(x, w, offs=ends)
    if "gathered" in row["epilogue"]:
        chosen = draw.permutation(_GATHERED_FROM)[:batch]
        operands = [draw.weight(_GATHERED_FROM, m, k), chosen, draw.normal(batch, k, n)]
        return operands, lambda w, chosen, x: torch.bmm(w[chosen], x)
    batched = [batch] if row.get("op") == "bmm" else []
    weights = [_matrix(draw, layout["B"], batched, k, width, small) for width in widths(row)]
    return [_matrix(draw, layout["A"], batched, m, k), *weights, *biases], _with_biases if biases else _without_biases


def _without_biases(x: Tensor, *weights: Tensor) -> list[Tensor]:
    return [torch.bmm(x, w) if x.dim() == 3 else torch.mm(x, w) for w in weights]


def _with_biases(x: Tensor, *rest: Tensor) -> list[Tensor]:
    count = len(rest) // 2
    return [torch.addmm(rest[count + i], x, rest[i]) for i in range(count)]


def _epilogue(draw: Draw, row: Row) -> list[tuple[Function, Sequence[Callable[[], Tensor]]]]:
    """Lists each operator with what draws its tensors. An operator takes the values so far, and then those."""
    batch = row["batch"]
    m = row["M"]
    n = widths(row)[0]
    head = _HEAD_SIZES.get(row["model"], 64)
    sequences = batch // _ATTENTION_HEADS
    like = partial(draw.normal, m, n)
    angles = [partial(draw.normal, m, head, scale=0.7)] * 2
    operators: dict[str, tuple[Function, Sequence[Callable[[], Tensor]]]] = {
        "residual add": (torch.add, [like]),
        "head split": (lambda *ys: [y.view(1, m, -1, head).transpose(1, 2) for y in ys], []),
        "split": (lambda y: list(y.chunk(3, -1)), []),
        "split halves": (lambda y: list(y.chunk(2, -1)), []),
        "rope": (rope, angles),
        "rope on q,k": (lambda q, k, v, cos, sin: [rope(q, cos, sin), rope(k, cos, sin), v], angles),
        "swiglu": (swiglu, []),
        "gelu_erf": (F.gelu, []),
        "gelu_tanh": (lambda y: F.gelu(y, approximate="tanh"), []),
        "relu": (torch.relu, []),
        "tanh": (torch.tanh, []),
        "sigmoid": (torch.sigmoid, []),
        "scale": (lambda y: y * 0.125, []),
        "cast f32": (lambda y: y.float(), []),
        "cast bf16": (lambda y: y.bfloat16(), []),
        "softmax": (lambda y: y.softmax(-1), []),
        "topk": (lambda y: list(y.topk(_EXPERTS_PER_TOKEN[row["model"]])), []),
        "row scatter": (lambda y, order: torch.zeros_like(y).index_copy(0, order, y), [partial(draw.permutation, m)]),
        "routing-weight mul": (torch.mul, [partial(draw.normal, batch, 1, 1)]),
        "add base output": (torch.add, [partial(like, dtype=torch.bfloat16)]),
        "mask add": (lambda y, mask: y.view(sequences, -1, m, n) + mask, [partial(draw.normal, sequences, 1, 1, n)]),
        "head merge": (lambda y: y.view(sequences, -1, m, n).transpose(1, 2).reshape(sequences, m, -1), []),
        "add tied-embedding grad": (torch.add, [partial(like, dtype=torch.float32)]),
        "add sibling dgrad": (torch.add, [partial(like, dtype=torch.float32)]),
        "gelu_erf backward": (lambda grad, x: torch.ops.aten.gelu_backward(grad, x), [like]),
        "swiglu backward (2 outputs)": (_swiglu_backward, [like, like]),
    }
    names = row["epilogue"].split(";")[0].split(":")[0].split(", ")
    return [operators[name] for name in names if name not in ("none", "bias")]


def _swiglu_backward(grad: Tensor, gate: Tensor, up: Tensor) -> list[Tensor]:
    return [torch.ops.aten.silu_backward(grad * up, gate), grad * F.silu(gate)]
