"""SMRC-SD: distil from a reference path only on the turns where that path still applies.

Liu, Li, Ling and Wang, "When Privileged Guidance Misaligns: State-Matched Routing and
Contextualized Self-Distillation for Multi-Turn Agents", arXiv 2608.05219.

A *reference path* is a list of actions that wins the task. The teacher is the same model with that
path added to its prompt. It scores the student's replies again, and a small loss pulls the student
towards it. But once the student has strayed from the path, such a teacher marks down sensible
actions. So a turn is distilled only if the student's state matches some position on the path, which
the paper calls *routing*. The teacher is then also told that state and the path's next action,
which the paper calls *context*.

In the paper the teacher has the student's current weights, and --preset paper keeps that. Under the
default presets, laptop and gpu, we freeze it at the starting weights (teacher_rate 0).

    python smrc_sd.py --env alfworld

We could not open the paper. All that we say of it comes from the authors' code.

These are our departures from the authors' code. Skip the list until you have read this file.
1. Our state leaves out actions that the environment rejected. As we read it, theirs does not.
2. Our state counts an action from a badly formed reply, if the environment carried it out.
3. The teacher's text always stands just before the prompt's instruction, and is in our own words.
4. The teacher's prompt is never cut.
5. The distillation term is divided by the mini-batch's token count, as GRPO's loss is.
6. The entropy bonus, a default of their framework, is a setting shared with the baselines.
7. The turn limit is the paper's 50. Their Qwen2.5 launcher inherits 30.
8. A task without a path borrows its group's shortest win (an option of theirs), or gets GRPO only.
9. The matchers for Search-QA and for any other environment are ours.
10. The teacher is frozen, except under the paper preset. A tiny model has a larger distill_coef.
11. Text after </action> leaves a reply valid, as in the other scripts. Their ALFWorld does not.
12. --teacher-rate, --fade-updates, --loss and --path are ours. The paper preset uses none of them.
13. In token_loss(), a gap above 20 gives no gradient. In their code it gives one of the wrong sign.
14. The term includes special tokens, except under the paper preset. Theirs skips them, the end
    token too, so a student can escape the term by ending every reply at once.
15. On the laptop's generated ALFWorld games, the loss is the exact KL, and the paths search for the
    task's object. The authors' paths walk straight to that object, so a turn that the student
    spends looking in another place never matches.
grpo.py lists the departures that all scripts share. You need not read it to follow this one.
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

    distill_coef: float = 0.01  # the distillation term's weight; the laptop preset has its own
    fade_updates: int = 0  # ours: that weight falls to 0 over so many updates; with 0, it stays
    routing: Literal["matched", "all", "random", "unmatched"] = "matched"  # the turns to distil
    # what the teacher is told besides the path; full is the state and the path's next action
    context: Literal["full", "plain", "no_state", "no_candidate"] = "full"
    loss: Literal["sampled", "exact"] = "sampled"  # exact (ours): the forward KL, in full
    path: Literal["own", "other_task"] = "own"  # our control, other_task, misleads the teacher
    # leave special tokens out of the distillation term; only the paper preset does so
    skip_special_tokens: bool = True
    kl_coef: float = 0.0  # weight of the KL from the reference policy; this paper has none

    # The rest of this class changes some defaults and refuses bad flags, so you can skip to
    # section 1. Each of the four tables wins over the fields and over the tables before it.

    # These are the paper's values. They replace those in the shared table, agent_opd/presets.py.
    BY_ENV: ClassVar[dict[str, dict[str, Any]]] = {
        "alfworld": {"max_new_tokens": 1024},
        "searchqa": {"kl_coef": 0.0},
        "python": {"kl_coef": 0.0},
    }
    # With the authors' values a student can collapse, so two presets differ: departures 10 and 14.
    BY_FLAG = {
        "preset": {
            "laptop": {"teacher_rate": 0.0, "skip_special_tokens": False},
            "gpu": {"teacher_rate": 0.0, "skip_special_tokens": False},
        }
    }
    # Our defaults for the tiny model. On it, the paper's weight gives only 1% of GRPO's gradient.
    LAPTOP: ClassVar[dict[str, Any]] = {"distill_coef": 0.1}
    LAPTOP_BY_ENV = {
        "workshop": {"distill_coef": 0.3},
        "alfworld": {  # departure 15
            "paths": "searching",
            "loss": "exact",
            "distill_coef": 1.0,
            "updates": 12,  # These take as long as 36 of GRPO's.
            "eval_every": 6,
        },
        "python": {"distill_coef": 0.01},  # This teacher miscopies numbers, so 0.1 does harm.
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


# 1. A *signature* sums up what a list of ALFWorld actions has achieved, from their text alone.
# ALFWorld is a household game, in which a path may be: go to desk 1, take mug 1 from desk 1, go to
# shelf 2, move mug 1 to shelf 2.

OPPOSITE = {"heat": "cool", "cool": "heat"}


@dataclass
class Signature:
    location: str
    inventory: set[str] = field(default_factory=set)
    places: dict[str, str] = field(default_factory=dict)  # such as {"mug 1": "shelf 2"}
    properties: set[tuple[str, str]] = field(default_factory=set)  # such as {("heat", "mug 1")}
    used: set[str] = field(default_factory=set)  # such as {"desklamp 1"}


def signature(actions: Sequence[str], start: str, tracked: set[str] | None = None) -> Signature:
    """Follow the actions. The location is `start` until a "go to" replaces it. If `tracked` is
    given, keep the places and properties of only those objects."""
    achieved = Signature(start)
    for action in actions:
        apply_action(achieved, plain_text(action))  # plain_text() evens out case and spaces.
    if tracked is not None:
        achieved.places = {
            thing: place for thing, place in achieved.places.items() if thing in tracked
        }
        achieved.properties = {
            (verb, thing) for verb, thing in achieved.properties if thing in tracked
        }
    return achieved


def apply_action(achieved: Signature, action: str) -> None:
    if found := re.fullmatch("go to (.+)", action):
        achieved.location = found[1]
    elif found := re.fullmatch("take (.+?) from .+", action):
        thing = found[1]
        achieved.inventory.add(thing)
        achieved.places[thing] = "inventory"
    elif found := re.fullmatch("(?:move|put) (.+?) (?:to|in|on) (.+)", action):
        thing, place = found.groups()
        achieved.inventory.discard(thing)
        achieved.places[thing] = place
    elif found := re.fullmatch("(clean|heat|cool|slice) (.+?) with .+", action):
        verb, thing = found.groups()
        achieved.properties.add((verb, thing))
        if verb in OPPOSITE:
            achieved.properties.discard((OPPOSITE[verb], thing))
    elif found := re.fullmatch("use (.+)", action):
        achieved.used.add(found[1])


# 2. A *matcher* finds the furthest position on the path that fits the student's state. Position k
# is the state after the path's first k actions. A matcher looks only at what came before a turn, so
# neither the turn's own action nor the reward plays a part. It returns a Match, which has:
#
#     position     that k, or None if no position fits
#     candidates   the actions that would go on from there
#     state        the student's state, as one line of text
#     agreement    which parts of the two signatures agreed, for the logs
#     shown_path   a path to show the teacher in place of the real one; only Search-QA uses it
#
# This is ALFWorld's matcher. Those of the other environments are in agent_opd/matchers.py.


def agreement(student: Signature, on_path: Signature) -> dict[str, bool]:
    """Compare two signatures. The location and the inventory must be equal. In the other three
    parts, the student may have done more than the path, but not less."""
    return {
        "location": student.location == on_path.location,
        "inventory": student.inventory == on_path.inventory,
        # On sets, a <= b means that all of a is also in b.
        "places": on_path.places.items() <= student.places.items(),
        "properties": on_path.properties <= student.properties,
        "used": on_path.used <= student.used,
    }


def match_alfworld(reference: Reference, seen: list[Observation], actions: list[str]) -> Match:
    """`actions` holds the student's so far. `seen` has the first observation and one after each."""
    path = reference.actions
    student = student_signature(path, seen, actions)
    # These are the actions that the environment allows now, by their plain text.
    admissible = {plain_text(action): action for action in seen[-1].admissible}

    agreements = {}
    for position, next_action in enumerate(path):
        if plain_text(next_action) in admissible:  # The student must be able to take it now.
            agreements[position] = agreement(student, path_signature(path, position))

    fitting = [position for position, parts in agreements.items() if all(parts.values())]
    if not fitting:
        return near_miss(agreements)  # Its position is None.
    furthest = max(fitting)
    # A signature ignores what is open. So at a closed drawer, a path that searches fits both before
    # and after its "open", and we take the earlier position. A straight path never fits at both.
    previous = furthest - 1
    if previous in fitting and path[previous].startswith("open "):
        furthest = previous
    return Match(
        position=furthest,
        candidates=[admissible[plain_text(path[furthest])]],
        state=state_line(student),
        agreement=agreements[furthest],
    )


# A signature's location is the place of the latest "go to". These two stand in for it only until
# the first one. As in the authors' code, an agent is in the MIDDLE while it still sees the game's
# opening text, and in an UNKNOWN place after an action such as "inventory".
MIDDLE = "middle of a room"
UNKNOWN = "unknown"


def path_signature(path: list[str], position: int) -> Signature:
    start = MIDDLE if position == 0 else UNKNOWN
    return signature(path[:position], start)


def student_signature(path: list[str], seen: list[Observation], actions: list[str]) -> Signature:
    """Sum up the student's actions that worked."""
    worked = []
    latest = seen[0]
    for action, observation in accepted(seen, actions):  # It leaves out the actions that failed.
        worked.append(action)
        latest = observation
    start = MIDDLE if MIDDLE in plain_text(latest.text) else UNKNOWN
    return signature(worked, start, tracked=handled_objects(path))


def handled_objects(path: list[str]) -> set[str]:
    """Find the objects that the path moves or treats. We track their places and properties."""
    achieved = signature(path, start="")  # The location plays no part here.
    return set(achieved.places) | {thing for _verb, thing in achieved.properties}


def state_line(achieved: Signature) -> str:
    """Write a signature as "location = desk 1; inventory = mug 1; ..."."""
    parts = {
        "location": [achieved.location],
        "inventory": sorted(achieved.inventory),
        "places": [f"{thing} in {place}" for thing, place in sorted(achieved.places.items())],
        "properties": [f"{verb} {thing}" for verb, thing in sorted(achieved.properties)],
    }
    texts = []
    for name, items in parts.items():
        listed = ", ".join(items) or "none"
        texts.append(f"{name} = {listed}")
    return "; ".join(texts)


def matcher_for(env: str) -> Callable[..., Match]:
    """Return the environment's own matcher if it has one, and otherwise ALFWorld's."""
    return env_member(env, "match_state") or match_alfworld


def history_of(episode: Episode) -> tuple[list[Observation], list[str]]:
    """Return the whole episode's `seen` and `actions`, in the form that a matcher takes."""
    seen = [episode.turns[0].observation] + [turn.outcome for turn in episode.turns]
    actions = [turn.action for turn in episode.turns]
    return seen, actions


def reference_for(episode: Episode, batch: list[Episode]) -> Reference | None:
    """Return the environment's reference path. If it has none, use the group's shortest win."""
    if episode.reference:
        return episode.reference
    wins = [other for other in batch if other.group == episode.group and other.won]
    if not wins:
        return None

    shortest_win = min(wins, key=lambda win: len(win.turns))
    seen, actions = history_of(shortest_win)
    path = []
    observations = [seen[0]]
    for action, outcome in accepted(seen, actions):
        if action:  # A badly formed reply may have none.
            path.append(action)
            observations.append(outcome)
    return Reference(path, observations) if path else None


# 3. Routing chooses the turns to distil, and the teacher scores those.


def route(matches: dict[Turn, Match], routing: str) -> list[Turn]:
    """Choose among the turns whose task has a path. "matched" is the method itself."""
    turns = list(matches)
    matched = [turn for turn in turns if matches[turn].position is not None]
    if routing == "matched":
        return matched
    if routing == "unmatched":
        return [turn for turn in turns if matches[turn].position is None]
    if routing == "random":  # This control takes as many turns as matched, but at random.
        shuffled = [turns[index] for index in torch.randperm(len(turns)).tolist()]
        return shuffled[: len(matched)]
    return turns


def teacher_block(reference: Reference, match: Match, context: str) -> str:
    """Write the privileged text. "full" is the method itself. Other contexts leave parts out."""
    path = match.shown_path or reference.actions
    lines = ["[Privileged information]", "A path that solves this task:", " -> ".join(path)]
    if match.state and context in ("full", "no_candidate"):
        lines.append("Your state:")
        lines.append(match.state)
    if match.candidates and context in ("full", "no_state"):
        has_several = len(match.candidates) > 1
        lines.append("Next, any one of these:" if has_several else "The path's next action:")
        lines.append(", ".join(match.candidates))
    lines.append("You may have left this path.")
    lines.append("Use it as an aid, and decide from what you observe and may do now.")
    lines.append("[End of privileged information]")
    return "\n".join(lines)


def credit(
    batch: list[Episode], score: Score, settings: Settings, state: State
) -> tuple[Credits, State]:
    """Give each turn GRPO's advantage, and each routed turn the teacher's log-probabilities.
    `score` is Policy.score. Other methods carry values between updates in the argument `state`,
    which we just pass through."""
    advantages = common.group_advantages(batch, settings)
    credits = {turn: common.uniform_credit(turn, value) for turn, value in advantages.items()}

    # Match each turn's state against the path, and write what its teacher would be told.
    matcher = matcher_for(settings.env)
    matches = {}
    blocks = {}
    for episode in batch:
        if settings.path == "own":
            reference = reference_for(episode, batch)
        else:  # This control is in section 5.
            reference = other_reference(episode, batch)
        if reference is None:
            continue
        seen, actions = history_of(episode)
        for i, turn in enumerate(episode.turns):
            # The matcher sees only what came before turn i.
            matches[turn] = matcher(reference, seen[: i + 1], actions[:i])
            blocks[turn] = teacher_block(reference, matches[turn], settings.context)

    # The teacher scores the routed turns, with the block inside the prompt, before its instruction.
    routed = route(matches, settings.routing)
    scored = score(routed, [blocks[turn] for turn in routed], inside=True)
    for turn, teacher_logprobs in zip(routed, scored, strict=True):
        credits[turn].privileged = blocks[turn]
        credits[turn].teacher_logprobs = teacher_logprobs

    note_routing(batch, credits, matches, settings)
    return credits, state


# 4. The loss is GRPO's, plus distill_coef times this term:
#
#     the sum of token_loss() over the routed turns' tokens / all the mini-batch's reply tokens
#
# So a mini-batch with fewer matches has a smaller term.


def token_loss(new: Tensor, old: Tensor, target: Tensor) -> Tensor:
    """Estimate KL(student || teacher) at each of N tokens, from three log-probabilities of each:
    the student's now (`new`), the student's when it sampled (`old`), and the teacher's (`target`).

        loss = ratio · (exp(gap) - 1 - gap),  with gap = target - new and ratio = exp(new - old)
    """
    gap = target - new
    k3 = gap.clamp(max=20).exp() - 1 - gap  # the "k3" estimator of that KL: exp(gap) - 1 - gap
    ratio = (new - old).clamp(max=10).exp()  # It corrects for the optimiser steps since sampling.
    # The gradient flows through both factors. By the product rule, the derivative of ratio · k3 by
    # `new` comes to just -ratio · gap. So the gap acts like an advantage in PPO: a token becomes
    # likelier if the teacher finds it likelier than the student does, and otherwise less likely.
    loss = ratio * k3
    # Where the clamp on the gap acts, the derivative has the wrong sign, so we stop it there.
    return torch.where(gap <= 20, loss, loss.detach())


def extra_loss(
    student: Scores, micro: MicroBatch, credits: Credits, teacher: Policy, settings: Settings
) -> tuple[Tensor, Metrics]:
    """Compute this micro-batch's share of the distillation term."""
    skipped_ids = teacher.chat.special_ids if settings.skip_special_tokens else set()
    targets = []
    flags = []  # For each of the N reply tokens, this says whether it is distilled.
    for turn in micro.turns:
        teacher_logprobs = credits[turn].teacher_logprobs
        if teacher_logprobs is None:  # The turn was not routed. The zeros only fill its place.
            targets.append(torch.zeros_like(turn.logprobs))
            flags += [False] * len(turn.reply_ids)
        else:
            targets.append(teacher_logprobs)
            flags += [token not in skipped_ids for token in turn.reply_ids]
    is_distilled = torch.tensor(flags)  # [N]

    if settings.loss == "sampled":
        new = student.logprobs[is_distilled]  # Only this carries a gradient.
        old = torch.cat([turn.logprobs for turn in micro.turns])[is_distilled].to(new)
        target = torch.cat(targets)[is_distilled].to(new)
        losses = token_loss(new, old, target)
    else:  # This variant runs the teacher again, and compares the whole distributions.
        told = [teacher.tell(turn, credits[turn].privileged, inside=True) for turn in micro.turns]
        losses = common.exact_kl(student, teacher, told)[is_distilled]

    metrics = {
        "distill/loss": losses.sum().item() / micro.token_count,
        "distill/token_share": sum(flags) / micro.token_count,
    }
    return settings.distill_coef * losses.sum() / micro.token_count, metrics


# 5. A control and the logs. They are no part of the method, so you can skip to main().


def other_reference(episode: Episode, batch: list[Episode]) -> Reference | None:
    """Return the path of the batch's next episode that has another goal. Where all tasks have the
    same text, return the next path that differs, or None if there is none."""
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
    """Return a Match without a position, which notes what agreed where the most parts did."""
    furthest_first = reversed(agreements.values())
    closest = max(furthest_first, key=lambda parts: sum(parts.values()), default={})
    return Match(agreement=closest)


def note_routing(
    batch: list[Episode], credits: Credits, matches: dict[Turn, Match], settings: Settings
) -> None:
    """Fill in each turn's diagnostics, and its hint for the report."""
    for episode in batch:
        for number, turn in enumerate(episode.turns):
            match = matches.get(turn, Match())
            diagnostics = credits[turn].diagnostics
            teacher_logprobs = credits[turn].teacher_logprobs
            if teacher_logprobs is not None:
                diagnostics["gap"] = (teacher_logprobs - turn.logprobs).mean().item()
                if settings.context in ("full", "no_state"):
                    credits[turn].hint = ", ".join(match.candidates)
            diagnostics["matched"] = float(match.position is not None)
            diagnostics["distilled"] = float(teacher_logprobs is not None)
            diagnostics["has_path"] = float(turn in matches)
            diagnostics.update(match_diagnostics(turn, number, match))


def match_diagnostics(turn: Turn, number: int, match: Match) -> dict[str, float]:
    matched = match.position is not None
    facts = {}
    if match.agreement is not None:  # These say why an ALFWorld turn did not match.
        facts["state_differs"] = bool(match.agreement) and not matched
        facts["none_admissible"] = not match.agreement
        for part, agrees in match.agreement.items():
            facts[f"agrees_{part}"] = agrees
    if number > 0:  # A first turn nearly always matches, so it says little.
        facts["matched_later"] = matched
    if match.candidates:
        candidates = [plain_text(action) for action in match.candidates]
        facts["took_candidate"] = plain_text(turn.action) in candidates
    return {name: float(is_true) for name, is_true in facts.items()}


# 6. The training loop.

# The run prints these metrics on each update's line.
WATCHED = {
    "credit/matched_later": "share of turns after the first that match the path",
    **experiment.GRAD_RATIO,
}


def main(settings: Settings) -> None:
    """Train. `run` loads the model and the tasks, and it checks, logs, evaluates and saves."""
    run = experiment.Run(settings, __file__, WATCHED)
    policy = run.policy
    state = run.state  # whatever credit() carries from one update to the next
    teacher = policy.teacher  # This is for extra_loss(). policy.score finds the teacher itself.
    for update in run.remaining_updates():
        policy.warm_up(update)  # This sets the learning rate.
        batch = common.roll_out(policy, run.env, run.tasks(update), settings)
        run.lap("rollout")
        credits, state = credit(batch, policy.score, settings, state)
        run.check(batch, credits, state)
        idle = common.idle_turns(credits, settings)  # These get no forward pass.
        for minibatch in common.minibatches(batch, settings, idle):
            for micro in minibatch.micro_batches:
                student = policy.forward(micro.turns)
                loss, metrics = common.grpo_loss(student, micro, credits, settings)
                if settings.distill_coef:
                    extra, extra_metrics = extra_loss(student, micro, credits, teacher, settings)
                    extra = common.fade(update, settings.fade_updates) * extra
                    run.compare_gradients(loss, extra, micro)  # This is only for the logs.
                    loss = loss + extra
                    metrics.update(extra_metrics)
                loss.backward()
                run.log_loss(metrics)
            step_metrics = policy.step()
            run.log_step(step_metrics)
        run.log_update(batch, credits)
        run.evaluate_and_save(state)
    run.finish()


if __name__ == "__main__":
    experiment.launch(main, Settings)
