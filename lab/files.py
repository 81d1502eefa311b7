"""Where the lab's commands put their results."""

import os
import re
from pathlib import Path

from agent_opd.worlds import InputError, check_writable, user_path

_OF_A_RUN = re.compile(
    r"config\.json|(metrics|episodes|evaluations)\.jsonl|script(-after-update-\d+)?\.py|\.lock"
    r"|checkpoint|model|adapter|tensorboard|wandb(-id)?|.*\.partial",
    re.IGNORECASE,
)


def make_folder(folder: Path) -> None:
    _check_out(folder)
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot write to {folder}: {error}. Choose another --out.") from error


def output_file(out: str, default: Path) -> Path:
    path = user_path(out) if out else default
    if (path.exists() and not path.is_file()) or not path.parent.is_dir():
        raise InputError(f"cannot write {path}. Give --out a file in a folder that exists.")
    _check_out(path)
    return path


def _check_out(path: Path) -> None:
    """Before the work begins. A name is a run's even if the run has yet to write it."""
    whole = Path(os.path.realpath(path))
    for place in (whole, *whole.parents):
        in_run = all((place.parent / name).is_file() for name in ("config.json", "script.py"))
        if in_run and _OF_A_RUN.fullmatch(place.name):
            raise InputError(f"{place} belongs to a run. Choose another --out.")
    check_writable(path)


def write_text(path: Path, text: str) -> None:
    """An older file stays until this one is whole."""
    partial = path.with_name(f".{path.name}.new")
    try:
        # A task's text may hold half a surrogate pair, which UTF-8 cannot encode.
        partial.write_text(text, encoding="utf-8", errors="replace")
        partial.replace(path)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}. Choose another --out.") from error
