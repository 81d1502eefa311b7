"""The settings that every script shares, and the order in which their defaults apply.

Each field of Settings is a flag. Its default here is the papers' value on ALFWorld. The tables in
presets.py replace some defaults, and `--help` shows what they come to for any command.
"""

import math
from dataclasses import dataclass, fields
from typing import Any, ClassVar, Literal, TypeVar, get_args

import tyro

from agent_opd import env_loading, presets, redaction, run_config
from agent_opd.console import flag
from agent_opd.errors import InputError
from agent_opd.user_files import is_tiny, user_path
from envs import BUILT_IN

Preset = Literal["laptop", "gpu", "paper"]
Defaults = dict[str, Any]  # a value for each of some settings, by name

_MUST_BE_POSITIVE = (
    "tasks_per_update",
    "group_size",
    "max_turns",
    "max_prompt_tokens",
    "max_new_tokens",
    "temperature",
    "learning_rate",
    "max_grad_norm",
    "minibatch_turns",
    "micro_batch",
    "rollout_batch",
    "tool_seconds",
    "env_seconds",
)


class UnusedFlag(InputError):
    """A flag was given that the other settings leave without effect."""

    def __init__(self, name: str, where: str) -> None:
        super().__init__(f"{flag(name)} has no effect {where}. Leave it out.")
        self.name = name


@dataclass(frozen=True)
class Settings:
    # What to run.

    env: str = "alfworld"  # workshop, alfworld, webshop, searchqa, python, or your FILE.py:Class
    preset: Preset = "paper"  # a set of defaults; unless given, it is gpu with CUDA, else laptop
    model: str = "Qwen/Qwen2.5-3B-Instruct"  # "tiny", a hub name or a folder; see docs/models.md
    data: str = "official"  # "generated", "official" (fetched on first use), or a folder
    train_tasks: str = ""  # a count, task types, or both, as in "100" or "heat,cool,50"; "" is all
    updates: int = 150  # rounds of playing and training; 0 only evaluates
    seed: int = 0  # fixes all sampling, and the order of the tasks
    out: str = ""  # the run folder; by default a new one under runs/
    resume: bool = False  # continue the run in --out
    requeue: bool = False  # start the run in --out, resume it, or do nothing if it is finished

    # Rollouts.

    tasks_per_update: int = 16  # tasks drawn for each update
    group_size: int = 8  # episodes per task; their rewards are compared with one another
    max_turns: int = 50  # an episode that has not won by then is lost
    env_seconds: float = 600.0  # the run stops if the environment takes longer over one step
    history: int = 2  # earlier turns shown in the prompt
    max_prompt_tokens: int = 2048  # a longer prompt loses its history first
    max_new_tokens: int = 512  # the longest reply
    temperature: float = 1.0  # used to sample, and for every log-probability in training
    # show the student the skill notes too: in training (Skill-GRPO), or also in evaluation
    skill_prompt: Literal["never", "training", "always"] = "never"

    # Replies of pretrained models.

    stop_at_action: bool = False  # end a reply with its action's closing tag, to save decode steps
    plain_reasoning: bool = False  # ask for no <think> tags if the chat template has closed them
    exact_actions: bool = False  # keep an action's case, and do not penalise Chinese characters
    # keep tags that are special tokens, end a reply where the chat template does, and refuse a
    # model or adapter that would play or train wrong
    strict_model: bool = False

    # The loss and the optimiser.

    invalid_penalty: float = 0.1  # taken off the reward of a turn whose reply is badly formed
    divide_by_std: bool = True  # scale advantages by their group's standard deviation
    clip: float = 0.2  # the probability ratio is clipped to 1 ± this
    dual_clip: float = 3.0  # the ratio's cap where the advantage is negative
    kl_coef: float = 0.01  # weight of the KL from the reference policy, which is the starting model
    entropy_coef: float = 0.001  # weight of the entropy bonus
    learning_rate: float = 1e-6  # AdamW's learning rate
    warmup_updates: int = 0  # updates over which the learning rate rises from 0
    weight_decay: float = 0.01  # AdamW's weight decay
    max_grad_norm: float = 1.0  # a gradient of larger norm is scaled down to this
    minibatch_turns: int = 256  # turns per optimiser step, packed as whole episodes
    # ours: how far each optimiser step moves the teacher's weights towards the student's. 1 is the
    # live student, as in the papers; 0 is a frozen teacher; anything between is an EMA teacher
    teacher_rate: float = 1.0
    allow_unreadable_hints: bool = False  # train on even if a tiny model cannot read its hint

    # Memory and hardware.

    lora_rank: int = 0  # train LoRA adapters of this rank; 0 trains all weights
    adapter: str = ""  # the folder of a LoRA adapter to put on --model
    gradient_checkpointing: bool = True  # recompute layers in the backward pass, to save memory
    micro_batch: int = 4  # turns per forward pass; it does not change the gradient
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

    # For one environment each.

    engine: Literal["builtin", "official"] = "official"  # alfworld: our fast copy, or its package
    # alfworld: reference paths walk straight to a hidden object, or (ours) they search for it
    paths: Literal["straight", "searching"] = "straight"
    goals: Literal["synthetic", "human"] = "synthetic"  # webshop: who wrote the requests
    split_by: Literal["goal", "product"] = "goal"  # webshop: what is held out of training
    retriever: str = ""  # searchqa: a server's URL; without one, BM25 searches the corpus in --data
    sandbox: str = ""  # python: a command to put in front of the interpreter
    tool_seconds: float = 5.0  # python: the time limit of a cell
    tool_megabytes: int = 1024  # python: the interpreter's memory limit

    # This one is not a flag. A stored run that recorded no version of the rules has version 1.
    env_version: tyro.conf.Suppress[int] = 1

    # A script can give defaults of its own in these tables. _collect_defaults() applies them.
    BY_ENV: ClassVar[dict[str, Defaults]] = {}  # its paper's values, by environment
    BY_FLAG: ClassVar[dict[str, dict[str, Defaults]]] = {}  # by a flag's name, then by its value
    LAPTOP: ClassVar[Defaults] = {}  # for a tiny model under the laptop preset
    LAPTOP_BY_ENV: ClassVar[dict[str, Defaults]] = {}  # the same on generated tasks, by environment
    # A schedule's length as a share of --updates, by its name. The paper preset ignores this.
    SHARE_OF_UPDATES: ClassVar[dict[str, float]] = {}

    TRAINS: ClassVar[bool] = True  # The lab's commands that only play set this to False.
    ONLY_FLAGS: ClassVar[tuple[str, ...]] = ()  # If this names any settings, no others are flags.
    FLAGS_OF_ONE_ENV: ClassVar[dict[str, str]] = {
        "paths": "alfworld",
        "goals": "webshop",
        "split_by": "webshop",
        "retriever": "searchqa",
        "sandbox": "python",
        "tool_seconds": "python",
        "tool_megabytes": "python",
    }

    def __post_init__(self) -> None:
        """Refuse values that cannot work. A script extends this for its own settings."""
        for field in fields(Settings):
            if isinstance(getattr(self, field.name), int | float):
                self.require_within(0, math.inf, field.name)
        for name in _MUST_BE_POSITIVE:
            self.require(name, getattr(self, name) > 0, "above 0")

        self.require("learning_rate", self.learning_rate < 1, "below 1, such as 1e-4")
        self.require("dual_clip", self.dual_clip > 1, "above 1")
        self.require_within(0, 1, "teacher_rate")
        self.require("seed", self.seed < 2**63, "below 2**63")
        self.require("env_seconds", self.env_seconds <= 1e6, "at most 1000000")
        self.require("tool_seconds", self.tool_seconds <= 3600, "at most 3600")
        self.require("tool_megabytes", 64 <= self.tool_megabytes <= 1e6, "from 64 to 1000000")
        self.require("model", bool(self.model), 'a name, a folder or "tiny"')
        self.require("data", bool(self.data), 'a folder, "generated" or "official"')
        if self.needs_groups:
            self.require(
                "group_size", self.group_size >= 2, "at least 2, to have rewards to compare"
            )
        if self.TRAINS:
            self.require("eval_split", self.eval_split != "train", "a held-out split")

        env_file, _, _class_name = self.env.rpartition(":")
        if not env_file.lower().endswith(".py"):  # A user's class is checked when it is imported.
            self.require("env", self.env in BUILT_IN, f"{', '.join(BUILT_IN)} or FILE.py:Class")
            self.require_flags_of(self.env)

    @property
    def needs_groups(self) -> bool:
        """A script that learns without comparing rewards overrides this."""
        return True

    @property
    def plays_shipped_model(self) -> bool:
        """A resumed run does not count, since its folder may hold any weights."""
        return self.model == "tiny" and not self.adapter and not self.resume

    def refuse_unused_flags(self) -> None:
        """Refuse a flag that would have no effect in a new run. A script extends this."""
        if self.env in ("searchqa", "python"):
            self.require_defaults(f"with --env {self.env}", "exact_actions")

    def require(self, name: str, holds: bool, rule: str) -> None:
        """Unless the condition holds, end the command with "--name must be <rule>"."""
        if not holds:
            value = redaction.safe_value(name, getattr(self, name))
            raise InputError(f"{flag(name)} must be {rule}, not {value!r}.")

    def require_within(self, low: float, high: float, *names: str) -> None:
        """Each named setting must be None, or a finite number from low to high."""
        rule = f"from {low} to {high}" if high < math.inf else f"finite and at least {low}"
        for name in names:
            value = getattr(self, name)
            if value is not None:
                self.require(name, low <= value <= high and value < math.inf, rule)

    def require_defaults(self, where: str, *names: str) -> None:
        """Refuse any named setting that has neither its field's default nor its preset's."""
        for name in names:
            value = getattr(self, name)
            field_default = getattr(type(self), name)
            if value != field_default and value != preset_defaults(self).get(name, field_default):
                raise UnusedFlag(name, where)

    def require_flags_of(self, family: str) -> None:
        """Refuse the flags of every built-in environment but this one."""
        for name, env in self.FLAGS_OF_ONE_ENV.items():
            if family != env and getattr(self, name) != getattr(Settings, name):
                raise UnusedFlag(name, f"without --env {env}")


AnySettings = TypeVar("AnySettings", bound=Settings)


def make_settings(cls: type[AnySettings], preset: str = "laptop", **chosen: Any) -> AnySettings:
    """Return the preset's defaults, overridden by `chosen`: make_settings(Settings, updates=5)."""
    if preset not in get_args(Preset):
        raise InputError(f"--preset must be laptop, gpu or paper, not {preset!r}.")
    if chosen.get("requeue"):
        if not chosen.get("out"):
            raise InputError("--requeue needs --out, to name the run's folder.")
        chosen["resume"] = (user_path(chosen["out"]) / "config.json").is_file()

    if chosen.get("resume"):  # A run goes on as it began, even if a default has changed since.
        if not chosen.get("out"):
            raise InputError("--resume needs --out, to name the run's folder.")
        config = run_config.read_config(chosen["out"])
        values = run_config.stored_settings(cls, config["settings"])
        run_config.require_given(values, chosen)
    else:
        values = default_values(cls, preset, chosen)
    values.update(chosen)
    return cls(**values)


def default_values(cls: type[Settings], preset: str, flags: Defaults) -> Defaults:
    """Return the defaults that replace those of the fields, for a command with these flags."""
    return _collect_defaults(cls, preset, flags, _situation(cls, preset, flags))


def _situation(cls: type[Settings], preset: str, flags: Defaults) -> presets.Situation:
    """Find the facts that choose among the tables. Each follows from a flag or from a default."""
    on_laptop = preset == "laptop"
    usual = presets.Situation(tiny=on_laptop, generated=on_laptop, lora=preset == "gpu", cpu=False)
    values = _collect_defaults(cls, preset, flags, usual)
    values.update(flags)
    return presets.Situation(
        tiny=is_tiny(values["model"]),
        generated=values["data"] == "generated",
        lora=bool(values.get("lora_rank") or values.get("adapter")),
        cpu=values.get("device") == "cpu",
    )


def _collect_defaults(
    cls: type[Settings], preset: str, flags: Defaults, situation: presets.Situation
) -> Defaults:
    """Go through every source of defaults, from the weakest to the strongest."""
    env = flags.get("env", cls.env)
    family = env_loading.family_of(env)
    env_defaults = env_loading.default_settings(env, {field.name for field in fields(Settings)})
    tiny_on_laptop = preset == "laptop" and situation.tiny

    # 1. The papers' values.
    values = presets.column(presets.PAPER, family)
    values.update(env_defaults["paper"])
    values.update(_redeclared(cls))
    values.update(cls.BY_ENV.get(family, {}))

    # 2. The preset's.
    values["preset"] = preset
    for table in presets.tables_for(preset, situation).values():
        values.update(presets.column(table, family))

    # 3. Those of a user's environment.
    if preset != "paper":
        values.update(env_defaults[preset])
    if situation.generated:
        values.update(env_defaults["generated"])
    if situation.generated and tiny_on_laptop:
        values.update(env_defaults["tiny"])
    values.update(env_defaults["always"])

    # 4. The script's.
    values.update(script_defaults(cls))
    for name, by_value in cls.BY_FLAG.items():
        value = flags.get(name, values.get(name, getattr(cls, name)))
        values.update(by_value.get(value, {}))
    if tiny_on_laptop:
        values.update(cls.LAPTOP)
    if tiny_on_laptop and situation.generated:
        values.update(cls.LAPTOP_BY_ENV.get(family, {}))
    if preset != "paper":
        updates = flags.get("updates", values["updates"])
        for name, share in cls.SHARE_OF_UPDATES.items():
            values[name] = max(round(share * updates), 1)
    return values


def _redeclared(cls: type[Settings]) -> Defaults:
    """Return the shared settings that a script's class declares again, with their defaults."""
    declared: set[str] = set()
    for parent in cls.__mro__:
        if parent is not Settings:
            declared.update(vars(parent))
    names = [field.name for field in fields(Settings) if field.name in declared]
    return {name: getattr(cls, name) for name in names}


def script_defaults(cls: type[Settings]) -> Defaults:
    """Return the redeclared settings that override a preset. Those that the script's BY_ENV also
    lists do not: they are its paper's values, which a preset may replace."""
    defaults = _redeclared(cls)
    for paper_values in cls.BY_ENV.values():
        for name in paper_values:
            defaults.pop(name, None)
    return defaults


def preset_defaults(settings: Settings) -> Defaults:
    """Return the defaults that applied to these settings, in place of their fields' own."""
    return default_values(type(settings), settings.preset, vars(settings))


def describe_defaults(settings: Settings) -> str:
    """Say where a new run's defaults came from, for its first lines."""
    cls = type(settings)
    situation = _situation(cls, settings.preset, vars(settings))
    tables = ["PAPER", *presets.tables_for(settings.preset, situation)]
    lines = [
        f"Defaults: {', then '.join(tables)}, in agent_opd/presets.py. "
        f"Learning rate {settings.learning_rate:g}."
    ]

    # A reader of the script would expect the values that stand in its Settings class.
    shared = {field.name for field in fields(Settings)}
    in_script = {field.name: field.default for field in fields(cls) if field.name not in shared}
    in_script.update(_redeclared(cls))
    in_script.update(cls.BY_ENV.get(env_loading.family_of(settings.env), {}))
    defaults = preset_defaults(settings)
    replaced = []
    for name, expected in in_script.items():
        value = getattr(settings, name)
        if value != expected and value == defaults.get(name, expected):
            replaced.append(f"{flag(name)} {value} (not {expected})")
    if replaced:
        lines.append(
            f"Note: in place of the script's defaults, the {settings.preset} preset gives "
            f"{', '.join(replaced)}."
        )
    return "\n".join(lines)
