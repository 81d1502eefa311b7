"""Small generated games of all six task types, as PDDL problems that either engine plays."""

import hashlib
import random
from dataclasses import dataclass
from functools import cache

from agent_opd.worlds.alfworld.games import Game, digest
from agent_opd.worlds.alfworld.room import TASK_TYPES

SPLIT_SIZES = {"train": 6000, "validation": 512, "test": 512}

FURNITURE = ("Cabinet", "CounterTop", "DiningTable", "Drawer", "Shelf", "SideTable")
# The fixture that each task type needs. The lamp stands on the desk.
FIXTURES = {"clean": "SinkBasin", "heat": "Microwave", "cool": "Fridge", "look": "Desk"}
_TREATABLE = ("cleanable", "heatable", "coolable")
OBJECTS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(["Apple", "Egg", "Mug", "Plate", "Potato"], _TREATABLE),
    **dict.fromkeys(["Book", "Pen", "Watch"], ()),
}
_OPENABLE = ("Cabinet", "Drawer", "Microwave", "Fridge")
_SENTENCES = {  # the two forms that the official games use
    "place": ("put a {} in {}.", "put some {} on {}."),
    "look": ("look at {} under the {}.", "examine the {} with the {}."),
    "clean": ("put a clean {} in {}.", "clean some {} and put it in {}."),
    "heat": ("put a hot {} in {}.", "heat some {} and put it in {}."),
    "cool": ("put a cool {} in {}.", "cool some {} and put it in {}."),
    "two": ("put two {} in {}.", "find two {} and put them in {}."),
}
_TREATED = {
    "clean": "(cleanable ?o) (isClean ?o)",
    "heat": "(heatable ?o) (isHot ?o)",
    "cool": "(coolable ?o) (isCool ?o)",
}
_HELP = "Available commands: go to, open, close, take, move, clean, heat, cool, use, examine\n"


@dataclass(frozen=True)
class _Layout:
    """All that tells one game from another, in a canonical order."""

    task_type: str
    wanted: str
    target: str
    receptacles: tuple[str, ...]
    objects: tuple[tuple[str, str], ...]  # (object, the receptacle that it starts in)


@cache
def generate_split(split: str) -> list[Game]:
    """Distinct games, the same on every call. Types alternate, so any first n are balanced."""
    rng = random.Random(split)
    layouts: dict[_Layout, None] = {}
    while len(layouts) < SPLIT_SIZES[split]:
        layout = _draw_layout(TASK_TYPES[len(layouts) % len(TASK_TYPES)], rng)
        if _split_of(layout) == split:
            layouts[layout] = None

    games = []
    for number, layout in enumerate(layouts):
        sentence = rng.choice(_SENTENCES[layout.task_type])
        sentence = sentence.format(layout.wanted, layout.target).lower()
        problem = _problem(layout)
        game_id = f"{split}/{number:04d}-{layout.task_type}/generated"
        fingerprint = digest(problem, sentence)
        games.append(Game(game_id, layout.task_type, sentence, _HELP, fingerprint, problem))
    return games


def _split_of(layout: _Layout) -> str:
    """Rooms this small recur, so a game's content decides its split: none can be in two."""
    bucket = hashlib.sha256(repr(layout).encode()).digest()[0] % 8
    return {0: "validation", 1: "test"}.get(bucket, "train")


def _draw_layout(task_type: str, rng: random.Random) -> _Layout:
    furniture = rng.sample(FURNITURE, 4)
    fixtures = {FIXTURES[task_type]} if task_type in FIXTURES else set()
    fixtures.add(rng.choice(list(FIXTURES.values())))  # often one that the task does not need
    target = "DeskLamp" if task_type == "look" else furniture[0]
    wanted = rng.choice([name for name in OBJECTS if OBJECTS[name] or task_type not in _TREATED])

    hiding_places = [name for name in furniture if name != target]
    objects = [(wanted, rng.choice(hiding_places)) for _ in range(2 if task_type == "two" else 1)]
    others = rng.sample([name for name in OBJECTS if name != wanted], rng.randint(1, 3))
    objects += [(name, rng.choice(furniture)) for name in others]
    objects += [("DeskLamp", "Desk")] if "Desk" in fixtures else []
    receptacles = tuple(sorted([*furniture, *fixtures]))
    return _Layout(task_type, wanted, target, receptacles, tuple(sorted(objects)))


def _problem(layout: _Layout) -> str:
    """Ids hold "_bar_", as the official ones do, so that the engine numbers their names."""
    declared = ["agent1 - agent", "loc_bar_start - location"]
    facts = ["(atLocation agent1 loc_bar_start)"]
    kinds = sorted({name for name, _ in layout.objects})
    # The official rules name these types, so every problem must declare them.
    receptacle_types = {*layout.receptacles, "Sink", "SinkBasin", "Microwave", "Fridge"}
    declared += [f"{name}Type - rtype" for name in sorted(receptacle_types)]
    declared += [f"{name}Type - otype" for name in [*kinds, "Knife", "ButterKnife"]]

    ids = {name: f"{name}_bar_0" for name in layout.receptacles}
    ids["SinkBasin"] = "Sink_bar_0_bar_SinkBasin"  # the engine appends "basin" itself
    places = {name: f"loc_bar_{number}" for number, name in enumerate(layout.receptacles)}
    for name, place in places.items():
        declared += [f"{ids[name]} - receptacle", f"{place} - location"]
        facts += [f"(receptacleType {ids[name]} {name}Type)"]
        facts += [f"(receptacleAtLocation {ids[name]} {place})"]
        facts += [f"(openable {ids[name]})"] if name in _OPENABLE else []
        facts += [f"(canContain {name}Type {kind}Type)" for kind in kinds if kind in OBJECTS]
    for number, (name, receptacle) in enumerate(layout.objects):
        thing = f"{name}_bar_{number}"
        declared += [f"{thing} - object"]
        facts += [f"(objectType {thing} {name}Type)", f"(inReceptacle {thing} {ids[receptacle]})"]
        facts += [f"(objectAtLocation {thing} {places[receptacle]})"]
        abilities = ("pickupable", *OBJECTS[name]) if name in OBJECTS else ("toggleable",)
        facts += [f"({ability} {thing})" for ability in abilities]

    lines = ["(define (problem generated) (:domain alfred)", "(:objects", *declared, ")"]
    return "\n".join([*lines, "(:init", *facts, ")", f"(:goal {_goal(layout)}))"])


def _goal(layout: _Layout) -> str:
    wanted, target = f"{layout.wanted}Type", f"{layout.target}Type"
    variables = "?o - object ?r - receptacle"
    if layout.task_type == "look":
        variables += " ?lamp - object ?a - agent ?l - location"
        conditions = (
            f"(holds ?a ?o) (objectType ?lamp {target}) (toggleable ?lamp) (isToggled ?lamp) "
            "(inReceptacle ?lamp ?r) (receptacleAtLocation ?r ?l) (atLocation ?a ?l)"
        )
    else:
        conditions = f"(receptacleType ?r {target}) (inReceptacle ?o ?r) "
        conditions += _TREATED.get(layout.task_type, "")
    if layout.task_type == "two":
        variables += " ?o2 - object"
        conditions += f"(objectType ?o2 {wanted}) (inReceptacle ?o2 ?r) (not (= ?o ?o2))"
    return f"(exists ({variables}) (and (objectType ?o {wanted}) {conditions}))"
