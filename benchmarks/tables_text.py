"""Turn a request for a figure, such as "lead workshop: GiGPO - GRPO", into its text.

A request has a kind, an experiment and its arms. Without arms, it has all of them. The kinds are:

    success, start   one arm's success in %, at the end and at the start
    gain             its last success minus its first, with the 95% interval
    gains            that gain for each of its seeds
    lead             "A - B": the paired difference in success, with the interval
    seeds, tasks     how many the arm has
    minutes          the CPU minutes of one run, on average
    table            "A; B; C as a longer label": each arm against the first
    plot             the same arms' curves, drawn to the file of the <img> between the comments
    tuning           a row per method, from arms such as "GiGPO 3", with the best in bold
    hints            a table of what `lab teacher` found for each arm
    reading          "A/control": the lead of that arm's hint over the control, on matched turns
    correlation      "A/rule": what `lab audit` found for that rule, with the interval
    hours            the CPU hours of the whole file; it needs no experiment

"workshop/hard" counts only the tasks of that type, and "GRPO@12" stops that arm after 12 updates.
Several arms are compared on the seeds that they all have.
"""

import json
import re
import statistics

from agent_opd.console import Record
from agent_opd.errors import InputError
from benchmarks import tables_csv
from benchmarks.tables_csv import CSV, Experiment, Results
from lab.compare import summary
from lab.compare.summary import Row
from lab.intervals import Estimate
from lab.teacher import NONE, OTHER, OWN


def draw(request: str, results: Results) -> str:
    kind = request.partition(" ")[0]
    if kind == "hours":
        return _hours(results)
    if kind == "hints":
        return _hints_table(_requested_arms(request, results))
    if kind == "reading":
        return _reading(request, results)
    if kind == "correlation":
        return _correlation(request, results)

    rows = requested_rows(request, results)
    match kind, rows:
        case "success", [row]:
            return _percent(row["last"]["mean"])
        case "start", [row]:
            return _percent(statistics.mean(curve[0] for curve in row["curves"]))
        case "gain", [row]:
            return _difference(row["gain"])
        case "gains", [row]:
            return ", ".join(_percent(curve[-1] - curve[0]) for curve in row["curves"])
        case "lead", [_baseline, row]:
            return _difference(row["difference"])
        case "seeds", [row, *_]:
            return str(len(row["runs"]))
        case "tasks", [row]:
            return str(row["tasks"])
        case "minutes", [row]:
            return _minutes(row)
        case "table", _:
            return _table(rows)
        case "tuning", _:
            return _tuning_table(rows)
        case "plot", _:
            # This is the picture's alt text, which shows if the picture is out of date.
            ends = [f"{row['name']} {_percent(row['last']['mean'])}%" for row in rows]
            return f"Success over {rows[0]['updates'][-1]} updates, ending at {', '.join(ends)}"
    raise InputError(f"there is no {kind} of {len(rows)} arms. See benchmarks/tables_text.py.")


def requested_rows(request: str, results: Results) -> list[Row]:
    """Summarise the request's arms as `lab compare` would, with the baseline first."""
    head, _, _arms = request.partition(": ")
    _kind_and_name, _, task_type = head.partition("/")
    return summarise(_requested_arms(request, results), task_type)


def _requested_arms(request: str, results: Results) -> Experiment:
    head, _, arms_text = " ".join(request.split()).partition(": ")
    kind, _, source = head.partition(" ")
    name, _, _task_type = source.partition("/")
    if name not in results:
        raise InputError(f"{CSV} has no experiment {name}. Collect it first.")
    experiment = results[name]

    entries = arms_text.split("; ") if arms_text else list(experiment)
    if kind == "lead":
        entries = arms_text.split(" - ")[::-1]
    chosen = {}
    for entry in entries:
        wanted, _, label = entry.partition(" as ")
        label = label or wanted
        arm, _, last_update = wanted.partition("@")
        if arm not in experiment:
            raise InputError(f"{name} has no arm {arm}. Choose from: {'; '.join(experiment)}")
        if label in chosen:
            raise InputError(f"two arms are called {label}. Rename one.")
        chosen[label] = experiment[arm]
        if last_update:
            chosen[label] = [tables_csv.stopped(run, last_update) for run in experiment[arm]]
    return chosen


def summarise(arms: Experiment, task_type: str = "") -> list[Row]:
    arms = _on_shared_seeds(arms)
    task_sets = {(runs[0]["split"], runs[0]["task_types"]) for runs in arms.values()}
    if len(task_sets) > 1:
        raise InputError("these arms played different tasks, so they cannot be paired.")
    evaluations = {}
    for name, runs in arms.items():
        evaluations[name] = [tables_csv.evaluations(run, task_type) for run in runs]
    rows = summary.summarise(evaluations)
    for row in rows:
        row["runs"] = arms[row["name"]]
        row["tasks"] = len(evaluations[row["name"]][0][0]["tasks"])
        row["settings"] = json.loads(row["runs"][0]["settings"])
        row["terms"] = {}  # So figure.save() finds no sweep, and draws only the curves.
    return rows


def _on_shared_seeds(arms: Experiment) -> Experiment:
    seeds_of_arms = [{run["seed"] for run in runs} for runs in arms.values()]
    shared = set.intersection(*seeds_of_arms)
    if not shared:
        raise InputError("these arms have no seed in common, so they cannot be paired.")
    return {name: [run for run in runs if run["seed"] in shared] for name, runs in arms.items()}


def _percent(share: float, sign: str = "") -> str:
    return f"{100 * share:{sign}z.1f}".replace("-", "−")


def _difference(estimate: dict[str, float] | None) -> str:
    if estimate is None:  # The baseline has no difference from itself.
        return ""
    shown = {name: _percent(value, sign="+") for name, value in estimate.items()}
    return f"{shown['mean']} ({shown['low']} to {shown['high']})"


def _minutes(row: Row) -> str:
    seconds = [run["cpu_seconds"] for run in row["runs"]]
    if not all(seconds):
        return ""
    return f"{statistics.mean(map(float, seconds)) / 60:.1f}"


def _hours(results: Results) -> str:
    seconds = {}  # A run that is in two experiments was trained once.
    for experiment in results.values():
        for runs in experiment.values():
            for run in runs:
                seconds[run["command"], run["seed"]] = float(run["cpu_seconds"] or 0)
    return f"{sum(seconds.values()) / 3600:.1f}"


def _judged_figures(request: str, results: Results) -> Record:
    """Return what `lab teacher` or `lab audit` found. Each makes one arm with one row."""
    (runs,) = _requested_arms(request, results).values()
    (run,) = runs
    return json.loads(run["figures"])


def _reading(request: str, results: Results) -> str:
    request, _, control = request.rpartition("/")
    lead = _judged_figures(request, results)["matched"]["lead"][control]
    return _difference(Estimate(*lead)._asdict())


def _correlation(request: str, results: Results) -> str:
    request, _, rule = request.rpartition("/")
    estimate = _judged_figures(request, results)["scores"][rule]["spearman"]
    text = "{mean:z.2f} ({low:z.2f} to {high:z.2f})".format(**estimate)
    return text.replace("-", "−")


def _table(rows: list[Row]) -> str:
    table = [["Arm", "Success", "Minus the first", "CPU minutes"]]
    for row in rows:
        success = _percent(row["last"]["mean"])
        table.append([row["name"], success, _difference(row.get("difference")), _minutes(row)])
    return _markdown(table)


def _hints_table(arms: Experiment) -> str:
    table = [["Teacher", "Turns", "With its hint", "Minus no hint", "Minus another task's"]]
    for name, (run,) in arms.items():
        for kind in ("matched", "unmatched"):
            figures = json.loads(run["figures"])[kind]
            if not figures["chance"]:  # The rule gives no hint on such turns.
                continue
            chance, _low, _high = figures["chance"][OWN]
            cells = [name, f"{figures['turns']} {kind}", _percent(chance)]
            for control in (NONE, OTHER):
                lead = figures["lead"].get(control)
                cells.append(_difference(Estimate(*lead)._asdict()) if lead else "")
            table.append(cells)
    return _markdown(table)


def _tuning_table(rows: list[Row]) -> str:
    """Give each method a row, whose cells hold a trial's varied settings and its success."""
    trials_by_method: dict[str, list[Row]] = {}
    for row in rows:
        method = re.sub(r"( \d+)?( \w+=\S+)?$", "", row["name"])  # --sweep adds " NAME=VALUE".
        trials_by_method.setdefault(method, []).append(row)

    most_trials = max(len(trials) for trials in trials_by_method.values())
    table = [["Method", "Varied", *(f"Trial {index + 1}" for index in range(most_trials))]]
    for method, trials in trials_by_method.items():
        varied = []
        for name, value in trials[0]["settings"].items():
            if any(trial["settings"].get(name) != value for trial in trials):
                varied.append(name)

        best = max(trial["last"]["mean"] for trial in trials)
        cells = [method, ", ".join(f"`{name}`" for name in varied)]
        for trial in trials:
            values = ", ".join(str(trial["settings"].get(name)) for name in varied)
            cell = f"{_percent(trial['last']['mean'])} ({values or 'as it is'})"
            cells.append(f"**{cell}**" if trial["last"]["mean"] == best else cell)
        table.append(cells + [""] * (most_trials - len(trials)))
    return _markdown(table)


def _markdown(table: list[list[str]]) -> str:
    lines = []
    for cells in table:
        escaped = [cell.replace("|", r"\|").replace("<", "&lt;") for cell in cells]
        lines.append(f"| {' | '.join(escaped)} |")
    lines.insert(1, "|---" * len(table[0]) + "|")
    return "\n".join(lines)
