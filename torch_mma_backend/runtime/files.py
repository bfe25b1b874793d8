"""Reads and writes files of results, within a limit on their size."""

import os
import select
import stat
from contextlib import suppress
from pathlib import Path

from ..errors import MmaError

MAX_BYTES = 64 << 20
LIMIT = f"{MAX_BYTES >> 20} MB"
_PIPE_SECONDS = 5


def read_limited(path: Path, what: str) -> bytes:
    """Raises MmaError for more than MAX_BYTES. A pipe or a device has no size, and may never end or never start."""
    data = bytearray()
    with open(path, "rb", buffering=0, opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK)) as file:
        size, ready = os.fstat(file.fileno()).st_size, select.poll()
        ready.register(file, select.POLLIN)
        while max(size, len(data)) <= MAX_BYTES:
            if not ready.poll(1000 * _PIPE_SECONDS):
                raise MmaError(f"{what} {path} is a pipe or a device that sent nothing for {_PIPE_SECONDS} seconds.")
            chunk = file.read(min(MAX_BYTES + 1 - len(data), 1 << 20))
            if chunk == b"":
                return bytes(data)
            data += chunk or b""
    raise MmaError(f"{what} {path} is larger than the limit of {LIMIT}.")


def replace_whole(path: Path, text: str, what: str) -> None:
    """A reader sees the old file or the new one, whenever this is interrupted. The permissions stay."""
    data = text.encode()
    if len(data) > MAX_BYTES:
        raise MmaError(f"{what} {path} would grow larger than the limit of {LIMIT}.")
    old = path.stat() if path.exists() else None
    if old and not stat.S_ISREG(old.st_mode):
        raise MmaError(f"{what} {path} is not a regular file.")
    draft = Path(f"{path}.new")
    draft.unlink(missing_ok=True)
    draft.touch(0o600 if old else 0o666, exist_ok=False)
    draft.write_bytes(data)
    if old:
        for owner, group in (-1, old.st_gid), (old.st_uid, -1):
            with suppress(OSError):  # only a member may give a file to a group, and only root to a user
                os.chown(draft, owner, group)
        draft.chmod(stat.S_IMODE(old.st_mode))
    draft.replace(path)
