"""`torch-mma explain MODEL`."""

from argparse import ArgumentParser, Namespace

from .arguments import add_dtype, add_model, add_options, add_outputs, add_target, check_tokens, write_outputs


def add_arguments(parser: ArgumentParser) -> None:
    add_model(parser, length=128)
    parser.add_argument("--dynamic", action="store_true", help="plan for every batch and length")
    add_target(parser)
    add_dtype(parser, "bfloat16")
    add_options(parser)
    add_outputs(parser)


def run(args: Namespace) -> int:
    import torch

    from ...options import split_options, with_target
    from .. import hub
    from ..explain import explain, resolve_target

    check_tokens(args)
    options = with_target(dict(args.options), args.target)
    resolve_target(split_options(options)[0])  # a mistake shows before any download
    model = hub.load(args.model, getattr(torch, args.dtype), weights=False)
    inputs = hub.example_inputs(model, args.batch, args.length)
    with torch.no_grad():
        write_outputs(explain(model, target=None, dynamic=args.dynamic, options=options, **inputs), args)
    return 0
