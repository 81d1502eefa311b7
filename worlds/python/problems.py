"""Problems from the layouts of GSM8K, AIME and GPQA, and invented arithmetic in GSM8K's."""

import hashlib
import random
import re
from dataclasses import dataclass

from worlds import InputError, hub, user_path
from worlds.python.rules import as_number
from worlds.tables import Row, data_files, data_set_of, held_out, read_rows, split_of

_OFFICIAL = "openai/gsm8k", [f"main/{split}-00000-of-00001.parquet" for split in ("train", "test")]
OPENINGS = {"*": "Multiply {a} by {b}", "+": "Add {a} and {b}", "**2+": "Square {a} and add {b}"}
CLOSINGS = {"*": "multiply by", "+": "add", "-": "subtract"}


@dataclass(frozen=True)
class Problem:
    text: str
    answer: str  # a number, or a choice's letter
    source: str  # the data set
    calculations: list[str]  # those of the worked solution, if there is one

    @property
    def id(self) -> str:
        return f"{self.source}/{hashlib.sha256(self.text.encode()).hexdigest()[:16]}"


def load(data: str) -> dict[str, list[Problem]]:
    """By split. `data` is "generated", "official" (GSM8K) or a folder. A file whose name gives no
    split, such as aime24.jsonl, is a test."""
    if data == "generated":
        return held_out(_generate())
    paths = hub.fetch(*_OFFICIAL) if data == "official" else data_files(user_path(data))
    splits: dict[str, list[Problem]] = {}
    for path in paths:
        source = "gsm8k" if data == "official" else data_set_of(path)
        problems = [parse_problem(row, source) for row in read_rows(path)]
        splits.setdefault(split_of(path) or "test", []).extend(problems)
    if not splits:
        raise InputError(f"--data: {data} has no problems in JSON lines, JSON, CSV or parquet.")
    return held_out(splits)


def parse_problem(row: Row, source: str) -> Problem:
    if row.get("correct_answer", "incorrect_answer_1") is not None:
        return _multiple_choice(row, source)
    messages = row.get("prompt")
    if isinstance(messages, list) and row.get("question", "problem") is None:
        text = Row(row.where, messages[-1]).text("content")
    else:
        text = row.text("question", "problem")
    solution, _, answer = row.text("answer", "reward_model.ground_truth").rpartition("####")
    if as_number(answer) is None:
        raise row.error(f"its answer {answer.strip()[:40]!r} is not a number")
    calculations = re.findall(r"<<([\d.+\-*/() ]+)=[^<>]*>>", solution)
    return Problem(text, answer.strip(), source, calculations)


def _multiple_choice(row: Row, source: str) -> Problem:
    question = row.text("question")
    choices = [row.text("correct_answer"), *(row.text(f"incorrect_answer_{n}") for n in (1, 2, 3))]
    order = random.Random(question).sample(range(4), 4)  # else the answer is always A
    listed = [f"{letter}. {choices[index]}" for letter, index in zip("ABCD", order, strict=True)]
    text = "\n".join([question, *listed, "Answer with the letter."])
    return Problem(text, "ABCD"[order.index(0)], source, [])


def _generate() -> dict[str, list[Problem]]:
    """Two steps on two-digit numbers: beyond a tiny model's head, and easy with the tool."""
    rng, rows = random.Random(0), dict[str, Row]()
    while len(rows) < 7024:
        a, b, c = (rng.randrange(11, 100) for _ in range(3))
        first, second = rng.choice(list(OPENINGS)), rng.choice(list(CLOSINGS))
        middle = {"*": a * b, "+": a + b, "**2+": a**2 + b}[first]
        result = {"*": middle * c, "+": middle + c, "-": middle - c}[second]
        question = f"{OPENINGS[first].format(a=a, b=b)}, then {CLOSINGS[second]} {c}."
        steps = f"<<{a}{first}{b}={middle}>> <<{middle}{second}{c}={result}>>"
        if result > 0:
            fields = {"question": question, "answer": f"{steps}\n#### {result}"}
            rows[question] = Row("generated", fields)
    problems = [parse_problem(row, "arithmetic") for row in rows.values()]
    return {"test": problems[:512], "validation": problems[512:1024], "train": problems[1024:]}
