"""Attention: a chain of two products with a softmax between them. Causal attention with 8 heads of 64 is

region b=8 m=512: bf16 @ bf16, summed in f32
  in  q: bf16[8, 512, 64], k: bf16[8, 512, 64], v: bf16[8, 512, 64]
  out out: bf16[512, 8, 64]
  passed on probabilities: bf16[8, 512, 512]
  section n=512
    acc0 += q[b*32768 + m*64 + k] @ k[b*32768 + k + n*64] over k=64
    v7 = where(le(position(n), position(m)), mul(acc0, 0.125), -inf)
    probabilities[b*262144 + m*512 + n] = bf16(softmax(v7))
  section n=64
    acc0 += probabilities[b*262144 + m*512 + k] @ v[b*32768 + k*64 + n] over k=512
    out[b*64 + m*512 + n] = bf16(acc0)

The axis b counts sequences and heads, and m counts queries. Either may have digits: where the query heads of a group
are rows of one head, they are best its fastest digit, so that a tile's positions `m // group` lie close together.
Keys lie along the first section's n and the second's k.

The op "softmax" is eager's, `exp(x - max) / sum`, in f32 over all of n. A row that holds a NaN or +inf is NaN. So is a
row of only -inf, which `Combine.SAFE_SOFTMAX` makes 0. A second argument is a *sink*: one more score for each row,
which counts in the maximum and in the sum, and has no value to weigh.

A kernel rounds `exp(x - max)` to the probabilities' type and divides after the second product. So a softmax that is
written by hand is the same region wherever its division stands, and results are held to float64, not to eager's bits.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache

from .dtype import DType
from .indexing import Access, spread
from .program import Builder, Combine, Memory, Op, Program, Reduction, axes_of, needed
from .region import Buffer, Product, Region, Section, Store, Types, plain
from .sizes import Size

PROBABILITIES = "probabilities"


@dataclass(frozen=True)
class Attention:
    """The parts of an attention region. `region` puts them together, and `parts_of` takes a region apart.

    Each program's result is its last value. The three operands have the type that is multiplied.
    """

    queries: Program  # along b, m and k
    keys: Program  # along b, k and n, with a key for each n
    values: Program  # along b, k and n, with a key for each k
    head_size: Size  # of a query or a key
    value_size: Size
    key_count: Size
    scores: Program  # an epilogue of the first product, along b, m and n, whose result is an f32
    epilogue: Program  # of the second product, which is already divided by the softmax's sum
    stores: tuple[Store, ...]
    sink: Program | None = None  # along b and m, whose result is an f32
    is_safe: bool = False  # a row of only -inf has probabilities of 0, as in SDPA, and not of NaN
    from_sdpa: bool = False

    def region(
        self, batch: Size, m: Size, types: Types, inputs: tuple[Buffer, ...], outputs: tuple[Buffer, ...]
    ) -> Region:
        passed = Buffer.dense(PROBABILITIES, self.values[-1].dtype, batch, m, self.key_count)
        index_map = (*spread("b", batch), *spread("m", m), *spread("n", self.key_count))
        written = Memory(passed.name, Access.of(index_map, passed.strides))
        read = Op("load", passed.dtype, memory=written.renamed({"n": "k"}))

        builder = Builder()
        arguments = tuple(builder.splice(program)[-1] for program in (self.scores, self.sink) if program)
        reduction = Reduction(Combine.SAFE_SOFTMAX if self.is_safe else Combine.SOFTMAX, "n")
        softmax = builder.add(Op("softmax", DType.F32, arguments, reduction=reduction))
        program, (probabilities,) = builder.finish([builder.cast(softmax, passed.dtype)])

        scoring = Product(self.queries, self.keys, self.head_size)
        weighing = Product((read,), self.values, self.key_count)
        first = Section(self.key_count, (scoring,), program, (Store(probabilities, written),))
        second = Section(self.value_size, (weighing,), self.epilogue, self.stores)
        return Region(
            batch, m, types, (first, second), inputs, outputs, intermediates=(passed,), from_sdpa=self.from_sdpa
        )


@lru_cache(maxsize=256)
def parts_of(region: Region) -> Attention:
    """Takes apart a region whose `softmax` is not None."""
    first, second = region.sections
    (scoring,) = first.products
    (weighing,) = second.products
    softmax = region.softmax
    assert softmax and softmax.reduction
    scores, *sink = (program_of(first.epilogue, value) for value in softmax.args)
    return Attention(
        queries=scoring.lhs,
        keys=scoring.rhs,
        values=weighing.rhs,
        head_size=scoring.k,
        value_size=second.n,
        key_count=first.n,
        scores=scores,
        epilogue=second.epilogue,
        stores=second.stores,
        sink=sink[0] if sink else None,
        is_safe=softmax.reduction.combine is Combine.SAFE_SOFTMAX,
        from_sdpa=region.from_sdpa,
    )


def program_of(program: Program, value: int) -> Program:
    """Returns the program that computes just one value, as its last."""
    builder = Builder()
    return builder.finish([builder.splice(program)[value]])[0]


def attention_problems(region: Region) -> Iterator[str]:
    """Yields why a region with a softmax is not of the form that `Attention.region` gives."""
    if len(region.sections) != 2 or any(len(section.products) != 1 for section in region.sections):
        yield "attention has two sections, with one product each"
        return
    first, second = region.sections
    reductions = [op for op in region.ops() if op.reduction]
    if len(reductions) > 1 or region.statistics or region.groups or region.types.scaling:
        yield "attention has no other reduction than its softmax, and no groups or scales"
    if len(first.stores) != 1 or region.on_chip != {first.stores[0].memory.tensor} or len(region.intermediates) != 1:
        yield "attention's first section stores only its probabilities, which stay on chip"
        return
    stored = first.epilogue[first.stores[0].value]
    softmax = first.epilogue[stored.args[0]] if stored.kind == "cast" else stored
    read = plain(second.products[0].lhs)
    if softmax.kind != "softmax" or read is None or read.tensor not in region.on_chip:
        yield "only a cast can lie between a softmax and the second product"
        return
    if any(op.memory and op.memory.tensor in region.on_chip for op in second.epilogue):
        yield "only the second product can read the probabilities"
    for sink in softmax.args[1:]:
        uses_scores = any(first.epilogue[value].kind == "product" for value in needed(first.epilogue, [sink]))
        if uses_scores or "n" in axes_of(first.epilogue)[sink]:
            yield "a sink is one number for each row"
