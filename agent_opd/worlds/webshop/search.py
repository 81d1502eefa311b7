"""The shop's search: a close copy of Lucene's English analysis and BM25, without Java."""

import re
from functools import lru_cache

from agent_opd.worlds.bm25 import Index
from agent_opd.worlds.webshop.catalogue import Product

STOP_WORDS = {
    *("a", "an", "and", "are", "as", "at", "be", "but", "by", "for", "if", "in", "into", "is"),
    *("it", "no", "not", "of", "on", "or", "such", "that", "the", "their", "then", "there"),
    *("these", "they", "this", "to", "was", "will", "with"),
}
_LETTER = r"[^\W\d_]"
_JOINER = rf"(?<={_LETTER})[.:'’](?={_LETTER})|(?<=\d)[.,;'’](?=\d)"  # as in u.s.a and 1,000.5
_WORD = re.compile(rf"\w+(?:(?:{_JOINER})\w+)*|[©®™▶◀⭐\u2600-\u27bf\U0001f300-\U0001faff]")
_MAX_HITS = 50


class Search:
    def __init__(self, products: list[Product]) -> None:
        from nltk.stem.porter import PorterStemmer  # slow to import, and only the shop needs it

        self._stem = lru_cache(100_000)(PorterStemmer(PorterStemmer.MARTIN_EXTENSIONS).stem)
        self._products = sorted(products, key=lambda product: product.asin)  # for ties
        self._index = Index((self.terms(_document(p)) for p in self._products), _stored_length)

    def terms(self, text: str) -> list[str]:
        words = (word.removesuffix("'s").removesuffix("’s") for word in _WORD.findall(text.lower()))
        return [self._stem(word) for word in words if word not in STOP_WORDS]

    def hits(self, query: str) -> list[tuple[Product, float]]:
        found = self._index.search(self.terms(query), _MAX_HITS)
        return [(self._products[row], score) for row, score in found]


def _document(product: Product) -> str:
    options = ", and ".join(f"{name}: {', '.join(x)}" for name, x in product.options.items())
    return " ".join([product.title, product.description, *product.bullets[:1], options])


def _stored_length(length: int) -> int:
    """Lucene keeps a length in one byte: beyond 24, only the excess's four highest bits."""
    excess = max(length - 24, 0)
    dropped = max(excess.bit_length() - 4, 0)
    return length - excess + (excess >> dropped << dropped)
