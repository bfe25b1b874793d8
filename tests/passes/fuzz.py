"""Checks random programs against eager: `python -m tests.passes.fuzz FIRST COUNT`.

Ten programs share a graph, and with it a target, a type and a candidate. Compiling is nearly all of the cost, so only
a batch whose candidate is "auto" makes machine code and C++. The others interpret the candidate that they name, in
Inductor's own wrapper, and run the rest of the graph on ATen's kernels.
"""

import copy
import random
import sys
import traceback
from contextlib import nullcontext
from dataclasses import dataclass

import torch
from torch.utils._pytree import tree_leaves

from tests.harness.compilers import compilers
from tests.passes.programs import NAMES, ROWS, Program
from tests.programs.back_to_back import at_any_size
from tests.programs.scaled import fp8_of
from tests.support import assert_same, compiled, launches, runnable
from torch_mma_backend.backend import register

BATCH = 10
TARGETS = runnable("gfx942", "sm_90", "gfx1100", "sm_80", "gfx950", "sm_100")
CANDIDATES = ("auto", "vendor", 1, 2, 0, "vendor", 3, 1, 5, 99)


@dataclass(frozen=True)
class Setup:
    target: str
    dtype: torch.dtype
    dynamic: bool
    data_tiling: str
    candidate: str | int
    chains: bool  # whether they form at these sizes, at which they gain nothing
    pads: bool = False  # whether rows as short as these get padded strides

    @staticmethod
    def of(batch):
        choose = random.Random(batch).choice
        dtype = choose([torch.float32, torch.float16, torch.bfloat16] * 2 + [torch.float64])
        tiling = choose(["auto"] * 7 + ["full"])
        target = choose(TARGETS)
        dynamic = choose([True, False, False])
        candidate = CANDIDATES[batch % len(CANDIDATES)]
        return Setup(target, dtype, dynamic, tiling, candidate, choose([True, False]), pads=batch % 3 == 1)

    def program(self, seed):
        return Program(seed, self.dtype, fp8_of(self.target))


def source_of(programs):
    inputs = [value for program in programs for value in program.inputs]
    described = [f"# {value}: {value.dtype} {value.shape}, strides {value.tensors[0].stride()}" for value in inputs]
    body = [line for program in programs for line in program.lines]
    results = ", ".join(name for program in programs for name in program.results)
    return "\n    ".join([f"def fn({', '.join(map(str, inputs))}):", *described, *body, f"return [{results}]"])


def _calls(run, inputs, dynamic):
    """For each number of rows, the results and then the inputs, which may have been written to."""
    found = []
    for rows in range(len(ROWS) if dynamic else 1):
        tensors = [copy.deepcopy(value.tensors[rows]) for value in inputs]
        for value, tensor in zip(inputs, tensors, strict=True):
            for dim, size in enumerate(value.shape):
                if dynamic and isinstance(size, tuple):
                    torch._dynamo.maybe_mark_dynamic(tensor, dim)
        found += [run(*tensors), tensors]
    return tree_leaves(found)


def check(programs, setup, with_compilers=False):
    """Assert that the programs, as one graph, equal eager. Returns the kernels that ran."""
    torch.compiler.reset()
    exec(source_of(programs), names := {**NAMES, "__name__": __name__})
    fn = names["fn"]
    inputs = [value for program in programs for value in program.inputs]
    dynamic = None if setup.dynamic else False
    inductor = {"padding_stride_threshold": 2} if setup.pads else {}
    options = {"data_tiling": setup.data_tiling, "candidate": setup.candidate, "inductor": inductor}
    run = compiled(fn, setup.target, dynamic, **options)
    want = _calls(fn, inputs, setup.dynamic)
    with nullcontext() if with_compilers or setup.candidate == "auto" else compilers(machine_code=False, loops="aten"):
        with at_any_size() if setup.chains else nullcontext(), launches() as kernels:
            got = _calls(run, inputs, setup.dynamic)
        torch.testing.assert_close(got, want, rtol=0, atol=0)
        if moved := [i for i, (ours, eager) in enumerate(zip(got, want, strict=True)) if _strides(ours, eager)]:
            # Inductor itself may close the gaps of a slice. Such a result is held to Inductor's strides.
            plain = _calls(torch.compile(fn, dynamic=dynamic), inputs, setup.dynamic)
            assert_same([got[i] for i in moved], [plain[i] for i in moved], exact=True)
    return kernels


def _strides(ours, eager):
    """The dimensions whose strides differ, of those where it matters."""
    sized = (dim for dim, size in enumerate(eager.shape) if size > 1 and eager.numel())
    return [dim for dim in sized if ours.stride(dim) != eager.stride(dim)]


def check_batch(batch):
    setup = Setup.of(batch)
    programs = [setup.program(BATCH * batch + i) for i in range(BATCH)]
    try:
        assert check(programs, setup), "no generated kernel ran"
    except Exception as error:
        error.add_note(f"{setup}\n{source_of(programs)}")
        raise


def _failure(programs, setup):
    """Confirmed with the compilers. Without them, Inductor itself gets some strides and some writes to views wrong."""
    for with_compilers in False, True:
        try:
            check(programs, setup, with_compilers)
        except Exception:  # noqa: BLE001 - whatever is raised is a finding, and is printed
            failure = f"{source_of(programs)}\n{traceback.format_exc(limit=-3)}"
        else:
            return None
    return failure


def main(first, count):
    """Goes on after a failure, and prints the smallest set of programs that it knows to fail."""
    register()
    torch.set_num_threads(1)
    seeds = range(first, first + count)
    failed = 0
    for batch in sorted({seed // BATCH for seed in seeds}):
        setup = Setup.of(batch)
        programs = [setup.program(seed) for seed in seeds if seed // BATCH == batch]
        failures = []
        if together := _failure(programs, setup):
            failures = [text for program in programs if (text := _failure([program], setup))] or [together]
        failed += len(failures)
        verdict = "FAIL" if failures else "agree"
        print(f"programs {programs[0].seed} to {programs[-1].seed} {verdict}: {setup}", *failures, sep="\n", flush=True)
    print(f"{failed} of {count} programs failed")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
