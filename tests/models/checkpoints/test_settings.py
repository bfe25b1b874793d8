"""What a config leaves to the tensors or to the checkpoint's writer, and the configs and arguments that are refused."""

import json
from functools import partial

import pytest
import torch

import torch_mma_backend as mma
from tests.models.checkpoints.loading import EXPERT, UP, assert_loads_as, configure
from tests.models.zoo import small

from safetensors.torch import load_file  # isort: skip
from tests.models.checkpoints import writers  # isort: skip
from tests.models.checkpoints.writers import edit_json, edit_tensors, gptq_config, write  # isort: skip

GPTQMODEL = {"meta": {"quantizer": ["optimum:2.0.0", "gptqmodel:7.7.0"]}}


def with_zero_points_of_zero(rows=(0, 3, 4, 15)):
    model = small("llama")
    weight = model.get_submodule(UP).weight.data
    weight[list(rows)] = weight[list(rows)].abs()
    return model


@pytest.mark.filterwarnings("error:.*lost zero points")
@pytest.mark.parametrize(
    ("name", "bits", "writer", "borrows"),
    [
        *(("gptq", bits, GPTQMODEL, bits != 3) for bits in (2, 3, 4, 8)),
        ("gptq", 4, {"autoround_version": "0.9.0"}, True),
        ("auto-round-gptq", 4, {}, True),
        ("gptq", 4, {}, False),
    ],
)
def test_a_zero_point_of_zero_is_read_as_its_writer_meant(name, bits, writer, borrows, tmp_path):
    quantise = partial(writers.gptq, bits=bits, borrows=borrows)
    reference = write(with_zero_points_of_zero(), tmp_path, name, others={"_proj": quantise})
    configure(tmp_path, name, bits=bits, **writer)
    model = assert_loads_as(tmp_path, reference)
    assert torch.equal(model.get_submodule(UP).weight, reference.get_submodule(UP).weight)


def test_zero_points_that_autogptq_overwrote_are_reported(tmp_path):
    reference = write(with_zero_points_of_zero(range(3, 8)), tmp_path)
    assert (load_file(tmp_path / "model.safetensors")[f"{UP}.qzeros"][:, 0] >> 12 == -1).all()
    with pytest.warns(UserWarning, match=rf"model\.safetensors: {UP}.qzeros seems to have lost zero points"):
        assert_loads_as(tmp_path, reference)


def test_asymmetric_3_bit_zero_points_need_a_release_that_is_known(tmp_path):
    reference = write(small("llama"), tmp_path, others={"_proj": partial(writers.gptq, bits=3)})
    configure(tmp_path, bits=3, sym=False, meta={"quantizer": ["gptqmodel:7.10.0"]})
    assert_loads_as(tmp_path, reference)
    configure(tmp_path, bits=3, sym=False, meta={"quantizer": ["gptqmodel:2.2.0"]})
    with pytest.raises(mma.MmaError, match=r"config\.json: a GPTQModel before 7\.7"):
        mma.load_quantised(tmp_path)


def test_an_older_gptqmodels_3_bit_zero_points_are_refused(tmp_path):
    reference = write(small("llama"), tmp_path, others={"_proj": partial(writers.gptq, bits=3, symmetric=True)})
    configure(tmp_path, bits=3, sym=True, **GPTQMODEL)
    assert_loads_as(tmp_path, reference)
    zeros = writers.bit_stream(torch.full((2, 160), 4), 3)
    zeros -= torch.tensor([0x24924924, 0x92492492, 0x49249249]).int().repeat(5)
    edit_tensors(tmp_path, {f"{UP}.qzeros": zeros})
    with pytest.raises(mma.MmaError, match=f"{UP}.qzeros has an older GPTQModel's own spelling"):
        mma.load_quantised(tmp_path)


@pytest.mark.parametrize("key", ["checkpoint_format", "format"])
def test_only_the_file_beside_the_config_may_know_the_zero_points_spelling(key, tmp_path):
    reference = write(small("llama"), tmp_path, "gptq-v2")
    (tmp_path / "quantize_config.json").write_text(json.dumps(gptq_config(**{key: "gptq_v2"})))
    for silent in {}, {"checkpoint_format": None, "format": None, "group_size": None}:
        configure(tmp_path, **silent)
        assert_loads_as(tmp_path, reference)
    for other in "checkpoint_format", "format":
        configure(tmp_path, **{other: "gptq"})
        with pytest.raises(mma.MmaError, match=r"config.json has the checkpoint_format 'gptq', but .*quantize_config"):
            mma.load_quantised(tmp_path)


@pytest.mark.parametrize(
    ("block", "settings"), [((128, 128), {"fmt": "float8_e4m3fn"}), ((-1, -1), {}), ((1, -1), {"fmt": "e4m3fn"})]
)
def test_the_scales_of_fp8_settle_its_blocks(block, settings, tmp_path):
    quantise = partial(writers.in_bytes, block=block, name="weight_scale_inv")
    reference = write(small("llama"), tmp_path, "fp8", others={"_proj": quantise})
    edit_json(tmp_path / "config.json", quantization_config={"quant_method": "fp8"} | settings)
    assert_loads_as(tmp_path, reference)


def test_bitsandbytes_that_names_only_its_method_in_a_file_of_any_name(tmp_path):
    reference = write(small("llama"), tmp_path, "nf4-nested")
    edit_json(tmp_path / "config.json", quantization_config={"quant_method": "bitsandbytes"})
    (tmp_path / "model.safetensors").rename(tmp_path / "4bit.safetensors")
    (tmp_path / "adapter_model.safetensors").touch()
    assert_loads_as(tmp_path, reference)
    (tmp_path / "8bit.safetensors").touch()
    with pytest.raises(mma.MmaError, match=r"has neither model\.safetensors nor"):
        mma.load_quantised(tmp_path)


def test_a_damaged_wide_expert_is_named(tmp_path):
    assert_loads_as(tmp_path, write(small("mixtral"), tmp_path, layers=r"_proj\.weight"), 4)
    edit_tensors(tmp_path, {f"{EXPERT}.w1.weight": torch.zeros(3, 64)})
    with pytest.raises(mma.MmaError, match=rf"model\.safetensors: {EXPERT}.w1.weight has the shape \[3, 64\]"):
        mma.load_quantised(tmp_path)
    edit_tensors(tmp_path, {key: None for key in load_file(tmp_path / "model.safetensors") if ".w3." in key})
    with pytest.raises(mma.MmaError, match=r"model\.safetensors: A part of .*gate_up_proj is missing"):
        mma.load_quantised(tmp_path)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"hidden_act": "foo"}, "foo"),
        ({"rope_parameters": {"rope_type": "foo", "rope_theta": 1e4}}, "foo"),
        ({"pad_token_id": 10**6}, "(?i:padding_idx)"),
        ({"dtype": "int8"}, "int8"),
        ({"num_key_value_heads": 0}, "zero"),
    ],
)
def test_a_config_that_builds_no_model_is_named(changes, cause, tmp_path):
    write(small("llama"), tmp_path)
    edit_json(tmp_path / "config.json", **changes)
    for device in None, "meta":
        with pytest.raises(mma.MmaError, match=rf"config\.json.*{cause}"):
            mma.load_quantised(tmp_path, device=device)


def test_a_device_that_is_a_device_map_is_refused(tmp_path):
    with pytest.raises(mma.MmaError, match="give device_map='auto'"):
        mma.load_quantised(tmp_path, device="auto")


@pytest.mark.parametrize(("name", "version"), [("transformers", "5.9.0"), ("safetensors", "0.7.0")])
def test_an_old_library_is_refused(name, version, tmp_path, monkeypatch):
    monkeypatch.setattr(f"{name}.__version__", version)
    with pytest.raises(mma.MmaError, match=f"needs {name} .* or later, and this is {version}"):
        mma.load_quantised(tmp_path)
