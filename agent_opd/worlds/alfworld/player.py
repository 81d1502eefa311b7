"""A scripted ALFWorld player, which `lab warmstart` teaches a tiny model to imitate.

It knows how each type of task is done, and searches the likeliest places first. Like a model, it
reads only the prompt, so it remembers only the last few observations.

Its thought is a few keywords, such as "heat shelf apple absent drawer 1": the task's type, the
target, the object, a status and, while it searches, the place where it is.
"""

import re
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from agent_opd.errors import InputError

_APPLIANCES = {"cool": "fridge", "heat": "microwave", "clean": "sinkbasin"}
_TREAT = "(?:clean|heat|cool)"
# This finds the object and the target in a sentence such as "put a hot apple in shelf."
_OBJECT_AND_TARGET = re.compile(r" (?:a|some|two|at|the) (?:clean |hot |cool )?(\w+) .* (\w+)\.")
# The order is by how often a turn spent there finds the object, in 600 official training games.
_LIKELIEST_FIRST = (
    "desk diningtable tvstand dresser toilet countertop coffeetable cart sidetable bed sofa "
    "bathtubbasin fridge armchair sinkbasin ottoman shelf garbagecan handtowelholder "
    "coffeemachine stoveburner safe microwave toiletpaperhanger towelholder cabinet drawer"
)
_RANK = {kind: rank for rank, kind in enumerate(_LIKELIEST_FIRST.split())}


def decide(
    task: Any, recent: Sequence[str], offered: Sequence[str], told: Sequence[str] = ()
) -> tuple[str, str]:
    """Return a thought and an action for an envs.Task.

    `recent` holds the last observations and `offered` the admissible actions. If the prompt shows
    a reference path or another episode, `told` holds its actions.
    """
    recent = [text for text in recent if text != "Nothing happens."]
    if not recent:
        recent = [""]
    named = _OBJECT_AND_TARGET.search(task.text)
    if not named:
        raise InputError(
            f"the scripted player knows only ALFWorld's own wording, not {task.text!r}"
        )
    thing, target = named.groups()

    if _first_offered(offered, rf"examine {thing} \d+"):  # Only what is held can be examined.
        status, action = _use_object(task.type, target, recent, offered)
    else:
        status, action = _get_object(task.type, target, thing, offered)
    # The status directly follows the word that it depends on, which two layers can learn.
    thought = f"{task.type} {target} {thing} {status}"
    if action:
        return thought, action

    # There is nothing to do here, so the player searches on.
    visited = re.findall(r"(?:arrive at|open the|to the|from the) (\w+ \d+)", " ".join(recent))
    here = visited[-1] if visited else "middle 1"
    thought = f"{thought} {here}"
    if f"open {here}" in offered:
        return thought, f"open {here}"
    hints = _lamp_places(told) if status.startswith("held") else _object_places(told)
    return thought, f"go to {_next_place(recent, offered, visited, hints)}"


def _get_object(task_type: str, target: str, thing: str, offered: Sequence[str]) -> tuple[str, str]:
    """Return a status and an action, if any, for a player who does not hold the task's object."""
    put_down = _first_offered(offered, "move .*")
    if put_down:
        return "wrong", put_down

    # An object in the target has already been delivered, unless it must first be treated.
    source = ".*" if task_type in _APPLIANCES else f"(?!{target} 1$).*"
    take = _first_offered(offered, rf"take {thing} \d+ from {source}")
    if take:
        return "here", take
    return "absent", ""


def _use_object(
    task_type: str, target: str, recent: Sequence[str], offered: Sequence[str]
) -> tuple[str, str]:
    """Return a status and an action, if any, for a player who holds the task's object."""
    if task_type == "look":
        use_lamp = _first_offered(offered, f"use {target} .*")
        if use_lamp:
            return f"held {target} here", use_lamp
        return f"held {target} absent", ""

    if task_type in _APPLIANCES:
        appliance = _APPLIANCES[task_type]
        if recent[-1].startswith("You pick up"):
            action = _first_offered(offered, f"{_TREAT} .* {appliance} 1", f"go to {appliance} 1")
            return f"held {task_type} {appliance}", action
        is_treated = any(re.match(f"You {_TREAT} ", text) for text in recent)
        treat = _first_offered(offered, f"{_TREAT} .*")
        if treat and not is_treated:
            return "held", treat

    return "ready", _first_offered(offered, f"(?:go to|open|move .* to) {target} 1")


def _first_offered(offered: Sequence[str], *patterns: str) -> str:
    """Try the patterns in turn. Return the first action that matches, or "" if none does."""
    for pattern in patterns:
        for action in offered:
            if re.fullmatch(pattern, action):
                return action
    return ""


def _object_places(actions: Sequence[str]) -> list[str]:
    """List the places from which these actions take something."""
    return [action.partition(" from ")[2] for action in actions if action.startswith("take ")]


def _lamp_places(actions: Sequence[str]) -> list[str]:
    """List the places to which these actions go just before they use a lamp."""
    places = []
    for action, next_action in pairwise(actions):
        if next_action.startswith("use "):
            places.append(action.removeprefix("go to "))
    return places


def _next_place(
    recent: Sequence[str], offered: Sequence[str], visited: list[str], hints: list[str]
) -> str:
    """Follow a hint if one is left. Otherwise go to the next place in the search order."""
    reachable = [action.removeprefix("go to ") for action in offered if action.startswith("go to ")]
    reachable.sort(key=_search_order)

    candidates = [place for place in hints if place not in visited]
    if recent[-1].startswith("You move"):  # A second object often lies where the first one did.
        candidates += re.findall(r"from the (\w+ \d+)", " ".join(recent))
    elif visited:
        last_visited = _search_order(visited[-1])
        for place in reachable:
            kind = place.split()[0]
            if kind in _RANK and _search_order(place) > last_visited:
                candidates.append(place)

    for place in candidates:
        if place in reachable:
            return place
    return reachable[0]  # The search starts from the beginning.


def _search_order(place: str) -> tuple[int, str, int]:
    """Return a key that sorts places such as "drawer 2". Kinds without a rank come last."""
    kind, number = place.split()
    return _RANK.get(kind, len(_RANK)), kind, int(number)
