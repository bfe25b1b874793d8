"""`torch-mma run MODEL`."""

from argparse import ArgumentParser, Namespace

from .arguments import add_model, add_options, add_outputs, add_target, check_tokens, load_step, save_outputs


def add_arguments(parser: ArgumentParser) -> None:
    add_model(parser, length=8, dtype="float16")
    add_target(parser, "the GPU's own, or else gfx942 in Triton's interpreter")
    add_options(parser)
    add_outputs(parser, as_json=False)


def run(args: Namespace) -> int:
    from ...options import split_options, with_target
    from ..trial import Trial

    check_tokens(args)
    options = with_target(dict(args.options), args.target)
    trial = Trial.choose(split_options(options)[0].target)
    step, description = load_step(args, trial.device)
    print(f"{description}.\n{trial}\n", flush=True)
    save_outputs(trial.run(step, options), args)
    return 0
