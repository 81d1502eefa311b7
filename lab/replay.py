"""What a turn did for its episode: go back to it, act otherwise, and let the policy play on."""

import statistics
from collections import defaultdict

from agent_opd.tools import Point, Tools
from common import Policy
from envs import Env


def causal_effects(
    policy: Policy, env: Env, points: list[Point], branches: int
) -> dict[Point, float]:
    """The episode's reward minus the mean reward of the branches that act otherwise at that turn.
    It includes their luck. A turn is left out if the policy offers no other action there."""
    wanted = [point for point in points for _ in range(branches)]
    played = Tools(env, policy, policy.settings).play_from(wanted, otherwise=True)
    rewards = defaultdict(list)
    for point, branch in zip(wanted, played, strict=True):
        if branch:
            rewards[point].append(branch.reward)
    # Rounded, so that effects which are equal also tie.
    return {p: round(p[0].reward - statistics.fmean(x), 9) for p, x in rewards.items()}
