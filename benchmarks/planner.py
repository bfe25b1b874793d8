"""The planner against other people's GPU timings. No GPU is needed, and nothing is timed here.

Run `python -m benchmarks.planner FOLDER` in a checkout. docs/performance.md describes the files and the figures.
"""

import argparse
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean, geometric_mean

from benchmarks.published import Case, cases
from torch_mma_backend.analysis.problem import Problem
from torch_mma_backend.families.gemm import Gemm
from torch_mma_backend.families.gemm.tiles import instruction_for
from torch_mma_backend.ir.dtype import DType
from torch_mma_backend.ir.sizes import next_power_of_two
from torch_mma_backend.planning.search import plan_region, rank
from torch_mma_backend.tools.text import plain_table

_TOP = 5


@dataclass(frozen=True)
class Regret:
    """Measured times over the best measured time."""

    pick: float
    top: float  # the best of our top five
    winner_fits: bool  # by our estimate of its resources


@dataclass(frozen=True)
class Match:
    """Where we rank a published winner's tile."""

    candidate: bool
    top: bool
    pick: bool


def regret(case: Case) -> Regret:
    """The cost model ranks the configurations that were measured."""
    problem = Problem(case.region, case.target, case.sizes)
    ranked = []
    for (m, n, k, warps, stages), microseconds in case.row["times"].items():
        config = Gemm((m, n, k), warps, stages, accumulator=problem.selection.accumulator)
        intrinsic = instruction_for(config, problem.selection, case.target)
        ours = replace(config, intrinsic=intrinsic and intrinsic.name, accumulator=DType.F32).estimate(problem)
        ranked.append((not ours.resources.resident, ours.cost.seconds, microseconds))
    times = [microseconds for *_, microseconds in sorted(ranked, key=lambda each: each[:2])]
    too_large, _, best = min(ranked, key=lambda each: each[2])
    return Regret(times[0] / best, min(times[:_TOP]) / best, not too_large)


def matches(case: Case) -> tuple[Match, Match]:
    """For the same tile; and for one that differs only in rows that are masked off, as 4 and 16 rows do at M=4."""
    (variant,) = plan_region(case.region, case.target).variants
    tiles = [candidate.schedule.config.tile for candidate in rank(Problem(case.region, case.target, case.sizes))[0]]
    top = [schedule.config.tile for schedule in (variant.schedule, *variant.alternatives)][:_TOP]

    def match(most_rows: int) -> Match:
        def clipped(tile: tuple[int, ...]) -> tuple[int, ...]:
            return min(tile[0], most_rows), *tile[1:]

        winner = clipped((case.row["bm"], case.row["bn"], case.row["bk"]))
        return Match(winner in map(clipped, tiles), winner in map(clipped, top), winner == clipped(top[0]))

    return match(2**31), match(next_power_of_two(case.sizes.m))


def _half(case: Case) -> str:
    return "held out" if case.held_out else "fitted"


def sweeps(found: Iterable[Case]) -> list[dict[str, str]]:
    groups = defaultdict(list)
    for case in found:
        groups[_half(case), case.source].append(regret(case))
    return [
        {
            "Sweep": source,
            "Half": half,
            "Shapes": str(len(regrets)),
            "Our pick": f"{geometric_mean(each.pick for each in regrets):.3f}",
            "Best of five": f"{geometric_mean(each.top for each in regrets):.3f}",
            "Winner fits": f"{fmean(each.winner_fits for each in regrets):.0%}",
        }
        for (half, source), regrets in sorted(groups.items())
    ]


def winners(found: Iterable[Case]) -> list[dict[str, str]]:
    groups = defaultdict(list)
    for case in found:
        for name, match in zip(("the same", "but for masked rows"), matches(case), strict=True):
            groups[name, _half(case)].append(match)
    return [
        {
            "Tile": name,
            "Half": half,
            "Shapes": str(len(results)),
            "A candidate": f"{fmean(each.candidate for each in results):.1%}",
            "In our top five": f"{fmean(each.top for each in results):.1%}",
            "Our pick": f"{fmean(each.pick for each in results):.1%}",
        }
        for (name, half), results in sorted(groups.items())
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="of sweep-*.json and winners-*.json")
    folder = parser.parse_args().folder
    if not any(folder.glob("sweep-*.json")) or not any(folder.glob("winners-*.json")):
        parser.error(f"{folder} needs files named sweep-*.json and winners-*.json")
    print(plain_table("Measured time over the best, as a geometric mean", sweeps(cases(folder, "sweep"))))
    print(plain_table("Where we rank a published winner", winners(cases(folder, "winners"))))


if __name__ == "__main__":
    main()
