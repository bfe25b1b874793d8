"""SmolLM2, quantised and saved by each format's own library, against that library's model of the same folder."""

import shutil
from types import SimpleNamespace

import pytest
import torch

import torch_mma_backend as mma
from tests.models.checkpoints.loading import loaded, packed_products
from tests.models.zoo import example, tokenizer, transformers
from tests.support import DEVICE, GPU, both_vendors, compiled, launches
from torch_mma_backend.models.checkpoints.methods import Layer, Settings, method_of

from tests.models.checkpoints.libraries import NAME, WRITERS, load  # isort: skip

NEW = 6
GREEDY = {"max_new_tokens": NEW, "do_sample": False}
PRODUCTS = 7 * 30  # of packed weights, in one step
PROMPT = "The days of the week are Monday,"
# After that prompt, these models' two best tokens are at one step a last place apart, so that any order of summing may
# decide. NVFP4's, which rounds its inputs to 4 bits, picks the other one in f32.
PROMPTS = dict.fromkeys(["compressed-tensors NVFP4", "GPTQModel act-order"], "1, 2, 3, 4,")
# `generate()` takes 8 to 22 minutes in the interpreter, so without a GPU it runs for these alone.
GENERATED = {("auto-round GPTQ", "sm_90"), ("bitsandbytes NF4", "gfx942")}
LAYERS = [f"model.layers.7.{name}_proj" for name in ("self_attn.k", "self_attn.o", "mlp.up", "mlp.down")]


def probe(model, name):
    """Each row of the input picks a column of the weight."""
    layer = model.get_submodule(name)
    return layer(torch.eye(1536 if "down" in name else 576, dtype=model.dtype)[None, ::13])


@pytest.fixture(scope="module", params=WRITERS, ids=lambda name: name.replace(" ", "_"))
def library(request, tmp_path_factory):
    """A folder, and what the library makes of it."""
    torch.manual_seed(0)  # act-order's is random
    folder = tmp_path_factory.mktemp("checkpoint")
    prompt = tokenizer(NAME)(PROMPTS.get(request.param, PROMPT), return_tensors="pt").input_ids
    with torch.compiler.set_stance("force_eager"):
        model = WRITERS[request.param](folder)
        with torch.no_grad():
            tokens = model.generate(prompt, **GREEDY)
            columns = {name: probe(model, name) for name in LAYERS}
    dtype = model.dtype
    del model
    yield SimpleNamespace(name=request.param, folder=folder, dtype=dtype, tokens=tokens, columns=columns)
    shutil.rmtree(folder)


@pytest.mark.pretrained
@pytest.mark.full
def test_the_weights_and_the_greedy_tokens_are_the_librarys(library):
    model = mma.load_quantised(library.folder, dtype=library.dtype)
    with torch.no_grad():
        torch.testing.assert_close({name: probe(model, name) for name in LAYERS}, library.columns, rtol=0, atol=0)
    tokens = model.generate(library.tokens[:, :-NEW], **GREEDY)
    assert tokens.tolist() == library.tokens.tolist()


@pytest.mark.pretrained
@pytest.mark.full
@pytest.mark.numeric
@pytest.mark.no_twin("it is long enough")
@pytest.mark.compilers(machine_code=False)
@both_vendors
def test_our_kernels_choose_the_librarys_greedy_tokens(library, target):
    """Each position's choice is checked at once, on the tokens that the library generated. Layers share one graph."""
    model = mma.load_quantised(library.folder, dtype=library.dtype, device=DEVICE)
    for layer in model.model.layers:
        layer.forward = compiled(layer.forward, target)
    with torch.no_grad(), launches() as kernels:
        chosen = model(library.tokens[:, :-1].to(DEVICE), use_cache=False).logits.argmax(-1)
    assert chosen[0, -NEW:].tolist() == library.tokens[0, -NEW:].tolist()
    assert packed_products(kernels) >= PRODUCTS


@pytest.mark.pretrained
@pytest.mark.full
@pytest.mark.numeric
@pytest.mark.no_twin("it is long enough")
@both_vendors
def test_generate_gives_the_librarys_greedy_tokens_under_default_options(library, target):
    """Transformers compiles the decode steps, as one graph. The first token is the prefill's, which it doesn't."""
    if not GPU and (library.name, target) not in GENERATED:
        pytest.skip("the test above runs this format through our kernels")
    model = mma.load_quantised(library.folder, dtype=library.dtype, device=DEVICE)
    config = transformers.CompileConfig(backend="mma", mode=None, fullgraph=True, options={"mma.target": target})
    config._compile_all_devices = True  # Transformers compiles only on a GPU otherwise
    prompt = library.tokens[:, :-NEW].to(DEVICE)
    with launches() as kernels:
        tokens = model.generate(prompt, cache_implementation="static", compile_config=config, **GREEDY)
    assert tokens.tolist() == library.tokens.tolist()
    assert packed_products(kernels) >= PRODUCTS * (NEW - 1)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "kind"), [("gpt-oss", "gpt_oss"), ("fp8-channel", "qwen3_moe"), ("int4", "mixtral")])
def test_transformers_widens_the_same_experts(name, kind, tmp_path):
    pytest.importorskip("accelerate")
    pytest.importorskip("compressed_tensors")
    model, _ = loaded(tmp_path, name, kind, torch.bfloat16)
    theirs = load(tmp_path).to(DEVICE)
    inputs = example(model)
    with torch.no_grad():
        torch.testing.assert_close(model(**inputs).logits, theirs(**inputs).logits, rtol=0.02, atol=0.01)
    ours, wide = (found.model.layers[0].mlp.experts for found in (model, theirs))
    torch.testing.assert_close(ours.gate_up_proj.clone(), wide.gate_up_proj.data, rtol=2**-7, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    ("preset", "changes"),
    [
        *((preset, {}) for preset in ("W8A8", "FP8", "FP8_DYNAMIC", "FP8_BLOCK", "NVFP4", "MXFP4", "MXFP8")),
        ("W8A8", {"symmetric": False}),
        ("W8A8", {"strategy": "tensor"}),
        ("W8A8", {"strategy": "tensor", "dynamic": False, "symmetric": False}),
    ],
)
def test_inputs_are_rounded_as_compressed_tensors_rounds_them(preset, changes, dtype):
    quantization = pytest.importorskip("compressed_tensors.quantization")
    group = quantization.preset_name_to_scheme(preset, ["Linear"]).model_dump(mode="json")
    group["input_activations"] |= changes
    method = method_of(Settings({"quant_method": "compressed-tensors", "config_groups": {"all": group}}, "config.json"))
    activations = method.scheme(Layer("weight", "weight", 128, 256)).activations
    x = (torch.randn(2, 5, 256) * torch.rand(2, 5, 1) * 8).to(dtype)
    x[0, 0] = 0
    stored = {
        "input_scale": torch.tensor([0.03], dtype=dtype),
        "input_zero_point": torch.tensor([-9], dtype=torch.int8),
        "input_global_scale": torch.tensor([150.0]),
    }
    tensors = {role: stored[tensor.name] for role, tensor in activations.stored().items()}
    layer = SimpleNamespace(quantization_status=quantization.QuantizationStatus.COMPRESSED)
    vars(layer).update({tensor.name: stored[tensor.name] for tensor in activations.stored().values()})
    arguments = quantization.QuantizationArgs(**group["input_activations"])
    assert torch.equal(activations.rounded(x, tensors), quantization.forward_quantize(layer, x, "input", arguments))
    activations.rounded(x.requires_grad_(), tensors).sum().backward()
    assert (x.grad == 1).all()
