"""95% intervals for results that vary with the seed and with the task."""

import math
from functools import cache
from typing import NamedTuple

import mpmath
import numpy as np
from numpy.typing import ArrayLike

from agent_opd.console import wilson_interval


class Estimate(NamedTuple):
    mean: float
    low: float
    high: float


def over_seeds_and_tasks(table: ArrayLike) -> Estimate:
    """The mean of a [seeds, tasks] table, allowing for other seeds and for other tasks.

    A row's mean varies with the seed, and gets Student's t. Columns differ by what all seeds share
    of a task, which the rows do not show; that part is added. One row gives the tasks' part alone.
    """
    x = np.asarray(table, dtype=np.float64)
    seeds, tasks = x.shape
    by_seed, by_task = x.mean(axis=1), x.mean(axis=0)
    of_seeds = _t(seeds) ** 2 * by_seed.var(ddof=1) / seeds if seeds > 1 else 0.0
    of_tasks = 0.0
    if tasks > 1:
        residuals = x - by_seed[:, None] - by_task + x.mean()
        # What the luck of single episodes adds to the variance of a column's mean.
        luck = (residuals**2).sum() / (tasks - 1) / max(seeds - 1, 1) / seeds
        of_tasks = _t(tasks) ** 2 * max(by_task.var(ddof=1) - luck, 0) / tasks
        of_seeds = max(of_seeds, _t(tasks) ** 2 * luck / tasks)  # a few rows can agree by chance
    mean, radius = float(x.mean()), math.sqrt(of_seeds + of_tasks)
    return Estimate(mean, mean - radius, mean + radius)


def success_over_tasks(won: ArrayLike) -> Estimate:
    """Of a [plays, tasks] table: Wilson's interval, for as many independent episodes as the table
    is worth. Plays of one task tend to agree, so that is between `tasks` and `plays · tasks`."""
    x = np.asarray(won, dtype=np.float64)
    mean, spread, tasks = float(x.mean()), x.mean(axis=0).var(), x.shape[1]
    worth = tasks * (min(mean * (1 - mean) / spread, len(x)) if spread > 0 else 1)
    return Estimate(mean, *wilson_interval(mean * worth, worth))


def success_over_seeds(won: ArrayLike) -> Estimate:
    """Of a [seeds, tasks] table. It covers Wilson's interval, which is not empty at 0% or 100%."""
    (mean, low, high), wilson = over_seeds_and_tasks(won), success_over_tasks(won)
    return Estimate(mean, max(min(low, wilson.low), 0), min(max(high, wilson.high), 1))


def paired(differences: np.ndarray) -> Estimate:
    """Of a [seeds, tasks] table. Even if all agree, a share of unseen tasks may not: at most what
    Wilson's interval allows for none in so many."""
    mean, _, high = over_seeds_and_tasks(differences)
    radius = max(high - mean, wilson_interval(0, differences.shape[1])[1])
    return Estimate(mean, max(mean - radius, -1), min(mean + radius, 1))


def bootstrap(values: ArrayLike, draws: int = 10_000) -> Estimate:
    x = np.asarray(values, dtype=np.float64)
    means = np.random.default_rng(0).choice(x, (draws, len(x))).mean(axis=1)
    low, high = np.percentile(means, [2.5, 97.5]).tolist()
    unseen = wilson_interval(0, len(x))[1] if low == high else 0  # as in `paired`
    return Estimate(float(x.mean()), max(low - unseen, -1), min(high + unseen, 1))


@cache
def _t(count: int) -> float:
    """The t that Student's distribution, for `count` values, stays within 95% of the time."""
    freedom = count - 1

    def chance_within(t: float) -> float:
        return mpmath.betainc(0.5, freedom / 2, 0, t**2 / (freedom + t**2), regularized=True)

    # The normal distribution's 1.96 lies below every root, and from below the search cannot stray.
    return float(mpmath.findroot(lambda t: chance_within(t) - 0.95, (1.9, 1.95)))
