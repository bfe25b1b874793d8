"""`torch-mma tuning`."""

from argparse import ArgumentParser, Namespace
from pathlib import Path


def add_arguments(parser: ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", required=True, metavar="ACTION")
    show = actions.add_parser("show", help="list the fastest candidate of each problem")
    show.add_argument("file", type=Path, nargs="?", metavar="FILE", help="default: this machine's tuning file")
    for name, summary in ("export", "add this machine's timings to FILE"), ("import", "add FILE's to this machine's"):
        actions.add_parser(name, help=summary).add_argument("file", type=Path, metavar="FILE")


def run(args: Namespace) -> int:
    from ...errors import MmaError
    from ...runtime import tuning
    from ..report.table import plain_table
    from ..text import printable

    own = tuning.default_path()
    source = own if args.action == "export" or args.file is None else args.file
    records = tuning.read(source) if source.exists() or source != own else {}
    if args.action != "show":
        if not records:
            raise MmaError(f"There are no timings in {source} to {args.action}.")
        destination = args.file if args.action == "export" else own
        tuning.merge_into(destination, records)
        print(f"Added {len(records)} problems to {destination}.")
        return 0
    rows = []
    for key, times in sorted(records.items()):
        winner, time = next(iter(tuning.fastest_first(times)), ("none", float("nan")))
        cells = key.chip, key.triton, key.problem, key.method, str(winner), f"{time:.1f}"
        rows.append(
            dict(zip(("Chip", "Triton", "Problem", "Timed", "Fastest", "us"), map(printable, cells), strict=True))
        )
    print(plain_table("Timings", rows) if rows else f"There are no timings in {source}.")
    return 0
