"""Does the tiny model read privileged text? Play with the task's own text and with another's.

python -m benchmarks.teacher
"""

import copy
import random

import torch
import tyro

from common import Policy
from console import wilson_interval
from envs import AlfWorld, Task
from experiment import evaluation_subset
from lab.demonstrator import KINDS, Hints, Steps
from loading import choose_device, load_model
from settings import Settings, make_settings


def wins(policy: Policy, env: AlfWorld, hints: dict[Task, Hints], kind: str) -> int:
    settings, chat = policy.settings, policy.chat
    worlds = {task: copy.copy(env) for task in hints}
    seen = {task: [world.reset(task)] for task, world in worlds.items()}
    steps = {task: Steps() for task in hints}
    for _ in range(settings.max_turns):
        prompts = {}
        for task in (task for task in hints if not seen[task][-1].won):
            history = [
                (saw.text, did) for saw, (did, _) in zip(seen[task], steps[task], strict=False)
            ]
            now, limit = seen[task][-1], settings.max_prompt_tokens
            prompt = chat.prompt(env, task, history[-settings.history :], now, limit)
            text, _ = hints[task].text(kind, seen[task][0], steps[task], now)
            prompts[task] = chat.with_privileged(prompt, text, inside=kind == "path")
        replies = (
            policy.sample(list(prompts.values()), settings.eval_temperature) if prompts else []
        )
        for task, reply_ids in zip(prompts, replies, strict=True):
            action, _ = env.parse(chat.decode(reply_ids))
            seen[task].append(worlds[task].step(action))
            steps[task].append((action, seen[task][-1].text))
    return sum(observations[-1].won for observations in seen.values())


def main(model: str = "tiny", split: str = "test", count: int = 256, seed: int = 0) -> None:
    settings = make_settings(Settings, model=model, max_new_tokens=16, kl_coef=0, dtype="float32")
    policy = Policy(*load_model(settings, choose_device("auto")), settings)
    env, rng = AlfWorld(), random.Random(seed)
    tasks = evaluation_subset(env.tasks(split), count)
    own = {task: Hints(env, task, rng) for task in tasks}
    # Of another type, since all tasks of one type share their skills.
    other = {task: own[rng.choice([t for t in tasks if t.type != task.type])] for task in tasks}
    trials = [("no text", "", own)]
    for kind in KINDS:
        trials += [(f"{kind}, own", kind, own), (f"{kind}, another task's", kind, other)]
    for label, kind, hints in trials:
        torch.manual_seed(seed)
        won = wins(policy, env, hints, kind)
        low, high = wilson_interval(won, len(tasks))
        print(f"{label:24s}{won / len(tasks):6.1%}  ({low:.1%} to {high:.1%})", flush=True)


if __name__ == "__main__":
    tyro.cli(main)
