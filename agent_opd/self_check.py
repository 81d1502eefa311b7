"""What every run checks on its first update, with its own model, flags and device.

Neither fault would show in a loss curve. A run would only learn less, or the wrong thing.
"""

from dataclasses import replace

import torch

from agent_opd.worlds import InputError
from common import Episode, Policy, Turn, turns_of

# The mean gap per token that rounding can explain, at temperature 1. docs/running.md gives the
# gaps that we measured.
_FLOAT32_TOLERANCE = 0.01
_BFLOAT16_TOLERANCE = 0.3
_SCORED_TURNS = 32
_PROBE_TOKENS = 8


def check_policy(policy: Policy, batch: list[Episode]) -> float:
    """Returns the sampling gap. The weights must not have moved since the batch was played."""
    turns = turns_of(batch)
    gap = sampling_gap(policy, turns)
    _require_rounding_only(gap, policy)
    _require_gradients(policy, min(turns, key=lambda turn: len(turn.prompt.ids)))
    return gap


def sampling_gap(policy: Policy, turns: list[Turn]) -> float:
    """The mean distance between the log-probabilities that replies were sampled with, and those
    that the training pass gives them."""
    some = turns[:: len(turns) // _SCORED_TURNS + 1]
    sampled = torch.cat([turn.logprobs for turn in some])
    scored = torch.cat(policy.score(some))
    return (scored - sampled).abs().mean().item()


def _require_rounding_only(gap: float, policy: Policy) -> None:
    tolerance = _BFLOAT16_TOLERANCE if policy.bfloat16 else _FLOAT32_TOLERANCE
    tolerance /= min(policy.settings.temperature, 1)  # a low temperature magnifies every gap
    if gap <= tolerance:  # false for NaN too
        return
    raise InputError(
        f"sampled and scored log-probabilities differ by {gap:.2g} per token, and rounding "
        f"explains at most {tolerance:.2g}. So training would not see the policy that played. "
        "Look for a change to the model, its weights or the turns between the rollout and "
        "run.check(). If you made none, try --dtype float32 or the versions in requirements.txt."
    )


def _require_gradients(policy: Policy, turn: Turn) -> None:
    missing = _weights_without_gradient(policy, turn)
    if missing:
        raise InputError(
            f"no gradient reaches {missing[0]}, so it would never train ({len(missing)} weights in "
            "all). Look for a detached tensor in the model, or a kernel without a backward pass."
        )


@torch.enable_grad()
def _weights_without_gradient(policy: Policy, turn: Turn) -> list[str]:
    """By a backward pass of its own, since a batch whose groups all tie rightly has no gradient."""
    decoder = policy.model.get_decoder()
    matrices = {name: weight for name, weight in decoder.named_parameters() if weight.dim() > 1}
    trained = {name: weight for name, weight in matrices.items() if weight.requires_grad}

    # The prompt's own beginning is an unlikely reply, so its gradient is far from 0.
    probe = replace(turn, reply_ids=turn.prompt.ids[:_PROBE_TOKENS])
    loss = policy.forward([probe]).logprobs.sum()
    if not (trained and loss.requires_grad):
        return list(trained)
    gradients = torch.autograd.grad(loss, list(trained.values()), allow_unused=True)

    # A matrix of zeros rightly gives its neighbours a gradient of 0. A new adapter's B is one.
    base_has_zeros = any(not x.any() for name, x in matrices.items() if "lora_" not in name)
    missing = []
    for name, gradient in zip(trained, gradients, strict=True):
        may_be_zero = base_has_zeros or ("lora_" in name and "lora_B" not in name)
        if gradient is None or not (may_be_zero or gradient.any()):
            missing.append(name)
    return missing
