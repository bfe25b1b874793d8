"""A report's first screen: the verdict, the shares, and the rows."""

import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torch_mma_backend as mma
from tests.support import meta
from tests.tools.test_report import Page
from torch_mma_backend.tools.cli import main
from torch_mma_backend.tools.text import amount, change, percent


def explain(fn, *args, **kwargs):
    with torch.no_grad():
        return mma.explain(fn, *args, target="gfx942", **kwargs)


def first_screen(text):
    """With the lines joined, so that it doesn't matter where they fold."""
    screen = str(text).partition("Kernels, the largest first")[0]
    assert len(screen.splitlines()) <= 45
    return " ".join(screen.split())


def test_the_share_counts_convolutions_and_names_attention():
    def fn(image, kernel, x, w):
        q = (x @ w).relu().view(1, 2, 32, 64)
        return F.conv2d(image, kernel, padding=1), F.scaled_dot_product_attention(q, q, q)

    args = meta(2, 8, 16, 16), meta(32, 8, 3, 3), meta(64, 64), meta(64, 64)
    matmul = 2 * 64**3
    convolution = 2 * (2 * 16 * 16) * 32 * (8 * 3 * 3)
    attention = 2 * 2 * (2 * 32 * 32 * 64)
    found = (report := explain(fn, *args)).to_dict()
    assert found["flop_share"] == matmul / (matmul + convolution)
    flops = [[entry["flops"] for entry in found[kind]] for kind in ("matmuls", "convolutions", "attention")]
    assert flops == [[matmul], [convolution], [attention]]
    screen = first_screen(report)
    assert "18.2% of the matmul and convolution FLOPs" in screen
    assert "Attention, in 1 call, keeps its own kernels, and adds 18.2%" in screen
    assert found["flop_share_includes"] == ["matmuls", "convolutions"]
    assert screen.startswith("fn: a forward pass on gfx942")
    assert screen.index("Launches") < screen.index("Ours:") < screen.index("Left to Inductor:")


def test_dynamic_sizes_have_no_share_and_no_matmul_has_none_of_ours():
    options = {"mma.coverage": "all"}
    report = explain(lambda x, w: x @ w, meta(9, 16), nn.Parameter(meta(16, 16)), dynamic=True, options=options)
    assert report.to_dict()["flop_share"] is None
    assert "Counted, not timed" in first_screen(report)
    report = explain(F.conv2d, meta(1, 8, 16, 16), meta(8, 8, 3, 3))
    assert report.to_dict()["flop_share"] == 0
    assert "nothing to gain" in first_screen(report)


def test_equal_layers_are_one_row_and_the_largest_is_first():
    with torch.device("meta"):
        blocks = nn.Sequential(*(nn.Sequential(nn.Linear(64, 64), nn.ReLU()) for _ in range(3)))
        model = nn.Sequential()
        model.blocks = blocks
        model.head = nn.Linear(64, 1024)
        model.last = nn.Tanh()
    model.bfloat16()
    report = explain(lambda x: model(x), meta(32, 64))
    screen = first_screen(report)
    assert "Against Inductor, it has 50% fewer launches" in screen
    assert screen.index("head bias, tanh 1 84.2%") < screen.index("blocks.*.0 bias, ReLU 3 15.8%")
    assert max(map(len, str(report).splitlines())) <= 100
    page = Page(report.to_html())
    assert (page.tags.count("figure"), page.tags.count("tr"), page.tags.count("section")) == (3, 3, 2)
    assert page.text.index("50% fewer launches") < page.text.index("blocks.*.0") < page.text.index("Assembly")


def test_a_bare_product_of_experts_saves_nothing():
    args = meta(8, 256), meta(16, 256, 256), meta(16, dtype=torch.int32)
    with torch.no_grad():
        report = mma.explain(lambda x, w, ends: torch._grouped_mm(x, w.mT, ends), *args, target="sm_90")
    screen = first_screen(report)
    assert "Fusion saves little here" in screen
    assert re.search(r"experts 1 100.0% 0 \d B", screen)


def test_where_nothing_can_be_counted_the_report_says_why_and_goes_on():
    with torch._dynamo.config.patch(capture_scalar_outputs=True):
        report = explain(lambda x, n: (x @ x).relu() * n.item(), torch.randn(16, 16), torch.tensor(3))
    assert "There is no comparison with Inductor. What this program launches depends on" in first_screen(report)
    assert "1 of 1 matmuls are ours" in first_screen(report)


def test_a_rounded_figure_never_says_all_or_nothing():
    assert [percent(number) for number in (0, 1e-5, 0.011, 0.99999, 1)] == ["0.0%", "<0.1%", "1.1%", ">99.9%", "100.0%"]
    assert [change(number, 10**6) for number in (10**6, 999_999, 500_000)] == ["same", "about the same", "-50.0%"]
    assert [amount(number) for number in (999, 999_600, -2_500_000)] == ["999 B", "1 MB", "-2.5 MB"]


@pytest.mark.full
@pytest.mark.slow
def test_resnet_18_has_little_to_gain(tmp_path, capsys):
    sizes = {"layer_type": "basic", "depths": [2] * 4, "hidden_sizes": [64, 128, 256, 512], "num_labels": 1000}
    config = pytest.importorskip("transformers").ResNetConfig(architectures=["ResNetForImageClassification"], **sizes)
    config.save_pretrained(tmp_path)
    assert main(["explain", str(tmp_path), "--target", "gfx942", "--batch", "32"]) == 0
    screen = first_screen(capsys.readouterr().out)
    assert "There is little to gain here: only 1.1% of the arithmetic is ours." in screen
    assert "17 98.9%" in screen.partition("Left to Inductor")[2]
