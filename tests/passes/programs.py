"""Writes random programs of matmuls, views, pointwise operators, joins, reductions and mutation, for `fuzz.py`.

Values are whole numbers that their types hold exactly, so a compiled program must equal eager to the bit. Each line
runs in eager as it is written, once for each number of rows, and is dropped if eager refuses it.
"""

import copy
import random
from dataclasses import dataclass

import torch
import torch.nn.functional as F

from tests.support import DEVICE

ROWS = (14, 22)  # a size that is a pair has one value for each run
WIDTHS = (1, 4, 6, 16, 24, 32, 34)
NAMES = {"torch": torch, "F": F}
_EXACT = {torch.bfloat16: 256, torch.float16: 2048, torch.float32: 2048, torch.float64: 2048}

# Each form, and how large its arguments may be for int8 and bf16 to hold its result.
_POINTWISE = [
    ("{x} + {y}", 60), ("{y} - {x}", 60), ("{x} * {y}", 8), ("{x}.relu()", 60), ("torch.maximum({x}, {y})", 60),
    ("torch.where({x} > {y}, {x}, -{y})", 60), ("1 - {x}", 60), ("({x}.double() * 2).to({x}.dtype)", 60),
    ("{x} * ({y} != 0)", 60), ("{x}.abs().flip(0)", 60), ("{x} - {x}.amax(-1, keepdim=True)", 60),
    ("torch.add({x}, {y}, alpha=2)", 30), ("{x} >= {y}", 60), ("{x}.masked_fill({y}.bool(), 3)", 60),
    ("torch.logical_xor({x}, {y})", 60), ("{x}.int() & {y}.to(torch.int8)", 60), ("{x}.long() >> 1", 60),
    ("{x}.to(torch.int8) * 2", 60), ("~{x}.bool() | ({y} < 0)", 60), ("{x}.float().sum().sign()", 60),
    ("({x} / 2).floor()", 60), ("{x}.clamp(min={y})", 60),
]  # fmt: skip
_VIEWS = [
    "{}.transpose(0, -1)", "{}.mT.contiguous()", "{}.flatten(0, -2)", "{}[None]", "{}.chunk(2, -1)[0]",
    "{}.chunk(2, -1)[1]", "{}[..., ::2]", "{}.unflatten(-1, (2, -1)).transpose(0, -2)", "{}[..., 1:]", "{}[0]",
    "{}[0, 0]", "{}[..., :0]",
]  # fmt: skip
_MUTATIONS = [
    "{x}.neg_()", "{x}.relu_()", "{x}[0].zero_()", "{x}.copy_({y})", "{x}.add_({y})", "{x}.masked_fill_({y} > 0, 1)",
    "{x}[..., :1].fill_(1)",
]  # fmt: skip
# In-place updates of `x` by a product `y`.
_UPDATES = [
    "{x}.add_({y})", "{x}.sub_(2 * ({y}))", "{x}.copy_(({y}).relu())", "{x}.mul_(-1).add_({y})", "{x}.copy_({y})",
    "{x}.lerp_({y}, 1)", "{x}[..., :{half}] = ({y})[..., :{half}]",
]  # fmt: skip
_REDUCTIONS = [
    "{x}.float().sum({dim})", "{x}.amax({dim})", "{x}.amin({dim}, keepdim=True)", "{x}.argmax({dim})",
    "{x}.min({dim}).indices", "{x}.topk(2, {dim}).values", "({x} > 0).any({dim})", "({x}.float() * {y}).sum({dim})",
    "{x}.float().square().sum({dim}, keepdim=True)",
]  # fmt: skip
_LAYERS = [
    "({0}).clamp(0, 2)", "({0}).clamp(0, 2)", "({0}).sign()", "({h} + {0}).clamp(-2, 2)",
    "({0}).clamp(0, 2) * ({1}).sign()",
]  # fmt: skip
_NORMS = ["{x} * ({x} * {x}).sum(-1, True).sign()", "{x} - {x}.amax(-1, True)", "{x} * {x}.abs().amax(-1, True).sign()"]
_PAIRINGS = [
    "{y} + torch.cat((-{y}[..., 8:], {y}[..., :8]), -1) * {t}",
    "{y} * {t} + torch.stack((-{y}[..., 1::2], {y}[..., ::2]), -1).flatten(-2)",
    "{y} - {y}.amax(-1, True) + {y}.roll(8, -1) * {t}",
]
_REPEATS = ["{x}.repeat_interleave({count}, 0)", "{x}.repeat({count}, 1, 1)", "torch.cat([{x}] * {count})"]
_MASKS = [
    "{s}", "{s}.masked_fill({key} > {query}, -torch.inf)", "({s} + torch.where({key} <= {query}, 0, -torch.inf))",
    "torch.where(({key} - {query}).abs() < 30, {s}, torch.finfo(torch.float32).min)",
]  # fmt: skip
# How a weight is dequantised, the type of its codes, how many a byte holds, and how many share a scale.
_FORMATS = [
    ("{w}.to({s}.dtype) * {s}", torch.int8, 1, None),
    ("({w}.to({s}.dtype) - 1) * {s}", torch.uint8, 1, None),
    ("({w}.float() * {s}.float()).to({s}.dtype)", torch.float8_e5m2, 1, None),
    ("{w}.to({s}.dtype) * {s}.repeat_interleave(8, 1)", torch.int8, 1, 8),
    ("(torch.stack(({w} >> 4, {w} & 15), -1).flatten(1).to({s}.dtype) - 8) * {s}", torch.uint8, 2, None),
    ("torch.cat(({w} & 15, {w} >> 4), 1).to({s}.dtype) * {s}.repeat_interleave(8, 1)", torch.uint8, 2, 8),
]


@dataclass(eq=False)
class Value:
    name: str
    tensors: tuple[torch.Tensor, ...]  # one for each number of rows

    @property
    def shape(self):
        return [a if a == b else (a, b) for a, b in zip(*(tensor.shape for tensor in self.tensors), strict=True)]

    @property
    def dtype(self):
        return self.tensors[0].dtype

    def __str__(self):
        return self.name


class Program:
    """`inputs` hold what the program is called with, and `values` what later lines may use."""

    rows = ROWS
    widths = WIDTHS
    longest_k = 64
    hidden = 96, 136, 264
    searched = 130, 256, 300
    attending = 0.15  # of the programs have attention

    def __init__(self, seed, dtype, fp8):
        self.seed = seed
        self.dtype = dtype
        self.fp8 = fp8
        self.random = random.Random(seed)
        self.generator = torch.Generator().manual_seed(seed)
        self.lines = []
        self.inputs = []
        self.values = []
        self.known = {}
        self.input(self.rows, self.random.choice(self.widths[1:]))
        self.product()
        steps = {
            self.product: 2.5, self.pointwise: 6, self.view: 3, self.mutate: 1.5,
            self.join: 1.5, self.update: 0.8, self.reduce: 1.5, self.recur: 0.2,
            self.layers: 0.6, self.search: 0.6, self.normed: 0.5, self.rotated: 0.6, self.looked_up: 0.4,
            self.integer_product: 0.4, self.quantised_product: 0.6, self.scaled_product: 0.2, self.grouped_product: 0.5,
        }  # fmt: skip
        attended = []
        attends = random.Random(f"attention {seed}").random() < self.attending
        for i in range(self.random.randint(3, 10)):
            self.random.choices(list(steps), list(steps.values()))[0]()
            if attends and i == 1:
                attended.append(self.attend().name)
        given = {value.name for value in self.inputs}
        computed = [name for name in self.known if name not in given] or sorted(given)
        self.results = [computed[0], self.random.choice(computed), computed[-1]][self.random.randint(0, 2) :] + attended

    def named(self, tensors, usable=True):
        value = Value(f"p{self.seed}_{len(self.known)}", tuple(tensors))
        self.known[value.name] = value
        if usable:
            self.values.append(value)
        return value

    def given(self, tensors, usable=True):
        value = self.named(map(self.placed, tensors), usable)
        self.inputs.append(copy.deepcopy(value))  # later lines may write to it
        return value

    def placed(self, tensor):
        return tensor.to(DEVICE)

    def drawn(self, sizes, low, high):
        return torch.randint(low, high + 1, sizes, generator=self.generator)

    def magnitude(self, value):
        return max((float(tensor.double().abs().max()) for tensor in value.tensors if tensor.numel()), default=0)

    def input(self, *shape, dtype=None, low=-1, high=1, transposed=None, usable=True):
        if transposed is None:
            transposed = len(shape) == 2 and self.random.random() < 0.4
        tensors = []
        for run in range(len(ROWS)):
            sizes = [size[run] if isinstance(size, tuple) else size for size in shape]
            tensor = self.drawn(sizes, low, high).to(dtype or self.dtype)
            tensors.append(tensor.mT.contiguous().mT if transposed else tensor)
        return self.given(tensors, usable)

    def run(self, text, values):
        """The results of a line, or None if eager refuses it."""
        try:
            return [eval(text, NAMES, {value.name: value.tensors[run] for value in values}) for run in range(len(ROWS))]
        except (RuntimeError, IndexError, ValueError, TypeError):
            return None

    def emit(self, text):
        tensors = self.run(text, self.known.values())
        if tensors is None or tensors[0].dim() > 4:
            return None
        value = self.named(tensors)
        self.lines.append(f"{value} = {text}")
        return value

    def pick(self, fits=lambda value: True):
        """The later a value, the likelier."""
        found = [value for value in self.values if fits(value)]
        return self.random.choices(found, [i * i + 1 for i in range(len(found))])[0] if found else None

    def small(self, value, most):
        return value if self.magnitude(value) <= most else self.emit(f"{value}.clamp(-2, 2)")

    def converted(self, value, dtype):
        return value if value.dtype == dtype else self.emit(f"{self.small(value, 60)}.to({dtype})")

    def operand(self, fits=lambda value: True):
        """A value that can stand on the left of a product."""
        found = self.pick(lambda value: value.shape and value.tensors[1].shape[-1] <= self.longest_k and fits(value))
        return found or self.input(self.rows, self.longest_k // 2)

    def aligned_operand(self, dtype, multiple):
        """A matrix of small numbers, with rows that torch's quantised and grouped products accept."""
        widths = range(multiple, self.longest_k // 2 + 1, multiple)
        found = self.operand(lambda a: len(a.shape) == 2 and a.shape[1] in widths and a.tensors[0].is_contiguous())
        found = self.small(found, 2)
        return f"{found}.to({dtype}).contiguous()", *found.shape

    def product(self):
        a = self.converted(self.operand(), self.dtype)
        k = a.shape[-1]
        chance = self.random.random()
        b = self.pick(lambda value: value.shape[:1] == [k] and len(value.shape) <= 2) if chance < 0.4 else None
        if b is None:
            width = self.random.choice(self.widths) if chance < 0.96 else 0
            b = self.input(*self.random.choices([(k, width), (k,), (*a.shape[:-2], k, width)], [8, 1, 2])[0])
        b = self.converted(b, self.dtype)
        most = max((_EXACT[self.dtype] / 2 / max(a.tensors[1].shape[-1], 1)) ** 0.5, 2)
        a = self.small(a, most)
        b = self.small(b, most)
        chance = self.random.random()
        if chance < 0.25 and len(b.shape) == 2:
            self.emit(f"F.linear({a}, {b}.T, {self.input(b.shape[1])})")
        elif chance < 0.4 and len(a.shape) == len(b.shape) == 2:
            bias = self.input(*[a.shape[0], b.shape[1]][self.random.randint(0, 2) :])
            self.emit(f"torch.addmm({bias}, {a}, {b}, alpha=-1, beta={self.random.choice([0, 1, 2])})")
        else:
            self.emit(f"{a} @ {b}")

    def integer_product(self):
        a, _, k = self.aligned_operand(torch.int8, 8)
        self.emit(f"torch._int_mm({a}, {self.input(k, self.random.choice([8, 24]), dtype=torch.int8)})")

    def quantised_product(self):
        a, _, k = self.aligned_operand(self.dtype, 8)
        form, dtype, per_byte, group = self.random.choice(_FORMATS)
        n = self.random.choice(self.widths)
        low, high = (0, 255) if per_byte == 2 else (0 if dtype == torch.uint8 else -3, 3)
        codes = self.input(n, k // per_byte, dtype=dtype, low=low, high=high, usable=dtype == torch.int8)
        scales = self.input(n, k // (group or k), low=1, high=2)  # powers of two, so they commute with rounding
        self.emit(f"F.linear({a}, {form.format(w=codes, s=scales)})")

    def scaled_product(self):
        a, m, k = self.aligned_operand(self.fp8, 16)
        b = self.input(k, 16, dtype=self.fp8, transposed=True, usable=False)
        shapes = self.random.choice([((), ()), ((m, 1), (1, 16))])
        left, right = (self.input(*part, dtype=torch.float32, low=1, high=2, transposed=False) for part in shapes)
        self.emit(f"torch._scaled_mm({a}, {b}, {left}, {right}, out_dtype=torch.bfloat16)")

    def grouped_product(self):
        """Groups of rows, of which some may be empty, or groups of K."""
        a, m, k = self.aligned_operand(torch.bfloat16, 8)
        count = self.random.choice([1, 3, 4])
        n = self.random.choice([8, 24])
        ends = []
        for rows in m if isinstance(m, tuple) else (m, m):
            cuts = sorted(self.random.choice([0, self.random.randint(0, rows)]) for _ in range(count - 1))
            ends.append(torch.tensor([*cuts, rows], dtype=torch.int32))
        ends = self.given(ends, usable=False)
        chance = self.random.random()
        if chance < 0.25:
            self.emit(f"torch._grouped_mm({a}.T, {self.input(m, n, dtype=torch.bfloat16, transposed=False)}, {ends})")
        elif chance < 0.5:
            codes = self.input(count, n, k, dtype=torch.int8)
            scales = self.input(count, n, 1, dtype=torch.bfloat16, low=1, high=2)
            self.emit(f"torch._grouped_mm({a}, ({codes}.bfloat16() * {scales}).mT, {ends})")
        else:
            self.emit(f"torch._grouped_mm({a}, {self.input(count, k, n, dtype=torch.bfloat16)}, {ends})")

    def beside(self, x):
        """A value that broadcasts to `x`."""
        if self.random.random() < 0.6 and (found := self.pick(lambda y: y.shape in (x.shape, []) and y is not x)):
            return found
        shape = (self.random.choice([size, size, 1]) for size in x.shape[self.random.choice([0, 0, 1, 4]) :])
        dtype = self.random.choices([self.dtype, torch.int8, torch.int64, torch.bool], [7, 1, 1, 1])[0]
        return self.input(*shape, dtype=dtype)

    def pointwise(self):
        form, most = self.random.choice(_POINTWISE)
        x = self.small(self.pick(), most)
        self.emit(form.format(x=x, y=self.small(self.beside(x), most) if "{y}" in form else None))

    def view(self):
        x = self.pick(lambda value: value.shape)
        self.emit(self.random.choice(_VIEWS).format(x))

    def mutate(self):
        """Of an input, a result, or a view of either. What is written may be a product that reads the destination."""
        x = self.pick(lambda value: self.magnitude(value) <= 60)
        form = self.random.choice(_MUTATIONS)
        if len(x.shape) == 2 and x.dtype == self.dtype and self.magnitude(x) <= 2 and self.random.random() < 0.4:
            y = f"{x} @ {self.input(x.shape[1], x.shape[1])}"
        else:
            y = f"{self.small(self.beside(x), 60)}.clone()" if "{y}" in form else None
        self.write(form.format(x=x, y=y))

    def write(self, line):
        code = f"exec({line!r})"  # it may be an assignment
        if self.run(code, copy.deepcopy(list(self.known.values()))):
            self.run(code, self.known.values())
            self.lines.append(line)

    def tower(self, a, width):
        """The text of a product of `a`, which is at most 2, with a new weight."""
        return f"{a} @ {self.input(a.shape[-1], width, usable=False)}"

    def small_operand(self, fits=lambda value: len(value.shape) > 1):
        return self.small(self.converted(self.operand(fits), self.dtype), 2)

    def update(self):
        """Of an input, by a product that may read it."""
        a = self.small_operand()
        x = self.pick(lambda value: value.shape[:-1] == a.shape[:-1] and value.dtype == self.dtype)
        if x is None or self.magnitude(x) > 60 or self.random.random() < 0.7:
            x = self.input(*a.shape[:-1], self.random.choice(self.widths))
        half = x.tensors[0].shape[-1] // 2
        self.write(self.random.choice(_UPDATES).format(x=x, y=self.tower(a, x.shape[-1]), half=half))

    def join(self):
        """A `cat` or a `stack` of new products and of values that there are, which a product may then read."""
        a = self.small_operand()
        function = self.random.choice(["cat", "cat", "stack"])
        dim = self.random.choice([-1, -1, 0, 1])
        width = self.random.choice(self.widths)
        ragged = function == "cat" and dim == -1
        pieces = []
        for _ in range(self.random.choice([2, 2, 3, 4, 9])):
            shape = [*a.shape[:-1], self.random.choice(self.widths) if ragged else width]
            chance = self.random.random()
            if chance < 0.6:
                pieces.append(self.emit(self.random.choice(["{}", "({}).relu()"]).format(self.tower(a, shape[-1]))))
            else:
                fits = lambda value, shape=shape: value.shape[:-1] == shape[:-1] and (ragged or value.shape == shape)  # noqa: E731
                found = self.pick(lambda value, fits=fits: value.shape and value.dtype == self.dtype and fits(value))
                pieces.append(found if found and chance < 0.85 else self.input(*shape))
        joined = self.emit(f"torch.{function}([{', '.join(map(str, pieces))}], {dim})")
        if joined and self.random.random() < 0.4 and self.magnitude(joined) * joined.tensors[1].shape[-1] <= 256:
            self.emit(self.tower(joined, self.random.choice(self.widths)))

    def reduce(self):
        x = self.small(self.pick(lambda value: value.shape), 60)
        form = self.random.choice(_REDUCTIONS)
        y = self.small(self.beside(x), 60) if "{y}" in form else None
        self.emit(form.format(x=x, y=y, dim=self.random.choice([-1, -1, 0])))

    def layers(self):
        """A stack of products, which may become a chain. Later lines can use its hidden layers, and so keep them."""
        h = self.small_operand()
        for _ in range(self.random.choice([2, 2, 3, 5])):
            form = self.random.choice(_LAYERS)
            narrow = h.tensors[1].shape[-1] <= self.longest_k
            width = h.shape[-1] if "{h}" in form else self.random.choice(self.widths + self.hidden * narrow)
            if (h := self.emit(form.format(self.tower(h, width), self.tower(h, width), h=h))) is None:
                return

    def search(self):
        """A wide product that is only reduced, so that its kernel does that."""
        a = self.small_operand()
        width = self.random.choice(self.searched)
        scores = f"({self.tower(a, width)} - {self.input(width)})"
        dim = -1
        if self.random.random() < 0.3:
            scores = f"({self.input(width, a.shape[-1], usable=False)} @ {a}.mT)"
            dim = -2
        self.emit(self.random.choice(_REDUCTIONS).format(x=scores, y=-2, dim=dim))

    def normed(self):
        """A row's statistic before a product. Whole numbers allow no square root, so it is a sign or a maximum."""
        a = self.small_operand()
        weight = self.input(a.shape[-1], self.random.choice(self.widths), usable=False)
        self.emit(f"({self.random.choice(_NORMS).format(x=a)}) @ {weight}")

    def rotated(self):
        """Columns in pairs, perhaps reduced over each head, and perhaps written to a cache."""
        a = self.small_operand(lambda value: len(value.shape) == 2)
        heads = self.random.choice([1, 3])
        y = self.emit(f"({self.tower(a, 16 * heads)}).clamp(-2, 2).unflatten(-1, (-1, 16))")
        y = self.emit(self.random.choice(_PAIRINGS).format(y=y, t=self.input(a.shape[0], 1, 16)))
        if y and self.random.random() < 0.6:
            rows = max(len(tensor) for tensor in y.tensors) + 5
            positions = (torch.randperm(rows, generator=self.generator)[: len(tensor)] - 2 for tensor in y.tensors)
            self.write(f"{self.input(rows, heads, 16)}[{self.given(positions, usable=False)}] = {y}")

    def looked_up(self):
        """A weight through a table, or with scales that are gathered along K."""
        a, _, k = self.aligned_operand(self.dtype, 8)
        n = self.random.choice(self.widths)
        codes = self.input(n, k // 2, dtype=torch.uint8, low=0, high=255, usable=False)
        nibbles = f"torch.stack(({codes} & 15, {codes} >> 4), -1).flatten(1)"
        if self.random.random() < 0.5:
            self.emit(f"F.linear({a}, {self.input(16, low=-2, high=2, usable=False)}[{nibbles}.long()])")
        else:
            scales = self.input(n, 3, usable=False)
            groups = self.input(k, dtype=torch.int64, high=2, usable=False)
            self.emit(f"F.linear({a}, ({nibbles} & 3) * {scales}[:, {groups}])")

    def attend(self):
        """Attention whose best key is ahead by 128 or more, so that each row of its softmax is a 1 among zeros."""
        a = self.small_operand(lambda value: len(value.shape) == 2)
        q = self.emit(f"({self.tower(a, 64)}).clamp(-2, 2).unflatten(1, (4, 16)).transpose(0, 1)")
        keys = self.random.choice([self.rows, 40])
        heads = self.random.choice([1, 2, 4])
        repeat = self.random.choice(_REPEATS)
        k, v = (repeat.format(x=self.input(heads, keys, 16), count=4 // heads) for _ in range(2))
        scores = self.emit(f"({q} @ {k}.mT).float()")
        key, query = (f"torch.arange({scores}.shape[{dim}], device={q}.device)" for dim in (2, 1))
        ranked = self.random.choice(_MASKS).format(
            s=f"({scores} * 8192 + {key} * 128)", key=key, query=f"{query}[:, None]"
        )
        self.values.remove(scores)  # a later line that used them would have them stored
        return self.emit(f"{ranked}.softmax(-1).to({q}.dtype) @ {v}")

    def recur(self):
        """An unrolled loop over the slices of one tensor."""
        h = self.small_operand(lambda value: len(value.shape) == 2)
        steps = self.input(3, *h.shape)
        weight = self.input(h.shape[1], h.shape[1], usable=False)
        for i in range(3):
            h = self.emit(f"({steps}[{i}] + {h} @ {weight}).clamp(-2, 2)")


class RealSizeProgram(Program):
    """The same kinds of program at the sizes of real models, on meta tensors: they are counted and never run."""

    widths = (1, 16, 64, 96, 256, 1000, 1024, 4096)
    longest_k = 8192
    hidden = 32, 64, 64, 128, 384
    searched = 1000, 4096, 50257
    attending = 0  # its scores are made for a few keys

    def __init__(self, seed, dtype, fp8):
        self.rows = (random.Random(-seed).choice([8, 200, 4096, 4096, 65536]),) * len(ROWS)
        super().__init__(seed, dtype, fp8)

    def placed(self, tensor):
        return tensor.to("meta")

    def drawn(self, sizes, low, high):
        return torch.empty(sizes, device="meta")

    def magnitude(self, value):
        return 0
