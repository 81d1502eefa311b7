"""Where a laptop update's time goes: by method, inside and outside the model, and by batch size.

python -m benchmarks.update

Every run starts from the same weights and seed, so its first update plays the same episodes.
"""

import contextlib
import io
import json
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest.mock import patch

import torch
import tyro

import graphopd
import grpo
import sdar
import smrc_sd
import uniopsd
from common import Policy
from experiment import Run
from settings import make_settings

_MODEL_CALLS = [
    (Policy, "sample"),
    (Policy, "forward"),
    (Policy, "step"),
    (torch.Tensor, "backward"),
]


def first_update(script: ModuleType, **chosen: Any) -> tuple[float, float]:
    """Its seconds per turn: in all, and in the model's generation, passes and optimiser steps."""
    in_model = [0.0]

    def timed(function: Callable) -> Callable:
        def call(*arguments: Any) -> Any:
            began = time.perf_counter()
            result = function(*arguments)
            in_model[0] += time.perf_counter() - began
            return result

        return call

    with contextlib.ExitStack() as stack:
        out = stack.enter_context(tempfile.TemporaryDirectory())
        stack.enter_context(contextlib.redirect_stdout(io.StringIO()))
        stack.enter_context(patch.multiple(Run, _evaluate=lambda _: {}, finish=lambda _: None))
        for owner, name in _MODEL_CALLS:
            stack.enter_context(patch.object(owner, name, timed(getattr(owner, name))))
        settings = make_settings(script.Settings, out=out, updates=1, **chosen)
        script.main(settings)
        metrics = json.loads((Path(out) / "metrics.jsonl").read_text().splitlines()[-1])
    turns = metrics["train/turns"] * settings.tasks_per_update * settings.group_size
    return metrics["time/update"] / turns, in_model[0] / turns


def main(seeds: int = 3, scaling: bool = True) -> None:
    """Args:
    seeds: first updates per script.
    scaling: also time one update of 80 tasks, between five and five of 8.
    """
    first_update(grpo, tasks_per_update=1)  # not timed: the first call of each kernel is slow
    scripts = [grpo, graphopd, smrc_sd, uniopsd, sdar]
    times = [{script: first_update(script, seed=n) for script in scripts} for n in range(seeds)]
    for script in scripts[1:] if seeds else ():
        ratios = [of_seed[script][0] / of_seed[grpo][0] for of_seed in times]
        spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
        print(f"{script.__name__}: {statistics.median(ratios):.2f} times GRPO's time ({spread})")
    if scaling:
        runs = [first_update(grpo, seed=n, tasks_per_update=80 if n == 5 else 8) for n in range(11)]
        large, _ = runs.pop(5)
        whole, inside = map(statistics.fmean, zip(*runs, strict=True))
        print(f"GRPO spends {1 - inside / whole:.1%} of an update outside the model")
        print(f"ten times the turns take {10 * large / whole:.1f} times as long")


if __name__ == "__main__":
    tyro.cli(main)
