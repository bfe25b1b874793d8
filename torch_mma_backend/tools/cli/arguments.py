"""Arguments that several subcommands take."""

import json
import reprlib
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from decimal import Decimal
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ...errors import OptionError

if TYPE_CHECKING:
    from ..measure import Step
    from ..report.report import Report

_DTYPES = "float16", "bfloat16", "float32"
_MOST_TOKENS = 2**24  # with these, attention's scores still have 64-bit offsets


def add_target(parser: ArgumentParser, default: str = "the GPU's own") -> None:
    parser.add_argument("--target", help=f"a name from `torch-mma targets` (default: {default})")


def add_dtype(parser: ArgumentParser, default: str) -> None:
    parser.add_argument("--dtype", choices=_DTYPES, default=default, help="default: %(default)s")


def add_options(parser: ArgumentParser) -> None:
    parser.add_argument(
        "-o", "--option", dest="options", action="append", default=[], type=_option, metavar="KEY=VALUE",
        help="one of ours or Inductor's, such as mma.data_tiling=weights or max_autotune=true; may be repeated",
    )  # fmt: skip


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


def add_model(parser: ArgumentParser, length: int, dtype: str) -> None:
    parser.add_argument(
        "model", metavar="MODEL",
        help="a name on the Hugging Face Hub, a folder, or FILE.py:FUNCTION, which returns a model and its inputs",
    )  # fmt: skip
    parser.add_argument(
        "--step", choices=("prefill", "decode", "train"), default="prefill", type=str.lower,
        help="a forward pass; one new token after --length cached ones; or forward and backward (default: %(default)s)",
    )  # fmt: skip
    parser.add_argument("--batch", type=positive, default=1, help="default: %(default)s")
    parser.add_argument("--length", type=positive, default=length, help="tokens in a sequence (default: %(default)s)")
    parser.add_argument("--dtype", choices=_DTYPES, help=f"default: {dtype}, or what FUNCTION gives")
    parser.set_defaults(hub_dtype=dtype)


def load_step(args: Namespace, device: str) -> tuple["Step", str]:
    """What `add_model`'s arguments ask for, and its description."""
    import torch

    from ..workloads import hub
    from ..workloads import loading as workload
    from ..workloads.quantised_models import follow_quantization_config

    asked = args.dtype and getattr(torch, args.dtype)
    model, inputs = workload.load(args.model, device, asked, getattr(torch, args.hub_dtype))
    quantised = follow_quantization_config(model) if device == "meta" and hub.is_model(model) else ""
    step, description = workload.step_of(model, inputs, args.step, args.batch, args.length)
    return step, ". ".join(filter(None, (description, quantised)))


def check_tokens(args: Namespace) -> None:
    if args.batch * args.length > _MOST_TOKENS:
        raise OptionError(f"--batch times --length is too large: the limit is {_MOST_TOKENS} tokens.")


def positive(text: str) -> int:
    if not text.isdecimal() or (number := below_power_of_two(text, 31)) == 0:
        raise ArgumentTypeError(f"{reprlib.repr(text)} is not a whole number above 0")
    return number


def below_power_of_two(digits: str, bits: int) -> int:
    number = Decimal(digits)  # `int` refuses a long text
    if number >= 2**bits:
        raise ArgumentTypeError(f"{reprlib.repr(digits)} is too large: it must be less than 2**{bits}")
    return int(number)


def add_outputs(parser: ArgumentParser, *, as_json: bool = True) -> None:
    if as_json:
        parser.add_argument("--json", action="store_true", help="print the report as JSON")
    parser.add_argument("--html", type=Path, metavar="FILE", help="also write the report as a web page")
    parser.add_argument("--kernels", type=Path, metavar="FOLDER", help="also save each kernel as a Python file")


def write_outputs(report: "Report", args: Namespace) -> None:
    try:
        save_outputs(report, args)  # first, since a reader such as `head` may end the process
    finally:
        print(json.dumps(report.to_dict(), indent=2) if args.json else report)


def save_outputs(report: "Report", args: Namespace) -> None:
    if args.html:
        report.save_html(args.html)
    if args.kernels:
        report.save_kernels(args.kernels)
