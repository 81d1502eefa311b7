"""A purchase's score, from 0 to 1. The original's quirks are kept, so that results compare."""

import re
from dataclasses import dataclass
from difflib import SequenceMatcher

from agent_opd.worlds.webshop.catalogue import Product
from agent_opd.worlds.webshop.goals import Goal
from agent_opd.worlds.webshop.search import STOP_WORDS

_COLOUR_NAMES = """
    alabaster apricot aqua ash asphalt azure banana beige black blue blush bordeaux bronze brown
    burgundy camel camo caramel champagne charcoal cheetah chestnut chocolate christmas coffee
    cognac copper coral cranberry cream crystal dark denim eggplant elephant espresso fuchsia gold
    granite grape graphite grass gray green grey heather indigo ivory ivy khaki lavender lemon
    leopard light lilac lime magenta maroon mauve merlot midnight mint mocha multicolor mushroom
    mustard natural navy nude olive orange peach pewter pink plum purple rainbow red rose royal
    rust sand sapphire seashell silver skull slate steel stone stonewash sunflower tan taupe teal
    tiger turquoise violet walnut wheat white wine yellow
"""
_COLOURS = _COLOUR_NAMES.split()


@dataclass(frozen=True)
class Grade:
    attributes_met: int
    options_met: int
    price_met: bool
    type_factor: float
    score: float


def grade(goal: Goal, wanted: Product, bought: Product, price: float, chosen: list[str]) -> Grade:
    texts = [text.lower() for text in (bought.title, bought.description, " ".join(bought.bullets))]
    attributes = sum(
        any(similar(has, attribute) for has in bought.attributes)
        or any(attribute in text for text in texts)
        for attribute in goal.attributes
    )
    asked = goal.options.items() if isinstance(goal.options, dict) else goal.options
    options = sum(any(meets(value, option) for value in chosen) for option in asked)
    cheap, factor = price <= goal.price_upper, _type_factor(wanted, bought)
    share = (attributes + options + cheap) / (len(goal.attributes) + len(goal.options) + 1)
    return Grade(attributes, options, cheap, factor, factor * share)


def meets(value: str, option: str | tuple[str, str]) -> bool:
    return similar(_colour_in(value), _colour_in(option))


def _colour_in(option: str | tuple[str, str]) -> str:
    """In a text, any substring counts, so "rectangular" is tan. In a pair, only a whole member."""
    return next((colour for colour in _COLOURS if colour in option), str(option))


def similar(bought: str, wanted: str) -> bool:
    """The token-set ratio is above 85. A subset of the other's words always passes."""
    a, b = _words(bought), _words(wanted)
    shared = sorted(a & b)
    c, x, y = (" ".join(shared + sorted(rest)) for rest in (set(), a - b, b - a))
    ratios = (SequenceMatcher(None, *pair).ratio() for pair in ((c, x), (c, y), (x, y)))
    return bool(a and b) and any(round(100 * ratio) > 85 for ratio in ratios)


def _words(text: str) -> set[str]:
    return set(re.sub(r"\W", " ", re.sub("[\x80-\xff]", "", text)).lower().split())


def nouns(product: Product) -> list[str]:
    """Ours: every word of the title but the stop words. The original asks spaCy."""
    return [w for w in re.findall("[a-z]{2,}", product.title.lower()) if w not in STOP_WORDS]


def _type_factor(wanted: Product, bought: Product) -> float:
    named = nouns(wanted)
    overlap = len({*named} & {*nouns(bought)}) / len(named) if named else 0.2
    if overlap < 0.1:
        return 0.1 if overlap else 0.0
    ours, theirs = ({name.strip() for name in p.category.split("›")} for p in (wanted, bought))
    return 1.0 if overlap > 0.2 or wanted.query == bought.query or len(ours & theirs) > 1 else 0.5
