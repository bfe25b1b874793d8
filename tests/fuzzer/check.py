"""Compiles a step under one setup, calls it several times, and says how it differs from eager."""

import random
import traceback
import warnings
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from itertools import count
from unittest import mock

import torch
import torch.nn.functional as F

from tests.fuzzer import steps
from tests.fuzzer.calls import Call, difference, observe
from tests.harness.compilers import compilers
from tests.harness.wrappers import IdleStream, checked_wrappers
from tests.programs.back_to_back import at_any_size
from tests.programs.reductions import saving_logits
from tests.support import DEVICE, GPU, launches, runnable
from torch_mma_backend import testing

_cases = count()
_functions = count()
_SHARINGS = "none", "allocation", "overlap"
INVALID = "invalid: eager refuses every call"
HAS_STREAMS = torch.__version__ >= "2.14"  # before that, Inductor runs everything on one
_TARGETS = runnable("sm_90", "gfx942", "sm_90", "gfx942", "sm_80", "gfx1100")


@dataclass(frozen=True)
class Setup:
    """The defaults are the user's."""

    target: str = _TARGETS[0]
    dtype: torch.dtype = torch.float32
    dynamic: bool = False
    forced: bool = False  # every matmul is ours, and chains, shared norms and fused losses form at these small sizes
    candidate: str | int = "auto"
    autotuned: bool = False
    with_compilers: bool = False  # Triton makes machine code, and Inductor builds its loops as it does for users
    saves_logits: bool = False  # a forced loss saves its logits, as a larger one does by default, and has no bands


@dataclass(frozen=True)
class Case:
    step: steps.Step
    setup: Setup
    calls: tuple

    def __str__(self):
        return "\n".join([self.step.source, *map(str, (self.setup, *self.calls))])


@dataclass(frozen=True)
class Verdict:
    fault: str | None = None
    launches: int = 0  # of our kernels


def draw(seed):
    step = steps.draw(seed, streams=HAS_STREAMS)
    pick = random.Random(f"setup {seed}")
    forced = pick.random() < 0.6
    setup = Setup(
        pick.choice(_TARGETS),
        pick.choice([torch.float32, torch.float32, torch.float16, torch.bfloat16]),
        dynamic=pick.random() < 0.2,
        forced=forced,
        candidate=pick.choice(["auto"] * 4 + ["vendor", 1]) if forced else "auto",
        autotuned=seed % 100 == 7 and hasattr(testing, "autotuning"),
        with_compilers=seed % 200 == 13,
        saves_logits=forced and seed % 2 == 1,
    )
    sharings = [pick.choice(["none"] * 5 + ["allocation"] * 2 + ["overlap"]), *pick.sample(_SHARINGS, 2)]
    rows = pick.sample([5, 9, 20], 3) if setup.dynamic else [pick.choice([4, 9, 9, 20])] * 3
    calls = [Call(3 * seed + i, *pair) for i, pair in enumerate(zip(rows, sharings, strict=True))]
    return Case(step, setup, (calls[0], replace(calls[1], changed=_changeable(step, calls[1])), calls[2]))


def _changeable(step, call):
    """The arguments that eager lets a program change between the passes."""
    if not any(argument.needs_gradient for argument in step.arguments):
        return ()
    names = [argument.name for argument in step.arguments if argument.kind in ("data", "weight", "state", "codes")]
    return tuple(name for name in names if _in_eager(step, replace(call, changed=(name,)), torch.float32))


def _function(step, in_eager=False):
    streams = {label: IdleStream() if in_eager and not GPU else torch.Stream(DEVICE) for label in ("main", "side")}
    name = f"step_{next(_functions)}"  # by which Dynamo remembers the sizes that have varied
    names = {"torch": torch, "F": F, "__name__": __name__, **streams}
    exec(step.source.replace("step", name, 1), names)
    return names[name]


def _in_eager(step, call, dtype):
    """None if eager refuses the call, as it does where a tensor that it saved has changed."""
    try:
        return observe(_function(step, in_eager=True), step, call, dtype)
    except (RuntimeError, NameError, IndexError):
        return None


def fuzzing():
    """Cases are checked inside this. They share our generated files and torch's fake tensors, which saves time."""
    return compilers(machine_code=bool(GPU))


@contextmanager
def _under(setup):
    with ExitStack() as stack:
        enter = stack.enter_context
        enter(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        warnings.filterwarnings("error", "An mma kernel|The mma backend leaves some work")
        enter(torch._dynamo.config.patch(capture_scalar_outputs=True))
        enter(torch._inductor.config.patch(fx_graph_cache=False))
        enter(torch._functorch.config.patch(enable_autograd_cache=False))
        enter(compilers(loops="optimised" if setup.with_compilers else "quick"))
        if setup.with_compilers or setup.autotuned:
            enter(compilers(machine_code=True))
        if setup.autotuned:
            enter(testing.autotuning())
        if setup.forced:
            enter(at_any_size())
            enter(mock.patch("torch_mma_backend.passes.fuse.handoff.handoff_pays", return_value=True))
        if setup.saves_logits:
            enter(saving_logits())
        yield


def check(case, backend="mma"):
    step = case.step
    setup = case.setup
    wanted = {call: [_in_eager(step, call, dtype) for dtype in (setup.dtype, torch.float64)] for call in case.calls}
    if not any(map(all, wanted.values())):
        return Verdict(INVALID)
    options = {"mma.target": setup.target, "mma.candidate": setup.candidate} | (
        {"mma.coverage": "all"} if setup.forced else {}
    )
    if next(_cases) % 50 == 0:
        torch.compiler.reset()
    compiled = torch.compile(
        _function(step),
        backend=backend,
        dynamic=None if setup.dynamic else False,
        options=options if backend == "mma" else None,
    )
    with _under(setup), checked_wrappers() as faults, launches() as kernels:
        for call in (call for call in case.calls if all(wanted[call])):
            try:
                seen = observe(compiled, step, call, setup.dtype, dynamic=setup.dynamic)
            except Exception as error:  # noqa: BLE001 - whatever is raised is a finding
                return Verdict(_raised(error), len(kernels))
            if fault := difference(seen, *wanted[call], setup.dtype) or next(iter(faults), None):
                return Verdict(f"wrong: {fault}", len(kernels))
    return Verdict(None, len(kernels))


def _raised(error):
    inner = getattr(error, "inner_exception", error)
    place = traceback.extract_tb(inner.__traceback__)[-1]
    return f"{type(inner).__name__}: {str(inner).strip().partition(chr(10))[0][:200]} ({place.name})"


def kind_of(fault):
    """Wrong results are one kind, and each type of error is another."""
    return fault and fault.partition(":")[0]


def is_torchs_own(case, fault):
    """Whether plain Inductor raises the same error.

    A wrong result is never excused so, and nor is autograd's error about a tensor that changed between the passes.
    """
    is_ours = kind_of(fault) == "wrong" or "needed for gradient computation" in fault
    return not is_ours and kind_of(check(case, "inductor").fault) == kind_of(fault)
