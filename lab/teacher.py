"""Test a rule's hint before training: how far does it raise the right action over a wrong one?

The model scores two replies to a prompt, and writes none. We report the chance that it gives the
right one of the two: with the turn's own hint, with no hint, and with the hint of another task.
teacher_turns.py writes the turns, and hints.py learns what the rule says on them.
"""

import json
import random
import shlex
import statistics
import textwrap
from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from itertools import chain, zip_longest
from typing import Any, ClassVar

import torch
from tqdm import tqdm

from agent_opd import atomic_files, console, parallel
from agent_opd.command_line import parse_settings
from agent_opd.env_loading import make_env
from agent_opd.errors import InputError
from agent_opd.model.loading import choose_device
from agent_opd.run import readability
from agent_opd.run.credit_tools import Tools, frozen_policy
from agent_opd.settings import Settings
from agent_opd.user_files import is_tiny, user_path
from common import Policy, Turn
from envs import Task
from lab import play_settings
from lab.compare import secret_flags
from lab.first_state import first_state
from lab.hints import Hint, note_hints
from lab.intervals import Estimate, as_percentages, bootstrap, over_seeds_and_tasks
from lab.scripts import Rule, load_script, split_command
from lab.teacher_turns import Choice, Trial

OWN = "its hint"
NONE = "no hint"
OTHER = "another task's hint"
_EXAMPLE_LENGTH = 400  # in characters; teacher.json has the whole text


@dataclass(frozen=True)
class Check(Settings):
    """Tell how far a rule's hint raises the right action over a wrong one, without training."""

    # the rules whose hints to test, each with any flags of its own: "smrc_sd.py --context plain"
    scripts: tuple[str, ...] = ("sdar.py", "smrc_sd.py", "uniopsd.py")
    out: str = ""  # a new folder for teacher.json, if you want that file
    # the split to use. The verdict guides a choice, so it should not use up the test tasks.
    # Without a validation split, the last training tasks stand in
    eval_split: str = "validation"
    tasks: int = 48  # how many tasks to draw
    states: int = 2  # per task, how many of the turns that have a hint are judged
    micro_batch: int = 6  # One pass holds a turn's two replies under the three conditions.

    TRAINS: ClassVar[bool] = False
    ONLY_FLAGS: ClassVar[tuple[str, ...]] = (
        "scripts",
        "out",
        "tasks",
        "states",
        *play_settings.PLAYING_FLAGS,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require("scripts", bool(self.scripts), "at least one script")
        self.require_within(2, 10_000, "tasks")
        self.require_within(1, 1000, "states")


def parse(argv: Sequence[str]) -> Check:
    return play_settings.parse(Check, argv)


def teacher(settings: Check) -> dict[str, Any]:
    """Print a table and a verdict for each script, and return the content of teacher.json."""
    rules = {_label(command): _load_rule(command, settings) for command in settings.scripts}
    folder = user_path(settings.out)
    with ExitStack() as stack:
        if settings.out:
            stack.enter_context(atomic_files.new_folder(folder))
        # A rule is judged on the kind of reference path that it trains with.
        kinds = {rule.settings.paths for rule in rules.values()}
        envs = {paths: make_env(replace(settings, paths=paths)) for paths in kinds}
        policy = frozen_policy(settings, choose_device(settings.device))
        trials = {paths: Trial(env, policy, settings.tasks) for paths, env in envs.items()}
        (split,) = {trial.split for trial in trials.values()}
        console.say(
            f"The chance that {settings.model} prefers the right action to a wrong one, on "
            f"{split} tasks of {settings.env}. Intervals are 95%, over tasks."
        )

        results = {}
        for label, rule in rules.items():
            results[label] = _judge(label, rule, trials[rule.settings.paths], policy, settings)
            console.say(_describe(label, results[label]))

        flags = play_settings.recorded_flags(policy.settings)
        flags["scripts"] = list(rules)  # The labels hold no secrets.
        content = {"split": split, "settings": flags, "scripts": results}
        if settings.out:
            atomic_files.write_texts(folder, {"teacher.json": json.dumps(content, indent=1) + "\n"})
            console.say(f"The results are in {folder}")
    return content


# 1. The rule and its hints.


def _label(command: str) -> str:
    """Return the script and its flags, without any secret."""
    script, flags = split_command(command)
    return shlex.join([script, *secret_flags.without_secrets(flags)])


def _load_rule(command: str, settings: Check) -> Rule:
    """Give the script the command's environment and model, and then its own flags."""
    name, own_flags = split_command(command)
    script = load_script(name)
    shared = [flag for flag in play_settings.PLAYING_FLAGS if flag != "eval_split"]
    shared_flags = [console.option(flag, getattr(settings, flag)) for flag in shared]
    rule_settings = parse_settings(script.Settings, [*shared_flags, *own_flags])
    for flag in shared:
        if getattr(rule_settings, flag) != getattr(settings, flag):
            raise InputError(
                f"--scripts: {console.flag(flag)} is for all scripts. Give it outside the quotes."
            )
    return Rule(script, rule_settings)


def _hints_of(rule: Rule, trial: Trial, policy: Policy) -> dict[Turn, Hint]:
    parallel.seed(rule.settings.seed)  # One rule's random draws must not depend on another's.
    tools = Tools(trial.env, policy, rule.settings)
    state = first_state(rule.script, tools, stored={})
    hints, _credits, state = note_hints(rule, trial.batch, state, tools)
    if not hints:  # A rule that speaks from its memory of earlier updates needs a second one.
        hints, _credits, state = note_hints(rule, trial.batch, state, tools)
    return hints


def _draw_turns(
    trial: Trial, hints: dict[Turn, Hint], per_task: int, rng: random.Random
) -> dict[Task, list[Turn]]:
    """Draw turns that have both a hint and a choice. Every second one is unmatched, if it can be.
    The shuffle ignores the hints, so rules that speak on the same turns are judged on the same."""
    candidates = defaultdict(list)
    seen = set()
    for turn, choice in rng.sample(list(trial.choices.items()), len(trial.choices)):
        if turn not in hints:
            continue
        key = (choice.task, turn.prompt.situation, hints[turn])
        if key not in seen:  # The episodes of a group begin alike.
            seen.add(key)
            candidates[choice.task].append(turn)

    drawn = {}
    for task, turns in candidates.items():
        matched = [turn for turn in turns if trial.choices[turn].matched]
        unmatched = [turn for turn in turns if not trial.choices[turn].matched]
        alternating = chain.from_iterable(zip_longest(matched, unmatched))
        drawn[task] = [turn for turn in alternating if turn][:per_task]
    return drawn


def _conditions(
    drawn: dict[Task, list[Turn]], hints: dict[Turn, Hint], rng: random.Random
) -> dict[Turn, dict[str, Hint]]:
    """Give each turn its three hints. A rule that tells all tasks the same has no OTHER."""
    conditions = {}
    for task, turns in drawn.items():
        foreign = [hints[turn] for other in drawn if other != task for turn in drawn[other]]
        for turn in turns:
            own = hints[turn]
            conditions[turn] = {OWN: own, NONE: Hint("", inside=False)}
            different = [hint for hint in foreign if hint != own]
            if different:
                conditions[turn][OTHER] = rng.choice(different)
    return conditions


# 2. Scoring.


def _chances(policy: Policy, choice: Choice, hints: dict[str, Hint]) -> dict[str, float]:
    """Return p(right) / (p(right) + p(wrong)) under each hint. The tokens with which both replies
    begin, such as a thought, cancel out of that."""
    # An earlier rule may have been judged on this turn, and then the prompt without a hint is done.
    new_hints = [hint for hint in hints.values() if hint not in choice.chances]
    told = []
    for hint in new_hints:
        told.append(policy.tell(choice.right, hint.text, hint.inside))
        told.append(policy.tell(choice.wrong, hint.text, hint.inside))
    totals = torch.tensor([logprobs.sum().item() for logprobs in policy.score(told)])
    chances = totals.view(len(new_hints), 2).softmax(dim=-1)[:, 0]
    choice.chances.update(zip(new_hints, chances.tolist(), strict=True))
    return {name: choice.chances[hint] for name, hint in hints.items()}


def _figures(trial: Trial, chances: dict[Turn, dict[str, float]]) -> dict[str, Any]:
    """Sum up some turns. Each figure is a mean over tasks, with its interval's two ends."""
    tasks = {trial.choices[turn].task for turn in chances}
    figures: dict[str, Any] = {"tasks": len(tasks), "turns": len(chances), "chance": {}, "lead": {}}
    if len(tasks) < 2:  # An interval needs two tasks.
        return figures

    of_turns: dict[str, dict[Task, list[float]]] = defaultdict(lambda: defaultdict(list))
    for turn, by_condition in chances.items():
        for name, chance in by_condition.items():
            of_turns[name][trial.choices[turn].task].append(chance)

    for name, by_task in of_turns.items():
        means = {task: statistics.fmean(of_task) for task, of_task in by_task.items()}
        figures["chance"][name] = bootstrap(list(means.values()), lowest=0)
        if name != OWN:  # This is the lead of the rule's own hint over a control.
            leads = [statistics.fmean(of_turns[OWN][task]) - means[task] for task in means]
            figures["lead"][name] = over_seeds_and_tasks([leads])
    return figures


def _judge(label: str, rule: Rule, trial: Trial, policy: Policy, settings: Check) -> dict[str, Any]:
    """Return one script's part of teacher.json."""
    rng = random.Random(settings.seed)
    hints = _hints_of(rule, trial, policy)
    drawn = _draw_turns(trial, hints, settings.states, rng)
    conditions = _conditions(drawn, hints, rng)
    chances = {}
    for turn in tqdm(conditions, desc=label, unit="turn", leave=False, disable=None):
        chances[turn] = _chances(policy, trial.choices[turn], conditions[turn])

    result = _figures(trial, chances)
    for kind, is_matched in (("matched", True), ("unmatched", False)):
        turns = [turn for turn in chances if trial.choices[turn].matched == is_matched]
        result[kind] = _figures(trial, {turn: chances[turn] for turn in turns})

    result["example"] = {}
    if chances:
        turn = next(iter(chances))
        result["example"] = {
            "task": trial.choices[turn].task.text,
            "hint": hints[turn].text,
            "right": trial.choices[turn].right.action,
            "wrong": trial.choices[turn].wrong.action,
        }

    result["unknown_words"] = []
    if is_tiny(settings.model):
        told = [(hint.text, hint.inside) for hint in hints.values()]
        result["unknown_words"] = readability.unknown_words(policy.chat, told, trial.batch)
    result["verdict"] = _verdict(label, rule, result, settings, trial.split)
    return result


# 3. What to tell the user.


def _verdict(label: str, rule: Rule, result: dict[str, Any], settings: Check, split: str) -> str:
    script, _flags = split_command(label)
    teach = readability.cure(user_path(script), rule.settings)
    if result["unknown_words"]:
        complaint = readability.complaint(result["unknown_words"])
        caveat = "Any effect above, good or bad, comes from its other words."
        return f"Unreadable: {complaint} {caveat} {teach}"
    if not result["lead"]:
        return (
            "Nothing to judge: fewer than two tasks got a hint. Give the text to score(), or put "
            "it in Credit.privileged. If the rule rarely speaks, raise --tasks."
        )

    improve = f"Try --tasks {4 * settings.tasks}, another wording or a larger --model."
    if is_tiny(settings.model):
        improve = f"Try --tasks {4 * settings.tasks}. Or it may not have been taught. {teach}"
    over_none = result["lead"][NONE]
    over_other = result["lead"].get(OTHER)
    if over_none.high < 0:
        return f"Harmful: the hint lowers the right action. {improve}"
    if over_none.low <= 0 and over_other and over_other.low > 0:
        return (
            "Read, but no use shown: the hint beats another task's, but its lead over no hint is "
            f"within noise. The model may know enough without it. Try --tasks {4 * settings.tasks}."
        )
    if over_none.low <= 0:
        return f"No use shown: the lead over no hint is within noise. {improve}"
    if over_other and over_other.low <= 0:
        return f"Not shown to be read: another task's hint does about as well. {improve}"

    beaten = "both controls" if over_other else "no hint. All tasks get the same one"
    comparison = _comparison(label, settings, split)
    return f"Useful: the hint beats {beaten}. Train with it: {comparison}"


def _comparison(label: str, settings: Check, split: str) -> str:
    flags = ["grpo.py", label, "--env", settings.env]
    if settings.model != "tiny":
        flags += ["--model", settings.model]
    if settings.adapter:
        flags += ["--adapter", settings.adapter]
    if settings.data != "generated":
        flags += ["--data", settings.data]
    if split == "validation":  # A first comparison should not use up the test tasks.
        flags += ["--eval-split", split]
    return f"`python -m lab compare {shlex.join(flags)} --out FOLDER`."


def _describe(label: str, result: dict[str, Any]) -> str:
    lines = [
        f"\n{label}: {result['turns']} turns of {result['tasks']} tasks, of which "
        f"{result['matched']['turns']} match the reference path"
    ]
    if result["example"]:
        lines.append("  One of them:")
    for name, text in result["example"].items():
        lines.append(f"    {name:<6}{textwrap.shorten(text, _EXAMPLE_LENGTH)}")

    if result["chance"]:
        table = [["  turns", "the teacher reads", " chance", "lead of its hint, in points"]]
        table += _rows("all", result)
        if result["matched"]["turns"] and result["unmatched"]["turns"]:
            table += _rows("matched", result["matched"])
            table += _rows("unmatched", result["unmatched"])
        lines += [line.rstrip() for line in console.aligned(table, left=(0, 1, 2, 3))]
    lines.append(result["verdict"])
    return "\n".join(lines)


def _rows(kind: str, figures: dict[str, Any]) -> list[list[str]]:
    rows = []
    for name, chance in figures["chance"].items():
        if name == OWN:
            rows.append([f"  {kind}", name, as_percentages(*chance), ""])
        else:
            rows.append(["", name, as_percentages(*chance), _points(figures["lead"][name])])
    return rows


def _points(estimate: Estimate) -> str:
    mean, low, high = estimate
    return f"{100 * mean:+.1f} ({100 * low:+.1f} to {100 * high:+.1f})"
