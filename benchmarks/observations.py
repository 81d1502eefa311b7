"""The papers' motivating observations, read from the ablations of benchmarks/unstaged.sh.

python -m benchmarks.observations runs/unstaged/ablations

Each figure is computed per seed, and given as the seeds' mean with its 95% interval.
"""

from collections.abc import Callable
from pathlib import Path
from statistics import fmean, median

import numpy as np
import tyro

from lab.intervals import over_seeds
from runfolder import RunFolder

Measure = Callable[[RunFolder], float]


def diagnostic(run: RunFolder, name: str, won: bool | None = None, **where: float) -> list[float]:
    """Over the logged turns. A divergence of 0 is an update's first mini-batch, and is left out."""
    noted = [
        turn["diagnostics"]
        for episode in run.read("episodes.jsonl")
        for turn in episode["turns"]
        if won in (None, episode["won"]) and where.items() <= turn["diagnostics"].items()
    ]
    return [x[name] for x in noted if name in x and (x[name] or name != "divergence")]


def chance_lost_is_larger(run: RunFolder) -> float:
    lost, won = (diagnostic(run, "divergence", won) for won in (False, True))
    return _chance_of_larger(lost, won)


def _chance_of_larger(these: list[float], those: list[float]) -> float:
    """Mann and Whitney's U, as a share of all pairs. A tie counts as half."""
    below, up_to = (np.searchsorted(np.sort(those), these, side) for side in ("left", "right"))
    return float((below + up_to).mean() / 2 / len(those))


def overlap(run: RunFolder) -> float:
    """Of the two histograms, in bins that each hold a twentieth of all turns."""
    edges = np.quantile(diagnostic(run, "divergence"), np.linspace(0, 1, 21))
    both = [diagnostic(run, "divergence", won) for won in (False, True)]
    return float(np.minimum(*(np.histogram(x, edges)[0] / len(x) for x in both)).sum())


def metric(run: RunFolder, name: str) -> list[float]:
    return [line[name] for line in run.read("metrics.jsonl") if name in line]


def entropy_change(run: RunFolder) -> float:
    entropies = metric(run, "train/entropy")
    return entropies[-1] - entropies[0]


DIVERGENCE: dict[str, Measure] = {
    "median divergence in wins": lambda run: median(diagnostic(run, "divergence", True)),
    "median divergence in losses": lambda run: median(diagnostic(run, "divergence", False)),
    "overlap": overlap,
    "chance that a lost turn's is larger": chance_lost_is_larger,
    "gradient over GRPO's": lambda run: median(metric(run, "distill/grad_ratio")),
}
GAPS: dict[str, Measure] = {
    "gap, matched": lambda run: fmean(diagnostic(run, "gap", matched=1)),
    "gap, unmatched": lambda run: fmean(diagnostic(run, "gap", matched=0)),
    "gap in wins, matched": lambda run: fmean(diagnostic(run, "gap", True, matched=1)),
    "gap in wins, unmatched": lambda run: fmean(diagnostic(run, "gap", True, matched=0)),
    "gap in losses, matched": lambda run: fmean(diagnostic(run, "gap", False, matched=1)),
    "gap in losses, unmatched": lambda run: fmean(diagnostic(run, "gap", False, matched=0)),
}
AGREEMENT: dict[str, Measure] = {
    "correlation of the two credits": lambda run: fmean(metric(run, "credit/rho")),
    "turns on which their signs differ": lambda run: fmean(metric(run, "credit/disagreement")),
    "turns that have both": lambda run: fmean(metric(run, "credit/both")),
    "updates with fusion": lambda run: sum(metric(run, "credit/fusion_on")),
}
BY_ARM: dict[str, dict[str, Measure]] = {
    "graphopd": DIVERGENCE,
    "privileged": DIVERGENCE,
    "top-k": {"change in entropy": entropy_change},
    "random-k": {"change in entropy": entropy_change},
    "fullpath-sd": GAPS,
    "uniopsd": AGREEMENT,
    "other-task": AGREEMENT,
}


def main(folder: Path, /) -> None:
    def values(arm: str, measure: Measure) -> list[float]:
        finished = sorted(folder.glob(f"arms/{arm}/seed?/model"))
        return [measure(RunFolder(model.parent)) for model in finished] if finished[1:] else []

    def show(label: str, by_seed: list[float]) -> None:
        if not by_seed:
            return print(f"{label}: needs two finished runs. See benchmarks/unstaged.sh.")
        estimate = "{:.3g} ({:.3g} to {:.3g})".format(*over_seeds(by_seed))
        print(f"{label}: {estimate}, {len(by_seed)} seeds")

    for arm, measures in BY_ARM.items():
        if not (folder / "arms" / arm).is_dir():
            continue
        for name, measure in measures.items():
            show(f"{arm}, {name}", values(arm, measure))
    pairs = zip(*(values(arm, entropy_change) for arm in ("top-k", "random-k")), strict=False)
    show("change in entropy, top-k minus random-k", [top - drawn for top, drawn in pairs])


if __name__ == "__main__":
    tyro.cli(main)
