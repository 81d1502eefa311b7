"""Where the lab's commands put their results."""

from pathlib import Path

from worlds import InputError, user_path


def make_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot write to {folder}: {error}. Choose another --out.") from error


def output_file(out: str, default: Path) -> Path:
    path = user_path(out) if out else default
    if (path.exists() and not path.is_file()) or not path.parent.is_dir():
        raise InputError(f"cannot write {path}. Give --out a file in a folder that exists.")
    return path


def write_text(path: Path, text: str) -> None:
    """An older file stays until this one is whole."""
    partial = path.with_name(f".{path.name}.new")
    try:
        # A task's text may hold half a surrogate pair, which UTF-8 cannot encode.
        partial.write_text(text, encoding="utf-8", errors="replace")
        partial.replace(path)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}. Choose another --out.") from error
