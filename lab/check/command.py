"""A short, real run to try before a long job, and a record of it for a bug report."""

import contextlib
import gc
import io
import json
import platform
import sys
import tempfile
import traceback
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import psutil
import torch

import common
import graphopd
from agent_opd import console, estimate, loading, outputs, passes, runfolder
from agent_opd.env_loading import make_env
from agent_opd.settings import Settings, make_settings
from agent_opd.worlds import user_path
from common import Policy, Turn
from lab.check import stand_in
from lab.evaluate import parse_for_play

_FLAGS = ("preset", "model", "env", "data", "device", "dtype", "lora_rank", "micro_batch")
_FLAGS_OF_SIZE = ("rollout_batch", "max_prompt_tokens", "gradient_checkpointing")
_TURNS = 2  # of each episode
_ROUNDING = {"float32": 1e-3, "bfloat16": 0.1}  # the mean gap in log-probability that it explains


@dataclass(frozen=True)
class Check(Settings):
    """Try a preset on this machine, without the network, before a long job."""

    out: str = ""  # a new folder for check.json


def parse(argv: Sequence[str]) -> Check:
    return parse_for_play(Check, argv, (*_FLAGS, *_FLAGS_OF_SIZE, "sandbox", "out"))


def check(settings: Check) -> bool:
    """Whether all holds."""
    settings.require("out", bool(settings.out), "a new folder")
    folder, device = user_path(settings.out), loading.choose_device(settings.device)
    outputs.require_new(folder)
    chosen = {name: getattr(settings, name) for name in (*_FLAGS, *_FLAGS_OF_SIZE)}
    record: dict[str, Any] = {
        "hardware": _hardware(device),
        "versions": runfolder.library_versions(),
    }
    record |= {"settings": dict(chosen), "holds": False}
    console.say(f"check: preset {settings.preset}, model {settings.model}, env {settings.env}")
    console.say(f"Hardware: {record['hardware']}")
    chosen |= {"engine": "builtin", "sandbox": settings.sandbox}
    if settings.data == "official":
        console.say("Generated tasks stand in for the official ones, whose prompts are longer.")
        chosen["data"] = "generated"
    model, env = (
        stand_in.on_this_machine(settings.model),
        make_env(make_settings(Settings, **chosen)),
    )
    record |= {"random_weights": not model, "generated_tasks": chosen["data"] == "generated"}

    with outputs.new_folder(folder):
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            if not model:
                console.say("The weights are not here. Random ones of the same shape stand in.")
            chosen["model"] = model or stand_in.build(settings.model, env, Path(scratch, "model"))
            try:
                _try(chosen | {"out": f"{scratch}/run"}, settings, record)
                record["holds"] = True
            except Exception as error:  # whatever it is, it belongs in the record
                record["traceback"] = traceback.format_exc()
                console.say(f"FAILED: {loading.first_line(error)}")
            finally:
                runfolder.unlock()
        outputs.write_texts(folder, {"check.json": json.dumps(record, indent=1) + "\n"})
    verdict = "All holds." if record["holds"] else "Do not start a long run."
    console.say(f"{verdict} The record is {folder / 'check.json'}")
    return bool(record["holds"])


def _try(chosen: dict[str, Any], job: Settings, record: dict[str, Any]) -> None:
    """Two short updates of GraphOPD at the job's batch sizes, the second after a resume."""
    # The entropy term gives a gradient even where all rewards tie, as they do with random weights.
    short: dict[str, Any] = {
        "max_turns": _TURNS,
        "eval_tasks": 2,
        "warmup_updates": 0,
        "entropy_coef": 0.001,
    }
    settings = make_settings(graphopd.Settings, **chosen | short)
    run, device = runfolder.RunFolder(Path(settings.out)), loading.choose_device(settings.device)
    for update in (1, 2):
        with contextlib.redirect_stdout(io.StringIO()):
            graphopd.main(replace(settings, updates=update, resume=update > 1))
        gc.collect()  # the next model needs this one's memory
        last = run.read("metrics.jsonl")[-1]
        norm, skipped = last["train/grad_norm"], last["train/skipped_share"]
        finding = f"update {update}: gradient norm {norm:.2g}, {skipped:.0%} of steps skipped"
        _require(last["update"] == update and norm > 0 and not skipped, finding)

    episodes = job.tasks_per_update * job.group_size
    turn_seconds = last["time/update"] / (episodes * last["train/turns"])
    evaluations = 1 + job.updates // (job.eval_every or job.updates)
    played = evaluations * (job.eval_tasks or episodes) * last["time/rollout"] / last["time/update"]
    hours = (job.updates * episodes + played) * job.max_turns * turn_seconds / 3600
    record |= {"peak_bytes": peak_bytes(device), "projected_hours": hours, "metrics": last}
    console.say(f"Peak memory: {record['peak_bytes'] / estimate.GIB:.1f} GiB")
    console.say(
        f"{job.updates} updates would take about {hours:.2g} hours if no episode ended early"
    )

    settings = replace(settings, dtype=run.config["settings"]["dtype"], kl_coef=0)
    policy, env = Policy(*common.load_model(settings, device), settings), make_env(settings)
    run.load_checkpoint(policy)
    turns = common.turns_of(common.roll_out(policy, env, env.tasks("train")[:2], settings))
    gap, limit = sampling_gap(policy, turns[:: len(turns) // 8 + 1]), _ROUNDING[settings.dtype]
    record["sampling_gap"] = gap
    _require(
        gap < limit, f"sampled and scored log-probabilities differ by {gap:.1e} (limit {limit})"
    )


def _require(holds: bool, finding: str) -> None:
    if not holds:
        raise AssertionError(finding)
    console.say(f"ok: {finding}")


def sampling_gap(policy: Policy, turns: list[Turn]) -> float:
    """For new replies to these turns' prompts: the mean gap between the log-probabilities that
    generate() drew them with and those that training gives them."""
    replies = policy.sample([turn.prompt for turn in turns], policy.settings.temperature)
    scored = policy.score([replace(t, reply_ids=x) for t, x in zip(turns, replies, strict=True)])
    return (torch.cat(scored) - torch.cat(passes.as_drawn(replies))).abs().mean().item()


def peak_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource

    unit = 1 if sys.platform == "darwin" else 1024
    return unit * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def _hardware(device: torch.device) -> str:
    free = f"{estimate.free_bytes(device) / estimate.GIB:.1f} GiB free"
    if device.type == "cuda":
        return f"{torch.cuda.get_device_name(device)}, CUDA {torch.version.cuda}, {free}"
    kind = f"{platform.machine()} CPU ({torch.backends.cpu.get_cpu_capability()})"
    return f"{kind}, {torch.get_num_threads()} of its threads, {platform.system()}, {free}"
