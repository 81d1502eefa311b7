"""A scripted ALFWorld player that plays as well as we could make it, from the prompt alone.

It knows every procedure, and searches the likeliest places first. Like a model, it remembers only
the observations in the prompt.
"""

import re
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

APPLIANCES = {"cool": "fridge", "heat": "microwave", "clean": "sinkbasin"}
_TREAT = "(?:clean|heat|cool)"
# By how often a turn spent there finds the task's object, in 600 official training games.
_LIKELIEST_FIRST = (
    "desk diningtable tvstand dresser toilet countertop coffeetable cart sidetable bed sofa "
    "bathtubbasin fridge armchair sinkbasin ottoman shelf garbagecan handtowelholder "
    "coffeemachine stoveburner safe microwave toiletpaperhanger towelholder cabinet drawer"
)
_RANK = {kind: rank for rank, kind in enumerate(_LIKELIEST_FIRST.split())}


def decide(
    task: Any, recent: Sequence[str], offered: Sequence[str], told: Sequence[str] = ()
) -> tuple[str, str]:
    """A thought and an action for an envs.Task. `told` holds a privileged path's or peer's."""
    recent = [x for x in recent if x != "Nothing happens."] or [""]
    thought, action = _handle(task, recent, offered)
    if action:
        return thought, action
    visited = _places_in(recent)
    kind, number = visited[-1] if visited else ("middle", "1")
    thought, here = f"{thought} {kind} {number}", f"{kind} {number}"
    if f"open {here}" in offered:
        return thought, f"open {here}"
    seen = [" ".join(place) for place in visited]
    sources = [x.partition(" from ")[2] for x in told if x.startswith("take ")]
    if "held" in thought:  # it is the lamp that is sought
        sources = [x.removeprefix("go to ") for x, then in pairwise(told) if then[:4] == "use "]
    onward = [place for place in sources if place not in seen]
    if recent[-1].startswith("You move"):  # a second object often lies with the first
        onward += re.findall(r"from the (\w+ \d+)", " ".join(recent))
    places = sorted((x.removeprefix("go to ") for x in offered if x.startswith("go to ")), key=_key)
    if visited and not recent[-1].startswith("You move"):
        onward += [x for x in places if _key(x) > _key(here) and x.split()[0] in _RANK]
    return thought, f"go to {next((x for x in onward if x in places), places[0])}"


def _handle(task: Any, recent: Sequence[str], offered: Sequence[str]) -> tuple[str, str]:
    """All but the search, for which the action is empty."""
    named = re.search(r" (?:a|some|two|at|the) (?:clean |hot |cool )?(\w+) .* (\w+)\.", task.text)
    assert named, task.text
    thing, target = named.groups()

    def first(*patterns: str) -> str:
        return next((x for pattern in patterns for x in offered if re.fullmatch(pattern, x)), "")

    status, action = "absent", ""
    treated = any(re.match(f"You {_TREAT} ", x) for x in recent)
    deliver = first(f"(?:go to|open|move .* to) {target} 1")
    if not first(rf"examine {thing} \d+"):  # offered only for what is held
        # What lies in the target has been delivered, unless it has yet to be treated.
        source = ".*" if task.type in APPLIANCES else f"(?!{target} 1$).*"
        if put_down := first("move .*"):
            status, action = "wrong", put_down
        elif take := first(rf"take {thing} \d+ from {source}"):
            status, action = "here", take
    elif task.type == "look":
        action = first(f"use {target} .*")
        status = f"held {target} {'here' if action else 'absent'}"
    elif task.type in APPLIANCES and recent[-1].startswith("You pick up"):
        appliance = APPLIANCES[task.type]
        status = f"held {task.type} {appliance}"
        action = first(f"{_TREAT} .* {appliance} 1", f"go to {appliance} 1")
    elif task.type in APPLIANCES and not treated and first(f"{_TREAT} .*"):
        status, action = "held", first(f"{_TREAT} .*")
    else:
        status, action = "ready", deliver
    # Each status directly follows the word that it depends on, which two layers can learn.
    return f"{task.type} {target} {thing} {status}", action


def _places_in(recent: Sequence[str]) -> list[tuple[str, str]]:
    return re.findall(r"(?:arrive at|open the|to the|from the) (\w+) (\d+)", " ".join(recent))


def _key(place: str) -> tuple[int, str, int]:
    kind, number = place.split()
    return _RANK.get(kind, len(_RANK)), kind, int(number)
