"""`explain`, `plan` and the report's forms."""

import json
from html.parser import HTMLParser

import pytest
import torch
from torch import nn

import torch_mma_backend as mma
from tests.support import AMD, DEVICE, check, launches, rand
from torch_mma_backend.encodings.tiling import lane_run, weight_encoding
from torch_mma_backend.ir.dtype import DType
from torch_mma_backend.targets import TARGETS
from torch_mma_backend.tools.report.page import holders

NAME = 'a"""\'\n<script>[bold]\x1b\\'


def oddly_named(**where):
    model = nn.Sequential()
    model.add_module(NAME, nn.Sequential(nn.Linear(64, 48, **where), nn.GELU()))
    return model


@pytest.mark.seam
def test_explain_gives_the_documented_entry_and_runs_nothing():
    model = nn.Sequential(nn.Linear(768, 3072, device="meta"), nn.GELU()).half()
    with launches() as kernels, torch.no_grad():
        report = mma.explain(model, torch.empty(2, 9, 768, device="meta").half(), target="gfx942", dynamic=True)
    assert not kernels
    (entry,) = json.loads(json.dumps(report.to_dict()))["matmuls"]
    expected = {
        "op": "aten.addmm",
        "n": 3072,
        "k": 768,
        "claimed": True,
        "narrow_dim": "n",
        "accumulator_cast": "upcast",
    }
    assert entry | expected == entry
    assert "*" in entry["m"]
    assert "erf" in entry["fused"]
    for kernel in entry["kernels"]:
        assert kernel["intrinsic"] in kernel["assembly"]
        assert kernel["name"] in kernel["source"]
        assert kernel["intrinsic"] in str(report)


def test_the_report_gives_the_truth_where_triton_differs_from_the_plan(monkeypatch):
    monkeypatch.setattr("torch_mma_backend.runtime.assembly.Assembly.intrinsic", lambda self, target: None)
    report = mma.plan(64, 64, 64, torch.float16, "sm_80")
    assert report.to_dict()["kernels"][0]["intrinsic"] is None
    assert "Triton emitted no matrix instruction" in report.to_dict()["kernels"][0]["notes"][0]


def test_explain_follows_graph_breaks():
    def fn(x):
        y = x @ x
        torch._dynamo.graph_break()
        return y @ x.T

    assert len(mma.explain(fn, torch.randn(16, 16), target="sm_80").to_dict()["matmuls"]) == 2


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags = []
        self.text = ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        assert not {"src", "href"} & dict(attributes).keys()

    def handle_data(self, data):
        self.text += data


@pytest.mark.numeric
def test_a_modules_name_stays_text_everywhere(tmp_path):
    check(oddly_named(device=DEVICE), rand(4, 64), target=AMD, data_tiling="weights")
    report = mma.what_ran()
    assert report.to_dict()["matmuls"][0]["modules"] == [f"{NAME}.0"]
    shown = r"""a\"\"\"'\n<script>[bold]\x1b\.0""".replace('\\"', '"')
    page = Page(report.to_html())
    assert shown in str(report)
    assert shown in page.text
    assert "script" not in page.tags
    assert {"svg", "pre"} <= set(page.tags)
    (file,) = report.save_kernels(tmp_path)
    assert "script" not in file.read_text()


def test_the_picture_shows_the_lanes_of_the_instruction():
    target = TARGETS["gfx942"]
    types = (DType.F16, DType.F16, DType.F32)
    grid = holders(weight_encoding(target, *types), *lane_run(target, *types, "rhs", DType.F16))
    assert all(grid[n][k] == n + 16 * (k % 16 // 4) for n in range(16) for k in range(32))


def test_the_report_says_which_filter_removed_what():
    report = mma.plan(1, 256, 256, torch.float16, "gfx942")
    entry = report.to_dict()
    (gemv,) = (rule for rule in entry["kernels"][0]["filters"] if rule["name"] == "GEMV")
    assert gemv["removed"] >= len(gemv["tiles"]) > 0
    assert not any(tile.startswith("1x") for tile in gemv["tiles"])
    assert f"'GEMV' removed {gemv['removed']} ({gemv['reason']})" in entry["decisions"]["filters"]
    assert "'GEMV' removed" in str(report)


@pytest.mark.parametrize(("sizes", "roles"), [((64, 64, 64), ["multiply"]), ((16, 1024, 16384), ["multiply", "sum"])])
def test_the_steps_are_listed_and_shown_where_there_are_several(sizes, roles):
    report = mma.plan(*sizes, torch.float16, "sm_90")
    (kernel,) = report.to_dict()["kernels"]
    assert [step["role"] for step in kernel["steps"]] == roles
    assert ("2 steps: multiply, sum" in str(report)) == (len(roles) > 1)
    assert kernel["second_pass"] == (kernel["steps"][1]["name"] if len(roles) > 1 else None)
    page = Page(report.to_html())
    for step in kernel["steps"]:
        assert f"def {step['name']}(" in kernel["source"]
        assert f"{step['role']:10} {step['name']}" in page.text


def test_the_vendors_steps_are_its_library_call_and_our_epilogue():
    x, w = (torch.empty(64, 64, dtype=torch.float16, device="meta") for _ in range(2))
    report = mma.explain(lambda x, w: (x @ w).tanh(), x, w, target="sm_90", options={"mma.candidate": "vendor"})
    (kernel,) = report.to_dict()["matmuls"][0]["kernels"]
    assert [step["role"] for step in kernel["steps"]] == ["multiply", "epilogue"]
    assert kernel["steps"][0]["name"] == "torch.mm"
    assert "2 steps: multiply, epilogue" in str(report)


def test_each_range_is_reported_although_some_share_a_kernel():
    kernels = mma.plan(None, 64, 64, torch.bfloat16, "sm_80").to_dict()["kernels"]
    assert [kernel["when"] for kernel in kernels] == [*(f"m <= {rows}" for rows in (1, 16, 64, 256, 1024)), None]
    assert len({kernel["name"] for kernel in kernels}) < len(kernels)
