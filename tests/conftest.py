import pytest
import torch
from hypothesis import settings
from torch._inductor import config

from torch_mma_backend.backend import register

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
register()
torch.set_num_threads(1)

_SET_BY_TORCHAO = "coordinate_descent_tuning", "coordinate_descent_check_all_directions", "force_fuse_int_mm_with_mul"


@pytest.fixture(autouse=True)
def fresh_compiler(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_MMA_TUNING_FILE", str(tmp_path / "tuning.json"))
    monkeypatch.setenv("COLUMNS", "120")  # reports wrap at the terminal's width
    torch.compiler.reset()
    torch.manual_seed(0)
    with config.patch({name: getattr(config, name) for name in _SET_BY_TORCHAO}):  # puts them back afterwards
        yield
