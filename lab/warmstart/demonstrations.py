"""Turns for a tiny model to imitate: a scripted player's, half of them with privileged text.

The player does better with its own task's text, and ignores another task's. A model that imitates
this has to read privileged text, and so can serve as its own teacher.
"""

import random
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache

import smrc_sd
import uniopsd
from agent_opd.env_loading import make_env
from agent_opd.settings import Settings
from agent_opd.worlds import InputError
from agent_opd.worlds.python.worker import run_cell
from envs import Env, Observation, PythonTool, Task
from lab.privileged import KINDS
from lab.warmstart import alfworld_player, players
from lab.warmstart.players import Knowledge, Play

RANDOM_ACTIONS = 0.15  # played, never shown as the answer: the model also sees states after slips
_LONGEST_PEER = 500
PLAYERS = {
    "alfworld": (alfworld_player.decide, alfworld_player.VARYING),
    "webshop": (players.shop, players.WEBSHOP_VARYING),
    "searchqa": (players.look_up, players.SEARCHQA_VARYING),
    "python": (players.calculate, players.PYTHON_VARYING),
}


@dataclass
class Example:
    task: Task
    history: list[tuple[str, str]]  # (observation, action)
    now: Observation
    privileged: str
    inside: bool  # where the privileged text goes; see Chat.with_privileged
    reply: str


class _OwnCode(PythonTool):
    """The player's cells are our own arithmetic, so they need no child process."""

    def step(self, action: str) -> Observation:
        tag, code = self._read(action)
        return Observation(run_cell(code, {})) if tag == "python" else super().step(action)


class Demonstrator:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.env: Env = _OwnCode() if settings.env == "python" else make_env(settings)
        self._decide, self.varying = PLAYERS.get(settings.env, (players.follow_path, ""))
        self._match = smrc_sd.matcher_for(settings.env)
        self._reference = cache(self.env.reference)

    def examples(self, rng: random.Random) -> Iterator[Example]:
        """Turns of noisy play on training tasks, for ever, each with the player's reply."""
        tasks = [task for task in self.env.tasks("train") if self.env.reference_path(task)]
        if len(tasks) < 2:
            raise InputError("a warm start needs reference_path() to solve two training tasks.")
        while True:
            task, other = rng.sample(tasks, 2)
            peers = {each: self.peer(each, rng) for each in (task, other)}
            playing: Knowledge = rng.choice(["nothing", "nothing", "procedure", "solution"])
            play = self.start(task)
            while not self.is_over(play):
                yield self._example(play, peers, other, rng)
                _, action = self._decide(play, playing, rng)
                if play.seen[-1].admissible and rng.random() < RANDOM_ACTIONS:
                    action = rng.choice(play.seen[-1].admissible)
                play.step(action)
            self.env.close()

    def _example(
        self, play: Play, peers: dict[Task, list[str]], other: Task, rng: random.Random
    ) -> Example:
        kind = rng.choice(KINDS) if rng.random() < 0.5 else ""
        about = other if rng.random() < 0.3 else play.task
        context = rng.choice(["full", "full", "plain", "no_state", "no_candidate"])
        text, candidates = self.privileged(kind, about, peers[about], play, context)
        knows: Knowledge = "nothing"
        if kind == "skills" and about.type == play.task.type:
            knows = "procedure"
        elif kind in ("path", "peer") and about == play.task:
            knows = "solution"
        thought, action = self._decide(play, knows, rng)
        action = candidates[0] if candidates and about == play.task else action
        reply = self._reply(thought, action)
        return Example(play.task, self.history(play), play.seen[-1], text, kind == "path", reply)

    def privileged(
        self, kind: str, about: Task, peer: list[str], play: Play, context: str = "full"
    ) -> tuple[str, list[str]]:
        """Text of this kind, as the methods write it, and a matching path's next actions."""
        if kind == "path" and (reference := self._reference(about)):
            match = self._match(reference, play.seen, play.actions)
            return smrc_sd.teacher_block(reference, match, context), match.candidates
        if kind == "peer":
            return uniopsd.hindsight_context(peer), []
        return (self.env.skills(about) if kind == "skills" else ""), []

    def peer(self, task: Task, rng: random.Random) -> list[str]:
        """The actions of a winning student, who may have had to search."""
        play = self.start(task)
        while not play.seen[-1].won and len(play.actions) < _LONGEST_PEER:
            play.step(self._decide(play, "procedure", rng)[1])
        self.env.close()
        return play.actions if play.seen[-1].won else play.reference.actions

    def start(self, task: Task, env: Env | None = None) -> Play:
        env, reference = env or self.env, self._reference(task)
        assert reference
        return Play(env, task, reference, [env.reset(task)], [])

    def is_over(self, play: Play) -> bool:
        now = play.seen[-1]
        return now.won or now.done or len(play.actions) >= self.settings.max_turns

    def history(self, play: Play) -> list[tuple[str, str]]:
        pairs = [(seen.text, did) for seen, did in zip(play.seen, play.actions, strict=False)]
        return pairs[-self.settings.history :]

    def _reply(self, thought: str, action: str) -> str:
        """In the first of three forms that the environment reads as this action."""
        thinking = f"<think> {thought}</think>"
        for reply in (thinking + action, f"{thinking}<action>{action}</action>", action):
            parsed, valid = self.env.parse(reply)
            if valid and parsed.lower() == action.lower():
                return reply
        raise InputError(
            f"a warm start needs parse() to accept {action!r}, either bare or in <action> tags."
        )
