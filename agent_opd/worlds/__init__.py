"""What the wrappers in envs.py wrap: simulators, data readers and task generators. No torch."""

import os
from pathlib import Path

# The version of the environments' rules, as in Gymnasium's -v1. A run keeps the one it began with.
# Version 2 leaves out a table's totals, accepts an answer's aliases, searches text without spaces,
# marks no answer that is cut off, and judges a Gymnasium goal that pays less than 1.
ENV_VERSION = 2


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
