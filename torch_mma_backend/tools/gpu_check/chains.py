"""Cases whose rows pass from one product to the next on chip. Smooth activations keep gradients near float64's."""

from itertools import pairwise

import torch.nn.functional as F
from torch import Tensor

from ..workloads.program import Call, Draw, Recipe, dense


def mlp(*hidden: int) -> Recipe:
    """From k columns, through layers of these widths, to n."""

    def function(x: Tensor, *parameters: Tensor) -> Tensor:
        *inner, last = zip(parameters[::2], parameters[1::2], strict=True)
        for weight, bias in inner:
            x = F.gelu(F.linear(x, weight, bias))
        return F.linear(x, *last)

    def recipe(draw: Draw, m: int, n: int, k: int) -> Call:
        tensors = [draw.normal(m, k)]
        for inputs, outputs in pairwise((k, *hidden, n)):
            tensors += draw.normal(outputs, inputs, scale=inputs**-0.5), draw.normal(outputs, scale=0.5)
        return Call(function, tuple(tensors))

    return recipe


adapter_for_each_sequence = dense(lambda x, w, t, b: x @ w + t @ b / 3, "4mk kn 4m8 48n")
