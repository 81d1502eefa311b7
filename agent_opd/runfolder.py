"""The files of a run. docs/runs.md describes their format."""

import hashlib
import json
import os
import platform
import shutil
import time
import zlib
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from functools import wraps
from importlib import metadata
from itertools import count
from pathlib import Path
from typing import Any

import filelock
import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from agent_opd import console, env_loading, parallel
from agent_opd.loading import (
    _unicode_path,
    is_out_of_memory,
    lora_rank,
    shipped_model,
    with_adapters_merged,
)
from agent_opd.settings import FORMAT, Settings, flag, read_config
from agent_opd.worlds import InputError, check_writable, user_path
from common import Credits, Episode, Policy, Turn
from envs import BUILT_IN

_LOGS = ("metrics.jsonl", "episodes.jsonl", "evaluations.jsonl")
_MAY_CHANGE_ON_RESUME = {
    *("resume", "out", "updates", "eval_every", "save_every", "track"),
    *("micro_batch", "rollout_batch", "gradient_checkpointing", "device", "dtype"),
    *("env_seconds", "sandbox", "retriever"),
}
_KEYWORDS = {"model": ["tiny"], "data": ["generated", "official"], "adapter": [""]}
_KEYWORDS["teacher_model"] = ["", "tiny"]  # of a rule that has this setting
_held: list[filelock.BaseFileLock] = []  # a process works on one run at a time


def require_empty(folder: Path) -> None:
    if folder.is_file() or any(folder.glob("[!.]*")):
        raise InputError(f"{folder} is not an empty folder. Choose another --out.")


def _writes(method: Callable[..., None]) -> Callable[..., None]:
    """Only the first process writes, and a full disk ends in one message."""

    @wraps(method)
    def guarded(folder: "RunFolder", *arguments: Any) -> None:
        if parallel.rank():
            return
        try:
            method(folder, *arguments)
        except (OSError, SafetensorError) as error:
            _remove_partial(folder.path)
            begun = (folder.path / "config.json").is_file()
            cure = "Make room, then use --resume." if begun else "Change --out."
            raise InputError(f"cannot write to {folder.path}: {error}. {cure}") from error

    return guarded


@dataclass
class RunFolder:
    path: Path

    @classmethod
    def choose(cls, settings: Settings, method: str) -> "RunFolder":
        """Check, without writing, that the run can start or resume where it was told to."""
        if not settings.out and not settings.resume:
            env = settings.env.rpartition(":")[2]
            stem = f"runs/{method}-{env}-{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}"
            check_writable(Path(stem))
            names = (f"{stem}-{n}" if n else stem for n in count())
            return cls(parallel.gather(next(Path(x) for x in names if not Path(x).exists()))[0])
        folder = cls(user_path(settings.out))
        if settings.resume:
            folder._check_resume(settings, method)
            folder._lock()
        else:
            folder._check_empty()
            check_writable(folder.path)
        return folder

    def _check_empty(self) -> None:
        if (self.path / "config.json").exists():
            raise InputError(f"{self.path} already holds a run. Add --resume, or change --out.")
        require_empty(self.path)

    @_writes
    def _lock(self) -> None:
        """The system frees the lock when its process ends, however that happens."""
        self.unlock()
        lock = filelock.FileLock(self.path / ".lock", timeout=0, thread_local=False)
        try:
            lock.acquire()
        except filelock.Timeout:
            raise InputError(
                f"{self.path} is in use by another process. Stop that first."
            ) from None
        _held.append(lock)

    def unlock(self) -> None:
        while _held:
            _held.pop().release()

    def _check_resume(self, settings: Settings, method: str) -> None:
        config = read_config(settings.out)
        if config["method"] != method:
            raise InputError(f"{self.path} is a run of {config['method']}.py; resume it with that.")
        stored, places = config["settings"], _places(settings)
        for name, place in places.items():
            if place.is_absolute() and not place.exists():
                raise InputError(f"there is no {place}. If it moved, give {flag(name)} its path.")
        # The fingerprints will tell whether a new place holds the same. A keyword is no place.
        fixed = {k: x for k, x in stored.items() if k not in places or x in _KEYWORDS.get(k, ())}
        if stored["env"].rpartition(":")[2] != settings.env.rpartition(":")[2]:
            fixed["env"] = stored["env"]
        if changed := changed_setting(fixed, settings):
            was = f"{flag(changed)} {stored[changed]}"
            raise InputError(f"this run has {was}; --resume cannot change it.")
        if not self._checkpoint.is_file():
            raise InputError(f"{self._checkpoint} is missing. Restore it, or start a new run.")

    def check_unchanged(self, name: str, fingerprint: str, what: str) -> None:
        if read_config(str(self.path)).get(name) != fingerprint:
            raise InputError(f"{what} differ from those that {self.path} ran on. Restore them.")

    def data_name(self) -> str:
        """Tasks may be named after the --data folder, so a run keeps its first name."""
        config = read_config(str(self.path))
        return config.get("data_name") or Path(config["settings"]["data"]).name

    def starting_model(self, settings: Settings) -> Settings:
        """The run's own copy of a shipped model, if it has one: a release may have changed that."""
        return replace(settings, model=str(self._start)) if self._start.is_dir() else settings

    @_writes
    def begin(
        self, settings: Settings, script: Path, prints: dict[str, str], policy: Policy, update: int
    ) -> None:
        """config.json comes last, so that a folder which has one can always be resumed."""
        if settings.resume:
            prints = prints | {"data_name": self.data_name()}
            self._forget_after(update or -1)
            _remove_partial(self.path)
        else:
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock()
            self._check_empty()  # another run may have taken it while our model was loading
            self._checkpoint.parent.mkdir()
            if shipped := shipped_model(settings):
                shutil.copytree(shipped, self._start)
            self.save_checkpoint(policy, 0, {})
        first = self.path / "script.py"
        if not first.exists():
            shutil.copyfile(script, first)
        if first.read_bytes() != script.read_bytes():
            changed = shutil.copyfile(script, self.path / f"script-after-update-{update}.py")
            console.say(f"Warning: the script has changed since the run began. See {changed}.")
        config = {"format": FORMAT, "method": script.stem, "settings": _recorded(settings)}
        text = json.dumps(config | {"versions": library_versions()} | prints, indent=2) + "\n"
        _replace_text(self.path / "config.json", text)

    @_writes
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

    def _forget_after(self, update: int) -> None:
        """Drop what was logged after the checkpoint, since a resumed run logs it again."""
        kept = {log: [r for r in self.read(log) if r["update"] <= update] for log in _LOGS}
        whole = [record["update"] for record in kept["metrics.jsonl"]] == list(range(update + 1))
        for log, records in kept.items():
            if not whole or (update > 0 and not records):
                raise InputError(f"{self.path / log} lacks updates up to {update}. Restore it.")
        for log, records in kept.items():
            _replace_text(self.path / log, "".join(json.dumps(record) + "\n" for record in records))

    @_writes
    def save_checkpoint(self, policy: Policy, update: int, state: dict[str, Any]) -> None:
        """One file, renamed into place, so the last checkpoint stays until this one is whole."""
        tensors = {}
        for name, weight in _trained_weights(policy, update):
            tensors[f"weight/{name}"] = weight.data
            for key, value in policy.optimizer.state.get(weight, {}).items():
                tensors[f"{key}/{name}"] = value
        # In a folder of its own, since safetensors writes a further hidden file beside it.
        partial = self._checkpoint.with_suffix(".partial") / self._checkpoint.name
        partial.parent.mkdir(exist_ok=True)
        progress = json.dumps({"update": update, "state": state})
        checksum = _checksum(progress, list(tensors), tensors.__getitem__)
        safetensors.torch.save_file(tensors, partial, {"progress": progress, "crc32": checksum})
        for path in (partial, *(self.path / log for log in _LOGS)):
            _flush(path)
        partial.replace(self._checkpoint)
        partial.parent.rmdir()

    def load_checkpoint(self, policy: Policy) -> tuple[int, dict[str, Any]]:
        """Restore weights and optimiser; return the update reached and the method's state."""
        try:
            with safe_open(self._checkpoint, "pt") as file:
                noted, stored = file.metadata(), set(file.keys())
                if noted["crc32"] != _checksum(noted["progress"], list(stored), file.get_tensor):
                    raise ValueError("its checksum is wrong")
                progress = json.loads(noted["progress"])
                for name, weight in _trained_weights(policy, progress["update"]):
                    weight.data.copy_(file.get_tensor(f"weight/{name}"))
                    if f"step/{name}" in stored:
                        policy.optimizer.state[weight] = {
                            key: file.get_tensor(f"{key}/{name}").to(weight.device, copy=True)
                            for key in ("step", "exp_avg", "exp_avg_sq")
                        }
        except (SafetensorError, KeyError, TypeError, ValueError, RuntimeError) as error:
            if is_out_of_memory(error):
                raise
            raise InputError(f"{self._checkpoint} is damaged ({error}). Restore it.") from error
        return progress["update"], progress["state"]

    @_writes
    def save_model(self, policy: Policy) -> None:
        """At the end of a run: under LoRA, this merges the adapters into the policy's model."""
        model = policy.model
        if lora_rank(policy.settings):
            model.save_pretrained(self.path / "adapter.partial", save_embedding_layers=False)
            _replace_folder(self.path / "adapter")
            model = with_adapters_merged(model)
        partial = self.path / "model.partial"
        model.generation_config = policy.model.generation_config
        model.save_pretrained(partial)
        with _unicode_path(partial) as path:
            policy.chat.tokenizer.save_pretrained(path)
        # Its own generation defaults, written as they came: save_pretrained() refuses some.
        policy.own_generation_config.to_json_file(partial / "generation_config.json")
        _replace_folder(self.path / "model")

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
        sample = weight.data.flatten()[:: 1 + weight.numel() // 1000].cpu()
        if not weight.requires_grad:  # it may be stored narrowed, and --dtype may change
            sample = sample.bfloat16().float()
        digest.update(sample.numpy().tobytes())
    return digest.hexdigest()


def _trained_weights(policy: Policy, update: int) -> list[tuple[str, Any]]:
    """None at update 0: they are still the starting model's."""
    return [pair for pair in policy.model.named_parameters() if update and pair[1].requires_grad]


def _checksum(progress: str, names: list[str], tensor: Callable[[str], Tensor]) -> str:
    total = zlib.crc32(progress.encode())
    for name in sorted(names):
        values = tensor(name).cpu().flatten().view(torch.uint8).numpy().data
        total = zlib.crc32(values, zlib.crc32(name.encode(), total))
    return str(total)


def changed_setting(stored: dict[str, Any], settings: Settings) -> str | None:
    """The name of one that differs from what config.json holds, and may not."""
    now = json.loads(json.dumps(_recorded(settings)))  # a tuple is stored as a list
    changed = (name for name, value in stored.items() if now.get(name, value) != value)
    return next((name for name in changed if name not in _MAY_CHANGE_ON_RESUME), None)


def _places(settings: Settings) -> dict[str, Path]:
    """The settings that say where something lies, and so change when it moves."""
    texts = {name: getattr(settings, name) for name in _KEYWORDS if hasattr(settings, name)}
    places = {name: user_path(x) for name, x in texts.items() if x not in _KEYWORDS[name]}
    if settings.env not in BUILT_IN:
        places["env"] = env_loading.file_and_class(settings.env)[0]
        if not user_path(settings.data).exists():  # an own environment's may be any text
            places.pop("data", None)
    return places


def _recorded(settings: Settings) -> dict[str, Any]:
    """The settings with folders made absolute, so that a run resumes from any directory."""
    recorded = asdict(settings)
    for name, keywords in _KEYWORDS.items():
        if (
            recorded.get(name, "") not in ["", *keywords]
            and (path := user_path(recorded[name])).is_dir()
        ):
            recorded[name] = str(path.resolve())
    if settings.env not in BUILT_IN:
        recorded["env"] = "{}:{}".format(*env_loading.file_and_class(settings.env))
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
        "hint": credit.hint,
        "teacher_logprobs": None if teacher is None else teacher.tolist(),
    }


def _replace_text(path: Path, text: str) -> None:
    partial = path.with_suffix(".partial")
    partial.write_text(text, encoding="utf-8")
    _flush(partial)
    partial.replace(path)


def _replace_folder(path: Path) -> None:
    """If this is cut short, --resume writes the folder again from the checkpoint."""
    if path.exists():
        path.rename(path.with_suffix(".old.partial"))
    path.with_suffix(".partial").rename(path)
    _remove_partial(path.parent)


def _remove_partial(folder: Path) -> None:
    """What a write that failed has left behind."""
    for path in [*folder.glob("*.partial"), *folder.glob("checkpoint/*.partial")]:
        shutil.rmtree(path) if path.is_dir() else path.unlink()


def _flush(path: Path) -> None:
    """To the disk itself, so that a power cut cannot keep a new name and lose its content."""
    with path.open("ab") as file:
        os.fsync(file.fileno())


def library_versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for package in ("agent-opd", "torch", "transformers", "peft", "numpy", "alfworld", "textworld"):
        for distribution in metadata.distributions(name=package):
            versions.setdefault(package, distribution.version)
    return versions
