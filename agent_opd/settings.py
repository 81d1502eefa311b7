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

from agent_opd import console, env_loading
from agent_opd.helptext import help_text
from agent_opd.worlds import InputError, user_path
from envs import BUILT_IN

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
    exact_actions: bool = False  # keep an action's case and allow Chinese; the papers do neither

    # What is trained on.

    train_tasks: str = ""  # a count, task types, or both, as in "100" or "heat,cool,50"; "" is all
    # show the student the skill notes too: in training (Skill-GRPO), or also in evaluation
    skill_prompt: Literal["never", "training", "always"] = "never"

    BY_ENV: ClassVar[dict[str, dict[str, Any]]] = {}  # a script's own defaults, by environment
    LAPTOP: ClassVar[dict[str, Any]] = {}  # a script's own defaults for the tiny model's preset
    _TRAINS: ClassVar[bool] = True

    def __post_init__(self) -> None:
        for field in fields(Settings):
            if isinstance(value := getattr(self, field.name), int | float):
                self.require_within(0, math.inf, field.name)
                self.require(field.name, value > 0 or field.name not in _POSITIVE, "above 0")
        self.require("learning_rate", self.learning_rate < 1, "below 1, such as 1e-4")
        enough = self.group_size >= 2 or not self.needs_groups
        self.require("group_size", enough, "at least 2, to have rewards to compare")
        self.require("dual_clip", self.dual_clip > 1, "above 1")
        held_out = self.eval_split != "train" or not self._TRAINS
        self.require("eval_split", held_out, "a held-out split")
        self.require("model", bool(self.model), 'a name, a folder or "tiny"')
        self.require("data", bool(self.data), 'a folder, "generated" or "official"')
        own = self.env.rpartition(":")[0].lower().endswith(".py")
        self.require("env", own or self.env in BUILT_IN, f"{', '.join(BUILT_IN)} or FILE.py:Class")
        self.require("env_seconds", self.env_seconds <= 1e6, "at most 1000000")
        self.require("seed", self.seed < 2**63, "below 2**63")
        self.require("tool_seconds", self.tool_seconds <= 3600, "at most 3600")
        self.require("tool_megabytes", 64 <= self.tool_megabytes <= 1e6, "from 64 to 1000000")
        if not own:  # an own class is checked once it has been imported
            self.require_flags_of(self.env)

    @property
    def needs_groups(self) -> bool:
        """A script that learns without comparing rewards may say no."""
        return True

    @property
    def plays_shipped_model(self) -> bool:
        """A run's folder may hold any weights under a shipped model's name."""
        return self.model == "tiny" and not (self.adapter or self.resume)

    def require_flags_of(self, family: str) -> None:
        for name, env in _ONLY_FOR.items():
            unchanged = getattr(self, name) == getattr(Settings, name)
            self.require(name, family == env or unchanged, f"left alone without --env {env}")

    def require(self, name: str, holds: bool, rule: str) -> None:
        if not holds:
            raise InputError(f"{flag(name)} must be {rule}, not {getattr(self, name)!r}.")

    def require_defaults(self, reason: str, *names: str) -> None:
        for name in names:
            by_env = [values[name] for values in self.BY_ENV.values() if name in values]
            if self.env in BUILT_IN:  # an own class may derive from any of them
                by_env = [self.BY_ENV.get(self.env, {}).get(name)]
            usual = getattr(self, name) in (getattr(type(self), name), *by_env, None)
            self.require(name, usual, f"left alone {reason}")

    def require_within(self, low: float, high: float, *names: str) -> None:
        rule = f"from {low} to {high}" if high < math.inf else f"finite and at least {low}"
        for name in names:
            value = getattr(self, name)
            self.require(name, value is None or (low <= value <= high and value < math.inf), rule)


_POSITIVE = (
    *("tasks_per_update", "max_turns", "max_prompt_tokens", "max_new_tokens", "temperature"),
    *("learning_rate", "max_grad_norm", "minibatch_turns", "micro_batch", "rollout_batch"),
    *("tool_seconds", "env_seconds", "group_size"),
)
_ONLY_FOR = {"goals": "webshop", "split_by": "webshop", "retriever": "searchqa"}
_ONLY_FOR |= dict.fromkeys(["sandbox", "tool_seconds", "tool_megabytes"], "python")

_BATCH_SIZES = ("tasks_per_update", "group_size", "max_turns")
_LAYERS = ("paper", "laptop", "gpu", "generated")  # of Env.default_settings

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
# These follow the model and the data, whichever preset chose them.
_TINY_MODEL = {"learning_rate": 1e-4, "max_new_tokens": 16, "micro_batch": 32, "rollout_batch": 128}
_TINY_MODEL |= {"gradient_checkpointing": False}
# An unstaged start on the generated ALFWorld games learns more slowly, and most of its groups tie.
_EARLY_LAPTOP = {"updates": 24, "eval_every": 12, "kl_coef": 0.0, "entropy_coef": 0.0}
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

AnySettings = TypeVar("AnySettings", bound=Settings)


def make_settings(cls: type[AnySettings], preset: str = "laptop", **chosen: Any) -> AnySettings:
    """The preset's defaults, overridden by `chosen`: make_settings(Settings, updates=5)."""
    if preset not in get_args(Preset):
        raise InputError(f"--preset must be laptop, gpu or paper, not {preset!r}.")
    env = env_loading.family_of(chosen.get("env", cls.env))
    of_env = _env_settings(chosen.get("env", cls.env))
    # What an environment or a script sets outright wins over the preset. BY_ENV holds a paper's
    # values, which do not.
    outright = {name: x for name, x in of_env.items() if name not in _LAYERS}
    outright |= {k: x for k, x in _redeclared(cls).items() if not _by_env(cls, k)}
    given = outright | chosen

    values: dict[str, Any] = {"preset": preset, "plain_reasoning": True}
    values |= {"engine": "builtin", "eval_split": "test"} | of_env.get("paper", {})
    values |= cls.BY_ENV.get(env, {})
    if preset == "paper":
        values["rollout_batch"] = 128
    else:
        values |= (_LAPTOP if preset == "laptop" else _GPU) | of_env.get(preset, {})
    if generated := (values | given).get("data") == "generated":
        values |= _GENERATED_DATA | of_env.get("generated", {})
    adapters = any((values | given).get(name) for name in ("lora_rank", "adapter"))
    if _is_tiny(model := (values | given).get("model", cls.model)):
        early = _is_tiny(model, "early") and generated and preset == "laptop"
        values |= _TINY_MODEL | (_EARLY_LAPTOP if early else {})
        outright |= cls.LAPTOP if preset == "laptop" else {}
    elif preset == "laptop":
        values |= _PRETRAINED_LAPTOP | ({"learning_rate": 3e-4} if adapters else {})
        if generated:  # the only tasks that we tuned on
            values |= {"kl_coef": 0.0, "entropy_coef": 0.0}  # so tied groups need no pass
            values |= {"micro_batch": 12} if env == "searchqa" else {}  # its prompts are short
        values["gradient_checkpointing"] = psutil.virtual_memory().total < _AMPLE_MEMORY
    elif adapters:
        values |= _LORA
    values |= outright
    so_far = {name: getattr(cls, name) for name in (*_BATCH_SIZES, "minibatch_turns")}
    so_far |= values | chosen
    most = math.prod(so_far[name] for name in _BATCH_SIZES)
    if "minibatch_turns" not in given and 1 < most <= so_far["minibatch_turns"]:
        values["minibatch_turns"] = max(most // 4, 1)  # GraphOPD needs several steps an update
    if chosen.get("resume") and (user_path(chosen.get("out", "")) / "config.json").is_file():
        values |= _stored(cls, chosen.get("out", ""))  # a default may have changed since
    return cls(**values | chosen)


def _env_settings(env: str) -> dict[str, Any]:
    cls = env_loading.env_class(env)
    inherited = [vars(parent).get("default_settings", {}) for parent in reversed(cls.__mro__)]
    merged: dict[str, Any] = {}
    for name, value in (pair for each in inherited for pair in each.items()):
        merged[name] = merged.get(name, {}) | value if name in _LAYERS else value
    names = {*merged, *(name for layer in _LAYERS for name in merged.get(layer, ()))}
    if unknown := sorted(names - {*_LAYERS, *(field.name for field in fields(Settings))}):
        raise InputError(f"{cls.__name__}.default_settings: there is no setting {unknown[0]}.")
    return merged


ENVS = {name: _env_settings(name)["paper"] for name in BUILT_IN}  # the papers' values


def _redeclared(cls: type[Settings]) -> dict[str, Any]:
    """The shared settings to which a script's class gives defaults of its own."""
    own = [x for x in cls.__mro__ if x is not Settings and "_ONLY_HIDES" not in vars(x)]
    names = (field.name for field in fields(Settings))
    return {name: getattr(cls, name) for name in names if any(name in vars(x) for x in own)}


def _by_env(cls: type[Settings], name: str) -> bool:
    return any(name in values for values in cls.BY_ENV.values())


def replaced_defaults(settings: Settings) -> str:
    """A note on the defaults of a script's class that this run does not use, flags aside."""
    cls, shared = type(settings), {field.name for field in fields(Settings)}
    choosing = ("preset", "env", "model", "data", "lora_rank", "adapter")
    usual = make_settings(cls, **{name: getattr(settings, name) for name in choosing})
    declared = {f.name: f.default for f in fields(cls) if f.name not in shared} | _redeclared(cls)
    replaced = [
        f"{flag(name)} {getattr(usual, name)} for {default}"
        for name, default in declared.items()
        if name not in choosing and default not in (MISSING, getattr(usual, name))
        if getattr(settings, name) == getattr(usual, name)
    ]
    note = "Note: in place of the script's defaults, the preset, BY_ENV or LAPTOP gives"
    return f"{note} {', '.join(replaced)}." if replaced else ""


def _stored(cls: type[Settings], folder: str) -> dict[str, Any]:
    """A setting that is newer than the run has its field's default, which changes nothing."""
    defaults = {field.name: field.default for field in fields(cls) if field.default is not MISSING}
    stored = defaults | read_config(folder)["settings"]
    return {field.name: stored[field.name] for field in fields(cls) if field.name in stored}


def model_folder(model: str) -> Path:
    return env_loading.shipped_or_own(model, "models")


def _is_tiny(model: str, kind: str = "") -> bool:
    """Also a rebuilt or further trained tiny model: its config.json carries the mark."""
    try:
        config = model_folder(model) / "config.json"
        mark = f'"{TINY_MARK}": "{kind}"' if kind else TINY_MARK
        return not kind if model == "tiny" else bool(model) and mark in config.read_text("utf-8")
    except (OSError, ValueError):
        return False


def parse_settings(cls: type[AnySettings], argv: Sequence[str] | None = None) -> AnySettings:
    """Read the command line twice: first the flags that choose defaults, then all of them."""
    argv = list(sys.argv[1:] if argv is None else argv)
    first = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    for name in ("--env", "--preset", "--model", "--data", "--out", "--adapter", "--device"):
        first.add_argument(name, nargs="?")
    for name in ("lora_rank", *_BATCH_SIZES):
        first.add_argument(flag(name), f"--{name}", nargs="?")
    first.add_argument("--resume", action="store_true")
    found: dict[str, Any] = {k: x for k, x in vars(first.parse_known_args(argv)[0]).items() if x}
    if found.pop("resume", False) and not {"-h", "--help"} & set(argv):
        return tyro.cli(cls, default=cls(**_stored(cls, found.get("out", ""))), args=argv)
    for name in ("lora_rank", *_BATCH_SIZES):  # tyro reports one that is no number
        if (number := found.pop(name, "")).isdecimal():
            found[name] = int(number)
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
