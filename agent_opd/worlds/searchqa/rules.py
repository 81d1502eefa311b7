"""The protocol's rules for text: parsing a reply, showing passages, exact match and skills."""

import json
import re
import string
from collections.abc import Iterable

from agent_opd.worlds.searchqa.questions import Passage

_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
# Scripts in which no space marks the end of a word. Korean joins its particles to a name.
UNSPACED = (
    "["
    "\u0e00-\u0fff\u1000-\u109f\u1780-\u17ff"  # Thai, Lao, Tibetan, Burmese and Khmer
    "\u3041-\u30ff\uff66-\uff9f"  # Japanese kana
    "\u3005-\u3007\u3400-\u9fff\uf900-\ufaff\U00020000-\U0003ffff"  # Chinese characters
    "\uac00-\ud7a3"  # Korean
    "]"
)
_SKILLS = (
    "[Privileged skills]\n"
    "Search before you answer, and answer only with what a passage has stated.\n"
    "Give the shortest form of the answer, with no sentence around it."
)
_DIRECT = "One search is usually enough: ask the question as it stands, and read the best passage."
_CHAINED = (
    "The first passages often name only a go-between, such as a person or a work. That is not the "
    "answer: search for it by name, and read on."
)
_SEVERAL_HOPS = ("hop", "hotpot", "2wiki", "musique", "bamboogle")


def parse_reply(reply: str) -> tuple[str, bool]:
    """The action, in lower-case tags, and whether the reply opens exactly one block."""
    end = "</search>" if "</search>" in reply else "</answer>"
    cut = "".join(reply.partition(end)[:2])
    for tag in ("search", "answer"):
        if block := re.search(f"<{tag}>(.*?)</{tag}>", cut, re.DOTALL | re.IGNORECASE):
            opened = re.findall("<search>|<answer>", reply, re.IGNORECASE)
            return f"<{tag}>{block[1].strip()}</{tag}>", len(opened) == 1
    return "", False


def information(passages: list[Passage]) -> str:
    """As JSON, like the papers' code: the model sees escapes for newlines and accented letters."""
    text = "".join(f"Doc {n}: {p.contents.strip()}\n" for n, p in enumerate(passages, 1))
    return f"<information>{json.dumps({'result': text})}</information>"


def normalise(text: str) -> str:
    return " ".join(re.sub(r"\b(a|an|the)\b", " ", text.lower().translate(_NO_PUNCTUATION)).split())


def exact_match(prediction: str, answers: Iterable[str]) -> bool:
    """An answer that normalises to nothing, such as "A" or "The The", must be spelt out."""

    def key(text: str) -> str:
        words = " ".join(text.lower().translate(_NO_PUNCTUATION).split())
        return normalise(text) or words or text.strip()

    return bool(prediction.strip()) and key(prediction) in map(key, answers)


def mentions(text: str, phrases: Iterable[str]) -> bool:
    """One of the phrases occurs as whole words. One that normalises to nothing never does."""
    words = f" {_words(text)} "
    return any(phrase and f" {phrase} " in words for phrase in map(_words, phrases))


def _words(text: str) -> str:
    """In a script without spaces, each character counts as a word."""
    return normalise(re.sub(UNSPACED, r" \g<0> ", text))


def skill_text(data_set: str) -> str:
    chained = data_set != "one_hop" and any(word in data_set for word in _SEVERAL_HOPS)
    return f"{_SKILLS}\n{_CHAINED if chained else _DIRECT}"
