"""The tables from IREE, LLVM and AMD that tests compare with. They lie beside the repository, not in it."""

import json
from pathlib import Path

import pytest

from torch_mma_backend.ir.dtype import DType

FOLDER = Path(__file__).resolve().parents[3] / "shared" / "reference"

IREE_TYPES = {
    **{dtype.short: dtype for dtype in DType},
    "f8E4M3FN": DType.E4M3,
    "f8E5M2": DType.E5M2,
    "f8E4M3FNUZ": DType.E4M3FNUZ,
    "f8E5M2FNUZ": DType.E5M2FNUZ,
}


def load(name):
    """The parsed file, or a skip where it is absent."""
    path = FOLDER / name
    if not path.exists():
        pytest.skip(f"the reference table {path} is absent")
    return json.loads(path.read_text())
