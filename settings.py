"""The settings that every script shares, their presets, and the command line.

A field's default is the papers' value on ALFWorld. The environment and the preset replace some
defaults, and a flag overrides them all.
"""

import argparse
import json
import math
import sys
from collections.abc import Sequence
from dataclasses import KW_ONLY, MISSING, dataclass, fields
from pathlib import Path
from typing import Any, ClassVar, Literal, TypeVar, get_args

import psutil
import torch
import tyro

import console
from helptext import help_text
from worlds import InputError, user_path

FORMAT = 1  # of the run folder
TINY_MARK = "agent_opd_tiny"
Preset = Literal["laptop", "gpu", "paper"]


@dataclass(frozen=True)
class Settings:
    # What to run.

    env: str = "alfworld"  # alfworld, webshop, searchqa, python, or your own as FILE.py:Class
    preset: Preset = "paper"  # a set of defaults, chosen by the hardware unless given
    model: str = "Qwen/Qwen2.5-3B-Instruct"  # "tiny", a chat model on the hub, or its folder
    data: str = "official"  # "generated", "official" (fetched on first use), or a folder
    updates: int = 150  # rounds of playing and training; 0 only evaluates
    seed: int = 0  # fixes the training tasks' order and all sampling
    out: str = ""  # the run folder; by default a new one under runs/
    resume: bool = False  # continue the run in --out

    # For one environment each.

    engine: Literal["builtin", "official"] = "official"  # alfworld: our twin, or its own package
    goals: Literal["synthetic", "human"] = "synthetic"  # webshop: who wrote the requests
    split_by: Literal["goal", "product"] = "goal"  # webshop: what is held out of training
    retriever: str = ""  # searchqa: a server's URL; without one, BM25 searches the corpus in --data
    sandbox: str = ""  # python: a command to put in front of the interpreter
    tool_seconds: float = 5.0  # python: the time limit of a cell
    tool_megabytes: int = 1024  # python: the interpreter's memory limit

    # Rollouts.

    tasks_per_update: int = 16  # tasks drawn for each update
    group_size: int = 8  # episodes per task; their rewards are compared with one another
    max_turns: int = 50  # an episode that has not won by then is lost
    env_seconds: float = 600.0  # the run stops if the environment takes longer over one step
    history: int = 2  # earlier turns shown in the prompt
    max_prompt_tokens: int = 2048  # a longer prompt loses its history first
    max_new_tokens: int = 512  # the longest reply
    temperature: float = 1.0  # used to sample, and for every log-probability in training

    # The loss and the optimiser.

    invalid_penalty: float = 0.1  # taken off the score of a badly formed turn
    divide_by_std: bool = True  # scale advantages by their group's standard deviation
    clip: float = 0.2  # the probability ratio is clipped to 1 ± this
    dual_clip: float = 3.0  # the ratio's cap where the advantage is negative
    kl_coef: float = 0.01  # weight of the KL from the starting model
    entropy_coef: float = 0.001  # weight of the entropy bonus
    learning_rate: float = 1e-6  # AdamW's rate
    warmup_updates: int = 0  # updates over which the rate rises from 0; it then stays constant
    weight_decay: float = 0.01  # AdamW's weight decay
    max_grad_norm: float = 1.0  # longer gradients are scaled down to this
    minibatch_turns: int = 256  # turns per optimiser step, packed as whole episodes

    # Memory and hardware.

    lora_rank: int = 0  # train LoRA adapters of this rank; 0 trains all weights
    adapter: str = ""  # the folder of a LoRA adapter of --model, to start from and go on training
    gradient_checkpointing: bool = True  # recompute layers in the backward pass, to save memory
    micro_batch: int = 4  # turns per forward pass; does not change the gradient
    rollout_batch: int = 32  # the most episodes played side by side; fewer if memory is short
    device: str = "auto"  # "cpu", "cuda", "cuda:1"; auto takes CUDA if there is any
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"  # compute type; weights stay float32

    # Evaluation and saving.

    eval_split: str = "valid_seen"  # test or validation; in real games, valid_seen or valid_unseen
    eval_tasks: int = 0  # how many of the split to play, once each; 0 plays all
    eval_temperature: float = 0.4  # used to sample in evaluation; 0 is greedy
    eval_every: int = 5  # updates between evaluations; 0 keeps only the first and the last
    save_every: int = 10  # updates between checkpoints; 0 keeps only the last
    track: Literal["none", "tensorboard", "wandb"] = "none"  # where else to send the metrics
    _: KW_ONLY

    # Replies of pretrained models.

    stop_at_action: bool = False  # end a reply with its action's closing tag, to save decode steps
    plain_reasoning: bool = False  # ask for no <think> tags if the chat template has closed them

    BY_ENV: ClassVar[dict[str, dict[str, Any]]] = {}  # a script's own defaults, by environment
    LAPTOP: ClassVar[dict[str, Any]] = {}  # a script's own defaults for the tiny model's preset
    _TRAINS: ClassVar[bool] = True

    def __post_init__(self) -> None:
        for field in fields(Settings):
            if isinstance(value := getattr(self, field.name), int | float):
                self.require_within(0, math.inf, field.name)
                self.require(field.name, value > 0 or field.name not in _POSITIVE, "above 0")
        self.require("learning_rate", self.learning_rate < 1, "below 1, such as 1e-4")
        self.require("group_size", self.group_size >= 2, "at least 2, to have rewards to compare")
        self.require("dual_clip", self.dual_clip > 1, "above 1")
        held_out = self.eval_split != "train" or not self._TRAINS
        self.require("eval_split", held_out, "a held-out split")
        self.require("model", bool(self.model), 'a name, a folder or "tiny"')
        self.require("data", bool(self.data), 'a folder, "generated" or "official"')
        own = self.env.rpartition(":")[0].lower().endswith(".py")
        self.require("env", own or self.env in ENVS, f"{', '.join(ENVS)} or FILE.py:Class")
        self.require("env_seconds", self.env_seconds <= 1e6, "at most 1000000")
        self.require("seed", self.seed < 2**63, "below 2**63")
        self.require("tool_seconds", self.tool_seconds <= 3600, "at most 3600")
        self.require("tool_megabytes", 64 <= self.tool_megabytes <= 1e6, "from 64 to 1000000")
        for name, env in _ONLY_FOR.items():
            unchanged = getattr(self, name) == getattr(Settings, name)
            self.require(name, self.env == env or unchanged, f"left alone without --env {env}")

    def require(self, name: str, holds: bool, rule: str) -> None:
        if not holds:
            raise InputError(f"{flag(name)} must be {rule}, not {getattr(self, name)!r}.")

    def require_defaults(self, reason: str, *names: str) -> None:
        for name in names:
            default = self.BY_ENV.get(self.env, {}).get(name, getattr(type(self), name))
            self.require(name, getattr(self, name) in (default, None), f"left alone {reason}")

    def require_within(self, low: float, high: float, *names: str) -> None:
        rule = f"from {low} to {high}" if high < math.inf else f"finite and at least {low}"
        for name in names:
            value = getattr(self, name)
            self.require(name, value is None or (low <= value <= high and value < math.inf), rule)


_POSITIVE = (
    *("tasks_per_update", "max_turns", "max_prompt_tokens", "max_new_tokens", "temperature"),
    *("learning_rate", "max_grad_norm", "minibatch_turns", "micro_batch", "rollout_batch"),
    *("tool_seconds", "env_seconds"),
)
_ONLY_FOR = {"goals": "webshop", "split_by": "webshop", "retriever": "searchqa"}
_ONLY_FOR |= dict.fromkeys(["sandbox", "tool_seconds", "tool_megabytes"], "python")

# The papers' values where they differ from ALFWorld's. They give none for the Python tool.
_ONE_ANSWER = {"max_prompt_tokens": 4096, "invalid_penalty": 0.01, "kl_coef": 0.001}
_ONE_ANSWER |= {"tasks_per_update": 128, "eval_temperature": 0.0, "eval_tasks": 512}
ENVS: dict[str, dict[str, Any]] = {
    "alfworld": {},
    "webshop": {"max_turns": 15, "max_prompt_tokens": 4096, "minibatch_turns": 64},
    "searchqa": _ONE_ANSWER | {"max_turns": 4, "history": 4, "warmup_updates": 15},
    "python": _ONE_ANSWER | {"max_turns": 6, "history": 6},
}

_LAPTOP = {
    "model": "tiny",
    "data": "generated",
    "engine": "builtin",
    "updates": 15,
    "tasks_per_update": 8,
    "minibatch_turns": 64,
    "kl_coef": 0.01,  # for every script, though SMRC-SD's paper has none
    "warmup_updates": 0,
}
# Sized for a 16 GB card, even one without bfloat16. The rollout batch shrinks to fit it.
_GPU = {
    "model": "Qwen/Qwen3-1.7B",
    "lora_rank": 16,
    "updates": 50,
    "tasks_per_update": 8,
    "minibatch_turns": 64,
    "max_prompt_tokens": 2048,
    "max_new_tokens": 256,
    "rollout_batch": 128,
    "warmup_updates": 0,
    "eval_tasks": 128,
    "eval_every": 10,
    "save_every": 1,  # adapters are small
}
_GPU_BY_ENV = {
    "alfworld": {"max_turns": 30, "max_prompt_tokens": 1024},
    "searchqa": {"tasks_per_update": 16},
    "python": {"tasks_per_update": 16},
}
# These follow the model and the data, whichever preset chose them.
_TINY_MODEL = {"learning_rate": 1e-4, "max_new_tokens": 16, "micro_batch": 32, "rollout_batch": 128}
_TINY_MODEL |= {"gradient_checkpointing": False}
# A small pretrained model on a CPU.
_PRETRAINED_LAPTOP = {
    "updates": 8,
    "tasks_per_update": 4,
    "minibatch_turns": 48,
    "learning_rate": 3e-5,
    "max_new_tokens": 32,
    "micro_batch": 8,
    "eval_tasks": 96,
    "eval_every": 0,
    "save_every": 4,
}
_AMPLE_MEMORY = 12 << 30  # bytes, from which such a model's layers are not recomputed
_LORA = {"learning_rate": 1e-5}  # ours: adapters need larger steps than all weights do
_GENERATED_DATA = {"eval_split": "test", "eval_tasks": 256, "eval_temperature": 0.4}
_GENERATED_TURNS = {"alfworld": 15, "webshop": 8}
# Shorter episodes than ALFWorld's and quicker to learn, so more tasks in fewer updates.
_LAPTOP_BY_ENV = {
    "webshop": {"tasks_per_update": 12, "updates": 10},
    "searchqa": {"tasks_per_update": 16, "updates": 10},
    "python": {"tasks_per_update": 16, "updates": 10},
}

AnySettings = TypeVar("AnySettings", bound=Settings)


def make_settings(cls: type[AnySettings], preset: str = "laptop", **chosen: Any) -> AnySettings:
    """The preset's defaults, overridden by `chosen`: make_settings(Settings, updates=5)."""
    if preset not in get_args(Preset):
        raise InputError(f"--preset must be laptop, gpu or paper, not {preset!r}.")
    env = chosen.get("env", cls.env)
    values: dict[str, Any] = {"preset": preset} | _env_defaults(env) | cls.BY_ENV.get(env, {})
    values["plain_reasoning"] = True
    if preset == "laptop":
        values |= _LAPTOP | _LAPTOP_BY_ENV.get(env, {})
    elif preset == "gpu":
        values |= _GPU | _GPU_BY_ENV.get(env, {}) | {"stop_at_action": env in ENVS}
    else:
        values["rollout_batch"] = 128
    if (values | chosen).get("data") == "generated":
        values |= _GENERATED_DATA
        values |= {"max_turns": _GENERATED_TURNS[env]} if env in _GENERATED_TURNS else {}
    adapters = any((values | chosen).get(name) for name in ("lora_rank", "adapter"))
    if _is_tiny((values | chosen).get("model", cls.model)):
        values |= _TINY_MODEL | (cls.LAPTOP if preset == "laptop" else {})
    elif preset == "laptop":
        values |= _PRETRAINED_LAPTOP | ({"learning_rate": 3e-4} if adapters else {})
        if (values | chosen)["data"] == "generated":  # the only tasks that we tuned on
            values |= {"kl_coef": 0.0, "entropy_coef": 0.0}  # so tied groups need no pass
            values |= {"micro_batch": 12} if env == "searchqa" else {}  # its prompts are short
        values["gradient_checkpointing"] = psutil.virtual_memory().total < _AMPLE_MEMORY
    elif adapters:
        values |= _LORA
    if chosen.get("resume") and (user_path(chosen.get("out", "")) / "config.json").is_file():
        values |= _stored(cls, chosen.get("out", ""))  # a default may have changed since
    return cls(**values | chosen)


def _stored(cls: type[Settings], folder: str) -> dict[str, Any]:
    """A setting that is newer than the run has its field's default, which changes nothing."""
    defaults = {field.name: field.default for field in fields(cls) if field.default is not MISSING}
    stored = defaults | read_config(folder)["settings"]
    return {field.name: stored[field.name] for field in fields(cls) if field.name in stored}


def _env_defaults(env: str) -> dict[str, Any]:
    own = {"data": "generated", "max_turns": 15}  # "generated": the class brings its own tasks
    beyond_alfworld = {} if env == "alfworld" else {"engine": "builtin", "eval_split": "test"}
    return beyond_alfworld | ENVS.get(env, own)


def _model_folder(model: str) -> Path:
    """models/NAME also finds the models of an installed copy."""
    path, shipped = user_path(model), Path(__file__).parent / model
    return shipped if model.startswith("models/") and not path.exists() else path


def _is_tiny(model: str) -> bool:
    """Also a rebuilt or further trained tiny model: its config.json carries the mark."""
    try:
        config = _model_folder(model) / "config.json"
        return model == "tiny" or (bool(model) and TINY_MARK in config.read_text("utf-8"))
    except (OSError, ValueError):
        return False


def parse_settings(cls: type[AnySettings], argv: Sequence[str] | None = None) -> AnySettings:
    """Read the command line twice: first the flags that choose defaults, then all of them."""
    argv = list(sys.argv[1:] if argv is None else argv)
    first = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    for name in ("--env", "--preset", "--model", "--data", "--out", "--adapter", "--device"):
        first.add_argument(name, nargs="?")
    first.add_argument("--lora-rank", "--lora_rank", nargs="?")
    first.add_argument("--resume", action="store_true")
    found: dict[str, Any] = {k: x for k, x in vars(first.parse_known_args(argv)[0]).items() if x}
    if found.pop("resume", False) and not {"-h", "--help"} & set(argv):
        return tyro.cli(cls, default=cls(**_stored(cls, found.get("out", ""))), args=argv)
    if rank := found.pop("lora_rank", ""):  # tyro reports one that is no number
        found["lora_rank"] = int(rank) if rank.isdecimal() else 0
    on_gpu = torch.cuda.is_available() and found.get("device") != "cpu"
    found.setdefault(
        "preset", "gpu" if on_gpu and not _is_tiny(found.get("model", "")) else "laptop"
    )
    defaults = make_settings(cls, **found)
    if {"-h", "--help"} & set(argv):
        console.say(help_text(defaults, make_settings(cls, "paper", env=defaults.env)))
        sys.exit(0)
    return tyro.cli(cls, default=defaults, args=argv)


def read_config(folder: str) -> dict[str, Any]:
    path = user_path(folder) / "config.json"
    if not folder or not path.is_file():
        raise InputError(f"--resume needs --out to name a run folder, and there is no {path}.")
    try:
        config = json.loads(path.read_bytes())
        version, _, _, _ = (config[key] for key in ("format", "method", "settings", "data"))
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} is damaged ({error!r}). Restore it or start anew.") from error
    if version != FORMAT:
        raise InputError(f"{path} has format {version}; this version reads format {FORMAT}.")
    return config


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")
