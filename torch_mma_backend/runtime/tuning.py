"""The tuning file: the times that autotuning measured, by chip, Triton version, problem and method."""

import json
import os
import reprlib
import sys
import warnings
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from functools import cache
from pathlib import Path
from typing import Any, get_args, get_origin, get_type_hints

from filelock import FileLock

from ..compat import require_triton
from ..errors import MmaError
from ..ir import codec
from ..ir.plan import VENDOR, Schedule, Variant
from ..ir.sizes import Size, is_static
from ..planning.work import Operand, summarise
from .clocks import Method
from .files import read_json, replace_whole, require_regular
from .spec import Spec

FORMAT = 2  # format 1 has no `method`, as it timed every launch alone
VARIABLE = "TORCH_MMA_TUNING_FILE"
_LOCK_SECONDS = 30
_WHAT = "The tuning file"
_FIELDS = get_type_hints(Schedule)


@dataclass(frozen=True, order=True)
class Key:
    chip: str
    triton: str
    problem: str
    method: Method = Method.ALONE


Times = dict[Schedule, float | None]  # microseconds; None for a schedule that failed, or gave other numbers
Records = dict[Key, Times]


def key_of(spec: Spec, variant: Variant) -> Key:
    """Names what speed depends on, and nothing of one graph, so that other programs find it too."""
    region, work = spec.region, summarise(spec.region, variant.sizes)

    def size(each: Size) -> str:
        return str(each) if is_static(each) else "?"

    def operand(each: Operand) -> str:
        packed = ("p" if each.swizzled else "") + ("c" if each.computed else "")
        return f"{each.bytes:.2g}{'k' if each.k_contiguous else 't'}{each.load_bytes}{packed}"

    words = [f"{region.types.lhs}>{region.types.accumulator}", f"{size(region.batch)}x{size(region.m)}"]
    words += [f"groups={region.groups.count}{region.groups.axis}"] if region.groups else []
    words += [f"chain={len(region.on_chip)}/{len(region.intermediates)}"] if region.is_chain else []
    words += [f"statistics={len(region.statistics)}"] if region.statistics else []
    for section, part in zip(region.sections, work.sections, strict=True):
        words.append(f"n={size(section.n)}")
        for (first, *_), loop in zip(section.loops(), part.loops, strict=True):
            words.append(f"k={size(first.k)}:{operand(loop.lhs)}@{'+'.join(map(operand, loop.rhs))}")
        words.append(f"epilogue={part.arithmetic}/{part.traffic:g}/{part.load_bytes}")
    words += [f"{axis}<={limit}" for axis, limit in variant.limits]
    return Key(f"{spec.chip.chip} ({spec.chip.name}, {spec.chip.units} units)", require_triton(), " ".join(words))


def fastest_first(times: Times) -> list[tuple[Schedule, float]]:
    """The vendor keeps a tie. Among our kernels, the earlier one does."""
    timed = [(schedule, time) for schedule, time in times.items() if time is not None]
    return sorted(timed, key=lambda pair: (pair[1], pair[0] != VENDOR))


def read(path: Path) -> Records:
    """Raises MmaError for a file that is damaged, newer or too large."""
    try:
        data = read_json(path, _WHAT, parse_float=_number)
        if type(data["format"]) is int and data["format"] > FORMAT:
            raise MmaError(
                f"The tuning file {path} has format {data['format']}, and this release reads up to {FORMAT}. "
                "Upgrade torch-mma-backend."
            )
        if data["format"] not in range(1, FORMAT + 1) or not isinstance(data["records"], list):
            raise ValueError(f"it needs a format from 1 to {FORMAT} and a list of records")
        return dict(map(_record, data["records"]))
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise MmaError(f"The tuning file {path} is damaged: {cause}. Repair it or move it away.") from error


def _number(text: str) -> float:
    """Some JSON tools write 16 as 16.0, which must not reach a kernel's source."""
    value = float(text)
    return int(value) if value.is_integer() else value


def _record(data: dict[str, Any]) -> tuple[Key, Times]:
    key = Key(data["chip"], data["triton"], data["problem"], Method(data.get("method", Method.ALONE)))
    times = {_schedule(each["schedule"]): each["us"] for each in data["times"]}
    if not all(isinstance(each, str) for each in vars(key).values()) or not isinstance(data["times"], list):
        raise ValueError("a record needs a chip, a Triton version and a problem as text, and a list of times")
    if not all(time is None or is_measurement(time) for time in times.values()):
        raise ValueError(f"a time of {key.problem!r} is not a number of microseconds")
    return key, times


def is_measurement(value: Any) -> bool:
    return type(value) in (int, float) and 0 <= value <= sys.float_info.max


def _schedule(data: dict[str, Any]) -> Schedule:
    for name, value in data.items():
        if name not in _FIELDS or not _has_type(value, _FIELDS[name]):
            raise ValueError(f"a schedule can't have {reprlib.repr(name)}: {reprlib.repr(value)}")
    return codec.from_data(Schedule, data)


def _has_type(value: Any, hint: Any) -> bool:
    """Whether JSON's `value` can stand for a field of this type. An enum checks its own spelling later."""
    parts = get_args(hint)
    if parts == (Schedule, ...):
        return type(value) is list and all(type(each) is dict and _schedule(each) for each in value)
    if get_origin(hint) is tuple:
        return type(value) is list and len(value) == len(parts) and all(map(_has_type, value, parts))
    if parts:
        return any(_has_type(value, part) for part in parts)
    if hint is int:
        return type(value) is int and 0 <= value < 2**31
    return type(value) is (str if issubclass(hint, str) else hint)


def merge_into(path: Path, records: Mapping[Key, Times], unless: Callable[[], bool] = lambda: False) -> bool:
    """Add to a file, or make it. `unless` is asked while no other process can write. Returns whether it added."""
    path = path.resolve()
    require_regular(path, _WHAT)
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{path}.lock", timeout=_LOCK_SECONDS):
        if unless():
            return False
        merged = read(path) if path.exists() else {}
        for key, times in records.items():
            merged[key] = merged.get(key, {}) | times
        lines = (
            json.dumps(asdict(key) | {"times": [{"schedule": codec.to_data(s), "us": t} for s, t in times.items()]})
            for key, times in sorted(merged.items())
        )
        replace_whole(path, f'{{"format": {FORMAT}, "records": [\n' + ",\n".join(lines) + "\n]}\n", _WHAT)
    return True


class TuningFile:
    """A process's view of its tuning file. Trouble with the file is one warning, and never stops a model."""

    def __init__(self, path: Path) -> None:
        self.path, self._records, self._writable = path, Records(), True
        self._seen: tuple[int, ...] | None = None

    def get(self, key: Key) -> Times:
        """Also finds what another process has written since."""
        try:
            require_regular(self.path, _WHAT)
            status = self.path.stat()
            if self._seen != (seen := (status.st_ino, status.st_mtime_ns, status.st_size)):
                self._seen = seen
                self._records |= read(self.path)
        except FileNotFoundError:
            pass
        except (MmaError, OSError) as error:
            self._give_up(error)
        return self._records.get(key, {})

    def put(self, key: Key, times: Times, unless: Callable[[], bool] = lambda: False) -> None:
        """Keep the times, unless another process turns out to have been first."""
        try:
            if self._writable and not merge_into(self.path, {key: times}, unless):
                return
        except (MmaError, OSError) as error:
            self._give_up(error)
        self._records[key] = self._records.get(key, {}) | times

    def _give_up(self, error: Exception) -> None:
        if self._writable:
            self._writable = False
            warnings.warn(f"{error} {self.path} stays as it is, and new timings last for this process.", stacklevel=2)


def default_path() -> Path:
    folder = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    return Path(os.environ.get(VARIABLE) or folder / "torch-mma" / "tuning.json").expanduser()


def store() -> TuningFile:
    return _store_at(default_path())


_store_at = cache(TuningFile)
