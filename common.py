"""The backbone that every method shares: rollouts, log-probabilities, advantages, GRPO's loss.

An update plays each of a few tasks several times. One play is an *episode*; the episodes of a
task form a *group*. Every *turn* is one training row: a prompt of its own and a sampled reply.

Axes: B turns, L positions, N reply tokens (several turns' laid end to end), V vocabulary.
"""

import copy
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from difflib import SequenceMatcher
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import GenerationConfig

import memory
import parallel
from chat import Chat, Prompt
from envs import Env, Observation, Reference, Task
from loading import logits_of, uses_bfloat16
from settings import Settings
from stepping import Worlds
from worlds import InputError


@dataclass(eq=False)  # compared by identity, so that a turn can be a key
class Turn:
    observation: Observation  # what the agent saw
    prompt: Prompt
    reply_ids: list[int]  # as sampled, end token included; never decoded and encoded again
    reply: str
    action: str
    valid: bool  # well formed; says nothing on whether the action worked
    outcome: Observation  # what the world answered, with the reward
    logprobs: Tensor = torch.empty(0)  # of reply_ids, under the weights that sampled them
    reference_logprobs: Tensor = torch.empty(0)  # under the starting weights


@dataclass(eq=False)
class Episode:
    task: Task
    group: int
    turns: list[Turn] = field(default_factory=list)
    reference: Reference | None = None  # privileged: for teachers only
    skills: str = ""  # likewise

    @property
    def reward(self) -> float:
        return sum(turn.outcome.reward for turn in self.turns)

    @property
    def won(self) -> bool:
        return any(turn.outcome.won for turn in self.turns)

    def is_over(self, max_turns: int) -> bool:
        return self.won or self.turns[-1].outcome.done or len(self.turns) >= max_turns


@dataclass
class Credit:
    """What a credit rule says of one turn."""

    advantages: Tensor  # one per reply token
    importance: float  # how much the rule thinks that the turn matters
    diagnostics: dict[str, float] = field(default_factory=dict)  # named numbers; the run logs them
    privileged: str = ""  # what the teacher was told, if there is one
    teacher_logprobs: Tensor | None = None


@dataclass
class Scores:
    logprobs: Tensor  # [N] of the sampled tokens
    entropy: Tensor  # [N]
    # Some of the N positions -> log-probabilities of every token. [N, V] whole can take gigabytes.
    distribution: Callable[[slice], Tensor]


Credits = dict[Turn, Credit]
Metrics = dict[str, float]
Score = Callable[..., list[Tensor]]  # Policy.score


class Policy:
    """A chat model that samples replies, scores them, and takes optimiser steps."""

    def __init__(self, model: Any, tokenizer: Any, settings: Settings) -> None:
        self.model = model.eval()  # for good: with dropout, equal weights would score unequally
        self.chat = Chat(tokenizer, model.generation_config.eos_token_id)
        self.settings = settings
        # generate() fills unset options from the model's own (top-k, top-p, repetition penalty).
        # We must sample from the very distribution that we score, so those are set aside.
        self.own_generation_config = model.generation_config
        model.generation_config = GenerationConfig()
        self.bfloat16 = uses_bfloat16(settings, model.device)
        self.vocabulary = len(model.get_output_embeddings().weight)
        self.weights = [weight for weight in model.parameters() if weight.requires_grad]
        rate, decay = settings.learning_rate, settings.weight_decay
        self.optimizer = torch.optim.AdamW(self.weights, rate, weight_decay=decay, fused=True)
        self.reference: Policy | None = self.frozen() if settings.kl_coef else None

    def frozen(self) -> "Policy":
        """A copy whose weights stay as they are now."""
        snapshot = copy.copy(self)
        snapshot.model = memory.frozen_copy(self.model, self.bfloat16)
        return snapshot

    @torch.no_grad()
    def sample(self, prompts: list[Prompt], temperature: float) -> list[list[int]]:
        """One reply per prompt, up to and including its first end token."""
        ids, attended = self._pad([prompt.ids for prompt in prompts], "left")
        ends = self.chat.end_ids
        sampling = {"do_sample": True, "temperature": temperature, "top_k": 0, "top_p": 1.0}
        with self._autocast():
            output = self.model.generate(
                input_ids=ids,
                attention_mask=attended,
                cache=self._read_once(ids[:, :-1], attended[:, :-1]),
                max_new_tokens=self.settings.max_new_tokens,
                eos_token_id=ends,
                pad_token_id=ends[0],
                **(sampling if temperature > 0 else {"do_sample": False}),
            )
        rows = output[:, ids.shape[1] :].tolist()
        return [row[: next((i + 1 for i, x in enumerate(row) if x in ends), None)] for row in rows]

    def forward(self, turns: Sequence[Turn]) -> Scores:
        """Score the sampled replies, with gradient. Prompts are padded on the left and replies on
        the right, so all replies start in one column and only their positions need logits."""
        prompts, in_prompt = self._pad([turn.prompt.ids for turn in turns], "left")
        replies, in_reply = self._pad([turn.reply_ids for turn in turns], "right")
        # Position i predicts token i + 1, so the last token need not be fed.
        ids = torch.cat([prompts, replies], dim=1)[:, :-1]  # [B, L]
        attended = torch.cat([in_prompt, in_reply], dim=1)[:, :-1]
        # A checkpointed layer runs twice, and would write to a cache twice.
        recomputed = self.settings.gradient_checkpointing and torch.is_grad_enabled()
        read = 0 if recomputed else prompts.shape[1] - 1
        with self._autocast():
            cache = self._read_once(ids[:, :read], attended[:, :read]) if read else None
            output = self._decode(ids[:, read:], attended, cache=cache, use_cache=bool(read))
        hidden = output.last_hidden_state[:, -replies.shape[1] :]
        hidden, sampled = hidden[in_reply.bool()], replies[in_reply.bool()]  # [N, width], [N]

        def distribution(rows: slice) -> Tensor:
            with self._autocast():
                logits = logits_of(self.model, hidden[rows])
            return (logits.float() / self.settings.temperature).log_softmax(dim=-1)

        def logprob_and_entropy(rows: slice) -> Tensor:
            every = distribution(rows)
            entropy = -(every.exp() * every).sum(dim=-1, keepdim=True)
            return torch.cat([every.gather(-1, sampled[rows, None]), entropy], dim=-1)

        both = memory.in_chunks(logprob_and_entropy, len(sampled), self.vocabulary)  # [N, 2]
        return Scores(both[:, 0], both[:, 1], distribution)

    def tell(self, turn: Turn, privileged: str, inside: bool = False) -> Turn:
        """The turn as a teacher sees it: the same reply, after a prompt with privileged text."""
        prompt = self.chat.with_privileged(turn.prompt, privileged, inside)
        length = len(prompt.ids) + len(turn.reply_ids)
        if length > getattr(self.model.config, "max_position_embeddings", length):
            raise InputError(f"a teacher cannot read {length} tokens. Lower --max-prompt-tokens.")
        return replace(turn, prompt=prompt)

    @torch.no_grad()
    def score(
        self, turns: Sequence[Turn], privileged: Sequence[str] | None = None, inside: bool = False
    ) -> list[Tensor]:
        """Each turn's log-probabilities of its sampled ids, under the weights as they are now.
        With one privileged text per turn, this is a teacher's pass."""
        if privileged is not None:
            turns = [self.tell(*pair, inside) for pair in zip(turns, privileged, strict=True)]
        return parallel.spread(self._score, turns)

    def _score(self, turns: list[Turn]) -> list[Tensor]:
        scored: dict[Turn, Tensor] = {}
        for part in split_by_length(turns, self.settings.micro_batch):
            logprobs = self.forward(part).logprobs.cpu().split([len(t.reply_ids) for t in part])
            scored.update(zip(part, map(torch.clone, logprobs), strict=True))
        return [scored[turn] for turn in turns]

    def step(self) -> Metrics:
        """One optimiser step, unless the gradient is not finite: that would ruin every weight."""
        parallel.sum_gradients(self.weights)
        norm = torch.nn.utils.clip_grad_norm_(self.weights, self.settings.max_grad_norm)
        finite = bool(norm.isfinite())
        if finite:
            self.optimizer.step()
        self.optimizer.zero_grad()
        return {"train/grad_norm": norm.item() if finite else 0, "train/skipped_share": 1 - finite}

    def gradient_norm(self, loss: Tensor) -> float:
        """For comparing the terms of a loss. Leaves the accumulated gradient as it is."""
        gradients = torch.autograd.grad(loss, self.weights, retain_graph=True, allow_unused=True)
        return torch.nn.utils.get_total_norm(x for x in gradients if x is not None).item()

    def _read_once(self, ids: Tensor, attended: Tensor) -> Any:
        """The rows' keys and values. A group's prompts are often equal, and are then read once."""
        distinct, copies = torch.cat([ids, attended], dim=1).unique(dim=0, return_inverse=True)
        cache = self._decode(*distinct.chunk(2, dim=1), use_cache=True).cache
        cache.reorder_cache(copies)
        return cache

    def _decode(self, ids: Tensor, attended: Tensor, **options: Any) -> Any:
        """The model without its output layer. `attended` also covers what a cache holds."""
        positions = (attended.cumsum(dim=1) - 1).clamp(min=0)[:, -ids.shape[1] :]
        inputs = {"input_ids": ids, "attention_mask": attended, "position_ids": positions}
        return self.model.get_decoder()(**inputs, **options)

    def _pad(self, rows: list[list[int]], side: str) -> tuple[Tensor, Tensor]:
        """Ids and a mask of the real ones. The mask comes from lengths, so no pad id is needed."""
        ids = pad_sequence([torch.tensor(row) for row in rows], True, -1, side)
        return ids.clamp(min=0).to(self.model.device), (ids >= 0).long().to(self.model.device)

    def _autocast(self) -> torch.autocast:
        return torch.autocast(self.model.device.type, torch.bfloat16, enabled=self.bfloat16)


def roll_out(policy: Policy, env: Env, tasks: list[Task], settings: Settings) -> list[Episode]:
    """A training batch: a group of episodes per task, with the log-probabilities of every turn."""
    privileged = Worlds(env, settings.env_seconds).privileged(tasks)
    batch = [
        Episode(task, group, [], *privileged[group])
        for group, task in enumerate(tasks)
        for _ in range(settings.group_size)
    ]
    batch = parallel.spread(
        lambda mine: play(policy, env, mine, settings.temperature, settings), batch
    )
    turns = turns_of(batch)
    old = policy.score(turns)
    reference = policy.reference.score(turns) if policy.reference else old
    for turn, logprobs, reference_logprobs in zip(turns, old, reference, strict=True):
        turn.logprobs, turn.reference_logprobs = logprobs, reference_logprobs
    return batch


def evaluate(policy: Policy, env: Env, tasks: list[Task], settings: Settings) -> list[Episode]:
    """Every task exactly once."""
    episodes = [Episode(task, group) for group, task in enumerate(tasks)]
    temperature = settings.eval_temperature
    return parallel.spread(lambda mine: play(policy, env, mine, temperature, settings), episodes)


def play(
    policy: Policy, env: Env, episodes: list[Episode], temperature: float, settings: Settings
) -> list[Episode]:
    """Fill in the episodes' turns, a rollout batch at a time."""
    for start in range(0, len(episodes), settings.rollout_batch):
        playing = episodes[start : start + settings.rollout_batch]
        with Worlds(env, settings.env_seconds) as worlds:
            seen = worlds.reset({episode: episode.task for episode in playing})
            play_on(policy, worlds, playing, seen, temperature)
    return episodes


def play_on(
    policy: Policy,
    worlds: Worlds,
    playing: list[Episode],
    seen: list[Observation],
    temperature: float,
) -> None:
    """From what each episode now sees to its end, with one call of generate() per turn."""
    while playing:
        prompts = [_prompt(policy, worlds[e], e, x) for e, x in zip(playing, seen, strict=True)]
        sampled = policy.sample(prompts, temperature)
        replies = [policy.chat.decode(reply_ids) for reply_ids in sampled]
        said = zip(playing, replies, strict=True)
        parsed = [worlds[e].parse(reply, policy.chat.prefill) for e, reply in said]
        actions, valid = zip(*parsed, strict=True)
        outcomes = worlds.step(playing, actions)
        turns = map(Turn, seen, prompts, sampled, replies, actions, valid, outcomes)
        for episode, turn in zip(playing, turns, strict=True):
            episode.turns.append(turn)
        playing = [e for e in playing if not e.is_over(policy.settings.max_turns)]
        seen = [episode.turns[-1].outcome for episode in playing]


def _prompt(policy: Policy, env: Env, episode: Episode, now: Observation) -> Prompt:
    recent = episode.turns[max(len(episode.turns) - policy.settings.history, 0) :]
    history = [(turn.observation.text, turn.action) for turn in recent]  # never the reasoning
    return policy.chat.prompt(env, episode.task, history, now, policy.settings.max_prompt_tokens)


def turns_of(episodes: Sequence[Episode]) -> list[Turn]:
    return [turn for episode in episodes for turn in episode.turns]


def normalise(values: ArrayLike, groups: Sequence[Hashable], divide: bool) -> np.ndarray:
    """Each value less its group's mean and, if `divide`, over the group's standard deviation."""
    members = defaultdict(list)
    for row, group in enumerate(groups):
        members[group].append(row)
    everything, result = np.array(values, dtype=np.float64), np.zeros(len(groups))
    for rows in members.values():
        x = everything[rows]
        if x.min() < x.max():  # a tie must give exactly 0, or the division magnifies rounding
            result[rows] = (x - x.mean()) / (x.std(ddof=1) + 1e-6 if divide else 1)
    return result


def turn_scores(batch: list[Episode], invalid_penalty: float) -> list[float]:
    """Per turn: its episode's reward, less its own format penalty."""
    return [e.reward - invalid_penalty * (not turn.valid) for e in batch for turn in e.turns]


def group_advantages(batch: list[Episode], settings: Settings) -> dict[Turn, float]:
    """GRPO's advantage: each turn's score, compared with all turns of its group. So, as in the
    papers' code, long episodes weigh more in the mean and the deviation."""
    scores = turn_scores(batch, settings.invalid_penalty)
    groups = [episode.group for episode in batch for _ in episode.turns]
    advantages = normalise(scores, groups, settings.divide_by_std)
    alone = np.bincount(groups)[groups] == 1  # with nothing to compare, a turn keeps its score
    return dict(zip(turns_of(batch), np.where(alone, scores, advantages).tolist(), strict=True))


def turn_returns(batch: list[Episode], gamma: float, invalid_penalty: float) -> np.ndarray:
    """Per turn: the discounted reward from there on, less its own format penalty."""
    returns = []
    for episode in batch:
        rewards = [turn.outcome.reward for turn in episode.turns]
        for start, turn in enumerate(episode.turns):
            ahead = sum(gamma**delay * reward for delay, reward in enumerate(rewards[start:]))
            returns.append(ahead - invalid_penalty * (not turn.valid))
    return np.array(returns, dtype=np.float64)


def anchors(batch: list[Episode], similarity: float | None) -> list[int]:
    """Per turn: a number shared by the group's turns that acted on the same observation or, with
    `similarity`, on one that much like the anchor's first. GiGPO and UniOPSD compare within it."""
    founders: dict[int, dict[str, int]] = defaultdict(dict)  # group -> observation -> anchor
    numbers, count = [], 0
    for episode in batch:
        known = founders[episode.group]
        for turn in episode.turns:
            text = turn.observation.text
            if similarity is not None:
                alike = (x for x in known if SequenceMatcher(None, text, x).ratio() >= similarity)
                text = next(alike, text)
            if text not in known:
                known[text], count = count, count + 1
            numbers.append(known[text])
    return numbers


def uniform_credit(turn: Turn, advantage: float) -> Credit:
    """One advantage for every token of the turn."""
    return Credit(torch.full([len(turn.reply_ids)], advantage), importance=abs(advantage))


@dataclass
class MicroBatch:
    turns: list[Turn]  # what one forward pass holds
    token_count: int  # reply tokens of the whole mini-batch: the divisor of every token mean
    probe: bool  # true for one micro-batch per update, on which gradients' sizes are compared


@dataclass
class MiniBatch:
    episodes: list[Episode]  # what one optimiser step learns from
    micro_batches: list[MicroBatch]  # with several processes, this one's share


def minibatches(batch: list[Episode], settings: Settings) -> list[MiniBatch]:
    """Whole episodes, shuffled and packed up to `minibatch_turns`. A longer one goes alone."""
    packs: list[list[Episode]] = []
    for index in torch.randperm(len(batch)).tolist():
        if not packs or len(turns_of([*packs[-1], batch[index]])) > settings.minibatch_turns:
            packs.append([])
        packs[-1].append(batch[index])
    result = []
    for number, pack in enumerate(packs):
        turns, size = turns_of(pack), settings.micro_batch
        token_count = sum(len(turn.reply_ids) for turn in turns)
        probe = []
        if number == len(packs) // 2:  # drawn at random: the shortest prompts are all first turns
            probe = [turns[index] for index in torch.randperm(len(turns))[:size].tolist()]
        parts = [probe, *split_by_length([turn for turn in turns if turn not in probe], size)]
        micro_batches = [MicroBatch(part, token_count, part is probe) for part in parts if part]
        result.append(MiniBatch(pack, parallel.share(micro_batches)))
    return result


def split_by_length(turns: Sequence[Turn], size: int) -> list[list[Turn]]:
    """Neighbours then need little padding, and equal prompts meet."""
    ordered = sorted(turns, key=lambda turn: (len(turn.prompt.ids), turn.prompt.ids))
    return [ordered[start : start + size] for start in range(0, len(ordered), size)]


def grpo_loss(
    student: Scores, micro: MicroBatch, credits: Credits, settings: Settings
) -> tuple[Tensor, Metrics]:
    """This micro-batch's share of: clipped surrogate + kl_coef · KL - entropy_coef · entropy."""
    new = student.logprobs  # [N], like all below
    old = torch.cat([turn.logprobs for turn in micro.turns]).to(new)
    reference = torch.cat([turn.reference_logprobs for turn in micro.turns]).to(new)
    advantage = torch.cat([credits[turn].advantages for turn in micro.turns]).to(new)

    # Exponents are clamped before exp(): clamping an overflowed result leaves a NaN gradient.
    ratio = (new - old).clamp(max=20).exp()
    plain = -advantage * ratio
    clipped = -advantage * ratio.clamp(1 - settings.clip, 1 + settings.clip)
    dual_clipped = (advantage < 0) & (ratio > settings.dual_clip)
    surrogate = torch.where(dual_clipped, -advantage * settings.dual_clip, plain.maximum(clipped))
    x = (reference - new).clamp(max=20)
    kl = (x.exp() - x - 1).clamp(max=10)  # the k3 estimate of KL(student || reference)
    loss = surrogate + settings.kl_coef * kl - settings.entropy_coef * student.entropy

    terms = {"loss": loss, "pg_loss": surrogate, "kl": kl, "entropy": student.entropy}
    terms |= {"clip_share": clipped > plain, "dual_clip_share": dual_clipped}
    metrics = {f"train/{name}": x.sum().item() / micro.token_count for name, x in terms.items()}
    return loss.sum() / micro.token_count, metrics
