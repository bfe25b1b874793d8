from contextlib import nullcontext

import pytest
import torch
from hypothesis import settings
from torch._inductor import config

from torch_mma_backend.backend import register
from torch_mma_backend.testing import autotuning

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
register()
torch.set_num_threads(1)

_SET_BY_TORCHAO = "coordinate_descent_tuning", "coordinate_descent_check_all_directions", "force_fuse_int_mm_with_mul"


def pytest_addoption(parser):
    parser.addoption("--autotuning", action="store_true", help="run the numeric tests as a GPU does")


def pytest_configure(config):
    # Another kernel steps in for one that is wrong, which would hide the fault from a numeric test.
    for words in "failed its check", "could not be checked":
        config.addinivalue_line("filterwarnings", f"error:An mma kernel {words}")


@pytest.fixture(autouse=True)
def fresh_compiler(request, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_MMA_TUNING_FILE", str(tmp_path / "tuning.json"))
    monkeypatch.setenv("COLUMNS", "120")  # reports wrap at the terminal's width
    torch.compiler.reset()
    torch.manual_seed(0)
    is_autotuned = request.node.get_closest_marker("numeric") and (
        request.config.getoption("autotuning") or torch.cuda.is_available()
    )
    with (
        config.patch({name: getattr(config, name) for name in _SET_BY_TORCHAO}),  # puts them back afterwards
        autotuning() if is_autotuned else nullcontext(),
    ):
        yield
