"""Random programs of matmuls, views, pointwise operators and mutation.

Values are whole numbers that their types hold exactly, so the compiled result must equal eager's to the bit.
`python -m tests.passes.fuzz FIRST LAST` checks more batches of ten than CI does.
"""

import random
import sys
from dataclasses import dataclass

import torch

from tests.support import DEVICE, assert_same, compiled, launches, runnable, whole

TARGETS = runnable("gfx942", "sm_90", "gfx1100", "sm_80")
ROWS, OTHER_ROWS = 14, 22
WIDTHS = (1, 4, 6, 16, 24, 34)
_BOUND = 1500  # f16 is exact to 2048
# Plain Inductor closes the gaps of a slice that no matmul touches here, so this batch is held to its strides.
_INDUCTOR_RESTRIDES = {110}


@dataclass(eq=False)
class Value:
    name: str
    tensor: torch.Tensor
    bound: float  # of its magnitude, whatever the inputs
    fresh: bool = False  # no view, so it may be written in place


class Program:
    """Builds one program, running each line in eager as it goes."""

    def __init__(self, seed, dtype):
        self.random, self.dtype, self.prefix = random.Random(seed), dtype, f"p{seed}_"
        self.lines, self.inputs, self.values = [], [], []
        self.input(ROWS, self.random.choice(WIDTHS[1:]))
        self.product()
        for _ in range(self.random.randint(3, 10)):
            self.random.choices([self.product, self.pointwise, self.view, self.mutate], [3, 5, 3, 0.7])[0]()
        computed = [value.name for value in self.values if value not in self.inputs]
        self.results = [computed[0], *self.random.sample(computed, 1), computed[-1]][self.random.randint(0, 2) :]

    def input(self, *shape):
        transposed = len(shape) == 2 and self.random.random() < 0.4
        tensor = whole(*shape[:: -1 if transposed else 1], dtype=self.dtype, low=-1, high=1)
        value = Value(f"{self.prefix}{len(self.values)}", tensor.T if transposed else tensor, 1, fresh=True)
        self.inputs.append(value)
        self.values.append(value)
        return value

    def emit(self, text, bound, *used, fresh=True):
        tensor = eval(text, {"torch": torch}, {value.name: value.tensor for value in used})
        self.values.append(Value(f"{self.prefix}{len(self.values)}", tensor, bound, fresh))
        self.lines.append(f"{self.values[-1].name} = {text}")
        return self.values[-1]

    def pick(self, fits=lambda value: True):
        found = [value for value in self.values if fits(value)]
        return found and self.random.choices(found, [i * i + 1 for i in range(len(found))])[0]

    def small(self, value, most):
        return value if value.bound <= most else self.emit(f"{value.name}.clamp(-2, 2)", 2, value)

    def product(self):
        a = self.small(self.pick(lambda value: value.tensor.dim() >= 2 and value.tensor.shape[-1] <= 64), 4)
        k = a.tensor.shape[-1]
        b = self.random.random() < 0.4 and self.pick(lambda value: value.tensor.dim() == 2 and len(value.tensor) == k)
        b = self.small(b, 4) if b else self.input(k, self.random.choice(WIDTHS))
        bound = a.bound * b.bound * max(k, OTHER_ROWS)
        if self.random.random() < 0.3:
            bias = self.input(b.tensor.shape[1])
            self.emit(f"torch.nn.functional.linear({a.name}, {b.name}.T, {bias.name})", bound + 1, a, b, bias)
        else:
            self.emit(f"{a.name} @ {b.name}", bound, a, b)

    def pointwise(self):
        x = self.small(self.pick(), _BOUND / 2)
        shape = x.tensor.shape
        y = self.random.random() < 0.7 and self.pick(lambda value: value.tensor.shape == shape and value is not x)
        y = y or self.input(*(self.random.choice([size, size, 1]) for size in shape[self.random.randint(0, 1) :]))
        form, largest = self.random.choice(
            [
                ("{x} + {y}", _BOUND / 2), ("{y} - {x}", _BOUND / 2), ("{x} * {y}", 2), ("{x}.relu()", _BOUND),
                ("torch.maximum({x}, {y})", _BOUND), ("torch.where({x} > {y}, {x}, -{y})", _BOUND),
                ("1 - {x}", _BOUND),
                ("({x}.double() * 2).to({x}.dtype)", _BOUND), ("{x} * ({y} != 0)", _BOUND),
                ("{x}.abs().flip(0)", _BOUND), ("{x} - {x}.amax(-1, keepdim=True)", _BOUND),
            ]
        )  # fmt: skip
        y = self.small(y, largest)
        self.emit(form.format(x=x.name, y=y.name), min(max(2 * x.bound, x.bound + y.bound, y.bound) + 1, 1600), x, y)

    def view(self):
        x = self.pick(lambda value: value.tensor.dim() >= 2)
        forms = ["{}.transpose(0, -1)", "{}.mT.contiguous()", "{}.flatten(0, -2)", "{}[None]"][
            : 4 - (x.tensor.dim() > 3)
        ]
        if x.tensor.shape[-1] in (4, 16, 24):
            forms += [
                "{}.chunk(2, -1)[0]",
                "{}.chunk(2, -1)[1]",
                "{}[..., ::2]",
                "{}.unflatten(-1, (2, -1)).transpose(0, -2)",
            ]
        self.emit(self.random.choice(forms).format(x.name), x.bound, x, fresh=False)

    def mutate(self):
        """None of these makes a value larger, so the bounds of its views hold."""
        x = self.pick(lambda value: value.fresh and value.tensor.dim())
        self.lines.append(x.name + self.random.choice([".neg_()", ".relu_()", "[0].zero_()"]))


def check_batch(batch):
    """Ten programs in one graph, since compiling is most of the cost."""
    torch.compiler.reset()
    torch.manual_seed(batch)
    dtype, dynamic = (torch.float32, torch.float16)[batch % 2], batch % 3 == 0
    programs = [Program(10 * batch + i, dtype) for i in range(10)]
    inputs = [value for program in programs for value in program.inputs]
    body = [line for program in programs for line in program.lines]
    body.append(f"return {', '.join(name for program in programs for name in program.results)}")
    source = "\n    ".join([f"def fn({', '.join(value.name for value in inputs)}):", *body])
    exec(source, space := {"torch": torch, "__name__": __name__})
    tiling = "full" if batch % 10 == 7 else "auto"
    run = compiled(space["fn"], TARGETS[batch // 2 % len(TARGETS)], None if dynamic else False, data_tiling=tiling)
    for rows in (ROWS, OTHER_ROWS)[: 1 + dynamic]:
        ours = [_resized(value.tensor, rows) for value in inputs]
        eager = [tensor.clone() for tensor in ours]
        for tensor in ours if dynamic else ():
            for dim in (dim for dim, size in enumerate(tensor.shape) if size == rows):
                torch._dynamo.maybe_mark_dynamic(tensor, dim)
        with launches() as kernels:
            got = run(*ours)
        assert kernels
        want = space["fn"](*eager)
        if batch in _INDUCTOR_RESTRIDES:
            plain = torch.compile(space["fn"], dynamic=False)(*(tensor.clone() for tensor in eager))
            want = [_strided_like(*pair) for pair in zip(plain, want, strict=True)]
        try:
            assert_same((got, ours), (want, eager), exact=True)
        except AssertionError as error:
            error.add_note(source)
            raise


def _strided_like(like, values):
    return like.new_empty_strided(like.shape, like.stride()).copy_(values)


def _resized(like, rows):
    shape = [rows if size == ROWS else size for size in like.shape]
    order = range(like.dim())[:: 1 if like.is_contiguous() else -1]
    values = whole(*shape, low=-1, high=1)
    return torch.empty_permuted(shape, list(order), dtype=like.dtype, device=DEVICE).copy_(values)


if __name__ == "__main__":
    for batch in range(*map(int, sys.argv[1:])):
        check_batch(batch)
        print(f"batch {batch} agrees", flush=True)
