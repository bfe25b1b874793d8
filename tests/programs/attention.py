"""Attention regions that are made by hand, with their tensors and what plain PyTorch computes from those."""

from dataclasses import dataclass

import torch

from torch_mma_backend.ir import Access, Attention, Buffer, Builder, DType, Memory, Op, Size, Store, Types
from torch_mma_backend.ir.indexing import spread
from torch_mma_backend.ir.sizes import evaluate, prod
from torch_mma_backend.ir.verify import verify_region

F32 = DType.F32
SOFT_CAP = 5.0


@dataclass(frozen=True)
class Layer:
    """One attention layer. The query heads of a group are rows of one head, and the output is [B, Q, heads, D].

    The last query stands at the last key, unless `from_cache` has a tensor say where each query stands.
    """

    sequences: Size = 1
    kv_heads: int = 2
    group: int = 1
    queries: Size = 64
    keys: Size = 64
    head_size: int = 64
    value_size: int = 0  # or else the head size
    dtype: DType = DType.BF16
    tf32: bool = False
    rounds: bool = True  # each step of the scores is rounded as in eager, and not kept in f32 as in SDPA
    causal: bool = False
    window: int = 0
    from_cache: bool = False
    padding: bool = False  # a tensor of booleans says which keys each sequence has
    adds_mask: bool = False  # the type's least number is added, as Transformers does, where else -inf is selected
    bias: bool = False  # a tensor [heads, Q, keys] is added
    soft_cap: bool = False
    sinks: bool = False
    is_safe: bool = False
    from_sdpa: bool = False
    keys_last: bool = False  # K and V are stored as [B, heads, D, keys]

    @property
    def region(self):
        batch = prod([self.sequences, self.kv_heads])
        rows = prod([self.group, self.queries])
        sequence, head = spread("b", self.sequences, self.kv_heads)
        query, member = spread("m", self.queries, self.group)
        (n,) = spread("n", self.keys)
        value_size = self.value_size or self.head_size
        buffers = {buffer.name: buffer for buffer in self._inputs()}
        out = Buffer.dense("out", self.dtype, self.sequences, self.queries, self.kv_heads, self.group, value_size)

        def load(name, *index_map):
            buffer = buffers[name]
            return Op("load", buffer.dtype, memory=Memory(name, Access.of(index_map, buffer.strides)))

        def position(dimension, offset=0):
            return Op("position", DType.I64, memory=Memory("", Access.of((dimension,), (1,), offset)))

        scores = self._scores(
            key=position(n),
            query=load("positions", query) if self.from_cache else position(query, self.keys - self.queries),
            present=load("present", sequence, n) if self.padding else None,
            bias=load("bias", head, member, query, n) if self.bias else None,
        )
        result = Builder()
        stored = result.cast(result.add(Op("product", F32, index=0)), self.dtype)
        written = Access.of((sequence, query, head, member, *spread("n", value_size)), out.strides)
        parts = Attention(
            queries=(load("q", sequence, head, member, query, *spread("k", self.head_size)),),
            keys=(load("k", sequence, head, n, *spread("k", self.head_size)),),
            values=(load("v", sequence, head, *spread("k", self.keys), *spread("n", value_size)),),
            head_size=self.head_size,
            value_size=value_size,
            key_count=self.keys,
            scores=scores,
            epilogue=tuple(result.ops),
            stores=(Store(stored, Memory("out", written)),),
            sink=(load("sinks", head, member),) if self.sinks else None,
            is_safe=self.is_safe,
            from_sdpa=self.from_sdpa,
        )
        multiplied = DType.TF32 if self.tf32 else self.dtype
        types = Types(multiplied, multiplied, F32, self.dtype)
        return verify_region(parts.region(batch, rows, types, tuple(buffers.values()), (out,)))

    def _inputs(self):
        heads = self.kv_heads, self.group
        yield Buffer.dense("q", self.dtype, self.sequences, *heads, self.queries, self.head_size)
        for name, size in (("k", self.head_size), ("v", self.value_size or self.head_size)):
            dense = Buffer.dense(name, self.dtype, self.sequences, self.kv_heads, self.keys, size)
            strides = (*dense.strides[:2], 1, self.keys) if self.keys_last else dense.strides
            yield Buffer(name, self.dtype, dense.shape, strides)
        if self.from_cache:
            yield Buffer.dense("positions", DType.I64, self.queries)
        if self.padding:
            yield Buffer.dense("present", DType.BOOL, self.sequences, self.keys)
        if self.bias:
            yield Buffer.dense("bias", self.dtype, *heads, self.queries, self.keys)
        if self.sinks:
            yield Buffer.dense("sinks", F32, *heads)

    def _scores(self, key, query, present, bias):
        builder = Builder()

        def rounded(value):
            return builder.cast(builder.cast(value, self.dtype), F32) if self.rounds else value

        def times(value, factor):
            return rounded(builder.apply("mul", value, builder.constant(factor, F32)))

        scores = times(rounded(builder.add(Op("product", F32, index=0))), self.head_size**-0.5)
        if self.soft_cap:
            scores = times(rounded(builder.apply("tanh", times(scores, 1 / SOFT_CAP))), SOFT_CAP)
        if bias:
            scores = rounded(builder.apply("add", scores, builder.cast(builder.add(bias), F32)))
        conditions = [builder.add(present)] if present else []
        if self.causal:
            conditions.append(builder.apply("le", builder.add(key), builder.add(query), dtype=DType.BOOL))
        if self.window:
            before = builder.apply("sub", builder.add(query), builder.constant(self.window, DType.I64))
            conditions.append(builder.apply("gt", builder.add(key), before, dtype=DType.BOOL))
        if conditions:
            seen = conditions[0]
            for condition in conditions[1:]:
                seen = builder.apply("and", seen, condition)
            if self.adds_mask:
                least = builder.constant(torch.finfo(self.dtype.torch).min, self.dtype)
                mask = builder.apply("where", seen, builder.constant(0.0, self.dtype), least)
                scores = rounded(builder.apply("add", scores, builder.cast(mask, F32)))
            else:
                scores = builder.apply("where", seen, scores, builder.constant(float("-inf"), F32))
        return builder.finish([scores])[0]

    def tensors(self, seed=0, **symbols):
        """Returns random inputs by name. With `padding`, the first third of the first sequence's keys is absent."""
        generator = torch.Generator().manual_seed(seed)
        found = {}
        for buffer in self._inputs():
            shape = [evaluate(size, symbols) for size in buffer.shape]
            strides = [evaluate(size, symbols) for size in buffer.strides]
            tensor = torch.empty_strided(shape, strides, dtype=buffer.dtype.torch)
            found[buffer.name] = tensor.copy_(torch.randn(shape, generator=generator))
        keys = evaluate(self.keys, symbols)
        if self.from_cache:
            found["positions"] = torch.arange(evaluate(self.queries, symbols)) + keys // 2
        if self.padding:
            found["present"].fill_(True)[0, : keys // 3] = False
        return found

    def eager(self, tensors, dtype=None):
        """Computes the layer in plain PyTorch, in its own type or in `dtype`."""
        dtype = dtype or self.dtype.torch
        q, k, v = (tensors[name].to(dtype) for name in "qkv")
        scores = q @ k[:, :, None].mT * self.head_size**-0.5
        if self.soft_cap:
            scores = torch.tanh(scores * (1 / SOFT_CAP)) * SOFT_CAP
        if self.bias:
            scores = scores + tensors["bias"].to(dtype)
        queries, keys = scores.shape[-2:]
        key = torch.arange(keys)
        query = (tensors["positions"] if self.from_cache else torch.arange(queries) + keys - queries)[:, None]
        seen = tensors["present"][:, None, None, None] if self.padding else torch.tensor(True)
        seen = seen & (key <= query) if self.causal else seen
        seen = seen & (key > query - self.window) if self.window else seen
        if self.adds_mask:
            masked = scores.to(self.dtype.torch) + torch.finfo(self.dtype.torch).min
            scores = torch.where(seen, scores, masked.to(dtype))
        else:
            scores = scores.masked_fill(~seen, float("-inf"))
        scores = scores.to(torch.promote_types(dtype, torch.float32))
        if self.sinks:
            sinks = tensors["sinks"][..., None, None].expand(*scores.shape[:-1], 1)
            scores = torch.cat([scores, sinks.to(scores.dtype)], -1)
        probabilities = scores.softmax(-1)
        if self.is_safe:
            probabilities = probabilities.masked_fill(scores.isneginf().all(-1, keepdim=True), 0)
        return (probabilities[..., :keys].to(dtype) @ v[:, :, None]).permute(0, 3, 1, 2, 4)
