"""The files of a run. docs/running.md describes their format."""

import json
import os
import platform
import shutil
import time
import zlib
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from importlib import metadata
from itertools import count
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from agent_opd import (
    adapters,
    card,
    console,
    fingerprints,
    loading,
    memory,
    outputs,
    parallel,
    runconfig,
)
from agent_opd.checks import plain_part
from agent_opd.console import flag
from agent_opd.settings import Settings
from agent_opd.worlds import InputError, user_path
from common import Credits, Episode, Policy, Turn

_LOGS = ("metrics.jsonl", "episodes.jsonl", "evaluations.jsonl")
_MAKE_ROOM = "Make room, then use --resume."
_held = ExitStack()  # the lock: a process works on one run at a time


def unlock() -> None:
    _held.close()


@dataclass
class RunFolder:
    """With several processes, only the first one locks and writes."""

    path: Path

    @classmethod
    def choose(cls, settings: Settings, method: str) -> "RunFolder":
        """Check, without writing, that the run can start or resume where it was told to."""
        unlock()
        env = settings.env.rpartition(":")[2]
        stem = f"runs/{method}-{env}-{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}"
        unused = (x for n in count() if not Path(x := f"{stem}-{n}" if n else stem).exists())
        folder = cls(parallel.gather(user_path(settings.out or next(unused)))[0])
        if settings.resume:
            folder._check_resume(settings, method)
            if not parallel.rank():
                _held.enter_context(outputs.locked(folder.path))
        elif folder.has_begun:
            raise InputError(f"{folder.path} already holds a run. Add --resume, or change --out.")
        else:
            outputs.require_new(folder.path)
        return folder

    @property
    def config(self) -> dict[str, Any]:
        return runconfig.read_config(self.path)

    @property
    def has_begun(self) -> bool:
        return (self.path / "script.py").exists() and (self.path / "config.json").exists()

    def has_finished(self, updates: int) -> bool:
        """The last evaluation and model/ are both of that update, and not left from before."""
        if [each["update"] for each in self.read("evaluations.jsonl")[-1:]] != [updates]:
            return False
        if "inputs" not in self.config:  # an earlier release, whose models do not say
            return (self.path / "model").is_dir()
        return card.record_of(self.path / "model").get("updates", 0) == updates

    def _check_resume(self, settings: Settings, method: str) -> None:
        stored, started_by = self.config["settings"], self.config["method"]
        if started_by != method:
            raise InputError(f"{self.path} is a run of {started_by}.py; resume it with that.")
        for name, place in runconfig.places(self.starting_model(settings)).items():
            if place.is_absolute() and not place.exists():
                raise InputError(f"there is no {place}. If it moved, give {flag(name)} its path.")
        if changed := runconfig.changed_setting(stored, settings, may_move=True):
            was = f"{flag(changed)} {stored[changed]}"
            raise InputError(f"this run has {was}; --resume cannot change it.")
        if not self._checkpoint.is_file():
            raise InputError(f"{self._checkpoint} is missing. Restore it, or start a new run.")

    def check_unchanged(self, name: str, fingerprint: str, what: str) -> None:
        if self.config.get(name) != fingerprint:
            raise InputError(f"{what} differ from those that {self.path} ran on. Restore them.")

    def data_name(self) -> str:
        """Tasks may be named after the --data folder, so a run keeps its first name."""
        return self.config.get("data_name") or Path(self.config["settings"]["data"]).name

    def starting_model(self, settings: Settings) -> Settings:
        """The run's own copy of a shipped model, if it has one: a release may have changed that."""
        return replace(settings, model=str(self._start)) if self._start.is_dir() else settings

    def begin(self, settings: Settings, script: Path, prints: dict[str, str]) -> None:
        """All at once, so that a folder which has a config.json can always be resumed."""
        if parallel.rank():
            return
        _held.enter_context(outputs.new_folder(self.path))
        with outputs.all_at_once(self.path, "start") as stage:
            new = RunFolder(stage)
            new._checkpoint.parent.mkdir()
            if shipped := loading.shipped_model(settings):
                shutil.copytree(shipped, new._start)
            _save_tensors({}, {"update": 0, "state": {}}, new._checkpoint)  # the start's weights
            shutil.copyfile(script, stage / "script.py")
            noted = prints | {"inputs": fingerprints.of_inputs(settings)}
            (stage / "config.json").write_text(_config_text(settings, script, noted), "utf-8")
            for log in _LOGS:
                (stage / log).touch()

    def go_on(self, settings: Settings, script: Path, prints: dict[str, str], update: int) -> None:
        """Drops what was logged after the checkpoint, since a resumed run logs it again."""
        if parallel.rank():
            return
        kept = {
            log: [r for r in self.read(log) if update and r["update"] <= update] for log in _LOGS
        }
        whole = [record["update"] for record in kept["metrics.jsonl"]] == list(range(update + 1))
        for log, records in kept.items():
            if update and not (whole and records):
                raise InputError(f"{self.path / log} lacks updates up to {update}. Restore it.")
        texts = {log: "".join(json.dumps(r) + "\n" for r in kept[log]) for log in _LOGS}
        before = self.config.get("inputs", {})
        inputs = before | fingerprints.of_inputs(settings)
        if inputs != before:  # the run is now a mixture, and no longer what either would make
            inputs["earlier_files"] = fingerprints.of_bytes(repr(before).encode())
        noted = prints | {"data_name": self.data_name(), "inputs": inputs}
        texts["config.json"] = _config_text(settings, script, noted)
        outputs.write_texts(self.path, texts, _MAKE_ROOM)
        first = self.path / "script.py"
        if not first.exists() or first.read_bytes() != script.read_bytes():
            name = f"script-after-update-{update}.py" if first.exists() else first.name
            with outputs.all_at_once(self.path, "script", _MAKE_ROOM) as stage:
                shutil.copyfile(script, stage / name)
            console.say(f"Warning: the script has changed since the run began. See {name} in it.")

    def append(self, log: str, records: list[dict[str, Any]]) -> None:
        if not parallel.rank():
            path = self.path / log
            with outputs.failures_named(path, _MAKE_ROOM), path.open("a", encoding="utf-8") as file:
                file.writelines(json.dumps(record) + "\n" for record in records)

    def read(self, log: str) -> list[dict[str, Any]]:
        """A log's records. A last line that a crash cut short is left out."""
        path = self.path / log
        lines = path.read_text(encoding="utf-8-sig").split("\n")[:-1] if path.exists() else []
        try:
            return [json.loads(line) for line in lines if line.strip()]
        except ValueError as error:
            raise InputError(f"{path} is damaged ({error}). Restore it or start anew.") from error

    def save_checkpoint(self, policy: Policy, update: int, state: dict[str, Any]) -> None:
        if parallel.rank():
            return
        models = {"weight": policy, "teacher": policy.lagging}
        models |= {f"model {key}": x for key, x in state.items() if isinstance(x, Policy)}
        tensors = {
            f"tensor/{key}": x.detach().clone().contiguous()
            for key, x in state.items()
            if isinstance(x, Tensor)
        }
        for name, weight in _trained_weights(policy, update):
            tensors |= {
                f"{k}/{name}": x.model.get_parameter(name).data for k, x in models.items() if x
            }
            tensors |= {f"{k}/{name}": x for k, x in policy.optimizer.state.get(weight, {}).items()}
        with outputs.all_at_once(self._checkpoint.parent, "state", _MAKE_ROOM) as stage:
            progress = {"update": update, "state": plain_part(state)}
            _save_tensors(tensors, progress, stage / "state.safetensors")
            for log in _LOGS:  # a checkpoint is of no use without the logs up to it
                outputs.flush(self.path / log)

    def load_checkpoint(self, policy: Policy) -> tuple[int, dict[str, Any]]:
        """Restore weights and optimiser; return the update reached and the method's state."""
        try:
            with safe_open(self._checkpoint, "pt") as file:
                noted, stored = file.metadata(), set(file.keys())
                if noted["crc32"] != _checksum(noted["progress"], list(stored), file.get_tensor):
                    raise ValueError("its checksum is wrong")
                progress = json.loads(noted["progress"])
                state, models = progress["state"], {"weight": policy, "teacher": policy.lagging}
                for kind, _, name in (key.partition("/") for key in sorted(stored)):
                    if kind == "tensor":
                        state[name] = file.get_tensor(f"tensor/{name}").clone()
                    elif kind.startswith("model ") and kind not in models:
                        state[kind.removeprefix("model ")] = models[kind] = policy.frozen()
                for name, weight in _trained_weights(policy, progress["update"]):
                    for kind, each in ((k, x) for k, x in models.items() if x):
                        values = file.get_tensor(f"{kind}/{name}").to(weight.device, copy=True)
                        each.model.get_parameter(name).data = values
                    if f"step/{name}" in stored:
                        policy.optimizer.state[weight] = {
                            key: file.get_tensor(f"{key}/{name}").to(weight.device, copy=True)
                            for key in ("step", "exp_avg", "exp_avg_sq")
                        }
        except (SafetensorError, KeyError, TypeError, ValueError, RuntimeError) as error:
            if memory.is_out_of_memory(error):
                raise
            raise InputError(f"{self._checkpoint} is damaged ({error}). Restore it.") from error
        return progress["update"], state

    def save_model(self, policy: Policy, update: int) -> None:
        """At the end of a run: under LoRA, this merges the adapters into the policy's model."""
        if parallel.rank():
            return
        model, tokenizer = policy.model, policy.chat.tokenizer
        with outputs.all_at_once(self.path, "model", _MAKE_ROOM) as stage:
            if adapters.lora_rank(policy.settings):
                adapters.save_adapter(model, stage / "adapter")
                model = adapters.with_adapters_merged(model)
            loading.save_model(model, tokenizer, policy.own_defaults, stage / "model")
            latest = (self.read(log)[-1] for log in ("evaluations.jsonl", "episodes.jsonl"))
            texts = card.texts(policy.settings, self.config["method"], update, *latest)
            for name, text in texts.items():
                (stage / "model" / name).write_text(text, "utf-8", errors="replace")

    @property
    def _checkpoint(self) -> Path:
        return self.path / "checkpoint" / "state.safetensors"

    @property
    def _start(self) -> Path:
        return self.path / "checkpoint" / "start"


def _trained_weights(policy: Policy, update: int) -> list[tuple[str, Any]]:
    """None at update 0: they are still the starting model's."""
    return [pair for pair in policy.model.named_parameters() if update and pair[1].requires_grad]


def _save_tensors(tensors: dict[str, Tensor], progress: dict[str, Any], file: Path) -> None:
    text = json.dumps(progress)
    checksum = _checksum(text, list(tensors), tensors.__getitem__)
    safetensors.torch.save_file(tensors, file, {"progress": text, "crc32": checksum})


def _checksum(progress: str, names: list[str], tensor: Callable[[str], Tensor]) -> str:
    total = zlib.crc32(progress.encode())
    for name in sorted(names):
        values = tensor(name).cpu().flatten().view(torch.uint8).numpy().data
        total = zlib.crc32(values, zlib.crc32(name.encode(), total))
    return str(total)


def episode_record(update: int, episode: Episode, credits: Credits) -> dict[str, Any]:
    record = {"update": update, "group": episode.group, "task": asdict(episode.task)}
    turns = [_turn_record(turn, credits) for turn in episode.turns]
    return record | {"reward": episode.reward, "won": episode.won, "turns": turns}


def _turn_record(turn: Turn, credits: Credits) -> dict[str, Any]:
    credit, teacher = credits[turn], credits[turn].teacher_logprobs
    return {
        "observation": asdict(turn.observation),
        "prompt": vars(turn.prompt),
        "reply": turn.reply,
        "reply_ids": turn.reply_ids,
        "logprobs": turn.logprobs.tolist(),
        "action": turn.action,
        "valid": turn.valid,
        "outcome": asdict(turn.outcome),
        "advantages": credit.advantages.tolist(),
        "importance": float(credit.importance),
        "diagnostics": {name: float(value) for name, value in credit.diagnostics.items()},
        "privileged": credit.privileged,
        "hint": credit.hint,
        "teacher_logprobs": None if teacher is None else teacher.tolist(),
    }


def _config_text(settings: Settings, script: Path, prints: Mapping[str, Any]) -> str:
    config = {"format": runconfig.FORMAT, "method": script.stem}
    config |= {"settings": runconfig.recorded(settings), "versions": library_versions()}
    return json.dumps({**config, **prints}, indent=2) + "\n"


def library_versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for package in ("agent-opd", "torch", "transformers", "peft", "numpy", "alfworld", "textworld"):
        for distribution in metadata.distributions(name=package):
            versions.setdefault(package, distribution.version)
    return versions
