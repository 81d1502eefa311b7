"""--help, written from the comments of a settings class: by topic, and with the paper's values."""

import inspect
import re
import shutil
import sys
import textwrap
from contextlib import suppress
from dataclasses import fields
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import tyro

_OWN = "This script"
_INDENT = 28


def help_text(defaults: Any, paper: Any) -> str:
    topics, comments = _read_comments(type(defaults))
    sections: dict[str, list[str]] = {_OWN: []}
    for field in fields(defaults):
        if tyro.conf.Suppress in get_args(field.type):
            continue
        ours, theirs = getattr(defaults, field.name), getattr(paper, field.name)
        flag, about = field.name.replace("_", "-"), comments.get(field.name, "")
        if get_origin(field.type) is Literal:
            about += f" ({', '.join(map(str, get_args(field.type)))})"
        if ours != theirs and field.name != "preset":
            about += f" [paper: {_shown(theirs)}]"
        if ours is True:
            about += f"; on, unless --no-{flag}"
        left = f"  --{flag}" if isinstance(ours, bool) else f"  --{flag} {_shown(ours)}"
        sections.setdefault(topics.get(field.name, _OWN), []).append(_row(left, about.strip("; ")))
    about = " ".join((type(defaults).__doc__ or "").split())
    about += (
        f" Flags are shown with their defaults for --env {defaults.env} --preset {defaults.preset},"
        " and with the paper preset's where those differ."
    )
    parts = [f"usage: {Path(sys.argv[0]).name} [FLAGS]", textwrap.fill(about, _width())]
    parts += ["\n".join([f"{topic}:", *rows]) for topic, rows in sections.items() if rows]
    return "\n\n".join(parts)


def _read_comments(cls: type) -> tuple[dict[str, str], dict[str, str]]:
    """Each field's topic, a comment that stands alone, and its own comment, beside or above it."""
    topics: dict[str, str] = {}
    comments: dict[str, str] = {}
    for parent in reversed(cls.__mro__):
        with suppress(OSError, TypeError):  # a class without a source file
            topic, above = _OWN, ""
            for line in inspect.getsource(parent).splitlines():
                if found := re.match(r"    (\w+): .*?(?:  # (.*))?$", line):
                    topics.setdefault(found[1], topic)
                    comments[found[1]] = found[2] or above
                elif above and not line.strip():
                    topic = above.rstrip(".")
                above = line[6:] if line.startswith("    # ") else ""
    return topics, comments


def _row(left: str, about: str) -> str:
    lines = textwrap.wrap(about, _width() - _INDENT, break_on_hyphens=False) or [""]
    if len(left) > _INDENT - 2:
        lines.insert(0, "")
    return left.ljust(_INDENT) + f"\n{' ' * _INDENT}".join(lines)


def _shown(value: Any) -> str:
    return ("on" if value else "off") if isinstance(value, bool) else str(value) or '""'


def _width() -> int:
    return max(min(shutil.get_terminal_size().columns, 110), 60)
