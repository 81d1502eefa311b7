"""What does a batch teach? Each group's GRPO gradient, and where GraphOPD's mask puts its weight.

python -m benchmarks.gradients
"""

import random
from collections import defaultdict
from dataclasses import replace

import numpy as np
import torch
import tyro

import common
import graphopd
from common import Episode, Policy
from env_loading import make_env
from loading import load_model
from settings import make_settings


def _gradient(policy: Policy, group: list[Episode]) -> torch.Tensor:
    """Of the sum of advantage · log-probability, over the group's tokens."""
    advantages = common.group_advantages(group, policy.settings)
    turns = [turn for turn in advantages if advantages[turn]] or group[0].turns[:1]
    weights = torch.tensor([advantages[turn] for turn in turns for _ in turn.reply_ids])
    gain = (weights * policy.forward(turns).logprobs).sum()
    return torch.cat([x.flatten() for x in torch.autograd.grad(gain, policy.weights)])


def _print_gradients(policy: Policy, groups: list[list[Episode]]) -> None:
    kinds = defaultdict(list)
    for group in groups:
        wins = sum(episode.won for episode in group)
        kind = "all lost" if not wins else "all won" if wins == len(group) else "mixed"
        kinds[kind].append(_gradient(policy, group))
    total = sum(x.square().sum() for each in kinds.values() for x in each)
    for kind, gradients in sorted(kinds.items()):
        share = sum(x.square().sum() for x in gradients) / total
        print(f"{kind}: {len(gradients)} groups, {share:.0%} of the summed squared gradients")
    if len(mixed := kinds["mixed"]) > 1:
        directions = torch.nn.functional.normalize(torch.stack(mixed))
        cosines = (directions @ directions.T)[~torch.eye(len(mixed), dtype=torch.bool)]
        opposed = (cosines < 0).float().mean()
        print(f"Pairs of mixed groups: mean cosine {cosines.mean():.3f}, {opposed:.0%} below 0")


def _print_masks(episodes: list[Episode], settings: graphopd.Settings) -> None:
    masks = defaultdict(list)
    for episode in episodes:
        structure = graphopd.structural_credit(episode, settings)
        mask = graphopd.mask(structure, np.zeros(len(structure)), settings)
        steps = [(turn.action, turn.outcome.text) for turn in episode.turns]
        for index, turn in enumerate(episode.turns):
            kind = "repeated" if steps[index] in steps[:index] else "new"
            kind = kind if turn.action in turn.observation.admissible else "inadmissible"
            masks[kind].append(mask[index] / mask.mean())
    means = ", ".join(
        f"{len(x)} {kind} turns {np.mean(x):.2f}" for kind, x in sorted(masks.items())
    )
    print(f"Mask over its episode's mean, with share_repeats {settings.share_repeats}: {means}")


def main(model: str = "models/alfworld-early", tasks: int = 160, seed: int = 0) -> None:
    """Play a group on each of so many generated ALFWorld training tasks. For tiny models only,
    since every group's gradient is kept."""
    settings = make_settings(graphopd.Settings, model=model)
    env, policy = make_env(settings), Policy(*load_model(settings, torch.device("cpu")), settings)
    torch.manual_seed(seed)
    batch = common.roll_out(
        policy, env, random.Random(seed).sample(env.tasks("train"), tasks), settings
    )
    print(f"{np.mean([not episode.won for episode in batch]):.0%} of the episodes are lost.")
    _print_gradients(policy, [[e for e in batch if e.group == group] for group in range(tasks)])
    for share_repeats in (False, True):
        _print_masks(batch, replace(settings, share_repeats=share_repeats))


if __name__ == "__main__":
    tyro.cli(main)
