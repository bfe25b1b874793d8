"""The gradient of a pretrained model's log-probabilities at a temperature, as reinforcement learning takes it."""

import pytest
import torch
import torch.nn.functional as F

from tests.harness.errors import distance
from tests.models.zoo import pretrained, tokenizer
from tests.programs.reductions import memory_budget
from tests.support import AMD, DEVICE, NVIDIA, compiled, launches
from torch_mma_backend.analysis.work import only_reduces

# Eager's own gradient takes minutes on a CPU that has no bf16 arithmetic.
pytestmark = [pytest.mark.numeric, pytest.mark.pretrained, pytest.mark.full, pytest.mark.compilers(loops="optimised")]
NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
SEQUENCES, LENGTH = 11, 128  # enough tokens for bands to halve the peak
# It repeats itself, so the model is unsure of some tokens and certain of others.
TEXT = (
    "On day {0}, the ferry left the harbour at dawn with {1} passengers, a crate of lemons and the morning post. "
    "The captain wrote in the log that the wind was from the west and the sea was calm. "
)


def policy_loss(hidden, head, tokens, advantages):
    logits = F.linear(hidden, head) / 0.7
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    return (logits.log_softmax(-1).gather(-1, tokens[..., None])[..., 0] * advantages).sum()


def gradients(loss, hidden, head, *rest):
    hidden, head = (tensor.detach().requires_grad_() for tensor in (hidden, head))
    return torch.autograd.grad(loss(hidden, head, *rest), (hidden, head))


@pytest.fixture(scope="module")
def rollouts():
    """The loss's arguments in bf16, eager's gradients, and those in float64."""
    text = "".join(TEXT.format(day, day * 37 % 101) for day in range(1, 40))
    ids = tokenizer(NAME)(text, return_tensors="pt").input_ids[0, : SEQUENCES * (LENGTH + 1)]
    ids = ids.view(SEQUENCES, -1).to(DEVICE)
    model = pretrained(NAME, "AutoModelForCausalLM", torch.float32)
    with torch.no_grad():
        hidden = model.model(ids[:, :-1], use_cache=False).last_hidden_state.bfloat16()
    head = model.lm_head.weight.bfloat16()
    tokens = ids[:, 1:].contiguous()
    advantages = torch.linspace(-1, 1.2, SEQUENCES, device=DEVICE)[:, None]
    of_hidden = []
    of_head = 0
    for states, *rest in zip(hidden.double(), tokens, advantages, strict=True):  # one at a time, to spare memory
        first, second = gradients(policy_loss, states, head.double(), *rest)
        of_hidden.append(first)
        of_head += second
    args = hidden, head, tokens, advantages
    return args, gradients(policy_loss, *args), (torch.stack(of_hidden), of_head)


@pytest.mark.parametrize(("target", "in_bands"), [(NVIDIA, False), (NVIDIA, True), (AMD, True)])
def test_the_gradient_is_as_close_to_float64_as_eagers(target, in_bands, rollouts):
    args, eager, exact = rollouts
    with launches() as kernels, memory_budget(0.5 if in_bands else 1.0):
        ours = gradients(compiled(policy_loss, target, coverage="auto"), *args)
    assert any(op.reduction for op in kernels[0].context.region.ops())
    assert only_reduces(kernels[0].context.region) == in_bands

    def errors(found):
        """Of the hidden states' gradient and the head's, and the largest of any one token."""
        tokens = (found[0] - exact[0]).norm(dim=-1).max() / exact[0].norm(dim=-1).square().mean().sqrt()
        return [*map(distance, found, exact), tokens.item()]

    print(f"{target}: ours {errors(ours)}, eager {errors(eager)}")
    assert all(error <= limit for error, limit in zip(errors(ours), errors(eager), strict=True))
