"""Takes a kernel's entry in Triton's cache to another machine, in torch's cache artifacts.

The document has the machine code, its assembly, Triton's metadata and what our tools read from them. It leaves out
the compiler's intermediate forms, which are most of an entry.
"""

import json
import logging
import zlib
from base64 import b64decode, b64encode
from functools import partial
from pathlib import Path

from triton.runtime.cache import get_cache_manager

from . import artifacts

log = logging.getLogger(__name__)

_TRITONS_FILES = (".json", ".cubin", ".hsaco", ".ptx", ".amdgcn")
_OUR_FILES = "mma."


def carry(key: str, entry: Path) -> None:
    """Has the saved artifacts include a cache entry, under a key that is the same on every machine."""
    artifacts.carry(f"kernels/{key}.json", partial(_packed, entry))


def _packed(entry: Path) -> dict[str, str]:
    try:
        files = [file for file in entry.iterdir() if file.suffix in _TRITONS_FILES or file.name.startswith(_OUR_FILES)]
        # The index has this machine's paths, so it is made anew.
        contents = {file.name: file.read_bytes() for file in files if not file.name.startswith("__grp__")}
    except OSError as error:
        log.warning("The artifacts lack an mma kernel that is no longer in Triton's cache: %s", error)
        return {}
    return {name: b64encode(zlib.compress(content, level=1)).decode() for name, content in contents.items()}


def restore(key: str, local_hash: str) -> None:
    """Makes a kernel's cache entry from loaded artifacts, if they have one and Triton's cache has none."""
    files = _unpacked(key)
    if not (metadata := next((name for name in files if name.endswith(".json")), None)):
        return
    cache = get_cache_manager(local_hash)
    if not cache.get_group(metadata):
        paths = {name: cache.put(content, name) for name, content in files.items()}
        cache.put_group(metadata, {name: path for name, path in paths.items() if not name.startswith(_OUR_FILES)})


def _unpacked(key: str) -> dict[str, bytes]:
    try:
        document = json.loads(artifacts.loaded_path(f"kernels/{key}.json").read_bytes())
        return {name: zlib.decompress(b64decode(text)) for name, text in document.items()}
    except FileNotFoundError:
        return {}
    except (OSError, ValueError, TypeError, AttributeError, zlib.error) as error:
        log.info("compiling a kernel whose loaded artifact can't be read: %s", error)
        return {}
