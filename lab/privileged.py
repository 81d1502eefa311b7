"""Privileged text as the methods write it, and the same text made to say something wrong."""

import copy
import random
import re
from collections.abc import Sequence
from functools import cache
from os.path import commonprefix

import smrc_sd
import uniopsd
from agent_opd.matchers import Match
from envs import Env, Observation, Task

KINDS = ("skills", "path", "peer")
Swaps = dict[str, str]  # a right action -> the one that the text is to name in its place


class Privileged:
    """`others` are the tasks whose actions stand in as wrong ones, where a world lists none."""

    def __init__(self, env: Env, env_name: str, others: Sequence[Task]) -> None:
        self._env, self._others = env, others
        self._matcher = smrc_sd.matcher_for(env_name)
        self.reference = cache(env.reference)

    def match(self, task: Task, seen: list[Observation], actions: list[str]) -> Match:
        reference = self.reference(task)
        return self._matcher(reference, seen, actions) if reference else Match()

    def text(
        self, kind: str, task: Task, match: Match, peer: list[str], context: str = "full"
    ) -> str:
        if kind == "path" and (reference := self.reference(task)):
            return smrc_sd.teacher_block(reference, match, context)
        return uniopsd.hindsight_context(peer) if kind == "peer" else self._env.skills(task)

    def wrong_action(self, action: str, now: Observation, rng: random.Random) -> str:
        """Another of the same verb, if there is one. The action itself if there is no other."""
        options = list(now.admissible) if action in now.admissible else []
        for other in () if options else rng.sample(self._others, min(len(self._others), 8)):
            options += reference.actions if (reference := self.reference(other)) else []
        options = [option for option in options if option != action]
        alike = [option for option in options if _verb(option) == _verb(action)]
        return rng.choice(alike or options or [action])


def swapped(text: str, swaps: Swaps) -> str:
    """Only what differs is replaced, but everywhere: a path that now goes to another place also
    takes the object from there. Two words always stay together, as in "shelf 1"."""
    tails: Swaps = {}
    for pair in swaps.items():
        right, wrong = (action.split(" ") for action in pair)
        start = max(min(len(commonprefix([right, wrong])), len(right) - 2, len(wrong) - 2), 0)
        tails.setdefault(" ".join(right[start:]), " ".join(wrong[start:]))
    pattern = "|".join(map(re.escape, sorted(tails, key=len, reverse=True)))
    return re.sub(rf"(?<!\w)(?:{pattern})(?!\w)", lambda found: tails[found[0]], text)


def replay(env: Env, task: Task, actions: Sequence[str]) -> list[Observation]:
    """The first observation and each reply, up to the episode's end."""
    world = copy.copy(env)
    try:
        seen = [world.reset(task)]
        for action in actions:
            if not (seen[-1].won or seen[-1].done):
                offered = seen[-1].admissible
                spelt = (x for x in offered if x.lower() == action.lower())  # as a reply's would be
                seen.append(world.step(action if action in offered else next(spelt, action)))
        return seen
    finally:
        world.close()


def _verb(action: str) -> list[str]:
    return re.findall(r"\w+", action)[:1]
