"""Find the class that --env names, build the environment, and look up what methods know of it."""

import copy
import inspect
import logging
import pkgutil
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from types import ModuleType
from typing import Any, cast
from unittest import mock

from agent_opd import console, footprints, matchers
from agent_opd.errors import InputError
from agent_opd.rng import RngState
from agent_opd.rollout.user_env import build_user_env
from agent_opd.user_files import import_file, shipped_or_own
from agent_opd.worlds import ENV_VERSION
from envs import BUILT_IN, AlfWorld, Env

# An environment that lacks one of these members gets its family's rule, or else the generic one.
# ALFWorld's are None here, because they stand in the scripts, as the papers' worked example.
_FAMILY_RULES: dict[str, dict[str, Any]] = {
    "footprints": {"alfworld": None, **footprints.OTHER_ENVS},
    "match_state": {"alfworld": None, **matchers.OTHER_ENVS},
    "scripted_player": {},
}
_GENERIC_RULES: dict[str, Any] = {
    "footprints": footprints.word_footprints,
    "match_state": matchers.match_history,
    "scripted_player": None,
}

_CASES = ("paper", "laptop", "gpu", "generated", "tiny")  # the keys that default_settings may nest

_imported_classes: dict[tuple[Path, str], type[Env]] = {}  # users' classes, as last imported
_rng_after_import: dict[Path, RngState] = {}  # the RNG state that each user's file left behind


# 1. Build the environment.


def make_env(settings: Any, folder_name: str = "") -> Env:
    """Build the environment that the settings name. Task ids may depend on the name of the --data
    folder, so a stored run passes the name that it had at the start, as `folder_name`."""
    _show_what_the_data_readers_log()
    is_built_in = settings.env in BUILT_IN
    cls = env_class(settings.env) if is_built_in else _import_class(settings.env)

    family = family_of(settings.env)
    settings.require_flags_of(family)
    if family != "alfworld":
        settings.require("engine", settings.engine == "builtin", "builtin without --env alfworld")

    # An older run keeps its version of the rules, which __init__() must already see.
    with mock.patch.object(cls, "rules_version", settings.env_version):
        if is_built_in:
            env = cls.from_settings(settings, folder_name)
        else:
            env = _make_user_env(cls, settings, folder_name)
    if settings.env_version != ENV_VERSION:
        env.rules_version = settings.env_version
    env.exact_actions = settings.exact_actions
    if settings.paths == "searching":
        cast(AlfWorld, env).has_searching_paths = True
    return env


def _make_user_env(cls: type[Env], settings: Any, folder_name: str) -> Env:
    for member in _GENERIC_RULES:
        _require_static(cls, member)
    is_new_run = not (settings.resume or folder_name)

    build: Callable[[], Env] = partial(cls.from_settings, settings, folder_name)
    if _overrides_init_alone(cls):  # A parent's from_settings() does not know its arguments.
        arguments = {} if settings.data == "generated" else {"data": settings.data}
        build = partial(cls, **arguments)
        if is_new_run:
            where = f"on {cls.__name__}, which has its own __init__() and no from_settings()"
            # Such a class would ignore these flags. Only --paths reaches it, through make_env().
            ignored = [name for name in settings.FLAGS_OF_ONE_ENV if name != "paths"]
            settings.require_defaults(where, "engine", *ignored)

    path, _ = file_and_class(settings.env)
    return build_user_env(cls, build, copy.copy(_rng_after_import[path]), is_new_run)


def _overrides_init_alone(cls: type[Env]) -> bool:
    """Say whether the class's __init__() is defined further down than its from_settings()."""
    for ancestor in cls.__mro__:
        if "from_settings" in vars(ancestor):
            return False
        if "__init__" in vars(ancestor):
            return True
    return False


class _ConsoleHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        console.say(record.getMessage())


def _show_what_the_data_readers_log() -> None:
    """They tell which file went into which split."""
    logger = logging.getLogger("agent_opd.worlds")
    logger.handlers = [_ConsoleHandler()]
    logger.setLevel(logging.INFO)


# 2. Find its class.


def env_class(name: str) -> type[Env]:
    """Return the class that --env names. If its file is missing, return Env itself."""
    if name in BUILT_IN:
        return pkgutil.resolve_name(BUILT_IN[name])
    path, class_name = file_and_class(name)
    if (path, class_name) in _imported_classes:  # An edit must not reach a run that is under way.
        return _imported_classes[path, class_name]
    if not path.is_file():
        return Env
    return _import_class(name)


def family_of(name: str) -> str:
    """Return the built-in environment that the named one derives from, or else the name itself."""
    cls = env_class(name)
    for built_in in BUILT_IN:
        if issubclass(cls, env_class(built_in)):
            return built_in
    return name


def file_and_class(name: str) -> tuple[Path, str]:
    """Split a name such as staff.py:Staff."""
    file, _, class_name = name.rpartition(":")
    return shipped_or_own(file).resolve(), class_name


def _import_class(name: str) -> type[Env]:
    path, class_name = file_and_class(name)
    if not path.is_file():
        raise InputError(f"--env: there is no file {path}.")
    module = _import_module(path, path.stat().st_mtime_ns)

    cls = getattr(module, class_name, None)
    if not (isinstance(cls, type) and issubclass(cls, Env)):
        raise InputError(f"--env: {path} has no class {class_name} that derives from envs.Env.")
    for method in ("tasks", "reset", "step"):
        if getattr(cls, method) is getattr(Env, method):
            raise InputError(f"{class_name}.{method}() is missing. See docs/your-environment.md.")
    _imported_classes[path, class_name] = cls
    return cls


@cache
def _import_module(path: Path, modified_at: int) -> ModuleType:
    """Import a user's file, and again only after it was modified."""
    # Tasks that are drawn from a global generator must be the same for every seed and command.
    rng = RngState(0)
    _rng_after_import[path] = rng
    with rng.in_use(threads=1):
        return import_file(path)


# 3. Look up what the class brings with it.


def default_settings(name: str, known: set[str]) -> dict[str, dict[str, Any]]:
    """Sort an environment's default_settings by the case that each is for. Its plain entries come
    under "always". A class's entries override its parents'. `known` names the shared settings."""
    cls = env_class(name)
    by_case: dict[str, dict[str, Any]] = {case: {} for case in (*_CASES, "always")}
    for parent in reversed(cls.__mro__):
        for key, value in vars(parent).get("default_settings", {}).items():
            if key in _CASES:
                by_case[key].update(value)
            else:
                by_case["always"][key] = value
    for defaults in by_case.values():
        unknown = sorted(set(defaults) - known)
        if unknown:
            raise InputError(f"{cls.__name__}.default_settings: there is no setting {unknown[0]}.")
    return by_case


def env_member(name: str, member: str) -> Any:
    """Return the `footprints`, `match_state` or `scripted_player` that is in effect: the
    environment's own, its family's, or the generic one."""
    cls = env_class(name)
    _require_static(cls, member)
    if getattr(cls, member):
        return getattr(cls, member)
    return _FAMILY_RULES[member].get(family_of(name), _GENERIC_RULES[member])


def _require_static(cls: type[Env], member: str) -> None:
    """These members get no instance, because the lab also calls them on a run's logs."""
    if inspect.isfunction(inspect.getattr_static(cls, member)):
        raise InputError(f"{cls.__name__}.{member}() needs @staticmethod, and no self.")
