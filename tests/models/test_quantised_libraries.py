"""SmolLM2, packed and unpacked by the libraries' own code, against the same code in eager."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.models.zoo import pretrained, tokenizer
from tests.support import AMD, DEVICE, NVIDIA, compiled, launches, regions
from torch_mma_backend.analysis.work import bytes_read

pytestmark = [pytest.mark.numeric, pytest.mark.pretrained, pytest.mark.full]
NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"


class CompressedTensorsLinear(nn.Module):
    def __init__(self, weight):
        super().__init__()
        quantization = pytest.importorskip("compressed_tensors.quantization")
        from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32, unpack_from_int32
        from compressed_tensors.quantization.lifecycle.forward import quantize

        arguments = quantization.QuantizationArgs(num_bits=4, group_size=32, symmetric=True)
        self.scale = nn.Buffer(weight.unflatten(1, (-1, 32)).abs().amax(-1) / 7.5)
        self.packed = nn.Buffer(pack_to_int32(quantize(weight, self.scale, None, arguments, dtype=torch.int8), 4))
        self.shape = weight.shape
        self.unpack = unpack_from_int32

    def forward(self, x):
        codes = self.unpack(self.packed, 4, self.shape).unflatten(1, (-1, 32))
        return F.linear(x, (codes.to(x.dtype) * self.scale[..., None]).flatten(1))


class NF4Linear(nn.Module):
    def __init__(self, weight, rank=0):
        super().__init__()
        nf4 = pytest.importorskip("torchao.quantization.quantize_.workflows.nf4.nf4_tensor")
        self.weight = nn.Parameter(nf4.to_nf4(weight, 64, 64), requires_grad=False)
        self.linear = nf4.linear_nf4
        self.down = nn.Parameter(torch.randn(rank, weight.shape[1]).to(weight) / 24) if rank else None
        self.up = nn.Parameter(weight.new_zeros(len(weight), rank)) if rank else None

    def forward(self, x):
        y = self.linear(x, self.weight)
        return y if self.down is None else y + F.linear(F.linear(x, self.down), self.up)


def quantised(make, layers=None):
    model = pretrained(NAME, "AutoModelForCausalLM", torch.bfloat16).requires_grad_(False)
    model.model.layers = model.model.layers[:layers]
    for module in list(model.model.layers.modules()):
        for name, child in module.named_children():
            if isinstance(child, nn.Linear):
                setattr(module, name, make(child.weight.detach()))
    return model


def packed_products(kernels):
    products = (product for kernel in regions(kernels) for product in kernel.context.region.products)
    return sum(bytes_read(product.rhs, "kn") < 0.8 for product in products)


@pytest.mark.parametrize(("make", "target"), [(CompressedTensorsLinear, NVIDIA), (NF4Linear, AMD)])
def test_greedy_tokens_are_eagers(make, target):
    """Each position's choice is checked at once, on the tokens that eager generated. The layers share one graph."""
    model = quantised(make)
    prompt = tokenizer(NAME)("One, two, three, four,", return_tensors="pt").to(DEVICE)
    with torch.no_grad():
        tokens = model.generate(**prompt, max_new_tokens=6, do_sample=False)
        for layer in model.model.layers:
            layer.forward = compiled(layer.forward, target)
        with launches() as kernels:
            chosen = model(tokens[:, :-1], use_cache=False).logits.argmax(-1)
    assert chosen[0, -6:].tolist() == tokens[0, -6:].tolist()
    assert packed_products(kernels) >= 7 * len(model.model.layers)


def test_qlora_steps_follow_eagers_losses():
    tokens = tokenizer(NAME)("The capital of France is Paris, on the Seine.", return_tensors="pt").input_ids.to(DEVICE)

    def losses(wrap):
        torch.manual_seed(0)
        model = quantised(lambda weight: NF4Linear(weight, rank=8), layers=3)
        optimiser = torch.optim.Adam([parameter for parameter in model.parameters() if parameter.requires_grad], 3e-3)
        for layer in model.model.layers:
            layer.forward = wrap(layer.forward)
        for _ in range(3):
            loss = model(tokens, labels=tokens, use_cache=False).loss
            loss.backward()
            optimiser.step()
            optimiser.zero_grad()
            yield loss.item()

    with launches() as kernels:
        ours = list(losses(lambda forward: compiled(forward, NVIDIA)))
    assert ours == pytest.approx(list(losses(lambda forward: forward)), rel=0.03)
    assert ours[-1] < 0.9 * ours[0] and packed_products(kernels) > 3 * 3 * 7
