"""Checks random steps against eager: `python -m tests.fuzzer FIRST COUNT [--no-shrink]`."""

import argparse
import gc
import logging
import sys
from collections import Counter
from dataclasses import replace

import torch

from tests.fuzzer.check import INVALID, check, draw, fuzzing, is_torchs_own
from tests.fuzzer.shrink import shrink
from torch_mma_backend.backend import register


def judge(seed):
    """The outcome's name, the case and its verdict. What torch itself refuses is tried again with plain calls."""
    case = draw(seed)
    if not (verdict := check(case)).fault:
        return "agree" if verdict.launches else "agree, with no kernel of ours", case, verdict
    if verdict.fault == INVALID:
        return "eager refuses it", case, verdict
    if not is_torchs_own(case, verdict.fault):
        return "FAIL", case, verdict
    case = replace(case, calls=tuple(replace(call, sharing="none") for call in case.calls))
    if not (verdict := check(case)).fault:
        return "agree, but for calls that plain Inductor refuses too", case, verdict
    return "plain Inductor refuses it too" if is_torchs_own(case, verdict.fault) else "FAIL", case, verdict


def main(arguments):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("first", type=int)
    parser.add_argument("count", type=int)
    parser.add_argument("--no-shrink", action="store_true")
    given = parser.parse_args(arguments)
    register()
    torch.set_num_threads(1)
    outcomes = Counter()
    with fuzzing():
        for seed in range(given.first, given.first + given.count):
            outcome, case, verdict = judge(seed)
            outcomes[outcome] += 1
            print(f"{seed}: {outcome}", *filter(None, [verdict.fault]), sep=": ", flush=True)
            if outcome == "FAIL":
                print(*((case,) if given.no_shrink else shrink(case, verdict.fault)), "", sep="\n", flush=True)
    print(*(f"{count} {outcome}" for outcome, count in outcomes.most_common()), sep="\n")
    return "FAIL" in outcomes


if __name__ == "__main__":
    logging.getLogger("torch_mma_backend").setLevel(logging.ERROR)
    gc.set_threshold(50_000, 20, 100)  # collecting takes a fifth of the time otherwise
    sys.exit(main(sys.argv[1:]))
