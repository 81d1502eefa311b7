"""The state that a script's `main` sets up before its loop, such as a frozen teacher.

The lab calls `credit` without the loop, and `credit` may rely on that state.
"""

import inspect
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest import mock

from agent_opd.experiment import Run, State, training_tasks
from agent_opd.runfolder import RunFolder
from agent_opd.tools import Tools
from envs import Task


def first_state(script: ModuleType, tools: Tools, stored: Mapping[str, Any]) -> State:
    """If `main` sets any, it is run up to its loop, with a Run that loads and writes nothing.
    As on a resume, it finds the `stored` entries already there."""
    state: State = dict(stored)
    before_the_loop = inspect.getsource(script.main).partition("remaining_updates")[0]
    if before_the_loop.count("state") <= "policy, state = run.policy, run.state".count("state"):
        return state

    def borrow(run: Run, settings: Any, *_: Any, **__: Any) -> None:
        run.settings = settings
        run.policy = tools.policy
        run.env = tools.env
        run.tools = tools
        run.state = state
        run.folder = RunFolder(Path(settings.out))

    def tasks(run: Run, update: int) -> list[Task]:
        return training_tasks(tools.env.tasks("train"), update, run.settings)

    stop = mock.Mock(side_effect=StopIteration)
    with (
        tempfile.TemporaryDirectory() as scratch,
        mock.patch.multiple(Run, __init__=borrow, tasks=tasks, remaining_updates=stop),
        mock.patch.object(Run, "say_once"),
        suppress(StopIteration, AttributeError),  # the second, for what only a real Run has
    ):
        script.main(replace(tools.settings, out=scratch))
    return state
