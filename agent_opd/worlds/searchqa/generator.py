"""Invented novels, writers and towns, as rows of the official files."""

import itertools
import random
from functools import cache

from agent_opd.worlds.searchqa.questions import Passage, Question, parse_passage, parse_question
from agent_opd.worlds.tables import Row


def _names(starts: str, ends: str) -> list[str]:
    return [start + end for start in starts.split() for end in ends.split()]


FIRST_NAMES = _names("Al Bel Cor Dar El Fen", "a ia is o wyn")
LAST_NAMES = _names("Gal Hol Kes Mar Tol Vor", "berg dane mont rick vane")
TOWNS = _names("Ask Brim Esk Orm Thurl Wend", "by ford holm stead wick")
ADJECTIVES = _names("Ash Frost Iron Moon Salt Storm", "born bound less lit worn")
NOUNS = _names("Bell Crow Fox Mill Rook Well", "field gate house path wood")


@cache
def generate() -> tuple[dict[str, list[Question]], list[Passage]]:
    """900 writers with a novel each. A writer's three questions share a split, so a held-out
    answer cannot be remembered from training: it has to be looked up."""
    rng = random.Random(0)
    writers = [" ".join(pair) for pair in itertools.product(FIRST_NAMES, LAST_NAMES)]
    novels = [" ".join(pair) for pair in itertools.product(ADJECTIVES, NOUNS)]
    rng.shuffle(writers)
    rng.shuffle(novels)
    splits: dict[str, list[Question]] = {}
    corpus = []
    for number, (writer, novel) in enumerate(zip(writers, novels, strict=True)):
        town = rng.choice(TOWNS)
        corpus += [f'"{novel}"\n{novel} is a novel by {writer}.']
        corpus += [f'"{writer}"\n{writer} was born in the town of {town}.']
        split = "test" if number < 130 else "validation" if number < 260 else "train"
        for source, text, answer, titles in (
            ("one_hop", f"Who wrote {novel}?", writer, [novel]),
            ("one_hop", f"Where was {writer} born?", town, [writer]),
            ("two_hop", f"Which place is home to whoever wrote {novel}?", town, [novel, writer]),
        ):
            fields = {"question": text, "golden_answers": [answer]}
            row = Row("generated", fields | {"metadata": {"supporting_titles": titles}})
            splits.setdefault(split, []).append(parse_question(row, source))
    return splits, [parse_passage(Row("generated", {"contents": text})) for text in corpus]
