"""A scripted ALFWorld player for the tiny model to imitate. It is flawed on purpose.

Knowing nothing, it searches places that cannot help, and mostly forgets to clean, heat or cool.
Knowing the procedure, it makes neither mistake. Knowing the solution, it does not search at all.
"""

import random
from collections.abc import Sequence

from agent_opd.worlds.alfworld.generator import FIXTURES, FURNITURE, OBJECTS
from agent_opd.worlds.alfworld.room import TASK_TYPES
from agent_opd.worlds.alfworld.twin import TREATMENTS, Twin
from lab.warmstart.players import Knowledge, Play
from lab.warmstart.tokenizer import any_of

FORGETS_TREATMENT = 0.7
_WORDS = [
    *(name.lower() for name in [*OBJECTS, *FURNITURE, *FIXTURES.values(), "DeskLamp"]),
    *TASK_TYPES,
    *("hot", "absent", "here", "held", "ready", "wrong"),
    *("go to", "take", "move", "open", "close", "use"),
]
VARYING = rf"(?:\n-)? ?\b(?:{any_of(_WORDS)})\b(?: \d+)?|(?:</?(?:think|action)>)+"


def decide(play: Play, knows: Knowledge, rng: random.Random) -> tuple[str, str]:
    """Without a thought that restates the task and says where the object stands, a model this
    small does not learn to match the task with the room."""
    twin: Twin = play.env._engine
    recent = [seen.text for seen in play.seen[1:][-3:]]
    goal = twin.room.goal
    if twin.held is None:
        status, action = _find(twin, recent, knows, rng)
    elif twin.type_of[twin.held] != goal.object_type:
        status, action = "wrong", _put(twin, twin.here()[0])
    else:
        status, action = _deliver(twin, knows, rng)
    names = [goal.object_type.removesuffix("type"), goal.target_type.removesuffix("type")]
    return " ".join([goal.task_type, *names, status]), action


def _find(
    twin: Twin, recent: Sequence[str], knows: Knowledge, rng: random.Random
) -> tuple[str, str]:
    goal = twin.room.goal
    things = {name: twin.of_type(goal.object_type, twin.contents[name]) for name in twin.place_of}
    targets = twin.of_type(goal.target_type, twin.place_of)
    if knows == "nothing" or goal.task_type == "two":  # what lies in the target counts as done
        things |= {target: [] for target in targets}
    likely = [name for name in things if _kind(name) in map(str.lower, FURNITURE)]
    likely = [name for name in likely if name not in targets]

    for here in twin.here():
        if things[here] and not twin.is_closed(here):
            return "here", f"take {things[here][0]} from {here}"
        if twin.is_closed(here) and (things[here] if knows == "solution" else here in likely):
            return "absent", f"open {here}"
    if knows == "solution":
        return "absent", f"go to {min(name for name in things if things[name])}"
    places = likely if knows == "procedure" or rng.random() < 0.7 else list(things)
    places = [name for name in places if name not in twin.here()]
    unseen = [name for name in places if not any(name in reply for reply in recent)]
    return "absent", f"go to {rng.choice(unseen or places)}"


def _deliver(twin: Twin, knows: Knowledge, rng: random.Random) -> tuple[str, str]:
    goal, here = twin.room.goal, twin.here()[0]
    fixture = f"{FIXTURES.get(goal.task_type, '').lower()} 1"
    if goal.task_type == "look":
        return "ready", "use desklamp 1" if here == fixture else f"go to {fixture}"
    target = twin.of_type(goal.target_type, twin.place_of)[0]
    if goal.task_type not in TREATMENTS or twin.held in twin.flags[TREATMENTS[goal.task_type][2]]:
        return "ready", _put(twin, target)
    if here == fixture:
        return "held", f"{goal.task_type} {twin.held} with {fixture}"
    forgets = knows == "nothing" and (here == target or rng.random() < FORGETS_TREATMENT)
    return "held", _put(twin, target) if forgets else f"go to {fixture}"


def _put(twin: Twin, receptacle: str) -> str:
    if receptacle not in twin.here():
        return f"go to {receptacle}"
    if twin.is_closed(receptacle):
        return f"open {receptacle}"
    return f"move {twin.held} to {receptacle}"


def _kind(name: str) -> str:
    return name.split()[0]
