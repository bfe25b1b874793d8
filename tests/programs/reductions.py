"""The programs whose scores must stay out of memory, with meta tensors of real sizes."""

from contextlib import contextmanager
from unittest import mock

import torch
import torch.nn.functional as F

from tests.support import meta

TOKENS = 8192
VOCABULARY = 256000
WIDTH = 2304
LOGIT_BYTES = 2 * TOKENS * VOCABULARY


@contextmanager
def saving_logits():
    """Within this, a loss under coverage "all" saves its logits, as one of a real size does by default."""
    with (
        mock.patch("torch_mma_backend.passes.reduce.joint._should_recompute", return_value=False),
        torch._inductor.config.patch(fx_graph_cache=False),  # its key knows nothing of this
        torch._functorch.config.patch(enable_autograd_cache=False),
    ):
        yield


def memory_budget(share):
    return torch._functorch.config.patch(activation_memory_budget=share)


def language_model_loss(x, w, labels):
    logits = torch.tanh(F.linear(x, w) / 30) * 30
    return F.cross_entropy(logits.float().flatten(0, 1), labels.flatten())


def loss_arguments(grad=False):
    tokens = 4, TOKENS // 4
    return meta(*tokens, WIDTH, grad=grad), meta(VOCABULARY, WIDTH, grad=grad), meta(*tokens, dtype=torch.int64)


def k_means(x, centres):
    return (x.square().sum(1, keepdim=True) + centres.square().sum(1) - 2 * x @ centres.T).argmin(1)


def clip(images, texts, scale):
    logits = images @ texts.T * scale.exp()
    labels = torch.arange(len(images), device=images.device)
    return (F.cross_entropy(logits, labels) + F.cross_entropy(logits.T, labels)) / 2


_SEARCH = meta(1024, 128), meta(2**20, 128)
FORWARD = {
    "max": (lambda q, docs: (q @ docs.T).max(1), _SEARCH),
    "top-32": (lambda q, docs: (q @ docs.T).topk(32), _SEARCH),
    "k-means": (k_means, _SEARCH[::-1]),
    "CLIP": (clip, (meta(16384, 512), meta(16384, 512), meta())),
    "loss": (language_model_loss, loss_arguments()),
}
