"""Draws whole steps, as people write them: layers with skips, state that is updated, losses, streams.

A step is source text. Activations have one row for each token, and hold small whole numbers, so most lines are exact
in any type. The result of a line that rounds, such as a softmax, is returned but not built on: a rounding must not
decide a later comparison.
"""

import random
from dataclasses import dataclass

ROWS = "rows"  # in a shape: the size that differs from call to call
SLOTS = 24  # of a cache, which is more than any call has rows
WIDTHS = 16, 16, 24, 32
_ENOUGH_WEIGHTS = 5  # more matmuls take more time than they find faults
_ATTENDING = 0.2  # of the steps end in attention

_ACTIVATIONS = ["({}).clamp(-2, 2)", "({}).clamp(-2, 2)", "({}).relu().clamp(max=2)", "F.hardtanh({}, -1, 2)"]
_COMBINATIONS = [
    "({a} + {b}).clamp(-2, 2)", "torch.maximum({a}, {b} - 1)", "torch.where({a} > 0, {a}, {b})", "{a} * {b}.sign()",
    "torch.addcmul({a}, {a}, {b}).clamp(-2, 2)", "torch.lerp({a}, {b}, 2).clamp(-2, 2)", "{a}.clone()", "{a} * 1",
    "torch.addcdiv({a}, {b}, torch.full_like({b}, 0.5), value=0.5).clamp(-2, 2)", "{a}.flip(0)", "{a}.roll(1, 1)",
]  # fmt: skip
# Each writes the value `y`, which has a row for each of `x`, into the state `s` of this shape.
_WRITES = [
    ("cache", "{s}[{at}] = {y}"), ("cache", "{s}.index_copy_(0, {at}, {y})"), ("cache", "{s}[2 : 2 + len({x})] = {y}"),
    ("cache", "{s}.index_add_(0, {at}, {y})"), ("cache", "{s}.view(4, 6, -1)[{at} // 6, {at} % 6] = {y}"),
    ("cache", "{s}.T[:, {at}] = ({y}).T"), ("layers", "{s}.transpose(0, 1)[{at}] = ({y})[:, None]"),
    ("history", "{s}[:, -1] = {y}"), ("history", "{s}[:, 0] += {y}"), ("history", "{s}[:, 1].copy_({y})"),
    ("layers", "{s}[1, {at}] = {y}"), ("layers", "{s}[0][{at}] = {y}"), ("layers", "{s}[1, : len({x})] = {y}"),
    ("state", "{s}.add_({y})"), ("state", "{s}.copy_({y})"), ("state", "{s}.mul_(-1).add_({y})"),
    ("state", "{s}.lerp_({y}, 1)"), ("state", "{s}[:, :8] = ({y})[:, 8:16]"), ("state", "{s}.sub_(2 * ({y}))"),
]  # fmt: skip
_CHANGES = [
    "{s}.mul_(2)", "{s}.neg_()", "{s}.copy_({s}.roll(-1, -2))", "{s}.copy_({s}.flip(0))", "{s}[0].zero_()",
    "{s}[1:] = {s}[:-1].clone()", "{s}[..., 1:, :] = {s}[..., :-1, :].clone()", "{s}[0] = {s}[1]", "{s}[0] += 1",
    "{s}[torch.arange(len({s}), device={s}.device).flip(0)] = {s}.clone()", "{s}.data.mul_(2)",
    "{s}.copy_({s}[torch.arange(len({s}), device={s}.device) // 2])", "torch._foreach_add_([{s}], 1)",
    "{s}[torch.arange(1, 3, device={s}.device) % len({s})] = {s}[:2] + 1",
]  # fmt: skip
_LOOKS = ["{s}.clone()", "{s}.clone()", "{s}[0].clone()", "{s}.sum(-2)", "{s} * 2", "{s}.roll(1, -2)", "{s}", "{s}[1]"]
_READS = {
    "cache": ["{s}[{at}]", "{s}[: len({x})].clone()", "{s}[1 : 1 + len({x})] + 1"],
    "history": ["{s}.sum(1)", "{s}[:, -1].clone()", "{s}[:, 0]"],
    "layers": ["{s}[1, {at}]", "{s}[0, : len({x})] * 2"],
    "state": ["{s}", "{s}.clone()", "{s} - 1"],
}
_ENDINGS = [
    "F.rms_norm({y}, [{n}])", "F.layer_norm({y}, [{n}])", "({y}).softmax(-1)", "F.gelu({y})", "F.silu({y}) * 2",
    "({y}).logsumexp(-1)", "F.normalize({y} + 0.5)", "({y}).float().sum(-1)", "({y}).mean(0)", "F.glu({y})",
]  # fmt: skip
# Each turns the heads `x` of [1, heads, length, 8] into twice as many.
_REPEATS = [
    "{x}.repeat_interleave(2, 1)", "{x}[:, :, None].expand(-1, -1, 2, -1, -1).flatten(1, 2)", "{x}.repeat(1, 2, 1, 1)",
    "torch.cat([{x}, {x}], 1)", "{x}[:, torch.arange(2 * {x}.shape[1], device={x}.device) // 2]",
]  # fmt: skip
# The mask `seen` hides no row wholly.
_SCORES = [
    "{s}", "{s}.masked_fill(~{seen}, -torch.inf)", "torch.where({seen}, 4 * ({s} / 4).tanh(), -1e4)",
    "{s} + torch.where({seen}, 0, -torch.inf).to({s}.dtype)", "{s} - {seen} * 2",
    "torch.where({seen}, {s} / torch.tensor(4.0).sqrt(), torch.tensor(-torch.inf))",
    "{s} - {seen} * torch.tensor([1, 0.5, 2, 4], dtype={s}.dtype, device={s}.device)[:, None, None]",
    "{s}.index_put((~{seen}.expand_as({s}),), torch.tensor(-torch.inf, dtype={s}.dtype))",
]  # fmt: skip
_WEIGHINGS = [
    "{s}.softmax(-1) @ {v}", "{s}.float().softmax(-1).to({v}.dtype) @ {v}", "{s}.log_softmax(-1).exp() @ {v}",
    "torch.cat([{s}, {q}[..., :1]], -1).softmax(-1)[..., :-1] @ {v}",
    "({e} := ({s} - {s}.amax(-1, True)).exp()) @ {v} / {e}.sum(-1, True)",
]  # fmt: skip
_LOSSES = [
    "F.cross_entropy({z}.float(), {labels})", "F.cross_entropy({z}.float(), {labels}, label_smoothing=0.1)",
    "({z} / 2).float().log_softmax(-1).gather(1, {labels}[:, None])", "{z}.float().logsumexp(-1)",
]  # fmt: skip


@dataclass(frozen=True)
class Argument:
    name: str
    shape: tuple
    kind: str  # data, weight, state, slots (distinct rows of a cache), labels, bounds or codes
    needs_gradient: bool = False


@dataclass(frozen=True)
class Step:
    arguments: tuple
    lines: tuple
    results: tuple

    @property
    def source(self):
        described = [f"# {argument}" for argument in self.arguments]
        body = "\n".join([*described, *self.lines, f"return [{', '.join(self.results)}]"])
        return f"def step({', '.join(argument.name for argument in self.arguments)}):\n    " + body.replace(
            "\n", "\n    "
        )

    @property
    def has_streams(self):
        return any("wait_stream" in line for line in self.lines)


def draw(seed, *, streams=True):
    return _Writer(seed, streams).step


class _Writer:
    def __init__(self, seed, streams):
        self.random = random.Random(seed)
        self.arguments = []
        self.lines = []
        self.results = []
        self.widths = {}  # of each activation
        self.states = []  # each is a name, a kind and a width
        self.count = 0
        style = self.random.choices(["stateful", "layers", "training", "streams"], [5, 2.5, 2.5, 0.6 * streams])[0]
        self.trains = style == "training"
        moves = {self.layer: 2, self.towers: 1.2, self.combine: 1, self.cut: 0.5, self.ending: 0.5, self.local: 0.5}
        moves |= {
            "stateful": {self.write: 5, self.change: 3, self.look: 2, self.read: 1.5, self.back_up: 2, self.descend: 1},
            "layers": {self.towers: 4, self.mlp: 1.5, self.normed: 1, self.window: 0.8, self.local: 2, self.loss: 0.4},
            "training": {self.loss: 3, self.quantised: 1, self.mlp: 0.7, self.write: 1, self.read: 1, self.change: 1},
            "streams": {self.fork: 6},
        }[style]
        self.activation()
        {"stateful": self.write, "layers": self.towers, "training": self.layer, "streams": self.fork}[style]()
        for _ in range(self.random.randint(1, 4)):
            if (
                sum(argument.kind == "weight" and len(argument.shape) == 2 for argument in self.arguments)
                >= _ENOUGH_WEIGHTS
            ):
                break
            self.random.choices(list(moves), list(moves.values()))[0]()
        if style != "streams" and random.Random(f"attention {seed}").random() < _ATTENDING:
            self.attend()
        computed = [name for name in self.widths if name.startswith("h")]
        self.results += computed[-1:] + [name for name in computed[:-1] if self.chance(0.15)]
        if style == "streams":
            self.lines = [line if "wait_stream" in line else _on("main", line) for line in self.lines]
        self.step = Step(tuple(self.arguments), tuple(self.lines), tuple(dict.fromkeys(self.results)))

    # Names

    def chance(self, probability):
        return self.random.random() < probability

    def named(self, stem):
        self.count += 1
        return f"{stem}{self.count}"

    def argument(self, kind, *shape):
        needs_gradient = self.trains and kind in ("data", "weight") and self.chance(0.65)
        self.arguments.append(Argument(self.named(kind), shape, kind, needs_gradient))
        return self.arguments[-1].name

    def assign(self, expression, width=None):
        """With a width it is an activation, and otherwise a result."""
        name = self.named("h" if width else "out")
        self.lines.append(f"{name} = {expression}")
        if width:
            self.widths[name] = width
        else:
            self.results.append(name)
        return name

    def activation(self, width=None):
        """A recent one is likelier. An earlier one is a skip."""
        known = [name for name, label in self.widths.items() if width in (None, label)]
        if not known or self.chance(0.1):
            width = width or self.random.choice(WIDTHS)
            self.widths[name := self.argument("data", ROWS, width)] = width
            return name
        return known[-1] if self.chance(0.55) else self.random.choice(known)

    def slots(self):
        known = [argument.name for argument in self.arguments if argument.kind == "slots"]
        return known[0] if known and self.chance(0.7) else self.argument("slots", ROWS)

    def state(self, kind=None, width=None):
        known = [state for state in self.states if kind in (None, state[1]) and width in (None, state[2])]
        if not known or self.chance(0.1):
            return self.new_state(kind or self.random.choice(list(_READS)), width or self.random.choice(WIDTHS))
        return self.random.choice(known)

    def new_state(self, kind, width):
        leading = {"cache": (SLOTS,), "history": (ROWS, 3), "layers": (2, SLOTS), "state": (ROWS,)}[kind]
        self.states.append((self.argument("state", *leading, width), kind, width))
        return self.states[-1]

    def product(self, width, x=None):
        x = x or self.activation()
        if self.chance(0.4):
            return f"{x} @ {self.argument('weight', self.widths[x], width)}"
        bias = f", {self.argument('weight', width)}" if self.chance(0.3) else ""
        return f"F.linear({x}, {self.argument('weight', width, self.widths[x])}{bias})"

    def activated(self, width, x=None):
        return self.random.choice(_ACTIVATIONS).format(self.product(width, x))

    # Layers

    def layer(self):
        width = self.random.choice([*WIDTHS, *self.widths.values()])
        skip = f" + {self.activation(width)}" if self.chance(0.4) else ""
        self.assign(self.random.choice(_ACTIVATIONS).format(self.product(width) + skip), width)

    def towers(self):
        x = self.activation()
        widths = self.random.choices(WIDTHS, k=self.random.randint(2, 3))
        pieces = [self.assign(self.activated(n, x), n) if self.chance(0.85) else self.activation(n) for n in widths]
        hidden = self.assign(f"torch.cat([{', '.join(pieces)}], 1)", sum(widths))
        for _ in range(self.random.choice([0, 1, 2, 2])):
            hidden = self.assign(self.activated(sum(widths), hidden), sum(widths))
        if self.chance(0.6):
            self.assign(f"{self.activated(widths[0], hidden)} + {pieces[0]}", widths[0])

    def mlp(self):
        x = self.activation()
        hidden = self.assign(self.activated(32, x), 32)
        self.assign(f"{self.activated(self.widths[x], hidden)} + {x}", self.widths[x])

    def normed(self):
        x = self.activation()
        hidden = self.assign(f"{x} + {self.activated(self.widths[x])}", self.widths[x])
        gain = self.argument("weight", self.widths[x])
        weight = self.argument("weight", 16, self.widths[x])
        self.assign(f"F.linear(F.rms_norm({hidden}, [{self.widths[x]}], {gain}, 1e-3), {weight})")

    def combine(self):
        a = self.activation()
        self.assign(self.random.choice(_COMBINATIONS).format(a=a, b=self.activation(self.widths[a])), self.widths[a])

    def cut(self):
        x = self.activation()
        part = self.random.choice(["{}.chunk(2, 1)[0]", "{}.chunk(2, 1)[1]", "{}[:, ::2]"])
        if self.widths[x] % 4 == 0:
            self.assign(part.format(x), self.widths[x] // 2)

    def ending(self):
        width = self.random.choice(WIDTHS)
        self.assign(self.random.choice(_ENDINGS).format(y=self.product(width), n=width))

    def window(self):
        x = self.activation()
        start = self.named("start")
        end = self.named("end")
        self.lines.append(f"{start}, {end} = {self.argument('bounds', 2)}.tolist()")
        self.widths[rows := f"{x}[{start}:{end}]"] = self.widths[x]
        self.assign(self.activated(16, rows))
        del self.widths[rows]

    def loss(self):
        x = self.activation()
        classes = self.random.choice([136, 300])
        head = self.argument("weight", classes, self.widths[x])
        labels = self.argument("labels", ROWS)
        prior = self.argument(self.random.choice(["state", "weight"]), classes) if self.chance(0.7) else None
        loss = self.random.choice(_LOSSES).format(z=f"F.linear({x}, {head}, {prior})", labels=labels)
        self.assign(loss)
        if prior and prior.startswith("state") and self.chance(0.7):
            self.lines.append(f"{prior}.index_add_(0, {labels}, torch.ones_like({labels}, dtype={prior}.dtype))")

    def quantised(self):
        x = self.activation()
        codes = self.argument("codes", 32, self.widths[x])
        scales = self.argument("state", 32, 1)
        self.assign(f"F.linear({x}, {codes}.to({x}.dtype) * {scales}).clamp(-2, 2)", 32)
        if self.chance(0.3):
            self.lines.append(f"{scales}.neg_()")

    def local(self):
        """An activation is changed in place, and perhaps copied first."""
        x = self.activation()
        if self.trains or not x.startswith("h"):
            return
        if self.chance(0.4):
            self.assign(f"{x}.clone()", self.widths[x])
        rows = f"torch.arange(len({x}), device={x}.device)"
        writes = [
            "{x}.neg_()",
            "{x}[{rows}.flip(0)] = {y}",
            "{x}[:, :4] = ({y})[:, :4]",
            "{x}[{rows}[:1]] = {x}[-1:] + 1",
        ]
        write = self.random.choice(writes)
        self.lines.append(write.format(x=x, rows=rows, y=self.activated(self.widths[x]) if "{y}" in write else ""))

    def fork(self):
        x = self.activation()
        first = len(self.lines)
        for _ in range(self.random.randint(2, 3)):
            self.assign(self.activated(16, x), 16)
        if self.chance(0.4):
            self.assign(self.activated(16, list(self.widths)[-1]), 16)
        on_side = self.lines[first : first + 1]
        on_main = self.lines[first + 1 :]
        blocks = [_on("side", *on_side), _on("main", *on_main)][:: self.random.choice([1, -1])]
        self.lines[first:] = ["\n".join(["side.wait_stream(main)", *blocks, "main.wait_stream(side)"])]
        self.results.append(on_side[0].partition(" ")[0])

    # Attention

    def attend(self):
        """Queries attend to a cache or to other activations. The cache may change before, midway and afterwards."""
        queries = self.assign(self.activated(32), 32) if self.chance(0.7) else self.activation(32)
        width = self.random.choice([16, 16, 32])
        caches = [self.state("cache", width)[0] for _ in range(2)] if self.chance(0.6) else []

        def disturb(chance, is_read=True):
            """Autograd refuses a change to a cache that it has saved."""
            if caches and self.chance(chance) and not (self.trains and is_read):
                cache = self.random.choice(caches)
                written = f"{cache}[{self.slots()}] = {self.activation(width)}.detach()"
                self.lines.append(written if self.chance(0.6) else self.random.choice(_CHANGES).format(s=cache))

        disturb(0.7, is_read=False)
        q = self.temporary(f"{queries}.unflatten(1, (-1, 8)).transpose(0, 1)[None]")
        sources = caches or [self.activation(width), self.activation(width)]
        k, v = (self.temporary(f"{source}.unflatten(1, (-1, 8)).transpose(0, 1)[None]") for source in sources)
        if width == 16:
            repeat = self.random.choice(_REPEATS)
            k, v = (self.temporary(repeat.format(x=heads)) for heads in (k, v))
        disturb(0.2)
        positions = self.slots() if self.chance(0.5) else f"torch.arange(len({queries}), device={q}.device)"
        seen = self.temporary(f"torch.arange({k}.shape[2], device={q}.device) <= {positions}[:, None]")
        if self.chance(0.35):
            mask = self.random.choice(["", f", {seen}", ", is_causal=True"])
            result = f"F.scaled_dot_product_attention({q}, {k}, {v}{mask})"
        else:
            scores = self.temporary(f"{q} @ {k}.mT * 0.25")
            disturb(0.2)
            scores = self.temporary(self.random.choice(_SCORES).format(s=scores, seen=seen))
            if self.chance(0.15):
                self.assign(f"{scores}.clamp(min=-9)")
            result = self.random.choice(_WEIGHINGS).format(s=scores, q=q, v=v, e=self.named("weights"))
        self.assign(self.random.choice(["{}", "({}).transpose(1, 2).flatten(2)"]).format(result))
        disturb(0.4)

    def temporary(self, expression):
        name = self.named("t")
        self.lines.append(f"{name} = {expression}")
        return name

    # State

    def write(self):
        """One product or two are written, as keys and values are."""
        kinds = [kind for _, kind, _ in self.states] if self.chance(0.6) else []
        kind, line = self.random.choice([write for write in _WRITES if write[0] in kinds] or _WRITES)
        x = self.activation()
        first, _, width = self.state(kind)
        for state in [first, self.new_state(kind, width)[0]] if self.chance(0.3) else [first]:
            value = self.product(width, x) if self.chance(0.6) else self.activated(width, x)
            if self.chance(0.2):
                value = self.assign(f"({value}).clamp(-2, 2)", width)
            value = f"({value}).detach()" if self.trains else value
            self.lines.append(line.format(s=state, x=x, y=value, at=self.slots() if "{at}" in line else ""))

    def change(self):
        self.lines.append(self.random.choice(_CHANGES).format(s=self.state()[0]))

    def look(self):
        self.assign(self.random.choice(_LOOKS).format(s=self.state()[0]))

    def read(self):
        state, kind, width = self.state()
        x = self.activation()
        read = self.random.choice(_READS[kind])
        read = read.format(s=state, x=x, at=self.slots() if "{at}" in read else "")
        self.assign(read if kind == "state" else f"({read}).clamp(-2, 2)", width)
        self.layer()

    def back_up(self):
        """One state is copied to another, or the two are exchanged. The first may then change."""
        state, kind, width = self.state()
        backup = self.new_state(kind, width)[0]
        if self.chance(0.25):
            old = self.named("old")
            self.lines.append(f"{old} = {backup}.clone()\n{backup}.copy_({state})\n{state}.copy_({old})")
        else:
            self.lines.append(f"{backup}.copy_({state})")
        if self.chance(0.6):
            self.lines.append(self.random.choice(_CHANGES).format(s=state))

    def descend(self):
        """An optimizer's update of a weight, which a layer uses before it, after it, or both."""
        x = self.activation()
        gradient = self.activation()
        weight = self.argument("state", self.widths[x], self.widths[gradient])
        width = self.widths[gradient]
        for action in self.random.choice(["use update", "update use", "use update use", "update"]).split():
            if action == "use":
                self.assign(f"({x} @ {weight}).clamp(-2, 2)", width)
            else:
                self.lines.append(f"{weight}.sub_(({x}.T @ {gradient}).clamp(-1, 1))")


def _on(stream, *lines):
    return "\n".join([f"with {stream}:", *lines]).replace("\n", "\n    ")
