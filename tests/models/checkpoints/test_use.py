"""What people do with a loaded model: `generate()`, casts, copies, and LoRA."""

import copy
import pickle

import pytest
import torch
from torch._dynamo.utils import counters

import torch_mma_backend as mma
from tests.models.checkpoints.loading import loaded, packed_products
from tests.models.zoo import VOCABULARY, example, transformers
from tests.support import AMD, DEVICE, NVIDIA, launches, options_for
from torch_mma_backend.models.checkpoints.formats import Gptq
from torch_mma_backend.models.checkpoints.modules import packed_modules

GREEDY = {"do_sample": False, "max_new_tokens": 3, "pad_token_id": 0}
LAYERS = ["q_proj", "v_proj", "down_proj"]


def assert_same_logits(model, reference):
    inputs = example(model)
    with torch.no_grad():
        torch.testing.assert_close(model(**inputs).logits, reference(**inputs).logits)


@pytest.mark.numeric
@pytest.mark.slow
@pytest.mark.compilers(machine_code=False)
@pytest.mark.parametrize(
    ("name", "kind", "target", "products"),
    [("gptq", "llama", NVIDIA, 7), pytest.param("awq", "mixtral", AMD, 6, marks=pytest.mark.full)],
)
def test_generate_compiles_it_whole(name, kind, target, products, tmp_path):
    model, reference = loaded(tmp_path, name, kind, use_cache=True, initializer_range=0.5)
    prompt = torch.randint(1, VOCABULARY, (2, 5), device=DEVICE)
    config = transformers.CompileConfig(backend="mma", mode=None, fullgraph=True, options=options_for(target))
    config._compile_all_devices = True  # Transformers compiles only on a GPU otherwise
    counters.clear()
    with launches() as kernels:
        tokens = model.generate(prompt, cache_implementation="static", compile_config=config, **GREEDY)
    assert torch.equal(tokens, reference.generate(prompt, **GREEDY))
    assert packed_products(kernels) >= products * (GREEDY["max_new_tokens"] - 1)
    assert counters["stats"]["unique_graphs"] == 1


@pytest.mark.parametrize("name", ["fp8", "nf4-nested"])
def test_a_cast_leaves_packed_tensors_as_they_are(name, tmp_path):
    model, reference = loaded(tmp_path, name)
    layer = model.model.layers[0].mlp.up_proj
    before = {key: value.clone() for key, value in layer.state_dict().items() if value.numel()}
    model.to(torch.bfloat16)
    model.model.layers.half()
    assert layer.weight.dtype == torch.float16
    for key, value in before.items():
        assert getattr(layer, key).dtype == value.dtype and torch.equal(getattr(layer, key).float(), value.float())
    assert torch.equal(layer.weight, reference.model.layers[0].mlp.up_proj.weight.half())
    layer.weight.requires_grad = False
    assert layer.to("meta").weight.is_meta


def test_copies_and_widening(tmp_path):
    model, reference = loaded(tmp_path, "gptq", "mixtral")
    assert_same_logits(copy.deepcopy(model), reference)
    experts = model.model.layers[0].mlp.experts
    assert torch.equal(pickle.loads(pickle.dumps(experts)).down_proj, experts.down_proj)
    assert not list(packed_modules(model.dequantize()))
    assert dict(model.named_parameters()).keys() == dict(reference.named_parameters()).keys()
    assert_same_logits(model, reference)


def test_only_the_experts_that_are_asked_for_are_unpacked(tmp_path, monkeypatch):
    model, reference = loaded(tmp_path, "gptq", "mixtral")
    ours, wide = (found.model.layers[0].mlp.experts for found in (model, reference))
    counts = []
    unpack = Gptq.unpack
    monkeypatch.setattr(Gptq, "unpack", lambda *args: counts.append(len(args[1]["codes"])) or unpack(*args))
    assert (ours.down_proj.shape, ours.down_proj.dtype, counts) == (wide.down_proj.shape, torch.float32, [])
    assert torch.equal(ours.gate_up_proj[torch.tensor(-1)], wide.gate_up_proj[-1]) and counts == [1]


def with_lora(model, layers=LAYERS, **options):
    peft = pytest.importorskip("peft")
    torch.manual_seed(0)
    return peft.get_peft_model(model, peft.LoraConfig(target_modules=layers, init_lora_weights=False, **options))


def gradients(model):
    tokens = torch.arange(1, 12, device=DEVICE)[None]
    model(input_ids=tokens, labels=tokens).loss.backward()
    return {name: parameter.grad for name, parameter in model.named_parameters() if parameter.requires_grad}


@pytest.mark.parametrize(("kind", "layers"), [("llama", "all-linear"), ("qwen3_moe", LAYERS[:2])])
def test_lora_has_the_wide_models_gradients_and_saves_no_wide_weight(kind, layers, tmp_path):
    model, reference = (with_lora(found, layers) for found in loaded(tmp_path, "nf4", kind))
    sizes = {packing.n * packing.k for module in packed_modules(model) for packing in module.packings.values()}
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.numel()) or x, lambda x: x):
        ours = gradients(model)
    torch.testing.assert_close(ours, gradients(reference))
    assert [count for count in saved if count >= min(sizes) and count % 11] == [64 * VOCABULARY]  # the wide head


def test_a_model_that_peft_has_prepared_trains_and_saves(tmp_path):
    peft = pytest.importorskip("peft")
    model, _ = loaded(tmp_path, "gptq", dtype=torch.float16)
    peft.prepare_model_for_kbit_training(model).save_pretrained(tmp_path / "again")
    assert model.is_gradient_checkpointing
    assert model.dtype == model.model.layers[0].mlp.up_proj.weight.dtype == torch.float16
    assert_same_logits(model, mma.load_quantised(tmp_path / "again", device=DEVICE))
    assert all(gradient.any() for gradient in gradients(with_lora(model).train()).values())


def test_widened_weights_train_unless_the_model_was_frozen(tmp_path):
    model, reference = loaded(tmp_path, "gptq", "mixtral")
    frozen = copy.deepcopy(model).requires_grad_(False)
    torch.testing.assert_close(gradients(model.dequantize()), gradients(reference))
    assert not any(parameter.requires_grad for parameter in frozen.dequantize().parameters())


def test_no_write_is_lost(tmp_path):
    model, reference = loaded(tmp_path, "gptq", "mixtral")
    for path, name in ("self_attn.q_proj", "weight"), ("mlp.experts", "down_proj"):
        weight, wide = (getattr(found.model.layers[0].get_submodule(path), name) for found in (model, reference))
        for write in (
            lambda w: w.data[0].zero_(),
            lambda w: w.detach().mul_(2),
            lambda w: w.mT[1:].chunk(2)[0].__setitem__(0, 1),
            lambda w: torch.neg(w, out=w),
            lambda w: torch._foreach_zero_([w]),
            lambda w: torch.nn.functional.relu(w[0], inplace=True),
            lambda w: torch.nn.init.normal_(w.detach()),
        ):
            with pytest.raises(mma.MmaError, match="can't be written"):
                write(weight)
        assert torch.equal(weight.detach()[0].clone().mul_(2), wide[0] * 2)
        assert torch.equal(torch.zeros_like(wide).add_(weight.detach()), wide)


@pytest.mark.parametrize("name", ["gptq", "fp8"])
def test_a_packed_layer_is_not_trained_whole(name, tmp_path):
    model, _ = loaded(tmp_path, name)
    with pytest.raises(mma.MmaError, match="can't be among PEFT's modules_to_save"):
        with_lora(model, ["q_proj"], modules_to_save=["down_proj"])


def test_a_saved_adapter_is_loaded_whole_or_refused(tmp_path):
    peft = pytest.importorskip("peft")
    model, reference = loaded(tmp_path, "gptq", "qwen3_moe")
    with_lora(copy.deepcopy(reference), "all-linear").save_pretrained(tmp_path / "all")
    with pytest.raises(mma.MmaError, match=r"experts\..*lora_A.* Packed experts take no adapter"):
        peft.PeftModel.from_pretrained(copy.deepcopy(model), tmp_path / "all")
    with_lora(reference, ["q_proj"]).save_pretrained(tmp_path / "attention")
    assert_same_logits(peft.PeftModel.from_pretrained(model, tmp_path / "attention"), reference)


@pytest.mark.parametrize("safe_merge", [False, True])
def test_merging_is_refused_until_the_weights_are_wide(safe_merge, tmp_path):
    model, reference = (with_lora(found) for found in loaded(tmp_path, "awq"))
    with pytest.raises(mma.MmaError, match=r"no adapter can be merged .* `model\.dequantize\(\)`"):
        model.merge_and_unload(safe_merge=safe_merge)
    with pytest.raises(mma.MmaError, match="save that with the PEFT model's own save_pretrained"):
        model.get_base_model().save_pretrained(tmp_path / "base")
    assert_same_logits(model, reference)
    model.get_base_model().dequantize()
    assert all("lora_" in name for name in gradients(model))
    assert_same_logits(model.merge_and_unload(safe_merge=safe_merge), reference)


@pytest.mark.numeric
@pytest.mark.slow
@pytest.mark.full
@pytest.mark.no_twin("it is long enough")
@pytest.mark.compilers(machine_code=False)
def test_trainer_compiles_lora(tmp_path):
    pytest.importorskip("accelerate")
    rows = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(VOCABULARY, (4, 8))]

    def trained(model, **options):
        arguments = transformers.TrainingArguments(
            tmp_path / "out", max_steps=2, per_device_train_batch_size=2, optim="sgd", learning_rate=1.0, **options
        )
        transformers.Trainer(model, arguments, train_dataset=rows).train()
        return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}

    model, reference = (with_lora(found) for found in loaded(tmp_path, "gptq"))
    with pytest.MonkeyPatch.context() as patch, launches() as kernels:
        patch.setattr(model, "forward", torch.compile(model.forward, backend="mma", options=options_for(NVIDIA)))
        ours = trained(model, remove_unused_columns=False)
    torch.testing.assert_close(ours, trained(reference), rtol=1e-3, atol=1e-4)
    assert packed_products(kernels) >= 2 * (7 + 4)  # the input of Q, K and V needs no gradient
    assert (tmp_path / "out/checkpoint-2/adapter_model.safetensors").exists()
