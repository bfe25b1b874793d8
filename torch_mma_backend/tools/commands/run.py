"""`torch-mma run MODEL`."""

from argparse import ArgumentParser, Namespace

from .arguments import add_dtype, add_model, add_options, add_outputs, add_target, check_tokens, save_outputs


def add_arguments(parser: ArgumentParser) -> None:
    add_model(parser, length=8)
    add_target(parser, "the GPU's own, or else gfx942 in Triton's interpreter")
    add_dtype(parser, "float16")
    add_options(parser)
    add_outputs(parser, as_json=False)


def run(args: Namespace) -> int:
    import torch

    from ...options import split_options, with_target
    from .. import hub
    from ..trial import Trial

    check_tokens(args)
    options = with_target(dict(args.options), args.target)
    trial = Trial.choose(split_options(options)[0].target)
    model = hub.load(args.model, getattr(torch, args.dtype), weights=True)
    print(f"{type(model).__name__} in {args.dtype}, on random inputs.\n{trial}\n", flush=True)
    save_outputs(trial.run(model, hub.example_inputs(model, args.batch, args.length), options), args)
    return 0
