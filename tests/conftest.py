import gc
import logging
import os
import zlib
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from hypothesis import settings
from torch._inductor import config

from tests.harness.compilers import compilers
from torch_mma_backend.backend import register
from torch_mma_backend.compat.frames import with_stack_room
from torch_mma_backend.testing import autotuning

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
register()
torch.set_num_threads(1)
# Inductor would prove with a build that the C++ compiler knows the CPU's vectors, in each process with a new cache.
os.environ["TORCHINDUCTOR_VEC_ISA_OK"] = "1"
config.cpp.vec_isa_ok = True
gc.set_threshold(50_000, 20, 100)  # collecting takes a tenth of the time otherwise

_SET_BY_TORCHAO = "coordinate_descent_tuning", "coordinate_descent_check_all_directions", "force_fuse_int_mm_with_mul"
_ONE_IN = 20  # of the quick numeric tests also runs with autotuning in CI


def pytest_addoption(parser):
    parser.addoption("--one-in", type=int, default=1, metavar="N", help="run one test in N, always the same ones")


def pytest_configure(config):
    config.addinivalue_line("markers", "sampled: CI runs about half of its slow cases, and the rest are full")
    config.addinivalue_line("markers", "no_twin(reason): a numeric test that gets no twin with autotuning on")
    config.addinivalue_line(
        "markers", "compilers(machine_code, loops): what is compiled; see tests/harness/compilers.py"
    )
    # Another kernel steps in for one that is wrong, which would hide the fault from a numeric test.
    for words in "failed its check", "could not be checked":
        config.addinivalue_line("filterwarnings", f"error:An mma kernel {words}")


def pytest_generate_tests(metafunc):
    """Without a GPU, each numeric test has a twin, `[autotuned]`, which runs what a GPU's first call does."""
    marker = metafunc.definition.get_closest_marker
    if marker("numeric") and not marker("no_twin") and not torch.cuda.is_available():
        twin = pytest.param(True, id="autotuned", marks=pytest.mark.slow)
        metafunc.parametrize("is_autotuned", [pytest.param(False, id=pytest.HIDDEN_PARAM), twin], indirect=True)


def _is_drawn(item, one_in):
    return zlib.crc32(item.nodeid.encode()) % one_in == 0


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    one_in = config.getoption("--one-in")
    config.hook.pytest_deselected(items=[item for item in items if not _is_drawn(item, one_in)])
    items[:] = [item for item in items if _is_drawn(item, one_in)]
    for item in items:
        if getattr(item, "callspec", None) and item.callspec.params.get("is_autotuned"):
            is_slow_anyway = len(list(item.iter_markers("slow"))) > 1 or item.get_closest_marker("pretrained")
            if is_slow_anyway or not _is_drawn(item, _ONE_IN):
                item.add_marker(pytest.mark.full)
    in_ci = (item for item in items if item.get_closest_marker("slow") and not item.get_closest_marker("full"))
    for item in [item for item in in_ci if item.get_closest_marker("sampled")]:
        if not _is_drawn(item, 2):
            item.add_marker(pytest.mark.full)


def pytest_collection_finish():
    gc.freeze()  # the modules and the tests stay to the end, so the collector needn't visit them


def pytest_runtest_setup(item):
    item.runtest = partial(with_stack_room, item.runtest)  # tracing recurses deeply too


@pytest.fixture
def is_autotuned(request):
    """A GPU gets the made-up clock too, so that a test which looks at the planned kernel finds it there."""
    return getattr(request, "param", torch.cuda.is_available() and request.node.get_closest_marker("numeric"))


@pytest.fixture(autouse=True)
def fresh_compiler(is_autotuned, request, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_MMA_TUNING_FILE", str(tmp_path / "tuning.json"))
    monkeypatch.setenv("COLUMNS", "120")  # reports wrap at the terminal's width
    # pytest listens to each logger that doesn't propagate, and torch prints every graph once this one has a listener.
    trace = logging.getLogger("torch.__trace")
    trace.propagate = True
    trace.handlers.clear()
    switches = {"loops": "quick"}
    for marker in reversed(list(request.node.iter_markers("compilers"))):  # the nearest counts most
        switches |= marker.kwargs
    torch.compiler.reset()
    torch.manual_seed(0)
    with (
        config.patch({name: getattr(config, name) for name in _SET_BY_TORCHAO}),  # puts them back afterwards
        compilers(**switches),
        autotuning() if is_autotuned else nullcontext(),
    ):
        yield
