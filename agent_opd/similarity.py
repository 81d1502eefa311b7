"""difflib's similarity of texts, without its cost on every pair."""

from collections.abc import Iterable
from difflib import SequenceMatcher
from functools import lru_cache

from rapidfuzz.distance import Indel


def first_alike(text: str, others: Iterable[str], least: float) -> str:
    """The first of the others whose ratio with the text is at least `least`, or else the text."""
    return next((other for other in others if _alike(text, other, least)), text)


@lru_cache(maxsize=4096)  # observations repeat
def _alike(text: str, other: str, least: float) -> bool:
    # difflib's ratio is never above Indel's, which rules most pairs out.
    possible = Indel.normalized_similarity(text, other) >= least - 1e-9
    return possible and SequenceMatcher(None, text, other).ratio() >= least
