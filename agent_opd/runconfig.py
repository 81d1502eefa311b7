"""A run's config.json: how its settings are stored, and which of them may be believed.

A run folder is data. It may come from anyone, so nothing that it names is executed or contacted.
"""

import json
import re
import shlex
from collections.abc import Mapping
from dataclasses import MISSING, asdict, fields
from pathlib import Path
from typing import Any

from agent_opd import env_loading
from agent_opd.console import flag
from agent_opd.worlds import InputError, user_path
from agent_opd.worlds.searchqa.retrievers import without_secrets
from envs import BUILT_IN

FORMAT = 1  # of the run folder
_OF_THE_MACHINE = {"out", "resume", "requeue", "device", "track", "sandbox", "retriever"}
INCIDENTAL = _OF_THE_MACHINE | {"eval_every", "save_every", "env_seconds"}  # to what is learnt
INCIDENTAL |= {"micro_batch", "rollout_batch", "gradient_checkpointing"}
_MAY_CHANGE_ON_RESUME = INCIDENTAL | {"updates", "dtype"}
# The settings that may name a place, each with its values that do not.
_KEYWORDS = {"model": ["tiny"], "data": ["generated", "official"], "adapter": [""]}
_KEYWORDS["teacher_model"] = ["", "tiny"]  # of a rule that has this setting
_GYM = "recipes/gym.py:Gym"


def read_config(folder: str | Path) -> dict[str, Any]:
    path = user_path(str(folder)) / "config.json"
    if not folder or not path.is_file():
        raise InputError(f"there is no {path}. Name a run's folder, as its --out did.")
    try:
        config = json.loads(path.read_bytes())
        if "model_type" in config:
            raise InputError(f"{folder} holds a model, not a run. Name a run's folder.")
        version, _, _, _ = (config[key] for key in ("format", "method", "settings", "data"))
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} is damaged ({error!r}). Restore it or start anew.") from error
    if version != FORMAT:
        raise InputError(f"{path} has format {version}; this version reads format {FORMAT}.")
    return config


def recorded(settings: Any) -> dict[str, Any]:
    """Without secrets, and with folders made absolute, so that a run resumes from any directory."""
    values = asdict(settings) | {"retriever": without_secrets(settings.retriever)}
    for name, place in places(settings).items():
        if name == "env":
            values[name] = f"{place}:{settings.env.rpartition(':')[2]}"
        elif place.is_dir():
            values[name] = str(place.resolve())
    return values


def portable(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Recorded settings, less what holds only on one machine. Paths keep their last name."""
    values = {name: x for name, x in stored.items() if name not in _OF_THE_MACHINE}
    for name in {"env", *_KEYWORDS} & set(values):
        if re.match(r"[/\\]|[A-Za-z]:[/\\]", values[name]):
            values[name] = re.split(r"[/\\]", values[name])[-1]
    return values


def places(settings: Any) -> dict[str, Path]:
    """The settings that say where something lies, and so change when it moves."""
    texts = {name: getattr(settings, name) for name in _KEYWORDS if hasattr(settings, name)}
    found = {name: user_path(x) for name, x in texts.items() if x not in _KEYWORDS[name]}
    if settings.env not in BUILT_IN:
        found["env"] = env_loading.file_and_class(settings.env)[0]
        if not user_path(settings.data).exists():  # an own environment's may be any text
            found.pop("data", None)
    return found


def changed_setting(stored: dict[str, Any], settings: Any, may_move: bool = False) -> str | None:
    """The name of one that differs from what config.json holds, and may not. If places `may_move`,
    it is for the fingerprints to tell whether a new one holds the same."""
    now = json.loads(json.dumps(recorded(settings)))  # a tuple is stored as a list
    for name in places(settings) if may_move else ():
        same_class = stored["env"].rpartition(":")[2] == settings.env.rpartition(":")[2]
        if same_class if name == "env" else stored.get(name) not in _KEYWORDS[name]:
            del now[name]
    changed = (name for name, value in stored.items() if now.get(name, value) != value)
    return next((name for name in changed if name not in _MAY_CHANGE_ON_RESUME), None)


def stored_settings(cls: type, stored: Mapping[str, Any]) -> dict[str, Any]:
    """For the fields of `cls`. One that is newer than the run has the field's own default, which
    changes nothing."""
    values = {x.name: x.default for x in fields(cls) if x.default is not MISSING} | dict(stored)
    if values["env"].replace("\\", "/").endswith(f"/{_GYM}"):  # ours, wherever it was installed
        values["env"] = _GYM
    return {x.name: values[x.name] for x in fields(cls) if x.name in values}


def require_given(stored: Mapping[str, Any], given: Mapping[str, Any]) -> None:
    """Code and addresses must come from the command line again."""
    needed = {"sandbox": stored["sandbox"], "retriever": without_secrets(stored["retriever"])}
    if stored["env"] not in BUILT_IN:
        needed["env"] = stored["env"] if stored["env"] != _GYM else ""
        # Gymnasium imports the module in "module:Game-v0", and some of GEM's games execute code.
        needed["data"] = stored["data"] if re.search(r":(?!\\)", stored["data"]) else ""
    if missing := [name for name, value in needed.items() if value and not given.get(name)]:
        flags = shlex.join(word for name in missing for word in (flag(name), needed[name]))
        raise InputError(
            "code and addresses are never taken from a run's folder. If you trust these, add them "
            f"(as they are now): {flags}"
        )
