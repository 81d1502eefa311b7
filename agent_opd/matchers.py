"""SMRC-SD's matchers beyond ALFWorld, whose own stands in smrc_sd.py, and what they all share.

Each takes a winning path, the observations so far and the actions between them. WebShop's rule is
the authors'; the others are ours.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache

from agent_opd.worlds.searchqa.rules import mentions
from envs import Observation, Reference


@dataclass
class Match:
    position: int | None = None  # how many of the path's actions count as done
    candidates: list[str] = field(default_factory=list)  # the actions that would go on from there
    state: str = ""  # the student's, in a line for the teacher
    agreement: dict[str, bool] | None = None  # by field, at the closest position
    shown_path: list[str] | None = None  # if the teacher may not see all of it


@lru_cache(maxsize=4096)  # a matcher reads the whole history again at every turn
def plain_text(text: str) -> str:
    return " ".join(text.lower().split())


def accepted(seen: Sequence[Observation], actions: Sequence[str]) -> list[tuple[str, Observation]]:
    """The actions that the world did not reject, with its replies. `seen` holds the
    first observation and then the reply to each of `actions`."""
    return [
        (action, reply)
        for before, action, reply in zip(seen, actions, seen[1:], strict=False)
        if "nothing happens" not in plain_text(reply.text) and on_offer(action, before)
    ]


def on_offer(action: str, now: Observation) -> bool:
    return not now.admissible or plain_text(action) in map(plain_text, now.admissible)


def match_webshop(reference: Reference, seen: list[Observation], actions: list[str]) -> Match:
    """The signature is the shop's own state. The query and the page number play no part."""
    state, offered = seen[-1].state, set(map(plain_text, seen[-1].admissible))
    asin, page = reference.target["asin"], state["page_type"]
    if page == "search_home" and "search[<your query>]" in offered:  # many queries would do
        return Match(0, [], f"the search page; one query that works is {reference.actions[0]}")
    if page == "search_results" and plain_text(f"click[{asin}]") in offered:
        return Match(1, [f"click[{asin}]"], f"the results list {asin}")

    wanted, chosen = (
        sorted((plain_text(name), plain_text(value)) for name, value in source["options"].items())
        for source in (reference.target, state)
    )
    left = [value for name, value in wanted if (name, value) not in chosen]
    candidates = [f"click[{name}]" for name in dict.fromkeys(left or ["buy now"])]
    on_target = page == "item_page" and plain_text(state["asin"]) == plain_text(asin)
    if not (on_target and {*chosen} <= {*wanted} and {*candidates} <= offered):
        return Match()
    done, to_do = ", ".join(value for _, value in chosen), ", ".join(left)
    line = f"product = {asin}; chosen = {done or 'none'}; left = {to_do or 'only buying'}"
    return Match(2 + len(chosen), candidates, line)


def match_search(reference: Reference, seen: list[Observation], actions: list[str]) -> Match:
    """Ours. Each search of the path has a key passage, and counts as done once the student has
    retrieved that passage, by whatever query."""
    answer = reference.actions[-1]
    answers = reference.target.get("answers") or [re.sub("</?answer>", "", answer)]
    path, keys, known = [], [], set[str]()
    for action, reply in zip(reference.actions, reference.observations[1:], strict=True):
        if new := [text for text in reply.state.get("passages", []) if text not in known]:
            keys.append(next((text for text in new if mentions(text, answers)), new[0]))
            path.append(action)
            known.update(new)

    retrieved = {text for reply in seen for text in reply.state.get("passages", [])}
    position = next((k for k, key in enumerate(keys) if key not in retrieved), len(keys))
    fits = position > 0 or not any(action.startswith("<search>") for action in actions)
    # A teacher that knew the answer any sooner would reward guessing.
    path.append(answer if fits and position == len(keys) else "<answer>?</answer>")
    if not fits:
        return Match(shown_path=path)
    titles = ", ".join(key.partition("\n")[0] for key in keys[:position])
    return Match(position, [path[position]], f"found = {titles or 'none'}", shown_path=path)


def match_history(reference: Reference, seen: list[Observation], actions: list[str]) -> Match:
    """Ours, for any environment: the student has taken the path's actions so far in order, and
    sees what the path saw there. Progress that was later undone goes unnoticed."""
    path, done, reached = reference.actions, accepted(seen, actions), 0
    for action, _ in done:
        if reached < len(path) - 1 and plain_text(action) == plain_text(path[reached]):
            reached += 1
    latest = plain_text((done[-1][1] if done else seen[0]).text)
    for k in reversed(range(reached + 1)):
        if plain_text(reference.observations[k].text) == latest and on_offer(path[k], seen[-1]):
            return Match(k, [path[k]], f"done = {' -> '.join(path[:k]) or 'none'}")
    return Match()


OTHER_ENVS = {"webshop": match_webshop, "searchqa": match_search}
