"""SMRC-SD: distil from a reference path only on the turns where that path still applies.

Liu, Li, Ling and Wang, "When Privileged Guidance Misaligns: State-Matched Routing and
Contextualized Self-Distillation for Multi-Turn Agents", arXiv 2608.05219.

A teacher, the same model with a winning path added to its prompt, scores the student's replies
again, and a small loss pulls the student towards it. Once the student has strayed from the path,
such a teacher marks down sensible actions. So a turn is distilled only if the student's state fits
some position on the path (routing), and the teacher is then told that state and the path's next
action (context).

    python smrc_sd.py --env alfworld

Rules and settings follow the authors' code; we could not open the paper. Departures from the code:
1. The state leaves out actions that the world rejected. As we read their rollout loop, it does not.
2. The state counts an action from a badly formed reply, if the world carried it out.
3. The teacher's block always stands just before the closing instruction, and is in our own words.
4. The teacher's prompt is never cut.
5. One token count covers a mini-batch, for this term as for GRPO's.
6. The entropy bonus, a default of their framework, is a setting shared with the baselines.
7. The turn limit is the paper's 50, where their Qwen2.5 launcher inherits 30.
8. A task without a path borrows its group's shortest win, or gets GRPO only. Theirs is an error.
9. The laptop preset has ten times their distill_coef, and the KL term of the other scripts.
The departures listed in grpo.py hold here too.
"""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor

import common
import experiment
from common import Credits, Episode, Metrics, MicroBatch, Policy, Score, Scores, Turn
from experiment import State
from settings import Settings as SharedSettings


@dataclass(frozen=True)
class Settings(SharedSettings):
    """Train an agent with SMRC-SD. FullPath-SD is --routing all --context plain, and the random
    control is --routing random --context plain. docs/methods.md lists all eight variants."""

    distill_coef: float = 0.01  # the weight of the distillation term
    routing: Literal["matched", "all", "random", "unmatched"] = "matched"  # the turns to distil
    context: Literal["full", "plain", "no_state", "no_candidate"] = "full"  # told on a match
    kl_coef: float = 0.0  # weight of the KL from the starting model; this paper has none
    max_new_tokens: int = 1024  # the longest reply

    # On the tiny model the paper's weight gives about 2% of GRPO's gradient, too little to see.
    LAPTOP: ClassVar[dict[str, Any]] = {"distill_coef": 0.1}

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_within(0, math.inf, "distill_coef")


# 1. State signatures: what a list of actions has achieved, read from their text alone.

MIDDLE = "middle of a room"


@dataclass
class Signature:
    location: str
    inventory: set[str] = field(default_factory=set)
    places: dict[str, str] = field(default_factory=dict)  # of the objects that the path handles
    properties: set[tuple[str, str]] = field(default_factory=set)  # ("heat", "mug 1")
    used: set[str] = field(default_factory=set)


def signature(actions: Sequence[str], start: str, tracked: set[str] | None = None) -> Signature:
    """Places and properties are kept only for `tracked` objects or, without any, for all."""
    state = Signature(start)
    for action in map(normalise, actions):
        if found := re.fullmatch("go to (.+)", action):
            state.location = found[1]
        elif found := re.fullmatch("take (.+?) from .+", action):
            state.inventory.add(found[1])
            state.places[found[1]] = "inventory"
        elif found := re.fullmatch("(?:move|put) (.+?) (?:to|in|on) (.+)", action):
            state.inventory.discard(found[1])
            state.places[found[1]] = found[2]
        elif found := re.fullmatch("(clean|heat|cool|slice) (.+?) with .+", action):
            undone = {"heat": "cool", "cool": "heat"}.get(found[1], "")
            state.properties = state.properties - {(undone, found[2])} | {(found[1], found[2])}
        elif found := re.fullmatch("use (.+)", action):
            state.used.add(found[1])
    if tracked is not None:
        state.places = {thing: place for thing, place in state.places.items() if thing in tracked}
        state.properties = {(verb, thing) for verb, thing in state.properties if thing in tracked}
    return state


def normalise(text: str) -> str:
    return " ".join(text.lower().split())


def accepted(steps: Sequence[tuple[str, str]]) -> list[tuple[str, str]]:
    """The (action, reply) pairs that the world did not reject."""
    return [(action, reply) for action, reply in steps if "nothing happens" not in normalise(reply)]


# 2. The matcher: the furthest position on the path that the student's state fits.


@dataclass
class Match:
    state: Signature  # the student's
    position: int | None = None  # how many of the path's actions count as done
    candidate: str | None = None  # the path's next action, as the admissible list spells it
    agreement: dict[str, bool] = field(default_factory=dict)  # by field, at the closest position


def agreement(student: Signature, reference: Signature) -> dict[str, bool]:
    """Extra progress is allowed: the student may have moved, treated or used more."""
    return {
        "location": student.location == reference.location,
        "inventory": student.inventory == reference.inventory,
        "places": reference.places.items() <= student.places.items(),
        "properties": reference.properties <= student.properties,
        "used": reference.used <= student.used,
    }


def match_alfworld(
    path: Sequence[str], start: str, steps: Sequence[tuple[str, str]], admissible: Sequence[str]
) -> Match:
    """Before a turn's action. `start` is the first observation; `steps` holds each earlier
    turn's action and the world's reply. The sampled action and the reward play no part."""
    whole = signature(path, MIDDLE)
    tracked = {*whole.places, *(thing for _, thing in whole.properties)}
    done = accepted(steps)
    latest = normalise(done[-1][1] if done else start)
    state = signature(
        [action for action, _ in done], MIDDLE if MIDDLE in latest else "unknown", tracked
    )

    spelling = {normalise(action): action for action in admissible}
    fits = {  # only the positions whose action can be taken now
        position: agreement(state, signature(path[:position], "unknown" if position else MIDDLE))
        for position, action in enumerate(path)
        if normalise(action) in spelling
    }
    if not fits:
        return Match(state)
    closest = max(fits, key=lambda position: (sum(fits[position].values()), position))
    if not all(fits[closest].values()):
        return Match(state, agreement=fits[closest])
    return Match(state, closest, spelling[normalise(path[closest])], fits[closest])


MATCHERS = {"alfworld": match_alfworld}


def steps_of(episode: Episode) -> list[tuple[str, str]]:
    return [(turn.action, turn.outcome.text) for turn in episode.turns]


def path_for(episode: Episode, batch: list[Episode]) -> list[str]:
    """The environment's path or, ours, the group's shortest win. Empty if there is neither."""
    if episode.reference_path:
        return episode.reference_path
    wins = [other for other in batch if other.group == episode.group and other.won]
    shortest = min(wins, key=lambda win: len(win.turns), default=None)
    return [action for action, _ in accepted(steps_of(shortest))] if shortest else []


# 3. Routing, and what the teacher is told.


def route(matches: dict[Turn, Match], routing: str) -> list[Turn]:
    """The turns to distil, among those that have a path."""
    turns = list(matches)
    matched = [turn for turn in turns if matches[turn].position is not None]
    if routing == "random":  # as many turns, but blind to the state
        return [turns[index] for index in torch.randperm(len(turns))[: len(matched)].tolist()]
    if routing == "unmatched":
        return [turn for turn in turns if matches[turn].position is None]
    return matched if routing == "matched" else turns


def teacher_block(path: Sequence[str], match: Match, context: str) -> str:
    """An unmatched turn always gets the plain block: the whole path, and a caution."""
    lines = ["[Privileged information]", "A path that solves this task:", " -> ".join(path)]
    if match.candidate and context in ("full", "no_candidate"):
        lines += ["Your state:", state_line(match.state)]
    if match.candidate and context in ("full", "no_state"):
        lines += ["The path's next action:", match.candidate]
    lines += ["You may have left this path."]
    lines += ["Use it as an aid, and decide from what you observe and may do now."]
    return "\n".join([*lines, "[End of privileged information]"])


def state_line(state: Signature) -> str:
    parts = {
        "location": [state.location],
        "inventory": sorted(state.inventory),
        "places": [f"{thing} in {place}" for thing, place in sorted(state.places.items())],
        "properties": [f"{verb} {thing}" for verb, thing in sorted(state.properties)],
    }
    return "; ".join(f"{name} = {', '.join(items) or 'none'}" for name, items in parts.items())


def credit(
    batch: list[Episode], score: Score, settings: Settings, state: State
) -> tuple[Credits, State]:
    """Once per update: GRPO's advantages, and the teacher's log-probabilities of routed turns."""
    advantages = common.group_advantages(batch, settings)
    credits = {turn: common.uniform_credit(turn, value) for turn, value in advantages.items()}
    matches, blocks = {}, {}
    for episode in batch:
        path, steps = path_for(episode, batch), steps_of(episode)
        for number, turn in enumerate(episode.turns):
            start, admissible = episode.turns[0].observation.text, turn.observation.admissible
            match = MATCHERS[settings.env](path, start, steps[:number], admissible)
            credits[turn].diagnostics = routing_diagnostics(turn, number, match, bool(path))
            if path:
                matches[turn], blocks[turn] = match, teacher_block(path, match, settings.context)

    routed = route(matches, settings.routing)
    teacher = score(routed, [blocks[turn] for turn in routed], inside=True)
    for turn, logprobs in zip(routed, teacher, strict=True):
        credits[turn].privileged, credits[turn].teacher_logprobs = blocks[turn], logprobs
        gap = (logprobs - turn.logprobs).mean().item()
        credits[turn].diagnostics = {"gap": gap} | credits[turn].diagnostics | {"distilled": 1.0}
    return credits, state


def routing_diagnostics(turn: Turn, number: int, match: Match, has_path: bool) -> dict[str, float]:
    matched = match.position is not None
    noted = {"matched": matched, "distilled": False, "has_path": has_path}
    noted["state_differs"] = bool(match.agreement) and not matched
    noted["none_admissible"] = has_path and not match.agreement
    noted |= {f"agrees_{name}": agrees for name, agrees in match.agreement.items()}
    if number > 0:  # the first turn always matches
        noted["matched_later"] = matched
    if match.candidate:
        noted["took_candidate"] = normalise(turn.action) == normalise(match.candidate)
    return {name: float(value) for name, value in noted.items()}


# 4. The loss: L = L_GRPO + distill_coef · Σ over routed tokens of ρ·k3 / all reply tokens.


def token_loss(student: Tensor, old: Tensor, teacher: Tensor) -> Tensor:
    """ρ·k3 per token, from log-probabilities. ρ is *not* detached: the derivative is then ρ·δ,
    the policy gradient of KL(student || teacher). Detaching it would give a different method."""
    gap = student - teacher  # δ
    k3 = (-gap).clamp(max=20).exp() - 1 + gap
    return (student - old).clamp(max=10).exp() * k3


def extra_loss(
    student: Scores, micro: MicroBatch, credits: Credits, teacher: Policy, settings: Settings
) -> tuple[Tensor, Metrics]:
    """This micro-batch's share of the distillation term. Fewer matches give a smaller term."""
    targets, keep = [], []
    for turn in micro.turns:
        target = credits[turn].teacher_logprobs
        targets.append(turn.logprobs if target is None else target)
        keep += [target is not None and i not in teacher.chat.special_ids for i in turn.reply_ids]
    kept = torch.tensor(keep)  # [N]
    new = student.logprobs[kept]
    old = torch.cat([turn.logprobs for turn in micro.turns])[kept].to(new)
    told = torch.cat(targets)[kept].to(new)
    terms = {"loss": token_loss(new, old, told), "token_share": kept}
    metrics = {f"distill/{name}": x.sum().item() / micro.token_count for name, x in terms.items()}
    return settings.distill_coef * terms["loss"].sum() / micro.token_count, metrics


def main(settings: Settings) -> None:
    watched = {"credit/matched_later": "share of turns after the first that match the path"}
    run = experiment.Run(settings, __file__, watched | experiment.GRAD_RATIO)
    policy, state = run.policy, run.state
    for tasks in run.updates():
        batch = common.roll_out(policy, run.env, tasks, settings)
        run.lap("rollout")
        credits, state = credit(batch, policy.score, settings, state)
        run.check(batch, credits, state)
        run.lap("credit")
        for minibatch in common.minibatches(batch, settings):
            for micro in minibatch.micro_batches:
                student = policy.forward(micro.turns)
                loss, metrics = common.grpo_loss(student, micro, credits, settings)
                if settings.distill_coef:
                    extra, extra_metrics = extra_loss(student, micro, credits, policy, settings)
                    run.compare_gradients(loss, extra, micro)
                    loss, metrics = loss + extra, metrics | extra_metrics
                loss.backward()
                run.add(metrics)
            run.add_step(policy.step())
        run.lap("train")
        run.log(batch, credits, state)
    run.finish()


if __name__ == "__main__":
    experiment.launch(main, Settings)
