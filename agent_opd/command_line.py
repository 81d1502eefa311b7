"""Turn a command line into Settings, and print --help."""

import argparse
import sys
from collections.abc import Sequence
from dataclasses import fields, make_dataclass, replace
from typing import Any

import torch
import tyro

from agent_opd.console import flag
from agent_opd.redaction import masked
from agent_opd.settings import AnySettings, Settings, make_settings
from agent_opd.user_files import is_tiny

# --help shows these right after a script's own flags.
_MAIN_FLAGS = (
    "env",
    "preset",
    "model",
    "data",
    "updates",
    "learning_rate",
    "tasks_per_update",
    "group_size",
    "lora_rank",
    "seed",
    "out",
    "resume",
)
# The defaults of the other flags depend on these.
_CHOOSING_TEXTS = ("env", "preset", "model", "data", "adapter", "device", "out")
_CHOOSING_NUMBERS = ("lora_rank", "updates")


def parse_settings(cls: type[AnySettings], argv: Sequence[str] | None = None) -> AnySettings:
    """Read the command line twice: first the flags that choose the defaults, then all of them."""
    argv = list(sys.argv[1:] if argv is None else argv)
    wants_help = "-h" in argv or "--help" in argv
    chosen = _choosing_flags(cls, argv, wants_help)
    chosen.setdefault("preset", _preset_for_hardware(chosen))
    defaults = make_settings(cls, **chosen)
    if wants_help and not cls.ONLY_FLAGS:
        _exit_with_help(defaults)

    # tyro's error for a mistyped flag quotes its value. So we first parse with secrets masked.
    masked_argv = [masked(word) for word in argv]
    if masked_argv != argv:
        _read_flags(defaults, masked_argv)
    return _read_flags(defaults, argv)


def _read_flags(defaults: AnySettings, argv: list[str]) -> AnySettings:
    if not defaults.ONLY_FLAGS:
        return tyro.cli(type(defaults), default=defaults, args=argv)
    view = _view(defaults, defaults.ONLY_FLAGS)
    given = tyro.cli(type(view), default=view, args=argv, description=type(defaults).__doc__)
    return replace(defaults, **{name: getattr(given, name) for name in defaults.ONLY_FLAGS})


def _choosing_flags(cls: type[Settings], argv: list[str], wants_help: bool) -> dict[str, Any]:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    for name in {*_CHOOSING_TEXTS, *_CHOOSING_NUMBERS, *cls.BY_FLAG}:
        spellings = {flag(name), f"--{name}"}  # tyro also accepts --lora_rank.
        parser.add_argument(*spellings, dest=name, nargs="?")
    if not wants_help and ("--resume" in argv or "--requeue" in argv):
        parser.add_argument("--resume", action="store_true")
        parser.add_argument("--requeue", action="store_true")
        # A stored run never supplies these two, so make_settings() checks that they are given.
        parser.add_argument("--sandbox", nargs="?")
        parser.add_argument("--retriever", nargs="?")

    found, _other_words = parser.parse_known_args(argv)
    chosen = {name: value for name, value in vars(found).items() if value}
    for name in _CHOOSING_NUMBERS:
        text = chosen.pop(name, "")
        if text.isdecimal():  # If it is not a number, tyro will say so.
            chosen[name] = int(text)
    return chosen


def _preset_for_hardware(chosen: dict[str, Any]) -> str:
    if not torch.cuda.is_available() or chosen.get("device") == "cpu":
        return "laptop"
    if "model" in chosen and is_tiny(chosen["model"]):
        return "laptop"
    return "gpu"


def _exit_with_help(defaults: Settings) -> None:
    """Print the flags in three boxes: the script's own, the main shared ones, and the rest."""
    shared = [field.name for field in fields(Settings)]
    names_by_title = {
        "own": [field.name for field in fields(defaults) if field.name not in shared],
        "main": list(_MAIN_FLAGS),
        "further": [name for name in shared if name not in _MAIN_FLAGS],
    }
    # tyro draws one box for each dataclass that is nested in the one that it is given.
    boxes = {title: _view(defaults, names) for title, names in names_by_title.items()}
    page = make_dataclass("Help", [(title, type(box)) for title, box in boxes.items()])
    page.__doc__ = type(defaults).__doc__
    tyro.cli(page, default=page(**boxes), args=["--help"], config=(tyro.conf.OmitArgPrefixes,))


def _view(settings: Settings, names: Sequence[str]) -> Settings:
    """Return a copy of the settings in which tyro finds only the named fields."""
    cls = type(settings)
    attributes = {
        "__dataclass_fields__": {name: cls.__dataclass_fields__[name] for name in names},
        "__module__": cls.__module__,  # tyro reads each flag's help from the class's source.
        "__doc__": "",
        "__post_init__": lambda self: None,  # Only whole settings can be checked.
    }
    view: Settings = object.__new__(type(cls.__name__, (cls,), attributes))
    vars(view).update(vars(settings))
    return view
