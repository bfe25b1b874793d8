"""The switch that prints the IR after each pass."""

import logging
import os
import subprocess
import sys

import pytest
import torch

from tests.support import compiled, whole

pytestmark = [pytest.mark.seam, pytest.mark.compilers(machine_code=False)]


def layer(x, w, state):
    state.add_((x @ w).relu())


def dumps(caplog, logger):
    torch.compiler.reset()
    caplog.clear()
    with caplog.at_level(logging.DEBUG, logger):
        compiled(layer)(whole(9, 16), whole(16, 24), whole(9, 24))
    messages = (record.getMessage() for record in caplog.records if record.name == "torch_mma_backend.ir")
    return dict(message.split(":", 1) for message in messages)


def test_each_dump_names_its_pass_even_where_the_graph_is_cached(caplog):
    assert not dumps(caplog, "torch_mma_backend")
    after = dumps(caplog, "torch_mma_backend.ir")
    assert "aten.mm.default" in after["From torch, at joint_custom_pre_pass"]
    assert after["After align"] == " no change"
    assert "acc0 += a[" in after["After form_regions"]
    assert after["After write_in_place"].startswith("\n# [mm]\nregion m=9")
    assert "mma.region.default(..., [" in after["After rewrite"]


@pytest.mark.slow
def test_torch_logs_turns_it_on():
    program = "import torch; from torch_mma_backend.passes import running; running.dump('After a pass', 'the IR')"
    environment = os.environ | {"TORCH_LOGS": "+torch_mma_backend.ir"}
    result = subprocess.run(
        [sys.executable, "-c", program], env=environment, capture_output=True, text=True, check=True
    )
    assert "After a pass" in result.stderr
