"""What bounds a GPU's rollouts, counted on a CPU: decode steps, and operations in each.

python -m benchmarks.decode --data FOLDER

Steps: the gpu preset's rollouts on ALFWorld, by an agent that takes the scripted player's action
half of the time and a random one otherwise. Its replies have log-normal lengths with a mean of 80
tokens, and a call of generate() takes as many steps as its longest. The baseline plays fixed
batches of 16 episodes, each to its end. Nothing is counted for stopping at the action.
"""

import copy
import random
import statistics
from dataclasses import replace
from typing import Any

import torch
import tyro
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM, AutoTokenizer, Qwen3Config

import common
import estimate
import loading
from chat import Prompt
from envs import AlfWorld, Task
from experiment import training_tasks
from lab._stand_in import SHAPES, shape
from settings import Settings, make_settings
from worlds.alfworld import _player

_CARDS = {"16 GB, float32": (14.5, False), "24 GB": (22, True), "40 GB": (39, True)}  # GiB free


def _policy(settings: Settings) -> common.Policy:
    """Qwen3-1.7B's layers, but narrow."""
    tokenizer = AutoTokenizer.from_pretrained(loading.TINY_MODELS / "alfworld-real")
    config = shape(Qwen3Config, 32, 32, 28, 2, 1, head_dim=16, vocab_size=len(tokenizer))
    model = loading.prepare(AutoModelForCausalLM.from_config(config), settings)
    return common.Policy(model, tokenizer, settings)


class _Scripted(AlfWorld):
    """Ignores the replies, of which only the lengths matter."""

    def reset(self, task: Task) -> Any:
        self._task, self._seen = task, [super().reset(task)]
        return self._seen[-1]

    def describe(self, task: Task, *_: Any) -> str:
        return task.text

    def step(self, action: str) -> Any:
        recent, offered = [x.text for x in self._seen[-3:]], self._seen[-1].admissible
        chosen = _player.decide(self._task, recent, offered)[1]
        self._seen.append(super().step(random.choice([chosen, random.choice(offered)])))
        return self._seen[-1]


def _steps(policy: Any, env: AlfWorld, tasks: list[Task], size: int, fixed: bool) -> int:
    settings, longest = replace(policy.settings, rollout_batch=size), []

    def sample(prompts: list[Prompt], _: float) -> list[list[int]]:
        lengths = [round(random.lognormvariate(4.28, 0.45)) for _ in prompts]
        longest.append(min(max(lengths), settings.max_new_tokens))
        return [[5]] * len(prompts)

    policy.sample = sample
    episodes = [common.Episode(task, 0) for task in tasks for _ in range(settings.group_size)]
    for start in range(0, len(episodes), size) if fixed else [0]:
        common.play(policy, env, episodes[start:][: size if fixed else None], 1.0, settings)
    return sum(longest)


def _operations_per_step(policy: common.Policy) -> float:
    class Counter(TorchDispatchMode):
        count = 0

        def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            self.count += 1
            return op(*args, **kwargs or {})

    counts = []
    for steps in (2, 6):
        policy.settings = replace(policy.settings, max_new_tokens=steps)
        policy.model.generation_config.min_new_tokens = steps
        with Counter() as counter:
            policy.sample([Prompt("", "", [5] * n) for n in (8, 9)], 1.0)
        counts.append(counter.count)
    return (counts[1] - counts[0]) / 4


def main(data: str = "generated", updates: int = 10) -> None:
    """Args:
    data: "generated", "official", or the folder that holds json_2.1.1.
    updates: whose steps are averaged.
    """
    random.seed(0)
    settings = make_settings(Settings, "gpu", dtype="bfloat16", kl_coef=0)
    policy, env = _policy(settings), _Scripted(data)
    tasks = env.tasks("train")
    batches = [training_tasks(tasks, 1 + update, settings) for update in range(updates)]
    baseline = statistics.fmean(_steps(copy.copy(policy), env, x, 16, True) for x in batches)
    print(f"fixed batches of 16: {baseline:.0f} decode steps an update")
    for card, (free, bfloat16) in _CARDS.items():  # with every prompt at its limit
        size = estimate._fitting_batch(SHAPES[settings.model], settings, bfloat16, 16, free * 2**30)
        steps = statistics.fmean(_steps(copy.copy(policy), env, x, size, False) for x in batches)
        print(f"{card}: a batch of {size}, {steps:.0f} steps, {baseline / steps:.2f} times fewer")
    with_lora, without = map(
        _operations_per_step, (policy, _policy(replace(settings, lora_rank=0)))
    )
    print(f"operations per decode step: {with_lora:.0f} with LoRA, {without:.0f} without")


if __name__ == "__main__":
    torch.set_num_threads(1)
    tyro.cli(main)
