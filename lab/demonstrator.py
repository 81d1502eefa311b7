"""A scripted ALFWorld player for the tiny model to imitate. It is flawed on purpose.

Left to itself, it searches places that cannot help, and mostly forgets to clean, heat or cool.
That is the room that training has to improve. Told the right skills, it makes neither mistake;
told a path or a peer's actions, it also knows where the object is. It ignores text that belongs to
another task. A model that imitates all this has to read privileged text, and so can teach itself.
"""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import smrc_sd
import uniopsd
from envs import AlfWorld, Observation, Task
from worlds.alfworld.generator import FIXTURES, FURNITURE
from worlds.alfworld.twin import TREATMENTS, Twin

FORGETS_TREATMENT = 0.7
RANDOM_ACTIONS = 0.15  # played, never shown as the answer: the model also sees states after slips
MAX_TURNS = 15
KINDS = ("skills", "path", "peer")

Knowledge = Literal["nothing", "procedure", "whereabouts"]
Steps = list[tuple[str, str]]  # (action, the world's reply)


@dataclass
class Example:
    task: Task
    history: list[tuple[str, str]]  # (observation, action)
    now: Observation
    privileged: str
    inside: bool  # where the privileged text goes; see Chat.with_privileged
    reply: str


def examples(env: AlfWorld, history: int, rng: random.Random) -> Iterator[Example]:
    """Turns of noisy play on training games, for ever, each with the demonstrator's reply."""
    tasks = env.tasks("train")
    while True:
        task, other = rng.sample(tasks, 2)
        hints = {each: Hints(env, each, rng) for each in (task, other)}
        playing: Knowledge = rng.choice(["nothing", "nothing", "procedure", "whereabouts"])
        seen, steps = [env.reset(task)], Steps()
        while not seen[-1].won and len(steps) < MAX_TURNS:
            kind = rng.choice(KINDS) if rng.random() < 0.5 else ""
            about = other if rng.random() < 0.3 else task
            context = rng.choice(["full", "full", "plain", "no_state", "no_candidate"])
            text, candidate = hints[about].text(kind, seen[0], steps, seen[-1], context)
            knows: Knowledge = "nothing"
            if kind == "skills" and about.type == task.type:
                knows = "procedure"
            elif kind in ("path", "peer") and about == task:
                knows = "whereabouts"
            thought, action = decide(_twin(env), steps[-history - 1 :], knows, rng)
            action = candidate if candidate and about == task else action
            pairs = [(saw.text, did) for saw, (did, _) in zip(seen, steps, strict=False)]
            reply = f"<think> {thought}</think><action>{action}</action>"
            yield Example(task, pairs[-history:], seen[-1], text, kind == "path", reply)

            _, played = decide(_twin(env), steps[-history - 1 :], playing, rng)
            if rng.random() < RANDOM_ACTIONS:
                played = rng.choice(seen[-1].admissible)
            seen.append(env.step(played))
            steps.append((played, seen[-1].text))


class Hints:
    """One task's privileged texts, written by the methods' own functions."""

    def __init__(self, env: AlfWorld, task: Task, rng: random.Random) -> None:
        self.skills, self.path = env.skills(task), env.reference_path(task) or []
        now, steps = env.reset(task), Steps()
        while not now.won:  # a peer that searches, as a winning student would
            _, action = decide(_twin(env), steps[-3:], "procedure", rng)
            now = env.step(action)
            steps.append((action, now.text))
        self.peer = [action for action, _ in steps]

    def text(
        self, kind: str, start: Observation, steps: Steps, now: Observation, context: str = "full"
    ) -> tuple[str, str | None]:
        """The text of this kind and, on a path that matches, its next action."""
        if kind == "path":
            match = smrc_sd.match_alfworld(self.path, start.text, steps, now.admissible)
            return smrc_sd.teacher_block(self.path, match, context), match.candidate
        if kind == "peer":
            return uniopsd.hindsight_context(self.peer), None
        return (self.skills if kind == "skills" else ""), None


def decide(
    twin: Twin, recent: Sequence[tuple[str, str]], knows: Knowledge, rng: random.Random
) -> tuple[str, str]:
    """A thought and an action. Without a thought that restates the task and says where the object
    stands, a model this small does not learn to match the task with the room."""
    goal = twin.room.goal
    if twin.held is None:
        status, action = _find(twin, recent, knows, rng)
    elif twin.type_of[twin.held] != goal.object_type:
        status, action = "wrong", _put(twin, twin.here()[0])
    else:
        status, action = _deliver(twin, knows, rng)
    names = [goal.object_type.removesuffix("type"), goal.target_type.removesuffix("type")]
    return " ".join([goal.task_type, *names, status]), action


def _find(
    twin: Twin, recent: Sequence[tuple[str, str]], knows: Knowledge, rng: random.Random
) -> tuple[str, str]:
    goal = twin.room.goal
    things = {name: twin.of_type(goal.object_type, twin.contents[name]) for name in twin.place_of}
    targets = twin.of_type(goal.target_type, twin.place_of)
    if knows == "nothing" or goal.task_type == "two":  # what lies in the target counts as done
        things |= {target: [] for target in targets}
    likely = [name for name in things if _kind(name) in map(str.lower, FURNITURE)]
    likely = [name for name in likely if name not in targets]

    for here in twin.here():
        if things[here] and not twin.is_closed(here):
            return "here", f"take {things[here][0]} from {here}"
        if twin.is_closed(here) and (things[here] if knows == "whereabouts" else here in likely):
            return "absent", f"open {here}"
    if knows == "whereabouts":
        return "absent", f"go to {min(name for name in things if things[name])}"
    places = likely if knows == "procedure" or rng.random() < 0.7 else list(things)
    places = [name for name in places if name not in twin.here()]
    unseen = [name for name in places if not any(name in reply for _, reply in recent)]
    return "absent", f"go to {rng.choice(unseen or places)}"


def _deliver(twin: Twin, knows: Knowledge, rng: random.Random) -> tuple[str, str]:
    goal, here = twin.room.goal, twin.here()[0]
    fixture = f"{FIXTURES.get(goal.task_type, '').lower()} 1"
    if goal.task_type == "look":
        return "ready", "use desklamp 1" if here == fixture else f"go to {fixture}"
    target = twin.of_type(goal.target_type, twin.place_of)[0]
    if goal.task_type not in TREATMENTS or twin.held in twin.flags[TREATMENTS[goal.task_type][2]]:
        return "ready", _put(twin, target)
    if here == fixture:
        return "held", f"{goal.task_type} {twin.held} with {fixture}"
    forgets = knows == "nothing" and (here == target or rng.random() < FORGETS_TREATMENT)
    return "held", _put(twin, target) if forgets else f"go to {fixture}"


def _put(twin: Twin, receptacle: str) -> str:
    if receptacle not in twin.here():
        return f"go to {receptacle}"
    if twin.is_closed(receptacle):
        return f"open {receptacle}"
    return f"move {twin.held} to {receptacle}"


def _kind(name: str) -> str:
    return name.split()[0]


def _twin(env: AlfWorld) -> Twin:
    assert isinstance(env._engine, Twin)
    return env._engine
