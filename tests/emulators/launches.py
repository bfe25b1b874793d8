"""Runs a program's regions in the interpreter under the schedules that a test picks, and hands it each launch."""

from contextlib import ExitStack
from dataclasses import replace
from unittest import mock

import torch

from tests.harness.compilers import compilers
from tests.support import compiled, forget_kernels
from torch_mma_backend.runtime.check import ranked_schedules
from torch_mma_backend.runtime.kernels import InterpretedKernel, TooLarge
from torch_mma_backend.runtime.loader import LoadedRegion
from torch_mma_backend.runtime.module import module_for
from torch_mma_backend.runtime.spec import Chip
from torch_mma_backend.strategies.vendor import VENDOR
from torch_mma_backend.targets import lookup

interpret = InterpretedKernel._launch  # (kernel, grid, *args), whatever stands in for it


def planned(schedules):
    return schedules[:1]


def one_of_each_kind(schedules):
    """The best of those that differ in more than their sizes."""
    kinds = {}
    for schedule in schedules:
        kind = type(schedule)
        if not schedule.is_rival:
            config = schedule.config
            sizeless = replace(config, tile=(), warps=0, stages=0, intrinsic=None, kpack=1, split_k=config.split_k > 1)
            kind = kind, sizeless, config.uses_wgmma, config.subtiles
        kinds.setdefault(kind, schedule)
    return list(kinds.values())


def run_launches(fn, args, targets, on_kernel, *, pick=planned, on_region=None, backward=False, options=()):
    """Compiles `fn` for the first target, and runs each region for every target. ATen computes all the rest.

    `pick` takes some of a region's ranked schedules, of which the vendor's is the last. `on_kernel(kernel, grid, args)`
    stands in for a launch, and `on_region(region, args, run)` for a region's call under one schedule.
    """

    def first_call(loaded, called_variant, failures, *values):
        region = loaded.spec.region
        for target in targets:
            spec = replace(loaded.spec, chip=Chip.of(lookup(target)))
            variant = next(variant for variant in spec.plan.variants if variant.covers(called_variant.limits))
            schedules = ranked_schedules(spec, variant)
            schedules += [] if spec.vendor_refusal else [VENDOR]
            done = set()
            while schedule := next((schedule for schedule in pick(schedules) if schedule not in done), None):
                done.add(schedule)
                run = module_for(spec, variant, schedule).launch(schedule)
                try:
                    on_region(region, values, run) if on_region else run(*values)
                except TooLarge:  # a GPU would pass over it too
                    schedules.remove(schedule)

    torch.compiler.reset()
    forget_kernels()
    with ExitStack() as stack:
        stack.callback(forget_kernels)
        for context in (
            torch._inductor.config.patch(allow_buffer_reuse=False),
            compilers(loops="aten and packs"),
            mock.patch.object(LoadedRegion, "_first_call", first_call),
            mock.patch.object(InterpretedKernel, "load"),
            mock.patch.object(InterpretedKernel, "_launch", lambda kernel, grid, *a, **_: on_kernel(kernel, grid, a)),
            torch.set_grad_enabled(backward),
        ):
            stack.enter_context(context)
        if backward:
            args = [arg.detach().requires_grad_() if arg.is_floating_point() else arg for arg in args]
        result = compiled(fn, targets[0], inductor=dict(options))(*args)
        if backward:
            result.backward(torch.randn_like(result))
