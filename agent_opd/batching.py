"""Which turns meet in one pass through the model. None of this changes a gradient."""

from __future__ import annotations

from collections.abc import Container, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from agent_opd import parallel

if TYPE_CHECKING:
    from agent_opd.settings import Settings
    from common import Credits, Policy, Turn


@dataclass
class MicroBatch:
    turns: list[Turn]  # what one forward pass holds
    token_count: int  # reply tokens of the whole mini-batch: the divisor of every token mean
    probe: bool  # for the logs only: gradients' sizes are compared on one micro-batch per update
    idle_count: int = 0  # for the logs only: those of `token_count` that no pass reads


def idle_turns(credits: Credits, settings: Settings) -> set[Turn]:
    """Those that add nothing to the gradient: no advantage, teacher, weight, KL or entropy term."""
    if settings.kl_coef or settings.entropy_coef:
        return set()
    untaught = (t for t, c in credits.items() if c.teacher_logprobs is None and not c.weight)
    return {turn for turn in untaught if not credits[turn].advantages.any()}


def micro_batches(
    turns: list[Turn], idle: Container[Turn], size: int, with_probe: bool
) -> list[MicroBatch]:
    """With several processes, this one's share."""
    active = [turn for turn in turns if turn not in idle] or turns[:1]  # AdamW steps even on zeros
    total, read = (sum(len(turn.reply_ids) for turn in some) for some in (turns, active))
    parts = split_by_prefix(active, size)
    if with_probe and parts:  # a random part goes first, to the process that writes the logs
        parts.insert(0, parts.pop(int(torch.randint(len(parts), ()))))
    return parallel.share(
        [MicroBatch(x, total, with_probe and x is parts[0], total - read) for x in parts]
    )


def score(policy: Policy, turns: list[Turn]) -> list[Tensor]:
    """Each turn's log-probabilities, a micro-batch at a time."""
    scored: dict[Turn, Tensor] = {}
    for part in split_by_prefix(turns, policy.settings.micro_batch):
        logprobs = policy.forward(part).logprobs.cpu().split([len(t.reply_ids) for t in part])
        scored.update(zip(part, map(torch.clone, logprobs), strict=True))
    return [scored[turn] for turn in turns]


def split_by_prefix(turns: Sequence[Turn], size: int) -> list[list[Turn]]:
    """Sorted, turns that begin alike meet in one pass, and share that work."""
    ordered = sorted(turns, key=lambda turn: (turn.prompt.ids, turn.reply_ids))
    return [ordered[start : start + size] for start in range(0, len(ordered), size)]


def split_by_length(turns: Sequence[Turn], size: int) -> list[list[Turn]]:
    """Parts of `size` turns of similar length."""
    ordered = sorted(turns, key=lambda turn: (len(turn.prompt.ids), turn.prompt.ids))
    return [ordered[start : start + size] for start in range(0, len(ordered), size)]
