"""`generate()`, with both of Transformers' caches, and with torchao's weights."""

import copy
from unittest import mock

import pytest
import torch
from torch._dynamo.utils import counters

import torch_mma_backend as mma
from tests.models.zoo import VOCABULARY, pretrained, small, tokenizer, transformers
from tests.support import AMD, DEVICE, NVIDIA, compiled, forget_kernels, launches, options_for, rand, regions, runnable
from torch_mma_backend.compat import compiler
from torch_mma_backend.testing import count_matmuls

pytestmark = pytest.mark.numeric
GREEDY = {"do_sample": False, "max_new_tokens": 4, "pad_token_id": 0}


def generate(model, prompts, **compile_arguments):
    torch.compiler.reset()
    counters.clear()
    model = copy.deepcopy(model)
    if compile_arguments:
        model.forward = torch.compile(model.forward, **compile_arguments)
    return [model.generate(prompt, **GREEDY).tolist() for prompt in prompts], counters["stats"]["unique_graphs"]


@pytest.mark.slow
@pytest.mark.compilers(machine_code=False)
def test_a_dynamic_cache_gives_eagers_tokens_with_no_more_graphs_than_inductor(report):
    model = small("gpt2", use_cache=True, initializer_range=0.5)
    prompts = [torch.randint(1, VOCABULARY, (1, length), device=DEVICE) for length in (5, 19)]
    with count_matmuls() as matmuls:
        tokens, graphs = generate(model, prompts, backend="mma", options=options_for(AMD))
    assert tokens == generate(model, prompts)[0]
    assert report(matmuls).share == 1
    assert graphs <= generate(model, prompts, backend="inductor")[1]


@pytest.mark.slow
@pytest.mark.compilers(machine_code=False)
def test_a_static_cache_through_compile_config(report):
    model = small("llama", use_cache=True, initializer_range=0.5)
    prompt = torch.randint(1, VOCABULARY, (2, 5), device=DEVICE)
    config = transformers.CompileConfig(backend="mma", mode=None, options=options_for(NVIDIA))
    config._compile_all_devices = True  # Transformers compiles only on a GPU otherwise
    with count_matmuls() as matmuls:
        tokens = model.generate(prompt, cache_implementation="static", compile_config=config, **GREEDY)
    assert torch.equal(tokens, model.generate(prompt, **GREEDY))
    assert report(matmuls).launches >= 5 * (GREEDY["max_new_tokens"] - 1)


def quantised(model, config):
    torchao = pytest.importorskip("torchao.quantization", reason="this needs the `torchao` extra")
    torchao.quantize_(model, getattr(torchao, config)())
    return model


@pytest.mark.parametrize(
    "config", ["Int8WeightOnlyConfig", "Int8DynamicActivationInt8WeightConfig", "Float8WeightOnlyConfig"]
)
@pytest.mark.parametrize("frozen", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_torchao_weights_stay_narrow(config, frozen):
    layer = quantised(torch.nn.Sequential(torch.nn.Linear(64, 48)).to(DEVICE, torch.bfloat16), config)
    x = rand(20, 64, dtype=torch.bfloat16)
    with torch.no_grad(), torch._inductor.config.patch(freezing=frozen), launches() as kernels:
        want = layer(x)
        got = compiled(layer, NVIDIA, coverage="auto")(x)
    torch.testing.assert_close(got, want, rtol=0.02, atol=0.03)
    (kernel,) = regions(kernels)
    assert kernel.context.region.products[0].rhs[0].dtype.bits == 8


@pytest.mark.pretrained
@pytest.mark.full
def test_a_quantised_language_model_gives_eagers_tokens():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = quantised(pretrained(name, "AutoModelForCausalLM", torch.bfloat16), "Int8WeightOnlyConfig")
    prompt = tokenizer(name)("One, two, three, four,", return_tensors="pt").input_ids.to(DEVICE)
    want = model.generate(prompt, **GREEDY)
    for layer in model.model.layers:
        layer.compile(backend="mma", options=options_for(AMD))
    with launches() as kernels:
        assert torch.equal(model.generate(prompt, use_cache=False, **GREEDY), want)
    assert len(regions(kernels)) == 4 * len(model.model.layers) * GREEDY["max_new_tokens"]
    assert all(product.rhs[0].dtype.bits == 8 for kernel in kernels for product in kernel.context.region.products)


@pytest.mark.pretrained
@pytest.mark.full
@pytest.mark.parametrize("target", runnable("sm_90", "gfx942"))
def test_smollm2_generates_eagers_tokens_with_kernels_that_were_all_compiled(target, report):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = pretrained(name, "AutoModelForCausalLM", torch.bfloat16)
    texts = "The capital of France is", "One, two, three, four, five, six, seven, eight, nine, ten, eleven,"
    prompts = [tokenizer(name)(text, return_tensors="pt").input_ids.to(DEVICE) for text in texts]
    forget_kernels()
    built = {}
    compile_kernel = compiler.compile_kernel

    def compile_and_keep(function, *args):
        result = built[function.__name__, args[0]] = compile_kernel(function, *args)
        return result

    with mock.patch.object(compiler, "compile_kernel", compile_and_keep), count_matmuls() as count, launches() as ran:
        tokens, _ = generate(model, prompts, backend="mma", dynamic=True, options=options_for(target))
    entries = mma.what_ran().to_dict()["matmuls"]
    assert tokens == generate(model, prompts)[0]
    assert " Paris" in tokenizer(name).decode(tokens[0][0])
    assert report(count).share == 1
    assert any(kernel.context.region.symbols for kernel in ran)
    assert all(built[kernel.name, target].kernel.startswith(b"\x7fELF") for kernel in ran)
    assert all(kernel["assembly"] for entry in entries for kernel in entry["kernels"])
