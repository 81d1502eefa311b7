"""Build a tiny model from nothing, by imitating a scripted player on training tasks."""

import random
import re
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import torch
import transformers
from tqdm import trange
from transformers import Qwen3Config, Qwen3ForCausalLM

from chat import Chat
from common import Policy, Turn, split_by_length
from envs import Env
from lab.demonstrations import Demonstrator, Example
from lab.files import make_folder
from lab.muon import Muon
from lab.tokenizer import any_of, build_tokenizer
from runfolder import require_empty
from settings import TINY_MARK, Settings, make_settings
from worlds import InputError, user_path

STEPS = {"alfworld": 3000, "webshop": 1500, "searchqa": 2000, "python": 1500}
_OWN_STEPS = 1200
_TURNS_PER_STEP = 32
_SHAPE: dict[str, Any] = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2}
_SHAPE |= {"num_attention_heads": 8, "num_key_value_heads": 8, "head_dim": 16}


def warmstart(
    env: str = "alfworld", out: str = "", steps: int | None = None, seed: int = 0
) -> None:
    """Make a tiny model. Train from it with --model OUT.

    Args:
        env: a built-in environment, or your own as FILE.py:Class, which needs reference paths.
        out: a new folder for the model; by default runs/tiny-ENV.
        steps: optimiser steps, of 32 turns each; by default as for the shipped model, or 1200.
        seed: of the weights and the demonstrations.
    """
    settings = make_settings(Settings, env=env)
    folder = user_path(out or f"runs/tiny-{env.rpartition(':')[2]}")
    steps = STEPS.get(env, _OWN_STEPS) if steps is None else steps
    if steps < 1 or seed < 0:
        raise InputError("--steps must be above 0, and --seed not negative.")
    require_empty(folder)
    demonstrator = Demonstrator(settings)
    stream = shuffled(demonstrator.examples(random.Random(seed)), random.Random(seed))
    sample = list(islice(stream, 20_000 if env in STEPS else 5000))
    make_folder(folder)

    varying = demonstrator.varying or _varying_words(sample)
    model, tokenizer = new_model(demonstrator.env, sample, varying, seed)
    policy = imitate(model, tokenizer, demonstrator.env, stream, steps, muon=False)
    save(policy, folder)
    longest = 1 + max(len(policy.chat.encode(example.reply)) for example in sample)
    room = f" --max-new-tokens {longest}" if longest > settings.max_new_tokens else ""
    print(f"Train it with: python -m graphopd --env {env} --model {folder}{room}")


def imitate(
    model: Any, tokenizer: Any, world: Env, stream: Iterator[Example], steps: int, muon: bool
) -> Policy:
    """Raise the probability of the demonstrated replies."""
    policy = Policy(model, tokenizer, make_settings(Settings, learning_rate=2e-3, kl_coef=0))
    schedule = transformers.get_linear_schedule_with_warmup(policy.optimizer, steps // 20, steps)
    print(f"Imitating for {steps} steps.", flush=True)
    matrices = Muon(model.get_decoder().layers.parameters() if muon else [])
    for step in (bar := trange(steps, disable=None)):
        turns = [_turn(world, policy.chat, x) for x in islice(stream, _TURNS_PER_STEP)]
        token_count, loss = sum(len(turn.reply_ids) for turn in turns), 0.0
        for part in split_by_length(turns, _TURNS_PER_STEP // 2):
            share = -policy.forward(part).logprobs.sum() / token_count
            share.backward()
            loss += share.item()
        matrices.step(rate=5 * float(schedule.get_last_lr()[0]))
        policy.step()
        schedule.step()
        if (step + 1) % 500 == 0:
            bar.write(f"step {step + 1}: loss {loss:.3f}")
    return policy


def save(policy: Policy, folder: Path) -> None:
    transformers.logging.disable_progress_bar()
    policy.model.generation_config = policy.own_generation_config
    policy.model.to(torch.bfloat16)  # half the file; training widens it again
    policy.model.save_pretrained(folder)
    policy.chat.tokenizer.save_pretrained(folder)
    print(f"Saved {policy.model.num_parameters():,} parameters in {folder}")


def shuffled(stream: Iterator[Example], rng: random.Random) -> Iterator[Example]:
    """So that a step's turns come from many episodes."""
    while pool := list(islice(stream, 4096)):
        yield from rng.sample(pool, len(pool))


def _varying_words(sample: list[Example]) -> str:
    """For a user's environment: the commonest words of its tasks, observations and actions."""
    texts = (text for x in sample for text in (x.task.text, x.now.text, x.reply, *x.now.admissible))
    counts = Counter(word for text in texts for word in re.findall(r"\w+", text))
    words = rf" ?\b(?:{any_of(word for word, _ in counts.most_common(2000))})\b"
    # A short list of actions is a token per line, or its words would drown those of the task.
    few_actions = len({action for x in sample for action in x.now.admissible}) <= 200
    return rf"\n- [^\n]*|{words}" if few_actions else words


def new_model(
    world: Env, sample: list[Example], varying: str, seed: int, **shape: Any
) -> tuple[Any, Any]:
    """Random weights, and a tokenizer for texts like the sample's."""
    tokenizer = build_tokenizer([text for x in sample for text in _texts(world, x)], varying)
    torch.manual_seed(seed)
    config = Qwen3Config(
        vocab_size=len(tokenizer),
        tie_word_embeddings=True,
        eos_token_id=tokenizer.eos_token_id,
        **_SHAPE | shape,
    )
    config.update({TINY_MARK: True})  # the presets then treat it as they do the shipped one
    return Qwen3ForCausalLM(config), tokenizer


def _texts(world: Env, example: Example) -> list[str]:
    """The stretches that the tokenizer meets between the chat template's special tokens."""
    situation = world.describe(example.task, example.history, example.now)
    inside = f"{example.privileged}\n" if example.inside else ""
    before = "" if example.inside else f"{example.privileged}\n\n"
    return [before, f"user\n{situation}\n{inside}{world.instruction}", "assistant\n", example.reply]


def _turn(world: Env, chat: Chat, example: Example) -> Turn:
    prompt = chat.prompt(world, example.task, example.history, example.now, limit=2048)
    prompt = chat.with_privileged(prompt, example.privileged, example.inside)
    reply_ids = chat.encode(example.reply) + chat.end_ids[:1]
    return Turn(example.now, prompt, reply_ids, example.reply, "", True, example.now)
