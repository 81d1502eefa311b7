"""A self-test to run before a long job, and a record of it for a bug report."""

import gc
import json
import platform
import tempfile
import time
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

import graphopd
import grpo
import sdar
import smrc_sd
import uniopsd
from agent_opd import console, estimate, loading
from agent_opd.env_loading import make_env
from agent_opd.experiment import evaluation_subset, play_once
from agent_opd.runfolder import library_versions, require_empty
from agent_opd.settings import Settings
from agent_opd.worlds import user_path
from common import Policy, turns_of
from envs import Env, Task
from lab.check import speed as timing
from lab.check import stand_in, trials
from lab.evaluate import parse_for_play
from lab.files import make_folder, write_text
from lab.privileged import replay

_FLAGS = ("preset", "model", "env", "data", "device", "dtype", "lora_rank", "micro_batch")
_PASSED_ON = (*_FLAGS, "rollout_batch", "max_prompt_tokens", "gradient_checkpointing")
_REAL_PROMPT = 400  # tokens, about the mean in ALFWorld's official games


@dataclass(frozen=True)
class Check(Settings):
    """Try a preset on this machine, without the network, before a long job."""

    out: str = ""  # a new folder for check.json


def parse(argv: Sequence[str]) -> Check:
    return parse_for_play(Check, argv, (*_PASSED_ON, "out"))


def check(settings: Check) -> bool:
    """Whether all trials hold."""
    settings.require("out", bool(settings.out), "a new folder")
    folder, device = user_path(settings.out), loading.choose_device(settings.device)
    require_empty(folder)
    model, official = stand_in.on_this_machine(settings.model), settings.data == "official"
    offline = replace(settings, engine="builtin")
    offline = replace(offline, data="generated", eval_split="test") if official else offline
    env = make_env(offline)
    tasks = evaluation_subset(env.tasks(offline.eval_split), offline.eval_tasks)
    make_folder(folder)

    began, hardware = time.perf_counter(), _hardware(device)
    console.say(f"check: preset {settings.preset}, model {settings.model}, env {settings.env}")
    console.say(f"Hardware: {hardware}")
    if model is None:
        console.say("Its weights are not on this machine. Random ones of the same shape stand in.")
    if official:
        console.say("Generated tasks stand in for the official ones.")
    report: dict[str, Any] = {"hardware": hardware, "versions": library_versions(), "trials": {}}
    report |= {"settings": {name: getattr(settings, name) for name in _PASSED_ON}}
    report |= {"random_weights": model is None, "generated_tasks": offline.data == "generated"}

    def attempt(name: str, trial: Callable[[], str]) -> None:
        try:
            result = {"holds": True, "finding": trial()}
        except Exception as error:  # whatever it is, it belongs in the report
            said = str(error) if isinstance(error, AssertionError) else loading._reason(error)
            result = {"holds": False, "finding": said, "traceback": traceback.format_exc()}
        report["trials"][name] = result
        console.say(f"  {'ok' if result['holds'] else 'FAILED':7s}{name}: {result['finding']}")
        gc.collect()  # the next trial needs this one's memory

    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        texts = (env.describe(task, [], replay(env, task, [])[0]) for task in tasks[:50])
        model = model or stand_in.build(
            settings.model, [*texts, env.instruction], Path(scratch, "model"), device
        )
        offline = replace(offline, model=model)
        offline = loading.with_dtype(offline, loading.load_config(offline), device)
        shortest = _REAL_PROMPT if official else 0
        attempt("passes", partial(_try_passes, offline, env, tasks, shortest, attempt, report))
        chosen = {name: getattr(offline, name) for name in (*_PASSED_ON, "engine", "eval_split")}
        for script in (grpo, sdar, graphopd, smrc_sd, uniopsd):
            name = f"{script.__name__}.py"
            attempt(name, partial(trials.script_trains, script, chosen, Path(scratch)))
        attempt("resume", partial(trials.resume_continues, chosen, Path(scratch)))

    report["holds"] = all(trial["holds"] for trial in report["trials"].values())
    report["seconds"] = time.perf_counter() - began
    write_text(folder / "check.json", json.dumps(report, indent=1) + "\n")
    verdict = "All hold." if report["holds"] else "Not all hold. Do not start a long run."
    console.say(f"{verdict} Took {report['seconds']:.0f} s. The record is {folder / 'check.json'}")
    return report["holds"]


def _try_passes(
    settings: Settings, env: Env, tasks: list[Task], shortest: int, attempt: Callable, report: dict
) -> str:
    """The trials that share one loaded model, after its speed and memory are measured."""
    device, config = loading.choose_device(settings.device), loading.load_config(settings)
    precision = settings.dtype == "bfloat16", settings.lora_rank
    real = estimate.with_real_prompts(settings, loading.open_chat(settings), env, tasks)
    length = min(max(real.max_prompt_tokens * 2 // 3, shortest), settings.max_prompt_tokens)
    real = replace(real, max_prompt_tokens=min(length * 3 // 2, settings.max_prompt_tokens))
    fitting = estimate.fitting_batch(config, real, *precision, estimate.free_bytes(device))
    rows = min(fitting, settings.tasks_per_update * settings.group_size)

    before = timing.bytes_in_use(device, peak=False)
    policy = Policy(*loading.load_model(settings, device), settings)
    speed = timing.measure(policy, rows, length)
    peak = timing.bytes_in_use(device, peak=True) - before
    timed = replace(settings, rollout_batch=rows, max_prompt_tokens=length)
    expected = estimate.needs(config, timed, *precision).peak
    rows = min(rows, policy._sampler.batch(settings))
    hours = timing.hours(speed, settings, rows, length, len(tasks))
    report |= speed | {"rollout_batch": rows, "prompt_tokens": length, "dtype": settings.dtype}
    report |= {"peak_bytes": peak, "estimated_bytes": expected, "projected_hours": hours}
    console.say(
        f"In {settings.dtype}, with {rows} prompts of {length} tokens:\n"
        f"  peak memory {peak / estimate.GIB:.1f} GiB (estimate {expected / estimate.GIB:.1f})\n"
        f"  tokens a second: {speed['decoded_tokens_a_second']:.0f} decoded, "
        f"{speed['scored_tokens_a_second']:.0f} scored, "
        f"{speed['trained_tokens_a_second']:.0f} trained\n"
        f"  {settings.updates} updates would take {hours:.2g} hours if no episode ended early"
    )

    short = replace(settings, max_turns=2, eval_temperature=settings.temperature)
    turns = turns_of(play_once(policy, env, [tasks[0], tasks[-1]], short))
    for trial in (
        trials.sampling_agrees,
        trials.padding_changes_nothing,
        trials.micro_batches_change_nothing,
        trials.gradients_are_finite,
    ):
        attempt(trial.__name__.replace("_", " "), partial(trial, policy, turns))
    return "the model loads, samples and trains at the run's batch sizes"


def _hardware(device: torch.device) -> str:
    free = f"{estimate.free_bytes(device) / estimate.GIB:.1f} GiB free"
    if device.type == "cuda":
        return f"{torch.cuda.get_device_name(device)}, CUDA {torch.version.cuda}, {free}"
    kind = f"{platform.machine()} CPU ({torch.backends.cpu.get_cpu_capability()})"
    return f"{kind}, {torch.get_num_threads()} of its threads, {platform.system()}, {free}"
