"""Carries JSON documents of ours in `torch.compiler.save_cache_artifacts()`, and finds them after a load.

They travel as torch's own type for autotuning's results, which `load_cache_artifacts` writes into Inductor's cache
folder. A type of our own would make that call drop every artifact, Inductor's too, in a process that hasn't imported
this package yet, and `backend="mma"` needs no import.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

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


class _Unsaved(dict[str, list[Any]]):
    """Stands in for torch's lists of the artifacts that are new since the last save, by their type.

    A save appends these lists to those of the earlier saves, and a load keeps only the last of each type. So a list
    here begins with all the earlier artifacts of its type, whether we or Inductor begin it.
    """

    def __missing__(self, kind: str) -> list[Any]:
        CacheArtifactManager._cache_info.artifacts.pop(kind, None)  # the next save lists them again
        self[kind] = [artifact for artifact in list(CacheArtifactManager._seen_artifacts) if artifact.type() == kind]
        return self[kind]


def carry(name: str, make: Callable[[], object]) -> None:
    """Has the saved artifacts include the document that `make()` then returns. It must not raise."""
    artifact = _Deferred(f"{_FOLDER}/{name}")
    _makers[artifact.key] = make
    manager: Any = CacheArtifactManager
    seen = manager._seen_artifacts
    if not isinstance(manager._new_cache_artifacts, _Unsaved):
        manager._new_cache_artifacts = _Unsaved()
        for kind in {earlier.type() for earlier in list(seen)}:
            manager._new_cache_artifacts.__missing__(kind)
    unsaved = manager._new_cache_artifacts[_TYPE]  # begun even for a known key, whose document may have changed
    if artifact not in seen:
        seen.add(artifact)
        unsaved.append(artifact)


def loaded_path(name: str) -> Path:
    """Returns where a load puts a document. Raises OSError if Inductor's cache folder can't be made."""
    return Path(cache_dir(), _FOLDER, name)
