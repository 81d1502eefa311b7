"""The text interface between an agent and a world, and ALFWorld behind it."""

import re
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from worlds import InputError, user_path
from worlds.alfworld import download, games, generator, official, solver
from worlds.alfworld.skills import skill_text
from worlds.alfworld.twin import Twin


@dataclass(frozen=True)
class Task:
    id: str  # unique, and the same in every run
    text: str  # what the agent is asked to do
    type: str = "all"  # evaluation reports success per type
    digest: str = ""  # of whatever else defines the task, so that changed data is noticed


@dataclass(frozen=True)
class Observation:
    text: str
    admissible: tuple[str, ...] = ()  # the actions on offer, if the world lists them
    reward: float = 0.0  # for the action that led here
    won: bool = False
    done: bool = False  # the world ended the episode; the turn limit is the rollout's business


class Env:
    """Write `tasks`, `reset` and `step`; the rest is optional.

    Each episode is played on its own shallow copy of the Env, so `reset` must bind new state to
    `self`. The same task and actions must always give the same observations.
    """

    role = "You solve a task by acting through text, one action per turn."
    instruction = "Reason inside <think></think>, then write one action inside <action></action>."

    def tasks(self, split: str) -> list[Task]:
        """All tasks of a split, in a fixed order."""
        raise NotImplementedError

    def reset(self, task: Task) -> Observation:
        raise NotImplementedError

    def step(self, action: str) -> Observation:
        raise NotImplementedError

    def close(self) -> None:
        """Called when an episode is over, however it ended."""

    def reference_path(self, task: Task) -> list[str] | None:
        """Actions that win the task. For teachers only."""
        return None

    def skills(self, task: Task) -> str:
        """Advice for the task's type, under a line that marks it as privileged. For teachers."""
        return ""

    def describe(self, task: Task, history: Sequence[tuple[str, str]], now: Observation) -> str:
        """The prompt, up to the instruction. `history` holds (observation, action) pairs."""
        lines = [self.role, f"Task: {task.text}"]
        for observation, action in history:
            lines += [f"You saw: {observation}", f"You did: {action}"]
        lines.append(f"Now: {now.text}")
        if now.admissible:
            lines += ["Possible actions:", *(f"- {action}" for action in now.admissible)]
        return "\n".join(lines)

    def parse(self, reply: str, prefill: str = "") -> tuple[str, bool]:
        """The action to play, and whether the reply is well formed; if not, it is still played.

        `prefill` is what the chat template wrote before the reply. With thinking off, Qwen3's
        holds an empty think block, and the reply then needs none of its own.
        """
        block = re.search(r"<action>(.*?)</action>", reply.lower(), re.DOTALL)
        has_thought = all(tag in prefill + reply for tag in ("<think>", "</think>"))
        has_chinese = re.search("[\u4e00-\u9fff]", reply)  # the papers penalise it too
        action = block[1] if block else reply.lower()[-30:]
        return action.strip(), bool(block) and has_thought and not has_chinese

    def map(self, function: Callable[..., Observation], *columns: Iterable) -> list[Observation]:
        """Reset or step many episodes. Override it if they can run side by side."""
        return list(map(function, *columns))


class AlfWorld(Env):
    """Household tasks. `data` is "generated", "official" or a folder that holds json_2.1.1."""

    role = "You do a household task by acting through text, one action per turn."

    def __init__(self, data: str = "generated", engine: str = "builtin") -> None:
        self._pool = official.Pool() if engine == "official" else None
        self._folder: Path | None = None
        if data != "generated":
            official_data = data == "official"
            self._folder = download.official_folder() if official_data else user_path(data)
        self._games: dict[str, games.Game] = {}
        self._engine: Twin | official.Official | None = None

    def tasks(self, split: str) -> list[Task]:
        splits = games.SPLITS if self._folder else tuple(generator.SPLIT_SIZES)
        if split not in splits:
            raise InputError(f"--eval-split: these games have {', '.join(splits)}, not {split}.")
        folder = self._folder
        found = games.read_split(folder, split) if folder else generator.generate_split(split)
        self._games.update({game.id: game for game in found})
        return [Task(game.id, game.sentence, game.task_type, game.digest) for game in found]

    def reset(self, task: Task) -> Observation:
        self.close()
        game = self._games[task.id]
        self._engine = official.Official(game, self._pool) if self._pool else Twin(game)
        _welcome, room, _task = self._engine.text.split("\n\n", 2)
        return self._observe(room)

    def step(self, action: str) -> Observation:
        assert self._engine, "step() needs a reset() first"
        self._engine.step(action)
        return self._observe(self._engine.text)

    def close(self) -> None:
        if self._engine:
            self._engine.close()
            self._engine = None

    def reference_path(self, task: Task) -> list[str] | None:
        return solver.reference_path(self._games[task.id])

    def skills(self, task: Task) -> str:
        return skill_text(task.type)

    def map(self, function: Callable[..., Observation], *columns: Iterable) -> list[Observation]:
        if self._pool is None:
            return super().map(function, *columns)
        with ThreadPoolExecutor(self._pool.size) as threads:  # they only wait for the workers
            return list(threads.map(function, *columns))

    def _observe(self, text: str) -> Observation:
        assert self._engine
        admissible = tuple(action for action in self._engine.admissible if action != "help")
        won = self._engine.won
        return Observation(text, admissible, reward=10.0 if won else 0.0, won=won, done=won)


def make_env(name: str, data: str, engine: str) -> Env:
    if name == "alfworld":
        return AlfWorld(data, engine)
    raise InputError(f"--env must be alfworld, not {name}.")
