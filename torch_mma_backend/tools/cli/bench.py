"""`torch-mma bench`."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from .arguments import add_options, add_target, positive

_SUITES = "matmuls", "small", "quantised", "models", "other-models"
_PEERS = "eager", "inductor", "max-autotune"


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--suite", nargs="+", choices=_SUITES, default=["matmuls"], help="default: matmuls")
    add("--filter", nargs="+", default=["*"], metavar="PATTERN", help="part of a name, with * and ? if you like")
    add("--peers", nargs="+", choices=_PEERS, default=list(_PEERS), help="default: all")
    add("--seconds", type=positive, help="start no problem after this long")
    add("--json", type=Path, metavar="FILE", help="write the results, after each problem")
    add("--resume", action="store_true", help="keep the problems that the JSON file has, and run the others")
    add("--plots", type=Path, metavar="FOLDER", help="draw ratios.png and roofline.png")
    add("--sweep", action="store_true", help="time every candidate, and report what the cost model's choice loses")
    add("--list", action="store_true", help="print the problems' names and stop")
    add_target(parser, "the GPU's own; with no such GPU, the kernels are compiled and not timed")
    add_options(parser)


def run(args: Namespace) -> int:
    from ...errors import OptionError
    from ...options import split_options, with_target
    from ..bench import suite
    from ..timing import graph_clock
    from ..trial import Trial

    problems = suite.select(args.suite, args.filter)
    if args.list:
        print(*(problem.name for problem in problems), sep="\n")
        return 0
    options = with_target(dict(args.options), args.target)
    trial = Trial.choose(split_options(options)[0].target, default="sm_90")
    if args.resume and not args.json:
        raise OptionError("--resume needs --json, which names the file to resume.")
    if not trial.on_gpu and (args.sweep or args.plots):
        raise OptionError(f"--sweep and --plots need timings, and there is no {trial.target.name} GPU here.")
    bench = suite.Bench(trial.target, graph_clock if trial.on_gpu else None, options, tuple(args.peers), args.sweep)
    return suite.run(bench, problems, args.json, args.resume, args.seconds, args.plots)
