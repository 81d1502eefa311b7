"""BM25 on an inverted index in memory, for WebShop's search and Search-QA's retriever."""

from array import array
from collections import Counter
from collections.abc import Callable, Iterable

import numpy as np

K1, B = 0.9, 0.4


class Index:
    """`documents` gives each one's terms. `stored_length` may coarsen a document's length."""

    def __init__(
        self, documents: Iterable[list[str]], stored_length: Callable[[int], int] = int
    ) -> None:
        self._numbers: dict[str, int] = {}
        terms, counts, distinct, lengths = array("i"), array("i"), [], []
        for document in documents:
            tally = Counter(document)
            terms.extend(self._numbers.setdefault(term, len(self._numbers)) for term in tally)
            counts.extend(tally.values())
            distinct.append(len(tally))
            lengths.append(len(document))
        self._size = len(lengths)

        # One entry per (term, document), sorted by term: a term's entries are then a slice.
        order, df = np.argsort(terms), np.bincount(terms, minlength=len(self._numbers))
        self._starts = np.concatenate([[0], df.cumsum()])
        self._rows = np.repeat(np.arange(self._size, dtype=np.int32), distinct)[order]
        self._counts = np.asarray(counts)[order]
        self._idf = np.log(1 + (self._size - df + 0.5) / (df + 0.5))
        relative = np.array([stored_length(n) for n in lengths]) / (np.mean(lengths) or 1)
        self._damping = K1 * (1 - B + B * relative)

    def search(self, terms: Iterable[str], limit: int) -> list[tuple[int, float]]:
        """The best (row, score) pairs with a positive score. Ties go to the earlier row."""
        scores = np.zeros(self._size)
        for number in (self._numbers[term] for term in terms if term in self._numbers):
            entries = slice(self._starts[number], self._starts[number + 1])
            rows, tf = self._rows[entries], self._counts[entries]
            scores[rows] += self._idf[number] * tf / (tf + self._damping[rows])
        cutoff = np.partition(scores, -limit)[-limit] if limit < self._size else 0
        good = np.flatnonzero((scores >= cutoff) & (scores > 0))
        best = good[np.argsort(-scores[good], kind="stable")[:limit]]
        return list(zip(best.tolist(), scores[best].tolist(), strict=True))
