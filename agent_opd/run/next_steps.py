"""A run's last lines: how it stands against plain GRPO, and the command to try next.

Each command must work if it is pasted into the shell that started the run.
"""

import json
import shlex
import shutil
import site
import sys
from dataclasses import fields
from pathlib import Path

import common
from agent_opd import console, redaction, run_config
from agent_opd.console import Record
from agent_opd.run import readability
from agent_opd.run.folder import RunFolder
from agent_opd.settings import Settings, default_values
from envs import BUILT_IN

_PROJECT = Path(common.__file__).resolve().parent  # a clone, or the folder of installed packages
_GRPO = _PROJECT / "grpo.py"
GRPO_GAINS = _PROJECT / "agent_opd" / "grpo_gains.json"  # benchmarks/tables.py writes it.
# Every script has these settings, but each method may choose its own values for them.
METHOD_SETTINGS = {"divide_by_std", "invalid_penalty", "teacher_rate", "paths"}
_TUNED = {"learning_rate", "minibatch_turns", "updates"}  # A script may have defaults of its own.
_SEEDS = 3  # in the comparison that we suggest
_CHOOSE_DEFAULTS = ("model", "data", "lora_rank", "adapter", "device")
_NOT_PASSED_ON = {"seed", "out", "resume", "requeue", "track", "env_version"}
_NOT_PLAIN = {"skill_prompt", "clip", "dual_clip"}  # Given these, GRPO would be another method.


def against_grpo(folder: RunFolder, settings: Settings, script: Path) -> str:
    """Quote what GRPO gains on the run's terms. If we do not know, say how to find out."""
    measured = _measured_grpo(folder.config, settings)
    if measured:
        return console.wrapped(
            "From the same model and on the same tasks, plain GRPO gained "
            f"{console.gain_line(**measured['gain'])} in our {measured['seeds']} runs of grpo.py, "
            f"with {measured['updates']} updates each. One run cannot show which is better."
        )
    is_variant = getattr(settings, "gigpo", False) or settings.skill_prompt != "never"
    if script.resolve() == _GRPO and not is_variant:
        return "This was plain GRPO, the baseline that the other scripts set out to beat."
    advice = console.wrapped(
        "This run alone cannot tell whether plain GRPO would gain as much. To find out, train "
        f"both with {_SEEDS} seeds, which takes {2 * _SEEDS} runs like this one:"
    )
    return f"{advice}\n{_lab_command(compare_words(folder, settings, script))}"


def _measured_grpo(config: Record, settings: Settings) -> Record | None:
    """Return what grpo.py gained with its defaults, if this run had its own script's defaults."""
    if settings.preset != "laptop":
        return None

    # The run may differ from GRPO's in two ways: in settings that leave the comparison fair, and
    # in those of _TUNED, as long as it kept its own script's defaults for them.
    harmless = {"seed", "dtype", *METHOD_SETTINGS, *run_config.INCIDENTAL}
    changed_by_user = set(_changed(type(settings), settings))
    allowed = harmless | (_TUNED - changed_by_user)
    unlike_grpo = set(_changed(Settings, settings))
    if not unlike_grpo <= allowed:
        return None

    for entry in json.loads(GRPO_GAINS.read_bytes()):
        # These two are the fingerprints of the tasks and of the starting weights.
        if entry["data"] == config["data"] and entry["start"] == config["start"]:
            return entry
    return None


def next_command(folder: RunFolder, settings: Settings) -> str:
    command = _lab_command(report_words(folder, settings))
    return f"Next, make a web page of its curves, its episodes and each turn's credit:\n{command}"


def report_words(folder: RunFolder, settings: Settings) -> list[str]:
    words = ["report", _path_word(folder.path)]
    # The lab takes no code and no address from a run's folder, so these must be typed again.
    if settings.env not in BUILT_IN:
        words += _flags(settings, ["env"])
        if ":" in settings.data:
            words += _flags(settings, ["data"])
    for name in ("sandbox", "retriever"):
        if getattr(settings, name):
            words += _flags(settings, [name])
    return words


def compare_words(folder: RunFolder, settings: Settings, script: Path) -> list[str]:
    """Return the words of a `lab compare` that repeats this run, and gives GRPO the same terms."""
    skipped = set(_NOT_PASSED_ON)
    if folder.config.get("auto_dtype", True):
        skipped.add("dtype")
    if settings.group_size == 1:  # GRPO cannot learn from groups of one, so it keeps its own size.
        skipped.add("group_size")
    of_this_arm = METHOD_SETTINGS | _NOT_PLAIN

    shared = ["env", "preset"]
    shared += [name for name in _changed(Settings, settings) if name not in skipped | of_this_arm]
    own = [name for name in _changed(type(settings), settings) if name not in {*skipped, *shared}]
    if settings.group_size == 1:
        own.append("group_size")

    arm = shlex.join([_script_word(script), *_flags(settings, own)])
    if script.stem.lower() == "grpo" or ": " in arm:  # Compare could not name this arm by itself.
        arm = f"this run: {arm}"
    run = folder.path.resolve()
    out = _path_word(run.with_name(f"{run.name}-vs-grpo"))
    baseline = shlex.quote(_script_word(_GRPO))
    flags = [*_flags(settings, shared), "--seeds", str(_SEEDS), "--out", out]
    return ["compare", baseline, arm, *flags]


def _changed(cls: type[Settings], settings: Settings) -> list[str]:
    """Name the fields of `cls` that need a flag, besides --env and --preset, to get their value."""
    values = vars(settings)
    of_fields = {field.name: field.default for field in fields(cls)}
    usual = of_fields | default_values(cls, settings.preset, {"env": settings.env})
    defaults = of_fields | default_values(cls, settings.preset, values)

    names = []
    for name in of_fields:
        # Such a flag may have chosen the very table in which its value is the default.
        chose_defaults = name in _CHOOSE_DEFAULTS and values[name] != usual[name]
        if chose_defaults or values[name] != defaults[name]:
            names.append(name)
    return [name for name in names if name not in ("env", "preset")]


def _flags(settings: Settings, names: list[str]) -> list[str]:
    words = []
    for name in names:
        value = redaction.safe_value(name, getattr(settings, name))
        if isinstance(value, list | tuple):
            words += [console.flag(name), *map(str, value)]
        elif isinstance(value, bool) or str(value).startswith("-"):
            words.append(console.option(name, value))
        else:  # argparse would take the one word "--env=my env.py:Env" for an arm.
            words += [console.flag(name), str(value)]
    return words


def _script_word(script: Path) -> str:
    """The lab finds one of our scripts by its short name, unless a user's file has that name."""
    script = script.resolve()
    if script.parent in (_PROJECT, _PROJECT / "recipes"):
        short_name = script.relative_to(_PROJECT).as_posix()
        if readability.is_ours(script) and not Path(short_name).exists():
            return short_name
    return _path_word(script)


def _path_word(path: Path) -> str:
    """Write a path briefly, and so that it cannot be taken for a flag or for a home folder."""
    path = path.absolute()
    if path.is_relative_to(Path.cwd()):
        path = path.relative_to(Path.cwd())
    word = path.as_posix()
    return f"./{word}" if word.startswith(("-", "~")) else word


def _lab_command(words: list[str]) -> str:
    """Write `python -m lab WORDS` with the Python that is running, on lines that fit."""
    python = Path(sys.executable)
    on_path = shutil.which(python.name)
    if on_path and Path(on_path).parent == python.parent:
        program = python.name
    else:  # `make run`, for one, uses a virtual environment without activating it.
        program = _path_word(python)
    parts = [shlex.join([program, "-m", "lab"])]
    for word in words:
        if parts[-1].startswith("--") and not word.startswith("--"):
            parts[-1] += f" {shlex.quote(word)}"  # A value stays on the line of its flag.
        else:
            parts.append(shlex.quote(word))

    importable = [".", *site.getsitepackages(), site.getusersitepackages()]
    if _PROJECT not in [Path(folder).resolve() for folder in importable]:
        parts.insert(0, f"PYTHONPATH={shlex.quote(str(_PROJECT))}")

    lines = [f"  {parts[0]}"]
    for part in parts[1:]:
        if len(f"{lines[-1]} {part} \\") <= console.WIDTH:
            lines[-1] += f" {part}"
        else:
            lines.append(f"    {part}")
    return " \\\n".join(lines)
