"""Bring many training runs to their end, a few at a time, reusing those that are still valid."""

import filecmp
import hashlib
import os
import signal
import subprocess
import sys
import time
from dataclasses import dataclass, replace
from itertools import chain, count
from pathlib import Path

import psutil
import torch

import common
from agent_opd import console, env_loading, outputs
from agent_opd.console import flag
from agent_opd.loading import choose_device, shipped_model
from agent_opd.runconfig import changed_setting, read_config, recorded
from agent_opd.runfolder import RunFolder
from agent_opd.settings import Settings
from agent_opd.worlds import InputError, user_path
from envs import BUILT_IN
from lab.scripts import is_shipped, upgraded

_PROJECT = Path(common.__file__).parent


@dataclass
class Arm:
    name: str
    script: Path
    flags: list[str]
    settings: Settings  # what the flags come to
    typed: set[str]  # the settings that the user gave


@dataclass
class Job:
    arm: Arm
    seed: int
    folder: Path

    def __str__(self) -> str:
        return f"{self.arm.name}, seed {self.seed}"

    @property
    def started(self) -> bool:
        return (self.folder / "config.json").is_file()

    @property
    def evaluations(self) -> list[dict]:
        return RunFolder(self.folder).read("evaluations.jsonl")

    @property
    def finished(self) -> bool:
        reached = [evaluation["update"] for evaluation in self.evaluations]
        return reached[-1:] == [self.arm.settings.updates] and (self.folder / "model").is_dir()

    @property
    def noted_code(self) -> Path:
        return self.folder.with_name(f"{self.folder.name}.code")

    def inputs(self) -> tuple[list[Path], list[Path]]:
        """What a user is likely to change between two comparisons: an environment, and weights."""
        settings = self.arm.settings
        own = [] if settings.env in BUILT_IN else [env_loading.file_and_class(settings.env)[0]]
        models = settings.model, settings.adapter, getattr(settings, "teacher_model", "")
        weights = (user_path(name).glob("*.safetensors") for name in models if name)
        return own, sorted(file for files in weights for file in files)

    def code(self) -> str:
        own, weights = self.inputs()
        contents = [file.read_bytes() for file in (self.arm.script, _PROJECT / "common.py", *own)]
        written = [file.stat().st_mtime_ns for file in weights]  # too large to read each time
        return "2:" + hashlib.sha256(repr([contents, written]).encode()).hexdigest()

    def note_code(self) -> None:
        outputs.write_texts(self.folder.parent, {self.noted_code.name: self.code()})

    @property
    def is_older(self) -> bool:
        """Before the "2:", a fingerprint covered a common.py that no later release has. Such a run
        still counts, if its script and inputs are as they were."""
        if not (self.started and self.noted_code.is_file()) or ":" in self.noted_code.read_text():
            return False
        script, then = self.arm.script, self.noted_code.stat().st_mtime
        same = upgraded((self.folder / "script.py").read_bytes()) == script.read_bytes()
        same |= is_shipped(script) and read_config(self.folder)["method"] == script.stem
        return same and all(x.stat().st_mtime <= then for x in chain(*self.inputs()))

    def ended_as_asked(self) -> bool:
        """By the flags that were typed, whatever has since become of the defaults."""
        stored, now = read_config(self.folder)["settings"], recorded(self.arm.settings)
        reached = [evaluation["update"] for evaluation in self.evaluations]
        agrees = all(stored.get(name) == now[name] for name in self.arm.typed & set(now))
        return agrees and reached[-1:] == [stored["updates"]]

    def why_outdated(self) -> str:
        if not self.started:
            return "it stopped before its first checkpoint"
        noted = self.noted_code.read_text("utf-8") if self.noted_code.is_file() else ""
        scripts = {file.read_bytes() for file in self.folder.glob("script-after-*.py")}
        if noted != self.code() or scripts - {self.arm.script.read_bytes()}:
            return "the code or the model has changed"
        start, shipped = self.folder / "checkpoint" / "start", shipped_model(self.arm.settings)
        if shipped and not filecmp.cmpfiles(start, shipped, ["model.safetensors"])[0]:
            return "the shipped model has changed"
        wanted, stored = replace(self.arm.settings, seed=self.seed), read_config(str(self.folder))
        if name := changed_setting(stored["settings"], wanted):
            return f"{flag(name)} has changed"
        reached = [line["update"] for line in RunFolder(self.folder).read("metrics.jsonl")]
        return "it has had more updates" if max(reached, default=0) > wanted.updates else ""

    def move(self, to: "Job") -> None:
        self.folder.rename(to.folder)
        if self.noted_code.is_file():
            self.noted_code.replace(to.noted_code)


def finish(jobs: list[Job], at_once: int) -> None:
    if all(job.is_older and job.ended_as_asked() for job in jobs):
        console.say("All runs are from an earlier release, and are read as they are.")
        return
    for job in jobs:
        if job.is_older:
            job.note_code()
        _set_aside_if_outdated(job)
    waiting = [job for job in jobs if not job.finished]
    console.say(f"{len(waiting)} of {len(jobs)} runs to do.")
    _run(waiting, _slots(jobs[0].arm.settings, at_once))
    for job in jobs:
        if reason := job.why_outdated():
            raise InputError(f"{job}: {reason} during the comparison. Run the command again.")


def _set_aside_if_outdated(job: Job) -> None:
    """Nothing is deleted, and a run that was set aside returns if it fits again."""
    if job.folder.exists() and (reason := job.why_outdated()):
        names = (job.folder.with_suffix(f".outdated{n}") for n in count(1))
        kept = replace(job, folder=next(name for name in names if not name.exists()))
        job.move(kept)
        console.say(f"{job} is not reused, since {reason}. It is now in {kept.folder}")
    for folder in sorted(job.folder.parent.glob(f"{job.folder.name}.outdated*[0-9]")):
        if not job.folder.exists() and not (old := replace(job, folder=folder)).why_outdated():
            old.move(job)


def _slots(settings: Settings, at_once: int) -> list[str]:
    """A device for each run at a time."""
    devices = [str(choose_device(settings.device))]
    if devices == ["cuda"]:
        devices = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    at_once = at_once or (_cores() if devices == ["cpu"] else len(devices))
    return [devices[slot % len(devices)] for slot in range(at_once)]


def _cores() -> int:
    own = psutil.Process()
    return len(own.cpu_affinity()) if hasattr(own, "cpu_affinity") else os.cpu_count() or 1


def _run(waiting: list[Job], free: list[str]) -> None:
    running: dict[subprocess.Popen, tuple[Job, str]] = {}
    endings = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
    heeded = [number for number in endings if signal.getsignal(number) == signal.SIG_DFL]
    for number in heeded:  # as for Ctrl-C, or the runs would go on without us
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
                if process.returncode or not job.finished:
                    raise InputError(_failure(job, process.returncode))
                console.say(f"{job}: {console.success_line(job.evaluations[-1])}")
    finally:
        for number in heeded:
            signal.signal(number, signal.SIG_DFL)
        _stop(list(running))


def _start(job: Job, device: str) -> subprocess.Popen:
    if not job.started:
        job.note_code()
    command = [sys.executable, str(job.arm.script), *job.arm.flags, "--device", device]
    command += ["--seed", str(job.seed), "--out", str(job.folder)]
    if job.started:
        command += ["--resume", "--updates", str(job.arm.settings.updates)]
    paths = os.pathsep.join(filter(None, [str(_PROJECT), os.environ.get("PYTHONPATH")]))
    # One thread however many run at once, so that --jobs cannot change a result's rounding.
    environment = os.environ | {"PYTHONPATH": paths, "OMP_NUM_THREADS": "1", "PYTHONUTF8": "1"}
    with job.folder.with_suffix(".log").open("ab") as log:
        # In its own session: Ctrl-C and our SIGTERM together would stop it without saving.
        return subprocess.Popen(
            command, env=environment, stdout=log, stderr=log, start_new_session=True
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
    log = job.folder.with_suffix(".log")
    lines = log.read_text("utf-8", errors="replace").strip().splitlines() or [""]
    said = lines[-1].removeprefix("error: ")
    return f"{job} stopped with status {status}: {said}\nSee {log}. The same command continues."
