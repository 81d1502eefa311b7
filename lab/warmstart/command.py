"""Imitation: of correct play by a chat model, or by a tiny model that is made from nothing."""

import random
import re
import shlex
import statistics
import sys
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any, Literal

import torch
import transformers
from safetensors import SafetensorError
from tqdm import trange
from transformers import Qwen3Config, Qwen3ForCausalLM

from agent_opd import console, estimate, loading, memory
from agent_opd.env_loading import family_of, make_env
from agent_opd.experiment import evaluation_subset, play_once, reseed
from agent_opd.runfolder import require_empty
from agent_opd.settings import TINY_MARK, Settings, flag, make_settings
from agent_opd.worlds import InputError, user_path
from common import Policy, Turn, turns_of
from envs import Env
from lab.files import make_folder
from lab.warmstart.demonstrations import PLAYERS, Demonstrator, Example
from lab.warmstart.lessons import Lessons
from lab.warmstart.muon import Muon
from lab.warmstart.tokenizer import any_of, build_tokenizer

STEPS = {"alfworld": 3000, "webshop": 1500, "searchqa": 2000, "python": 1500}
_OWN_STEPS = 1200
_SAMPLE = 20_000  # turns from which a tiny model's tokenizer is made
_TURNS_PER_STEP = 32
_PRETRAINED_TURNS = 4
_FIT_TURNS = 16
_SHAPE: dict[str, Any] = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2}
_SHAPE |= {"num_attention_heads": 8, "num_key_value_heads": 8, "head_dim": 16}


def warmstart(
    env: str = "alfworld",
    out: str = "",
    steps: int | None = None,
    seed: int = 0,
    model: str = "",
    data: str = "generated",
    demonstrations: int | None = None,
    episodes: str = "",
    reading: bool = True,
    flaws: Literal["auto", "on", "off"] = "auto",
    learning_rate: float = 2e-4,
    lora_rank: int | None = None,
    eval_tasks: int = 48,
    device: str = "auto",
    dtype: Literal["auto", "float32", "bfloat16"] = "auto",
    goals: Literal["synthetic", "human"] = "synthetic",
    split_by: Literal["goal", "product"] = "goal",
    retriever: str = "",
    sandbox: str = "",
) -> None:
    """Teach a model an environment by imitation. Then train it with --model OUT.

    Args:
        env: a built-in environment, or your own as FILE.py:Class.
        out: a new folder for the model; by default runs/tiny-ENV, or runs/start-ENV with --model.
        steps: optimiser steps. By default 80 to 150 of 4 turns with --model, by the number of
            demonstrations, and 1200 to 3000 of 32 turns without.
        seed: of the demonstrations' order, and of new weights.
        model: a chat model on the hub, or its folder. Without one, a tiny model is made.
        data: "generated", "official" or a folder.
        demonstrations: how many training tasks are shown; by default all.
        episodes: a run folder or a transcript file, whose won episodes are imitated.
        reading: also teach the model to do what privileged text says.
        flaws: imitate a player with planted flaws. auto does so only to rebuild a demonstration
            model: a built-in environment with none of --model, --data, --demonstrations and
            --episodes.
        learning_rate: with --model, AdamW's highest rate.
        lora_rank: with --model, train adapters of this rank and merge them; 0 trains all weights.
            By default 16 if all weights would not fit in memory.
        eval_tasks: validation tasks to play at the end; 0 plays all.
        device: as in the scripts, like all the flags below.
    """
    chosen: dict[str, Any] = {"env": env, "data": data, "seed": seed, "device": device}
    chosen |= {"goals": goals, "split_by": split_by, "retriever": retriever, "sandbox": sandbox}
    chosen |= {"dtype": dtype, "learning_rate": learning_rate, "lora_rank": lora_rank or 0}
    chosen |= {"model": model or "tiny", "eval_tasks": eval_tasks, "kl_coef": 0}
    settings = make_settings(Settings, **chosen)
    if any(count is not None and count < 1 for count in (steps, demonstrations)):
        raise InputError("--steps and --demonstrations must be above 0.")
    plain = data == "generated" and not (demonstrations or episodes) and reading
    flawed = flaws == "on" or (flaws == "auto" and plain and env in STEPS and not model)
    if flawed and not plain:
        raise InputError(
            "--flaws on takes none of --data, --demonstrations, --episodes and --no-reading."
        )
    name = env.rpartition(":")[2]
    folder = user_path(out or f"runs/{'start' if model else 'tiny'}-{name}")
    require_empty(folder)
    if model:
        settings = _fitted(settings, choose_rank=lora_rank is None)

    source: Demonstrator | Lessons
    if flawed:
        source = Demonstrator(settings)
        console.say("Imitating a player with planted flaws. The result is a demonstration only.")
    else:
        prefill = loading.open_chat(settings).prefill if model else None
        source = Lessons(settings, demonstrations, episodes, reading, prefill)
        console.say(f"Imitating {source.description}.")
    make_folder(folder)
    if model:
        steps = steps or min(max(10 * (demonstrations or 15), 80), 150)
        policy = _from_pretrained(source, settings, steps)
    else:
        policy = _from_nothing(source, settings, steps or STEPS.get(env, _OWN_STEPS))

    _save(policy, folder, narrow=not model)
    if model and settings.lora_rank:  # merging took it off the card
        merged = policy.model.requires_grad_(False)
        merged = memory.narrow(merged) if settings.dtype == "bfloat16" else merged
        merged.to(loading.choose_device(device))
    examples = list(islice(source.examples(random.Random(seed)), 300))
    _report_fit(policy, source.env, examples)
    longest = 1 + max(len(policy.chat.encode(example.reply)) for example in examples)
    flags = ["--env", env, "--model", str(folder)]
    for each in ("data", "goals", "split_by", "retriever", "sandbox"):
        given = chosen[each] != (getattr(Settings, each) if each != "data" else "generated")
        flags += [flag(each), chosen[each]] * given
    flags += ["--max-new-tokens", str(longest)] * (longest > settings.max_new_tokens)
    if (limit := settings.max_prompt_tokens) < make_settings(Settings, **chosen).max_prompt_tokens:
        flags += ["--max-prompt-tokens", str(limit)]
    _validate(
        policy, source, replace(settings, max_new_tokens=max(longest, settings.max_new_tokens))
    )
    console.say(f"Train it with: python -m graphopd --preset laptop {shlex.join(flags)}")


def _fitted(settings: Settings, choose_rank: bool) -> Settings:
    """With what it takes to fit a pretrained model's context, and this machine's memory."""
    config = loading.load_config(replace(settings, max_prompt_tokens=1))
    positions = getattr(config, "max_position_embeddings", sys.maxsize)
    if positions < settings.max_prompt_tokens + settings.max_new_tokens:
        settings = replace(settings, max_prompt_tokens=positions // 2)  # a teacher needs more
    device = loading.choose_device(settings.device)
    settings = loading.with_dtype(settings, config, device)
    options = [(0, False), (0, True), (16, True)] if choose_rank else []
    for rank, checkpointing in options or [(settings.lora_rank, x) for x in (False, True)]:
        settings = replace(settings, lora_rank=rank, gradient_checkpointing=checkpointing)
        usual = replace(settings, micro_batch=_PRETRAINED_TURNS, max_prompt_tokens=1024)
        needs = estimate.needs(config, usual, settings.dtype == "bfloat16", rank)
        if needs.peak < 0.9 * estimate.free_bytes(device):
            break
    if settings.lora_rank:
        console.say(f"Training adapters of rank {settings.lora_rank}, which are then merged.")
    return settings


def _from_pretrained(source: Demonstrator | Lessons, settings: Settings, steps: int) -> Policy:
    device, rng = loading.choose_device(settings.device), random.Random(settings.seed)
    policy = Policy(*loading.load_model(settings, device), settings)
    stream = _shuffled(source.examples(rng), rng, pool_size=256)
    _train(policy, source.env, stream, steps, _PRETRAINED_TURNS, Muon([]))
    if settings.lora_rank:
        policy.model = loading.with_adapters_merged(policy.model)
    return policy


def _from_nothing(source: Demonstrator | Lessons, settings: Settings, steps: int) -> Policy:
    from lab.warmstart import real_warmstart

    env, seed = settings.env, settings.seed
    stream = shuffled(source.examples(random.Random(seed)), random.Random(seed))
    if isinstance(source, Lessons) and family_of(env) == "alfworld":
        # The tokenizer must spell every room, and learns nothing of how to play there.
        everywhere = source.examples(random.Random(seed), source.env.tasks("train"))
        sample = list(islice(everywhere, min(30_000, 100 * steps)))
        policy = real_warmstart._imitate(source.env, sample, stream, steps, seed)
        if settings.data == "generated":  # the laptop preset has other defaults for it
            policy.model.config.update({TINY_MARK: "early"})
        return policy
    sample = list(islice(stream, _SAMPLE if env in STEPS else _SAMPLE // 4))
    known = PLAYERS[env][1] if env in PLAYERS and settings.data == "generated" else ""
    model, tokenizer = new_model(source.env, sample, known or _varying_words(sample), seed)
    return imitate(model, tokenizer, source.env, stream, steps, muon=False)


def _report_fit(policy: Policy, world: Env, examples: list[Example]) -> None:
    """A low mean loss can hide a rare step that the model has not learnt, and RL will not try."""
    plain = (_turn(world, policy, example) for example in examples if not example.privileged)
    distinct = {(turn.prompt.situation, turn.reply): turn for turn in plain}
    turns = list(distinct.values())[:_FIT_TURNS]
    chances = [logprobs.sum().exp().item() for logprobs in policy.score(turns)]
    lowest, reply = min(zip(chances, (turn.reply for turn in turns), strict=True))
    console.say(
        f"Probability of {len(turns)} demonstrated replies: {statistics.fmean(chances):.0%} on "
        f"average, and {lowest:.0%} for the least likely, {reply[:80]!r}"
    )


def _validate(policy: Policy, source: Demonstrator | Lessons, settings: Settings) -> None:
    env = source.env if isinstance(source, Lessons) else make_env(settings)
    try:
        name, tasks = "validation tasks", env.tasks("validation")
    except InputError:  # real data often has none
        shown = source.reached if isinstance(source, Lessons) else set(env.tasks("train"))
        name = "training tasks that were not shown"
        if not (tasks := [task for task in env.tasks("train") if task not in shown]):
            name, tasks = "tasks that it was shown (no others are left)", env.tasks("train")
    policy.settings = replace(policy.settings, max_new_tokens=settings.max_new_tokens)
    reseed(settings, "evaluation")
    played = play_once(policy, env, evaluation_subset(tasks, settings.eval_tasks), settings)
    success = console.success_line({"tasks": [{"won": episode.won} for episode in played]})
    valid = statistics.fmean(turn.valid for turn in turns_of(played))
    console.say(f"On {name}: {valid:.1%} valid replies, success {success}")
    if not any(episode.won for episode in played):
        console.say("Warning: RL learns little without wins. Try more --steps or --demonstrations.")


def imitate(
    model: Any, tokenizer: Any, world: Env, stream: Iterator[Example], steps: int, muon: bool
) -> Policy:
    """Raise a tiny model's probability of the demonstrated replies."""
    policy = Policy(model, tokenizer, make_settings(Settings, learning_rate=2e-3, kl_coef=0))
    matrices = Muon(model.get_decoder().layers.parameters() if muon else [])
    _train(policy, world, stream, steps, _TURNS_PER_STEP, matrices)
    return policy


def _train(
    policy: Policy, world: Env, stream: Iterator[Example], steps: int, size: int, matrices: Muon
) -> None:
    schedule = transformers.get_linear_schedule_with_warmup(policy.optimizer, steps // 20, steps)
    losses = []
    for step in trange(1, steps + 1, disable=None, leave=False):
        turns = [_turn(world, policy, x) for x in islice(stream, size)]
        loss = -policy.forward(turns).logprobs.mean()
        loss.backward()
        matrices.step(rate=5 * float(schedule.get_last_lr()[0]))
        policy.step()
        schedule.step()
        losses.append(loss.item())
        if step % (steps // 8 + 1) == 0 or step == steps:
            console.say(f"step {step} of {steps}: loss {statistics.fmean(losses):.4f}")
            losses.clear()


def save(policy: Policy, folder: Path) -> None:
    """A tiny model, in bfloat16: half the file. Training widens it again."""
    _save(policy, folder, narrow=True)


def _save(policy: Policy, folder: Path, narrow: bool) -> None:
    transformers.logging.disable_progress_bar()
    try:
        policy.model.to(torch.bfloat16 if narrow else torch.float32).save_pretrained(folder)
        policy.own_generation_config.to_json_file(folder / "generation_config.json")
        with loading._unicode_path(folder) as path:
            policy.chat.tokenizer.save_pretrained(path)
    except (OSError, SafetensorError) as error:
        raise InputError(f"cannot write to {folder}: {error}. Choose another --out.") from error
    policy.model.float()
    console.say(f"Saved {policy.model.num_parameters():,} parameters in {folder}")


def shuffled(stream: Iterator[Example], rng: random.Random) -> Iterator[Example]:
    """So that a step's turns come from many episodes."""
    return _shuffled(stream, rng, pool_size=4096)


def _shuffled(stream: Iterator[Example], rng: random.Random, pool_size: int) -> Iterator[Example]:
    while pool := list(islice(stream, pool_size)):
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


def _turn(world: Env, policy: Policy, example: Example) -> Turn:
    chat, limit = policy.chat, min(policy.settings.max_prompt_tokens, 2048)
    prompt = chat.prompt(world, example.task, example.history, example.now, limit)
    prompt = chat.with_privileged(prompt, example.privileged, example.inside)
    reply_ids = chat.encode(example.reply) + chat.end_ids[:1]
    return Turn(example.now, prompt, reply_ids, example.reply, "", True, example.now)
