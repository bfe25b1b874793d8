"""Programs whose product is only reduced: searches and losses."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .program import Draw, Function, Program, Recipe, dense, in_float64


def _at_least_f32(x: Tensor) -> Tensor:
    """Widens as a model's `x.float()` does, but leaves the float64 reference as it is."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def search(best: Function) -> Recipe:
    return dense(lambda queries, documents: best(queries @ documents.T), "mk nk")


def _whole(draw: Draw, m: int, n: int, k: int) -> tuple[Tensor, ...]:
    """Draws operands of -1, 0 and 1. Their sums are exact in bf16, so float64 has the same ties."""
    return tuple(draw.integers(-1, 1, rows, k).to(draw.dtype) for rows in (m, n))


def nearest(draw: Draw, m: int, n: int, k: int) -> Program:
    def function(x: Tensor, centres: Tensor) -> tuple[Tensor, ...]:
        scores = x @ centres.T
        return *scores.max(1), scores.argmin(1)

    return Program(function, _whole(draw, m, n, k))


def top_k(draw: Draw, m: int, n: int, k: int) -> Program:
    @in_float64
    def exact(queries: Tensor, documents: Tensor) -> tuple[Tensor, ...]:
        return tuple(column[:, :20] for column in (queries @ documents.T).sort(descending=True, stable=True))

    return Program(lambda queries, documents: tuple((queries @ documents.T).topk(20)), _whole(draw, m, n, k), exact)


def top_scores(draw: Draw, m: int, n: int, k: int) -> Program:
    """A top-k without its positions, since `torch.topk` orders equal scores as it likes."""
    return Program(lambda queries, documents: (queries @ documents.T).relu().topk(20).values, _whole(draw, m, n, k))


def k_means(draw: Draw, points: int, clusters: int, width: int) -> Program:
    def assign(x: Tensor, centres: Tensor) -> Tensor:
        return (x.square().sum(1, keepdim=True) - 2 * x @ centres.T + centres.square().sum(1)).argmin(1)

    return Program(assign, (draw.weight(points, width), draw.weight(clusters, width)))


def cross_entropy(draw: Draw, m: int, n: int, k: int) -> Program:
    """A language model's output head and its mean loss run forward and backward."""

    def function(x: Tensor, head: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(_at_least_f32(F.linear(x, head)), labels)

    return Program(function, (draw.normal(m, k), draw.weight(n, k), draw.integers(0, n - 1, m)), backward=True)


def capped_cross_entropy(draw: Draw, m: int, n: int, k: int) -> Program:
    def function(x: Tensor, head: Tensor, labels: Tensor) -> Tensor:
        logits = torch.tanh(_at_least_f32(F.linear(x, head)) / 30) * 30
        return F.cross_entropy(logits, labels, ignore_index=0, label_smoothing=0.1, reduction="none")

    return Program(function, cross_entropy(draw, m, n, k).tensors)


def stored_cross_entropy(draw: Draw, m: int, n: int, k: int) -> Program:
    """The head's kernel stores the logits beside their statistics, as it does for a backward pass that reads them."""

    def function(x: Tensor, head: Tensor, labels: Tensor) -> tuple[Tensor, ...]:
        logits = F.linear(x, head)
        return F.cross_entropy(_at_least_f32(logits), labels, reduction="none"), logits

    return Program(function, cross_entropy(draw, m, n, k).tensors)


def _along_both_axes(logits: Tensor, reduction: str) -> Tensor:
    labels = torch.arange(len(logits), device=logits.device)
    return F.cross_entropy(logits, labels, reduction=reduction) + F.cross_entropy(logits.T, labels, reduction=reduction)


def contrastive(draw: Draw, m: int, n: int, k: int) -> Program:
    tensors = draw.normal(n, k), draw.weight(n, k)
    return Program(lambda images, texts: _along_both_axes(images @ texts.T, "none"), tensors)


def clip(draw: Draw, pairs: int, width: int) -> Program:
    def loss(images: Tensor, texts: Tensor, temperature: Tensor) -> Tensor:
        return _along_both_axes(images @ texts.T * temperature.exp(), "mean") / 2

    return Program(loss, (draw.weight(pairs, width), draw.weight(pairs, width), draw.normal()))


def _sigmoid_sums(a: Tensor, b: Tensor) -> tuple[Tensor, ...]:
    """One product has several users, for each of which Inductor recomputes it in f32."""
    s = _at_least_f32(a @ b.T)
    p = s.sigmoid()
    return p.to(b.dtype) @ b, (p * s).sum(), (p * p).sum()


sigmoid_sums = dense(_sigmoid_sums, "mk nk")
