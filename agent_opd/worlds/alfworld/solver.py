"""Find a game's reference path: commands that win it.

A *straight* path is chosen with full knowledge of the room, so it walks straight to a hidden
object. A *searching* path is the scripted player's, who knows only what an agent can see.
"""

from collections.abc import Iterable, Iterator
from types import SimpleNamespace

from agent_opd.worlds.alfworld import player
from agent_opd.worlds.alfworld.games import Game
from agent_opd.worlds.alfworld.twin import TREATMENTS, Twin

_LONGEST_SEARCH = 50  # in commands; it is the papers' limit on an episode's turns
_REMEMBERED = 3  # The player sees as many observations as a prompt shows by default.


def reference_path(game: Game) -> list[str] | None:
    """Return the game's own walkthrough if it wins, or else our solution, or else None."""
    if game.walkthrough:
        path = _play_until_won(Twin(game), game.walkthrough)
        if path:
            return path

    twin = Twin(game)
    if twin.room.goal.task_type == "look":
        return _play_until_won(twin, _solve_look(twin))
    return _play_until_won(twin, _solve_delivery(twin))


def searching_path(game: Game) -> list[str] | None:
    """Return the scripted player's path or, if that loses, the straight one."""
    twin = Twin(game)
    return _play_until_won(twin, _ask_player(twin)) or reference_path(game)


def _play_until_won(twin: Twin, commands: Iterable[str]) -> list[str] | None:
    path = []
    for command in commands:
        path.append(command)
        twin.step(command)
        if twin.won:
            return path
    return None


# The functions below are generators. Each command that they yield is played before they go on, so
# `twin` always shows the current state.


def _ask_player(twin: Twin) -> Iterator[str]:
    task = SimpleNamespace(text=twin.game.sentence, type=twin.game.task_type)
    seen = []
    for _ in range(_LONGEST_SEARCH):
        seen.append(twin.text)
        _thought, command = player.decide(task, seen[-_REMEMBERED:], twin.admissible)
        yield command


def _solve_look(twin: Twin) -> Iterator[str]:
    """Fetch the object, and turn on a lamp."""
    yield from _fetch(twin)
    for receptacle in sorted(twin.place_of):
        for lamp in twin.of_type(twin.room.goal.target_type, twin.contents[receptacle]):
            yield from _go_to(twin, receptacle)
            yield f"use {lamp}"


def _solve_delivery(twin: Twin) -> Iterator[str]:
    """Fetch the object, treat it if the task asks for that, and put it into the target."""
    goal = twin.room.goal
    targets = twin.of_type(goal.target_type, twin.place_of)
    if not targets:
        return

    def objects_inside(receptacle: str) -> int:
        return len(twin.of_type(goal.object_type, twin.contents[receptacle]))

    target = max(targets, key=objects_inside)  # It may already hold one of two objects.
    if goal.task_type == "two":
        for _ in range(2):
            yield from _fetch(twin, leave=twin.contents[target])
            yield from _deliver(twin, target)
    else:
        yield from _fetch(twin)
        if goal.task_type in TREATMENTS:
            yield from _treat(twin, goal.task_type)
        yield from _deliver(twin, target)


def _fetch(twin: Twin, leave: Iterable[str] = ()) -> Iterator[str]:
    """Take an object of the goal's type, other than those in `leave`."""
    choices = []
    for receptacle in twin.place_of:
        available = twin.contents[receptacle].difference(leave)
        for thing in twin.of_type(twin.room.goal.object_type, available):
            choices.append((twin.is_closed(receptacle), receptacle, thing))
    if choices:
        _, receptacle, thing = min(choices)  # Open receptacles sort first, and save a command.
        yield from _reach_into(twin, receptacle)
        yield f"take {thing} from {receptacle}"


def _treat(twin: Twin, verb: str) -> Iterator[str]:
    appliances = twin.of_type(TREATMENTS[verb].appliance_type, twin.place_of)
    if appliances:
        yield from _go_to(twin, appliances[0])
        yield f"{verb} {twin.held} with {appliances[0]}"


def _deliver(twin: Twin, target: str) -> Iterator[str]:
    yield from _reach_into(twin, target)
    yield f"move {twin.held} to {target}"


def _reach_into(twin: Twin, receptacle: str) -> Iterator[str]:
    yield from _go_to(twin, receptacle)
    if twin.is_closed(receptacle):
        yield f"open {receptacle}"


def _go_to(twin: Twin, receptacle: str) -> Iterator[str]:
    if receptacle not in twin.receptacles_here():
        yield f"go to {receptacle}"
