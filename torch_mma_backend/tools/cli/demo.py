"""`torch-mma demo`."""

from argparse import ArgumentParser, Namespace

from .arguments import add_dtype, add_target


def add_arguments(parser: ArgumentParser) -> None:
    add_target(parser, "the GPU's own, or else gfx942 in Triton's interpreter")
    add_dtype(parser, "float16")


def run(args: Namespace) -> int:
    import torch

    from ..measure import Step
    from ..trial import Trial
    from ..workloads.block import Block

    trial = Trial.choose(args.target, capturable=True)
    width, tokens = (2048, 256) if trial.on_gpu else (256, 32)
    print(f"A transformer block of width {width} on {tokens} tokens, in {args.dtype}.\n{trial}\n", flush=True)
    torch.manual_seed(0)
    dtype = getattr(torch, args.dtype)
    block, x = Block(width).to(trial.device, dtype), torch.randn(1, tokens, width, dtype=dtype).to(trial.device)
    trial.run(Step(block, [x]), {})
    return 0
