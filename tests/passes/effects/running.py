"""Runs a step that changes its arguments, under default options."""

import torch

from tests.support import NVIDIA, assert_same, compiled, launches


def as_shipped(fn, **options):
    return compiled(fn, NVIDIA, **{"coverage": "auto"} | options)


def check_step(fn, *args, **options):
    """Its results and its arguments must be eager's, also once the caller has changed those. Returns our regions."""
    seen = []
    with torch.no_grad(), launches() as kernels:
        for run in as_shipped(fn, **options), fn:
            own = [tensor.clone() for tensor in args]
            results = run(*own)
            seen.append((results, [tensor.clone() for tensor in own]))
            for arg in own:
                arg.add_(1)
    assert_same(*seen, exact=True)
    assert kernels, "no generated kernel ran"
    return [kernel.context.region for kernel in kernels]


def in_place(regions):
    return sum(output.mutated for region in regions for output in region.outputs)


def largest_allocation(fn, *args):
    """In bytes, during a call that is not the first."""
    fn(*args)
    with torch.profiler.profile(profile_memory=True) as profile:
        fn(*args)
    events = profile.profiler.kineto_results.events()
    return max([0, *(event.nbytes() for event in events if event.name() == "[memory]")])
