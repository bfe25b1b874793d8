"""Runs a step of a program under eager, Inductor and our backend, and compares their results and times."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from triton.testing import do_bench, do_bench_cudagraph

from ..backend import backend, read_options
from ..compat import dynamo, inductor
from ..compat.dispatch import map_tensors, named_tensors
from ..compat.stand_in import autograd_nodes
from ..errors import OptionError
from .distance import GRADIENT, Difference

NO_GRADIENT = "A backward pass needs a result that requires a gradient, and this program has none."
_SAMPLE_MILLISECONDS = 10
_LOSS = "output['loss']"  # where there is one, the backward pass starts from it alone

Call = Callable[[], object]
Clock = Callable[[Call], float]  # gives the microseconds that a call takes


@dataclass(frozen=True)
class Step:
    """One call of a program, and its backward pass if it trains."""

    fn: Callable[..., Any]
    args: Sequence[Any] = ()
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    backward: bool = False
    rewind: Callable[[], None] = lambda: None  # undoes what a call does to its state, such as a cache's length
    restore: Callable[[], None] = lambda: None  # undoes the rest, which changes results and not times

    def __call__(self) -> dict[str, Tensor]:
        """Returns the results and gradients, by name. No tensor's `grad` changes."""
        self.rewind()
        with torch.inference_mode(False), torch.set_grad_enabled(self.backward):
            results = named_tensors(self.fn(*self.args, **self.kwargs), "output")
            if not self.backward:
                return results
            ends = [results[_LOSS]] if _LOSS in results else list(results.values())
            if not (ends := [end for end in ends if end.requires_grad]):
                raise OptionError(NO_GRADIENT)
            leaves = [node.variable for node in autograd_nodes(ends) if hasattr(node, "variable")]
            gradients = torch.autograd.grad(ends, leaves, list(map(torch.ones_like, ends)), allow_unused=True)
        # The compilers build other autograd graphs than eager, so a leaf goes by its identity, not by its place.
        grads = {f"{GRADIENT}{id(leaf)}": g for leaf, g in zip(leaves, gradients, strict=True) if g is not None}
        return {name: result.detach() for name, result in results.items()} | grads

    def compiled(self, options: Mapping[str, Any], *, ours: bool) -> "Step":
        """Returns the step under our backend, or under plain Inductor with the options that are its own."""

        def plain(gm: Any, inputs: Sequence[Any]) -> Any:
            return inductor.compile_graph(gm, inputs, inductor.without_our_passes(read_options(options)[1]))

        how: dict[str, Any] = {"backend": backend, "options": dict(options)} if ours else {"backend": plain}
        return replace(self, fn=compile_apart(dynamo.uncompiled(self.fn), dynamic=False, **how))

    def results(self) -> dict[str, Tensor]:
        """Runs the step on copies of its inputs and of the random state, so that every runner starts alike."""
        args, kwargs = map_tensors(lambda x: x if x.requires_grad else x.clone(), (tuple(self.args), dict(self.kwargs)))
        self.restore()
        with torch.random.fork_rng():
            found = replace(self, args=args, kwargs=kwargs)()
        return {name: result.clone() for name, result in found.items()}  # a CUDA graph would reuse their memory


def compile_apart(fn: Callable[..., Any], **how: Any) -> Callable[..., Any]:
    """Compiles `fn` behind code of its own, so that it uses up none of the recompilations that `fn` is allowed."""

    def entry(*args: Any, **kwargs: Any) -> Any:
        return fn(*args, **kwargs)

    return torch.compile(dynamo.fresh_copy(entry), **how)


@dataclass(frozen=True)
class Measured:
    microseconds: dict[str, float]  # of "mma", "inductor" and "eager"
    differences: dict[str, Difference]  # of "mma" and "inductor", from eager

    def speed_up(self, over: str) -> float:
        return self.microseconds[over] / self.microseconds["mma"]

    def lines(self) -> list[str]:
        labels = {"mma": "mma", "inductor": "Inductor", "eager": "eager"}
        times = ", ".join(f"{label} {self.microseconds[name]:,.1f} us" for name, label in labels.items())
        ours, theirs = (self.differences[name] for name in ("mma", "inductor"))
        return [
            f"Measured on the GPU: {times}.",
            f"Speed-up: {self.speed_up('eager'):.2f}x over eager, {self.speed_up('inductor'):.2f}x over Inductor.",
            f"Largest error against eager {ours}. Inductor's is {theirs.largest:.3g}.",
        ]


def step_clock(call: Call) -> float:
    """Returns the median microseconds over 100 ms of calls, each with a cold L2. Gaps between launches count."""
    return float(1000 * do_bench(call, return_mode="median"))


def graph_clock(calls: Sequence[Call]) -> list[float]:
    """Samples the microseconds of one call, when `calls` take turns in a CUDA graph, which leaves out the host."""

    def one_round() -> None:
        for call in calls:
            call()

    torch.cuda.synchronize()  # Triton times on a new stream, which doesn't wait for the inputs
    rounds = do_bench_cudagraph(one_round, rep=_SAMPLE_MILLISECONDS, return_mode="all")
    return [1000 * milliseconds / len(calls) for milliseconds in rounds]


def measure(step: Step, options: Mapping[str, Any], clock: Clock | None = None) -> Measured:
    runners = {
        "mma": step.compiled(options, ours=True),
        "inductor": step.compiled(options, ours=False),
        "eager": replace(step, fn=dynamo.uncompiled(step.fn)),
    }
    want = runners["eager"].results()
    differences = {name: Difference.between(runners[name].results(), want) for name in ("mma", "inductor")}
    with torch.random.fork_rng():
        return Measured({name: (clock or step_clock)(runner) for name, runner in runners.items()}, differences)
