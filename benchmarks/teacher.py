"""Does the tiny model read privileged text? Play with the task's own text and with another's.

python -m benchmarks.teacher
"""

import copy
import random

import torch
import tyro

from common import Policy
from console import wilson_interval
from envs import Task
from experiment import evaluation_subset
from lab.demonstrations import KINDS, Demonstrator
from loading import choose_device, load_model
from settings import Settings, make_settings


def wins(
    policy: Policy, source: Demonstrator, about: dict[Task, Task], kind: str, seed: int
) -> int:
    """Play each task with privileged text of this kind, about the task that it is mapped to."""
    settings, chat, env, rng = policy.settings, policy.chat, source.env, random.Random(seed)
    peers = {task: source.peer(task, rng) for task in about}
    plays = [source.start(task, copy.copy(env)) for task in about]
    torch.manual_seed(seed)
    while playing := [play for play in plays if not source.is_over(play)]:
        prompts = []
        for play in playing:
            history, limit = source.history(play), settings.max_prompt_tokens
            prompt = chat.prompt(env, play.task, history, play.seen[-1], limit)
            text, _ = source.privileged(kind, about[play.task], peers[about[play.task]], play)
            prompts.append(chat.with_privileged(prompt, text, inside=kind == "path"))
        replies = policy.sample(prompts, settings.eval_temperature)
        for play, reply_ids in zip(playing, replies, strict=True):
            play.step(env.parse(chat.decode(reply_ids))[0])
    return sum(play.seen[-1].won for play in plays)


def main(model: str = "tiny", split: str = "test", count: int = 256, seed: int = 0) -> None:
    settings = make_settings(Settings, model=model, max_new_tokens=16, kl_coef=0, dtype="float32")
    policy = Policy(*load_model(settings, choose_device("auto")), settings)
    source, rng = Demonstrator(settings), random.Random(seed)
    tasks = evaluation_subset(source.env.tasks(split), count)
    own = {task: task for task in tasks}
    # Of another type, since all tasks of one type share their skills.
    other = {task: rng.choice([t for t in tasks if t.type != task.type]) for task in tasks}
    trials = [("no text", "", own)]
    for kind in KINDS:
        trials += [(f"{kind}, own", kind, own), (f"{kind}, another task's", kind, other)]
    for label, kind, about in trials:
        won = wins(policy, source, about, kind, seed)
        low, high = wilson_interval(won, len(tasks))
        print(f"{label:24s}{won / len(tasks):6.1%}  ({low:.1%} to {high:.1%})", flush=True)


if __name__ == "__main__":
    tyro.cli(main)
