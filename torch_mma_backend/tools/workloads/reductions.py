"""Cases whose product is only reduced. Positions come from whole values, so float64 has the same ties."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .program import Call, Draw


def _whole(draw: Draw, rows: int, k: int) -> Tensor:
    """Sums of these stay far below 256, up to which bf16 is exact."""
    return draw.integers(-1, 1, rows, k).to(draw.dtype)


def nearest(draw: Draw, m: int, n: int, k: int) -> Call:
    def function(x: Tensor, centres: Tensor) -> tuple[Tensor, ...]:
        scores = x @ centres.T
        return *scores.max(1), scores.argmin(1)

    return Call(function, (_whole(draw, m, k), _whole(draw, n, k)))


def top_k(draw: Draw, m: int, n: int, k: int) -> Call:
    def exact(queries: Tensor, documents: Tensor) -> tuple[Tensor, ...]:
        return tuple(each[:, :20] for each in (queries @ documents.T).sort(descending=True, stable=True))

    tensors = _whole(draw, m, k), _whole(draw, n, k)
    return Call(lambda queries, documents: tuple((queries @ documents.T).topk(20)), tensors, exact)


def cross_entropy(draw: Draw, m: int, n: int, k: int) -> Call:
    def function(x: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
        logits = F.linear(x, weight)
        logits = torch.tanh(logits.to(torch.promote_types(x.dtype, torch.float32)) / 30) * 30
        return F.cross_entropy(logits, labels, ignore_index=0, label_smoothing=0.1, reduction="none")

    return Call(function, (draw.normal(m, k), draw.normal(n, k, scale=k**-0.5), draw.integers(0, n - 1, m)))


def contrastive(draw: Draw, m: int, n: int, k: int) -> Call:
    def function(images: Tensor, texts: Tensor) -> Tensor:
        logits, labels = images @ texts.T, torch.arange(len(images), device=images.device)
        return F.cross_entropy(logits, labels, reduction="none") + F.cross_entropy(logits.T, labels, reduction="none")

    return Call(function, (draw.normal(n, k), draw.normal(n, k, scale=k**-0.5)))
