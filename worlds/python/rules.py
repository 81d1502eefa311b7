"""The rules for text: finding the code or the answer in a reply, and marking the answer."""

import re
import textwrap
from fractions import Fraction

SKILLS = (
    "[Privileged skills]\n"
    "Let the interpreter do every calculation, however easy it looks, and print each result.\n"
    "Before you answer, read the problem again and check that no step of it is left."
)
_BLOCK = re.compile(
    r"<python>(?P<code>.*?)</python>|```py(?:thon)?[ \t]*\n(?P<fenced>.*?)```"
    r"|<answer>(?P<answer>.*?)</answer>",
    re.DOTALL | re.IGNORECASE,
)
_BOXED = re.compile(r"\\boxed\s*\{((?:[^{}]|\{[^{}]*\})*)\}")
_NUMBER = re.compile(r"[-+]?(?:\d{1,3}(?:,\d{3})+|\d+)(?:\.\d+|/0*[1-9]\d*)?|[-+]?\.\d+", re.ASCII)


def parse_reply(reply: str) -> tuple[str, bool]:
    """The first block as the action, or else a boxed answer; valid if there is exactly one."""
    blocks = list(_BLOCK.finditer(reply))
    if not blocks:
        boxed = _BOXED.findall(reply)
        return (f"<answer>{boxed[-1].strip()}</answer>", True) if boxed else ("", False)
    if (answer := blocks[0]["answer"]) is not None:
        return f"<answer>{answer.strip()}</answer>", len(blocks) == 1
    code = blocks[0]["code"] or blocks[0]["fenced"] or ""
    code = re.sub(r"\A\s*```\w*\n|```\s*\Z", "", code)  # a fence within the tags
    return f"<python>{textwrap.dedent(code).strip()}</python>", len(blocks) == 1


def is_correct(prediction: str, answer: str) -> bool:
    """Numbers compare by value, so 025 is 25. A choice compares by its letter."""
    if (number := as_number(answer)) is not None:
        return as_number(prediction) == number
    letter = re.fullmatch(r"\(?([A-Da-d])(?:[.):](?:\s.*)?)?", _unwrap(prediction), re.DOTALL)
    return letter is not None and letter[1].upper() == answer


def as_number(text: str) -> Fraction | None:
    text = _unwrap(text).replace("{,}", ",").replace("−", "-").removesuffix(".")
    text = re.sub(r"\\d?frac\{(-?\d+)\}\{(\d+)\}", r"\1/\2", re.sub(r"\\?[$%]|\\[!,]", "", text))
    text = text.strip()
    return Fraction(text.replace(",", "")) if len(text) < 100 and _NUMBER.fullmatch(text) else None


def _unwrap(text: str) -> str:
    text = (_BOXED.findall(text) or [text])[-1]
    return re.sub(r"\\(?:text|textbf|mathrm)\{([^{}]*)\}", r"\1", text).strip()
