"""Reference paths: one winning list of commands per game, found with knowledge of the room."""

from collections.abc import Iterable, Iterator

from agent_opd.worlds.alfworld.games import Game
from agent_opd.worlds.alfworld.twin import TREATMENTS, Twin


def reference_path(game: Game) -> list[str] | None:
    """The game's own walkthrough if it wins, else our script's commands if they do, else None."""
    scripted = Twin(game)
    return _play_to_win(Twin(game), game.walkthrough) or _play_to_win(scripted, _script(scripted))


def _play_to_win(twin: Twin, commands: Iterable[str]) -> list[str] | None:
    path = []
    for command in commands:
        path.append(command)
        twin.step(command)
        if twin.won:
            return path
    return None


def _script(twin: Twin) -> Iterator[str]:
    """Go straight to the object, treat it and deliver it. Each command is played before the next
    is chosen, so `twin` always shows the present state."""
    goal = twin.room.goal
    if goal.task_type == "look":
        yield from _fetch(twin, besides=None)
        for receptacle in sorted(twin.place_of):
            for lamp in twin.of_type(goal.target_type, twin.contents[receptacle]):
                yield from _go(twin, receptacle)
                yield f"use {lamp}"
        return

    targets = twin.of_type(goal.target_type, twin.place_of)
    if not targets:
        return
    target = max(targets, key=lambda name: len(twin.of_type(goal.object_type, twin.contents[name])))
    for _ in range(2 if goal.task_type == "two" else 1):
        yield from _fetch(twin, besides=target if goal.task_type == "two" else None)
        if goal.task_type in TREATMENTS:
            for appliance in twin.of_type(TREATMENTS[goal.task_type][1], twin.place_of)[:1]:
                yield from _go(twin, appliance)
                yield f"{goal.task_type} {twin.held} with {appliance}"
        yield from _reach_into(twin, target)
        yield f"move {twin.held} to {target}"


def _fetch(twin: Twin, besides: str | None) -> Iterator[str]:
    """Take an object of the goal's type that is not in `besides`, from an open place if one can."""
    delivered = twin.contents[besides] if besides else set()
    sources = [
        (twin.is_closed(receptacle), receptacle, thing)
        for receptacle in twin.place_of
        for thing in twin.of_type(twin.room.goal.object_type, twin.contents[receptacle] - delivered)
    ]
    if sources:
        _, receptacle, thing = min(sources)
        yield from _reach_into(twin, receptacle)
        yield f"take {thing} from {receptacle}"


def _reach_into(twin: Twin, receptacle: str) -> Iterator[str]:
    yield from _go(twin, receptacle)
    if twin.is_closed(receptacle):
        yield f"open {receptacle}"


def _go(twin: Twin, receptacle: str) -> Iterator[str]:
    if receptacle not in twin.here():
        yield f"go to {receptacle}"
