"""The rules for text: finding the code or the answer in a reply, and marking the answer."""

import re
import textwrap
from fractions import Fraction

from agent_opd.worlds import ENV_VERSION
from agent_opd.worlds.python import marker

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
_THOUGHT = re.compile(r"<think>.*?(?:</think>|\Z)", re.DOTALL | re.IGNORECASE)
_ANSWER_LINE = re.compile(r"^[*# ]*(?:final )?answer\**:(.+)", re.MULTILINE | re.IGNORECASE)
# The start of an answer or of code, as opposed to a sentence that only names its tag.
_OPENING = re.compile(
    r"\\boxed\s*(?:\{(?!\s*\})|\Z)"
    r"|<answer>(?![.,`](?!\d)| [a-z]{2}.*[.!]\s*\Z)"  # but not "I need no <answer> tags."
    r"|<python>(?:\w|\s*\n\s*\S)|```py\w*\s*\n"
    r"|^[*# ]*(?:final )?answer\**:\s*\Z",
    re.MULTILINE | re.IGNORECASE,
)
_NUMBER = re.compile(
    r"[-+]?(?:\d{1,3}(?:,\d{3})+|\d+)(?:\.\d+|/0*[1-9]\d*)?|[-+]?\.\d+"
    r"|[-+]?\d(?:\.\d+)?[eE][-+]\d{1,3}",
    re.ASCII,
)
_UNIT = re.compile(r"(?<=\d) [a-z]{3}[a-z ]*$")
# math-verify would drop these words as units, and add up numbers that stand side by side.
_NOT_ONE_NUMBER = re.compile(r"\b(?:or|not|hundred|thousand|[a-z]{1,6}illion)\b|^\d+(?: \d+)+$")
_ANOTHER_CHOICE = re.compile(r"(?<![\w(])\(?[A-D][.):]|^\W*(?:or|and)\b|(?:\bor |^\W*)[A-D]$")


def parse_reply(
    reply: str, prefill: str = "", answer_line: bool = False, version: int = ENV_VERSION
) -> tuple[str, bool]:
    """The first block outside the thought as the action; valid if there is exactly one. Or else
    a boxed answer or, with `answer_line`, what follows "Answer:". The last such answer counts,
    unless the reply goes on to open another answer or a block, and is cut off inside it."""
    begun = "<think>" * (prefill.count("<think>") > prefill.count("</think>"))
    before, _, after = _THOUGHT.sub("", begun + reply).rpartition("</think>")  # one never opened
    reply = after if after.strip() else before
    blocks = list(_BLOCK.finditer(reply))
    if not blocks:
        spans = _boxes(reply)
        if version >= 2:  # an empty box only names the format
            spans = [(start, end) for start, end in spans if reply[start:end].strip()]
        if answer_line and not spans:
            spans = [line.span(1) for line in _ANSWER_LINE.finditer(reply)]
        if not spans:
            return "", False
        start, end = spans[-1]
        if version >= 2 and _OPENING.search(reply, end):
            return "", False
        return f"<answer>{reply[start:end].strip()}</answer>", True
    if (answer := blocks[0]["answer"]) is not None:
        return f"<answer>{answer.strip()}</answer>", len(blocks) == 1
    code = blocks[0]["code"] or blocks[0]["fenced"] or ""
    code = re.sub(r"\A\s*```\w*\n|```\s*\Z", "", code)  # a fence within the tags
    return f"<python>{textwrap.dedent(code).strip()}</python>", len(blocks) == 1


def is_correct(prediction: str, answer: str) -> bool:
    """A choice compares by its letter, and plain numbers by their exact value, so 025 is 25.
    All else is left to math-verify."""
    prediction, answer = _undress(prediction), _undress(answer)
    if gold := re.fullmatch(r"\(?([A-D])\)?", _unwrap(answer)):
        return _choice(prediction) == gold[1]
    if (number := as_number(answer)) is not None:
        if _NOT_ONE_NUMBER.search(prediction):
            return False
        if (predicted := as_number(prediction := _UNIT.sub("", prediction))) is not None:
            return predicted == number
    return bool(prediction) and (prediction == answer or marker.equal(prediction, answer))


def _choice(text: str) -> str | None:
    """Its letter, if it names one choice. The option's text may follow, as contests print it."""
    text = re.sub(r"\\(?:[ ,;:!]|q?quad)|~", " ", text)  # LaTeX's spaces
    text = re.sub(r"\\(?:text(?:bf|rm|it)?|math(?:bf|rm))\s*\{|[{}]", "", text).strip()
    text = re.sub(r"^\([A-D]\)(?=\S)", r"\g<0> ", text)
    letter = re.fullmatch(r"\(?([A-Da-d])(?:[.):](\s.*)?)?", text, re.DOTALL)
    return letter[1].upper() if letter and not _ANOTHER_CHOICE.search(letter[2] or "") else None


def as_number(text: str) -> Fraction | None:
    """The value of a plain number or fraction. Not of a mixed number, nor of a calculation."""
    text = _unwrap(text).replace("{,}", ",").replace("−", "-").removesuffix(".")
    text = re.sub(r"\\?[$%]|\\[!,]", "", text)
    text = re.sub(r"(?<!\d)\\d?frac\{(-?\d+)\}\{(\d+)\}", r"\1/\2", text).strip()
    return Fraction(text.replace(",", "")) if len(text) < 100 and _NUMBER.fullmatch(text) else None


def _undress(text: str) -> str:
    """Without its box, Markdown's emphasis, LaTeX's delimiters and a closing full stop."""
    text = re.sub(r"\\?\$|(?<!\\)\\[()\[\]]", "", _unboxed(text))
    text = re.sub(r"(?<=\d)\s(?=\d{3}\b)", "", text)  # as in 1 200
    text = text.replace("°", r"^\circ")
    return text.strip().removesuffix(".").strip("*_` \n").removesuffix(".")


def _unwrap(text: str) -> str:
    text = _unboxed(text)
    return re.sub(r"\\(?:text|textbf|mathrm|mathbf)\{([^{}]*)\}", r"\1", text).strip()


def _unboxed(text: str) -> str:
    """What the last box holds. That is nothing if a closed box is followed by an open one."""
    spans = _boxes(text)
    if not spans:
        return text
    start, end = spans[-1]
    return "" if "\\boxed" in text[end:] else text[start:end]


def _boxes(text: str) -> list[tuple[int, int]]:
    """Where the content of each closed box starts and ends, however deep its braces nest."""
    spans = []
    opened = []
    for brace in re.finditer(r"\\boxed\s*\{|\\.|[{}]", text) if "\\boxed" in text else ():
        if brace[0] == "{" or brace[0].startswith("\\boxed"):
            opened.append(brace)
        elif brace[0] == "}" and opened and (start := opened.pop())[0] != "{":
            spans.append((start.end(), brace.start()))
    return spans
