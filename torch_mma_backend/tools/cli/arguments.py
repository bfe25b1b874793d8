"""The subcommands of `torch-mma`, and their arguments."""

import json
import reprlib
from argparse import ArgumentParser, ArgumentTypeError
from decimal import Decimal
from pathlib import Path
from typing import Any

from ... import __version__

_DTYPES = "float16", "bfloat16", "float32"
_SUITES = "matmuls", "small", "quantised", "models", "other-models", "attention", "loading"
_PEERS = "eager", "inductor", "max-autotune"
_OR_INTERPRETED = "the GPU's own, or else gfx942 in Triton's interpreter"


def make_parser() -> ArgumentParser:
    parser = ArgumentParser(
        prog="torch-mma",
        description='Look inside torch.compile(backend="mma"), which fuses matmuls into Triton kernels.',
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, add_arguments, summary in (
        ("demo", _demo, "compare a Llama-style layer with Inductor's, and run it; needs no GPU and no download"),
        ("targets", _targets, "list the GPUs that we know, or one's matrix instructions"),
        ("plan", _plan, "show the kernel for one matmul"),
        ("explain", _explain, "show what a model would gain over Inductor, and its kernels; needs no GPU or weights"),
        ("run", _run, "compile and run a model beside eager, and on a GPU time it against eager and Inductor"),
        ("bench", _bench, "time our kernels against eager and Inductor on a GPU"),
        ("tuning", _tuning, "manage the results of autotuning"),
        ("gpu-check", _gpu_check, "check every kind of kernel against float64 on a GPU, then run a short benchmark"),
    ):
        add_arguments(commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}."))
    return parser


def _demo(parser: ArgumentParser) -> None:
    _add_target(parser, _OR_INTERPRETED)
    parser.add_argument("--dtype", choices=_DTYPES, default="bfloat16", help="default: %(default)s")
    parser.add_argument("--details", action="store_true", help="also show each kernel, and the reasons for it")


def _targets(parser: ArgumentParser) -> None:
    parser.add_argument("target", nargs="?", metavar="TARGET", help="list this target's instructions")


def _plan(parser: ArgumentParser) -> None:
    for axis, meaning in ("m", "rows of A"), ("n", "columns of B"), ("k", "columns of A, and rows of B"):
        parser.add_argument(axis, metavar=axis.upper(), type=_size, help=f'{meaning}: a number, or "dynamic"')
    parser.add_argument("--dtype", default="float16", help="a float type, an fp8 type or int8 (default: %(default)s)")
    _add_target(parser)
    _add_options(parser)
    _add_outputs(parser)


def _explain(parser: ArgumentParser) -> None:
    _add_model(parser, length=128, dtype="bfloat16")
    parser.add_argument("--dynamic", action="store_true", help="plan for every batch and length")
    parser.add_argument("--no-compare", action="store_true", help="skip the comparison with Inductor, which is slow")
    _add_target(parser)
    _add_options(parser)
    _add_outputs(parser)


def _run(parser: ArgumentParser) -> None:
    _add_model(parser, length=8, dtype="float16")
    _add_target(parser, _OR_INTERPRETED)
    _add_options(parser)
    _add_outputs(parser, as_json=False)


def _bench(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--suite", nargs="+", choices=_SUITES, default=["matmuls"], help="default: matmuls")
    add("--filter", nargs="+", default=["*"], metavar="PATTERN", help="part of a name, with * and ? if you like")
    add("--peers", nargs="+", choices=_PEERS, default=list(_PEERS), help="default: all")
    add("--seconds", type=_positive, help="start no problem after this long")
    add("--json", type=Path, metavar="FILE", help="write the results, after each problem")
    add("--resume", action="store_true", help="keep the problems that the JSON file has, and run the others")
    add("--plots", type=Path, metavar="FOLDER", help="draw ratios.png and roofline.png")
    add("--sweep", action="store_true", help="time every candidate, and report what the cost model's choice loses")
    add("--list", action="store_true", help="print the problems' names and stop")
    _add_target(parser, "the GPU's own; with no such GPU, the kernels are compiled and not timed")
    _add_options(parser)


def _tuning(parser: ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", required=True, metavar="ACTION")
    show = actions.add_parser("show", help="list the fastest candidate of each problem")
    show.add_argument("file", type=Path, nargs="?", metavar="FILE", help="default: this machine's tuning file")
    for name, summary in ("export", "add this machine's timings to FILE"), ("import", "add FILE's to this machine's"):
        actions.add_parser(name, help=summary).add_argument("file", type=Path, metavar="FILE")


def _gpu_check(parser: ArgumentParser) -> None:
    parser.add_argument("--out", type=Path, default=Path("gpu-results"), metavar="FOLDER", help="default: %(default)s")
    parser.add_argument("--seconds", type=_positive, default=450, help="for all steps (default: %(default)s)")
    parser.add_argument("--filter", nargs="+", metavar="PATTERN", help="run these cases, such as 'fp8*', and no more")
    parser.add_argument("--workers", type=_positive, help="processes (default: as cores and GPU memory allow, up to 8)")
    _add_target(parser, "the GPU's own; without that GPU, only the cases run, small and in the interpreter")


def _add_target(parser: ArgumentParser, default: str = "the GPU's own") -> None:
    parser.add_argument("--target", help=f"a name from `torch-mma targets` (default: {default})")


def _add_options(parser: ArgumentParser) -> None:
    parser.add_argument(
        "-o", "--option", dest="options", action="append", default=[], type=_option, metavar="KEY=VALUE",
        help="one of ours or Inductor's, such as mma.data_tiling=weights or max_autotune=true; may be repeated",
    )  # fmt: skip


def _add_model(parser: ArgumentParser, length: int, dtype: str) -> None:
    parser.add_argument(
        "model", metavar="MODEL",
        help="a name on the Hugging Face Hub, a folder, or FILE.py:FUNCTION, which returns a model and its inputs",
    )  # fmt: skip
    parser.add_argument(
        "--step", choices=("prefill", "decode", "train", "forward"), default="prefill", type=str.lower,
        help="generate()'s pass over the prompt, or its step after --length tokens; Trainer's forward and backward; "
        "or a plain forward pass (default: %(default)s)",
    )  # fmt: skip
    parser.add_argument("--batch", type=_positive, default=1, help="default: %(default)s")
    parser.add_argument("--length", type=_positive, default=length, help="tokens in a sequence (default: %(default)s)")
    parser.add_argument(
        "--dtype", choices=_DTYPES,
        help=f"of the weights (default: {dtype}, or float32 with --autocast, or what FUNCTION gives)",
    )  # fmt: skip
    parser.add_argument(
        "--autocast", nargs="?", const="bfloat16", choices=_DTYPES[:2],
        help="run it under torch.autocast, as Trainer's bf16=True does (default type: %(const)s)",
    )  # fmt: skip
    parser.add_argument("--loss-only", action="store_true", help="train after mma.loss_only, which drops the logits")
    parser.add_argument("--layers", type=_positive, help="keep only the first layers, which is quicker")
    parser.add_argument("--brief", action="store_true", help="print only the first screen, without each kernel")
    parser.set_defaults(hub_dtype=dtype)


def _add_outputs(parser: ArgumentParser, *, as_json: bool = True) -> None:
    if as_json:
        parser.add_argument("--json", action="store_true", help="print the report as JSON")
    parser.add_argument("--html", type=Path, metavar="FILE", help="also write the report as a web page")
    parser.add_argument("--kernels", type=Path, metavar="FOLDER", help="also save each kernel as a Python file")


def _option(text: str) -> tuple[str, Any]:
    key, equals, value = text.partition("=")
    if not equals:
        raise ArgumentTypeError(f"{text!r} is not KEY=VALUE")
    try:
        return key, json.loads({"True": "true", "False": "false"}.get(value, value))
    except json.JSONDecodeError:
        return key, value
    except (ValueError, RecursionError) as error:
        raise ArgumentTypeError(f"the value of {key} has too many digits or brackets") from error


def _size(text: str) -> int | None:
    if text != "dynamic" and not text.isdecimal():
        raise ArgumentTypeError(f'{reprlib.repr(text)} is neither a whole number nor "dynamic"')
    return None if text == "dynamic" else _below_power_of_two(text, 63)


def _positive(text: str) -> int:
    if not text.isdecimal() or (number := _below_power_of_two(text, 31)) == 0:
        raise ArgumentTypeError(f"{reprlib.repr(text)} is not a whole number above 0")
    return number


def _below_power_of_two(digits: str, bits: int) -> int:
    number = Decimal(digits)  # `int` refuses a long text
    if number >= 2**bits:
        raise ArgumentTypeError(f"{reprlib.repr(digits)} is too large: it must be less than 2**{bits}")
    return int(number)
