"""Play one task by typing, or watch a model play it, and see each rule's credit for the turns."""

import io
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar

import torch

import common
from agent_opd.console import say
from agent_opd.env_loading import make_env
from agent_opd.errors import InputError
from agent_opd.experiment import reseed
from agent_opd.model import loading
from agent_opd.model.chat import Prompt
from agent_opd.rollout.env_pool import EnvPool
from agent_opd.run.credit_tools import frozen_policy
from agent_opd.settings import Settings
from common import Episode, Policy, Turn
from envs import Env, Observation, Task
from lab import play_credit, play_settings
from lab.hints import note_hints
from lab.opinions import WARM_BATCHES, opinions
from lab.warmstart.lessons import reply_for, thought_in

_HOW_TO_PLAY = "Type an action. /student and /teachers show prompts, and /end ends the episode."


@dataclass(frozen=True)
class Play(Settings):
    """Play one task by typing actions, or watch a --model play it."""

    task: str = "1"  # a task of --eval-split, by its id or its number from 1
    by_hand: bool = False  # type the actions even with --model, which plays the rest of the group
    prompts: bool = False  # show the student's and the teachers' prompts at every turn
    warm_batches: int = WARM_BATCHES  # batches of other tasks that UniOPSD sees first

    TRAINS: ClassVar[bool] = False
    ONLY_FLAGS: ClassVar[tuple[str, ...]] = (
        "task",
        "by_hand",
        "prompts",
        "warm_batches",
        "group_size",
        "temperature",
        "paths",
        *play_settings.PLAYING_FLAGS,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_within(0, 100, "warm_batches")


def parse(argv: Sequence[str]) -> Play:
    has_model = any(word == "--model" or word.startswith("--model=") for word in argv)
    if not has_model:  # The tiny model plays the rest of the group, so nothing is downloaded.
        argv = ["--preset", "laptop", "--by-hand", *argv]
    return play_settings.parse(Play, argv)


def play(settings: Play) -> None:
    game = _Game(settings)
    model = settings.model if game.policy else "none"
    say(f"model {model}, env {settings.env}, data {settings.data}, task {game.task.id}")
    say(f"Task: {game.task.text}")

    episode = game.type_episode() if settings.by_hand else game.watch_episode()
    if not episode.turns:
        say("No turn was played, so there is no credit to show.")
        return
    verdict = "won" if episode.won else "not won"
    say(f"The episode is {verdict} after turn {len(episode.turns)}. Reward: {episode.reward:g}.")
    game.show_credit(episode)


class _Game:
    def __init__(self, settings: Play) -> None:
        self.settings = settings
        self.env = make_env(settings)
        self.task = _chosen_task(self.env.tasks(settings.eval_split), settings)
        self.policy = _load_policy(settings)
        self.rules = play_credit.rules_for(self.policy.settings if self.policy else settings)

    @cached_property
    def group(self) -> list[Episode]:
        """The model's episodes of the task. A typed episode takes the place of the first."""
        if not self.policy:
            return []
        reseed(self.settings, "play")
        return common.roll_out(self.policy, self.env, [self.task], self.policy.settings)

    def watch_episode(self) -> Episode:
        episode = self.group[0]
        _show_observation(episode.turns[0].observation)
        for number, turn in enumerate(episode.turns, 1):
            if self.settings.prompts:
                self._show_student(turn)
                self._show_teachers(turn, episode)
            say(f"turn {number}> {turn.reply}")
            _show_outcome(turn)
        return episode

    def type_episode(self) -> Episode:
        say(_HOW_TO_PLAY)
        with EnvPool(self.env, self.settings.env_seconds) as pool:
            reference, skills = pool.reference_and_skills(self.task)
            episode = Episode(self.task, group=0, reference=reference, skills=skills)
            now = pool.reset({episode: self.task})[0]
            if not now.admissible:
                say(f"A model is told: {self.env.instruction}")
            _show_observation(now)

            while not episode.is_over(self.settings.max_turns):
                turn = self._blank_turn(pool[episode], episode, now)
                typed = self._ask_for_action(turn, episode)
                if typed == "/end":
                    break
                self._write_reply(turn, typed, pool[episode])
                turn.outcome = pool.step([episode], [turn.action])[0]
                episode.turns.append(turn)
                _show_outcome(turn)
                now = turn.outcome
        return episode

    def _blank_turn(self, env: Env, episode: Episode, now: Observation) -> Turn:
        """Return the next turn with a placeholder for its reply, so that the rules can already
        say what they would tell their teachers."""
        if self.policy:
            prompt = common.student_prompt(self.policy, env, episode, now)
        else:
            recent_turns = common.last(episode.turns, self.settings.history)
            history = [(turn.observation.text, turn.action) for turn in recent_turns]
            prompt = Prompt(env.describe(self.task, history, now), env.instruction, ids=[])
        return Turn(
            observation=now,
            prompt=prompt,
            reply_ids=[0],
            reply="",
            action="",
            valid=True,
            outcome=Observation(""),
            logprobs=torch.zeros(1),
        )

    def _ask_for_action(self, turn: Turn, episode: Episode) -> str:
        """Show prompts on request, until an action or /end is typed. Return that."""
        episode_so_far = replace(episode, turns=[*episode.turns, turn])
        if self.settings.prompts:
            self._show_student(turn)
            self._show_teachers(turn, episode_so_far)
        while True:
            line = _read_line(f"turn {len(episode_so_far.turns)}> ")
            if line == "/student":
                self._show_student(turn)
            elif line == "/teachers":
                self._show_teachers(turn, episode_so_far)
            elif line == "/help":
                say(_HOW_TO_PLAY)
            elif line:
                return line

    def _write_reply(self, turn: Turn, typed: str, env: Env) -> None:
        """Fill in the turn's reply as if a model had written it."""
        if not self.policy:
            turn.reply = _as_reply(typed, env, thought="", prefill="")
            turn.action, turn.valid = env.parse(turn.reply)
            return

        # The reply borrows the model's own thought. After an empty one, the log-probabilities of
        # a model that always thinks would be noise.
        chat = self.policy.chat
        likeliest_reply = self.policy.sample([turn.prompt], temperature=0)[0]
        thought = thought_in(chat.decode(likeliest_reply))
        turn.reply = _as_reply(typed, env, thought, chat.prefill)
        turn.action, turn.valid = env.parse(turn.reply, chat.prefill)

        # A typed "<|im_end|>" must not become the end token.
        text = chat.strip_control_tokens(turn.reply, turn.prompt.instruction)
        turn.reply_ids = chat.encode(text) + [chat.end_id]
        turn.logprobs = self.policy.score([turn])[0]
        turn.start_logprobs = turn.logprobs

    def _show_student(self, turn: Turn) -> None:
        say(f"--- The student's prompt\n{self._prompt_text(turn)}\n---")

    def _show_teachers(self, turn: Turn, episode: Episode) -> None:
        batch = [episode, *self.group[1:]]
        for name, rule in self.rules.items():
            hints, _credits, _state = note_hints(rule, batch, {})
            if turn in hints:
                prompt = self._prompt_text(turn, hints[turn].text, hints[turn].inside)
                say(f"--- {name}'s teacher's prompt\n{prompt}")
            elif name != "GRPO":  # GRPO has no teacher.
                say(f"--- {name} gives its teacher no privileged text on this turn.")
        say("---")

    def _prompt_text(self, turn: Turn, privileged: str = "", inside: bool = False) -> str:
        if self.policy:
            prompt = self.policy.tell(turn, privileged, inside).prompt
            return self.policy.chat.tokenizer.decode(prompt.ids)
        parts = [turn.prompt.situation, turn.prompt.instruction]  # There is no chat template.
        if privileged:
            parts.insert(1 if inside else 0, privileged)
        return "\n".join(parts)

    def show_credit(self, episode: Episode) -> None:
        batch = [episode, *self.group[1:]]
        if self.policy:
            rewards = ", ".join(f"{other.reward:g}" for other in batch[1:])
            say(f"The model played the rest of the group, for rewards of {rewards}.")
            say("Computing each rule's credit...")
            credits = opinions(self.rules, batch, self.policy, self.env, self.settings.warm_batches)
            footer = "`python -m lab report RUN` shows much more of each rule, on a run's episodes."
        else:
            credits = play_credit.without_model(self.rules, batch)
            footer = (
                "The other rules need a model. With --model M --by-hand, one plays the rest of the "
                "group and\nscores your replies. To make a tiny one: "
                f"python -m lab warmstart --env {self.settings.env} --out M"
            )
        say(f"\n{play_credit.table(episode, credits)}\n\n{footer}")


def _chosen_task(tasks: list[Task], settings: Play) -> Task:
    by_name = {str(number): task for number, task in enumerate(tasks, 1)}
    by_name.update({task.id: task for task in tasks})
    rule = f"a number from 1 to {len(tasks)}, or an id such as {tasks[0].id!r}"
    settings.require("task", settings.task in by_name, rule)
    return by_name[settings.task]


def _load_policy(settings: Play) -> Policy | None:
    """Return None for an environment that no tiny model knows. It can still be played by hand."""
    device = loading.choose_device(settings.device)
    if settings.by_hand and settings.model == "tiny":
        try:
            loading.locate(settings)
        except InputError:
            return None
    return frozen_policy(settings, device)


def _as_reply(typed: str, env: Env, thought: str, prefill: str) -> str:
    """Wrap a typed action in a well-formed reply."""
    with suppress(InputError):
        return reply_for(env, typed, thought, prefill)
    with suppress(InputError):  # The model's thought may have been badly formed.
        return reply_for(env, typed, "", prefill)
    return typed  # It is no bare action, so it is taken as a whole reply.


def _read_line(question: str) -> str:
    """Read a line, whatever its encoding. The end of the input counts as /end."""
    if isinstance(sys.stdin, io.TextIOWrapper) and sys.stdin.errors != "replace":
        sys.stdin.reconfigure(errors="replace")
    try:
        line = input(question)
    except EOFError:
        say("")
        return "/end"
    if not sys.stdin.isatty():  # No terminal has echoed the line.
        say(line)
    return line.removeprefix("\ufeff").strip()  # A file from Windows may begin with that mark.


def _show_observation(observation: Observation) -> None:
    say(f"\n{observation.text or '(an empty observation)'}")
    is_over = observation.won or observation.done
    if observation.admissible and not is_over:
        say(f"Admissible: {' | '.join(observation.admissible)}")


def _show_outcome(turn: Turn) -> None:
    if not turn.valid:
        say(f"That reply is badly formed, and was played as {turn.action!r}.")
    _show_observation(turn.outcome)
    if turn.outcome.reward:
        say(f"Reward: {turn.outcome.reward:g}")
