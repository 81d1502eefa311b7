"""The real benchmark from a CPU: train a small model on ALFWorld's official training games, and
evaluate it with the official engine on every seen and unseen game, before and after RL.

python -m benchmarks.real_games --out runs/real

Training plays the same games in our twin, which is some thousand times faster. The same command
continues after a stop.
"""

import json
from pathlib import Path
from typing import Any

import tyro

import grpo
from agent_opd.experiment import input_errors_exit
from agent_opd.settings import make_settings
from agent_opd.worlds.alfworld.official import package_folder
from lab.evaluate import Evaluation, evaluate
from lab.intervals import over_seeds_and_tasks
from lab.warmstart import real_warmstart

SPLITS = ("valid_seen", "valid_unseen")


def main(
    out: Path,
    data: str = "official",
    steps: int = 2000,
    updates: int = 110,
    seed: int = 0,
    eval_tasks: int = 0,
) -> None:
    """Args:
    out: the folder for the models and the evaluations.
    data: "official", or the folder that holds json_2.1.1.
    steps: of the warm start.
    updates: of GRPO.
    seed: of everything.
    eval_tasks: games per split; 0 plays all.
    """
    package_folder()  # a missing engine is reported now, not after the training
    warm, run = out / f"warm-start-{steps}-steps-seed-{seed}", out / "rl"
    if not (warm / "tokenizer.json").is_file():
        real_warmstart.build(data, warm, steps, seed)
    chosen: dict[str, Any] = {"data": data, "seed": seed, "eval_tasks": eval_tasks}
    resume = (run / "config.json").is_file()
    training: dict[str, Any] = {
        "model": str(warm),
        "out": str(run),
        "updates": updates,
        "resume": resume,
    }
    training |= {"tasks_per_update": 16, "group_size": 4, "learning_rate": 2e-4}
    training |= {"minibatch_turns": 256, "eval_every": 0, "save_every": 1}
    grpo.main(make_settings(grpo.Settings, **chosen, **training))

    lines = []
    for split in SPLITS:
        results = []
        for stage, model in ((0, warm), (updates, run / "model")):
            folder = out / f"{split}-after-{stage}-updates"
            if not (folder / "evaluation.json").is_file():
                chosen |= {"engine": "official", "eval_split": split, "rollout_batch": 32}
                evaluate(make_settings(Evaluation, model=str(model), out=str(folder), **chosen))
            results.append(json.loads((folder / "evaluation.json").read_bytes()))
        lines.append(f"{split}, {results[0]['tasks']} games: {_change(*results)}")
    print("\nSuccess in %, with 95% intervals:", *lines, sep="\n")


def _change(before: dict, after: dict) -> str:
    gains = [after["won"][game][0] - won[0] for game, won in before["won"].items()]
    rows = {
        "warm start": (before["success"], *before["interval"]),
        "after RL": (after["success"], *after["interval"]),
        "paired gain": over_seeds_and_tasks([gains]),
    }
    return ", ".join(
        "{} {:.1f} ({:.1f} to {:.1f})".format(name, *(100 * x for x in row))
        for name, row in rows.items()
    )


if __name__ == "__main__":
    with input_errors_exit():
        tyro.cli(main)
