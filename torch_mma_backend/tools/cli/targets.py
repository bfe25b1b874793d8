"""`torch-mma targets [TARGET]`."""

from argparse import ArgumentParser, Namespace


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("target", nargs="?", metavar="TARGET", help="list this target's instructions")


def run(args: Namespace) -> int:
    from ...targets import lookup
    from ...targets.support import support_rows
    from ..report.table import plain_table

    if args.target is None:
        print(plain_table("Targets", support_rows()))
        return 0
    target = lookup(args.target)
    rows = [
        {
            "Instruction": each.name,
            "M x N x K": "x".join(map(str, each.shape)) + (f", {each.blocks} blocks" if each.blocks > 1 else ""),
            "A, B, accumulator": ", ".join(dtype.short for dtype in each.types),
            "From Triton": each.reach if each.reachable else f"no: {each.reach}",
        }
        for each in target.arch.intrinsics
    ]
    print(plain_table(f"{target.name}: {target.arch.name}, as in the {target.chip}", rows))
    if forms := target.arch.ldmatrix:
        print(
            plain_table(
                "Loads from shared memory", [{"Instruction": f.name, "Registers": str(f.registers)} for f in forms]
            )
        )
    return 0
