"""The command line of the commands that play a model without training it."""

import inspect
from collections.abc import Sequence
from dataclasses import fields, make_dataclass
from typing import Any

from agent_opd import redaction
from agent_opd.run import trained_settings
from agent_opd.settings import AnySettings, Settings

# `lab evaluate`, `lab play` and `lab teacher` all have these flags, after some of their own.
PLAYING_FLAGS = (
    "env",
    "preset",
    "model",
    "adapter",
    "data",
    "eval_split",
    "seed",
    "max_turns",
    "history",
    "max_prompt_tokens",
    "max_new_tokens",
    "stop_at_action",
    "plain_reasoning",
    "exact_actions",
    "strict_model",
    "device",
    "dtype",
    "rollout_batch",
    "env_seconds",
    "engine",
    "goals",
    "split_by",
    "retriever",
    "sandbox",
    "tool_seconds",
    "tool_megabytes",
)


def parse(cls: type[AnySettings], argv: Sequence[str]) -> AnySettings:
    """Read a command line. A trained model's settings are the defaults, except where the command
    has no such flag or declares a default of its own."""
    fixed = {field.name for field in fields(cls) if field.name not in cls.ONLY_FLAGS}
    fixed.update(inspect.get_annotations(cls))
    settings = trained_settings.parse(_with_environments_settings(cls, argv), argv, fixed)
    if "--exact-actions" in argv:  # A value that came from the model's training is not refused.
        settings.refuse_unused_flags()
    return settings


def _with_environments_settings(cls: type[AnySettings], argv: Sequence[str]) -> type[AnySettings]:
    """A user's environment may read settings of the script that trained the model. Return a
    class that has a field for each of those too."""
    names = trained_settings.read_by_environment(cls, argv)
    new_fields = [(name, Any, None) for name in names if not hasattr(cls, name)]
    if not new_fields:
        return cls
    extended = make_dataclass(cls.__name__, new_fields, bases=(cls,), frozen=True)
    extended.__doc__ = cls.__doc__
    extended.__module__ = cls.__module__  # tyro reads each flag's help from the class's source.
    return extended


def recorded_flags(settings: Settings) -> dict[str, Any]:
    """Return the value of each of the command's flags, without secrets."""
    values = {name: getattr(settings, name) for name in settings.ONLY_FLAGS}
    return redaction.without_secrets(values)
