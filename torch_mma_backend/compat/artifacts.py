"""Carries JSON documents of ours in `torch.compiler.save_cache_artifacts()`, and finds them after a load.

They travel as torch's own type for autotuning's results, which `load_cache_artifacts` writes into Inductor's cache
folder. A type of our own would make that call drop every artifact, Inductor's too, in a process that hasn't imported
this package yet, and `backend="mma"` needs no import.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from torch._inductor.runtime.cache_dir_utils import cache_dir
from torch.compiler._cache import CacheArtifactManager

_TYPE = "autotune"
_FOLDER = "mma"

_makers: dict[str, Callable[[], object]] = {}  # by the artifact's key


@dataclass(frozen=True)
class _Deferred:
    """An artifact whose content is made when it is saved, so that a process which saves none pays nothing."""

    key: str

    @property
    def content(self) -> bytes:
        return json.dumps(_makers[self.key]()).encode()

    @staticmethod
    def type() -> str:
        return _TYPE


def carry(name: str, make: Callable[[], object]) -> None:
    """Has the saved artifacts include the document that `make()` then returns. It must not raise."""
    artifact = _Deferred(f"{_FOLDER}/{name}")
    _makers[artifact.key] = make
    seen: set[_Deferred] = CacheArtifactManager._seen_artifacts  # type: ignore[assignment]
    unsaved: list[_Deferred] = CacheArtifactManager._new_cache_artifacts[_TYPE]  # type: ignore[assignment]
    if not unsaved:
        # Each save appends a list for each type, and a load keeps only the last one. So that must be whole.
        unsaved += [earlier for earlier in list(seen) if earlier.type() == _TYPE]
    if artifact not in seen:
        seen.add(artifact)
        unsaved.append(artifact)


def loaded_path(name: str) -> Path:
    """Returns where a load puts a document. Raises OSError if Inductor's cache folder can't be made."""
    return Path(cache_dir(), _FOLDER, name)
