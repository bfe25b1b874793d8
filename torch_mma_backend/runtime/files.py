"""Reads and writes files of results, within a limit on their size."""

import json
import os
import shutil
from contextlib import suppress
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

from ..errors import MmaError

MAX_BYTES = 64 << 20
LIMIT = f"{MAX_BYTES >> 20} MB"
MAX_VALUES = 5_000_000  # a tuning file of 64 MB has about 4 million
_PIPE_SECONDS = 5


def _read_limited(path: Path, what: str) -> bytes:
    """Reads a file up to the limit. It may be a pipe, which has no size, and may never end or never start."""
    with open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK)) as file:
        if not wait([file.fileno()], _PIPE_SECONDS):
            raise MmaError(f"{what} {path} is a pipe or a device that sent nothing for {_PIPE_SECONDS} seconds.")
        os.set_blocking(file.fileno(), True)
        data = file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise MmaError(f"{what} {path} is larger than the limit of {LIMIT}.")
    return data


def read_json(path: Path, what: str, **options: Any) -> Any:
    """Parses a file once its values are counted, since `[{}, {}, ...]` would take 30 times its size to parse."""
    data = _read_limited(path, what)
    if _count_values(data) > MAX_VALUES:
        raise MmaError(f"{what} {path} has more values than the limit of {MAX_VALUES:,}.")
    return json.loads(data, **options)


def _count_values(data: bytes) -> int:
    """Returns an upper bound on JSON's values, since each but the outermost follows a comma or a bracket."""
    return sum(map(data.count, (b",", b"[", b"{")))


def require_regular(path: Path, what: str) -> None:
    """Refuses a pipe or a device, which can't be read again or added to. A missing file will be a regular one."""
    if path.exists() and not path.is_file():
        raise MmaError(f"{what} {path} must be a regular file, of at most {LIMIT}.")


def replace_whole(path: Path, text: str, what: str) -> None:
    """Replaces a file atomically, so that a reader sees the old one or the new one. The permissions stay."""
    require_regular(path, what)
    data = text.encode()
    if len(data) > MAX_BYTES or _count_values(data) > MAX_VALUES:
        raise MmaError(f"{what} {path} would grow larger than the limit of {LIMIT} or {MAX_VALUES:,} values.")
    draft = Path(f"{path}.new")
    draft.unlink(missing_ok=True)
    with draft.open("xb") as file:
        if path.exists():
            old = path.stat()
            with suppress(OSError):  # only a member may give a file to a group, and only root to a user
                os.chown(draft, -1, old.st_gid)
                os.chown(draft, old.st_uid, -1)
            shutil.copymode(path, draft)
        file.write(data)
    draft.replace(path)
