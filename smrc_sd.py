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
9. The matchers for Search-QA and for any other environment are ours.
10. The laptop preset has ten times their distill_coef, and the KL term of the other scripts.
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
from envs import Observation, Reference
from experiment import State
from settings import Settings as SharedSettings
from worlds.searchqa.rules import mentions


@dataclass(frozen=True)
class Settings(SharedSettings):
    """Train an agent with SMRC-SD. FullPath-SD is --routing all --context plain, and the random
    control is --routing random --context plain. docs/methods.md lists all eight variants."""

    distill_coef: float = 0.01  # the weight of the distillation term
    routing: Literal["matched", "all", "random", "unmatched"] = "matched"  # the turns to distil
    context: Literal["full", "plain", "no_state", "no_candidate"] = "full"  # told on a match
    kl_coef: float = 0.0  # weight of the KL from the starting model; this paper has none

    BY_ENV: ClassVar[dict[str, dict[str, Any]]] = {
        "alfworld": {"max_new_tokens": 1024},
        "searchqa": {"kl_coef": 0.0},
        "python": {"kl_coef": 0.0},
    }
    # On the tiny model the paper's weight gives about 1% of GRPO's gradient, too little to see.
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


def accepted(seen: Sequence[Observation], actions: Sequence[str]) -> list[tuple[str, Observation]]:
    """The actions that the world did not reject, with its replies. Throughout, `seen` holds the
    first observation and then the reply to each of `actions`."""
    return [
        (action, reply)
        for before, action, reply in zip(seen, actions, seen[1:], strict=False)
        if "nothing happens" not in normalise(reply.text) and on_offer(action, before)
    ]


def on_offer(action: str, now: Observation) -> bool:
    return not now.admissible or normalise(action) in map(normalise, now.admissible)


# 2. The matchers: the furthest position on the path that the student's state fits. They run before
# a turn's action, so neither that action nor the reward plays a part.


@dataclass
class Match:
    position: int | None = None  # how many of the path's actions count as done
    candidates: list[str] = field(default_factory=list)  # the actions that would go on from there
    state: str = ""  # the student's, in a line for the teacher
    agreement: dict[str, bool] | None = None  # by field, at the closest position
    shown_path: list[str] | None = None  # if the teacher may not see all of it


def agreement(student: Signature, reference: Signature) -> dict[str, bool]:
    """Extra progress is allowed: the student may have moved, treated or used more."""
    return {
        "location": student.location == reference.location,
        "inventory": student.inventory == reference.inventory,
        "places": reference.places.items() <= student.places.items(),
        "properties": reference.properties <= student.properties,
        "used": reference.used <= student.used,
    }


def match_alfworld(reference: Reference, seen: list[Observation], actions: list[str]) -> Match:
    path, done = reference.actions, accepted(seen, actions)
    whole = signature(path, MIDDLE)
    tracked = {*whole.places, *(thing for _, thing in whole.properties)}
    latest = normalise((done[-1][1] if done else seen[0]).text)
    state = signature(
        [action for action, _ in done], MIDDLE if MIDDLE in latest else "unknown", tracked
    )

    spelling = {normalise(action): action for action in seen[-1].admissible}
    fits = {  # only the positions whose action can be taken now
        position: agreement(state, signature(path[:position], "unknown" if position else MIDDLE))
        for position, action in enumerate(path)
        if normalise(action) in spelling
    }
    if not fits:
        return Match(agreement={})
    closest = max(fits, key=lambda position: (sum(fits[position].values()), position))
    if not all(fits[closest].values()):
        return Match(agreement=fits[closest])
    return Match(closest, [spelling[normalise(path[closest])]], state_line(state), fits[closest])


def state_line(state: Signature) -> str:
    parts = {
        "location": [state.location],
        "inventory": sorted(state.inventory),
        "places": [f"{thing} in {place}" for thing, place in sorted(state.places.items())],
        "properties": [f"{verb} {thing}" for verb, thing in sorted(state.properties)],
    }
    return "; ".join(f"{name} = {', '.join(items) or 'none'}" for name, items in parts.items())


def match_webshop(reference: Reference, seen: list[Observation], actions: list[str]) -> Match:
    """The signature is the shop's own state. The query and the page number play no part."""
    state, offered = seen[-1].state, set(map(normalise, seen[-1].admissible))
    asin, page = reference.target["asin"], state["page_type"]
    if page == "search_home" and "search[<your query>]" in offered:  # many queries would do
        return Match(0, [], f"the search page; one query that works is {reference.actions[0]}")
    if page == "search_results" and normalise(f"click[{asin}]") in offered:
        return Match(1, [f"click[{asin}]"], f"the results list {asin}")

    wanted, chosen = (
        sorted((normalise(name), normalise(value)) for name, value in source["options"].items())
        for source in (reference.target, state)
    )
    left = [value for name, value in wanted if (name, value) not in chosen]
    candidates = [f"click[{name}]" for name in dict.fromkeys(left or ["buy now"])]
    on_target = page == "item_page" and normalise(state["asin"]) == normalise(asin)
    if not (on_target and {*chosen} <= {*wanted} and {*candidates} <= offered):
        return Match()
    done, to_do = ", ".join(value for _, value in chosen), ", ".join(left)
    line = f"product = {asin}; chosen = {done or 'none'}; left = {to_do or 'only buying'}"
    return Match(2 + len(chosen), candidates, line)


def match_search(reference: Reference, seen: list[Observation], actions: list[str]) -> Match:
    """Ours. Each search of the path has a key passage, and counts as done once the student has
    retrieved that passage, by whatever query."""
    answer = reference.actions[-1]
    answers = reference.target.get("answers") or [re.sub("</?answer>", "", answer)]
    path, keys, known = [], [], set[str]()
    for action, reply in zip(reference.actions, reference.observations[1:], strict=True):
        if new := [text for text in reply.state.get("passages", []) if text not in known]:
            keys.append(next((text for text in new if mentions(text, answers)), new[0]))
            path.append(action)
            known.update(new)

    retrieved = {text for reply in seen for text in reply.state.get("passages", [])}
    position = next((k for k, key in enumerate(keys) if key not in retrieved), len(keys))
    fits = position > 0 or not any(action.startswith("<search>") for action in actions)
    # A teacher that knew the answer any sooner would reward guessing.
    path.append(answer if fits and position == len(keys) else "<answer>?</answer>")
    if not fits:
        return Match(shown_path=path)
    titles = ", ".join(key.partition("\n")[0] for key in keys[:position])
    return Match(position, [path[position]], f"found = {titles or 'none'}", shown_path=path)


def match_history(reference: Reference, seen: list[Observation], actions: list[str]) -> Match:
    """Ours, for any environment: the student has taken the path's actions so far in order, and
    sees what the path saw there. Progress that was later undone goes unnoticed."""
    path, done, reached = reference.actions, accepted(seen, actions), 0
    for action, _ in done:
        reached += reached < len(path) - 1 and normalise(action) == normalise(path[reached])
    latest = normalise((done[-1][1] if done else seen[0]).text)
    for k in reversed(range(reached + 1)):
        if normalise(reference.observations[k].text) == latest and on_offer(path[k], seen[-1]):
            return Match(k, [path[k]], f"done = {' -> '.join(path[:k]) or 'none'}")
    return Match()


MATCHERS = {"alfworld": match_alfworld, "webshop": match_webshop, "searchqa": match_search}


def history_of(episode: Episode) -> tuple[list[Observation], list[str]]:
    seen = [episode.turns[0].observation, *(turn.outcome for turn in episode.turns)]
    return seen, [turn.action for turn in episode.turns]


def reference_for(episode: Episode, batch: list[Episode]) -> Reference | None:
    """The environment's or, ours, the group's shortest win."""
    wins = [other for other in batch if other.group == episode.group and other.won]
    if episode.reference or not wins:
        return episode.reference
    seen, actions = history_of(min(wins, key=lambda win: len(win.turns)))
    done = [(action, reply) for action, reply in accepted(seen, actions) if action]
    replies = [seen[0], *(reply for _, reply in done)]
    return Reference([action for action, _ in done], replies) if done else None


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
    """An unmatched turn always gets the plain block: the whole path, and a caution."""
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
    matcher, matches, blocks = MATCHERS.get(settings.env, match_history), {}, {}
    for episode in batch:
        reference, (seen, actions) = reference_for(episode, batch), history_of(episode)
        for number, turn in enumerate(episode.turns):
            match = Match()
            if reference:
                match = matches[turn] = matcher(reference, seen[: number + 1], actions[:number])
                blocks[turn] = teacher_block(reference, match, settings.context)
            credits[turn].diagnostics = routing_diagnostics(turn, number, match, bool(reference))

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
    if match.agreement is not None:  # why an ALFWorld turn did not match
        noted["state_differs"] = bool(match.agreement) and not matched
        noted["none_admissible"] = not match.agreement
        noted |= {f"agrees_{name}": agrees for name, agrees in match.agreement.items()}
    if number > 0:  # the first turn always matches
        noted["matched_later"] = matched
    if match.candidates:
        noted["took_candidate"] = normalise(turn.action) in map(normalise, match.candidates)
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
