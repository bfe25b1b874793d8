"""Every format, from a checkpoint written to its specification: the weights, saving, and our kernels."""

import pytest
import torch

import torch_mma_backend as mma
from tests.models.checkpoints.loading import loaded, packed_products
from tests.models.zoo import example, small
from tests.support import AMD, DEVICE, NVIDIA, compiled, launches, slow_or_full
from torch_mma_backend.models.checkpoints.modules import packed_modules

from safetensors.torch import load_file  # isort: skip
from tests.models.checkpoints.writers import FORMATS, write  # isort: skip

DENSE = [name for name in FORMATS if name != "gpt-oss"]


def assert_same_weights(model, reference, count):
    """Each packed weight is the specification's, rounded once."""
    assert sum(len(module.packings) for module in packed_modules(model)) == count
    for name, wanted in reference.named_parameters():
        path, _, attribute = name.rpartition(".")
        assert torch.equal(getattr(model.get_submodule(path), attribute), wanted), name
    inputs = example(model)
    with torch.no_grad():
        torch.testing.assert_close(model(**inputs).logits, reference(**inputs).logits)


def assert_saves_what_it_read(model, folder):
    model.save_pretrained(folder / "again")
    before, after = (load_file(path / "model.safetensors") for path in (folder, folder / "again"))
    assert before.keys() == after.keys()
    for name, tensor in before.items():
        assert (tensor.dtype, tensor.shape) == (after[name].dtype, after[name].shape), name
        assert torch.equal(tensor.flatten().view(torch.uint8), after[name].flatten().view(torch.uint8)), name


def assert_as_from_its_config(model, folder):
    """`explain` has only the config, and must get the model that the checkpoint gives."""
    shapes = [
        {name: tensor.shape for name, tensor in found.named_parameters()}
        for found in (model, mma.load_quantised(folder, device="meta"))
    ]
    assert shapes[0] == shapes[1]


@pytest.mark.parametrize("name", DENSE)
def test_dense_layers(name, tmp_path):
    model, reference = loaded(tmp_path, name, "qwen2")  # which has biases
    assert_same_weights(model, reference, 7)
    assert_saves_what_it_read(model, tmp_path)
    assert_as_from_its_config(model, tmp_path)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=pytest.mark.slow if i % 4 else ()) for i, name in enumerate(DENSE)]
)
def test_experts_that_are_stored_apart(name, tmp_path):
    model, reference = loaded(tmp_path, name, ("mixtral", "qwen3_moe")[DENSE.index(name) % 2])
    assert_same_weights(model, reference, 6)
    assert_saves_what_it_read(model, tmp_path)
    assert_as_from_its_config(model, tmp_path)


@pytest.mark.parametrize("implementation", ["eager", "grouped_mm", "batched_mm"])
def test_gpt_oss(implementation, tmp_path):
    model, reference = loaded(tmp_path, "gpt-oss", "gpt_oss")
    model.set_experts_implementation(implementation)
    assert_same_weights(model, reference, 2)
    assert_saves_what_it_read(model, tmp_path)
    assert_as_from_its_config(model, tmp_path)


def test_gpt2_whose_weights_are_transposed(tmp_path):
    reference = write(small("gpt2"), tmp_path, "nf4")
    assert_same_weights(mma.load_quantised(tmp_path, device=DEVICE), reference, 4)


def assert_fuses(module, wide, target, *args, products):
    with torch.no_grad(), launches() as kernels:
        got = compiled(module, target)(*args)
        want = wide(*args)
    assert (got - want).float().norm() < 0.01 * want.float().norm()
    assert packed_products(kernels) >= products


@pytest.mark.numeric
@pytest.mark.no_twin("tests/passes/fuse/test_checkpoints.py autotunes these kernels")
@pytest.mark.compilers(machine_code=False)
@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=slow_or_full(name in ("gptq-short-group", "nf4-nested", "fp8"))) for name in DENSE],
)
def test_our_kernels_read_dense_layers_packed(name, tmp_path):
    i = DENSE.index(name)
    dtype = (torch.bfloat16, torch.float16)[i // 2 % 2]
    model, reference = loaded(tmp_path, name, dtype=dtype)
    x = torch.randn(3, 64).to(DEVICE, dtype)
    assert_fuses(model.model.layers[0].mlp, reference.model.layers[0].mlp, (NVIDIA, AMD)[i % 2], x, products=3)


_STACKED = ["gptq-act-order", "gptq", "awq", "int4-zero-points", "nf4-nested", "nvfp4", "fp8", "fp8-tensor", "gpt-oss"]


@pytest.mark.numeric
@pytest.mark.no_twin("tests/passes/fuse/test_checkpoints.py autotunes these kernels")
@pytest.mark.compilers(machine_code=False)
@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        pytest.param(
            name, dtype, marks=slow_or_full((name, dtype) == ("gptq-act-order", torch.bfloat16)), id=f"{name}-{dtype}"
        )
        for name in _STACKED
        for dtype in (torch.bfloat16, torch.float16)
    ],
)
def test_our_kernels_read_experts_packed(name, dtype, tmp_path):
    model, reference = loaded(tmp_path, name, "gpt_oss" if name == "gpt-oss" else "qwen3_moe", dtype)
    chosen = torch.tensor([[0, 3], [3, 1], [1, 0]], device=DEVICE)
    inputs = torch.randn(3, 64).to(DEVICE, dtype), chosen, torch.rand(3, 2).to(DEVICE, dtype)
    ours, wide = (found.model.layers[0].mlp.experts for found in (model, reference))
    assert_fuses(ours, wide, (NVIDIA, AMD)[_STACKED.index(name) % 2], *inputs, products=2)
