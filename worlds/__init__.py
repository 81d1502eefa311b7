"""What the wrappers in envs.py wrap: simulators, data readers and task generators. No torch."""


class InputError(Exception):
    """A setting, file or package that the user must mend. The message names cause and cure."""
