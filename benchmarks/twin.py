"""Play games in both ALFWorld engines, compare every state, and time the two.

python -m benchmarks.twin --data FOLDER
"""

import random
import statistics
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import tyro

from agent_opd.worlds.alfworld.games import SPLITS, Game, read_split, room_of
from agent_opd.worlds.alfworld.generator import generate_split
from agent_opd.worlds.alfworld.official import Official, Pool
from agent_opd.worlds.alfworld.room import TASK_TYPES
from agent_opd.worlds.alfworld.solver import reference_path
from agent_opd.worlds.alfworld.twin import Twin


@dataclass
class Comparison:
    commands: list[str]
    won: bool  # at the end
    twin_seconds: float
    official_seconds: float


def expert_then_random(game: Game, random_steps: int, rng: random.Random) -> list[str]:
    """The reference path, in half the games to its win and else a part, then random commands."""
    path = reference_path(game) or []
    cut = rng.choice([rng.randrange(len(path)), len(path)]) if path else 0
    twin, commands = Twin(game), list[str]()
    for planned in [*path[:cut], *[None] * random_steps]:
        command = planned or _random_command(twin.admissible, commands, rng)
        commands.append(command)
        twin.step(command)
    return commands


def _random_command(admissible: list[str], earlier: list[str], rng: random.Random) -> str:
    if earlier and rng.random() < 0.08:  # stale, misspelt or padded: mostly to be rejected
        command = rng.choice(earlier)
        return rng.choice([command, command.upper(), f" {command} ", command[:-1], ""])
    verb = rng.choice(sorted({command.split()[0] for command in admissible}))  # rare verbs too
    return rng.choice([command for command in admissible if command.split()[0] == verb])


def compare(game: Game, commands: list[str], pool: Pool) -> Comparison:
    """Raises AssertionError at the first state in which the engines differ."""
    transcripts, seconds = [], []
    room_of.cache_clear()  # the twin too must read and parse the game
    for start in (Twin, lambda game: Official(game, pool)):
        began = time.perf_counter()
        engine = start(game)
        states = [(engine.text, engine.admissible, engine.won)]
        for command in commands:
            engine.step(command)
            states.append((engine.text, engine.admissible, engine.won))
        engine.close()
        seconds.append(time.perf_counter() - began)
        transcripts.append(states)
    for step, (ours, theirs) in enumerate(zip(*transcripts, strict=True)):
        if ours != theirs:
            raise AssertionError(f"{game.id} after {commands[:step]}:\n{ours}\n{theirs}")
    return Comparison(commands, engine.won, *seconds)


def sample_games(games: list[Game], per_type: int, rng: random.Random) -> list[Game]:
    by_type = [[game for game in games if game.task_type == name] for name in TASK_TYPES]
    return [game for group in by_type for game in rng.sample(group, min(per_type, len(group)))]


def main(data: Path, games_per_type: int = 14, random_steps: int = 90, seed: int = 0) -> None:
    """Args:
    data: the folder that holds json_2.1.1.
    games_per_type: games of each task type, from each official split and the generated games.
    random_steps: random commands per game.
    """
    rng, pool = random.Random(seed), Pool()
    splits = {split: read_split(data, split) for split in SPLITS}
    splits["generated"] = generate_split("test")
    compare(splits["generated"][0], [], pool)  # the worker's start is not an episode's cost
    verbs: Counter[str] = Counter()
    for split, games in splits.items():
        results = [
            compare(game, expert_then_random(game, random_steps, rng), pool)
            for game in sample_games(games, games_per_type, rng)
        ]
        verbs.update(command.split(" ")[0] for result in results for command in result.commands)
        ratios = [result.official_seconds / result.twin_seconds for result in results]
        states = sum(len(result.commands) + 1 for result in results)
        print(
            f"{split}: {len(results)} games and {states} states equal; per episode the twin is "
            f"{statistics.median(ratios):.0f} times faster (median; least {min(ratios):.0f})",
            flush=True,
        )
    print("commands played:", dict(verbs.most_common(13)))


if __name__ == "__main__":
    tyro.cli(main)
