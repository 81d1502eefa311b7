"""Several runs' metrics, as charts whose points lie in the unit square."""

import math
from dataclasses import dataclass

import numpy as np

from agent_opd.console import wilson_interval
from lab.saved_run import SavedRun
from lab.scripts import BUILT_IN

MAX_POINTS = 200  # of a line; a longer one is averaged over stretches of updates
MAX_CHARTS = 100  # of a section

LEARNING = {
    "eval/success": "Evaluation tasks won",
    "train/success": "Training episodes won",
    "eval/score": "Partial credit on evaluation tasks",
    "train/turns": "Turns per episode",
    "train/tied_share": "Groups that tie, and so teach nothing",
    "train/entropy": "Entropy per token",
}
DIAGNOSTICS = {
    "distill/grad_ratio": "Distillation's gradient over GRPO's",
    "credit/gap": "Teacher minus student, per token",
    "credit/divergence": "GraphOPD: student's divergence from its teacher",
    "credit/matched_later": "SMRC-SD: later turns that match the path",
    "credit/took_candidate": "SMRC-SD: took the path's next action",
    "credit/taught": "UniOPSD: turns with a teacher",
    "credit/rho": "UniOPSD: the two credits' agreement",
    "credit/c_bar": "UniOPSD: global share; 1 is no fusion",
    "distill/gate_mean": "SDAR: how far the gate is open",
}


@dataclass
class History:
    name: str
    run: SavedRun
    metrics: list[dict[str, float]]

    def series(self, metric: str) -> list[tuple[float, float]]:
        lines = (line for line in self.metrics if math.isfinite(line.get(metric, math.nan)))
        return [(line["update"], line[metric]) for line in lines]

    @property
    def interval(self) -> tuple[float, float]:
        """Of the last evaluation's success."""
        success, count = (self.series(f"eval/{name}")[-1][1] for name in ("success", "episodes"))
        return wilson_interval(round(success * count), int(count))


@dataclass
class Chart:
    metric: str
    meaning: str
    lines: dict[int, list[tuple[float, float]]]  # by the run's place on the page
    low: float
    high: float
    last_update: float


def histories(runs: list[SavedRun]) -> list[History]:
    names = [run.path.resolve().name for run in runs]
    if len(set(names)) < len(names):
        names = [str(run.path) for run in runs]
    return [History(name, run, run.metrics()) for name, run in zip(names, runs, strict=True)]


def sections(runs: list[History]) -> tuple[list[Chart], ...]:
    """Charts of learning, of the methods' main diagnostics and all of a user's, and of the rest."""

    def logged(runs: list[History]) -> list[str]:
        names = {name for run in runs for line in run.metrics for name in line} - {"update"}
        return sorted(name for name in names if not name.endswith("/median"))

    users = logged([each for each in runs if each.run.label not in BUILT_IN])
    diagnostics = {name: "" for name in users if name.startswith("credit/")} | DIAGNOSTICS
    rest = {name: "" for name in logged(runs) if name not in LEARNING | diagnostics}
    return tuple(
        [chart for pair in meanings.items() if (chart := _chart(*pair, runs))][:MAX_CHARTS]
        for meanings in (LEARNING, diagnostics, rest)
    )


def _chart(metric: str, meaning: str, runs: list[History]) -> Chart | None:
    found = {place: run.series(metric) for place, run in enumerate(runs)}
    lines = {place: _thinned(points) for place, points in found.items() if points}
    if not lines:
        return None
    values = [y for line in lines.values() for _, y in line]
    low, high = (0, 1) if "success" in metric else _round_range(min(*values, 0), max(*values, 0))
    last = max(points[-1][0] for points in found.values() if points) or 1
    scaled = {
        place: [(x / last, (y - low) / (high - low)) for x, y in line]
        for place, line in lines.items()
    }
    return Chart(metric, meaning, scaled, low, high, last)


def _thinned(points: list[tuple[float, float]]) -> list[tuple[float, float]]:
    stretches = np.array_split(np.array(points), min(len(points), MAX_POINTS))
    return [tuple(stretch.mean(axis=0).tolist()) for stretch in stretches]


def _round_range(low: float, high: float) -> tuple[float, float]:
    if low == high:
        return 0, 1
    step = 10 ** math.floor(math.log10((high - low) / 2))
    return math.floor(low / step) * step, math.ceil(high / step) * step
