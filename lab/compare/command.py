"""Train scripts or settings over several seeds, on equal terms, and compare them."""

import argparse
import re
from collections.abc import Sequence
from dataclasses import asdict

from agent_opd import console, outputs, runconfig
from agent_opd.console import flag
from agent_opd.settings import Settings, parse_settings
from agent_opd.worlds import InputError, user_path
from lab.compare import comparison, jobs
from lab.compare.jobs import Arm, Job
from lab.scripts import load_script, script_path, split_command

_HELP = """Train scripts or settings over several seeds, on equal terms, and compare them.

  python -m lab compare grpo.py my_rule.py "grpo.py --gigpo" --env alfworld --updates 3 --out runs/c

Flags that all scripts have, such as --env and --updates, apply to every arm. The same command
continues a comparison that was stopped."""

# A script's own default for one of these gives way to the shared one. An arm's flag still wins.
_EQUAL_TERMS = (
    *("model", "lora_rank", "max_turns", "history", "max_prompt_tokens", "max_new_tokens"),
    *("temperature", "minibatch_turns", "kl_coef", "entropy_coef", "learning_rate"),
    *("updates", "tasks_per_update", "group_size", "eval_temperature", "eval_every"),
)
_CHOOSE_TASKS = ("env", "data", "goals", "split_by", "eval_split", "eval_tasks")
_SET_PER_RUN = ("--seed", "--out", "--resume")
_MARK = "arms"  # the subfolder of runs, by which a comparison's folder is known


def compare(argv: Sequence[str]) -> None:
    options, shared_flags = _parse(argv)
    shared = parse_settings(Settings, shared_flags)
    arms = [_arm(text, shared_flags, shared) for text in options.arms]
    _check(arms)
    folder = user_path(options.out).resolve()
    if not (folder / _MARK).is_dir():
        outputs.require_new(folder)
    with outputs.failures_named(folder):
        folder.mkdir(parents=True, exist_ok=True)
    for name, beginning in comparison.BEGINNINGS.items():
        outputs.require_own(folder / name, beginning)

    console.say("\n".join(_differences(arms, [runconfig.recorded(arm.settings) for arm in arms])))
    seeds = range(options.seeds)
    runs = {
        arm.name: [Job(arm, n, folder / _MARK / _slug(arm.name) / f"seed{n}") for n in seeds]
        for arm in arms
    }
    by_seed = [job for of_seed in zip(*runs.values(), strict=True) for job in of_seed]
    paths = {name: [job.folder for job in of_arm] for name, of_arm in runs.items()}
    with outputs.locked(folder):
        (folder / _MARK).mkdir(exist_ok=True)
        jobs.finish(by_seed, options.jobs)
        stored = [runconfig.read_config(of_arm[0])["settings"] for of_arm in paths.values()]
        comparison.write(paths, _differences(arms, stored), folder)


def _parse(argv: Sequence[str]) -> tuple[argparse.Namespace, list[str]]:
    parser = argparse.ArgumentParser(
        "python -m lab compare",
        description=_HELP,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    arm = 'a script, or "[NAME:] SCRIPT FLAGS" in quotes; the first is the baseline'
    parser.add_argument("arms", nargs="+", metavar="ARM", help=arm)
    parser.add_argument("--out", required=True, help="the folder for the runs, table and plot")
    parser.add_argument("--seeds", type=int, default=3, help="seeds 0 to this - 1 (default: 3)")
    at_once = "runs at a time (default: one per GPU, or else per core)"
    parser.add_argument("--jobs", type=int, default=0, help=at_once)
    if argv and argv[0].startswith("-") and not {"-h", "--help"} & set(argv):
        raise InputError("name the scripts first, and the flags after them.")
    options, shared_flags = parser.parse_known_args(argv)
    if not 1 <= options.seeds <= 100 or options.jobs < 0:
        raise InputError("--seeds must be from 1 to 100, and --jobs not negative.")
    _refuse_per_run_flags(shared_flags)
    return options, shared_flags


def _arm(text: str, shared_flags: list[str], shared: Settings) -> Arm:
    named = re.fullmatch(r"(.+?):\s+(.+)", text)
    script, own_flags = split_command(named[2] if named else text)
    _refuse_per_run_flags(own_flags)
    path, cls = script_path(script), load_script(script).Settings
    defaults = asdict(parse_settings(cls, shared_flags + own_flags))
    own = {word.partition("=")[0].replace("_", "-") for word in own_flags}
    equalising = [
        f"{flag(name)}={getattr(shared, name)}"
        for name in _EQUAL_TERMS
        if defaults[name] != getattr(shared, name) and flag(name) not in own
    ]
    flags = shared_flags + equalising + own_flags
    name = named[1] if named else " ".join([path.stem, *own_flags])
    if equalising:
        console.say(f"For equal terms, {name} gives up its own defaults for {' '.join(equalising)}")
    typed = re.findall(r"--(?:no-)?([\w-]+)", " ".join(shared_flags + own_flags))
    return Arm(name, path, flags, parse_settings(cls, flags), {x.replace("-", "_") for x in typed})


def _refuse_per_run_flags(flags: list[str]) -> None:
    for word in flags:
        if word.partition("=")[0] in _SET_PER_RUN:
            raise InputError(f"compare sets each run's {word} itself. Leave it out.")


def _check(arms: list[Arm]) -> None:
    slugs = [_slug(arm.name) for arm in arms]
    for arm, slug in zip(arms, slugs, strict=True):
        arm.settings.require("updates", arm.settings.updates > 0, "above 0")
        if slugs.count(slug) > 1:
            raise InputError(
                f'two arms are called {arm.name}. Name one: "NAME: {arm.script.name}".'
            )
        for name in _CHOOSE_TASKS:
            if getattr(arm.settings, name) != getattr(arms[0].settings, name):
                raise InputError(f"the arms must play the same tasks, but differ in {flag(name)}.")


def _differences(arms: list[Arm], settings: list[dict]) -> list[str]:
    """Every setting in which the arms differ, including those that only some of them have."""
    values = [own | dict.fromkeys(["out", "resume", "device"]) for own in settings]
    if all(own == values[0] for own in values):
        return ["The arms have equal settings."]
    lines = ["The arms have equal settings, except:"]
    shared = asdict(Settings())
    for arm, own in zip(arms, values, strict=True):
        differing = [
            f"{name}={value}"
            for name, value in own.items()
            if any(other.get(name, ...) != value for other in values)
            and (name not in shared or arm is arms[0] or value != values[0][name])
        ]
        lines.append(f"  {arm.name} ({arm.script.name}): {', '.join(differing) or 'nothing'}")
    return lines


def _slug(name: str) -> str:
    return re.sub(r"[^\w.+]+", "-", name.lower()).strip("-.")[:100] or "arm"
