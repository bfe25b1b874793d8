"""Random regions, sizes, layouts, types, options and targets, each compiled within 30 s and 2 GB, with no hazard.

`python -m tests.machine_code.fuzz FIRST KERNELS` starts at seed FIRST, and stops after so many kernels.
"""

import random
import sys
import time
from collections import Counter
from contextlib import contextmanager
from functools import partial
from itertools import pairwise

import torch
import torch.nn.functional as F

from tests.harness.built import build
from tests.machine_code.capped import capped
from tests.passes.attention import spellings
from tests.passes.attention.running import attention_in
from tests.programs.back_to_back import at_any_size
from tests.programs.regions import product
from tests.support import findings
from torch_mma_backend.codegen.parameters import Role
from torch_mma_backend.errors import CompileError
from torch_mma_backend.runtime.check import ranked_schedules
from torch_mma_backend.runtime.kernels import NeedsNewerTriton, TooLarge
from torch_mma_backend.runtime.module import module_for
from torch_mma_backend.strategies.vendor import VENDOR
from torch_mma_backend.targets import SIBLINGS, TARGETS
from torch_mma_backend.tools.workloads.formats import FORMATS
from torch_mma_backend.tools.workloads.program import Draw

SIZES = (1, 2, 3, 8, 13, 16, 17, 32, 40, 64, 100, 128, 256, 520, 768, 1024, 1364, 2048, 4096, 8192, 14336, 50257)
HIDDEN = (1, 8, 16, 48, 64, 64, 96, 128, 200, 256, 384, 1000)
HEAD_SIZES = (8, 40, 64, 128, 64, 128, 80, 96, 100, 192, 256)
FLOATS = (*[torch.bfloat16, torch.float16] * 3, torch.float32, torch.float32, torch.float64)
EPILOGUES = (
    "y", "y + bias", "F.gelu(y + bias)", "y.relu() + like", "(y, F.silu(y))", "y.float().tanh()", "y * like.sigmoid()",
    "torch.where(like > 0, y, -y)", "y.mT.contiguous()", "(y > 0, y.sin())", "y.to(torch.int32) + 1", "y.double()",
    "y * (1.702 * y).sigmoid()", "F.gelu(y, approximate='tanh') * like", "y.tanh()",
    "y.max(-1)", "y.float().logsumexp(-1)", "(y.argmin(-2), y.sum(-1))", "(y + bias).topk(min(y.shape[-1], 20))",
    "y.float().log_softmax(-1).gather(-1, like[..., :1].long().expand(*y.shape[:-1], 1))",
    "(y, y.float().logsumexp(-1))",
)  # fmt: skip
SCHEDULES_OF_A_REGION = 4


def is_attention(seed):
    return seed % 8 == 7


class Problem:
    """One random program on meta tensors: `source` defines `fn`, and `args` are its arguments."""

    def __init__(self, seed):
        self.random = pick = random.Random(seed)
        self.target = pick.choice([*TARGETS, *TARGETS, *["sm_90", "gfx942"] * 4, *SIBLINGS])
        self.dtype = pick.choice(FLOATS)
        self.args = {}
        self.lines = []
        self.m, self.n, self.k = (pick.choice(SIZES) for _ in "mnk")
        self.dynamic = pick.choice(["", "", "", "m", "m", "m", "n", "k", "mk", "mnk"])
        self.options = {
            "data_tiling": pick.choice(["auto"] * 6 + ["weights", "full"]),
            "batch_invariant": pick.random() < 0.08,
        }
        self.tf32 = pick.random() < 0.5
        self.f16_accumulation = pick.random() < 0.1
        kinds = [self.dense] * 3 + [self.gated, self.siblings, self.batched, self.prologue, self.gathered, self.chain]
        kinds += [self.normed, self.handed_over, self.rotary, self.checkpoint, self.nvfp4]
        kinds += [self.weight_only, self.int8, self.fp8, self.grouped, self.convolution]
        result = self.attention() if is_attention(seed) else pick.choice(kinds)()
        if result:
            self.tensor("bias", "n", dtype=result)
            self.tensor("like", "mn", dtype=result)
            self.lines.append(f"return {pick.choice(EPILOGUES)}")
        self.source = "\n    ".join([f"def fn({', '.join(self.args)}):", *self.lines])

    def __str__(self):
        tensors = {name: (t.dtype, tuple(t.shape), t.stride()) for name, t in self.args.items()}
        return f"{self.target} dynamic={self.dynamic!r} tf32={self.tf32} {self.options}\n{self.source}\n{tensors}"

    def tensor(self, name, axes, dtype=None, layout=None, weight=False):
        """`axes` holds letters, or sizes. A matrix may be transposed, or have gaps between its rows."""
        shape = [getattr(self, axis) if isinstance(axis, str) else axis for axis in axes]
        layout = layout or self.random.choice(["rows", "rows", "columns", "gaps"] if len(shape) > 1 else ["rows"])
        empty = partial(torch.empty, dtype=dtype or self.dtype, device="meta")
        if layout == "columns":
            tensor = empty([*shape[:-2], shape[-1], shape[-2]]).mT
        else:
            tensor = empty([*shape[:-1], shape[-1] + (3 if layout == "gaps" else 0)])[..., : shape[-1]].detach()
        tensor = torch.nn.Parameter(tensor, requires_grad=False) if weight else tensor
        for dim, axis in enumerate(axes):
            if isinstance(axis, str) and axis in self.dynamic and not weight:
                torch._dynamo.maybe_mark_dynamic(tensor, dim)
        self.args[name] = tensor

    def operands(self, *weights):
        self.tensor("x", "mk")
        for name in weights:
            self.tensor(name, "nk", weight=self.options["data_tiling"] == "weights")

    def dense(self):
        self.operands("w")
        self.lines.append("y = F.linear(x, w)")
        return self.dtype

    def gated(self):
        self.operands("w", "v")
        form = self.random.choice(["F.silu(F.linear(x, w)) * F.linear(x, v)", "F.linear(x, w) + F.linear(x, v)"])
        self.lines.append(f"y = {form}")
        return self.dtype

    def siblings(self):
        self.operands("w", "v")
        self.tensor("u", [self.random.choice(SIZES), "k"])
        self.lines.append("return F.linear(x, w), F.linear(x, v).relu(), F.linear(x, u)")

    def batched(self):
        batch = self.random.choice([2, 12, 4096])
        self.tensor("x", [batch, "m", "k"])
        self.tensor("w", [batch, "k", "n"])
        self.lines.append("y = torch.bmm(x, w)")
        return self.dtype

    def prologue(self):
        self.tensor("x", "mk", dtype=self.random.choice([*FLOATS, torch.int8, torch.bool]))
        self.tensor("w", "nk", dtype=self.random.choice(FLOATS))
        self.tensor("keep", "mk", dtype=torch.bool)
        left = self.random.choice(["x.to({0})", "x.to({0}) * keep", "x.to({0}).relu()"])
        self.lines.append(f"y = F.linear({left}, w.to({{0}}))".format(self.dtype))
        return self.dtype

    def gathered(self):
        along = self.random.choice("mmk")
        self.tensor("table", [300, "k" if along == "m" else "m"])
        self.tensor("rows", along, dtype=self.random.choice([torch.int32, torch.int64]))
        self.tensor("w", "nk")
        self.lines.append(f"y = F.linear(table[rows]{'.T' if along == 'k' else ''}, w)")
        return self.dtype

    def chain(self):
        self.n, self.k = (size if self.random.random() < 0.3 else min(size, 96) for size in (self.n, self.k))
        self.dynamic = "m" if "m" in self.dynamic else ""
        hidden = [self.random.choice(HIDDEN) for _ in range(self.random.choice([1, 1, 2, 4]))]
        self.tensor("x", "mk")
        self.lines.append("y = x")
        for i, (k, n) in enumerate(pairwise([self.k, *hidden, self.n])):
            self.tensor(f"w{i}", [n, k])
            activation = self.random.choice(["{}", "{}.relu()", "F.gelu({})", *["y + {}.tanh()"] * (n == k)])
            self.lines.append("y = " + activation.format(f"F.linear(y, w{i})"))
        return self.dtype

    def normed(self):
        self.operands("w")
        self.tensor("gain", "k")
        norm = self.random.choice(["F.rms_norm(x, gain.shape, gain)", "F.layer_norm(x, gain.shape, gain, gain)"])
        self.lines.append(f"y = F.linear({norm}, w)")
        return self.dtype

    def handed_over(self):
        self.dynamic = ""
        self.operands("w", "v")
        self.lines += ["h = F.linear(x, w).relu()", "return h, F.rms_norm(h, h.shape[-1:]) @ v"]

    def rotary(self):
        head = self.random.choice([16, 64, 128, 256])
        self.dynamic = "m" if "m" in self.dynamic else ""
        self.n = head * self.random.choice([1, 3, 8, 32])
        self.operands("w")
        self.tensor("turn", ["m", 1, head // 2], layout="rows")
        self.tensor("at", "m", dtype=torch.int64)
        self.tensor("cache", [1000, self.n // head, head], layout="rows")
        cut, join = self.random.choice([("y.chunk(2, -1)", "cat"), ("y[..., ::2], y[..., 1::2]", "stack")])
        self.lines.append(f"y = F.linear(x, w).unflatten(1, (-1, {head}))")
        if self.random.random() < 0.5:
            self.lines.append(f"y = F.rms_norm(y, [{head}])")
        self.lines += [f"a, b = {cut}", f"cache[at] = torch.{join}((a * turn - b, b * turn + a), -1).flatten(2)"]

    def checkpoint(self):
        self.n, self.k = (-(-size // 128) * 128 for size in (self.n, self.k))
        self.dynamic = "m" if "m" in self.dynamic else ""
        name = self.random.choice(list(FORMATS))
        self.tensor("x", "mk")
        tensors = {
            f"t{i}": tensor for i, tensor in enumerate(FORMATS[name].random(Draw("meta", self.dtype), self.n, self.k))
        }
        self.args |= tensors
        if self.m % 2:
            self.lines.append("x = F.rms_norm(x, x.shape[-1:], x[0], 1e-6)")
        self.lines.append(f"y = FORMATS[{name!r}].linear(x, {', '.join(tensors)})")
        return self.dtype

    def nvfp4(self):
        self.n = -(-self.n // 128) * 128
        self.k = -(-self.k // 64) * 64
        self.dynamic = ""
        self.tensor("x", ["m", self.k // 2], torch.float4_e2m1fn_x2, "rows")
        self.tensor("w", [self.k // 2, "n"], torch.float4_e2m1fn_x2, "columns")
        for name, lines in ("sa", -(-self.m // 128) * 128), ("sb", self.n):
            self.tensor(name, [lines * self.k // 16], torch.float8_e4m3fn)
        self.lines.append("y = torch._scaled_mm(x, w, sa, sb, out_dtype=torch.bfloat16)")
        return torch.bfloat16

    def weight_only(self):
        self.k = -(-self.k // 128) * 128
        self.dynamic = self.dynamic.replace("k", "").replace("n", "")
        self.tensor("x", "mk")
        kind = self.random.choice(["int8", "fp8", "int4", "int4"])
        frozen = self.options["data_tiling"] == "weights"
        if kind == "int4":
            self.tensor("codes", ["n", self.k // 2], torch.uint8, "rows", frozen)
            group = self.random.choice([16, 32, 64, 128, 128])
            self.tensor("scales", ["n", self.k // group, 1], layout="rows", weight=frozen)
            self.lines.append(f"w = torch.stack((codes & 15, codes >> 4), -1).view({self.n}, -1, {group}).to(x.dtype)")
            self.lines.append("y = F.linear(x, ((w - 8) * scales).flatten(1))")
        else:
            self.tensor("codes", "nk", torch.int8 if kind == "int8" else self.fp8_type, weight=frozen)
            self.tensor("scales", ["n", 1], layout="rows", weight=frozen)
            self.lines.append("y = F.linear(x, codes.to(x.dtype) * scales)")
        return self.dtype

    def int8(self):
        self.tensor("x", "mk", torch.int8)
        self.tensor("w", "kn", torch.int8)
        self.lines.append("y = (torch._int_mm(x, w) * 0.5).bfloat16()")
        return torch.bfloat16

    @property
    def fp8_type(self):
        return torch.float8_e4m3fnuz if self.target == "gfx942" else torch.float8_e4m3fn

    def fp8(self):
        scaling = self.random.choice(["tensor", "row", "row", "block", "mx"])
        multiple = 128 if scaling in ("block", "mx") else 16
        self.n, self.k = (-(-size // multiple) * multiple for size in (self.n, self.k))
        self.dynamic = "m" if "m" in self.dynamic and scaling != "mx" else ""
        dtype = torch.float8_e4m3fn if scaling == "mx" else self.fp8_type
        self.tensor("x", "mk", dtype, "rows")
        self.tensor("w", "kn", dtype, "columns")
        shapes = {
            "tensor": ([1, 1], [1, 1]),
            "row": (["m", 1], [1, "n"]),
            "block": (["m", self.k // 128], [self.k // 128, self.n // 128]),
            "mx": ([-(-self.m // 128) * 128 * self.k // 32], [self.n * self.k // 32]),
        }
        for name, shape in zip(("sa", "sb"), shapes[scaling], strict=True):
            layout = "columns" if scaling == "block" else "rows"
            self.tensor(name, shape, torch.float8_e8m0fnu if scaling == "mx" else torch.float32, layout)
        fast = self.random.random() < 0.3
        self.lines.append(f"y = torch._scaled_mm(x, w, sa, sb, out_dtype=torch.bfloat16, use_fast_accum={fast})")
        return torch.bfloat16

    def grouped(self):
        self.dtype = torch.bfloat16
        count = self.random.choice([1, 3, 8, 128])
        self.m, self.n, self.k = (-(-size // 16) * 16 for size in (self.m, self.n, self.k))
        self.dynamic = "m" if "m" in self.dynamic else ""
        self.tensor("ends", [count], torch.int32)
        self.tensor("x", "mk", layout="rows")
        if self.random.random() < 0.25:
            self.tensor("grad", "mn", layout="rows")
            self.lines.append("return torch._grouped_mm(x.T, grad, ends)")
            return None
        if self.random.random() < 0.25:
            self.tensor("w", [count, "k", "n"], torch.float8_e4m3fn, "columns")
            self.tensor("x", "mk", torch.float8_e4m3fn, "rows")
            self.tensor("sa", "m", torch.float32)
            self.tensor("sb", [count, "n"], torch.float32, "rows")
            self.lines.append("y = torch._scaled_grouped_mm(x, w, sa, sb, ends, out_dtype=torch.bfloat16)")
            return self.dtype
        self.tensor("w", [count, "k", "n"], layout=self.random.choice(["rows", "columns"]))
        self.tensor("order", "m", torch.int64)
        self.tensor("biases", [count, "n"], layout="rows")
        rows = self.random.choice(["x", "x[order]"])
        self.lines.append(f"y = torch._grouped_mm({rows}, w, ends){self.random.choice(['', ' + biases[order]'])}")
        if self.random.random() < 0.5:
            halves = self.random.choice(["y.chunk(2, -1)", "y[:, ::2], y[:, 1::2]"])
            self.lines += [f"gate, up = {halves}", f"return {self.random.choice(['F.silu(gate)', 'gate'])} * up"]
            return None
        if self.random.random() < 0.3:
            self.lines.append("return torch.empty_like(y).index_put((order,), y)")
            return None
        return self.dtype

    def convolution(self):
        window, channels = self.random.choice([(1, 64), (1, 3), (4, 3), (16, 3), (2, 96)])
        self.tensor("x", [self.random.choice([1, 8]), channels, 14 * window, 14 * window], layout="rows")
        self.tensor("w", ["n", channels, window, window], layout="rows")
        self.lines.append(f"return F.conv2d(x, w, stride={window}).relu()")

    def attention(self):
        pick = self.random
        self.m = pick.choice([1, 1, 4, 17, 100, 1024, 4096])
        self.n = pick.choice([13, 64, 520, 4096, 50257])
        self.dtype = torch.float32 if self.dtype is torch.float64 else self.dtype
        batch = pick.choice([1, 2, 64])
        head = pick.choice(HEAD_SIZES)
        self.tensor("q", [batch, spellings.HEADS, "m", head])
        self.tensor("k", [batch, 2, "n", head])
        self.tensor("v", [batch, 2, "n", pick.choice([head, head, *HEAD_SIZES[:4]])])
        names = "plain causal_by_triu window_and_soft_cap alibi table_of_biases sink_after divided_last math_kernel"
        self.lines.append(f"return spellings.{pick.choice(names.split())}(q, *map(spellings.expanded, (k, v)))")

    @contextmanager
    def precision(self):
        matmul = torch.backends.cuda.matmul
        before = matmul.fp32_precision, matmul.allow_fp16_accumulation
        matmul.fp32_precision = "tf32" if self.tf32 else "ieee"
        matmul.allow_fp16_accumulation = self.f16_accumulation
        try:
            yield
        finally:
            matmul.fp32_precision, matmul.allow_fp16_accumulation = before

    def specs(self):
        torch.compiler.reset()
        space = {"torch": torch, "F": F, "FORMATS": FORMATS, "spellings": spellings, "__name__": __name__}
        exec(self.source, space)
        with self.precision(), torch.no_grad(), at_any_size():
            find = attention_in if "spellings" in self.source else findings
            found = find(space["fn"], *self.args.values(), target=self.target, **self.options)
        return [pair.spec for pair in found if pair.spec]

    def kernels(self):
        """Some of all that a GPU might compile: (a kernel, its misaligned arguments, whether offsets are wide)."""
        for spec in self.specs():
            choices = [(v, schedule) for v in spec.plan.variants for schedule in ranked_schedules(spec, v)]
            planned = self.random.choice(spec.plan.variants)
            chosen = [(planned, planned.schedule), *self.random.choices(choices, k=SCHEDULES_OF_A_REGION - 1)]
            if self.random.random() < 0.3 and not spec.vendor_refusal:
                chosen.append((planned, VENDOR))
            if planned.unaligned and self.random.random() < 0.3:
                chosen.append((planned, planned.unaligned))
            for variant, schedule in dict.fromkeys(chosen):
                for kernel in module_for(spec, variant, schedule).kernels(schedule):
                    aligned = [p.name for p in kernel.kernel.parameters if p.role in (Role.POINTER, Role.STRIDE)]
                    misaligned = self.random.sample(aligned, 1) if aligned and self.random.random() < 0.15 else []
                    may_widen = any(p.role is Role.INDEX for p in kernel.kernel.parameters)
                    yield schedule, kernel, frozenset(misaligned), may_widen and self.random.random() < 0.15


def compile_one(kernel, misaligned, wide):
    try:
        if misaligned or wide:
            kernel.compile(misaligned, wide)
            return "compiled"
        code = kernel.machine_code()
    except TooLarge:
        return "too large"  # which the runtime finds out too, and then steps on
    except NeedsNewerTriton:
        return "needs a newer Triton"
    except CompileError as error:  # a known hazard too, for which the runtime would quietly step on
        return f"FAILED: {error}"
    return "spills" if code.spills else "serialised" if code.serialises_wgmma else "compiled"


def outcomes(seed):
    """What became of each of one problem's kernels, and a description of it."""
    build(product(16, 16, 16), "sm_80")  # Triton's start-up, once for all the children
    problem = Problem(seed)
    for schedule, kernel, misaligned, wide in problem.kernels():
        start = time.monotonic()
        try:
            outcome = capped(partial(compile_one, kernel, misaligned, wide))
        except ChildProcessError as error:
            outcome = f"FAILED: {error}"
        seconds = time.monotonic() - start
        yield (
            outcome,
            f"seed {seed}, {seconds:.0f} s, {kernel.kernel.name}, {schedule}, {set(misaligned)}, {wide=}: {problem}",
        )


if __name__ == "__main__":
    seed, wanted = map(int, sys.argv[1:])
    counts = Counter()
    while counts.total() < wanted:
        for outcome, what in outcomes(seed):
            counts[outcome.partition(":")[0]] += 1
            if outcome.startswith(("FAILED", "serialised")):
                print(f"{outcome}\n{what}\n", flush=True)
        seed += 1
        if seed % 20 == 0:
            print(f"before seed {seed}: {dict(counts)}", flush=True)
    print(f"before seed {seed}: {dict(counts)}")
    sys.exit(bool(counts["FAILED"]))
