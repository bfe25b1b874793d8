"""What each subcommand does. Its function has its name, and returns an exit status, or None for success."""

import json
import math
import re
import sys
import traceback
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from ...errors import MmaError, OptionError
from ...models.checkpoints import pack_as_configured
from ...options import Options, split_options, with_target
from ...runtime import tuning as tuning_file
from ...targets import Target, lookup
from ...targets.support import support_rows
from ..bench import loading as bench_loading
from ..bench import suite
from ..bench.measure import Bench
from ..bench.problems import select
from ..gpu_check.steps import check_gpu
from ..measure import Step, graph_clock
from ..report.plan import plan as plan_matmul
from ..report.report import Report, explain_step
from ..report.tracing import resolve_target
from ..text import Subject, plain_table, printable
from ..trial import Trial
from ..workloads import loading, steps, training
from ..workloads.decoders import LlamaLayer
from ..workloads.program import Draw
from ..workloads.shortening import keep_first_layers

_MOST_TOKENS = 2**24  # with these, attention's scores still have 64-bit offsets


def demo(args: Namespace) -> None:
    trial = Trial.choose(args.target, capturable=True)
    width = 2048 if trial.on_gpu else 256
    tokens = width // 8
    torch.manual_seed(0)
    draw = Draw(trial.device, getattr(torch, args.dtype))
    layer = LlamaLayer(width).to(draw.device, draw.dtype)
    step = Step(layer, layer.example(draw, tokens))
    subject = Subject.of(layer, "a forward pass", f"Width {width}, {tokens} tokens, {args.dtype}, default options.")
    _progress("Compiling")
    report, outcome = trial.run(step, subject, {}, compares=True)
    hint = "" if args.details else "\nAdd --details for each kernel and its reasons, or try `torch-mma explain MODEL`."
    print(report if args.details else report.first_screen(), outcome + hint, sep="\n\n")


def targets(args: Namespace) -> None:
    if args.target is None:
        print(plain_table("Targets", support_rows()))
        return
    target = lookup(args.target)
    rows = [
        {
            "Instruction": mma.name,
            "M x N x K": "x".join(map(str, mma.shape)) + (f", {mma.blocks} blocks" if mma.blocks > 1 else ""),
            "A, B, accumulator": ", ".join(dtype.short for dtype in mma.types),
            "From Triton": mma.reach if mma.reachable else f"no: {mma.reach}",
        }
        for mma in target.arch.intrinsics
    ]
    print(plain_table(f"{target.name}: {target.arch.name}, as in the {target.chip}", rows))
    if rows := [{"Instruction": load.name, "Registers": str(load.registers)} for load in target.arch.ldmatrix]:
        print(plain_table("Loads from shared memory", rows))


def plan(args: Namespace) -> None:
    _show(plan_matmul(args.m, args.n, args.k, args.dtype, args.target, dict(args.options)), args, is_brief=False)


def explain(args: Namespace) -> None:
    options, ours = _options(args)
    target = resolve_target(ours)  # a mistake shows before any download
    with _without_values(), _loaded_step(args, "meta", target) as (step, subject):
        _progress(f"Compiling {subject.model}, which may take minutes. --layers and --no-compare make it quicker")
        with torch.set_grad_enabled(step.backward):
            report = explain_step(step, subject, options, args.dynamic, compares=not args.no_compare)
        _show(report, args, is_brief=args.brief)


def run(args: Namespace) -> None:
    options, ours = _options(args)
    trial = Trial.choose(ours.target)
    with _loaded_step(args, trial.device, trial.target) as (step, subject):
        _progress(f"Compiling and running {subject.model}")
        report, outcome = trial.run(step, subject, options)
        _show(report, args, is_brief=args.brief)
    print(f"\n{outcome}")


def bench(args: Namespace) -> int:
    if "loading" in args.suite:
        return _bench_loading(args)
    problems = select(args.suite, args.filter)
    if args.list:
        print(*(problem.name for problem in problems), sep="\n")
        return 0
    options, ours = _options(args)
    trial = Trial.choose(ours.target, default="sm_90")
    if args.resume and not args.json:
        raise OptionError("--resume needs --json, which names the file to resume.")
    if not trial.on_gpu and (args.sweep or args.plots):
        raise OptionError(f"--sweep and --plots need timings, and there is no {trial.target.name} GPU here.")
    settings = Bench(trial.target, graph_clock if trial.on_gpu else None, options, tuple(args.peers), args.sweep)
    return suite.run(settings, problems, args.json, args.resume, args.seconds, args.plots)


def _bench_loading(args: Namespace) -> int:
    if set(args.suite) != {"loading"} or args.resume or args.sweep or args.plots or args.seconds:
        raise OptionError("--suite loading measures memory, so it runs alone, with only --filter, --list and --json.")
    names = bench_loading.select(args.filter)
    if args.list:
        print(*names, sep="\n")
        return 0
    return bench_loading.run(names, args.json)


def tuning(args: Namespace) -> None:
    own = tuning_file.default_path()
    source = own if args.action == "export" or args.file is None else args.file
    records = tuning_file.read(source) if source.exists() or source != own else {}
    if args.action != "show":
        if not records:
            raise MmaError(f"There are no timings in {source} to {args.action}.")
        destination = args.file if args.action == "export" else own
        tuning_file.merge_into(destination, records)
        print(f"Added {len(records)} problems to {destination}.")
        return
    heads = "Chip", "Triton", "Problem", "Timed", "Fastest", "us"
    rows = []
    for key, times in sorted(records.items()):
        winner, time = next(iter(tuning_file.fastest_first(times)), ("none", math.nan))
        cells = key.chip, key.triton, key.problem, key.method, str(winner), f"{time:.1f}"
        rows.append(dict(zip(heads, map(printable, cells), strict=True)))
    print(plain_table("Timings", rows) if rows else f"There are no timings in {source}.")


def gpu_check(args: Namespace) -> int:
    return check_gpu(args.target, args.filter, args.out.resolve(), args.seconds, args.workers)


def _options(args: Namespace) -> tuple[dict[str, Any], Options]:
    """Returns the options for torch.compile, with `--target` among them, and ours as they are parsed."""
    options = with_target(dict(args.options), args.target)
    return options, split_options(options)[0]


@contextmanager
def _loaded_step(args: Namespace, device: str, target: Target) -> Iterator[tuple[Step, Subject]]:
    """Yields the step that MODEL and `--step` ask for, and its description, with torch's switches set for it."""
    if args.batch * args.length > _MOST_TOKENS:
        raise OptionError(f"--batch times --length is too large: the limit is {_MOST_TOKENS} tokens.")
    if args.loss_only and args.step != "train":
        raise OptionError("--loss-only needs --step train.")
    asked = args.dtype and getattr(torch, args.dtype)
    autocast = args.autocast and getattr(torch, args.autocast)
    model, inputs = loading.load(
        args.model, device, asked, torch.float32 if autocast else getattr(torch, args.hub_dtype)
    )
    shortened = keep_first_layers(model, args.layers) if args.layers else ""
    quantised = pack_as_configured(model) if device == "meta" and loading.is_model(model) else ""
    tf32 = args.step == "train" and loading.is_model(model) and training.trainer_uses_tf32(target, autocast)
    job = steps.Job(args.step, args.batch, args.length, autocast, args.loss_only, tf32)
    step, subject = steps.step_of(model, inputs, job, device)
    notes = "".join(f" {note}." for note in (shortened, quantised) if note)
    with training.with_tf32() if tf32 else nullcontext():
        yield step, replace(subject, details=f"From {printable(args.model)}. {subject.details}{notes}")


@contextmanager
def _without_values() -> Iterator[None]:
    """Words the error of a model that reads its tensors' values, such as one with a dynamic rotary embedding."""
    try:
        yield
    except RuntimeError as error:
        if not re.search("meta tensor|data-independent implementation", str(error), re.IGNORECASE):
            raise
        frames = traceback.extract_tb(error.__traceback__)
        reader = next(frame for frame in reversed(frames) if not frame.filename.startswith(torch.__path__[0]))
        raise MmaError(
            f"What this model does depends on its tensors' values, which {Path(reader.filename).name} reads in line "
            f"{reader.lineno}, and explain has none. `torch-mma run` has the weights, and gives the same report."
        ) from error


def _progress(words: str) -> None:
    """Tells someone who is watching the terminal why nothing has been printed yet."""
    if sys.stderr.isatty():
        print(f"{words}.", file=sys.stderr, flush=True)


def _show(report: Report, args: Namespace, *, is_brief: bool) -> None:
    try:  # files come first, since a reader such as `head` may end the process
        if args.html:
            report.save_html(args.html)
        if args.kernels:
            report.save_kernels(args.kernels)
    finally:
        if getattr(args, "json", False):
            print(json.dumps(report.to_dict(), indent=2))
        else:
            print(report.first_screen() if is_brief else report)
