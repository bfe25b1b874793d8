"""The tuning file: the times that autotuning measured, by chip, Triton version, problem and method.

keys.py        names a problem by its region's structure
migration.py   reads what formats 1 and 2 stored
"""

import hashlib
import json
import logging
import os
import reprlib
import sys
import warnings
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, fields, replace
from functools import cache, partial
from pathlib import Path
from typing import Any, get_args, get_origin

from filelock import FileLock

from ...codegen.config import Config
from ...compat import artifacts, require_triton
from ...errors import MmaError
from ...families import MULTIPLYING
from ...ir.codec import field_types
from ...planning.plan import Variant
from ...strategies import STRATEGIES
from ...strategies.schedule import Schedule
from ...strategies.vendor import VENDOR, Vendor
from ..clocks import Method
from ..files import read_json, replace_whole, require_regular
from ..spec import Spec
from . import migration
from .keys import problem_name

log = logging.getLogger(__name__)

FORMAT = 3
VARIABLE = "TORCH_MMA_TUNING_FILE"
_LOCK_SECONDS = 30
_WHAT = "The tuning file"
# For schedules and for configs: the field that names the class, and the class of each name
_KINDS: dict[type, tuple[str, dict[str, Any]]] = {
    Schedule: ("strategy", {strategy.strategy: strategy for strategy in STRATEGIES} | {Vendor.strategy: Vendor}),
    Config: ("family", {family.family: family for family in MULTIPLYING}),
}


@dataclass(frozen=True, order=True)
class Key:
    chip: str
    triton: str
    problem: str
    method: Method = Method.ALONE


Times = dict[Schedule, float | None]  # microseconds; None for a schedule that failed, or gave other numbers
Records = dict[Key, Times]


def key_of(spec: Spec, variant: Variant) -> Key:
    chip = f"{spec.chip.chip} ({spec.chip.name}, {spec.chip.units} units)"
    return Key(chip, require_triton(), problem_name(spec.region, variant.limits))


def times_for(spec: Spec, variant: Variant, method: Method) -> Times:
    """Returns the file's times for a range, under its name or else under the one that earlier formats gave it."""
    key = replace(key_of(spec, variant), method=method)
    if times := store().get(key):
        return times
    is_timed_anew = any(store().get(replace(key, method=other)) for other in Method)
    if (own := _old_records(spec, variant)) or is_timed_anew:
        return own.get(method, {})
    return _merged_records(spec, variant).get(method, {})


def _old_records(spec: Spec, variant: Variant) -> dict[Method, Times]:
    """Returns what formats 1 and 2 stored under a range's limits."""
    key = replace(key_of(spec, variant), problem=migration.problem_name(spec.region, variant.limits))
    return {
        method: {migration.for_region(schedule, spec.region): time for schedule, time in times.items()}
        for method in Method
        if (times := store().get(replace(key, method=method)))
    }


def _merged_records(spec: Spec, variant: Variant) -> dict[Method, Times]:
    """Formats 1 and 2 had one record for neighbouring ranges with the same plan, under the limits of the largest.

    A file doesn't say which those were. So the next larger range with a record counts if it has this range's plan
    today, or if it timed that plan then.
    """
    for larger in spec.plan.variants:
        if larger.covers(variant.limits) and (records := _old_records(spec, larger)):
            was_timed = any(variant.schedule in times for times in records.values())
            return records if was_timed or variant.shares_launch_with(larger) else {}
    return {}


def is_from_earlier_format(spec: Spec, variant: Variant, lacking: Schedule | None = None) -> bool:
    """Returns whether a range's only records are of format 1 or 2, and have no entry for the schedule `lacking`."""
    if any(store().get(replace(key_of(spec, variant), method=method)) for method in Method):
        return False
    records = [times_for(spec, variant, method) for method in Method]
    return any(records) and not any(lacking in times for times in records)


def fastest_first(times: Times) -> list[tuple[Schedule, float]]:
    """Sorts the schedules that have a time. The vendor keeps a tie, and among our kernels the earlier one does."""
    timed = [(schedule, time) for schedule, time in times.items() if time is not None]
    return sorted(timed, key=lambda pair: (pair[1], pair[0] != VENDOR))


def read(path: Path) -> Records:
    """Reads a file of any format. Raises MmaError for one that is damaged, newer or too large."""
    try:
        data = read_json(path, _WHAT, parse_float=_number)
        if type(data["format"]) is int and data["format"] > FORMAT:
            raise MmaError(
                f"The tuning file {path} has format {data['format']}, and this release reads up to {FORMAT}. "
                "Upgrade torch-mma-backend."
            )
        if data["format"] not in range(1, FORMAT + 1) or not isinstance(data["records"], list):
            raise ValueError(f"it needs a format from 1 to {FORMAT} and a list of records")
        return dict(_record(record, data["format"]) for record in data["records"])
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise MmaError(f"The tuning file {path} is damaged: {cause}. Repair it or move it away.") from error


def _number(text: str) -> float:
    """Parses 16.0 as 16. Some JSON tools write it so, and it must not reach a kernel's source."""
    value = float(text)
    return int(value) if value.is_integer() else value


def _record(data: dict[str, Any], file_format: int) -> tuple[Key, Times]:
    key = Key(data["chip"], data["triton"], data["problem"], Method(data.get("method", Method.ALONE)))
    upgraded = migration.schedule_data if file_format < 3 else dict
    times = {_decoded(upgraded(entry["schedule"]), Schedule, "schedule"): entry["us"] for entry in data["times"]}
    if not all(isinstance(part, str) for part in vars(key).values()) or not isinstance(data["times"], list):
        raise ValueError("a record needs a chip, a Triton version and a problem as text, and a list of times")
    if not all(time is None or is_measurement(time) for time in times.values()):
        raise ValueError(f"a time of {key.problem!r} is not a number of microseconds")
    return key, times


def _record_data(key: Key, times: Times) -> dict[str, Any]:
    return asdict(key) | {"times": [{"schedule": _encoded(schedule), "us": time} for schedule, time in times.items()]}


def is_measurement(value: Any) -> bool:
    return type(value) in (int, float) and 0 <= value <= sys.float_info.max


def _encoded(value: Any) -> Any:
    """Returns a schedule, a config or one of their fields as JSON's types, without the fields at their default."""
    if not isinstance(value, Schedule | Config):
        return list(map(_encoded, value)) if isinstance(value, tuple) else value
    tag, _ = _KINDS[Schedule if isinstance(value, Schedule) else Config]
    given = (field.name for field in fields(value) if getattr(value, field.name) != field.default)
    return {name: _encoded(getattr(value, name)) for name in (tag, *given)}


def _decoded(data: Any, hint: Any, name: str) -> Any:
    """Undoes `_encoded`. Raises ValueError unless JSON's `data` can stand for a field of the type `hint`."""
    parts = get_args(hint)
    if hint in _KINDS and type(data) is dict:
        tag, classes = _KINDS[hint]
        if (cls := classes.get(data[tag])) is None:
            raise ValueError(f"this release has no {tag} {reprlib.repr(data[tag])}")
        hints = field_types(cls)
        return cls(**{field: _decoded(value, hints.get(field), field) for field, value in data.items() if field != tag})
    if get_origin(hint) is tuple:
        if type(data) is list and len(data) == len(parts := parts[:1] * len(data) if ... in parts else parts):
            return tuple(_decoded(item, part, name) for item, part in zip(data, parts, strict=True))
    elif parts:  # `X | None`
        return None if data is None else _decoded(data, parts[0], name)
    elif hint and type(data) is (str if issubclass(hint, str) else hint) and (hint is not int or data in range(2**31)):
        return hint(data)
    raise ValueError(f"a schedule can't have {reprlib.repr(name)}: {reprlib.repr(data)}")


def merge_into(path: Path, records: Mapping[Key, Times], unless: Callable[[], bool] = lambda: False) -> bool:
    """Adds to a file, or makes it. `unless` is asked while no other process can write. Returns whether it added."""
    path = path.resolve()
    require_regular(path, _WHAT)
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{path}.lock", timeout=_LOCK_SECONDS):
        if unless():
            return False
        merged = read(path) if path.exists() else {}
        for key, times in records.items():
            merged[key] = merged.get(key, {}) | times
        lines = (json.dumps(_record_data(key, times)) for key, times in sorted(merged.items()))
        replace_whole(path, f'{{"format": {FORMAT}, "records": [\n' + ",\n".join(lines) + "\n]}\n", _WHAT)
    return True


class TuningFile:
    """A process's view of its tuning file. Trouble with the file is one warning, and never stops a model."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._records: Records = {}
        self._writable = True
        self._seen: tuple[int, ...] | None = None

    def get(self, key: Key) -> Times:
        """Returns the times under a key, the file's before those of loaded artifacts. Saved artifacts carry them."""
        self._refresh()
        name = f"tuning/{hashlib.sha256(json.dumps(asdict(key)).encode()).hexdigest()}.json"
        own = self._records.get(key, {})
        times = own | {schedule: time for schedule, time in _loaded(name, key).items() if schedule not in own}
        if times:
            artifacts.carry(name, partial(_artifact_data, key, times))
        return times

    def _refresh(self) -> None:
        """Takes in what another process has written since."""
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

    def put(self, key: Key, times: Times, unless: Callable[[], bool] = lambda: False) -> None:
        """Keeps the times, unless another process turns out to have been first."""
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


def _artifact_data(key: Key, times: Times) -> dict[str, Any]:
    """Returns a tuning file with one record."""
    return {"format": FORMAT, "records": [_record_data(key, times)]}


def _loaded(name: str, key: Key) -> Times:
    """Returns the times that `torch.compiler.load_cache_artifacts` has brought for a key."""
    try:
        return read(artifacts.loaded_path(name)).get(key, {})
    except FileNotFoundError:
        return {}
    except (MmaError, OSError) as error:
        log.info("ignoring a loaded artifact: %s", error)
        return {}


def default_path() -> Path:
    folder = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    return Path(os.environ.get(VARIABLE) or folder / "torch-mma" / "tuning.json").expanduser()


def store() -> TuningFile:
    return _store_at(default_path())


_store_at = cache(TuningFile)
