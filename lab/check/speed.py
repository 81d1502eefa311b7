"""A model's speed and peak memory at a run's batch sizes, and from them the run's length."""

import math
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import psutil
import torch

from agent_opd.chat import Prompt
from agent_opd.settings import Settings
from common import Policy, Turn
from envs import Observation

DECODE_STEPS = 16  # that are timed
_MEAN_REPLY, _LONGEST_REPLY = 80, 200  # tokens of a model that reasons; the latter in a batch


def measure(policy: Policy, rows: int, length: int) -> dict[str, float]:
    """On prompts of `length` random tokens, which share nothing. It takes one optimiser step."""
    settings, seen = policy.settings, Observation("")

    def prompts(count: int) -> list[Prompt]:
        ids = torch.randint(len(policy.chat.tokenizer), (count, length))
        return [Prompt("", "", row) for row in ids.tolist()]

    def seconds(work: Callable[[], Any]) -> float:
        began = time.perf_counter()
        work()
        if policy.model.device.type == "cuda":
            torch.cuda.synchronize(policy.model.device)
        return time.perf_counter() - began

    reply = min(settings.max_new_tokens, _MEAN_REPLY)
    turns = [
        Turn(seen, prompt, prompt.ids[:reply], "", "", True, seen)
        for prompt in prompts(settings.micro_batch)
    ]
    tokens = sum(len(turn.prompt.ids) + len(turn.reply_ids) for turn in turns)
    policy.forward(turns[:1]).logprobs.mean().backward()  # not timed: a kernel's first call is slow
    training = seconds(lambda: policy.forward(turns).logprobs.mean().backward())
    policy.step()
    scoring = seconds(lambda: policy.score(turns))

    ticks: list[float] = []  # generate() waits for the device at every step
    embedding = policy.model.get_input_embeddings()
    policy.settings = replace(settings, max_new_tokens=DECODE_STEPS)
    policy.model.generation_config.min_new_tokens = DECODE_STEPS
    with embedding.register_forward_hook(lambda *_: ticks.append(time.perf_counter())):
        policy.sample(prompts(rows), 1.0)
    policy.model.generation_config.min_new_tokens = None
    steps = ticks[1 - DECODE_STEPS :]
    step = (steps[-1] - steps[0]) / (len(steps) - 1)
    return {
        "decode_step_seconds": step,
        "decoded_tokens_a_second": min(rows, policy._sampler.batch(settings)) / step,
        "scored_tokens_a_second": tokens / scoring,
        "trained_tokens_a_second": tokens / training,
    }


def hours(speed: dict[str, float], settings: Settings, rows: int, length: int, tasks: int) -> float:
    """Of GRPO, if every episode takes all its turns and no prompts share a beginning."""
    mean, longest = (min(settings.max_new_tokens, n) for n in (_MEAN_REPLY, _LONGEST_REPLY))

    def playing(episodes: int) -> float:
        decoding = math.ceil(episodes / rows) * longest * speed["decode_step_seconds"]
        return settings.max_turns * (decoding + episodes * length / speed["scored_tokens_a_second"])

    episodes = settings.tasks_per_update * settings.group_size
    scorings = bool(settings.kl_coef) + bool(settings.lora_rank and settings.dtype == "bfloat16")
    per_token = scorings / speed["scored_tokens_a_second"] + 1 / speed["trained_tokens_a_second"]
    update = playing(episodes) + episodes * settings.max_turns * (length + mean) * per_token
    evaluations = 1 + math.ceil(settings.updates / (settings.eval_every or settings.updates or 1))
    return (settings.updates * update + evaluations * playing(tasks)) / 3600


def bytes_in_use(device: torch.device, peak: bool) -> int:
    if device.type == "cuda":
        return (torch.cuda.max_memory_allocated if peak else torch.cuda.memory_allocated)(device)
    if not peak:
        return psutil.Process().memory_info().rss
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource

    unit = 1 if sys.platform == "darwin" else 1024
    return unit * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
