"""GraphOPD's footprints beyond ALFWorld, whose rules stand in graphopd.py. All of them are ours.

Each function takes the task, the first observation, and every turn's action with the world's reply.
It never sees the agent's reasoning or the reward. Reading a key that nobody wrote is harmless.
"""

import ast
import re
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

Steps = Sequence[tuple[str, str]]


@dataclass
class Footprint:
    reads: set[str] = field(default_factory=set)  # keys of the form "entity|attribute"
    writes: set[str] = field(default_factory=set)
    goal: bool = False  # the turn acts on the task itself


def _keys(entities: Iterable[str], attribute: str) -> set[str]:
    return {f"{entity}|{attribute}" for entity in entities}


def _inside(tag: str, action: str) -> str | None:
    found = re.fullmatch(f"<{tag}>(.*)</{tag}>", action.strip(), re.DOTALL | re.IGNORECASE)
    return found[1] if found else None


# WebShop: a search shows products, a product is opened, and buying uses the options chosen there.


def _fields(page: str) -> list[str]:
    return [part.strip(" '") for part in page.lower().split("[sep]")]


def _product_ids(page: str) -> set[str]:
    ids = {part for part in _fields(page) if re.fullmatch(r"(?=.*\d)[a-z\d]{10}", part)}
    return ids if "total results" in page.lower() else set()


def webshop_footprints(task: str, start: str, steps: Steps) -> list[Footprint]:
    footprints, page, product, seen, options = [], start, "", set[str](), set[str]()
    for action, reply in steps:
        found = re.match(r"(search|click)\[(.+)\]", action.lower())
        verb, name = (found[1], found[2].strip(" '")) if found else ("", "")
        footprint, opened = Footprint(), {f"{product}|open"}
        if verb == "search":
            product, seen = "", _product_ids(reply)
            footprint.writes = {"query|text"} | _keys(seen, "seen")
        elif not name or name not in _fields(page):  # an unchanged page would prove nothing
            pass
        elif name in ("next >", "< prev", "back to search"):
            if new := _product_ids(reply) - seen:
                footprint, seen = Footprint({"query|text"}, _keys(new, "seen")), seen | new
            if name == "back to search" or "total results" in reply.lower():
                product = ""
        elif name in _product_ids(page):
            footprint, product, options = Footprint({f"{name}|seen"}, {f"{name}|open"}), name, set()
        elif product and name in ("description", "features", "reviews", "attributes"):
            footprint = Footprint(opened)
        elif product and name == "buy now":
            footprint = Footprint(opened | options, goal=True)
        elif product and (option := f"{product}|option {name.replace('|', '/')}") not in options:
            footprint, options = Footprint(opened, {option}), options | {option}
        footprints.append(footprint)
        page = reply
    return footprints


# Search-QA, and any other environment: a turn depends on the turns that first showed its words.

_COMMON_WORDS = {
    *("the", "and", "for", "was", "are", "with", "from", "that", "this", "which", "what", "when"),
    *("where", "who", "how", "has", "have", "his", "her", "its", "not"),
    *("doc", "title", "result", "information"),
}


def _terms(text: str) -> set[str]:
    return set(re.findall("[a-z0-9]{3,}", text.lower().replace("\\n", " "))) - _COMMON_WORDS


def search_footprints(task: str, start: str, steps: Steps) -> list[Footprint]:
    footprints, known, results = [], set[str](), set[str]()
    for turn, (action, reply) in enumerate(steps):
        query, answer, footprint = _inside("search", action), _inside("answer", action), Footprint()
        if query is not None and re.search(r"doc \d", reply.lower()):
            new = _terms(reply) - known - _terms(task)
            result = {f"search {turn}|result"} if new else set()
            footprint.reads = _keys(_terms(query) & known, "known")
            footprint.writes = _keys(new, "known") | result
            known, results = known | new, results | result
        elif answer is not None:  # "yes" uses no word that was found, so it uses every search
            footprint = Footprint(_keys(_terms(answer) & known, "known") or results, goal=True)
        footprints.append(footprint)
    return footprints


def word_footprints(task: str, start: str, steps: Steps) -> list[Footprint]:
    footprints, known, given, before = [], set[str](), _terms(task) | _terms(start), start
    for turn, (action, reply) in enumerate(steps):
        footprint = Footprint(goal=turn == len(steps) - 1)
        if footprint.goal or reply.lower() != before.lower():
            new = _terms(reply) - known - given
            footprint.reads = _keys(_terms(action) & known, "known")
            footprint.writes, known = _keys(new, "known"), known | new
        footprints.append(footprint)
        before = reply
    return footprints


# The Python tool: a cell depends on the cells that bound its names or printed its numbers.


def _numbers(text: str) -> set[str]:
    return {number for number in re.findall(r"\d+(?:\.\d+)?", text) if len(number) > 1}


def _names(statement: ast.stmt) -> tuple[set[str], set[str]]:
    """The names that a top-level statement loads, and those that it binds."""
    loaded, bound, local = set[str](), set[str](), set[str]()
    for node in ast.walk(statement):
        if isinstance(node, ast.Name):
            (bound if isinstance(node.ctx, ast.Store) else loaded).add(node.id)
        elif isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
            loaded.add(node.target.id)
        elif isinstance(node, ast.alias) and node.name != "*":
            bound.add(node.asname or node.name.partition(".")[0])
        elif isinstance(node, ast.arg):
            local.add(node.arg)
        elif isinstance(node, ast.For | ast.AsyncFor | ast.comprehension):
            local |= {name.id for name in ast.walk(node.target) if isinstance(name, ast.Name)}
    if isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
        return loaded - local, {statement.name}
    return loaded - local, bound - local


def _statements(code: str) -> list[ast.stmt] | None:
    try:
        with warnings.catch_warnings(action="ignore"):  # of the model's style
            return ast.parse(code).body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None


def python_footprints(task: str, start: str, steps: Steps) -> list[Footprint]:
    footprints, variables, values = [], set[str](), set[str]()
    for action, reply in steps:
        code, answer, footprint = _inside("python", action), _inside("answer", action), Footprint()
        if answer is not None:
            reads = _keys(_numbers(answer) & values, "value") or {"stdout|text"}
            footprint = Footprint(reads, goal=True)
        elif code and "Traceback" not in reply and (cell := _statements(code)) is not None:
            used, bound = set[str](), set[str]()
            for loads, binds in map(_names, cell):
                used, bound = used | (loads & variables) - bound, bound | binds
            new = _numbers(reply) - values - _numbers(task)
            footprint.reads = _keys(used, "var") | _keys(_numbers(code) & values, "value")
            footprint.writes = _keys(bound, "var") | _keys(new, "value")
            footprint.writes |= {"stdout|text"} if reply.strip() else set()
            variables, values = variables | bound, values | new
        footprints.append(footprint)
    return footprints


OTHER_ENVS = {
    "webshop": webshop_footprints,
    "searchqa": search_footprints,
    "python": python_footprints,
}
