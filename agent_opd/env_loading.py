"""Build the environment that the settings name. A user's own is checked against the interface."""

import copy
import hashlib
import importlib.machinery
import importlib.util
import inspect
import json
import logging
import math
import numbers
import pkgutil
import sys
import traceback
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np

from agent_opd import console
from agent_opd.worlds import InputError, user_path
from envs import BUILT_IN, Env, Observation, Reference, Task

if TYPE_CHECKING:
    from agent_opd.settings import Settings

_MAX_OBSERVATION = 100_000  # characters, with those of the admissible actions
_latest: dict[tuple[Path, str], type[Env]] = {}  # own classes, as last imported


class _Say(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        console.say(record.getMessage())


def make_env(settings: "Settings", folder_name: str = "") -> Env:
    """`folder_name` is the one that --data had when a run began, since tasks are named after it."""
    readers = logging.getLogger("agent_opd.worlds")
    readers.handlers = [_Say()]  # they tell which files went where
    readers.setLevel(logging.INFO)
    built_in = settings.env in BUILT_IN
    cls = env_class(settings.env) if built_in else _own_class(settings.env)
    family = family_of(settings.env)
    settings.require_flags_of(family)
    if family != "alfworld":
        settings.require("engine", settings.engine == "builtin", "builtin without --env alfworld")
    if built_in:
        return cls.from_settings(settings, folder_name)
    for member in ("footprints", "match_state", "scripted_player"):
        env_member(settings.env, member)
    # A parent's from_settings() does not know the arguments of a newer __init__().
    nearest = next(x for x in cls.__mro__ if {"__init__", "from_settings"} & set(vars(x)))
    build = partial(cls.from_settings, settings, folder_name)
    return Checked(cls, settings.data, build if "from_settings" in vars(nearest) else None)


def env_class(name: str) -> type[Env]:
    """The class that --env names. Without its file, Env itself, which holds the fallbacks."""
    if name in BUILT_IN:
        return pkgutil.resolve_name(BUILT_IN[name])
    if (place := file_and_class(name)) in _latest:  # an edit does not reach a run under way
        return _latest[place]
    return _own_class(name) if place[0].is_file() else Env


def family_of(name: str) -> str:
    """The built-in environment that the named one derives from. If none, the name itself."""
    return next((x for x in BUILT_IN if issubclass(env_class(name), env_class(x))), name)


def file_and_class(name: str) -> tuple[Path, str]:
    file, _, class_name = name.rpartition(":")
    return shipped_or_own(file).resolve(), class_name


def shipped_or_own(name: str, folder: str = "recipes") -> Path:
    """FOLDER/NAME also finds what an installed copy ships there."""
    path, shipped = user_path(name), Path(__file__).parent.parent / name
    return shipped if name.startswith(f"{folder}/") and not path.exists() else path


def _own_class(name: str) -> type[Env]:
    path, class_name = file_and_class(name)
    if not path.is_file():
        raise InputError(f"--env: there is no file {path}.")
    found = getattr(_import_once(path, path.stat().st_mtime_ns), class_name, None)
    if not (isinstance(found, type) and issubclass(found, Env)):
        raise InputError(f"--env: {path} has no class {class_name} that derives from envs.Env.")
    for method in ("tasks", "reset", "step"):
        if getattr(found, method) is getattr(Env, method):
            raise InputError(f"{class_name}.{method}() is missing. See docs/your-environment.md.")
    _latest[path, class_name] = found
    return found


@cache
def _import_once(path: Path, written: int) -> ModuleType:
    return import_file(path)


def env_member(name: str, member: str) -> Any:
    """An environment's `footprints`, `match_state` or `scripted_player`. They get no instance,
    since the lab also calls them on logged episodes."""
    cls = env_class(name)
    if inspect.isfunction(inspect.getattr_static(cls, member)):
        raise InputError(f"{cls.__name__}.{member}() needs @staticmethod, and no self.")
    return getattr(cls, member)


def import_file(path: Path) -> ModuleType:
    """Runs a user's file as a module of its own, which can import the modules beside it."""
    try:
        source = path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}.") from error
    unique = hashlib.sha256(bytes(path) + source).hexdigest()[:8]
    loader = importlib.machinery.SourceFileLoader(f"_own_{unique}", str(path))
    module = importlib.util.module_from_spec(importlib.machinery.ModuleSpec(loader.name, loader))
    module.__file__, sys.modules[loader.name] = str(path), module
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    try:  # from the source itself: a cached .pyc would land in a run folder, and can be stale
        exec(loader.source_to_code(source, str(path)), vars(module))
    except Exception as error:
        raise InputError(f"importing {path} {_raised(error, str(path))}.") from error
    return module


def _raised(error: Exception, file: str) -> str:
    lines = [at.lineno for at in traceback.extract_tb(error.__traceback__) if at.filename == file]
    line = f" in line {lines[-1]}" if lines else ""
    return f"raised {type(error).__name__}{line}: {error}"


class Checked(Env):
    """A user's environment. Whatever breaks the interface is reported with the method at fault."""

    def __init__(self, cls: type[Env], data: str, build: Callable[[], Env] | None = None) -> None:
        self._class, self._task_id = cls, ""
        self._tasks: dict[str, list[Task]] = {}
        build = build or partial(cls, **({} if data == "generated" else {"data": data}))
        self._env = self._guard("__init__", build)
        self.role, self.instruction = self._env.role, self._env.instruction
        self.threads = self._env.threads
        if not (_texts([self.role, self.instruction]) and isinstance(self.threads, int)):
            raise InputError(f"{cls.__name__}: role and instruction must be text, threads an int.")

    def __copy__(self) -> "Checked":
        twin = object.__new__(Checked)
        vars(twin).update(vars(self), _env=self._guard("__copy__", copy.copy, self._env))
        return twin

    def tasks(self, split: str) -> list[Task]:
        self._task_id = ""
        tasks = self._call("tasks", split)
        listed = isinstance(tasks, list | tuple) and all(isinstance(x, Task) for x in tasks)
        self._require("tasks", listed and tasks, f"return a list of Tasks for {split!r}", tasks)
        for task in tasks:
            fields = [task.id, task.text, task.type, task.digest]
            self._require("tasks", _texts(fields), "give each Task text in every field", task)
        splits = self._tasks | {split: sorted(tasks, key=lambda task: task.id)}
        ((name, count),) = Counter(t.id for ts in splits.values() for t in ts).most_common(1)
        self._require("tasks", count == 1, "never repeat an id, in one split or in two", name)
        self._tasks = splits  # only now: a caller may go on without a split that was refused
        self._check_independence(tasks[0], tasks[-1])
        return self._tasks[split]

    def reset(self, task: Task) -> Observation:
        self._task_id = task.id
        return self._observe("reset", task)

    def step(self, action: str) -> Observation:
        spelt = (each for each in self._admissible if each.lower() == action)  # parse() lower-cases
        return self._observe("step", action if action in self._admissible else next(spelt, action))

    def close(self) -> None:
        self._call("close")

    def reference_path(self, task: Task) -> list[str] | None:
        self._task_id = task.id
        path = self._call("reference_path", task)
        self._require("reference_path", _texts(path or []), "return a list of texts", path)
        return list(path) if path else None

    def reference(self, task: Task) -> Reference | None:
        parents = (env_class(name).reference for name in BUILT_IN)
        if self._class.reference in set(parents) - {Env.reference}:  # its matcher needs that form
            return self._call("reference", task)
        found = super().reference(task)
        ends = [seen.won or seen.done for seen in found.observations] if found else []
        wins = found is None or (found.observations[-1].won and not any(ends[:-1]))
        self._require("reference_path", wins, "win with its last action", found and found.actions)
        return found

    def skills(self, task: Task) -> str:
        return self._text("skills", task)

    def describe(self, task: Task, history: Sequence[tuple[str, str]], now: Observation) -> str:
        return self._text("describe", task, history, now)

    def parse(self, reply: str, prefill: str = "") -> tuple[str, bool]:
        parsed = self._call("parse", reply, prefill)
        is_pair = isinstance(parsed, tuple) and len(parsed) == 2 and isinstance(parsed[0], str)
        self._require("parse", is_pair, "return the action and whether it is valid", parsed)
        return parsed[0], bool(parsed[1])

    def _text(self, method: str, task: Task, *more: Any) -> str:
        self._task_id = task.id
        text = self._call(method, task, *more)
        self._require(method, isinstance(text, str), "return text", text)
        return text

    def _observe(self, method: str, argument: Any) -> Observation:
        seen = self._call(method, argument)
        self._require(method, isinstance(seen, Observation), "return an Observation", seen)
        self._require(method, isinstance(seen.text, str), "give its Observation text", seen.text)
        self._require(method, _texts(seen.admissible), "list admissible texts", seen.admissible)
        size = len(seen.text) + sum(map(len, seen.admissible))
        rule = f"keep an observation and its actions within {_MAX_OBSERVATION:,} characters"
        self._require(method, size <= _MAX_OBSERVATION, rule, size)
        for number in _plain([seen.reward, 0 if seen.score is None else seen.score]):
            finite = isinstance(number, numbers.Real) and math.isfinite(number)
            self._require(method, finite, "give a finite number as reward or score", number)
        self._admissible = tuple(seen.admissible)
        return replace(  # plain values, since episodes are logged as JSON
            seen,
            text=seen.text.encode(errors="replace").decode(),  # half a surrogate pair becomes "?"
            admissible=self._admissible,
            reward=float(seen.reward),
            won=bool(seen.won),
            done=bool(seen.done),
            score=None if seen.score is None else float(seen.score),
            state=json.loads(self._guard(method, lambda: json.dumps(_plain(seen.state)))),
        )

    def _check_independence(self, task: Task, other: Task) -> None:
        """Episodes are played side by side on shallow copies, so one must not disturb another."""
        worlds = alone, disturbed, neighbour = [copy.copy(self) for _ in range(3)]
        try:
            first = alone.reset(task)
            action = (self.reference_path(task) or first.admissible or [""])[0]
            expected = [first, alone.step(action)]
            seen = [disturbed.reset(task)]
            neighbour.reset(other)
            neighbour.step(action)
            seen.append(disturbed.step(action))
        finally:
            for world in worlds:
                world.close()
        if seen != expected:
            raise InputError(
                f"{self._class.__name__}.reset() and step() gave different observations for the "
                f"task {task.id} and the same actions. Seed any randomness from the task, and let "
                "reset() create new lists and dictionaries, since episodes share the old ones."
            )

    def _call(self, method: str, *arguments: Any) -> Any:
        return self._guard(method, getattr(self._env, method), *arguments)

    def _guard(self, method: str, function: Callable, *arguments: Any, **named: Any) -> Any:
        try:
            return function(*arguments, **named)
        except InputError:  # it already names its cause
            raise
        except Exception as error:
            raise self._fault(method, _raised(error, inspect.getfile(self._class))) from error

    def _require(self, method: str, holds: Any, rule: str, value: Any) -> None:
        if not holds:
            raise self._fault(method, f"must {rule}, but gave {repr(value)[:80]}")

    def _fault(self, method: str, what: str) -> InputError:
        task = f" (task {self._task_id})" if self._task_id else ""
        return InputError(f"{self._class.__name__}.{method}() {what}{task}.")


def _plain(value: Any) -> Any:
    """With Python's own numbers and lists in place of numpy's."""
    if isinstance(value, dict):
        return {_plain(key): _plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value


def _texts(values: Any) -> bool:
    return isinstance(values, list | tuple) and all(isinstance(value, str) for value in values)
