"""Write and read benchmarks/results.csv, which has a row for each run behind the docs' figures.

An *experiment* is a folder. Each of these in it gives rows:

    comparison.json, at any depth     the training runs of a `lab compare`
    evaluated/ARM/seedN/              the --out of a `lab evaluate`
    judged/ARM/                       the --out of a `lab teacher`
    judged/audit*.json                the --out of a `lab audit`

The less obvious columns are:

    start, success   the share of tasks won before and after training, in %
    curve            UPDATE=SUCCESS for each evaluation
    cpu_seconds      the command's CPU time; an evaluation's includes the warm start of its model
    task_types       how many tasks each type has, in the order that `outcomes` uses
    outcomes         UPDATE=BITS for each evaluation: a bit per task, 1 for a win, in hexadecimal
    data, weights    the run's fingerprints of its tasks and its starting weights
    figures          what `lab teacher` or `lab audit` found, since neither measures success

Figures of success are computed from `outcomes`. The first three columns above repeat it for people.
"""

import csv
import io
import json
import re
import shlex
from collections import Counter
from pathlib import Path

import numpy as np

from agent_opd import atomic_files, run_config
from agent_opd.console import Record
from agent_opd.errors import InputError
from agent_opd.run.folder import RunFolder
from lab.compare.arms import FinishedRun, receipts_of
from lab.compare.comparison import as_plain_text

CSV = Path("benchmarks", "results.csv")
_COLUMNS = (
    "experiment arm seed split tasks start success curve cpu_seconds commit command task_types "
    "outcomes data weights settings figures"
)

Run = dict[str, str]  # one row of the file
Experiment = dict[str, list[Run]]  # each arm's runs, in the order of their seeds
Results = dict[str, Experiment]


def read(file: Path) -> Results:
    experiments: Results = {}
    for run in _read_runs(file):
        experiment = experiments.setdefault(run["experiment"], {})
        arm = run["arm"].removeprefix("'")  # as_plain_text() may have added it.
        experiment.setdefault(arm, []).append(run)
    for experiment in experiments.values():
        for runs in experiment.values():
            runs.sort(key=lambda run: int(run["seed"]))
    return experiments


def _read_runs(file: Path) -> list[Run]:
    if not file.exists():
        return []
    with file.open(encoding="utf-8-sig", newline="") as opened:
        return list(csv.DictReader(opened))


def evaluations(run: Run, task_type: str = "") -> list[Record]:
    """Rebuild the run's evaluations.jsonl from its row, with all tasks or those of one type."""
    types = list(Counter(json.loads(run["task_types"])).elements())
    if task_type and task_type not in types:
        raise InputError(f"no task has the type {task_type}. Choose from {run['task_types']}.")

    records = []
    for entry in run["outcomes"].split():
        update, digits = entry.split("=")
        bits = np.unpackbits(np.frombuffer(bytes.fromhex(digits), np.uint8), count=len(types))
        tasks = [{"type": name, "won": bool(bit)} for name, bit in zip(types, bits, strict=True)]
        if task_type:
            tasks = [task for task in tasks if task["type"] == task_type]
        records.append({"update": int(update), "tasks": tasks})
    if len(records) == 1:  # A model that was only evaluated has a level curve.
        records.append({**records[0], "update": 1})
    return records


def stopped(run: Run, update: str) -> Run:
    """Return the row as it stood after this update, but for its CPU time, which is not known."""
    entries = run["outcomes"].split()
    updates = [entry.partition("=")[0] for entry in entries]
    if update not in updates:
        raise InputError(f"{run['arm']} was evaluated only after {', '.join(updates)} updates.")
    kept = entries[: updates.index(update) + 1]
    return {**run, "outcomes": " ".join(kept), "cpu_seconds": ""}


def collect(folders: dict[str, Path], file: Path) -> None:
    """Store each experiment's runs, in place of any rows that the experiment had."""
    runs = [run for run in _read_runs(file) if run["experiment"] not in folders]
    for experiment, folder in folders.items():
        if not re.fullmatch(r"\w[\w.-]*", experiment):
            raise InputError(f'name the experiment in one word, as in "workshop: {folder}".')
        rows = [*_trained(folder), *_evaluated(folder), *_judged_hints(folder), *_audits(folder)]
        if not rows:
            raise InputError(f"{folder} has no results. Repeat its `lab compare`.")
        for row in rows:
            row["experiment"] = experiment
            runs.append({column: as_plain_text(str(cell)) for column, cell in row.items()})
    runs.sort(key=lambda run: run["experiment"])

    text = io.StringIO()
    writer = csv.DictWriter(text, _COLUMNS.split(), lineterminator="\n")
    writer.writeheader()
    writer.writerows(runs)
    atomic_files.write_texts(file.parent, {file.name: text.getvalue()})


# The four kinds of row.


def _trained(folder: Path) -> list[Record]:
    arms = {}
    for file in sorted(folder.rglob("comparison.json")):
        for arm in json.loads(file.read_bytes())["arms"]:
            if arm["name"] in arms:
                raise InputError(f"{folder} has two arms called {arm['name']}. Rename one.")
            arms[arm["name"]] = [FinishedRun(file.parent / path) for path in arm["runs"]]

    rows = []
    for name, runs in arms.items():
        for run in runs:
            row = _origin(name, run.config["settings"], run.receipts)
            row.update(_outcomes(run.evaluations))
            row.update(data=run.config["data"], weights=run.config["start"])
            rows.append(row)
    return rows


def _evaluated(folder: Path) -> list[Record]:
    rows = []
    for file in sorted(folder.glob("evaluated/*/seed*/evaluation.json")):
        output = file.parent
        settings = json.loads(file.read_bytes())["settings"]
        receipts = _receipts(Path(settings["model"])) + _receipts(output)
        tasks = []
        for play in RunFolder(output).read("transcripts.jsonl"):
            tasks.append({"type": play["task"]["type"], "won": play["won"]})

        row = _origin(output.parent.name, settings, receipts)
        row.update(_outcomes([{"update": 0, "split": settings["eval_split"], "tasks": tasks}]))
        rows.append(row)
    return rows


def _judged_hints(folder: Path) -> list[Record]:
    rows = []
    for file in sorted(folder.glob("judged/*/teacher.json")):
        result = json.loads(file.read_bytes())
        ((_script, figures),) = result["scripts"].items()  # An arm has one script.
        del figures["example"], figures["verdict"]  # These are texts, and may hold paths.
        row = _origin(file.parent.name, result["settings"], _receipts(file.parent))
        row.update(split=result["split"], tasks=figures["tasks"], figures=_as_json(figures))
        rows.append(row)
    return rows


def _audits(folder: Path) -> list[Record]:
    rows = []
    for file in sorted(folder.glob("judged/audit*.json")):
        audit = json.loads(file.read_bytes())
        del audit["episodes"]
        row = _origin(file.stem, {"seed": audit["seed"]}, _receipts(file))
        row.update(split=audit["split"], tasks=audit["rollouts"], figures=_as_json(audit))
        rows.append(row)
    return rows


# The columns that those have in common.


def _receipts(output: Path) -> list[Record]:
    return RunFolder(output.parent).read(receipts_of(output).name)


def _origin(arm: str, settings: Record, receipts: list[Record]) -> Record:
    """Return the columns that say how a row was made."""
    commands = []
    for receipt in receipts:
        commands.append(shlex.join(_without_folders(word) for word in receipt["command"]))
    # Without its prefix, a spreadsheet would read the commit 12e4567 as a number.
    commits = [f"git:{receipt['commit']}" for receipt in receipts if receipt["commit"]]
    seconds = sum(receipt["cpu_seconds"] for receipt in receipts)
    return {
        "arm": arm,
        "seed": settings["seed"],
        "cpu_seconds": round(seconds, 1) or "",
        "commit": " ".join(dict.fromkeys(commits)),
        "command": " && ".join(dict.fromkeys(commands)),
        "settings": _as_json(run_config.portable(settings)),
    }


def _outcomes(evaluations: list[Record]) -> Record:
    successes = {}
    outcomes = {}
    for evaluation in evaluations:
        tasks = sorted(evaluation["tasks"], key=lambda task: task["type"])
        won = [task["won"] for task in tasks]
        successes[evaluation["update"]] = f"{100 * np.mean(won):.1f}"
        outcomes[evaluation["update"]] = np.packbits(won).tobytes().hex()
    return {
        "split": evaluations[-1]["split"],
        "tasks": len(tasks),
        "start": successes[min(successes)],
        "success": successes[max(successes)],
        "curve": _by_update(successes),
        "task_types": json.dumps(Counter(task["type"] for task in tasks)),
        "outcomes": _by_update(outcomes),
    }


def _as_json(value: Record) -> str:
    return json.dumps(value, separators=(",", ":"))


def _by_update(texts: dict[int, str]) -> str:
    return " ".join(f"{update}={text}" for update, text in texts.items())


def _without_folders(word: str) -> str:
    """Cut an absolute path down to its last name, also in a word such as --model=/home/me/a."""
    flag, equals, value = word.partition("=") if word.startswith("--") else ("", "", word)
    if run_config.is_absolute(value):
        value = Path(value).name
    return flag + equals + value
