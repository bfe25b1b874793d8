"""Runs a step of a program under eager, Inductor and our backend, and compares their results and times."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from triton.testing import do_bench

from ..backend import backend
from ..compat import dynamo, inductor
from ..compat.dispatch import map_tensors, named_tensors
from ..errors import OptionError
from ..options import KEYS, split_options

NO_GRADIENT = "A backward pass needs a result that requires a gradient, and this program has none."
Clock = Callable[[Callable[[], object]], float]  # the microseconds that a call takes


@dataclass(frozen=True)
class Step:
    """One call of a program, and its backward pass if it trains."""

    fn: Callable[..., Any]
    args: Sequence[Any] = ()
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    backward: bool = False
    rewind: Callable[[], None] = lambda: None  # undoes what a call does to its state, such as a cache's length

    def __call__(self) -> dict[str, Tensor]:
        """The results and gradients, by name. No tensor's `grad` changes."""
        self.rewind()
        with torch.inference_mode(False), torch.set_grad_enabled(self.backward):
            results = named_tensors(self.fn(*self.args, **self.kwargs), "output")
            if not self.backward:
                return results
            if not (ends := [each for each in results.values() if each.requires_grad]):
                raise OptionError(NO_GRADIENT)
            leaves = _leaves(ends)
            gradients = torch.autograd.grad(ends, leaves, list(map(torch.ones_like, ends)), allow_unused=True)
        # The compilers build other autograd graphs than eager, so a leaf goes by its identity, not by its place.
        named = {
            f"{_GRADIENT}{id(leaf)}": each for leaf, each in zip(leaves, gradients, strict=True) if each is not None
        }
        return {name: each.detach() for name, each in results.items()} | named

    def compiled(self, options: Mapping[str, Any], *, ours: bool) -> "Step":
        """Under our backend, or under plain Inductor with the options that are its own."""
        inner = dynamo.uncompiled(self.fn)

        def entry(*args: Any, **kwargs: Any) -> Any:
            return inner(*args, **kwargs)

        def plain(gm: Any, inputs: Sequence[Any]) -> Any:
            patches = inductor.patches_for(None, split_options(options)[1], KEYS)
            return inductor.compile_graph(gm, inputs, inductor.without_our_passes(patches))

        how: dict[str, Any] = {"backend": backend, "options": dict(options)} if ours else {"backend": plain}
        return replace(self, fn=torch.compile(dynamo.fresh_copy(entry), dynamic=False, **how))

    def results(self) -> dict[str, Tensor]:
        """From the same random state and the same inputs as any other runner's, even if it writes to them."""
        args, kwargs = map_tensors(lambda x: x if x.requires_grad else x.clone(), (tuple(self.args), dict(self.kwargs)))
        with torch.random.fork_rng():
            found = replace(self, args=args, kwargs=kwargs)()
        return {name: each.clone() for name, each in found.items()}  # a CUDA graph would reuse their memory


_GRADIENT = "gradient "


def _leaves(results: Sequence[Tensor]) -> list[Tensor]:
    seen, unseen = dict[Any, None](), [torch.autograd.graph.get_gradient_edge(each).node for each in results]
    while unseen:
        if (node := unseen.pop()) not in seen:
            seen[node] = None
            unseen += (each for each, _ in node.next_functions if each is not None)
    return [node.variable for node in seen if hasattr(node, "variable")]


@dataclass(frozen=True)
class Difference:
    """The largest absolute difference between two runs, where it is, and the largest value there."""

    largest: float
    name: str
    size: float

    @staticmethod
    def between(got: Mapping[str, Tensor], want: Mapping[str, Tensor]) -> "Difference":
        """A NaN or an infinity on one side alone is an infinite difference."""
        found = [Difference(0, "output", 0)]
        for name in (name for name in want if name in got and want[name].numel()):
            ours, theirs = (each[name].to(torch.promote_types(each[name].dtype, torch.float32)) for each in (got, want))
            equal = (ours == theirs) | (ours.isnan() & theirs.isnan())
            error = (ours - theirs).abs().nan_to_num(math.inf, math.inf).masked_fill(equal, 0).max().item()
            size = theirs.abs().nan_to_num(0, 0).max().item()
            found.append(Difference(error, "a gradient" if name.startswith(_GRADIENT) else name, size))
        return max(found[1:] or found, key=lambda each: each.largest)

    def __str__(self) -> str:
        return f"in {self.name}: {self.largest:.3g}, where values reach {self.size:.3g}"


@dataclass(frozen=True)
class Measured:
    microseconds: dict[str, float]  # of "mma", "inductor" and "eager"
    differences: dict[str, Difference]  # of "mma" and "inductor", from eager

    def speed_up(self, over: str) -> float:
        return self.microseconds[over] / self.microseconds["mma"]

    def lines(self) -> list[str]:
        times, labels = self.microseconds, {"mma": "mma", "inductor": "Inductor", "eager": "eager"}
        ours, theirs = self.differences["mma"], self.differences["inductor"]
        return [
            f"Measured on the GPU: {', '.join(f'{label} {times[name]:,.1f} us' for name, label in labels.items())}.",
            f"Speed-up: {self.speed_up('eager'):.2f}x over eager, {self.speed_up('inductor'):.2f}x over Inductor.",
            f"Largest error against eager {ours}. Inductor's is {theirs.largest:.3g}.",
        ]


def step_clock(call: Callable[[], object]) -> float:
    """The median over about 100 ms of calls, each with a cold L2. Gaps between its launches count."""
    return float(1000 * do_bench(call, return_mode="median"))


def measure(step: Step, options: Mapping[str, Any], clock: Clock | None = None) -> Measured:
    runners = {
        "mma": step.compiled(options, ours=True),
        "inductor": step.compiled(options, ours=False),
        "eager": replace(step, fn=dynamo.uncompiled(step.fn)),
    }
    want = runners["eager"].results()
    differences = {name: Difference.between(runners[name].results(), want) for name in ("mma", "inductor")}
    with torch.random.fork_rng():
        return Measured({name: (clock or step_clock)(each) for name, each in runners.items()}, differences)
