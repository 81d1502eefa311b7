"""What the wrappers in envs.py wrap: simulators, data readers and task generators. No torch."""

import os
from pathlib import Path


class InputError(Exception):
    """A setting, file or package that the user must mend. The message names cause and cure."""


def user_path(text: str) -> Path:
    """A path as a user typed it, with ~ expanded. One that the system cannot look up is refused."""
    path = Path(os.path.expanduser(text))
    try:
        path.exists()
    except OSError as error:
        raise InputError(f"cannot use the path {text}: {error.strerror}.") from error
    return path
