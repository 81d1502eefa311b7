"""Teach a tiny model to read the hints of a user's rule, and keep all else that it does.

The loss has two parts. Where a hint calls for an action, the model imitates that action. Everywhere
else, a KL term holds it to the starting model: without a hint, and with the shipped wordings.
"""

import random
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path

from torch import Tensor

import common
from agent_opd import console
from agent_opd.env_loading import make_env
from agent_opd.errors import InputError
from agent_opd.settings import Settings
from common import Policy
from lab.hints import Hint
from lab.scripts import Rule
from lab.warmstart import imitation, new_words
from lab.warmstart.hint_lessons import HintedTurn, HintLessons, own_example
from lab.warmstart.lessons import Example

_HINTS_PER_STEP = 32
_KEPT_PER_STEP = 24  # pairs from _kept_examples(), for the KL term
_SHIPPED_PER_PLAIN = 2  # how many of those have one of our hints, for each that has no hint
_KL_WEIGHT = 4.0  # A new hint that resembles an old one would otherwise overwrite its reading.


def teach(start: Policy, rules: dict[str, Rule], settings: Settings, steps: int) -> Policy:
    """Return the taught policy. It takes over the model of `start`, so do not use that again."""
    on_walks = settings.env == "workshop"
    if on_walks:
        settings = replace(settings, data="walks")
    if any(rule.settings.paths == "searching" for rule in rules.values()):
        settings = replace(settings, paths="searching")  # A hint with such a path is far longer.
    env = make_env(settings)
    turn_count = _HINTS_PER_STEP * steps
    console.say(
        f"Playing {turn_count:,} turns to collect hints, and then training for {steps:,} steps. On "
        "one core, the default steps take about 2 minutes in the workshop, and 5 on ALFWorld."
    )
    lessons = HintLessons(rules, start, env, turn_count, on_walks)

    rng = random.Random(settings.seed)
    taught = _teachable(lessons)
    console.say(f"Teaching {len(taught):,} hints, such as {taught[0].hint.text!r}")

    policy = _with_new_words(start, rules, lessons.hinted, settings)
    frozen = policy.frozen()
    obeying = _obeying_examples(lessons, taught, rng)
    kept = _kept_examples(lessons, rng)

    def next_loss() -> Tensor:
        examples = islice(obeying, _HINTS_PER_STEP)
        turns = [imitation.as_turn(env, policy, example) for example in examples]
        cross_entropy = -policy.forward(turns).logprobs.mean()

        student_turns = []
        start_turns = []
        for for_student, for_start in islice(kept, _KEPT_PER_STEP):
            student_turns.append(imitation.as_turn(env, policy, for_student))
            start_turns.append(imitation.as_turn(env, policy, for_start))
        kl = common.exact_kl(policy.forward(student_turns), frozen, start_turns)
        return cross_entropy + _KL_WEIGHT * kl.mean()

    imitation.minimise(policy, next_loss, steps, use_muon=True)
    return policy


def _teachable(lessons: HintLessons) -> list[HintedTurn]:
    if not any(turn.right_action for turn in lessons.turns):
        raise InputError(
            "--scripts needs to know the right actions. Give the environment a reference_path() "
            "or a scripted_player."
        )
    teachable = [hinted for hinted in lessons.hinted if lessons.obeying(hinted)]
    if not teachable:
        raise InputError(
            "a tiny model can learn only a hint that names the right action or its object, and "
            f"none does. One is {lessons.hinted[0].hint.text!r}. Name the action, or train a "
            "pretrained --model."
        )
    return teachable


def _with_new_words(
    start: Policy, rules: dict[str, Rule], hinted: list[HintedTurn], settings: Settings
) -> Policy:
    # The tokenizer meets each hint with the newlines that common.teacher_prompt() adds.
    hints = []
    for hinted_turn in hinted:
        hint = hinted_turn.hint
        hints.append(f"\n{hint.text}" if hint.inside else f"{hint.text}\n\n")
    strings = []
    for rule in rules.values():
        strings += new_words.strings_in(Path(str(rule.script.__file__)))
    tokenizer = new_words.extend_tokenizer(start.chat.tokenizer, hints, strings)
    new_words.extend_embeddings(start.model, tokenizer)
    start.model.generation_config = start.own_generation_config
    return Policy(start.model, tokenizer, replace(settings, temperature=1.0))


def _obeying_examples(
    lessons: HintLessons, taught: list[HintedTurn], rng: random.Random
) -> Iterator[Example]:
    while True:
        for hinted in rng.sample(taught, len(taught)):
            example = lessons.obeying(hinted)
            if example:
                yield example


def _kept_examples(lessons: HintLessons, rng: random.Random) -> Iterator[tuple[Example, Example]]:
    """Yield pairs: on the first example, the model should do what the start does on the second."""
    no_hint = Hint("", inside=False)
    while True:
        # Drawing batches first gives each of our rules the same share, however often it speaks.
        batch_count = min(_SHIPPED_PER_PLAIN, len(lessons.shipped))
        for of_batch in rng.sample(lessons.shipped, batch_count):
            shipped = rng.choice(of_batch)
            with_old_hint = own_example(shipped.turn, shipped.hint)
            yield with_old_hint, with_old_hint

        without_hint = own_example(rng.choice(lessons.turns), no_hint)
        yield without_hint, without_hint

        hinted = rng.choice(lessons.hinted)
        if not lessons.obeying(hinted):  # A hint that calls for no action should change nothing.
            yield own_example(hinted.turn, hinted.hint), own_example(hinted.turn, no_hint)
