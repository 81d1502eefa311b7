"""The episodes on which `lab teacher` tests a hint. We write them, so no model has to play.

Each task gets a group of wins and losses, so that any kind of rule has turns to speak on:

    the reference path                                             won
    the path with a slip, and a way back from it                   won
    the start of the path, and then that slip                      lost
    a search of several slips, the path, and a wrong last action   lost

A *slip* is an action that is nowhere on the path. The right action is the path's next one or, after
a slip, the next one of a way back that we have played and seen to win. The wrong action is a slip.
If it can, it repeats one that the prompt no longer shows, such as going back to a place that was
searched in vain. A hint can then prove its use without knowing where anything is hidden.
"""

import math
import random
import re
from collections import defaultdict
from collections.abc import Container, Sequence
from dataclasses import dataclass, field, replace

import torch
from tqdm import tqdm

import common
import smrc_sd
from agent_opd.env_loading import env_member
from agent_opd.errors import InputError
from agent_opd.experiment import evaluation_subset
from agent_opd.rollout.env_pool import EnvPool
from agent_opd.run.task_order import in_drawn_order
from agent_opd.user_files import is_tiny
from common import Episode, Policy, Turn
from envs import Env, Task
from lab.hints import Hint
from lab.privileged import Privileged
from lab.warmstart.lessons import reply_for

_SEARCH_SLIPS = 5  # With a history of 2 turns, the last two can repeat a forgotten one.


@dataclass
class Choice:
    """A turn's prompt with two replies, which differ only in their action."""

    task: Task
    right: Turn
    wrong: Turn
    matched: bool  # whether SMRC-SD's matcher finds the turn's state on the reference path
    chances: dict[Hint, float] = field(default_factory=dict)  # of the right reply, once scored


class Trial:
    """Holds the `batch` of written episodes, and the `choices` at those turns that offer one."""

    def __init__(self, env: Env, policy: Policy, task_count: int) -> None:
        self.env = env
        self._policy = policy
        self._settings = settings = policy.settings
        self._rng = random.Random(settings.seed)
        self._player = None
        if is_tiny(settings.model):  # Only a tiny model was taught the scripted player's thoughts.
            self._player = env_member(settings.env, "scripted_player")

        self.split, tasks = _draw_tasks(env, settings.eval_split, task_count)
        self._privileged = Privileged(env, settings.env, tasks)
        self.batch: list[Episode] = []
        self.choices: dict[Turn, Choice] = {}
        for task in tqdm(tasks, desc="writing episodes", leave=False, disable=None):
            self._add_group(task)

        group_count = len({episode.group for episode in self.batch})
        if group_count < 2:
            raise InputError(
                f"only {group_count} of {len(tasks)} tasks have a reference path that wins. "
                "Raise --tasks, or give the environment a reference_path()."
            )
        self._add_logprobs()

    def _add_group(self, task: Task) -> None:
        pool = EnvPool(self.env, self._settings.env_seconds)
        reference, skills = pool.reference_and_skills(task)
        if not reference:
            return
        group = self.batch[-1].group + 1 if self.batch else 0
        start = Episode(task, group, reference=reference, skills=skills)
        on_path = self._play(start, reference.actions)
        if not on_path.won:
            return
        self._add(on_path, slips={})

        position = self._rng.randrange(len(on_path.turns))
        early_loss, slips = self._slip(on_path, position)
        self._add(early_loss, slips)
        detour = self._way_back(early_loss, on_path, position)
        if detour:
            self._add(detour, slips)

        search, slips = self._search(on_path)
        late_loss, last_slip = self._slip(search, len(search.turns) - 1)
        self._add(late_loss, slips | last_slip)

    def _search(self, on_path: Episode) -> tuple[Episode, dict[int, str]]:
        """Return a win that begins with as many slips as it can afford, and those slips."""
        win = on_path
        slips: dict[int, str] = {}
        for index in range(_SEARCH_SLIPS):
            strayed, slip = self._slip(win, index)
            detour = self._way_back(strayed, on_path, position=0)
            if not detour or len(detour.turns) > self._settings.max_turns:
                break
            win = detour
            slips.update(slip)
        return win, slips

    def _slip(self, win: Episode, index: int) -> tuple[Episode, dict[int, str]]:
        """Repeat the win up to this turn, and end with a slip there. Also return the action that
        would have been right, by the turn's index."""
        slip = self._wrong_action(win, index)
        episode = self._play(win, [*_actions_of(win)[:index], slip])
        return episode, {index: win.turns[index].action}

    def _way_back(self, strayed: Episode, on_path: Episode, position: int) -> Episode | None:
        """Play on from this position of the path. If that loses, go further and further back."""
        if strayed.won or strayed.turns[-1].outcome.done:
            return None
        path = _actions_of(on_path)
        # An action that the path found on offer is left out if it is not on offer now. For example,
        # a drawer may be open already.
        listed = {turn.action for turn in on_path.turns if _is_offered(turn)}
        for start in reversed(range(position + 1)):
            detour = self._play(strayed, _actions_of(strayed), path[start:], listed)
            if detour.won:
                return detour
        return None

    def _play(
        self,
        like: Episode,
        actions: Sequence[str],
        further: Sequence[str] = (),
        only_if_offered: Container[str] = (),
    ) -> Episode:
        """Return a new episode of the same group, which takes `actions` and then `further` ones."""
        episode = replace(like, turns=[])
        with EnvPool(self.env, self._settings.env_seconds) as pool:
            (now,) = pool.reset({episode: episode.task})
            for index, action in enumerate([*actions, *further]):
                is_optional = index >= len(actions) and action in only_if_offered
                if is_optional and action not in now.admissible:
                    continue
                prompt = common.student_prompt(self._policy, pool[episode], episode, now)
                (outcome,) = pool.step([episode], [action])
                # _add() writes the reply, if the episode is kept.
                episode.turns.append(Turn(now, prompt, [], "", action, True, outcome))
                now = outcome
                if now.won or now.done:
                    break
        return episode

    def _add(self, episode: Episode, slips: dict[int, str]) -> None:
        """Write the episode's replies, and note its choices. `slips` is as _slip() returns it."""
        seen, actions = smrc_sd.history_of(episode)
        for index, turn in enumerate(episode.turns):
            thought = self._thought(episode, index)
            if index in slips:
                right = slips[index]
                wrong = turn.action
            else:
                right = turn.action
                wrong = self._wrong_action(episode, index)

            episode.turns[index] = played = self._with_reply(turn, thought, turn.action)
            slip_won = index in slips and turn.outcome.won
            if right != wrong and not slip_won and not _gives_away(thought, right, wrong):
                match = self._privileged.match(episode.task, seen[: index + 1], actions[:index])
                self.choices[played] = Choice(
                    task=episode.task,
                    right=self._with_reply(turn, thought, right),
                    wrong=self._with_reply(turn, thought, wrong),
                    matched=match.position is not None,
                )
        self.batch.append(episode)

    def _wrong_action(self, episode: Episode, index: int) -> str:
        """Return a slip for a turn that took the right action. A later action of the path may do
        just as well now, so none of those counts as wrong."""
        assert episode.reference
        turn = episode.turns[index]
        first_shown = max(index - self._settings.history, 0)
        return self._privileged.wrong_action(
            turn.action,
            turn.observation,
            self._rng,
            avoid=episode.reference.actions,
            prefer=_actions_of(episode)[:first_shown],
        )

    def _thought(self, episode: Episode, index: int) -> str:
        """Return the scripted player's thought. It sees the student's prompt, and no hint."""
        if not self._player:
            return ""
        visible = common.last(episode.turns[: index + 1], self._settings.history + 1)
        texts = [turn.observation.text for turn in visible]
        thought, _action = self._player(episode.task, texts, visible[-1].observation.admissible, ())
        return f" {thought}" if thought else ""

    def _with_reply(self, turn: Turn, thought: str, action: str) -> Turn:
        chat = self._policy.chat
        reply = reply_for(self.env, action, thought, chat.prefill)
        reply_ids = [*chat.encode(reply), chat.end_id]
        return replace(turn, reply_ids=reply_ids, reply=reply, action=action)

    def _add_logprobs(self) -> None:
        """A rule may read the student's log-probabilities. Scoring every turn would take a
        pretrained model far longer than the test itself, so each of its tokens gets -1."""
        turns = common.turns_of(self.batch)
        if is_tiny(self._settings.model):
            scored = self._policy.score(turns)
        else:
            scored = [torch.full([len(turn.reply_ids)], -1.0) for turn in turns]
        for turn, logprobs in zip(turns, scored, strict=True):
            turn.logprobs = logprobs
            turn.start_logprobs = logprobs


def _actions_of(episode: Episode) -> list[str]:
    return [turn.action for turn in episode.turns]


def _is_offered(turn: Turn) -> bool:
    return turn.action in turn.observation.admissible


def _gives_away(thought: str, right: str, wrong: str) -> bool:
    """Tell whether the thought holds a word that only the right action has, as "held heat
    microwave" does for "go to microwave 1". The thought would then decide, and not the hint."""

    def words(text: str) -> set[str]:
        return set(re.findall(r"[^\W\d]+", text))

    only_in_right = words(right) - words(wrong)
    return not only_in_right.isdisjoint(words(thought))


def _draw_tasks(env: Env, split: str, count: int) -> tuple[str, list[Task]]:
    """Return the split that was used, and tasks from it. If the environment has no validation
    split, the training tasks of each type that a warm start would reach last stand in for it."""
    try:
        tasks = env.tasks(split)
    except InputError:
        if split != "validation":
            raise
        split = "train"
        by_type = defaultdict(list)
        for task in in_drawn_order(env.tasks("train")):
            by_type[task.type].append(task)
        per_type = math.ceil(count / max(len(by_type), 1))
        tasks = [task for of_type in by_type.values() for task in of_type[-per_type:]]
    # In a training batch, neighbouring groups have unrelated tasks, and a rule's control may rely
    # on that. Sorted by id, neighbours would often have the same goal.
    chosen = evaluation_subset(tasks, count)
    random.Random(0).shuffle(chosen)
    return split, chosen
