"""The tiny model's recipe for ALFWorld's official games, whose rooms are large.

`build` makes a demonstration model, from a player that is flawed on purpose: it guesses which
appliance a task calls for. `lab warmstart` uses the same recipe with the unflawed player.
"""

import random
import re
from collections.abc import Iterator, Sequence
from itertools import accumulate, islice
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from agent_opd.settings import Settings
from agent_opd.worlds.alfworld import player
from common import Policy
from envs import AlfWorld, Env, Observation, Task
from lab.warmstart import command as warmstart
from lab.warmstart.demonstrations import Example
from lab.warmstart.tokenizer import any_of

_LEAVES_A_KIND = 1 / 3  # the chance of that at each turn: some kitchens have over 20 cabinets
_SLIPS = 0.08  # played, to teach recovery, but never shown as the answer
_SEARCH_TURNS_KEPT = 0.3  # they would otherwise drown the rest
_SAMPLE = 30_000  # turns from which the tokenizer is made
# Wide heads that turn slowly with position, so that a head can find a word anywhere in the prompt.
_SHAPE: dict[str, Any] = {"num_attention_heads": 4, "num_key_value_heads": 4, "head_dim": 32}
_SHAPE |= {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6}}


def decide(
    task: Task, recent: Sequence[str], offered: Sequence[str], rng: random.Random
) -> tuple[str, str]:
    """A thought and an action, from the observations in the prompt and the admissible commands."""
    thought, action = player.handle(task, recent, offered, lambda x: rng.choice([*x, "nothing"]))
    if action:
        return thought, action
    visited = player.places_in(recent)
    kind, number = visited[-1] if visited else ("middle", "1")
    return f"{thought} {kind} {number}", _search(kind, int(number), offered, rng)


def _search(kind: str, number: int, offered: Sequence[str], rng: random.Random) -> str:
    """Round the room in alphabetical order. The prompt is too short to hold the places seen."""
    onward = [x for x in (f"open {kind} {number}", f"go to {kind} {number + 1}") if x in offered]
    if onward and rng.random() > _LEAVES_A_KIND:
        return onward[0]
    places = sorted(x for x in offered if x.startswith("go to "))
    return next((x for x in places if kind != "middle" and x.split()[2] > kind), places[0])


def examples(env: AlfWorld, rng: random.Random) -> Iterator[Example]:
    tasks = env.tasks("train")
    while True:
        task, history = rng.choice(tasks), list[tuple[str, str]]()
        now: Observation = env.reset(task)
        while not now.won and len(history) < Settings.max_turns:
            shown = history[-Settings.history :]
            thought, action = decide(task, [*(x for x, _ in shown), now.text], now.admissible, rng)
            if "absent" not in thought or rng.random() < _SEARCH_TURNS_KEPT:
                reply = f"<think> {thought}</think><action>{action}</action>"
                yield Example(task, shown, now, "", False, reply)
            if rng.random() < _SLIPS:  # any command, or one that the game may reject
                action = rng.choice([rng.choice(now.admissible), _renumbered(action, rng)])
            history.append((now.text, action))
            now = env.step(action)


def _renumbered(action: str, rng: random.Random) -> str:
    return re.sub(r"\d+", lambda number: str(int(number[0]) + rng.randint(1, 2)), action, count=1)


def _varying(sample: list[Example]) -> str:
    """A real room lists some 30 commands and 30 things, so each must cost about one token."""
    nouns = {noun for x in sample for noun in re.findall(r"a (\w+) \d", x.now.text)}
    words = {word for x in sample for word in re.findall("[a-z]+", x.reply)} - {"think", "action"}
    name = r"[a-z]+ \d+"
    listed = rf"\n- [a-z]+(?: to)? {name}| (?:from|to|with) {name}$|,?(?: and)? a {name}"
    return rf"{listed}| ?\b(?:go to|{any_of(nouns | words)})\b| \d+|(?:</?(?:think|action)>)+"


class _PlusWords(nn.Module):
    """Adds to each token's vector those of its words. "- take mug 2" is rare, but can then be
    read from what "take", "mug" and "2" have taught."""

    def __init__(self, tokenizer: Any, width: int) -> None:
        super().__init__()
        texts = [tokenizer.decode([token]) for token in range(len(tokenizer))]
        bags = [re.findall(r"\w+", text)[:4] for text in texts]
        index = {word: i for i, word in enumerate(sorted({word for bag in bags for word in bag}))}
        self.words = torch.tensor([index[word] for bag in bags for word in bag])
        self.starts = torch.tensor([0, *accumulate(map(len, bags[:-1]))])
        self.vectors = nn.Parameter(0.02 * torch.randn(len(index), width))

    def forward(self, table: Tensor) -> Tensor:
        return table + nn.functional.embedding_bag(
            self.words, self.vectors, self.starts, mode="sum"
        )


def build(data: str, folder: Path, steps: int, seed: int) -> None:
    env = AlfWorld(data)
    stream = warmstart.shuffled(examples(env, random.Random(seed)), random.Random(seed))
    sample = list(islice(stream, _SAMPLE))
    warmstart.save(_imitate(env, sample, stream, steps, seed), folder)


def _imitate(
    env: Env, sample: list[Example], stream: Iterator[Example], steps: int, seed: int
) -> Policy:
    model, tokenizer = warmstart.new_model(env, sample, _varying(sample), seed, **_SHAPE)
    tied = model.get_input_embeddings(), model.get_output_embeddings()
    plus_words = _PlusWords(tokenizer, model.config.hidden_size)
    tied[0].weight.data *= 0.3  # a rare token keeps this part as noise
    for layer in tied:
        parametrize.register_parametrization(layer, "weight", plus_words)
    policy = warmstart.imitate(model, tokenizer, env, stream, steps, muon=True)

    table = tied[0].weight.detach()  # the sums are saved, so the result is an ordinary Qwen3
    for layer in tied:
        parametrize.remove_parametrizations(layer, "weight", leave_parametrized=False)
    tied[0].weight.data.copy_(table)
    return policy
