"""SMRC-SD: distil from a reference path only on the turns where that path still applies.

Liu, Li, Ling and Wang, "When Privileged Guidance Misaligns: State-Matched Routing and
Contextualized Self-Distillation for Multi-Turn Agents", arXiv 2608.05219.

A teacher, the same model with a reference path added to its prompt, scores the student's replies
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
8. A task without a path borrows its group's shortest win (an option of theirs), or gets GRPO only.
9. The matchers for Search-QA and for any other environment are ours.
10. The teacher is frozen, except under the paper preset. A tiny model has a larger distill_coef.
11. Text after </action> leaves a reply valid, as in the other scripts. On ALFWorld, theirs is not.
12. --teacher-rate, --fade-updates, --loss and --path are ours. The paper preset uses none of them.
13. A token whose gap exceeds the clamp of 20 gets no push. In their code it gets the opposite one.
14. The term includes special tokens, except under the paper preset. Theirs skips them, the end
    token too, so a student can escape it by ending every reply at once.
Those that all scripts share, as in batching and prompts, are listed in grpo.py. You need neither
that file nor the shared settings to follow this one; --help shows their values.
"""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor

import common
from agent_opd import experiment
from agent_opd.env_loading import env_member
from agent_opd.experiment import State
from agent_opd.matchers import Match, accepted, plain_text
from agent_opd.settings import Settings as SharedSettings
from common import Credits, Episode, Metrics, MicroBatch, Policy, Score, Scores, Turn
from envs import Observation, Reference


@dataclass(frozen=True)
class Settings(SharedSettings):
    """Train an agent with SMRC-SD. The paper's baseline FullPath-SD, which shows the path on every
    turn, is --routing all --context plain."""

    distill_coef: float = 0.01  # the weight of the distillation term
    fade_updates: int = 0  # ours: that weight falls to 0 over so many updates; with 0, it stays
    routing: Literal["matched", "all", "random", "unmatched"] = "matched"  # the turns to distil
    context: Literal["full", "plain", "no_state", "no_candidate"] = "full"  # told on a match
    loss: Literal["sampled", "exact"] = "sampled"  # exact (ours): KL(teacher || student), in full
    path: Literal["own", "other_task"] = "own"  # other_task is our control: a teacher misled
    skip_special_tokens: bool = True  # leave the end token and its like out of the term
    kl_coef: float = 0.0  # weight of the KL from the starting model; this paper has none

    BY_ENV: ClassVar[dict[str, dict[str, Any]]] = {  # these replace the environments' defaults
        "alfworld": {"max_new_tokens": 1024},
        "searchqa": {"kl_coef": 0.0},
        "python": {"kl_coef": 0.0},
    }
    # Ours, because with the authors' values a student can collapse: see departures 10 and 14.
    STABLE: ClassVar[dict[str, Any]] = {"teacher_rate": 0.0, "skip_special_tokens": False}
    BY_FLAG = {"preset": {"laptop": STABLE, "gpu": STABLE}}
    # On the tiny model the paper's weight gives about 1% of GRPO's gradient, too little to see.
    LAPTOP: ClassVar[dict[str, Any]] = {"distill_coef": 0.1}
    LAPTOP_BY_ENV = {
        "workshop": {"distill_coef": 1.0},
        "python": {"distill_coef": 0.01},  # this teacher miscopies numbers, so 0.1 does harm
    }

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_within(0, math.inf, "distill_coef", "fade_updates")

    def refuse_unused_flags(self) -> None:
        super().refuse_unused_flags()
        if self.distill_coef == 0:
            of_the_term = ("fade_updates", "loss", "skip_special_tokens")
            of_the_teacher = ("routing", "context", "path", "teacher_rate")
            self.require_defaults("with --distill-coef 0", *of_the_term, *of_the_teacher)
        if self.routing == "unmatched":
            self.require_defaults("with --routing unmatched", "context")
        if self.tasks_per_update == 1:
            self.require_defaults("with one task per update", "path")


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
    achieved = Signature(start)
    for action in map(plain_text, actions):  # in lower case, with single spaces
        if found := re.fullmatch("go to (.+)", action):
            achieved.location = found[1]
        elif found := re.fullmatch("take (.+?) from .+", action):
            achieved.inventory.add(found[1])
            achieved.places[found[1]] = "inventory"
        elif found := re.fullmatch("(?:move|put) (.+?) (?:to|in|on) (.+)", action):
            achieved.inventory.discard(found[1])
            achieved.places[found[1]] = found[2]
        elif found := re.fullmatch("(clean|heat|cool|slice) (.+?) with .+", action):
            undone = {"heat": "cool", "cool": "heat"}.get(found[1], "")
            achieved.properties.discard((undone, found[2]))
            achieved.properties.add((found[1], found[2]))
        elif found := re.fullmatch("use (.+)", action):
            achieved.used.add(found[1])
    if tracked is not None:
        achieved.places = {x: place for x, place in achieved.places.items() if x in tracked}
        achieved.properties = {(verb, x) for verb, x in achieved.properties if x in tracked}
    return achieved


# 2. The matchers: the furthest position on the path that the student's state fits. They run before
# a turn's action, so neither that action nor the reward plays a part. `seen` holds the first
# observation and one after each of `actions`. A Match has that `position` (None if none fits),
# the `candidates` that would go on from there, and the student's `state` in a line of text. Its
# `agreement` is for the logs, and `shown_path` replaces a path that would give an answer away.
# The other environments' matchers are in agent_opd/matchers.py.


def agreement(ours: Signature, on_path: Signature) -> dict[str, bool]:
    """Extra progress is allowed: the student may have moved, treated or used more."""
    return {
        "location": ours.location == on_path.location,
        "inventory": ours.inventory == on_path.inventory,
        "places": on_path.places.items() <= ours.places.items(),
        "properties": on_path.properties <= ours.properties,
        "used": on_path.used <= ours.used,
    }


def match_alfworld(reference: Reference, seen: list[Observation], actions: list[str]) -> Match:
    path = reference.actions
    done = accepted(seen, actions)  # (action, outcome), without those that the world rejected
    whole = signature(path, MIDDLE)
    tracked = {*whole.places, *(thing for _, thing in whole.properties)}
    latest = plain_text((done[-1][1] if done else seen[0]).text)
    # The authors' rule: before any `go to`, the student is in the MIDDLE only if the latest
    # observation says so, and the path only at position 0. Otherwise the location is "unknown".
    start = MIDDLE if MIDDLE in latest else "unknown"
    achieved = signature([action for action, _ in done], start, tracked)

    spelling = {plain_text(action): action for action in seen[-1].admissible}
    agreements = {  # only the positions whose action can be taken now
        position: agreement(achieved, signature(path[:position], "unknown" if position else MIDDLE))
        for position, action in enumerate(path)
        if plain_text(action) in spelling
    }
    fitting = [position for position, parts in agreements.items() if all(parts.values())]
    if not fitting:
        return near_miss(agreements)
    furthest = max(fitting)
    next_action = spelling[plain_text(path[furthest])]
    return Match(furthest, [next_action], state_line(achieved), agreements[furthest])


def state_line(achieved: Signature) -> str:
    parts = {
        "location": [achieved.location],
        "inventory": sorted(achieved.inventory),
        "places": [f"{thing} in {place}" for thing, place in sorted(achieved.places.items())],
        "properties": [f"{verb} {thing}" for verb, thing in sorted(achieved.properties)],
    }
    return "; ".join(f"{name} = {', '.join(items) or 'none'}" for name, items in parts.items())


def matcher_for(env: str) -> Callable[..., Match]:
    return env_member(env, "match_state") or match_alfworld  # only ALFWorld gives None


def history_of(episode: Episode) -> tuple[list[Observation], list[str]]:
    seen = [episode.turns[0].observation, *(turn.outcome for turn in episode.turns)]
    return seen, [turn.action for turn in episode.turns]


def reference_for(episode: Episode, batch: list[Episode]) -> Reference | None:
    """The environment's or, failing that, the group's shortest win."""
    wins = [other for other in batch if other.group == episode.group and other.won]
    if episode.reference or not wins:
        return episode.reference
    seen, actions = history_of(min(wins, key=lambda win: len(win.turns)))
    done = [(action, outcome) for action, outcome in accepted(seen, actions) if action]
    observations = [seen[0], *(outcome for _, outcome in done)]
    return Reference([action for action, _ in done], observations) if done else None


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


def teacher_block(reference: Reference, match: Match, context: str) -> str:
    """Every block has the path and a caution. A match adds the state and the next action."""
    path = " -> ".join(match.shown_path or reference.actions)
    lines = ["[Privileged information]", "A path that solves this task:", path]
    if match.state and context in ("full", "no_candidate"):
        lines += ["Your state:", match.state]
    if match.candidates and context in ("full", "no_state"):
        heading = "Next, any one of these:" if match.candidates[1:] else "The path's next action:"
        lines += [heading, ", ".join(match.candidates)]
    lines += ["You may have left this path."]
    lines += ["Use it as an aid, and decide from what you observe and may do now."]
    return "\n".join([*lines, "[End of privileged information]"])


def credit(
    batch: list[Episode], score: Score, settings: Settings, state: State
) -> tuple[Credits, State]:
    """Once per update: GRPO's advantages, and the teacher's log-probabilities of routed turns."""
    advantages = common.group_advantages(batch, settings)
    credits = {turn: common.uniform_credit(turn, value) for turn, value in advantages.items()}
    matcher, matches, blocks = matcher_for(settings.env), {}, {}
    for episode in batch:
        reference = reference_for(episode, batch)
        if settings.path == "other_task":
            reference = other_reference(episode, batch)
        seen, actions = history_of(episode)
        for number, turn in enumerate(episode.turns):
            if reference:
                matches[turn] = matcher(reference, seen[: number + 1], actions[:number])
                blocks[turn] = teacher_block(reference, matches[turn], settings.context)
            match = matches.get(turn, Match())
            credits[turn].diagnostics = routing_diagnostics(turn, number, match, bool(reference))

    routed = route(matches, settings.routing)
    scored = score(routed, [blocks[turn] for turn in routed], inside=True)  # by the teacher
    for turn, logprobs in zip(routed, scored, strict=True):
        credits[turn].privileged, credits[turn].teacher_logprobs = blocks[turn], logprobs
        if settings.context in ("full", "no_state"):
            credits[turn].hint = ", ".join(matches[turn].candidates)
        gap = (logprobs - turn.logprobs).mean().item()
        credits[turn].diagnostics = {"gap": gap} | credits[turn].diagnostics | {"distilled": 1.0}
    return credits, state


# 4. The loss: L = L_GRPO + distill_coef · Σ over routed tokens of token_loss / all reply tokens.


def token_loss(new: Tensor, old: Tensor, target: Tensor) -> Tensor:
    """From [N] log-probabilities: the student's now and when it sampled, and the teacher's. The
    ratio is *not* detached: the derivative is then -ratio · gap, the policy gradient of
    KL(student || teacher). Detaching it would give a different method."""
    gap = target - new
    k3 = gap.clamp(max=20).exp() - 1 - gap  # estimates that KL, and is never negative
    ratio = (new - old).clamp(max=10).exp()  # corrects for the steps taken since sampling
    loss = ratio * k3
    return loss.where(gap <= 20, loss.detach())  # past the clamp, the derivative has the wrong sign


def extra_loss(
    student: Scores, micro: MicroBatch, credits: Credits, teacher: Policy, settings: Settings
) -> tuple[Tensor, Metrics]:
    """This micro-batch's share of the distillation term. Fewer matches give a smaller term."""
    skipped = teacher.chat.special_ids if settings.skip_special_tokens else set()
    targets, keep = [], []
    for turn in micro.turns:
        target = credits[turn].teacher_logprobs
        targets.append(turn.logprobs if target is None else target)  # a filler, never kept
        keep += [target is not None and token not in skipped for token in turn.reply_ids]
    kept = torch.tensor(keep)  # [N]
    new = student.logprobs[kept]
    old = torch.cat([turn.logprobs for turn in micro.turns])[kept].to(new)
    loss = token_loss(new, old, torch.cat(targets)[kept].to(new))
    if settings.loss == "exact":  # a variant: it runs the teacher again, over every possible token
        told = [teacher.tell(t, credits[t].privileged, inside=True) for t in micro.turns]
        loss = common.exact_kl(student, teacher, told)[kept]
    terms = {"loss": loss, "token_share": kept}
    metrics = {f"distill/{name}": x.sum().item() / micro.token_count for name, x in terms.items()}
    return settings.distill_coef * loss.sum() / micro.token_count, metrics


# 5. A control, and what only the logs need.


def other_reference(episode: Episode, batch: list[Episode]) -> Reference | None:
    """That of the batch's next episode with another goal. Where all tasks have one text, it is the
    next path that differs, and None if there is no such path."""
    start = batch.index(episode)
    others = batch[start:] + batch[:start]
    for other in others:
        if other.task.text != episode.task.text:
            return reference_for(other, batch)
    own = reference_for(episode, batch)
    for other in others:
        reference = reference_for(other, batch)
        if own and reference and reference.actions != own.actions:
            return reference
    return None


def near_miss(agreements: dict[int, dict[str, bool]]) -> Match:
    """No match, with what agreed at the position that came closest."""
    furthest_first = reversed(agreements.values())
    return Match(agreement=max(furthest_first, key=lambda parts: sum(parts.values()), default={}))


def routing_diagnostics(turn: Turn, number: int, match: Match, has_path: bool) -> dict[str, float]:
    matched = match.position is not None
    noted = {"matched": matched, "distilled": False, "has_path": has_path}
    if match.agreement is not None:  # why an ALFWorld turn did not match
        noted["state_differs"] = bool(match.agreement) and not matched
        noted["none_admissible"] = not match.agreement
        noted |= {f"agrees_{name}": agrees for name, agrees in match.agreement.items()}
    if number > 0:  # a first turn matches trivially
        noted["matched_later"] = matched
    if match.candidates:
        noted["took_candidate"] = plain_text(turn.action) in map(plain_text, match.candidates)
    return {name: float(value) for name, value in noted.items()}


def main(settings: Settings) -> None:
    watched = {"credit/matched_later": "share of turns after the first that match the path"}
    run = experiment.Run(settings, __file__, watched | experiment.GRAD_RATIO)
    policy, state = run.policy, run.state
    teacher = policy.teacher
    for update in run.remaining_updates():
        policy.warm_up(update)
        batch = common.roll_out(policy, run.env, run.tasks(update), settings)
        run.lap("rollout")
        credits, state = credit(batch, policy.score, settings, state)
        run.check(batch, credits, state)
        idle = common.idle_turns(credits, settings)  # skipped; use set() if your loss needs them
        for minibatch in common.minibatches(batch, settings, idle):
            for micro in minibatch.micro_batches:
                student = policy.forward(micro.turns)
                loss, metrics = common.grpo_loss(student, micro, credits, settings)
                if settings.distill_coef:
                    extra, extra_metrics = extra_loss(student, micro, credits, teacher, settings)
                    extra = common.fade(update, settings.fade_updates) * extra
                    run.compare_gradients(loss, extra, micro)
                    loss, metrics = loss + extra, metrics | extra_metrics
                loss.backward()
                run.log_loss(metrics)
            run.log_step(policy.step())
        run.log_update(batch, credits)
        run.evaluate_and_save(state)
    run.finish()


if __name__ == "__main__":
    experiment.launch(main, Settings)
