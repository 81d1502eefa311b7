"""Is SMRC-SD's advice sound? From matched states of imperfect play, follow the rest of the path.

python -m benchmarks.matches --data FOLDER
"""

import random
from pathlib import Path

import tyro

from console import wilson_interval
from envs import Observation, Reference
from smrc_sd import match_alfworld
from worlds.alfworld.games import Game, read_split
from worlds.alfworld.solver import reference_path
from worlds.alfworld.twin import Twin


def replay_wins(game: Game, commands: list[str]) -> bool:
    twin = Twin(game)
    for command in commands:
        twin.step(command)
        if twin.won:
            break
    return twin.won


def matched_states(game: Game, slip: float, turns: int, rng: random.Random) -> list[list[str]]:
    """Play one episode. For each matched state that it reached by leaving the path: the commands
    so far, then the candidate and the rest of the path."""
    path, twin = reference_path(game) or [], Twin(game)
    seen, played, found = [Observation(twin.text, tuple(twin.admissible))], list[str](), []
    while len(played) < turns and not twin.won:
        match = match_alfworld(Reference(path), seen, played)
        if match.position is not None and played != path[: len(played)]:
            found.append(played + path[match.position :])
        # Astray, it tries a step of the path blindly.
        command = match.candidates[0] if match.candidates else rng.choice(path)
        if rng.random() < slip:
            command = rng.choice(twin.admissible)
        twin.step(command)
        played.append(command)
        seen.append(Observation(twin.text, tuple(twin.admissible)))
    return found


def main(data: Path, games: int = 1000, slip: float = 0.4, turns: int = 30, seed: int = 0) -> None:
    """Args:
    data: the folder that holds json_2.1.1.
    games: training games to play. One matched state is drawn from each that has any.
    slip: the share of commands drawn at random.
    """
    rng, results = random.Random(seed), []
    for game in rng.sample(read_split(data, "train"), games):
        if states := matched_states(game, slip, turns, rng):
            commands = rng.choice(states)
            results.append(replay_wins(game, commands))
            if not results[-1]:
                print("lost:", game.id, commands)
    low, high = wilson_interval(sum(results), len(results))
    print(f"{sum(results)} of {len(results)} replays win (95% interval {low:.1%} to {high:.1%})")


if __name__ == "__main__":
    tyro.cli(main)
