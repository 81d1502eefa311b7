"""What GraphOPD's footprints, graph and walk cost for one episode of 50 turns.

python -m benchmarks.graph --data FOLDER
"""

import random
import statistics
import time
from pathlib import Path

import tyro

import graphopd
from benchmarks.twin import expert_then_random
from worlds.alfworld.games import read_split
from worlds.alfworld.twin import Twin


def main(data: Path, seed: int = 0) -> None:
    rng, settings, milliseconds = random.Random(seed), graphopd.Settings(), []
    for game in read_split(data, "valid_seen"):
        twin, steps = Twin(game), []
        for command in expert_then_random(game, 50, rng)[:50]:
            twin.step(command)
            steps.append((command, twin.text))
        began = time.perf_counter()
        edges = graphopd.build_graph(
            graphopd.alfworld_footprints(game.sentence, "", steps), settings
        )
        graphopd.stationary_distribution(len(steps), edges, settings.damping)
        milliseconds.append(1000 * (time.perf_counter() - began))
    middle, high = statistics.median(milliseconds), statistics.quantiles(milliseconds, n=20)[-1]
    print(f"{len(milliseconds)} episodes: median {middle:.2f} ms, 95th percentile {high:.2f} ms")


if __name__ == "__main__":
    tyro.cli(main)
