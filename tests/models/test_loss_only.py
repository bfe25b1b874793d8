"""`mma.loss_only`: no logits leave a training step, and all else about the model stays."""

import copy
import inspect
import os
import pickle
from unittest import mock

import pytest
import torch
from torch import nn

import torch_mma_backend as mma
from tests.support import AMD, DEVICE, NVIDIA, assert_same, launches, meta, options_for, regions
from torch_mma_backend.backend import backend

transformers = pytest.importorskip("transformers", reason="this needs the `dev` extra")

SLOW = pytest.mark.slow
FULL = pytest.mark.full
WORDS = 300
SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2, "num_key_value_heads": 2}


def small(kind="llama", **changes):
    torch.manual_seed(0)
    settings = {**SIZES, "num_hidden_layers": 1, "vocab_size": WORDS, "use_cache": False, **changes}
    return transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(kind, **settings)).train()


def with_lora(model):
    peft = pytest.importorskip("peft", reason="this needs the `dev` extra")
    config = peft.LoraConfig(
        r=4, target_modules=["q_proj", "down_proj"], task_type="CAUSAL_LM", init_lora_weights=False
    )
    return peft.get_peft_model(model, config)


@pytest.fixture
def tokens():
    return torch.randint(WORDS, (2, 8))


def has_logits(gm):
    return any(node.meta["example_value"].shape[-1:] == (WORDS,) for node in gm.graph.output_node().all_input_nodes)


def test_only_a_training_call_with_labels_loses_its_logits(tokens):
    plain = small()
    model = small()
    assert mma.loss_only(model) is model
    want = plain(tokens, labels=tokens)
    position = list(inspect.signature(model.forward).parameters).index("labels")
    for got in model(tokens, labels=tokens), model(tokens, *[None] * (position - 1), tokens):
        assert type(got) is type(want)
        assert got.logits is None
        assert_same(dict(got), {"loss": want.loss}, exact=True)
    assert_same(model(tokens, labels=tokens, return_dict=False), (want.loss,), exact=True)
    assert_same(model(tokens, labels=None).logits, want.logits, exact=True)
    assert_same(plain(tokens, labels=tokens).logits, want.logits, exact=True)
    assert torch.equal(*(side.generate(tokens, max_new_tokens=2) for side in (model, plain)))
    assert_same(model.eval()(tokens, labels=tokens), want, exact=True)


def test_a_mixture_of_experts_keeps_its_auxiliary_loss(tokens):
    model = small("mixtral", num_local_experts=4, output_router_logits=True)
    want = {name: value for name, value in model(tokens, labels=tokens).items() if name != "logits"}
    got = mma.loss_only(model)(tokens, labels=tokens)
    assert list(got) == list(want) == ["loss", "aux_loss", "router_logits"]
    assert_same(dict(got), want, exact=True)
    assert_same(model(tokens, labels=tokens, return_dict=False), tuple(want.values()), exact=True)


def test_it_looks_and_saves_as_before_and_a_second_call_changes_nothing(tmp_path):
    plain = small()
    model = mma.loss_only(small())
    first = type(model)
    assert type(mma.loss_only(model)) is first
    assert repr(model) == repr(plain)
    assert inspect.signature(model.forward) == inspect.signature(plain.forward)
    saved = []
    for i, side in enumerate([model, plain]):
        side.save_pretrained(tmp_path / str(i))
        saved.append({file.name: file.read_bytes() for file in (tmp_path / str(i)).iterdir()})
    assert saved[0] == saved[1]


def replicated(model):
    """As `DataParallel` makes a model for each GPU."""
    replica = model._replicate_for_data_parallel()
    replica.lm_head = copy.deepcopy(model.lm_head)
    return replica


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model)), replicated])
def test_a_copy_uses_its_own_weights(duplicate, tokens):
    model = mma.loss_only(small())
    before = model(tokens, labels=tokens).loss
    other = duplicate(model)
    nn.init.zeros_(other.lm_head.weight)
    assert_same(dict(other(tokens, labels=tokens)), {"loss": torch.tensor(WORDS).log()})
    assert model(tokens, labels=tokens).loss == before


@pytest.mark.parametrize("wrap", [nn.DataParallel, torch.compile, pytest.param(with_lora, marks=SLOW)])
def test_it_reaches_the_model_inside_a_wrapper(wrap, tokens):
    model = small()
    wrapped = wrap(model)
    assert mma.loss_only(wrapped) is wrapped
    tokens = tokens.to(model.device)
    assert list(model(tokens, labels=tokens)) == ["loss"]


@SLOW
def test_it_works_above_accelerates_hooks(tokens):
    hooks = pytest.importorskip("accelerate.hooks", reason="this needs the `dev` extra")
    model = hooks.add_hook_to_module(small(), hooks.ModelHook())
    signature = inspect.signature(model.forward)
    want = model(tokens, labels=tokens)
    other = copy.deepcopy(mma.loss_only(model))
    nn.init.zeros_(model.lm_head.weight)
    assert inspect.signature(other.forward) == signature
    assert_same(dict(other(tokens, labels=tokens)), {"loss": want.loss}, exact=True)
    assert_same(other(tokens, labels=tokens, return_dict=False), (want.loss,), exact=True)
    assert_same(other.eval()(tokens, labels=tokens), want, exact=True)


@pytest.mark.parametrize(("model", "words"), [(nn.Linear(2, 2), "Linear takes no labels"), ("gpt2", "given a str")])
def test_what_computes_no_loss_is_refused(model, words):
    with pytest.raises(mma.MmaError, match=words):
        mma.loss_only(model)


@SLOW
@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_after_a_graph_break_no_graph_returns_the_logits(kind, tokens):
    model = small(kind)
    model.base_model.eval()  # no dropout
    model.base_model.forward = torch.compiler.disable(model.base_model.forward)
    graphs = []
    run = torch.compile(model, backend=lambda gm, inputs: graphs.append(gm) or gm)
    want = run(tokens, labels=tokens).loss
    assert any(map(has_logits, graphs))
    graphs.clear()
    mma.loss_only(model)
    assert_same(dict(run(tokens, labels=tokens)), {"loss": want}, exact=True)
    assert [has_logits(gm) for gm in graphs] == [False]


def trained(model, folder, **settings):
    """Two steps of two batches each, with unequal numbers of labels. Returns each weight's change, and the trainer."""
    torch.manual_seed(1)
    rows = torch.randint(WORDS, (8, 12))
    data = [
        {"input_ids": row, "labels": row.masked_fill(torch.arange(12) < i, -100), "unused": "text"}
        for i, row in enumerate(rows)
    ]
    before = {name: weight.detach().clone() for name, weight in model.named_parameters() if weight.requires_grad}
    settings |= {"max_steps": 2, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
    settings |= {"optim": "sgd", "learning_rate": 0.1, "max_grad_norm": 0, "use_cpu": DEVICE == "cpu", "tf32": False}
    with mock.patch.dict(os.environ):  # Trainer leaves its choice of compiler there
        trainer = transformers.Trainer(model, transformers.TrainingArguments(folder, **settings), train_dataset=data)
        trainer.train()
    return {name: model.get_parameter(name).detach().cpu() - weight for name, weight in before.items()}, trainer


@SLOW
@pytest.mark.numeric
@pytest.mark.compilers(machine_code=False, loops="aten")
@pytest.mark.parametrize(
    ("make", "settings", "tolerance"),
    [
        pytest.param(small, {}, 1e-3, id="whole"),
        pytest.param(lambda: with_lora(small()), {"gradient_checkpointing": True}, 1e-3, id="lora", marks=FULL),
        pytest.param(small, {"bf16": True}, 3e-2, id="autocast", marks=FULL),
    ],
)
def test_two_steps_of_trainer_give_the_same_weights(make, settings, tolerance, tmp_path):
    want, _ = trained(make(), tmp_path, **settings)
    with mock.patch.object(backend, "compile", wraps=backend.compile) as spy, launches() as kernels:
        returns_logits = []
        spy.side_effect = lambda gm, *args, **kwargs: returns_logits.append(has_logits(gm)) or mock.DEFAULT
        with mma.enable(options_for(AMD)):
            got, trainer = trained(mma.loss_only(make()), tmp_path, torch_compile=True, **settings)
    assert returns_logits
    assert not any(returns_logits)
    heads = [kernel for kernel in regions(kernels) if kernel.context.region.n == WORDS]
    assert len(heads) == 4
    for name, change in want.items():
        assert (got[name] - change).abs().max() < tolerance * change.abs().max(), name
    with torch.compiler.set_stance("force_eager"):
        found = trainer.predict(trainer.train_dataset)
    assert found.predictions.shape == (8, 12, WORDS)


@SLOW
def test_label_smoothing_still_gets_its_logits(tmp_path):
    want, _ = trained(small(), tmp_path, label_smoothing_factor=0.1)
    got, _ = trained(mma.loss_only(small()), tmp_path, label_smoothing_factor=0.1)
    assert_same(got, want, exact=True)


@SLOW
def test_lora_on_a_quantised_model_trains_as_without_it(tmp_path):
    from tests.models.checkpoints.writers import write

    write(small(intermediate_size=64), tmp_path / "gptq")

    def adapted():
        torch.manual_seed(0)
        return with_lora(mma.load_quantised(tmp_path / "gptq"))

    want, _ = trained(adapted(), tmp_path)
    got, _ = trained(mma.loss_only(adapted()), tmp_path)
    assert_same(got, want, exact=True)


@SLOW
@FULL
def test_a_long_sequence_peaks_under_half_of_its_logits():
    sizes = {"hidden_size": 512, "intermediate_size": 1024, "num_attention_heads": 8, "num_key_value_heads": 8}
    with torch.device("meta"):
        model = mma.loss_only(small(vocab_size=150_000, **sizes).bfloat16())
    tokens = meta(8, 4096, dtype=torch.int64)
    found = mma.compare(model, input_ids=tokens, labels=tokens, target=NVIDIA, backward=True)
    assert found.mma.peak_bytes < 32768 * 150_000 < found.inductor.peak_bytes / 2
