"""From finished runs to a table, a plot and comparison.json."""

import json
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure

from agent_opd import console, outputs
from agent_opd.runconfig import read_config
from agent_opd.runfolder import RunFolder
from agent_opd.worlds import InputError
from lab.intervals import Estimate, over_seeds_and_tasks, success_over_tasks

Row = dict[str, Any]
_CEILING = 0.95
BEGINNINGS = {"comparison.md": b"Success in %", "comparison.json": rb'\{\s+"arms"'}
BEGINNINGS["comparison.png"] = b".PNG.*Matplotlib"


def write(runs: dict[str, list[Path]], differences: list[str], folder: Path) -> None:
    """`runs` has each arm's folders by seed, the baseline first."""
    evaluations = {
        name: [RunFolder(path).read("evaluations.jsonl") for path in paths]
        for name, paths in runs.items()
    }
    rows = summarise(evaluations)
    last, seeds = evaluations[rows[0]["name"]][0][-1], len(rows[0]["by_seed"])
    heading = (
        f"Success in % on {len(last['tasks'])} {last['split']} tasks at temperature "
        f"{last['temperature']}, with {seeds} seed{'s' * (seeds > 1)}"
    )
    text = "\n".join([f"{heading}:", "", *_table(rows), "", *_gains(rows), "", *_notes(rows, runs)])
    style: Any = {"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False}
    with outputs.all_at_once(folder, "comparison") as stage, rc_context(style):
        page = "\n".join([text, "", "```", *differences, "```", ""])
        (stage / "comparison.md").write_text(page, "utf-8", errors="replace")
        (stage / "comparison.json").write_text(json.dumps({"arms": rows}, indent=1) + "\n", "utf-8")
        _plot(rows, heading).savefig(stage / "comparison.png", dpi=110)
    console.say(f"\n{text}\nThe table and the plot are in {folder}")


def summarise(evaluations: dict[str, list[list[dict]]]) -> list[Row]:
    """`evaluations[arm][seed]` is a run's evaluations.jsonl."""
    everything = [each for runs in evaluations.values() for run in runs for each in run]
    if len({tuple(task["id"] for task in each["tasks"]) for each in everything}) > 1:
        raise InputError("the evaluation tasks have changed between runs. Choose another --out.")
    evaluated = [{each["update"] for each in run} for runs in evaluations.values() for run in runs]
    rows, baseline, shared = [], None, set.intersection(*evaluated)
    types = np.array([task.get("type", "") for task in everything[0]["tasks"]])
    for name, runs in evaluations.items():
        # Each arm ends where it ends, but all get the same earlier chances to be their best.
        updates = sorted(shared | {runs[0][-1]["update"]})
        won = np.array(  # [seeds, evaluations, tasks]
            [
                [[t["won"] for t in e["tasks"]] for e in run if e["update"] in updates]
                for run in runs
            ],
            dtype=np.float64,
        )
        curves, gains = won.mean(axis=2), won[:, -1] - won[:, 0]
        row = {
            "name": name,
            "last": _success(won[:, -1])._asdict(),
            "by_seed": curves[:, -1].tolist(),
            "gain": _paired(gains)._asdict(),
            "gain_by_type": {x: gains[:, types == x].mean() for x in np.unique(types).tolist()},
            "best": curves.max(axis=1).mean(),
            "updates": updates,
            "curves": curves.tolist(),
        }
        if baseline is None:
            baseline = won[:, -1]
        else:
            difference = _paired(won[:, -1] - baseline)
            row |= {"difference": difference._asdict(), "verdict": _verdict(difference, len(runs))}
        rows.append(row)
    return rows


def _success(won: np.ndarray) -> Estimate:
    """At least as wide as Wilson's interval, which does not vanish at 0% and 100%."""
    mean, low, high = over_seeds_and_tasks(won)
    wilson = success_over_tasks(won)
    return Estimate(mean, max(min(low, wilson.low), 0), min(max(high, wilson.high), 1))


def _paired(differences: np.ndarray) -> Estimate:
    """Each is between two plays with the same seed and the same task."""
    mean, low, high = over_seeds_and_tasks(differences)
    return Estimate(mean, max(low, -1), min(high, 1))


def _verdict(difference: Estimate, seeds: int) -> str:
    if difference.low <= 0 <= difference.high:
        return "within noise"
    if seeds == 1:
        return "one seed cannot tell"
    return "above the baseline" if difference.mean > 0 else "below the baseline"


def _percent(estimate: dict[str, float], sign: str = "") -> str:
    mean, low, high = (f"{100 * x:{sign}.1f}" for x in estimate.values())
    return f"{mean} ({low} to {high})"


def _table(rows: list[Row]) -> list[str]:
    cells = [["Arm", "Start", "Last checkpoint", "Less the baseline", "Verdict", "Best"]]
    for row in rows:
        start = np.mean([curve[0] for curve in row["curves"]])
        difference = _percent(row["difference"], "+") if "difference" in row else ""
        cells.append([row["name"], f"{100 * start:.1f}", _percent(row["last"])])
        cells[-1] += [difference, row.get("verdict", "baseline"), f"{100 * row['best']:.1f}"]
    return _markdown(cells)


def _gains(rows: list[Row]) -> list[str]:
    """A mean can rise while a type of task falls."""
    types = list(rows[0]["gain_by_type"]) if len(rows[0]["gain_by_type"]) > 1 else []
    cells = [["Arm", "Gain over the start", *types]]
    for row in rows:
        by_type = (f"{100 * row['gain_by_type'][name]:+.1f}" for name in types)
        cells.append([row["name"], _percent(row["gain"], "+"), *by_type])
    return _markdown(cells)


def _markdown(cells: list[list[str]]) -> list[str]:
    cells = [[cell.replace("|", r"\|") for cell in line] for line in cells]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return [f"| {' | '.join(map(str.ljust, line, widths))} |" for line in cells]


def _notes(rows: list[Row], runs: dict[str, list[Path]]) -> list[str]:
    varying = "seeds and tasks" if len(rows[0]["by_seed"]) > 1 else "tasks alone; add --seeds"
    notes = [
        f"Intervals are 95%, over {varying}. Differences are paired by seed and task.",
        "Best takes each run's highest evaluation. It is picked on these tasks, so it flatters.",
    ]
    if len(rows) > 2:
        notes.append(
            "Each interval stands alone: of many equal arms, one in 20 will seem to differ."
        )
    if rows[0]["last"]["mean"] > _CEILING:
        notes.append(
            "The baseline is near the ceiling, where little can show. Try fewer --updates."
        )
    configs = [read_config(str(path)) for paths in runs.values() for path in paths]
    fingerprints = {"data": "tasks", "versions": "libraries"}
    if not any(config["settings"]["lora_rank"] for config in configs):  # adapters start by seed
        fingerprints["start"] = "starting weights"
    for key, what in fingerprints.items():
        if any(config.get(key) != configs[0].get(key) for config in configs):
            notes.append(f"Warning: the runs also differ in their {what}.")
    return notes


def _plot(rows: list[Row], heading: str) -> Figure:
    figure = Figure(figsize=(10, max(3.6, 1.2 + 0.3 * len(rows))), layout="constrained")
    figure.suptitle(heading)
    over_time, against = figure.subplots(1, 2)
    for number, row in enumerate(rows):
        colour, curves = f"C{number - 1}" if number else "black", 100 * np.array(row["curves"])
        style: dict[str, Any] = {"color": colour, "markersize": 4, "label": row["name"][:45]}
        over_time.plot(row["updates"], curves.mean(axis=0), "o-", **style)
        over_time.fill_between(
            row["updates"], curves.min(0), curves.max(0), color=colour, alpha=0.07
        )
        mean, low, high = (100 * x for x in row["difference"].values()) if number else (0, 0, 0)
        against.errorbar(mean, number, xerr=[[mean - low], [high - mean]], fmt="o", color=colour)
    over_time.set(xlabel="update", ylabel="success, %: the seeds' mean and range")
    over_time.xaxis.get_major_locator().set_params(integer=True)
    over_time.legend(frameon=False, fontsize=8)
    against.axvline(0, color="grey", linewidth=0.8)
    against.set_yticks(range(len(rows)), [row["name"][:45] for row in rows])
    against.set(xlabel="points above the baseline at the end, with 95% interval")
    against.set_ylim(len(rows) - 0.5, -0.5)
    return figure
