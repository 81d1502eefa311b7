"""An answer to the tutorial's exercise: what a copy of grpo.py needs to become HGPO."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

import common
import grpo
from grpo import main  # noqa: F401  (a real copy has its own, which calls the credit below)


@dataclass(frozen=True)
class Settings(grpo.Settings):
    alpha: float = 1.0
    base_group: bool = False


def credit(batch, score, settings, state):
    turns = common.turns_of(batch)
    returns = common.turn_returns(batch, settings.gamma, settings.invalid_penalty)
    alike = defaultdict(dict)  # (k, group, the last k observations) -> turn -> return
    for episode in batch:
        seen = [turn.observation.text for turn in episode.turns]
        for end, turn in enumerate(episode.turns, 1):
            for k in range(1, min(end, settings.history + 1) + 1):
                alike[k, episode.group, *seen[end - k : end]][turn] = returns[turns.index(turn)]

    episode_level = common.group_advantages(batch, settings)
    levels = {turn: {0: episode_level[turn] * settings.base_group} for turn in turns}
    for (k, *_), members in alike.items():
        x = np.array(list(members.values()))
        for turn, value in members.items():
            levels[turn][k] = (value - x.mean()) / (x.std() + 1e-6) if np.ptp(x) else 0

    credits = {}
    for turn, of_turn in levels.items():
        weights = {k: (k + 1) ** settings.alpha for k, value in of_turn.items() if value}
        total = sum(weight * of_turn[k] for k, weight in weights.items())
        credits[turn] = common.uniform_credit(turn, total / (sum(weights.values()) + 1e-6))
    return credits, state
