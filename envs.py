"""The text interface between an agent and an environment, and the built-in environments.

An Env lists tasks, resets to a task and steps with an action, all in text. The four classes after
it are thin wrappers: the simulators and the readers of data are in agent_opd/worlds/. The fifth
built-in environment, and the shortest example, is agent_opd/workshop.py.
"""

import copy
import re
from collections.abc import Callable, Collection, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar

from agent_opd.errors import InputError
from agent_opd.user_files import user_path
from agent_opd.worlds import ENV_VERSION
from agent_opd.worlds.alfworld import download, games, generator, official, player, solver
from agent_opd.worlds.alfworld import skills as alfworld_skills
from agent_opd.worlds.alfworld.twin import Twin
from agent_opd.worlds.python import confinement, problems
from agent_opd.worlds.python import rules as python_rules
from agent_opd.worlds.python.interpreter import Interpreter, Limits
from agent_opd.worlds.searchqa import collection
from agent_opd.worlds.searchqa import rules as search_rules
from agent_opd.worlds.webshop import shop
from agent_opd.worlds.webshop import skills as webshop_skills

BUILT_IN = {  # The keys are the names that --env takes.
    "alfworld": "envs:AlfWorld",
    "webshop": "envs:WebShop",
    "searchqa": "envs:SearchQA",
    "python": "envs:PythonTool",
    "workshop": "agent_opd.workshop:Workshop",
}


@dataclass(frozen=True)
class Task:
    id: str  # unique, and the same in every run
    text: str  # what the agent is asked to do
    type: str = "all"  # evaluation reports success per type
    digest: str = ""  # of whatever else defines the task, so that changed data is noticed


@dataclass(frozen=True)
class Observation:
    text: str
    admissible: tuple[str, ...] = ()  # the actions on offer, if the environment lists them
    reward: float = 0.0  # for the action that led here
    won: bool = False
    done: bool = False  # whether the environment ended the episode; --max-turns can end it too
    score: float | None = None  # partial credit from 0 to 1, if there is any; it is only reported
    state: dict[str, Any] = field(default_factory=dict)  # for SMRC-SD; the agent never sees it
    # Within a task, equal keys mean that the environment is in the same state. A credit rule can
    # use that. If the key is left empty, the rollout makes one from the actions taken so far.
    key: str = field(default="", compare=False)


@dataclass(frozen=True)
class Reference:
    """A way to win a task. Only teachers see it."""

    actions: list[str]
    # The first observation, and then the one after each action.
    observations: list[Observation] = field(default_factory=list)
    target: dict[str, Any] = field(default_factory=dict)  # what a win needs, such as the answer


class Env:
    """A new environment must define `tasks`, `reset` and `step`. The rest is optional.

    Each episode is played on its own shallow copy of the Env. So `reset` must create new lists and
    dictionaries, and not clear the old ones, which other episodes share. The same task and actions
    must always give the same observations.
    """

    role = "You solve a task by acting through text, one action per turn."
    instruction = "Reason inside <think></think>, then write one action inside <action></action>."
    threads = 1  # how many episodes may step at once; raise it if they wait on something
    exact_actions = True  # A run sets this from --exact-actions. parse() shows what it does.
    rules_version = ENV_VERSION  # A resumed run sets this to the version that it began with.
    _fallback_length = 30  # A reply without action tags has this many last characters played.

    # These static methods tell a method about the environment: see docs/your-environment.md.
    # With None, the rule of the built-in parent class applies, or else a generic one.
    footprints: ClassVar[Callable | None] = None  # for GraphOPD
    match_state: ClassVar[Callable | None] = None  # for SMRC-SD
    scripted_player: ClassVar[Callable | None] = None  # for `lab warmstart`

    # Your environment can replace defaults, as in {"max_turns": 3, "gpu": {"updates": 20}}.
    # Those of the built-in ones are in agent_opd/presets.py.
    default_settings: ClassVar[dict[str, Any]] = {}

    @classmethod
    def from_settings(cls, settings: Any, folder_name: str = "") -> "Env":
        """Build the environment for a run. Task ids may depend on the name of the --data folder,
        so a resumed run passes the name that it had at the start, as `folder_name`."""
        if settings.data == "generated":
            return cls()
        return cls(data=settings.data)  # type: ignore[call-arg]

    def tasks(self, split: str) -> list[Task]:
        """List the tasks of a split, such as "train" or "test", in a fixed order."""
        raise NotImplementedError

    def reset(self, task: Task) -> Observation:
        raise NotImplementedError

    def step(self, action: str) -> Observation:
        raise NotImplementedError

    def close(self) -> None:
        """Release what the episode held. It is called however the episode ended."""

    def reference_path(self, task: Task) -> list[str] | None:
        """Return actions that win the task, if any are known. Only teachers see them."""
        return None

    def reference(self, task: Task) -> Reference | None:
        """Play the reference path, and return it with the observations along it."""
        path = self.reference_path(task)
        if not path:
            return None
        return Reference(path, replay(self, task, path))

    def skills(self, task: Task) -> str:
        """Return advice for tasks of this type, for a teacher to read."""
        return (
            "[Privileged skills]\n"
            "Read each observation before you act, and do not repeat an action that failed.\n"
            "Check that every part of the task is done before you finish."
        )

    def describe(self, task: Task, history: Sequence[tuple[str, str]], now: Observation) -> str:
        """Write the prompt, up to the instruction. `history` holds (observation, action) pairs."""
        lines = [self.role, f"Task: {task.text}"]
        for observation, action in history:
            lines += [f"You saw: {observation}", f"You did: {action}"]
        lines.append(f"Now: {now.text}")
        if now.admissible:
            lines.append("Possible actions:")
            lines += [f"- {action}" for action in now.admissible]
        return "\n".join(lines)

    def parse(self, reply: str, prefill: str = "") -> tuple[str, bool]:
        """Return the reply's action, and whether the reply is well formed. The action is played
        either way.

        `prefill` is what the chat template wrote before the reply. With thinking off, Qwen3's
        holds an empty think block, and the reply then needs none of its own.
        """
        action_block = re.search(r"<action>(.*?)</action>", reply, re.DOTALL | re.IGNORECASE)
        if action_block:
            action = action_block[1].strip()
        else:
            action = reply[-self._fallback_length :].strip()

        whole_reply = prefill + reply
        has_thought = "<think>" in whole_reply and "</think>" in whole_reply
        valid = bool(action_block) and has_thought
        if self.exact_actions:
            return action, valid

        # The papers' code also puts the action in lower case, and penalises Chinese characters.
        has_chinese = re.search("[\u4e00-\u9fff]", reply)
        return action.lower(), valid and not has_chinese


def replay(env: Env, task: Task, actions: Sequence[str]) -> list[Observation]:
    """Play actions on a copy of env. Return the first observation, and the one after each."""
    with closing(copy.copy(env)) as own_copy:
        observations = [own_copy.reset(task)]
        for action in actions:
            observations.append(own_copy.step(action))
    return observations


def _require_split(name: str, available: Collection[str]) -> None:
    if name in available:
        return
    if name == "train":
        raise InputError("--data has no training tasks. Add some, or evaluate with --updates 0.")
    raise InputError(f"--eval-split: these tasks have {', '.join(available)}, not {name}.")


class AlfWorld(Env):
    """Household tasks. `data` is "generated", "official" or a folder that holds json_2.1.1."""

    role = "You do a household task by acting through text, one action per turn."
    exact_actions = False
    scripted_player = staticmethod(player.decide)
    # Only a run that evaluates on "validation" gives up some official training games for it.
    holds_out_validation = False
    has_searching_paths = False  # A run sets this from --paths.

    @classmethod
    def from_settings(cls, settings: Any, folder_name: str = "") -> Env:
        env = cls(settings.data, settings.engine)
        env.holds_out_validation = settings.eval_split == "validation"
        return env

    def __init__(self, data: str = "generated", engine: str = "builtin") -> None:
        # The official engine runs in worker processes. The built-in one is our twin of it.
        self._pool: official.Pool | None = None
        if engine == "official":
            self._pool = official.Pool()
            self.threads = self._pool.size

        self._folder: Path | None = None  # Generated games have none.
        if data == "official":
            self._folder = download.official_folder()
        elif data != "generated":
            self._folder = user_path(data)

        self._games: dict[str, games.Game] = {}
        self.engine: Twin | official.Official | None = None

    def tasks(self, split: str) -> list[Task]:
        if self._folder:
            if not (split == "validation" and self.holds_out_validation):
                _require_split(split, games.SPLITS)
            found = games.read_split(self._folder, split, self.holds_out_validation)
        else:
            _require_split(split, generator.SPLIT_SIZES)
            found = generator.generate_split(split)
        self._games.update({game.id: game for game in found})
        return [Task(game.id, game.sentence, game.task_type, game.digest) for game in found]

    def reset(self, task: Task) -> Observation:
        self.close()
        game = self._games[task.id]
        # The official engine does not reveal its state. So a twin follows it, to supply the keys.
        self._twin = Twin(game)
        self.engine = official.Official(game, self._pool) if self._pool else self._twin
        _welcome, room, _task = self.engine.text.split("\n\n", 2)
        return self._observe(room)

    def step(self, action: str) -> Observation:
        assert self.engine, "step() needs a reset() first"
        self.engine.step(action)
        if self._twin is not self.engine:
            self._twin.step(action)
        return self._observe(self.engine.text)

    def close(self) -> None:
        if self.engine:
            self.engine.close()
            self.engine = None

    def reference_path(self, task: Task) -> list[str] | None:
        game = self._games[task.id]
        if self.has_searching_paths:
            return solver.searching_path(game)
        return solver.reference_path(game)

    def reference(self, task: Task) -> Reference | None:
        """SMRC-SD's matcher for ALFWorld reads only the actions, so we need not play them."""
        path = self.reference_path(task)
        return Reference(path) if path else None

    def skills(self, task: Task) -> str:
        return alfworld_skills.skill_text(task.type)

    def _observe(self, text: str) -> Observation:
        assert self.engine
        won = self.engine.won
        return Observation(
            text=text,
            admissible=tuple(action for action in self.engine.admissible if action != "help"),
            reward=10.0 if won else 0.0,
            won=won,
            done=won,
            key=self._twin.key(),
        )


class WebShop(Env):
    """Find and buy what a request describes. `data` is "generated" or a folder of shop files."""

    role = "You shop online for a customer by acting through text, one action per turn."
    exact_actions = False
    _fallback_length = 20

    @classmethod
    def from_settings(cls, settings: Any, folder_name: str = "") -> Env:
        return cls(settings.data, settings.goals, settings.split_by)

    def __init__(
        self, data: str = "generated", goals: str = "synthetic", split_by: str = ""
    ) -> None:
        if not split_by:
            split_by = "product" if data == "generated" else "goal"
        self._shop, self._splits = shop.load(data, goals, split_by)
        self._goals = {goal.id: goal for split in self._splits.values() for goal in split}

    def tasks(self, split: str) -> list[Task]:
        _require_split(split, self._splits)
        return [Task(goal.id, goal.text, digest=self._shop.digest) for goal in self._splits[split]]

    def reset(self, task: Task) -> Observation:
        self._visit = shop.Visit(self._shop, self._goals[task.id])
        return self._observe()

    def step(self, action: str) -> Observation:
        self._visit.act(action)
        return self._observe()

    def reference_path(self, task: Task) -> list[str]:
        return self._shop.reference_path(self._goals[task.id])

    def reference(self, task: Task) -> Reference | None:
        goal = self._goals[task.id]
        target = {"asin": goal.asin, "options": self._shop.target_options(goal)}
        return Reference(self.reference_path(task), target=target)

    def skills(self, task: Task) -> str:
        return webshop_skills.skill_text(task.text)

    def _observe(self) -> Observation:
        visit = self._visit
        text = " [SEP] ".join(f"'{part}'" for part in visit.parts())
        admissible = [f"click[{name}]" for name in visit.clickables()]
        if visit.page == "start":
            admissible.insert(0, "search[<your query>]")
        won = visit.score == 1
        return Observation(
            text=text,
            admissible=tuple(admissible),
            reward=10.0 if won else 0.0,
            won=won,
            done=visit.page == "done",
            score=visit.score,
            state=visit.state(),
            key=visit.key(),
        )


class _ToolUse(Env):
    """The agent gets a question, may use a tool, and gives one answer."""

    def reset(self, task: Task) -> Observation:
        self._task = task
        self._turns = 0
        return Observation(task.text)

    def describe(self, task: Task, history: Sequence[tuple[str, str]], now: Observation) -> str:
        observations = [observation for observation, _ in history] + [now.text]
        actions = [action for _, action in history]
        lines = [self.role, f"Question: {task.text}"]
        # An episode's first observation is the question, which need not be shown twice.
        if observations[0] != task.text:
            lines.append(f"Result: {observations[0]}")
        for action, result in zip(actions, observations[1:], strict=True):
            lines += [f"You did: {action}", f"Result: {result}"]
        return "\n".join(lines)

    @staticmethod
    def read_action(action: str) -> tuple[str, str]:
        """Split an action such as <search>tallest tree</search> into its tag and its content."""
        found = re.fullmatch(r"<(\w+)>(.*)</\1>", action, re.DOTALL)
        if not found:
            return "", ""
        return found[1], found[2]

    @staticmethod
    def _final_observation(correct: bool) -> Observation:
        return Observation("", reward=float(correct), won=correct, done=True)


class SearchQA(_ToolUse):
    """Answer a question with the help of a retriever: the embedded one, or that at a URL."""

    role = "You answer a question, and may first look things up in an encyclopaedia."
    instruction = (
        "Reason inside <think></think>. Then either search, as in <search>tallest tree</search>, "
        "or give a short answer, as in <answer>Lisbon</answer>."
    )

    @classmethod
    def from_settings(cls, settings: Any, folder_name: str = "") -> Env:
        return cls(settings.data, settings.retriever, settings.max_turns, folder_name)

    def __init__(
        self,
        data: str = "generated",
        retriever: str = "",
        max_turns: int = 4,
        folder_name: str = "",
    ) -> None:
        self._splits, self._retriever = collection.load(
            data, retriever, folder_name, self.rules_version
        )
        self._questions = {each.id: each for split in self._splits.values() for each in split}
        self._max_turns = max_turns

    def tasks(self, split: str) -> list[Task]:
        _require_split(split, self._splits)
        questions = self._splits[split]
        digest = self._retriever.digest
        return [Task(question.id, question.text, question.source, digest) for question in questions]

    def step(self, action: str) -> Observation:
        self._turns += 1
        tag, content = self.read_action(action)
        if tag == "answer":
            answers = self._questions[self._task.id].answers
            return self._final_observation(search_rules.exact_match(content, answers))
        if self._turns >= self._max_turns:  # The agent has no turn left to read any passages.
            return Observation("", done=True)
        if tag != "search":
            return Observation("")
        passages = self._retriever.search(content)
        state = {"passages": [passage.contents for passage in passages]}
        return Observation(search_rules.information(passages), state=state)

    def parse(self, reply: str, prefill: str = "") -> tuple[str, bool]:
        return search_rules.parse_reply(reply)

    def reference_path(self, task: Task) -> list[str] | None:
        question = self._questions[task.id]
        queries = collection.reference_queries(question, self._retriever, self._max_turns - 1)
        if not queries:
            return None
        searches = [f"<search>{query}</search>" for query in queries]
        answer = next(answer for answer in question.answers if answer.strip())
        return [*searches, f"<answer>{answer}</answer>"]

    def reference(self, task: Task) -> Reference | None:
        reference = super().reference(task)
        if reference is None:
            return None
        return replace(reference, target={"answers": self._questions[task.id].answers})

    def skills(self, task: Task) -> str:
        return search_rules.skill_text(task.type)


class PythonTool(_ToolUse):
    """Solve a problem with a Python interpreter, which keeps its variables within an episode."""

    role = "You solve a problem, and may first run Python code, whose variables are kept."
    instruction = (
        "Reason inside <think></think>. Then either run code, as in <python>print(2**9)</python>, "
        "or give the final answer alone, as in <answer>512</answer>."
    )
    threads = 4

    @classmethod
    def from_settings(cls, settings: Any, folder_name: str = "") -> Env:
        sandbox = settings.sandbox.strip()
        # Our tiny model writes nothing but arithmetic, so it may play where we cannot confine it.
        if not sandbox and settings.plays_shipped_model and not confinement.is_available():
            sandbox = "none"
        limits = Limits(settings.tool_seconds, settings.tool_megabytes, settings.max_turns, sandbox)
        return cls(settings.data, limits, folder_name)

    def __init__(
        self, data: str = "generated", limits: Limits | None = None, folder_name: str = ""
    ) -> None:
        self._limits = limits or Limits()
        self._splits = problems.load(data, folder_name, self.rules_version)
        self._generated = data == "generated"
        self._wants_answer_line = False
        self._problems = {each.id: each for split in self._splits.values() for each in split}
        self._interpreter = Interpreter(self._limits)
        self._interpreter.run("")  # If the sandbox does not work, we find out before training.
        self.close()

    def tasks(self, split: str) -> list[Task]:
        _require_split(split, self._splits)
        return [
            Task(problem.id, problem.text, type=problem.source, digest=problem.answer)
            for problem in self._splits[split]
        ]

    def reset(self, task: Task) -> Observation:
        self.close()
        self._interpreter = Interpreter(self._limits)
        # Some datasets, such as DAPO's, ask for a last line that begins with "Answer:".
        self._wants_answer_line = "Answer:" in task.text
        return super().reset(task)

    def step(self, action: str) -> Observation:
        tag, content = self.read_action(action)
        if tag == "python":
            return Observation(self._interpreter.run(content))
        if tag != "answer":
            return Observation("")
        answer = self._problems[self._task.id].answer
        if self._generated:  # math-verify would accept the calculation in place of its result.
            correct = python_rules.as_number(content) == int(answer)
        else:
            correct = python_rules.is_correct(content, answer)
        return self._final_observation(correct)

    def close(self) -> None:
        self._interpreter.close()

    def parse(self, reply: str, prefill: str = "") -> tuple[str, bool]:
        return python_rules.parse_reply(reply, prefill, self._wants_answer_line, self.rules_version)

    def reference_path(self, task: Task) -> list[str] | None:
        """Run each calculation of the worked solution in a cell of its own, and then answer."""
        problem = self._problems[task.id]
        cells = [f"<python>print({each})</python>" for each in problem.calculations]
        if not cells or len(cells) >= self._limits.turns:
            return None
        return [*cells, f"<answer>{problem.answer}</answer>"]

    def skills(self, task: Task) -> str:
        return python_rules.SKILLS
