"""The kernel families. Each is a subclass of `codegen.config.Config`, and owns all that is particular to its kernels:
their conditions, configs, resources, cost, grid and code.

gemm/           tiles of a product on the matrix cores
gemv.py         one row or one column, with plain multiply-adds
dequantising/   W4A16 and W8A16 at a few rows, with each group's scale applied after its dot
back_to_back/   a chain of products whose rows stay on chip
attention/      two products with a softmax between them, whose scores stay on chip
top_k.py        the merge of what a top-k's sweeps have found
pointwise.py    kernels with no product: a separate norm, the sum of a split K, the work around a library call
timing.py       the model of a grid's time, which they share
"""

from functools import lru_cache

from ..analysis.problem import Problem
from ..codegen.config import Config
from .attention import FlashAttention
from .back_to_back import BackToBack
from .dequantising import Dequantising
from .gemm import Gemm
from .gemv import Gemv

MULTIPLYING: tuple[type[Config], ...] = (Gemv, Gemm, Dequantising, BackToBack, FlashAttention)


def families_for(problem: Problem) -> list[type[Config]]:
    return [family for family in MULTIPLYING if not family.refusal(problem)]


@lru_cache(maxsize=16)
def configs_for(problem: Problem) -> tuple[Config, ...]:
    """Returns the configs that are worth ranking, from every family that can multiply the problem."""
    if problem.batch_invariant:
        invariant = Gemm, FlashAttention
        return tuple(family.batch_invariant(problem) for family in invariant if not family.refusal(problem))
    return tuple(dict.fromkeys(config for family in families_for(problem) for config in family.configs(problem)))
