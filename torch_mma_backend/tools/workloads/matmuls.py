"""The benchmark's problems: matmuls from real models, each with its epilogue, siblings and layouts."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cache, partial
from importlib import resources
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

Device = torch.device | str
Maker = Callable[[Device], Tensor]
Step = Callable[..., Any]

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
_HEAD_SIZES = {"llama3-8b": 128, "qwen2.5-7b": 128}
_EXPERTS_PER_TOKEN = {"mixtral-8x7b": 2, "qwen1.5-moe-a2.7b": 4}
_GATHERED_FROM = 8
_ATTENTION_HEADS = 12
_PATCH, _IMAGE = 16, 224


@dataclass(frozen=True)
class Rival:
    """Another way to do a problem's work, which is timed beside it. `prepare` converts the problem's tensors."""

    function: Callable[..., Any]
    prepare: Callable[..., tuple[Tensor, ...]] = lambda *tensors: tensors


@dataclass(frozen=True, eq=False)
class Problem:
    """Run it as `problem.function(*problem.tensors(device))`."""

    name: str
    phase: str
    flops: int
    dtype: torch.dtype
    function: Callable[..., Any]
    makers: tuple[Maker, ...]
    weight_bytes: int  # those that one call reads
    traffic: int  # the operands, and one result
    epilogue: str = "none"
    exact: Callable[..., Any] | None = None  # takes the tensors as they are, where `function` can't take float64
    rivals: Mapping[str, Rival] = field(default_factory=dict)
    updated: int = 0  # how many of the first tensors it writes in place
    trained: int = 0  # how many of the first tensors get a gradient of its result, which is then a loss

    def step(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """`function`, followed by the backward pass if there is one."""

        def with_gradients(*tensors: Tensor) -> tuple[Tensor, ...]:
            leaves = [each.detach().requires_grad_() for each in tensors[: self.trained]]
            with torch.enable_grad():
                loss = function(*leaves, *tensors[self.trained :])
                return loss.detach(), *torch.autograd.grad(loss, leaves)

        return with_gradients if self.trained else function

    def tensors(self, device: Device) -> tuple[Tensor, ...]:
        """Fresh random inputs. The device may be "meta"."""
        return tuple(make(device) for make in self.makers)

    def spare(self, tensors: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        """Arguments for a call that leaves `tensors` as they are."""
        return (*(each.clone() for each in tensors[: self.updated]), *tensors[self.updated :])

    def reference(self, *tensors: Tensor) -> Any:
        """The result, computed in float64."""
        return (self.exact or in_float64(self.step(self.function)))(*tensors)


def in_float64(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *tensors: function(*(each.double() if each.is_floating_point() else each for each in tensors))


@cache
def workloads() -> tuple[Problem, ...]:
    text = resources.files(__package__).joinpath("matmuls.json").read_text(encoding="utf-8")
    return tuple(map(from_row, json.loads(text)))


def normal(dtype: torch.dtype, *shape: int, scale: float = 1.0) -> Maker:
    return lambda device: torch.randn(shape, dtype=dtype, device=device).mul_(scale)


def from_row(row: Mapping[str, Any]) -> Problem:
    """A problem from one record of matmuls.json."""
    dtype, batch, m, k = _DTYPES[row["dtype"]], row["batch"], row["M"], row["K"]
    widths = row.get("siblings_N") or [row["N"]] * row.get("n_weights", 1)
    operands, multiply = _products(row, dtype, widths)
    steps = _epilogue(row, dtype, widths)
    makers = (*operands, *(maker for _, extra in steps for maker in extra))
    stages = [(step, len(extra)) for step, extra in steps]

    def function_with(multiply: Step) -> Callable[..., Any]:
        def problem(*tensors: Tensor) -> Any:
            used = len(operands)
            values = multiply(*tensors[:used])
            for step, count in stages:
                values = step(*values, *tensors[used : used + count])
                values = values if isinstance(values, list) else [values]
                used += count
            return tuple(values)

        return problem

    n, grouped = sum(widths), row.get("op") == "_grouped_mm"
    rows = m if grouped else batch * m
    lhs, rhs = rows * k, k * n * (1 if "batch_stride=0" in row["layout"]["B"] else batch)
    return Problem(
        row["name"], row["phase"], 2 * rows * n * k, dtype, function_with(multiply), makers,
        weight_bytes={"A": lhs, "B": rhs, None: 0}[row["param"]] * dtype.itemsize,
        traffic=(lhs + rhs + rows * row["N"]) * dtype.itemsize,
        epilogue=row["epilogue"],
        exact=in_float64(function_with(_group_by_group)) if grouped else None,
    )  # fmt: skip


def _matrix(layout: str, dtype: torch.dtype, batch: list[int], rows: int, columns: int, scale: float = 1.0) -> Maker:
    order, _, detail = layout.partition(",")

    def make(device: Device) -> Tensor:
        stored = [] if detail == "batch_stride=0" else batch
        if order == "col":
            return normal(dtype, *stored, columns, rows, scale=scale)(device).mT.expand(*batch, rows, columns)
        width = int(detail.removeprefix("lda=")) if detail.startswith("lda=") else columns
        return normal(dtype, *stored, rows, width, scale=scale)(device)[..., width - columns :]

    return make


def _products(row: Mapping[str, Any], dtype: torch.dtype, widths: list[int]) -> tuple[list[Maker], Step]:
    """The operands, and the function that gives a list of their products, bias included."""
    batch, m, n, k, op, layout = (row.get(key) for key in ("batch", "M", "N", "K", "op", "layout"))
    assert batch and m and n and k and layout
    operands: list[Maker]
    small = k**-0.5
    biases = [normal(dtype, width) for width in widths] if row["epilogue"].startswith("bias") else []
    if op == "convolution":
        images = normal(dtype, m * _PATCH**2 // _IMAGE**2, k // _PATCH**2, _IMAGE, _IMAGE)
        filters = normal(dtype, n, k // _PATCH**2, _PATCH, _PATCH, scale=small)
        operands = [images, filters, *biases]
        return operands, lambda x, w, b: [F.conv2d(x, w, b, _PATCH).flatten(2).transpose(1, 2)]
    if op == "_grouped_mm":
        experts = _matrix(layout["B"], dtype, [batch], k, n, small)
        operands = [normal(dtype, m, k), experts, partial(_group_ends, m, batch)]
        return operands, lambda x, w, ends: [F.grouped_mm(x, w, offs=ends)]
    if "gathered" in row["epilogue"]:
        experts = normal(dtype, _GATHERED_FROM, m, k, scale=small)
        operands = [experts, lambda device: _order(_GATHERED_FROM, device)[:batch], normal(dtype, batch, k, n)]
        return operands, lambda w, chosen, x: [torch.bmm(w[chosen], x)]
    batched = [batch] if op == "bmm" else []
    operands = [_matrix(layout["A"], dtype, batched, m, k)]
    operands += [_matrix(layout["B"], dtype, batched, k, width, small) for width in widths]
    return operands + biases, _with_biases if biases else _without_biases


def _without_biases(x: Tensor, *weights: Tensor) -> list[Tensor]:
    return [torch.bmm(x, w) if x.dim() == 3 else torch.mm(x, w) for w in weights]


def _with_biases(x: Tensor, *rest: Tensor) -> list[Tensor]:
    count = len(rest) // 2
    return [torch.addmm(rest[count + i], x, rest[i]) for i in range(count)]


def _order(count: int, device: Device) -> Tensor:
    return torch.randperm(count).to(device)


def _group_ends(rows: int, groups: int, device: Device) -> Tensor:
    """Each row goes to an expert at random."""
    return torch.randint(groups, (rows,)).bincount(minlength=groups).cumsum(0).to(device, torch.int32)


def _group_by_group(x: Tensor, weights: Tensor, ends: Tensor) -> list[Tensor]:
    parts = x.tensor_split(ends.tolist()[:-1])
    return [torch.cat([part @ weight for part, weight in zip(parts, weights, strict=True)])]


def _epilogue(row: Mapping[str, Any], dtype: torch.dtype, widths: list[int]) -> list[tuple[Step, list[Maker]]]:
    """Each step takes the values so far, then its own tensors."""
    batch, m, n = row["batch"], row["M"], widths[0]
    head, chosen = _HEAD_SIZES.get(row["model"], 64), _EXPERTS_PER_TOKEN.get(row["model"])
    like, angles = normal(dtype, m, n), [normal(dtype, m, head, scale=0.7)] * 2
    sequences = batch // _ATTENTION_HEADS
    steps: dict[str, tuple[Step, list[Maker]]] = {
        "residual add": (torch.add, [like]),
        "head split": (lambda *ys: [y.view(1, m, -1, head).transpose(1, 2) for y in ys], []),
        "split": (lambda y: list(y.chunk(3, -1)), []),
        "split halves": (lambda y: list(y.chunk(2, -1)), []),
        "rope": (rope, angles),
        "rope on q,k": (lambda q, k, v, cos, sin: [rope(q, cos, sin), rope(k, cos, sin), v], angles),
        "swiglu": (lambda gate, up: F.silu(gate) * up, []),
        "gelu_erf": (F.gelu, []),
        "gelu_tanh": (lambda y: F.gelu(y, approximate="tanh"), []),
        "relu": (torch.relu, []),
        "tanh": (torch.tanh, []),
        "sigmoid": (torch.sigmoid, []),
        "scale": (lambda y: y * 0.125, []),
        "cast f32": (lambda y: y.float(), []),
        "cast bf16": (lambda y: y.bfloat16(), []),
        "softmax": (lambda y: y.softmax(-1), []),
        "topk": (lambda y: list(y.topk(chosen)), []),
        "row scatter": (lambda y, order: torch.zeros_like(y).index_copy(0, order, y), [partial(_order, m)]),
        "routing-weight mul": (torch.mul, [normal(dtype, batch, 1, 1)]),
        "add base output": (torch.add, [normal(torch.bfloat16, m, n)]),
        "mask add": (lambda y, mask: y.view(sequences, -1, m, n) + mask, [normal(dtype, sequences, 1, 1, n)]),
        "head merge": (lambda y: y.view(sequences, -1, m, n).transpose(1, 2).reshape(sequences, m, -1), []),
        "add tied-embedding grad": (torch.add, [normal(torch.float32, m, n)]),
        "add sibling dgrad": (torch.add, [normal(torch.float32, m, n)]),
        "gelu_erf backward": (lambda grad, x: torch.ops.aten.gelu_backward(grad, x), [like]),
        "swiglu backward (2 outputs)": (_swiglu_backward, [like, like]),
    }
    names = row["epilogue"].split(";")[0].split(":")[0].split(", ")
    return [steps[name] for name in names if name not in ("none", "bias")]


def rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat((-second, first), -1) * sin


def _swiglu_backward(grad: Tensor, gate: Tensor, up: Tensor) -> list[Tensor]:
    return [torch.ops.aten.silu_backward(grad * up, gate), grad * F.silu(gate)]
