"""`compare`, against counts worked out by hand and against the text of Inductor's wrapper."""

import pytest
import torch
import torch.nn.functional as F

import torch_mma_backend as mma
from tests.harness.fake_cuda import launch_count, wrapper
from tests.support import AMD, DEVICE, GPU, launches, options_for, rand, regions
from torch_mma_backend.tools.distance import Difference
from torch_mma_backend.tools.measure import Step, measure

pytestmark = pytest.mark.seam


def empty(*shape, grad=False, device="meta"):
    return torch.empty(shape, dtype=torch.bfloat16, device=device, requires_grad=grad)


def counts(fn, *args, target="sm_90", **kwargs):
    found = mma.compare(fn, *args, target=target, **kwargs).to_dict()
    return found["mma"], found["inductor"]


def test_a_fused_epilogue_saves_a_launch_and_a_round_trip():
    m = 2048
    n = 3072
    k = 768
    ours, theirs = counts(lambda x, w, b: F.gelu(F.linear(x, w, b)), empty(m, k), empty(n, k), empty(n))
    operands = 2 * (m * k + n * k + n)
    result = 2 * m * n
    assert (ours["launches"], ours["second_passes"], ours["bytes"]) == (1, 0, operands + result)
    assert (theirs["launches"], theirs["second_passes"], theirs["bytes"]) == (2, 0, operands + 3 * result)
    assert ours["peak_bytes"] == result <= theirs["peak_bytes"]


def attention(x, q, k, v):
    heads = (F.linear(x, w).view(1, -1, 4, 64).transpose(1, 2) for w in (q, k, v))
    return torch.ops.aten._scaled_dot_product_flash_attention(*heads)[0].softmax(-1)


@pytest.mark.parametrize(
    ("fn", "shapes"),
    [
        (attention, [(64, 256), *[(256, 256)] * 3]),
        (lambda x, w, v: F.layer_norm((x @ w).relu() @ v, [64]), [(16, 64), (64, 16384), (16384, 64)]),
        (lambda x, w: F.conv2d(x, w).relu(), [(2, 16, 32, 32), (32, 16, 3, 3)]),
    ],
    ids=["siblings and attention", "split K and a reduction", "nothing of ours"],
)
def test_launches_are_the_calls_in_inductors_wrapper(fn, shapes):
    sides = counts(fn, *(empty(*shape) for shape in shapes))
    for side, backend in zip(sides, ("mma", "inductor"), strict=True):
        text, _ = wrapper(lambda: (fn, [empty(*shape, device="cuda") for shape in shapes]), backend=backend)
        assert side["launches"] == launch_count(text) == len(side["calls"])


def test_siblings_read_their_input_once_and_each_result_counts_once():
    m = 2048
    n = 512
    k = 256
    ours, theirs = counts(lambda x, *ws: [x @ w for w in ws], empty(m, k), *(empty(k, n) for _ in range(3)))
    assert (ours["launches"], ours["bytes"]) == (1, 2 * (m * k + 3 * k * n + 3 * m * n))
    assert (theirs["launches"], theirs["bytes"]) == (3, 2 * 3 * (m * k + k * n + m * n))


def test_a_slice_counts_as_its_own_elements():
    m = 64
    n = 256
    k = 128
    ours, theirs = counts(
        lambda x, w, y: (x[:m] @ w).relu() * y[m : 2 * m], empty(4096, k), empty(k, n), empty(4096, n)
    )
    assert ours["bytes"] == 2 * (m * k + k * n + 2 * m * n)
    assert theirs["bytes"] == ours["bytes"] + 2 * 2 * m * n


def test_a_library_call_with_no_meta_kernel_is_counted():
    def fn(a, b, scale):
        return torch._scaled_mm(a, b.T, scale, scale, out_dtype=torch.bfloat16)

    a, b = (torch.empty(256, 512, dtype=torch.float8_e4m3fn, device="meta") for _ in range(2))
    _, theirs = counts(fn, a, b, torch.empty((), device="meta"))
    assert theirs["launches"] == 1
    assert theirs["bytes"] == pytest.approx(2 * 256 * 512 + 2 * 256 * 256, abs=8)


def test_inductor_pads_unaligned_operands_as_it_would_on_a_gpu():
    m = 2048
    n = 2051
    k = 2053
    _, theirs = counts(torch.mm, empty(m, k), empty(k, n))
    assert theirs["launches"] == 3  # a copy of each operand, then the GEMM
    assert theirs["bytes"] > 2 * (3 * m * k + 3 * k * n + m * n)


@pytest.mark.parametrize("target", ["sm_90", "gfx942"])
def test_split_k_counts_its_second_pass_and_its_workspace(target):
    m = 32
    n = 64
    k = 65536
    (kernel,) = mma.plan(m, n, k, torch.bfloat16, target).to_dict()["kernels"]
    comparison = mma.compare(torch.mm, empty(m, k), empty(k, n), target=target)
    ours = comparison.to_dict()["mma"]
    partials = 4 * kernel["split_k"] * m * n
    assert (ours["launches"], ours["second_passes"]) == (1, 1)
    assert ours["bytes"] == 2 * (m * k + k * n + m * n) + 2 * partials
    assert ours["peak_bytes"] == 2 * m * n + partials
    assert "1 call and 1 second pass" in " ".join(str(comparison).split())


def test_a_training_step_counts_both_passes_and_holds_its_gradients():
    m = 4096
    n = 1024
    k = 512
    for side in counts(torch.mm, empty(m, k, grad=True), empty(k, n, grad=True), backward=True):
        assert (side["forward"]["launches"], side["backward"]["launches"]) == (1, 2)
        assert side["bytes"] == side["forward"]["bytes"] + side["backward"]["bytes"] >= 3 * 2 * (m * k + k * n + m * n)
        assert side["peak_bytes"] >= 2 * (m * n + m * k + k * n)
    with pytest.raises(mma.OptionError, match="requires a gradient"):
        counts(torch.mm, empty(m, k), empty(k, n), backward=True)


def test_cpu_tensors_graph_breaks_and_enable_change_no_count():
    def fn(x, w, broken):
        y = (x @ w).relu()
        if broken:
            torch._dynamo.graph_break()
        return (y @ w).tanh()

    want = counts(fn, empty(64, 64), empty(64, 64), broken=False)
    assert [side["launches"] for side in want] == [2, 4]
    with mma.enable(options_for(AMD)), launches() as kernels:
        got = counts(fn, *(empty(64, 64, device="cpu").zero_() for _ in range(2)), broken=True)
    assert not kernels
    assert [(side["launches"], side["bytes"]) for side in got] == [(side["launches"], side["bytes"]) for side in want]


def test_counts_are_never_shown_as_times():
    comparison = mma.compare(torch.mm, empty(8, 64), empty(64, 64), target="gfx942")
    assert "Counted, not timed" in str(comparison)
    assert not any(word in f"{comparison}{comparison.to_dict()}" for word in (" us", "seconds", "Speed-up"))


@pytest.mark.numeric
@pytest.mark.parametrize("backward", [False, True])
def test_measuring_runs_each_side_and_leaves_no_gradient_behind(backward):
    a = rand(4, 16).requires_grad_()
    b = rand(16, 8).requires_grad_()
    ours = []

    def clock(call):
        with launches() as kernels:
            call()
        ours.append(len(regions(kernels)))
        return 10.0 * len(ours)

    measured = measure(Step(lambda a, b: a @ b, (a, b), backward=backward), options_for(AMD), clock)
    assert ours == [3 if backward else 1, 0, 0]
    assert "3.00x over eager, 2.00x over Inductor" in " ".join(measured.lines())
    assert measured.differences["mma"].largest < 1e-4
    assert a.grad is b.grad is None


def test_a_nan_on_one_side_is_an_infinite_difference():
    want = {"a": torch.tensor([1.0, float("nan")]), "b": torch.tensor([2.0, -4.0])}
    assert Difference.between(want | {"b": torch.tensor([2.5, -4.0])}, want) == Difference(0.5, "b", 4)
    assert Difference.between(want | {"a": torch.ones(2)}, want).largest == float("inf")


@pytest.mark.skipif(not GPU, reason="it needs a GPU")
def test_gpu_tensors_add_times_and_the_largest_difference():
    x = torch.randn(64, 64, device=DEVICE)
    for side in counts(lambda x: (x @ x).relu(), x, target=None):
        assert side["microseconds"] > 0
        assert side["largest_difference"] < 1e-3
