"""Training, on one device and on two."""

import copy
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.checkpoint import checkpoint

from tests.harness.compilers import compilers
from tests.models.zoo import example, small
from tests.support import AMD, DEVICE, GPU, NVIDIA, assert_same, compiled, launches, rand, regions
from torch_mma_backend.backend import register
from torch_mma_backend.testing import count_matmuls
from torch_mma_backend.tools.workloads.decoders import Block

pytestmark = pytest.mark.numeric


def losses(model, wrap, x, steps, autocast=False):
    model = copy.deepcopy(model)
    run = wrap(model)
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    found = []
    for _ in range(steps):
        with torch.autocast(DEVICE, torch.bfloat16, enabled=autocast):
            loss = (run(x).float() - x.roll(1, 1)).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        found.append(loss.item())
    return torch.tensor(found)


@pytest.mark.slow
@pytest.mark.compilers(machine_code=False)
def test_twenty_steps_follow_eagers_loss(report):
    model = Block(64).to(DEVICE)
    x = rand(2, 8, 64)
    with count_matmuls() as matmuls:
        ours = losses(model, partial(compiled, target=NVIDIA), x, 20)
    torch.testing.assert_close(ours, losses(model, lambda model: model, x, 20), rtol=2e-3, atol=0)
    assert ours[-1] < ours[0] / 2
    assert report(matmuls).share == 1


@pytest.mark.slow
@pytest.mark.compilers(machine_code=False)
def test_autocast_with_checkpointing_and_dynamic_shapes(report):
    def wrap(model):
        return compiled(lambda x: checkpoint(model, x, use_reentrant=False), AMD, dynamic=True)

    model = Block(64).to(DEVICE)
    x = rand(2, 8, 64)
    with count_matmuls() as matmuls:
        ours = losses(model, wrap, x, 3, autocast=True)
    torch.testing.assert_close(ours, losses(model, lambda model: model, x, 3, autocast=True), rtol=0.01, atol=0)
    assert report(matmuls).share == 1


@pytest.mark.slow
def test_mixtral():
    model = small("mixtral", torch.bfloat16)
    model.set_experts_implementation("grouped_mm")
    inputs = example(model)
    with torch.no_grad(), launches() as kernels:
        assert_same(compiled(model)(**inputs).logits, model(**inputs).logits)
    assert [region.sections[0].accumulators for kernel in kernels if (region := kernel.context.region).groups] == [2, 1]


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = nn.Linear(16, 32)
        self.down = nn.Linear(32, 16)

    def forward(self, x):
        return self.down(self.up(x).tanh())


@compilers(machine_code=False, loops="quick")
def two_ranks(rank, rendezvous):
    register()
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{rendezvous}", rank=rank, world_size=2)
    mesh = init_device_mesh("cpu", (2,))
    plan = {"up": ColwiseParallel(), "down": RowwiseParallel()}
    for spread in (
        nn.parallel.DistributedDataParallel,
        partial(fully_shard, mesh=mesh),
        partial(parallelize_module, device_mesh=mesh, parallelize_plan=plan),
    ):
        torch.compiler.reset()
        results = []
        for wrap in lambda model: model, partial(compiled, target="gfx942"):
            torch.manual_seed(0)
            model = spread(Mlp())
            x = torch.randn(2, 6, 16)
            with launches() as kernels:
                output = wrap(model)(x[0 if "parallelize" in str(spread) else rank])
                output.square().sum().backward()
            gradients = [p.grad.full_tensor() if isinstance(p.grad, DTensor) else p.grad for p in model.parameters()]
            results.append([output + 0, *gradients])
        assert_same(results[1], results[0])
        assert sum(len(kernel.context.region.products) for kernel in regions(kernels)) == 5, spread
    dist.destroy_process_group()


@pytest.mark.slow
@pytest.mark.skipif(bool(GPU), reason="its ranks interpret kernels on the CPU")
def test_ddp_fsdp2_and_tensor_parallelism(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(two_ranks, (tmp_path / "rendezvous",), nprocs=2)
