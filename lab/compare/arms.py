"""Read finished runs, and sort them into arms by what their folders say that they were."""

from collections import defaultdict
from functools import cached_property
from pathlib import Path
from typing import Any

from agent_opd import fingerprints, runconfig
from agent_opd.runfolder import RunFolder
from agent_opd.worlds import InputError, user_path

Terms = dict[str, Any]


class Finished:
    def __init__(self, path: Path) -> None:
        self.path, folder = path, RunFolder(path)
        self.config, self.evaluations = folder.config, folder.read("evaluations.jsonl")
        updates = self.config["settings"]["updates"]
        played = self.evaluations[1:] and self.evaluations[-1]["update"] == updates
        if not played or ((path / "model").exists() and not folder.has_finished(updates)):
            raise InputError(f"{path} has not trained to its end. Resume it, or leave it out.")
        self.seed: int = self.config["settings"]["seed"]

    @cached_property
    def terms(self) -> Terms:
        """All that can change a result, but for the seed. Runs that agree in it form an arm."""
        terms = runconfig.portable(self.config["settings"])
        start = {} if terms["lora_rank"] else {"start": self.config["start"][:12]}
        terms |= self.config.get("inputs", start)  # which earlier releases did not note
        scripts = (file.read_bytes() for file in sorted(self.path.glob("script*.py")))
        terms |= {"method": self.config["method"], "script": fingerprints.of_bytes(*scripts)}
        return {name: x for name, x in terms.items() if name not in ("seed", *runconfig.INCIDENTAL)}


Arms = dict[str, list[Finished]]  # by name, the baseline first; each in the order of its seeds


def read(folders: list[tuple[str, str]]) -> Arms:
    """Each is a name, which may be empty, and a folder that is a run or holds runs."""
    groups: dict[str, dict[Path, Finished]] = defaultdict(dict)
    given: dict[str, str] = {}
    for name, folder in folders:
        found = [x.parent for x in sorted(user_path(folder).glob("**/evaluations.jsonl"))]
        # Earlier releases kept a comparison's discarded runs beside the others.
        for path in [x for x in found if ".outdated" not in x.name] or [user_path(folder)]:
            run = Finished(path)
            key = repr(sorted(run.terms.items()))
            groups[key][path.resolve()] = run
            given[key] = given.get(key) or name
    everything = [next(iter(runs.values())).terms for runs in groups.values()]
    arms: Arms = {}
    for (key, runs), terms in zip(groups.items(), everything, strict=True):
        if (name := given[key] or _name(terms, everything)) in arms:
            raise InputError(f"{arms[name][0].path} and {min(runs)} differ, so only one is {name}.")
        arms[name] = sorted(runs.values(), key=lambda run: run.seed)
    return arms


def _name(terms: Terms, everything: list[Terms]) -> str:
    """The script's, with what sets this arm apart from that script's others."""
    family = [other for other in everything if other["method"] == terms["method"]]
    varied = [x for x in terms if any(other.get(x) != terms[x] for other in family)]
    shown = (x for x in varied if len(varied) == 1 or terms[x] != family[0].get(x))
    return " ".join([terms["method"], *(f"{name}={terms[name]}" for name in shown)])


def require_comparable(arms: Arms) -> None:
    """Differences are paired by seed and task, so every arm needs the same of both."""
    runs = [run for of_arm in arms.values() for run in of_arm]
    first, tasks = runs[0], [task["id"] for task in runs[0].evaluations[0]["tasks"]]
    for run in runs:
        same = all([task["id"] for task in each["tasks"]] == tasks for each in run.evaluations)
        if run.terms.get("train_tasks", "") == first.terms.get("train_tasks", ""):
            same &= run.config["data"] == first.config["data"]
        if not same:
            raise InputError(f"{run.path} played other tasks than {first.path}.")
    for name, of_arm in arms.items():
        by_seed: dict[int, Finished] = {}
        for run in of_arm:
            if (twin := by_seed.setdefault(run.seed, run)) is not run:
                raise InputError(f"{twin.path} and {run.path} are one run twice. Leave one out.")
        if unpaired := next((run for run in runs if run.seed not in by_seed), None):
            raise InputError(
                f"{name} has no run of seed {unpaired.seed}, to pair with {unpaired.path}. Add "
                "one, or leave that seed out."
            )


def differences(arms: Arms) -> list[str]:
    """For each arm, the terms that not all arms share."""
    terms, lines = {name: runs[0].terms for name, runs in arms.items()}, []
    for name, own in terms.items():
        differing = [
            f"{term}={value}"
            for term, value in own.items()
            if term not in ("script", "method")
            and any(x.get(term, ...) != value for x in terms.values())
        ]
        lines.append(f"  {name} ({own['method']}.py): {', '.join(differing) or 'nothing'}")
    return ["Where the arms' settings differ:", *lines]
