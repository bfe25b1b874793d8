"""Schedules that a test picks by hand."""

from dataclasses import replace

from torch_mma_backend.codegen.config import Loads, Scheduler
from torch_mma_backend.families.gemm import Gemm
from torch_mma_backend.families.gemv import Gemv
from torch_mma_backend.strategies.schedule import Fused
from torch_mma_backend.strategies.split_k import SplitK


def schedule_of(config):
    return (Fused if config.split_k == 1 else SplitK)(config)


def tiled(*args, **fields):
    return schedule_of(Gemm(*args, **fields))


def persistent(*args, **fields):
    return tiled(*args, scheduler=Scheduler.PERSISTENT, loads=Loads.TMA, **fields)


def vector(*args, **fields):
    return schedule_of(Gemv(*args, **fields))


def changed(schedule, **fields):
    """The same schedule, with other values in the config of each kernel that multiplies."""
    if not schedule.kernel:
        return replace(schedule, parts=tuple(changed(part, **fields) for part in schedule.parts))
    config = replace(schedule.kernel, **fields)
    return schedule_of(config) if "split_k" in fields else replace(schedule, kernel=config)
