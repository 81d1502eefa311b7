"""Build the tiny model from nothing, by imitating the demonstrator on generated training games."""

import random
from collections.abc import Iterator
from itertools import islice
from typing import Any

import torch
import transformers
from tqdm import trange
from transformers import Qwen3Config, Qwen3ForCausalLM

from chat import Chat
from common import Policy, Turn, split_by_length
from envs import AlfWorld
from lab.demonstrator import Example, examples
from lab.tokenizer import build_tokenizer
from settings import TINY_MARK, Settings, make_settings
from worlds import InputError, user_path
from worlds.alfworld.generator import FIXTURES, FURNITURE, OBJECTS
from worlds.alfworld.room import TASK_TYPES

_TURNS_PER_STEP = 32
_WORDS = [  # what a prompt or a reply can differ in; the text between them is fixed
    *(name.lower() for name in [*OBJECTS, *FURNITURE, *FIXTURES.values(), "DeskLamp"]),
    *TASK_TYPES,
    *("hot", "absent", "here", "held", "ready", "wrong"),
    *("go to", "take", "move", "open", "close", "use"),
]


def warmstart(env: str = "alfworld", out: str = "", steps: int = 3000, seed: int = 0) -> None:
    """Rebuild the tiny model. Train from it with --model OUT.

    Args:
        env: the environment.
        out: a new folder for the model; by default runs/tiny-ENV.
        steps: optimiser steps, of 32 turns each.
        seed: of the weights and the demonstrations.
    """
    folder = user_path(out or f"runs/tiny-{env}")
    if env != "alfworld":
        raise InputError(f"--env must be alfworld, not {env}.")
    if steps < 1 or seed < 0:
        raise InputError("--steps must be above 0, and --seed not negative.")
    if folder.is_file() or any(folder.glob("*")):
        raise InputError(f"{folder} is not an empty folder. Choose another --out.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot write to {folder}: {error}. Choose another --out.") from error

    torch.manual_seed(seed)
    settings = make_settings(Settings, learning_rate=2e-3, kl_coef=0, dtype="float32")
    world = AlfWorld()
    stream = _shuffled(examples(world, settings.history, random.Random(seed)), random.Random(seed))
    texts = [text for example in islice(stream, 20_000) for text in _texts(world, example)]
    tokenizer = build_tokenizer(texts, _WORDS)
    policy = Policy(_new_model(tokenizer), tokenizer, settings)
    schedule = transformers.get_linear_schedule_with_warmup(policy.optimizer, steps // 20, steps)

    for step in (bar := trange(steps, disable=None)):
        turns = [_turn(world, policy.chat, x) for x in islice(stream, _TURNS_PER_STEP)]
        token_count, loss = sum(len(turn.reply_ids) for turn in turns), 0.0
        for part in split_by_length(turns, _TURNS_PER_STEP // 2):
            share = -policy.forward(part).logprobs.sum() / token_count
            share.backward()
            loss += share.item()
        policy.step()
        schedule.step()
        if (step + 1) % 500 == 0:
            bar.write(f"step {step + 1}: loss {loss:.3f}")

    transformers.logging.disable_progress_bar()
    policy.model.generation_config = policy.own_generation_config
    policy.model.to(torch.bfloat16).save_pretrained(
        folder
    )  # half the file; training widens it again
    tokenizer.save_pretrained(folder)
    print(f"Saved {policy.model.num_parameters():,} parameters in {folder}")


def _shuffled(stream: Iterator[Example], rng: random.Random) -> Iterator[Example]:
    """So that a step's turns come from many episodes."""
    while pool := list(islice(stream, 4096)):
        yield from rng.sample(pool, len(pool))


def _new_model(tokenizer: Any) -> Any:
    config = Qwen3Config(
        vocab_size=len(tokenizer),
        hidden_size=128,
        intermediate_size=256,
        num_hidden_layers=2,
        num_attention_heads=8,
        num_key_value_heads=8,
        head_dim=16,
        tie_word_embeddings=True,
        eos_token_id=tokenizer.eos_token_id,
    )
    config.update({TINY_MARK: True})  # the presets then treat it as they do the shipped one
    return Qwen3ForCausalLM(config)


def _texts(world: AlfWorld, example: Example) -> list[str]:
    """The stretches that the tokenizer meets between the chat template's special tokens."""
    situation = world.describe(example.task, example.history, example.now)
    inside = f"{example.privileged}\n" if example.inside else ""
    before = "" if example.inside else f"{example.privileged}\n\n"
    return [before, f"user\n{situation}\n{inside}{world.instruction}", "assistant\n", example.reply]


def _turn(world: AlfWorld, chat: Chat, example: Example) -> Turn:
    prompt = chat.prompt(world, example.task, example.history, example.now, limit=2048)
    prompt = chat.with_privileged(prompt, example.privileged, example.inside)
    reply_ids = chat.encode(example.reply) + chat.end_ids[:1]
    return Turn(example.now, prompt, reply_ids, example.reply, "", True, example.now)
