"""Read a game's PDDL problem into a Room: its facts and goal, under the names that players see."""

import re
from collections import defaultdict
from dataclasses import dataclass

# A goal's task type follows from the predicates that it uses beyond the types of things.
_GOAL_FORMS = {
    "place": {"inreceptacle"},
    "look": {"inreceptacle", "toggleable", "istoggled", "holds", "atlocation"},
    "clean": {"inreceptacle", "cleanable", "isclean"},
    "heat": {"inreceptacle", "heatable", "ishot"},
    "cool": {"inreceptacle", "coolable", "iscool"},
    "two": {"inreceptacle", "="},
}
TASK_TYPES = tuple(_GOAL_FORMS)
_TYPE_PREDICATES = {"objecttype", "receptacletype", "receptacleatlocation"}
_PLACE_PREDICATES = {"atlocation", "objectatlocation", "inreceptacle", "inreceptacleobject"}
_PAIR_PREDICATES = _TYPE_PREDICATES | _PLACE_PREDICATES | {"cancontain"}
_ATOM = re.compile(r"\(\s*([\w=]+)\s+([^()\s][^()]*)\)")


@dataclass(frozen=True)
class Goal:
    task_type: str  # one of TASK_TYPES
    object_type: str  # "appletype": any apple will do
    target_type: str  # the receptacle's type or, in a look task, the lamp's


@dataclass(frozen=True)
class Room:
    goal: Goal
    start: str  # the agent's first location
    order: dict[str, str]  # name -> id, by which the game sorts what it lists
    flags: dict[str, set[str]]  # one-place facts: flags["openable"] = {"drawer 1", ...}
    pairs: dict[str, list[tuple[str, str]]]  # pairs["inreceptacle"] = [("mug 1", "desk 1"), ...]


def parse_room(problem: str) -> Room:
    """Raises ValueError if the problem is malformed or its goal is not one of the six kinds."""
    text = re.sub(r";.*", "", problem.lower())
    _, has_init, rest = text.partition("(:init")
    init, has_goal, goal = rest.partition("(:goal")
    if not has_init or not has_goal or text.count("(") != text.count(")"):
        raise ValueError("its PDDL problem is incomplete")

    facts = [(predicate, arguments.split()) for predicate, arguments in _ATOM.findall(init)]
    names = _player_names({id_ for _, ids in facts for id_ in ids})
    flags: dict[str, set[str]] = defaultdict(set)
    pairs: dict[str, list[tuple[str, str]]] = defaultdict(list)
    for predicate, ids in facts:
        if predicate not in _PAIR_PREDICATES:
            flags[predicate].add(names[ids[0]])
        elif len(ids) == 2:
            pairs[predicate].append((names[ids[0]], names[ids[1]]))
        else:
            raise ValueError(f"the fact ({predicate} {' '.join(ids)}) needs two arguments")
    if len(pairs["atlocation"]) != 1 or not pairs["receptacleatlocation"]:
        raise ValueError("its PDDL problem must place one agent and at least one receptacle")
    order = {name: id_ for id_, name in names.items()}
    return Room(_parse_goal(goal), pairs["atlocation"][0][1], order, flags, pairs)


def _player_names(ids: set[str]) -> dict[str, str]:
    """mug_bar_<coordinates> becomes "mug 2". Of one kind, the last id in sorted order gets 1."""
    names = {}
    counts: dict[str, int] = defaultdict(int)
    for id_ in sorted(ids, reverse=True):
        kind, has_coordinates, _ = id_.partition("_bar_")
        if has_coordinates:
            kind += "basin" if "basin" in id_ else ""
            counts[kind] += 1
        names[id_] = f"{kind} {counts[kind]}" if has_coordinates else id_
    return names


def _parse_goal(goal: str) -> Goal:
    atoms = [(predicate, arguments.split()) for predicate, arguments in _ATOM.findall(goal)]
    form = {predicate for predicate, _ in atoms} - _TYPE_PREDICATES
    task_type = next((name for name, known in _GOAL_FORMS.items() if known == form), None)
    objects = {ids[0]: ids[-1] for predicate, ids in atoms if predicate == "objecttype"}
    targets = {ids[-1] for predicate, ids in atoms if predicate == "receptacletype"}
    if task_type == "look":
        targets = {objects.pop(ids[0], "") for predicate, ids in atoms if predicate == "istoggled"}
    if task_type is None or len(set(objects.values())) != 1 or len(targets) != 1:
        raise ValueError("its goal is not one of ALFWorld's six task types")
    return Goal(task_type, objects.popitem()[1], targets.pop())
