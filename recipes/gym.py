"""Any Gymnasium or GEM text environment, unchanged, as an Env. See docs/gym.md.

python -m recipes.gym gem:game:GuessTheNumber-v0-easy
python grpo.py --env recipes/gym.py:Gym --data "FrozenLake-v1(is_slippery=False)" --model MODEL
"""

import ast
import importlib
import random
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import numpy as np

from agent_opd.worlds import InputError
from envs import Env, Observation, Task

if __name__ == "gym":  # --env puts this folder on sys.path, and libraries look for OpenAI's gym
    raise ModuleNotFoundError("No module named 'gym'. Ours is recipes.gym.", name="gym")

_SEEDS = {"test": range(256), "validation": range(256, 512), "train": range(512, 10_000)}
_COLOURS = ["grey", "red", "green", "yellow", "blue", "magenta", "cyan", "white"]


class Gym(Env):
    data = ""  # a Gymnasium id, or "gem:" and a GEM id, perhaps with (keyword=arguments)
    goal = "Earn as much reward as you can."
    actions: Sequence[str] = ()  # the names of discrete actions, in order, or a text game's moves
    game: Any = None  # the wrapped environment, during an episode

    def __init__(self, data: str = "") -> None:
        self.data = data or self.data
        self._is_gem = self.data.startswith("gem:")
        self._id, self._options = _read(self.data.removeprefix("gem:"))

    def make(self, seed: int, **options: Any) -> Any:
        """An episode's own game. Override it to add wrappers, or options that follow the seed."""
        options = self._options | options
        try:
            make = importlib.import_module("gem" if self._is_gem else "gymnasium").make
            game = make(self._id, **options)
        except Exception as error:  # a missing package, an unknown id or a wrong keyword
            raise InputError(f"cannot make {self.data}: {error!r}. See docs/gym.md.") from error
        if self._is_gem or game.render_mode or "ansi" not in game.metadata.get("render_modes", ()):
            return game
        game.close()  # only a game that was made tells reliably how it can render
        return make(self._id, **options | {"render_mode": "ansi"})

    def text(self, observation: Any, info: dict[str, Any]) -> str:
        if isinstance(observation, str):  # GEM's games show their board in the suffix
            return f"{observation.rstrip()}\n{info.get('suffix', '')}".rstrip()
        if getattr(self.game, "render_mode", None) != "ansi":
            raise InputError(f"{self._id} gives neither text nor an ansi picture. Override text().")
        # Colours mark the player and the goal, so they become words: [red S].
        picture = self.game.render().replace("\x1b[0m", "]")
        picture = re.sub(r"\x1b\[[34]([0-7])[;\d]*m", lambda x: f"[{_COLOURS[int(x[1])]} ", picture)
        return "\n" + picture.strip("\n")

    def won(self, reward: float, terminated: bool, truncated: bool, info: dict[str, Any]) -> bool:
        # GEM sets both flags when time is up or a question is answered, and gives partial credit.
        return info.get("is_success", terminated and (reward >= 1 if truncated else reward > 0))

    def tasks(self, split: str) -> list[Task]:
        if split not in _SEEDS:
            raise InputError(f"--eval-split: these tasks have {', '.join(_SEEDS)}, not {split}.")
        return [Task(f"seed-{seed:04}", self.goal, digest=self.data) for seed in _SEEDS[split]]

    def reset(self, task: Task) -> Observation:
        seed = int(task.id.removeprefix("seed-"))
        self._dice = random.Random(seed).getstate(), np.random.RandomState(seed).get_state()
        with self._own_dice():
            self.game = self.make(seed)
        space: Any = getattr(self.game, "action_space", None)  # GEM has none
        kinds = [cls.__name__ for cls in type(space).__mro__]  # by name: it needs no gymnasium
        if space is not None and not {"Discrete", "Text"} & set(kinds):
            raise InputError(f"{self._id} needs Discrete or Text actions, but has {space}.")
        self._moves = range(space.start, space.start + space.n) if "Discrete" in kinds else ()
        self._names = tuple(self.actions or map(str, self._moves))
        if self._moves and len(self._names) != len(self._moves):
            raise InputError(f"actions must name all {len(self._moves)} actions of {self._id}.")
        with self._own_dice():
            observation, info = self.game.reset(seed=seed)
            self._now = self.text(observation, info)
        self._opening = observation.rstrip() if isinstance(observation, str) else ""
        return Observation(self._now, self._names, state={"opening": self._opening})

    def step(self, action: str) -> Observation:
        move: Any = action
        state: dict[str, Any] = {"opening": self._opening}
        if self._moves:
            if action not in self._names:
                return Observation(f"Nothing happens. {self._now}", self._names, state=state)
            move = self._moves[self._names.index(action)]
        elif self._is_gem and not re.search(r"\\boxed|<answer>|```", action):
            move = f"\\boxed{{{action}}}"
        with self._own_dice():
            observation, reward, terminated, truncated, info = self.game.step(move)
            self._now = self.text(observation, info)
        state |= {"terminated": bool(terminated), "truncated": bool(truncated)}
        won, done = bool(self.won(reward, terminated, truncated, info)), terminated or truncated
        return Observation(self._now, self._names, float(reward), won, bool(done), state=state)

    def close(self) -> None:
        if hasattr(self.game, "close"):  # most of GEM's have none
            self.game.close()
        self.game = None

    def describe(self, task: Task, history: Sequence[tuple[str, str]], now: Observation) -> str:
        """A text game tells its rules only once, so they stay when the history has moved on."""
        opening = now.state.get("opening", "")
        if opening not in (history[0][0] if history else now.text):
            task = replace(task, text=f"{task.text}\n{opening}")
        return super().describe(task, history, now)

    def parse(self, reply: str, prefill: str = "") -> tuple[str, bool]:
        """Free text keeps its capitals, which a game may check."""
        action, valid = super().parse(reply, prefill)
        block = re.search(r"<action>(.*?)</action>", reply, re.DOTALL)
        return block[1].strip() if block and not self.actions else action, valid

    @contextmanager
    def _own_dice(self) -> Iterator[None]:
        """GEM seeds and draws from the global generators, so each episode swaps in its own."""
        self._swap_dice()
        try:
            yield
        finally:
            self._swap_dice()

    def _swap_dice(self) -> None:
        (python, numpy), self._dice = self._dice, (random.getstate(), np.random.get_state())
        random.setstate(python)
        np.random.set_state(numpy)


def _read(data: str) -> tuple[str, dict[str, Any]]:
    name, bracket, rest = data.partition("(")
    with suppress(SyntaxError, ValueError):
        call = ast.parse(f"f({rest if bracket else ')'}", mode="eval").body
        if name and isinstance(call, ast.Call) and not call.args:
            return name.strip(), {str(x.arg): ast.literal_eval(x.value) for x in call.keywords}
    raise InputError(f"--data must be like FrozenLake-v1(is_slippery=False), not {data!r}.")


def _show(env: Gym) -> None:
    """One episode of random play, with the default --history and --max-turns."""
    task, history = random.choice(env.tasks("train")), list[tuple[str, str]]()
    now = env.reset(task)
    while not (now.won or now.done or len(history) == 15):
        action = random.choice(now.admissible or ["?"])
        with suppress(AttributeError, NotImplementedError):  # most of GEM's games can suggest one
            action = env.game.sample_random_action()
        print(env.describe(task, history[-2:], now), env.instruction, sep="\n")
        history.append((now.text, action))
        now = env.step(action)
        print(f">>> {action} (reward {now.reward:g})\n")
    print(now.text, "Won." if now.won else "Not won.", sep="\n")


if __name__ == "__main__":
    try:
        _show(Gym(" ".join(sys.argv[1:])))
    except InputError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
