"""The steps of each kind of Transformers model: their inputs, labels and mode, and what `--layers` leaves of them."""

import pytest
import torch

from tests.models.zoo import small, transformers
from tests.support import AMD, GPU
from torch_mma_backend.errors import MmaError
from torch_mma_backend.runtime.precision import Precision
from torch_mma_backend.targets import lookup
from torch_mma_backend.tools.cli import commands, main
from torch_mma_backend.tools.cli.arguments import make_parser
from torch_mma_backend.tools.workloads.shortening import keep_first_layers
from torch_mma_backend.tools.workloads.steps import Job, step_of

pytestmark = [pytest.mark.skipif(bool(GPU), reason="it stands in for a GPU"), pytest.mark.compilers(machine_code=False)]

_TOWER = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_hidden_layers": 1}
_IMAGES = _TOWER | {"image_size": 16, "patch_size": 8}
_TOWERS = {"text_config": _TOWER, "vision_config": _IMAGES}
_WHISPER = {"d_model": 48, "encoder_layers": 3, "decoder_layers": 2, "max_source_positions": 8}
_TRAIN = Job("train", 2, 6)


def made(name, device="cpu", **sizes):
    kind = getattr(transformers, name)
    with torch.device(device):
        return kind(kind.config_class(**sizes)).eval()


@pytest.mark.parametrize(("dtype", "autocast"), [(torch.float16, None), (torch.float32, torch.bfloat16)])
def test_experts_that_are_not_bfloat16_fill_a_cache_on_the_meta_device(dtype, autocast):
    step, _ = step_of(small("qwen3_moe", dtype).to("meta"), None, Job("decode", 2, 5, autocast), "meta")
    assert step.kwargs["attention_mask"].shape == (2, 1, 1, 6)


def test_with_real_weights_loss_only_applies_and_nothing_is_random():
    model = small("gpt2", resid_pdrop=0.5, attn_pdrop=0.5)
    step, subject = step_of(model, None, Job("train", 2, 6, loss_only=True), "cpu")
    first, second = step(), step()
    assert [name for name in first if name.startswith("output")] == ["output['loss']"]
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert "only its loss, by mma.loss_only" in subject.details
    assert "dropout is off" in subject.details


def test_with_real_weights_layers_stay_in_training_mode():
    model = small("llama", attention_dropout=0.5)
    step, _ = step_of(model, None, _TRAIN, "cpu")
    assert model.model.layers[0].training, "checkpointing depends on it"
    torch.testing.assert_close(step(), step(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("name", "sizes", "has_mask"),
    [
        ("BertForSequenceClassification", _TOWER, True),
        ("BertForSequenceClassification", _TOWER | {"num_labels": 1}, True),
        ("BertForTokenClassification", _TOWER, True),
        ("BertForQuestionAnswering", _TOWER, True),
        ("ViTForImageClassification", _IMAGES, False),
        ("WhisperForConditionalGeneration", _WHISPER, False),
        ("CLIPModel", _TOWERS, True),
        ("SiglipModel", _TOWERS, True),
    ],
)
def test_a_training_step_has_a_loss_and_says_if_it_has_a_mask(name, sizes, has_mask):
    step, subject = step_of(made(name, **sizes), None, _TRAIN, "cpu")
    assert step()["output['loss']"].isfinite()
    assert "As under Trainer" in subject.details
    assert ("it has a mask" in subject.details) == ("attention_mask" in step.kwargs) == has_mask


def test_a_model_with_no_loss_says_so_and_refuses_loss_only():
    model = made("BertModel", "meta", **_TOWER)
    assert "with no loss" in step_of(model, None, _TRAIN, "meta")[1].details
    with pytest.raises(MmaError, match="--loss-only needs a step with labels"):
        step_of(model, None, Job("train", 2, 6, loss_only=True), "meta")


def test_two_towers_get_their_inputs_or_a_refusal():
    step, _ = step_of(made("CLIPModel", **_TOWERS), None, Job("prefill", 3, 6), "cpu")
    assert step()["output['logits_per_image']"].shape == (3, 3)
    with pytest.raises(MmaError, match="can't make up the second tower's inputs for Siglip2Model"):
        step_of(made("Siglip2Model", "meta", text_config=_TOWER, vision_config=_TOWER), None, _TRAIN, "meta")


def test_a_decode_step_needs_a_position_for_its_new_token():
    model = small("gpt2", n_positions=8)
    step_of(model, None, Job("decode", 1, 7), "cpu")
    with pytest.raises(MmaError, match="at most 8 tokens with the new one, so --length can be 7 at most"):
        step_of(model, None, Job("decode", 1, 8), "cpu")


def test_a_prefill_says_that_generate_does_not_compile_it():
    _, subject = step_of(small("llama"), None, Job("prefill", 1, 6), "cpu")
    assert "eagerly unless model.forward is compiled" in subject.details


@pytest.mark.parametrize(
    ("flags", "target", "tf32"),
    [
        ("--step train --dtype float32", "sm_80", True),
        ("--step train --autocast", "sm_90", True),
        ("--step train --autocast float16", "sm_90", False),
        ("--step train --dtype float32", AMD, False),
        ("--step forward --dtype float32", "sm_90", False),
    ],
)
def test_tf32_is_on_where_trainer_turns_it_on(flags, target, tf32, tmp_path):
    small("llama").config.save_pretrained(tmp_path)
    args = make_parser().parse_args(["explain", str(tmp_path), *flags.split()])
    with commands._loaded_step(args, "meta", lookup(target)) as (_, subject):
        assert Precision.current().tf32 == ("It uses tf32" in subject.details) == tf32
    assert not Precision.current().tf32


@pytest.mark.slow
@pytest.mark.full
def test_run_applies_loss_only_and_tf32(tmp_path, capsys):
    small("llama").save_pretrained(tmp_path)
    flags = "--step train --loss-only --dtype float32 --target sm_80 --brief"
    assert main(["run", str(tmp_path), *flags.split()]) == 0
    out = " ".join(capsys.readouterr().out.split())
    assert "['logits']" not in out
    assert "tf32" in out.partition("Matrix instructions in the assembly")[2]


@pytest.mark.parametrize(
    ("build", "words"),
    [
        (lambda: small("llama", num_hidden_layers=3), "It keeps only 1 of its 3 layers"),
        (lambda: small("t5", num_layers=2), "1 of the 2 in encoder.block and 1 of the 2 in decoder.block"),
        (
            lambda: made("WhisperForConditionalGeneration", **_WHISPER),
            "1 of the 3 in model.encoder.layers and 1 of the 2 in model.decoder.layers",
        ),
        (
            lambda: made("CLIPModel", text_config=_TOWER, vision_config=_IMAGES | {"num_hidden_layers": 2}),
            "only 1 of the 2 in vision_model.encoder.layers",
        ),
    ],
    ids=["llama", "t5", "whisper", "clip"],
)
def test_layers_cuts_each_outermost_stack(build, words):
    model = build()
    assert keep_first_layers(model, 1).endswith(words)
    step_of(model, None, Job("forward", 1, 6), "cpu")[0]()
    assert type(model)(model.config).state_dict().keys() == model.state_dict().keys()
    assert keep_first_layers(model, 1) == ""


@pytest.mark.parametrize(
    ("name", "sizes", "least"),
    [
        ("Qwen3NextForCausalLM", {"num_hidden_layers": 5, "num_experts": 16}, 4),
        ("Lfm2ForCausalLM", {"num_hidden_layers": 4, "full_attn_idxs": [2]}, 3),
    ],
)
def test_layers_names_the_least_that_leaves_an_attention_layer(name, sizes, least):
    model = made(name, "meta", **sizes)
    with pytest.raises(MmaError, match=f"The least that works is --layers {least}"):
        keep_first_layers(model, least - 1)
    keep_first_layers(model, least)
    step_of(model, None, Job("decode", 1, 4), "meta")


def test_layers_refuses_stages():
    with pytest.raises(MmaError, match=r"stages of different widths\. It needs all 4"):
        keep_first_layers(made("SwinForImageClassification", "meta"), 2)
