"""A job trains one arm with one seed. Plan the jobs, and run them as processes side by side."""

import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any
from unittest import mock

import torch

import common
from agent_opd import console
from agent_opd.errors import InputError
from agent_opd.model.loading import choose_device
from agent_opd.run import identity
from agent_opd.run.folder import RunFolder
from agent_opd.settings import Settings
from agent_opd.worlds.alfworld.official import usable_cores
from lab.compare import job_process, secret_flags, stored_runs
from lab.compare.arms import receipts_of
from lab.compare.script_arm import Arm

_PROJECT = Path(common.__file__).parent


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
    def log(self) -> Path:
        return self.run.path.with_suffix(".log")

    @property
    def command(self) -> list[str]:
        return [
            sys.executable,
            str(self.arm.script),
            *self.arm.flags,
            f"--preset={self.arm.settings.preset}",  # Another machine might choose another one.
            f"--updates={self.arm.settings.updates}",
            "--requeue",
            f"--seed={self.seed}",
            f"--out={self.run.path}",
        ]

    @property
    def shell_words(self) -> list[str]:
        """The command with its environment variables, for a user's scheduler."""
        assignments = [f"{name}={value}" for name, value in _variables().items()]
        return ["env", *assignments, *self.command]


def _variables() -> dict[str, str]:
    """Return the environment variables that every job gets."""
    python_path = str(_PROJECT)  # A user's script may lie anywhere.
    if os.environ.get("PYTHONPATH"):
        python_path += os.pathsep + os.environ["PYTHONPATH"]
    return {
        "PYTHONPATH": python_path,
        "OMP_NUM_THREADS": "1",  # Otherwise the number of jobs could change a result's rounding.
        "PYTHONUTF8": "1",
    }


def plan(
    arms: list[Arm], seed_count: int, root: Path, first_seed: int = 0
) -> tuple[list[Job], list[Job]]:
    """Return all jobs, and those of them that are not finished."""
    seeds = range(first_seed, first_seed + seed_count)
    jobs = _jobs_in([root / arm.slug for arm in arms], arms, seeds)
    if all(stored_runs.was_finished_by_earlier_release(job.arm, job.run) for job in jobs):
        console.say(
            "All runs are from an earlier release, and are read with the settings they had."
        )
        return jobs, []

    jobs = _jobs_in(stored_runs.choose_folders(arms, root), arms, seeds)
    return jobs, [job for job in jobs if not job.is_finished]


def _jobs_in(folders: list[Path], arms: list[Arm], seeds: range) -> list[Job]:
    """List the jobs seed by seed, so that a comparison that is cut short has pairs of runs."""
    jobs = []
    for seed in seeds:
        for arm, folder in zip(arms, folders, strict=True):
            jobs.append(Job(arm, seed, RunFolder(folder / f"seed{seed}")))
    return jobs


def launch(jobs: list[Job], settings: Settings, at_once: int) -> None:
    """Run the jobs, `at_once` at a time. If one fails, the others save their state and stop."""
    free_devices = _device_slots(settings, at_once)
    waiting = list(jobs)
    running: dict[BaseProcess, tuple[Job, str]] = {}  # each with its job and its device
    try:
        with _signals_act_as_ctrl_c():
            while waiting or running:
                while waiting and free_devices:
                    job = waiting.pop(0)
                    device = free_devices.pop(0)
                    process = _start(job, device)
                    running[process] = (job, device)
                time.sleep(0.1)
                ended = [process for process in running if not process.is_alive()]
                for process in ended:
                    job, device = running.pop(process)
                    free_devices.append(device)
                    _report_end(job, process.exitcode)
    finally:
        _stop(list(running))

    for job in jobs:  # The user may have edited a script or its data while the jobs ran.
        changed = stored_runs.differences(job.arm, job.run)
        if changed:
            raise InputError(
                f"{job} differs in {identity.describe(changed[0])}, which changed meanwhile. "
                "Repeat the command."
            )


def _device_slots(settings: Settings, at_once: int) -> list[str]:
    """Return a device for each job that may run at once. With 0, each GPU or core gets one job."""
    device = str(choose_device(settings.device))
    devices = [device]
    if device == "cuda":
        devices = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    if at_once == 0:
        at_once = usable_cores() if device == "cpu" else len(devices)
    return [devices[slot % len(devices)] for slot in range(at_once)]


@contextmanager
def _signals_act_as_ctrl_c() -> Iterator[None]:
    """Make SIGTERM and SIGHUP raise KeyboardInterrupt, so that the jobs get time to save."""
    replaced = []
    for name in ("SIGTERM", "SIGHUP"):
        number = getattr(signal, name, None)  # Windows has no SIGHUP.
        if number is not None and signal.getsignal(number) == signal.SIG_DFL:  # nohup ignores it.
            signal.signal(number, signal.default_int_handler)
            replaced.append(number)
    try:
        yield
    finally:
        for number in replaced:
            signal.signal(number, signal.SIG_DFL)


def _start(job: Job, device: str) -> BaseProcess:
    job.run.path.parent.mkdir(exist_ok=True)
    receipts = receipts_of(job.run.path)
    if not job.run.has_begun:
        receipts.unlink(missing_ok=True)  # They are those of a run that was deleted.
    script = job.arm.script
    if script.is_relative_to(_PROJECT):
        script = script.relative_to(_PROJECT)
    command = [script.as_posix(), *secret_flags.without_secrets(job.arm.flags)]
    receipt = {"command": command, "commit": current_commit()}

    # A fork starts at once, but neither a GPU nor the libraries of macOS survive one.
    context: Any = multiprocessing.get_context("spawn")
    if device == "cpu" and sys.platform == "linux":
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["lab.compare.preload"])

    argv = [*job.command[1:], f"--device={device}"]
    with mock.patch.dict(os.environ, _variables()):  # Some of them act only as Python starts.
        arguments = (argv, dict(os.environ), job.log, receipts, receipt)
        process = context.Process(target=job_process.run_script, args=arguments)
        process.start()
    return process


def current_commit() -> str:
    """Name the project's commit, with "-edited" if its code differs. Without git it is empty."""
    if not (_PROJECT / ".git").exists() or not shutil.which("git"):
        return ""
    git = partial(subprocess.run, cwd=_PROJECT, capture_output=True, text=True)
    commit = git(["git", "rev-parse", "--short", "HEAD"]).stdout.strip()
    edited_files = git(["git", "diff", "--name-only", "HEAD", "--", "*.py", "models"]).stdout
    return f"{commit}-edited" if edited_files else commit


def _report_end(job: Job, status: int | None) -> None:
    """Print the job's success, or raise an error that quotes the last line of its log."""
    if status == 0 and job.is_finished:
        last_evaluation = job.run.read("evaluations.jsonl")[-1]
        console.say(f"{job}: {console.success_line(last_evaluation)}")
        return
    lines = job.log.read_text("utf-8", errors="replace").strip().splitlines()
    cause = lines[-1].removeprefix("error: ") if lines else ""
    raise InputError(
        f"{job} stopped with status {status}: {cause}\nSee {job.log}. The same command continues."
    )


def _stop(processes: list[BaseProcess]) -> None:
    if processes and os.name == "posix":  # On Windows, terminate() kills at once.
        console.say("Waiting for the runs under way to save. Ctrl-C stops them at once.")
    try:
        for process in processes:
            process.terminate()
        for process in processes:
            process.join()
    finally:
        for process in processes:
            process.kill()
