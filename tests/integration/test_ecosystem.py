"""Living with the rest of torch."""

import logging

import pytest
import torch
import triton
import triton.language as tl
from torch import nn
from torch._dynamo.utils import counters
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch._inductor.utils import fresh_cache
from torch.compiler._cache import CacheArtifactManager

import torch_mma_backend as mma
from tests.harness.fake_cuda import wrapper
from tests.support import AMD, DEVICE, GPU, NVIDIA, assert_same, check, compiled, launches, rand

pytestmark = [pytest.mark.numeric, pytest.mark.seam]


def layer():
    return nn.Sequential(nn.Linear(16, 24), nn.Tanh()).to(DEVICE)


def test_plain_inductor_in_the_same_process_is_unaffected():
    model = layer()
    x = rand(4, 16)
    for _ in range(2):  # the second time, each finds its own entry in the caches
        torch.compiler.reset()
        check(model, x)
        with launches() as kernels, torch.no_grad():
            assert_same(torch.compile(model)(x), model(x))
        assert not kernels


def test_a_changed_option_or_target_never_gets_a_stale_kernel():
    model = layer().half()
    x = rand(4, 16).half()
    sources = set()
    settings = [{"target": AMD}, {"target": AMD, "data_tiling": "weights"}, {"target": AMD, "batch_invariant": True}]
    settings += [{"target": NVIDIA}] * (AMD != NVIDIA)
    for options in settings * 2:
        torch.compiler.reset()
        (kernel,) = check(model, x, **options)
        assert kernel.context.target.name == options["target"]
        sources.add((kernel.source, str(kernel.options)))
    assert len(sources) == len(settings)


def test_cache_artifacts_carry_our_kernels_and_their_report():
    model = layer()
    x = rand(4, 16)
    with fresh_cache(), CacheArtifactManager.with_fresh_cache():  # without the kernels of earlier tests
        check(model, x)
        artifacts, _ = torch.compiler.save_cache_artifacts()
    torch.compiler.reset()
    assert mma.what_ran().to_dict()["matmuls"] == []
    counters.clear()
    with fresh_cache():
        torch.compiler.load_cache_artifacts(artifacts)
        (kernel,) = check(model, x)
    assert counters["inductor"]["fxgraph_cache_hit"] == 1
    (entry,) = mma.what_ran().to_dict()["matmuls"]
    assert (entry["modules"], entry["fused"], entry["kernels"][0]["name"]) == (["0"], ["tanh"], kernel.name)


def test_regional_compilation():
    class Repeated(nn.Linear):
        def forward(self, x):
            return super().forward(x).tanh()

    class Nested(Repeated):
        forward = torch.compiler.nested_compile_region(Repeated.forward)

    x = rand(4, 16)
    blocks = nn.Sequential(*(Repeated(16, 16) for _ in range(3))).to(DEVICE)
    counters.clear()
    with torch.no_grad(), launches() as kernels:
        want = blocks(x)
        got = x
        for block in blocks:
            got = compiled(block)(got)
    assert_same(got, want)
    assert (len(kernels), counters["stats"]["unique_graphs"]) == (3, 1)
    assert len(check(nn.Sequential(Nested(16, 16), Nested(16, 16)).to(DEVICE), x)) == 2


def test_matmuls_inside_control_flow():
    def fn(x, w, v):
        return torch.cond(x.sum() > 0, lambda: (x @ w).relu(), lambda: x @ v)

    x = rand(4, 16).abs()
    w = rand(16, 16)
    v = rand(16, 16)
    assert ["maximum" in kernel.source for tensor in (x, -x) for kernel in check(fn, tensor, w, v)] == [True, False]


def test_a_users_own_pass_runs_before_ours():
    class TanhToRelu(CustomGraphPass):
        def __call__(self, graph):
            for node in graph.find_nodes(op="call_function", target=torch.ops.aten.tanh.default):
                node.target = torch.ops.aten.relu.default

        def uuid(self):
            return "tanh to relu"

    a = rand(4, 16)
    b = rand(16, 8)
    with torch._inductor.config.patch(post_grad_custom_pre_pass=TanhToRelu()), launches() as kernels:
        assert_same(compiled(lambda a, b: (a @ b).tanh())(a, b), (a @ b).relu())
    assert "maximum" in kernels[0].source


@triton.jit
def double(x, SIZE: tl.constexpr):
    tl.store(x + tl.arange(0, SIZE), 2 * tl.load(x + tl.arange(0, SIZE)))


def test_a_users_own_triton_kernel_keeps_its_place():
    def fn(x, w):
        y = x @ w
        double[(1,)](y, 256)
        return y @ w

    if GPU:
        assert len(check(fn, rand(16, 16), rand(16, 16))) == 2
        return
    text, _ = wrapper(lambda: (fn, [torch.empty(16, 16, device="cuda") for _ in range(2)]), backend="mma")
    calls = text.partition("def call(")[2]
    assert calls.index("mma_region_0(") < calls.index("double_0.run(") < calls.rindex("mma_region_0(")


def test_torch_logs_can_show_our_decisions(caplog):
    logger = logging.getLogger("torch_mma_backend")
    torch._logging.set_logs(modules={"torch_mma_backend": logging.DEBUG})
    logger.addHandler(caplog.handler)
    try:
        with fresh_cache():
            check(layer(), rand(4, 16))
    finally:
        logger.removeHandler(caplog.handler)
        torch._logging.set_logs()
    assert "took aten.addmm 4x24x16" in caplog.text


@pytest.mark.skipif(not GPU, reason="it needs a GPU")
def test_cuda_graphs_and_the_profiler():
    model = nn.Sequential(nn.Linear(8192, 64), nn.Tanh()).to(DEVICE)
    run = torch.compile(model, backend="mma", mode="reduce-overhead")
    with torch.no_grad():
        for x in rand(4, 16, 8192):
            assert_same(run(x), model(x))
        with torch.profiler.profile() as profile:
            compiled(model)(x)
            torch.cuda.synchronize()
    assert any(event.name.startswith("mma_f32") for event in profile.events())
