"""`torch-mma explain MODEL`."""

import sys
from argparse import ArgumentParser, Namespace

from .arguments import add_model, add_options, add_outputs, add_target, check_tokens, load_step, write_outputs


def add_arguments(parser: ArgumentParser) -> None:
    add_model(parser, length=128, dtype="bfloat16")
    parser.add_argument("--dynamic", action="store_true", help="plan for every batch and length")
    parser.add_argument("--no-compare", action="store_true", help="skip the comparison with Inductor, which is slow")
    add_target(parser)
    add_options(parser)
    add_outputs(parser)


def run(args: Namespace) -> int:
    import torch

    from ...options import split_options, with_target
    from ..report.explain import explain_step
    from ..report.tracing import resolve_target

    check_tokens(args)
    options = with_target(dict(args.options), args.target)
    resolve_target(split_options(options)[0])  # a mistake shows before any download
    step, description = load_step(args, "meta")
    print(f"{description}.\n", flush=True, file=sys.stderr if args.json else sys.stdout)
    with torch.set_grad_enabled(step.backward):
        write_outputs(explain_step(step, options, args.dynamic, compares=not args.no_compare), args)
    return 0
