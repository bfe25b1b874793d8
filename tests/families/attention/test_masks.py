"""The bounds that a mask gives each row are sound for any program, and tight for the masks that models have."""

import math
import random
from dataclasses import replace

import pytest
import torch

from tests.programs.attention import Layer
from torch_mma_backend.families.attention.masks import mask_of
from torch_mma_backend.ir import Access, Builder, DType, Memory, Op
from torch_mma_backend.ir.attention import parts_of
from torch_mma_backend.ir.indexing import spread
from torch_mma_backend.ir.operators import OPERATORS
from torch_mma_backend.ir.program import number

ROWS = 12
KEYS = 20
F32 = DType.F32
LEAST = torch.finfo(torch.bfloat16).min
BASE = Layer(kv_heads=1, group=2, queries=ROWS // 2, keys=KEYS, head_size=16)


def evaluate(program, tensors):
    """Returns every value of a program, as [rows, keys]."""
    point = {"m": torch.arange(ROWS)[:, None], "n": torch.arange(KEYS)}
    values = []
    for op in program:
        args = [values[arg] for arg in op.args]
        if op.memory:
            offsets = torch.as_tensor(op.memory.access.at(point))
            value = tensors[op.memory.tensor].flatten()[offsets] if op.kind == "load" else offsets
        elif op.kind == "constant":
            value = torch.tensor(number(op), dtype=op.dtype.torch)
        elif op.kind == "product":
            value = tensors["product"]
        else:
            value = args[0] if op.kind == "cast" else OPERATORS[op.kind].reference(*args)
        values.append(value.to(op.dtype.torch).expand(ROWS, KEYS))
    return values


def within(keys, tensors):
    first = evaluate(keys.first, tensors)[-1] if keys.first else torch.tensor(0)
    end = evaluate(keys.end, tensors)[-1] if keys.end else torch.tensor(KEYS)
    assert all(bound.min() >= 0 and bound.max() <= KEYS for bound in (first, end))
    return ((first <= torch.arange(KEYS)) & (torch.arange(KEYS) < end)).expand(ROWS, KEYS)


class Scores(Builder):
    """Builds a program of scores over the rows and keys of `BASE`."""

    def __init__(self):
        super().__init__()
        (self._query, _) = spread("m", BASE.queries, BASE.group)
        (self._key,) = spread("n", KEYS)
        self.product = self.add(Op("product", F32, index=0))

    def key(self, dtype=DType.I64, stride=1, offset=0):
        return self.add(Op("position", dtype, memory=Memory("", Access.of((self._key,), (stride,), offset))))

    def query(self, dtype=DType.I64, offset=KEYS - ROWS):
        return self.add(Op("position", dtype, memory=Memory("", Access.of((self._query,), (1,), offset))))

    def load(self, name, dtype, along):
        dimension = self._key if along == "n" else self._query
        return self.add(Op("load", dtype, memory=Memory(name, Access.of((dimension,), (1,)))))

    def test(self, kind, left, right):
        return self.apply(kind, left, right, dtype=DType.BOOL)

    def number(self, value):
        return self.constant(value, F32)

    def mask(self, scores):
        program, _ = self.finish([scores])
        region = BASE.region
        parts = replace(parts_of(region), scores=program)
        return program, mask_of(parts.region(region.batch, region.m, region.types, region.inputs, region.outputs))


class RandomScores(Scores):
    def __init__(self, seed):
        super().__init__()
        self.pick = random.Random(seed)

    def integer(self, dtype, moves, depth=2):
        """An integer that changes along the keys if it `moves`. Some are near the ends of their type, and wrap."""
        pick = self.pick
        most = torch.iinfo(dtype.torch).max
        if depth and pick.random() < 0.4:
            kind = pick.choice(["add", "add", "sub", "sub", "sub", "mul", "maximum", "abs", "cast"])
            if kind == "abs":
                return self.apply(kind, self.integer(dtype, moves, depth - 1))
            if kind == "cast":
                return self.cast(self.integer(pick.choice([DType.I32, DType.I64]), moves, depth - 1), dtype)
            args = [self.integer(dtype, moves, depth - 1), self.integer(dtype, pick.random() < 0.1, depth - 1)]
            return self.apply(kind, *pick.sample(args, 2))
        if moves:
            return self.key(dtype, pick.choice([1, 1, 1, -1, 2]), pick.choice([0, 0, 3, -5]))
        constant = self.constant(pick.choice([-1, 0, 1, 4, 9, most - 6, 5 - most]), dtype)
        loaded = self.cast(self.load("positions", DType.I64, "m"), dtype)
        return pick.choice([self.query(dtype), self.query(dtype), constant, loaded])

    def condition(self, depth=2):
        pick = self.pick
        if depth and pick.random() < 0.5:
            kind = pick.choice(["and", "and", "or", "not", "xor"])
            return self.apply(kind, *(self.condition(depth - 1) for _ in range(OPERATORS[kind].arity)))
        if pick.random() < 0.15:
            return self.load("present", DType.BOOL, "n")
        dtype = pick.choice([DType.I32, DType.I64])
        sides = [self.integer(dtype, True), self.integer(dtype, False)]
        return self.test(pick.choice(["lt", "le", "gt", "ge", "lt", "le", "gt", "ge", "eq"]), *pick.sample(sides, 2))

    def step(self, scores):
        pick = self.pick
        low = self.number(pick.choice([-math.inf, LEAST, LEAST, -1e9, -1e4, -3.0]))
        match pick.choice(["select", "select", "add", "add", "multiply", "scale", "bias", "tanh", "round", "clamp"]):
            case "select":
                return self.apply("where", self.condition(), *pick.sample([scores, low], 2))
            case "add":
                mask = self.apply("where", self.condition(), *pick.sample([self.number(0.0), low], 2))
                return self.apply("add", scores, mask)
            case "multiply":
                hidden = self.apply("sub", self.number(1.0), self.cast(self.condition(), F32))
                return self.apply("add", scores, self.apply("mul", hidden, low))
            case "scale":
                return self.apply(pick.choice(["mul", "div"]), scores, self.number(pick.choice([0.125, 8.0, -1.0])))
            case "bias":
                return self.apply(pick.choice(["add", "sub"]), scores, self.load("bias", F32, "n"))
            case "tanh":
                return self.apply(pick.choice(["tanh", "abs"]), scores)
            case "round":
                return self.cast(self.cast(scores, pick.choice([DType.BF16, DType.F16])), F32)
        return self.apply("maximum", scores, low)


def random_tensors(seed):
    generator = torch.Generator().manual_seed(seed)
    positions = torch.randint(-3, KEYS + 3, (BASE.queries,), generator=generator)
    positions[:2] = torch.tensor([2**63 - 4, 2**31 - 4]) * (-1) ** seed
    return {
        "product": torch.randn(ROWS, KEYS, generator=generator) * 10 ** (seed % 5),
        "positions": positions,
        "present": torch.rand(KEYS, generator=generator) < 0.7,
        "bias": torch.randn(KEYS, generator=generator),
    }


@pytest.mark.parametrize(
    "seeds", [range(200), pytest.param(range(200, 3000), marks=[pytest.mark.slow, pytest.mark.full])]
)
def test_the_bounds_of_random_masks_are_sound(seeds):
    skipping = 0
    for seed in seeds:
        builder = RandomScores(seed)
        value = builder.product
        for _ in range(builder.pick.randint(1, 3)):
            value = builder.step(value)
        program, mask = builder.mask(value)
        tensors = random_tensors(seed)
        scores = evaluate(program, tensors)[-1]

        skipped = ~within(mask.seen, tensors)
        assert not (scores[skipped] > mask.ceiling).any(), seed
        skipping += bool(skipped.any())
        interior = within(mask.interior, tensors)
        shorter = evaluate(mask.interior_scores, tensors)[-1]
        torch.testing.assert_close(shorter[interior], scores[interior], rtol=0, atol=0, equal_nan=True, msg=str(seed))
        values = evaluate(mask.scores, tensors)
        torch.testing.assert_close(values[-1], scores, rtol=0, atol=0, equal_nan=True, msg=str(seed))
        for threshold in mask.thresholds:
            is_before = torch.arange(KEYS) < evaluate(threshold.key, tensors)[-1]
            assert torch.equal(values[threshold.value], is_before == threshold.before), seed
    assert skipping > len(seeds) / 10


def _causal(scores):
    return scores.test("le", scores.key(), scores.query())


def _selected(scores, seen):
    return scores.apply("where", seen, scores.product, scores.number(-math.inf))


def _window_of_loaded_positions(scores):
    distance = scores.apply("sub", scores.load("positions", DType.I64, "m"), scores.key())
    sides = (scores.test(kind, distance, scores.constant(end, DType.I64)) for kind, end in (("ge", 0), ("lt", 4)))
    return _selected(scores, scores.apply("and", *sides))


def _two_sided_window(scores):
    distance = scores.apply("abs", scores.apply("sub", scores.query(), scores.key()))
    return _selected(scores, scores.test("le", distance, scores.constant(3, DType.I64)))


def _prefix(scores):
    in_prefix = scores.test("lt", scores.key(), scores.constant(11, DType.I64))
    return _selected(scores, scores.apply("or", _causal(scores), in_prefix))


def _alibi(scores):
    distance = scores.cast(scores.apply("sub", scores.key(), scores.query()), F32)
    biased = scores.apply("add", scores.product, scores.apply("mul", scores.load("bias", F32, "m"), distance))
    hidden = scores.apply("mul", scores.cast(scores.apply("not", _causal(scores)), F32), scores.number(LEAST))
    return scores.apply("add", biased, hidden)


@pytest.mark.parametrize("build", [_window_of_loaded_positions, _two_sided_window, _prefix, _alibi])
def test_the_bounds_of_a_common_mask_are_tight(build):
    builder = Scores()
    program, mask = builder.mask(build(builder))
    tensors = random_tensors(0) | {"positions": torch.arange(BASE.queries) + 7}
    assert torch.equal(within(mask.seen, tensors), evaluate(program, tensors)[-1] > -1e30)
    assert not any(op.dtype is DType.BOOL for op in mask.interior_scores)


@pytest.mark.parametrize("dtype", [DType.BF16, DType.F16, DType.F32])
def test_an_added_mask_with_padding_leaves_only_the_padding_to_the_interior(dtype):
    layer = replace(BASE, dtype=dtype, causal=True, window=5, padding=True, adds_mask=True)
    mask = mask_of(layer.region)
    assert within(mask.seen, {}).sum(1).tolist() == [5] * ROWS
    assert torch.finfo(dtype.torch).min <= mask.ceiling < torch.finfo(dtype.torch).min / 2
    assert [op.kind for op in mask.interior_scores if op.dtype is DType.BOOL] == ["load"]


def test_a_mask_that_a_large_score_could_outweigh_skips_nothing():
    scores = Scores()
    added = scores.apply("where", _causal(scores), scores.number(0.0), scores.number(-1e4))
    _, mask = scores.mask(scores.apply("add", scores.product, added))
    assert not any(mask.seen)


@pytest.mark.parametrize(
    ("dtype", "is_causal_last", "skips"), [(DType.BOOL, False, True), (F32, True, True), (F32, False, False)]
)
def test_a_padding_of_floats_that_is_added_last_could_undo_a_causal_mask(dtype, is_causal_last, skips):
    """`(1 - present) * finfo.min` is +3.4e38 where `present` is 2."""
    scores = Scores()
    absent = scores.apply("sub", scores.number(1.0), scores.cast(scores.load("present", dtype, "n"), F32))
    steps = [
        lambda value: scores.apply("where", _causal(scores), value, scores.number(LEAST)),
        lambda value: scores.apply("add", value, scores.apply("mul", absent, scores.number(LEAST))),
    ]
    first, last = steps[::-1] if is_causal_last else steps
    _, mask = scores.mask(last(first(scores.product)))
    assert any(mask.seen) == skips
