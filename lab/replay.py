"""What a turn did for its episode: go back to it, act otherwise, and let the policy play on."""

import statistics
from collections import defaultdict
from dataclasses import replace

from tqdm import trange

import common
from common import Episode, Policy, Turn
from envs import Env, Observation
from stepping import Worlds
from worlds import InputError

_TRIES = 8  # samples in which to find another action, before a branch is dropped

Point = tuple[Episode, int]  # a turn of an episode, by its index


def causal_effects(
    policy: Policy, env: Env, points: list[Point], branches: int
) -> dict[Point, float]:
    """The episode's reward less the mean reward of the branches that act otherwise at that turn.
    It includes their luck. A turn is left out if the policy offers no other action there."""
    wanted = [point for point in points for _ in range(branches)]
    size = policy.settings.rollout_batch
    temperature, max_turns = policy.settings.temperature, policy.settings.max_turns
    rewards = defaultdict(list)
    for start in trange(0, len(wanted), size, desc="replaying", leave=False, disable=None):
        origins = {
            Episode(episode.task, episode.group, episode.turns[:index]): (episode, index)
            for episode, index in wanted[start : start + size]
        }
        recorded = {branch: episode.turns[index] for branch, (episode, index) in origins.items()}
        with Worlds(env, policy.settings.env_seconds) as worlds:
            _replay(worlds, recorded)
            departed = _act_otherwise(policy, worlds, recorded)
            playing = [x for x in departed if not x.is_over(max_turns)]
            seen = [branch.turns[-1].outcome for branch in playing]
            common.play_on(policy, worlds, playing, seen, temperature, max_turns)
        for branch in departed:
            rewards[origins[branch]].append(branch.reward)
    # Rounded, so that effects which are equal also tie.
    return {p: round(p[0].reward - statistics.fmean(x), 9) for p, x in rewards.items()}


def _replay(worlds: Worlds, recorded: dict[Episode, Turn]) -> None:
    """Take each branch's earlier actions again, up to the turn that it will replace."""

    def check(branch: Episode, index: int, seen: Observation) -> None:
        if seen != [*branch.turns, recorded[branch]][index].observation:
            raise InputError(
                f"the task {branch.task.id} gave another observation at turn {index + 1} for the "
                "same actions. An audit needs an environment that repeats itself."
            )

    first = worlds.reset({branch: branch.task for branch in recorded})
    for branch, seen in zip(recorded, first, strict=True):
        check(branch, 0, seen)
    for index in range(max(len(branch.turns) for branch in recorded)):
        going = [branch for branch in recorded if index < len(branch.turns)]
        outcomes = worlds.step(going, [branch.turns[index].action for branch in going])
        for branch, seen in zip(going, outcomes, strict=True):
            check(branch, index + 1, seen)


def _act_otherwise(policy: Policy, worlds: Worlds, recorded: dict[Episode, Turn]) -> list[Episode]:
    """Add to each branch a turn with another action. Returns the branches that found one."""
    found: dict[Episode, Turn] = {}
    for _ in range(_TRIES):
        if not (looking := [branch for branch in recorded if branch not in found]):
            break
        sampled = policy.sample([recorded[branch].prompt for branch in looking], temperature=1.0)
        for branch, reply_ids in zip(looking, sampled, strict=True):
            reply = policy.chat.decode(reply_ids)
            action, valid = worlds[branch].parse(reply, policy.chat.prefill)
            if action != recorded[branch].action:
                found[branch] = replace(
                    recorded[branch], reply_ids=reply_ids, reply=reply, action=action, valid=valid
                )
    outcomes = worlds.step(list(found), [turn.action for turn in found.values()])
    for (branch, turn), outcome in zip(found.items(), outcomes, strict=True):
        branch.turns.append(replace(turn, outcome=outcome))
    return list(found)
