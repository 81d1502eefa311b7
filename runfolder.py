"""The files of a run. docs/runs.md describes their format."""

import hashlib
import json
import os
import platform
import shutil
import time
from dataclasses import asdict, dataclass, replace
from importlib import metadata
from itertools import count
from pathlib import Path
from typing import Any

import safetensors.torch
from safetensors import SafetensorError, safe_open

from common import Credits, Episode, Policy, Turn
from loading import TINY_MODELS
from settings import ENVS, FORMAT, Settings, flag, read_config
from worlds import InputError, user_path

_LOGS = ("metrics.jsonl", "episodes.jsonl", "evaluations.jsonl")
_MAY_CHANGE_ON_RESUME = {
    *("resume", "out", "updates", "eval_every", "save_every"),
    *("micro_batch", "rollout_batch", "device", "dtype", "sandbox", "retriever"),
}


@dataclass
class RunFolder:
    path: Path

    @classmethod
    def choose(cls, settings: Settings, method: str) -> "RunFolder":
        """Check, without writing, that the run can start or resume where it was told to."""
        if not settings.out and not settings.resume:
            env = settings.env.rpartition(":")[2]
            stem = f"runs/{method}-{env}-{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}"
            names = (f"{stem}-{n}" if n else stem for n in count())
            return cls(next(Path(name) for name in names if not Path(name).exists()))
        folder = cls(user_path(settings.out))
        if settings.resume:
            folder._check_resume(settings, method)
        elif (folder.path / "config.json").exists():
            raise InputError(f"{folder.path} already holds a run. Add --resume, or change --out.")
        elif folder.path.is_file() or any(folder.path.glob("[!.]*")):
            raise InputError(f"{folder.path} is not an empty folder. Choose another --out.")
        return folder

    def _check_resume(self, settings: Settings, method: str) -> None:
        config = read_config(settings.out)
        if config["method"] != method:
            raise InputError(f"{self.path} is a run of {config['method']}.py; resume it with that.")
        now = _recorded(settings)
        for name, stored in config["settings"].items():
            if name not in _MAY_CHANGE_ON_RESUME and now.get(name, stored) != stored:
                raise InputError(f"this run has {flag(name)} {stored}; --resume cannot change it.")
        if not self._checkpoint.is_file():
            raise InputError(f"{self._checkpoint} is missing. Restore it, or start a new run.")

    def check_unchanged(self, name: str, fingerprint: str, what: str) -> None:
        if read_config(str(self.path)).get(name) != fingerprint:
            raise InputError(f"{what} differ from those that {self.path} ran on. Restore them.")

    def starting_model(self, settings: Settings) -> Settings:
        """The run's own copy of the tiny model, if it has one: the shipped one may have changed."""
        return replace(settings, model=str(self._start)) if self._start.is_dir() else settings

    def write_config(self, settings: Settings, method: str, fingerprints: dict[str, str]) -> None:
        config = {"format": FORMAT, "method": method, "settings": _recorded(settings)}
        text = json.dumps(config | {"versions": _versions()} | fingerprints, indent=2) + "\n"
        try:
            if settings.resume:
                _replace_text(self.path / "config.json", text)
                return
            self._checkpoint.parent.mkdir(parents=True, exist_ok=True)
            # "x" fails if another run took the folder while our model was loading.
            with (self.path / "config.json").open("x", encoding="utf-8") as file:
                file.write(text)
            if settings.model == "tiny":
                shutil.copytree(TINY_MODELS / settings.env, self._start)
        except OSError as error:
            raise InputError(f"cannot write to {self.path}: {error}. Change --out.") from error

    def keep_script(self, script: Path, update: int) -> Path | None:
        """Copy the script into the run. If it is not the one that began it, say where it went."""
        first = self.path / "script.py"
        if not first.exists():
            shutil.copyfile(script, first)
        if first.read_bytes() == script.read_bytes():
            return None
        return shutil.copyfile(script, self.path / f"script-after-update-{update}.py")

    def append(self, log: str, records: list[dict[str, Any]]) -> None:
        with (self.path / log).open("a", encoding="utf-8") as file:
            file.writelines(json.dumps(record) + "\n" for record in records)

    def read(self, log: str) -> list[dict[str, Any]]:
        """A log's records. A last line that a crash cut short is left out."""
        path = self.path / log
        lines = path.read_text(encoding="utf-8-sig").split("\n")[:-1] if path.exists() else []
        try:
            return [json.loads(line) for line in lines if line.strip()]
        except ValueError as error:
            raise InputError(f"{path} is damaged ({error}). Restore it or start anew.") from error

    def forget_after(self, update: int) -> None:
        """Drop what was logged after the checkpoint, since a resumed run logs it again."""
        kept = {log: [r for r in self.read(log) if r["update"] <= update] for log in _LOGS}
        for log, records in kept.items():
            _replace_text(self.path / log, "".join(json.dumps(record) + "\n" for record in records))

    def save_checkpoint(self, policy: Policy, update: int, state: dict[str, Any]) -> None:
        """One file, renamed into place, so the last checkpoint stays until this one is whole."""
        tensors = {}
        for name, weight in _trained_weights(policy, update):
            tensors[f"weight/{name}"] = weight.data
            for key, value in policy.optimizer.state.get(weight, {}).items():
                tensors[f"{key}/{name}"] = value
        partial = self._checkpoint.with_suffix(".partial")
        progress = json.dumps({"update": update, "state": state})
        safetensors.torch.save_file(tensors, partial, metadata={"progress": progress})
        partial.replace(self._checkpoint)

    def load_checkpoint(self, policy: Policy) -> tuple[int, dict[str, Any]]:
        """Restore weights and optimiser; return the update reached and the method's state."""
        try:
            with safe_open(self._checkpoint, "pt") as file:
                progress, stored = json.loads(file.metadata()["progress"]), set(file.keys())
                for name, weight in _trained_weights(policy, progress["update"]):
                    weight.data.copy_(file.get_tensor(f"weight/{name}"))
                    if f"step/{name}" in stored:
                        policy.optimizer.state[weight] = {
                            key: file.get_tensor(f"{key}/{name}").to(weight.device, copy=True)
                            for key in ("step", "exp_avg", "exp_avg_sq")
                        }
        except (SafetensorError, KeyError, TypeError, ValueError, RuntimeError) as error:
            raise InputError(f"{self._checkpoint} is damaged ({error}). Restore it.") from error
        return progress["update"], progress["state"]

    def save_model(self, policy: Policy) -> None:
        policy.model.save_pretrained(self.path / "model")
        policy.chat.tokenizer.save_pretrained(self.path / "model")
        # Its own generation defaults, written as they came: save_pretrained() refuses some.
        policy.own_generation_config.to_json_file(self.path / "model" / "generation_config.json")

    @property
    def _checkpoint(self) -> Path:
        return self.path / "checkpoint" / "state.safetensors"

    @property
    def _start(self) -> Path:
        return self.path / "checkpoint" / "start"


def weights_fingerprint(policy: Policy) -> str:
    """Of about a thousand values from each tensor: enough to notice another model, and quick."""
    digest = hashlib.sha256()
    for weight in policy.model.parameters():
        digest.update(weight.data.flatten()[:: 1 + weight.numel() // 1000].cpu().numpy().tobytes())
    return digest.hexdigest()


def _trained_weights(policy: Policy, update: int) -> list[tuple[str, Any]]:
    """None at update 0: they are still the starting model's."""
    return list(policy.model.named_parameters()) if update else []


def _recorded(settings: Settings) -> dict[str, Any]:
    """The settings with folders made absolute, so that a run resumes from any directory."""
    recorded = asdict(settings)
    for name, keywords in (("model", ["tiny"]), ("data", ["generated", "official"])):
        if recorded[name] not in keywords and (path := user_path(recorded[name])).is_dir():
            recorded[name] = str(path.resolve())
    if settings.env not in ENVS:
        file, _, name = settings.env.rpartition(":")
        recorded["env"] = f"{user_path(file).resolve()}:{name}"
    return recorded


def episode_record(update: int, episode: Episode, credits: Credits) -> dict[str, Any]:
    record = {"update": update, "group": episode.group, "task": asdict(episode.task)}
    turns = [_turn_record(turn, credits) for turn in episode.turns]
    return record | {"reward": episode.reward, "won": episode.won, "turns": turns}


def _turn_record(turn: Turn, credits: Credits) -> dict[str, Any]:
    credit, teacher = credits[turn], credits[turn].teacher_logprobs
    return {
        "observation": asdict(turn.observation),
        "prompt": asdict(turn.prompt),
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
        "teacher_logprobs": None if teacher is None else teacher.tolist(),
    }


def _replace_text(path: Path, text: str) -> None:
    partial = path.with_suffix(".partial")
    partial.write_text(text, encoding="utf-8")
    partial.replace(path)


def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for package in ("agent-opd", "torch", "transformers", "numpy", "alfworld", "textworld"):
        for distribution in metadata.distributions(name=package):
            versions.setdefault(package, distribution.version)
    return versions
