"""Advice on looking things up, which a teacher may read and the student never does."""

GENERAL = (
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


def skill_text(data_set: str) -> str:
    chained = data_set != "one_hop" and any(word in data_set for word in _SEVERAL_HOPS)
    return f"{GENERAL}\n{_CHAINED if chained else _DIRECT}"
