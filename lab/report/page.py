"""Fill the report's templates. They escape every value, and forbid scripts and requests."""

import math
from pathlib import Path

import jinja2

from lab.report import curves
from lab.report.viewer import EpisodeView

MAX_EPISODE_BYTES = 5_000_000  # the episode that passes this is the last one shown
MAX_CHARACTERS = 4000  # of any one text


def render(runs: list[curves.History], views: list[EpisodeView], update: int) -> str:
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent / "templates"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters |= {"number": _number, "share_of": _share_of, "clip": _clip}
    shown, size = [], 0
    for view in views:
        html = templates.get_template("episode.html.jinja").render(view=view, update=update)
        shown.append({"view": view, "html": html})
        if (size := size + len(html.encode(errors="replace"))) > MAX_EPISODE_BYTES:
            break
    values = {"runs": runs, "sections": curves.sections(runs), "shown": shown, "update": update}
    return templates.get_template("report.html.jinja").render(values)


def _number(value: float, signed: bool = False) -> str:
    style = ".2f" if 0.1 <= abs(value) < 100 else ".0f" if 100 <= abs(value) < 1e5 else ".2g"
    return format(value, "+" * signed + style).replace("-", "−") if value else "0"


def _share_of(value: float, top: float) -> float:
    """From -1 to 1, for a bar's length or a colour's depth."""
    return round(max(-1, min(value / top, 1)), 3) if math.isfinite(value) else 0


def _clip(text: str) -> str:
    cut = len(text) - MAX_CHARACTERS
    return f"{text[:MAX_CHARACTERS]} … ({cut} more characters)" if cut > 0 else text
