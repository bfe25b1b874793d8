"""Runs a candidate on scratch tensors, and holds every element of its outputs to the reference."""

import logging
import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from triton import TritonError

from ..analysis.work import only_reduces
from ..errors import CompileError
from ..ir.moved_scales import as_written
from ..planning.plan import Variant
from ..strategies.schedule import Schedule
from ..strategies.vendor import VENDOR
from . import passed, worker
from .bounds import distance, ulps
from .kernels import Rejected, TooLarge
from .module import Run, build
from .oracle import TIED, BadIndex, Oracle
from .scratch import Indices, Scratch, Values, roles_of
from .spec import Spec

log = logging.getLogger(__name__)

_ENOUGH = 1 / 8  # of each output's elements must be able to tell, or other values are tried too
_REALISTIC = 1 / 4  # a mask must leave this share of the scores that the most open one leaves
_NO_MEMORY = "there was too little free memory"
_LAST_PLACES = 4  # in which an f32 or f64 result may always differ, as a fused multiply-add makes it
_CHUNK = 2**22
FAILURES = (RuntimeError, ValueError, TypeError, LookupError, TritonError)  # of a launch, or of the vendor's library


class CannotJudge(Exception):
    """No candidate can be checked, for the reason given."""

    @property
    def lacks_memory(self) -> bool:
        return str(self) == _NO_MEMORY


@dataclass(frozen=True)
class _Expected:
    """The reference's results. They are on the host, so that the device never holds a second copy of the outputs."""

    values: Values
    indices: Indices
    outputs: dict[str, Tensor]
    errors: dict[str, Tensor]
    read: dict[str, Tensor]  # of each padded input


class NumericCheck:
    """Checks candidates for calls with the sizes and alignments of `args`. It makes the reference once, when needed."""

    def __init__(self, spec: Spec, variant: Variant, args: Sequence[Any]) -> None:
        self.spec = spec
        self.variant = variant
        self.args = args
        self.output: Tensor = args[len(spec.region.inputs)]
        self.faults: dict[Schedule, str] = {}
        self._sound: set[Schedule] = set()
        self._is_filled = False

    def mark(self, schedule: Schedule) -> Path:
        return passed.mark_of(self.spec, self.variant, schedule, self.args)

    def admit(self, schedule: Schedule) -> None:
        """Raises Rejected unless the candidate passes now, or has passed on this GPU in any process."""
        has_passed = schedule not in self.faults and passed.has(self.mark(schedule))
        if not has_passed and (fault := self.fault(schedule)):
            raise Rejected(fault)

    def fault(self, schedule: Schedule) -> str | None:
        """Returns what is wrong with a candidate, if anything is. Raises CompileError, or CannotJudge."""
        if schedule not in self.faults and schedule not in self._sound:
            launch = build(self.spec, self.variant, schedule)
            try:
                fault = worker.beside(self.output, lambda: self._judge(schedule, launch))
            except torch.OutOfMemoryError:
                raise CannotJudge(_NO_MEMORY) from None
            if fault:
                self.faults[schedule] = fault
                passed.remove(self.mark(schedule))
                warnings.warn(f"An mma kernel failed its check, so we dropped {schedule}: {fault}", stacklevel=2)
            else:
                self._sound.add(schedule)
                passed.add(self.mark(schedule))
        return self.faults.get(schedule)

    def launch_here(self, schedule: Schedule) -> None:
        """Launches a candidate once on this thread, on scratch tensors, unless no safe ones can be had.

        The vendor's libraries set themselves up for each thread at their first call, which a capture doesn't allow.
        """
        with suppress(CannotJudge, CompileError, *FAILURES):  # it only prepares, and a real call reports for itself
            launch = build(self.spec, self.variant, schedule)
            scratch = worker.beside(self.output, self.scratch_for_timing)
            worker.here(lambda: launch(*scratch.args))

    def scratch_for_timing(self) -> Scratch:
        """Returns the scratch tensors with realistic values, and with the indices that have proved valid."""
        roles = roles_of(self.spec.region)
        indices = self._expected().indices if roles.indices or roles.masks else Indices.CALLED
        self._is_filled = False
        self._scratch.fill(Values.NORMAL, indices)
        return self._scratch

    def visible_share(self) -> float:
        """Returns about which share of attention's scores the most open of the masks that it may try leaves."""
        return max(self._visible_shares().values())

    @cached_property
    def _scratch(self) -> Scratch:
        return Scratch(self.spec.region, self.args)

    def _judge(self, schedule: Schedule, launch: Run) -> str | None:
        expected = self._expected()
        scratch = self._scratch
        if self._is_filled:
            scratch.clear_outputs()
        else:
            scratch.fill(expected.values, expected.indices)
            for name, read in expected.read.items():
                scratch.flat(name).view(torch.uint8).view(len(read), -1).mul_(read.to(self.output.device)[:, None])
            self._is_filled = True
        try:
            launch(*scratch.args)
        except torch.OutOfMemoryError:
            if schedule == VENDOR and only_reduces(self.spec.region):  # the others store no scores, and may still fit
                raise TooLarge("its scores don't fit in the free memory") from None
            raise
        except CompileError:
            raise
        except FAILURES as error:
            return str(error)
        is_torchs = schedule == VENDOR and self.spec.region.carried is not None  # `torch.topk` orders ties freely
        faults = (_difference(name, scratch.flat(name), expected, any_tie_wins=is_torchs) for name in scratch.outputs)
        return next(filter(None, faults), None)

    def _expected(self) -> _Expected:
        if isinstance(self._reference, str):
            raise CannotJudge(self._reference)
        return self._reference

    @cached_property
    def _reference(self) -> _Expected | str:
        """The expected results, or the reason why there are none."""
        try:
            return self._search()
        except torch.OutOfMemoryError:
            return _NO_MEMORY
        except FAILURES as error:
            warnings.warn(f"An mma kernel could not be checked, since its reference failed: {error}", stacklevel=2)
            return f"its reference failed: {error}"

    def _search(self) -> _Expected | str:
        """Takes the first values with which enough of the outputs would show a fault, or else the best values."""
        best: _Expected | str = "no indices could be found that are sure to be valid"
        best_score = 0, 0.0
        for indices in self._index_choices():
            with suppress(BadIndex):
                for values in Values.WHOLE, Values.SMALL, Values.POSITIVE, Values.CALLED:
                    oracle = self._consult(values, indices)
                    shares = [share for share in oracle.shares if share]
                    if (score := (len(shares), min(shares, default=0))) > best_score:
                        best = self._kept(oracle, values, indices)
                        best_score = score
                    elif isinstance(best, str):
                        best = "its results were all zero, NaN or uncertain, with every input that was tried"
                    if min(oracle.shares, default=0) >= _ENOUGH:
                        return best
                if not oracle.has_repeated_stores:
                    break
        return best

    def _index_choices(self) -> list[Indices]:
        """Puts last the masks that hide nearly all of attention's scores, as that of an almost empty cache does.

        A kernel may skip hidden tiles, which would then be neither checked nor timed, although later calls have them.
        """
        if not roles_of(self.spec.region).masks:
            return self._scratch.index_choices()
        visible = self._visible_shares()
        return sorted(visible, key=lambda indices: visible[indices] < _REALISTIC * max(visible.values()))

    def _visible_shares(self) -> dict[Indices, float]:
        scratch = self._scratch
        self._is_filled = False
        visible = dict.fromkeys(scratch.index_choices(), 0.0)
        for indices in visible:
            scratch.fill_masks(indices)
            with suppress(BadIndex):
                visible[indices] = Oracle(self.spec.region, scratch.args).visible_share()
        return visible

    def _consult(self, values: Values, indices: Indices) -> Oracle:
        self._scratch.fill(values, indices)
        oracle = Oracle(as_written(self.spec.region), self._scratch.args, self._scratch.padded)
        oracle.run()
        log.debug("with %s and %s, these shares of the outputs tell: %s", values, indices, oracle.shares)
        return oracle

    def _kept(self, oracle: Oracle, values: Values, indices: Indices) -> _Expected:
        outputs = {name: self._scratch.flat(name).to("cpu", copy=True) for name in self._scratch.outputs}
        errors = {name: oracle.errors[name].cpu() for name in outputs if name in oracle.errors}
        return _Expected(values, indices, outputs, errors, {name: read.cpu() for name, read in oracle.read.items()})


def _difference(name: str, flat: Tensor, expected: _Expected, *, any_tie_wins: bool) -> str | None:
    """Describes the first element of an output that is further from the reference than its error allows."""
    for start in range(0, len(flat), _CHUNK):
        part = slice(start, start + _CHUNK)
        got = flat[part]
        want = expected.outputs[name][part].to(flat.device)
        allowed = expected.errors[name][part].to(flat.device) if name in expected.errors else 0
        if any_tie_wins and name in expected.errors and not want.is_floating_point():
            allowed = torch.where(expected.errors[name][part].to(flat.device) >= TIED, torch.inf, 0)
        if want.is_floating_point() and want.itemsize >= 4:
            allowed = allowed + ulps(want, _LAST_PLACES)
        is_wrong = (distance(got, want) > allowed) & (distance(want, want) == 0)  # a NaN may be any value
        if is_wrong.any():
            i = int(is_wrong.nonzero()[0])
            return f"its numbers are wrong: element {start + i} of {name} is {got[i].item()}, not {want[i].item()}"
    return None
