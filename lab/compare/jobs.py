"""The runs that a list of scripts asks for: where each belongs, its command, and launching it."""

import os
import re
import shlex
import signal
import subprocess
import sys
import time
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, count
from pathlib import Path

import psutil
import torch

import common
from agent_opd import console, fingerprints, runconfig, signals
from agent_opd.env_loading import make_env
from agent_opd.loading import choose_device
from agent_opd.runfolder import RunFolder
from agent_opd.settings import Settings
from agent_opd.tasks import chosen_tasks, evaluation_subset
from agent_opd.worlds import InputError
from agent_opd.worlds.searchqa.retrievers import without_secrets
from lab.scripts import is_shipped, upgraded

_PATHS = filter(None, [str(Path(common.__file__).parent), os.environ.get("PYTHONPATH")])
# One thread however many run at once, so that their number cannot change a result's rounding.
_ENVIRONMENT = {"PYTHONPATH": os.pathsep.join(_PATHS), "OMP_NUM_THREADS": "1", "PYTHONUTF8": "1"}


@dataclass
class Arm:
    name: str
    script: Path
    flags: list[str]
    settings: Settings  # what the flags come to
    typed: set[str]  # the settings that the user gave

    @property
    def slug(self) -> str:
        name = self.name.lower().replace("=-", "=minus")  # a sweep may have both -1 and 1
        return re.sub(r"[^\w.+]+", "-", name).strip("-.")[:100] or "arm"

    @cached_property
    def tasks(self) -> str:
        env, settings = make_env(self.settings), self.settings
        held_out = evaluation_subset(env.tasks(settings.eval_split), settings.eval_tasks)
        return fingerprints.of_tasks(chosen_tasks(env.tasks("train"), settings) + held_out)

    def why_not_in(self, run: RunFolder) -> str:
        """What shows that a run is not this arm's. Empty if it is."""
        config, settings = run.config, self.settings
        stored, scripts = config["settings"], {x.read_bytes() for x in run.path.glob("script*.py")}
        if "inputs" not in config:
            return "an earlier release"
        if scripts != {self.script.read_bytes()} or config["method"] != self.script.stem:
            return "another script"
        if name := runconfig.changed_setting(stored, replace(settings, seed=stored["seed"]), True):
            return f"another {console.flag(name)}"
        if stored["updates"] > settings.updates or settings.dtype not in ("auto", stored["dtype"]):
            return "more --updates, or another --dtype"
        if config["inputs"] != fingerprints.of_inputs(settings):
            return "another model, environment's file or common.py"
        return "" if config["data"] == self.tasks else "other tasks"

    def was_finished_in(self, run: RunFolder) -> bool:
        """By an earlier release, whose defaults and scripts were others: so by what was typed."""
        if not run.has_begun or "inputs" in run.config:
            return False
        stored, now = run.config["settings"], runconfig.recorded(self.settings)
        script, inputs = run.path / "script.py", fingerprints.input_files(self.settings)
        same = upgraded(script.read_bytes()) == self.script.read_bytes()
        asked = {"env", "data", "model", *self.typed} & set(now) - runconfig.INCIDENTAL
        if now["model"] == "tiny":  # as new as this install, whatever it holds
            del inputs["model_files"]
        return (
            (same or (is_shipped(self.script) and run.config["method"] == self.script.stem))
            and all(stored.get(name) == now[name] for name in asked)
            and all(x.stat().st_mtime <= script.stat().st_mtime for x in chain(*inputs.values()))
            and run.has_finished(stored["updates"])
        )


@dataclass
class Job:
    arm: Arm
    seed: int
    run: RunFolder

    def __str__(self) -> str:
        return f"{self.arm.name}, seed {self.seed}"

    @property
    def is_finished(self) -> bool:
        return self.run.has_finished(self.arm.settings.updates)

    @property
    def command(self) -> list[str]:
        """It names its preset, since another machine might choose another."""
        settings = self.arm.settings
        own = [f"--preset={settings.preset}", f"--updates={settings.updates}", "--requeue"]
        own += [f"--seed={self.seed}", f"--out={self.run.path}"]
        return [sys.executable, str(self.arm.script), *self.arm.flags, *own]

    def shell_line(self) -> str:
        words = ["env", *map("=".join, _ENVIRONMENT.items()), *self.command]
        url = self.arm.settings.retriever
        if url == without_secrets(url):
            return shlex.join(words)
        return " ".join('"$RETRIEVER"'.join(map(shlex.quote, word.split(url))) for word in words)


def plan(arms: list[Arm], seeds: int, root: Path) -> tuple[list[Job], list[Job]]:
    """All jobs, by seed, and those still to do. An arm's runs lie in the first of NAME, NAME~2
    and so on that holds no others, so nothing is ever moved or replaced."""

    def jobs_in(folders: list[Path]) -> list[Job]:
        pairs = list(zip(arms, folders, strict=True))
        return [Job(a, n, RunFolder(x / f"seed{n}")) for n in range(seeds) for a, x in pairs]

    def folder_for(arm: Arm) -> Path:
        for folder in (root / (f"{arm.slug}~{n}" if n > 1 else arm.slug) for n in count(1)):
            begun = (RunFolder(file.parent) for file in folder.glob("seed*/config.json"))
            if not (reason := next(filter(None, map(arm.why_not_in, begun)), "")):
                break
            console.say(f"{folder} is left as it is, since its runs are of {reason}.")
        return folder

    stored = jobs_in([root / arm.slug for arm in arms])
    if all(job.arm.was_finished_in(job.run) for job in stored):
        console.say(
            "All runs are from an earlier release, and are read with the settings they had."
        )
        return stored, []
    jobs = jobs_in(list(map(folder_for, arms)))
    return jobs, [job for job in jobs if not job.is_finished]


def launch(launched: list[Job], settings: Settings, at_once: int) -> None:
    devices = [str(choose_device(settings.device))]
    if devices == ["cuda"]:
        devices = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    at_once = at_once or (_cores() if devices == ["cpu"] else len(devices))
    free = [devices[slot % len(devices)] for slot in range(at_once)]
    running: dict[subprocess.Popen, tuple[Job, str]] = {}
    waiting = list(launched)
    endings = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
    heeded = [number for number in endings if signal.getsignal(number) == signal.SIG_DFL]
    for number in heeded:  # as for Ctrl-C, so that the runs can save
        signal.signal(number, signal.default_int_handler)
    try:
        while waiting or running:
            while waiting and free:
                job, device = waiting.pop(0), free.pop(0)
                running[_start(job, device)] = job, device
            time.sleep(0.1)
            for process in [process for process in running if process.poll() is not None]:
                job, device = running.pop(process)
                free.append(device)
                if process.returncode or not job.is_finished:
                    raise InputError(_failure(job, process.returncode))
                console.say(f"{job}: {console.success_line(job.run.read('evaluations.jsonl')[-1])}")
    finally:
        for number in heeded:
            signal.signal(number, signal.SIG_DFL)
        _stop(list(running))
    for job in launched:
        if reason := job.arm.why_not_in(job.run):
            raise InputError(f"{job} is of {reason}, which changed meanwhile. Repeat the command.")


def _cores() -> int:
    own = psutil.Process()
    return len(own.cpu_affinity()) if hasattr(own, "cpu_affinity") else os.cpu_count() or 1


def _start(job: Job, device: str) -> subprocess.Popen:
    job.run.path.parent.mkdir(exist_ok=True)
    with job.run.path.with_suffix(".log").open("ab") as log:
        return subprocess.Popen(
            [*job.command, f"--device={device}"],
            env=os.environ | _ENVIRONMENT | {signals.ENDS_WITH_STDIN: "1"},
            stdin=subprocess.PIPE,  # it closes however we end, and the run then ends too
            stdout=log,
            stderr=log,
            start_new_session=True,  # Ctrl-C and our SIGTERM together would stop it without saving
        )


def _stop(processes: list[subprocess.Popen]) -> None:
    if processes and os.name == "posix":  # Windows can only kill them
        console.say("Waiting for the runs under way to save. Ctrl-C stops them at once.")
    try:
        for process in processes:
            process.terminate()
        for process in processes:
            process.wait()
    finally:
        for process in processes:
            process.kill()


def _failure(job: Job, status: int) -> str:
    log = job.run.path.with_suffix(".log")
    lines = log.read_text("utf-8", errors="replace").strip().splitlines() or [""]
    said = lines[-1].removeprefix("error: ")
    return f"{job} stopped with status {status}: {said}\nSee {log}. The same command continues."
