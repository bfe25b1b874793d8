"""Folders as they really come, and the errors for those that are damaged or that we can't compute."""

import codecs
import json
import shutil
from functools import partial

import pytest
import torch

import torch_mma_backend as mma
from tests.models.checkpoints.loading import EXPERT, UP, assert_loads_as, configure
from tests.models.zoo import CONFIGS, small, transformers
from tests.support import DEVICE
from torch_mma_backend.models.checkpoints.modules import packed_modules

from safetensors.torch import load_file  # isort: skip
from tests.models.checkpoints import writers  # isort: skip
from tests.models.checkpoints.writers import edit_json, edit_tensors, save_tensors, write  # isort: skip


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    """Writes each kind of checkpoint once."""
    made = {}

    def folder_and_reference(name, kind):
        if (name, kind) not in made:
            folder = tmp_path_factory.mktemp(name)
            made[name, kind] = folder, write(small(kind), folder, name)
        return made[name, kind]

    return folder_and_reference


@pytest.fixture
def copied(written, tmp_path):
    """Copies a checkpoint to `tmp_path`, and returns its wide model."""

    def copy(name="gptq", kind="llama"):
        folder, reference = written(name, kind)
        shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
        return reference

    return copy


def shard(folder, names=("first.safetensors", "second.safetensors")):
    """Deals the tensors out in turn, so that each layer is in both files."""
    tensors = load_file(folder / "model.safetensors")
    weight_map = {key: names[i % 2] for i, key in enumerate(sorted(tensors))}
    for name in names:
        save_tensors({key: tensors[key] for key in tensors if weight_map[key] == name}, folder / name)
    (folder / "model.safetensors").unlink()
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))


def test_shards_and_files_with_a_byte_order_mark(copied, tmp_path):
    reference = copied()
    shard(tmp_path)
    configure(tmp_path, quant_method="GPTQ", checkpoint_format="GPTQ")
    edit_json(tmp_path / "generation_config.json", max_new_tokens=3)
    for path in tmp_path.glob("*.json"):
        path.write_bytes(
            codecs.BOM_UTF8 + json.dumps(json.loads(path.read_text()), indent=1).replace("\n", "\r\n").encode()
        )
    model = assert_loads_as(tmp_path, reference)
    assert (model.generation_config.max_new_tokens, model.name_or_path) == (3, str(tmp_path))


def test_a_folder_of_autogptq(copied, tmp_path):
    """Its settings are beside the config and name no method, its file is named after them, and it has zero biases."""
    reference = copied()
    edit_tensors(tmp_path, {f"{UP}.bias": torch.zeros(160)})
    edit_json(tmp_path / "config.json", quantization_config=None, architectures=["LLaMAForCausalLM"])
    (tmp_path / "quantize_config.json").write_text(json.dumps({"bits": 4, "group_size": 32}))
    (tmp_path / "model.safetensors").rename(tmp_path / "gptq_model-4bit-32g.safetensors")
    assert_loads_as(tmp_path, reference).save_pretrained(tmp_path / "again")
    assert_loads_as(tmp_path / "again", reference)


@pytest.mark.parametrize("layers", [r"mlp.*proj\.weight", r"(mlp.*proj|lm_head)\.weight"])
def test_a_tied_head_is_wide_or_is_packed_apart(layers, tmp_path):
    is_packed = "lm_head" in layers
    reference = write(small("llama", tie_word_embeddings=True), tmp_path, layers=layers)
    model = assert_loads_as(tmp_path, reference, 3 + is_packed)
    model.tie_weights()
    assert (model.lm_head.weight is model.model.embed_tokens.weight) != is_packed
    model.save_pretrained(tmp_path / "again")
    assert_loads_as(tmp_path / "again", reference, 3 + is_packed)


def test_a_packed_router(tmp_path):
    reference = write(small("mixtral"), tmp_path, "nf4", layers=r"\.(w[123]|gate)\.weight")
    assert_loads_as(tmp_path, reference, 2)


def test_keys_that_transformers_renames(tmp_path):
    """LLaVA's checkpoints have `language_model.model.layers`, and its class has `model.language_model.layers`."""
    tower = {"model_type": "clip_vision_model", "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlavaConfig(vision_config=tower, text_config=small("llama").config.to_dict())
    model = transformers.LlavaForConditionalGeneration(config).to(DEVICE)
    reference = write(model, tmp_path, "awq", layers=r"^language_model\.model.*_proj\.weight")
    tokens = torch.arange(9, device=DEVICE)[None]
    for folder in tmp_path, tmp_path / "again":
        model = mma.load_quantised(folder, device=DEVICE)
        assert len(list(packed_modules(model))) == 7
        torch.testing.assert_close(model(tokens).logits, reference(tokens).logits)
        model.save_pretrained(tmp_path / "again")
    assert load_file(folder / "model.safetensors").keys() == load_file(tmp_path / "model.safetensors").keys()


@pytest.mark.parametrize("is_apart", [True, False])
def test_llama_4_whose_experts_are_stacked_and_transposed(is_apart, tmp_path):
    """llm-compressor stores them apart, for which Transformers has no rule. Its own fp8 keeps them stacked."""
    sizes = {"intermediate_size": 96, "intermediate_size_mlp": 96, "num_local_experts": 2, "pad_token_id": 0}
    config = transformers.AutoConfig.for_model("llama4_text", **CONFIGS["llama"][1] | sizes)
    model = transformers.AutoModelForCausalLM.from_config(config).to(DEVICE).eval()
    model.save_pretrained(tmp_path)
    path = "model.layers.0.feed_forward.experts"
    quantise = partial(writers.in_bytes, block=(32, 32), name="weight_scale_inv")
    changes = {}
    for name, parts in ("gate_up_proj", ("gate_proj", "up_proj")), ("down_proj", ("down_proj",)):
        stack = model.get_parameter(f"{path}.{name}").data
        stored, wide = zip(*map(quantise, stack.cpu()), strict=True)
        stack.copy_(torch.stack(wide))
        for end in stored[0]:
            stacked = torch.stack([tensors[end] for tensors in stored])
            changes[f"{path}.{name}{end.removeprefix('weight')}"] = None if is_apart else stacked
            for i, expert in enumerate(stacked if is_apart else ()):
                pieces = zip(parts, expert.T.chunk(len(parts)), strict=True)
                changes |= {f"{path}.{i}.{part}.{end}": piece for part, piece in pieces}
    edit_tensors(tmp_path, changes)
    configure(tmp_path, "fp8", weight_block_size=[32, 32])
    assert_loads_as(tmp_path, model, 1)


def _int4_group(targets, **weights):
    return {"targets": targets, "weights": {"num_bits": 4, "group_size": 32} | weights}


@pytest.mark.parametrize(
    ("name", "other", "changes"),
    [
        (
            "gptq",
            partial(writers.gptq, bits=8, group=16),
            {"dynamic": {r"+:.*\.up_proj": {"bits": 8, "group_size": 16}}},
        ),
        ("auto-round-gptq", partial(writers.gptq, bits=2, borrows=True), {"extra_config": {UP: {"bits": 2}}}),
        (
            "auto-round-gptq",
            partial(writers.gptq, bits=2, borrows=True),
            {"extra_config": {".*up_proj.*": {"bits": 2}}},
        ),
        (
            "int4",
            partial(writers.in_bytes, block=(1, -1)),
            {
                "format": "mixed-precision",
                "config_groups": {
                    "all": _int4_group(["Linear"]),
                    "up": _int4_group(["re:.*up_proj$"], type="float", num_bits=8, group_size=-1),
                },
            },
        ),
    ],
)
def test_some_layers_have_another_scheme(name, other, changes, tmp_path):
    reference = write(small("llama"), tmp_path, name, others={"up_proj": other})
    configure(tmp_path, name, **changes)
    assert_loads_as(tmp_path, reference)


def test_the_arguments_of_from_pretrained(copied, tmp_path):
    copied()
    options = {"attn_implementation": "eager", "use_cache": True, "revision": "main", "low_cpu_mem_usage": True}
    model, info = mma.load_quantised(
        tmp_path.parent, subfolder=tmp_path.name, torch_dtype="bfloat16", output_loading_info=True, **options
    )
    assert (model.dtype, model.config._attn_implementation, model.config.use_cache) == (torch.bfloat16, "eager", True)
    assert not model.training and not any(info.values())
    assert model.get_submodule(UP).weight_scales.dtype == torch.float16  # as stored
    assert type(model) is transformers.LlamaForCausalLM


@pytest.mark.parametrize("device_map", ["cpu", "auto"])
def test_a_device_map(device_map, copied, tmp_path):
    pytest.importorskip("accelerate")
    reference = copied()
    model = mma.load_quantised(tmp_path, device_map=device_map)
    assert torch.equal(model.get_submodule(UP).weight.cpu(), reference.get_submodule(UP).weight.cpu())


def words(*shape):
    return torch.zeros(shape, dtype=torch.int32)


@pytest.mark.parametrize(
    ("name", "kind", "tensor", "value", "cause"),
    [
        ("gptq", "llama", f"{UP}.scales", None, "is missing"),
        ("gptq", "llama", f"{UP}.qweight", None, "is missing"),
        ("gptq", "llama", f"{UP}.qweight", words(160, 8), r"has the shape \[160, 8\], but the config needs \[8, 160\]"),
        ("gptq", "llama", f"{UP}.qzeros", torch.zeros(2, 20), "has the type float32, but must be int32"),
        ("gptq", "llama", f"{UP}.g_idx", words(64) + 2, "names a group that 64 inputs in groups of 32 don't have"),
        ("gptq", "llama", f"{UP}.bias", torch.ones(160), "would change what the model computes"),
        ("gptq", "llama", "model.layers.0.mlp.act.scales", torch.ones(160), "would change what the model computes"),
        ("gptq", "llama", "model.norm.weight", None, "is missing"),
        ("gptq", "llama", "model.norm.weight", torch.ones(8), r"has the shape \[8\], but the config needs \[64\]"),
        ("gptq", "llama", "model.norm.weight", words(64), "has the type int32, but must be a float"),
        ("gptq-act-order", "llama", f"{UP}.g_idx", None, "is missing"),
        ("gptq", "mixtral", f"{EXPERT}.w3.qzeros", None, "is missing"),
        ("gptq", "mixtral", f"{EXPERT}.w2.scales", torch.ones(5, 64), "has the type float32, but must be float16"),
        ("fp8", "llama", f"{UP}.weight_scale_inv", None, "is missing"),
        ("fp8", "llama", f"{UP}.weight", None, "is missing"),
        ("int4", "llama", f"{UP}.weight_shape", torch.tensor([160, 60]), r"gives the shape \[160, 60\]"),
        ("nf4", "llama", f"{UP}.weight.absmax", None, "is missing"),
        ("nf4", "llama", f"{UP}.weight.quant_state.bitsandbytes__nf4", torch.zeros(3).byte(), "is damaged"),
        ("nf4", "mixtral", f"{EXPERT}.w2.weight.quant_map", torch.zeros(16), "differs from"),
    ],
)
def test_a_wrong_tensor_is_named_with_its_file(name, kind, tensor, value, cause, copied, tmp_path):
    copied(name, kind)
    edit_tensors(tmp_path, {tensor: value})
    with pytest.raises(mma.MmaError, match=rf"model\.safetensors: {tensor} {cause}"):
        mma.load_quantised(tmp_path)


def test_a_missing_expert_is_named(copied, tmp_path):
    copied("gptq", "mixtral")
    edit_tensors(tmp_path, {key: None for key in load_file(tmp_path / "model.safetensors") if f"{EXPERT}.w1" in key})
    with pytest.raises(mma.MmaError, match=rf"model\.safetensors: {EXPERT}.w1.weight is missing"):
        mma.load_quantised(tmp_path)


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("gptq", {"quant_method": "hqq"}, "can't read the quant_method 'hqq', only gptq, awq"),
        ("gptq", {"bits": 5}, "can't read the bits 5"),
        ("gptq", {"bits": "4"}, "bits must be a whole number"),
        ("gptq", {"group_size": 0}, "group_size must be positive or -1"),
        ("gptq", {"checkpoint_format": "marlin"}, "checkpoint_format 'marlin'"),
        ("gptq", {"rotation": "hadamard"}, "its rotation changes"),
        ("gptq", {"dynamic": {"+:(": {}}}, "is not a regular expression"),
        ("awq", {"version": "GEMV"}, "version 'GEMV', only gemm"),
        ("auto-round", {"data_type": "mx_fp"}, "data_type 'mx_fp'"),
        ("auto-round", {"act_bits": 8}, "act_bits 8"),
        ("nf4", {"load_in_4bit": False, "load_in_8bit": True}, "only bitsandbytes' 4-bit"),
        ("int4", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparsity 'sparse-24-bitmask'"),
        ("int4", {"transform_config": {"config_groups": {"R1": {}}}}, "its transform_config changes"),
        ("int4", {"kv_cache_scheme": {"num_bits": 8}}, "its kv_cache_scheme changes"),
        ("int4", {"format": "marlin-24"}, "format 'marlin-24'"),
        ("int4", {"config_groups": {"a": _int4_group(["re:.*_attn"])}}, "is the target of none"),
    ],
)
def test_what_we_cannot_compute_is_refused(name, changes, cause, copied, tmp_path):
    copied(name)
    configure(tmp_path, name, **changes)
    with pytest.raises(mma.MmaError, match=rf"config\.json: .*{cause}"):
        mma.load_quantised(tmp_path)


def test_damaged_files_are_named(copied, tmp_path):
    copied()
    shard(tmp_path)
    second = tmp_path / "second.safetensors"
    for damage, message in [
        (lambda: second.write_bytes(second.read_bytes()[:-8]), "second.safetensors is not a whole safetensors file"),
        (lambda: save_tensors({}, second), "second.safetensors has no tensor"),
        (second.unlink, "index.json lists second.safetensors, which is missing"),
        (lambda: edit_json(tmp_path / "config.json", quantization_config=None), "has no quantization_config"),
        (lambda: (tmp_path / "config.json").write_text("{"), "config.json can't be read as JSON"),
        ((tmp_path / "config.json").unlink, "has no config.json"),
        (lambda: shutil.rmtree(tmp_path), "There is no folder"),
    ]:
        damage()
        with pytest.raises(mma.MmaError, match=message):
            mma.load_quantised(tmp_path)


def test_nothing_in_a_folder_is_run(copied, tmp_path):
    reference = copied()
    (tmp_path / "custom_generate").mkdir()
    for name in "own.py", "custom_generate/generate.py":
        (tmp_path / name).write_text("raise SystemExit('it ran')")
    auto_map = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    edit_json(tmp_path / "config.json", auto_map=auto_map)
    assert_loads_as(tmp_path, reference, trust_remote_code=True)
    (tmp_path / "model.safetensors").rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(mma.MmaError, match=r"A pickle, such as pytorch_model\.bin, is never opened"):
        mma.load_quantised(tmp_path)
    edit_json(tmp_path / "config.json", model_type="own")
    with pytest.raises(mma.MmaError, match="own code is never run"):
        mma.load_quantised(tmp_path, trust_remote_code=True)


def test_a_config_names_no_kernel_to_fetch(copied, tmp_path):
    copied()
    edit_json(tmp_path / "config.json", attn_implementation="someone/kernel")
    assert mma.models.checkpoints.read_config(tmp_path)._attn_implementation is None


def test_an_index_lists_only_safetensors_in_its_folder(copied, tmp_path):
    copied()
    inner = tmp_path / "inner"
    inner.mkdir()
    shutil.copy(tmp_path / "config.json", inner)
    for name in "../model.safetensors", str(tmp_path / "model.safetensors"), "pytorch_model.bin":
        (inner / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"lm_head.weight": name}}))
        with pytest.raises(
            mma.MmaError, match=r"index\.json lists .*, which is (outside its folder|not a safetensors)"
        ):
            mma.load_quantised(inner)
