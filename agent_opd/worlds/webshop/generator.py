"""A small invented catalogue, as rows of the official files."""

import itertools
import random

from agent_opd.worlds.tables import Row
from agent_opd.worlds.webshop.catalogue import Product, parse_products

KINDS = {
    "Clothing": ["shirt", "jacket", "scarf", "apron"],
    "Shoes": ["boots", "sandals", "slippers", "sneakers"],
    "Home": ["blanket", "pillow", "curtain", "rug"],
    "Accessories": ["backpack", "wallet", "belt", "hat"],
}
QUALITIES = ["waterproof", "handmade", "recycled", "washable", "vintage", "organic", "padded"]
COLOURS = ["black", "blue", "brown", "green", "pink", "purple", "red", "white", "yellow"]
SIZES = ["mini", "small", "medium", "large", "jumbo"]


def generate_products() -> list[Product]:
    """Every kind in every quality, each in five colours and four sizes: 2,240 goals."""
    rng, rows, notes = random.Random(0), [], {}
    kinds = [(department, kind) for department, names in KINDS.items() for kind in names]
    pairs = list(itertools.product(kinds, QUALITIES))
    for number, ((department, kind), quality) in enumerate(rng.sample(pairs, len(pairs))):
        asin, title = f"9{number:09d}", f"{quality} {kind}"
        offered = {"color": rng.sample(COLOURS, 5), "size": rng.sample(SIZES, 4)}
        item = {
            "asin": asin,
            "name": title,
            "full_description": f"Our {title}.",
            "small_description": [quality],
            "query": kind,
            "product_category": f"{department} › {kind}",
            "pricing": f"${rng.choice([9, 14, 19, 24, 29])}.50",
            "customization_options": {
                group: [{"value": value} for value in values] for group, values in offered.items()
            },
        }
        wanted = [quality, kind]  # with the kind, so that no other product can score 1
        note = {"attributes": wanted, "instruction_attributes": wanted}
        rows.append(Row(f"generated product {asin}", item))
        notes[asin] = Row(rows[-1].where, note | {"instruction": f"Find me {title}"})
    return parse_products(rows, notes)
