"""Scripted players for the tiny models to imitate. Each returns a short thought and an action.

They are flawed on purpose: that is the room that training has to improve. A player makes its
mistakes only while it knows "nothing", that is, without its own task's privileged text.
"""

import random
from dataclasses import dataclass
from typing import Any, Literal

from agent_opd import matchers
from agent_opd.worlds.searchqa import generator as facts
from agent_opd.worlds.webshop import generator as catalogue
from envs import Observation, Reference, Task
from lab.warmstart.tokenizer import any_of

Knowledge = Literal["nothing", "procedure", "solution"]


@dataclass
class Play:
    """An episode so far."""

    env: Any  # players may look inside it
    task: Task
    reference: Reference
    seen: list[Observation]
    actions: list[str]

    def step(self, action: str) -> None:
        self.actions.append(action)
        self.seen.append(self.env.step(action))


def _slips(chance: float, knows: Knowledge, rng: random.Random) -> bool:
    return knows == "nothing" and rng.random() < chance


# Each *_VARYING pattern matches what prompts and replies differ in; the text between is fixed.

_KINDS = [f" {kind}" for kinds in catalogue.KINDS.values() for kind in kinds]
_SHOP_WORDS = any_of([*_KINDS, *catalogue.QUALITIES, *catalogue.COLOURS, *catalogue.SIZES])
WEBSHOP_VARYING = rf"\n- [^\n]*|9\d{{9}}|(?:{_SHOP_WORDS})\b"


def shop(play: Play, knows: Knowledge, rng: random.Random) -> tuple[str, str]:
    """It searches too vaguely and then trusts the first hit, and it forgets the size."""
    state, offered, target = play.seen[-1].state, play.seen[-1].admissible, play.reference.target
    title = play.reference.actions[0].removeprefix("search[").removesuffix("]")
    if state["page_type"] == "search_home":
        return "find", f"search[{title.partition(' ')[2] if _slips(0.45, knows, rng) else title}]"
    if state["page_type"] == "item_sub_page":
        return "leave", "click[< prev]"
    if state["page_type"] == "search_results":
        listed = [click for click in offered if click[6:-1].isdigit()]
        fitting = listed if knows == "nothing" else [c for c in listed if target["asin"] in c]
        return ("open", fitting[0]) if fitting else ("leave", "click[back to search]")
    if knows != "nothing" and state["asin"] != target["asin"]:
        return "leave", "click[back to search]"
    for group, value in target["options"].items():
        forgotten = group == "size" and _slips(0.45, knows, rng)
        if state["options"].get(group) != value and f"click[{value}]" in offered and not forgotten:
            return group, f"click[{value}]"
    return "done", "click[buy now]"


_SECOND_WORDS = [f" {word}" for word in facts.LAST_NAMES + facts.NOUNS]
SEARCHQA_VARYING = any_of([*facts.FIRST_NAMES, *facts.ADJECTIVES, *facts.TOWNS, *_SECOND_WORDS])


def look_up(play: Play, knows: Knowledge, rng: random.Random) -> tuple[str, str]:
    """It guesses without searching, and takes the writer for the answer to a two-hop question."""
    path, turn = play.reference.actions, len(play.actions)
    if turn == 0 and _slips(0.4, knows, rng):
        writer = f"{rng.choice(facts.FIRST_NAMES)} {rng.choice(facts.LAST_NAMES)}"
        guess = writer if play.task.text.startswith("Who") else rng.choice(facts.TOWNS)
        return "known", f"<answer>{guess}</answer>"
    if turn > 0 and _slips(0.6, knows, rng):
        return "known", path[turn].replace("search>", "answer>")
    return "known" if turn == len(path) - 1 else "unknown", path[turn]


PYTHON_VARYING = r"\d\d?"


def calculate(play: Play, knows: Knowledge, rng: random.Random) -> tuple[str, str]:
    """It guesses without the tool, and answers after the first of two steps."""
    path, turn = play.reference.actions, len(play.actions)
    if turn == 0 and _slips(0.2, knows, rng):
        return "known", f"<answer>{rng.randrange(1000, 10_000)}</answer>"
    if turn == 1 and _slips(0.55, knows, rng):
        return "known", f"<answer>{play.seen[-1].text}</answer>"
    return "known" if turn == len(path) - 1 else "unknown", path[turn]


def follow_path(play: Play, knows: Knowledge, rng: random.Random) -> tuple[str, str]:
    """For a user's environment. It skips the path's second step. Astray, it goes on with the path
    blindly: random actions there would drown what there is to learn."""
    path, now = play.reference.actions, play.seen[-1]
    position = matchers.match_history(play.reference, play.seen, play.actions).position
    if position == 1 and len(path) > 2 and _slips(0.55, knows, rng):
        position = 2
    if position is None:
        position = min(len(play.actions), len(path) - 1)
    return "", path[position] if matchers.on_offer(path[position], now) else rng.choice(
        now.admissible
    )
