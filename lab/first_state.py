"""The state that a script's `main` sets up before its loop, such as a frozen teacher.

The lab calls `credit` without the loop, and `credit` may rely on that state.
"""

import inspect
import re
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from types import ModuleType
from typing import Any
from unittest import mock

from agent_opd.experiment import Run, State
from agent_opd.tools import Tools

_SETS_STATE = re.compile(r"state\.setdefault\(|state\[.+\] = ")


class _LoopReached(Exception):
    pass


def first_state(script: ModuleType, tools: Tools, stored: Mapping[str, Any]) -> State:
    """If `main` sets any, it is run up to its loop, with a Run that loads and writes nothing.
    As on a resume, it finds the `stored` entries already there."""
    state: State = dict(stored)
    if not _SETS_STATE.search(inspect.getsource(script.main)):
        return state

    def borrow(run: Run, settings: Any, *_: Any, **__: Any) -> None:
        run.settings = settings
        run.policy = tools.policy
        run.env = tools.env
        run.tools = tools
        run.state = state

    stop = mock.Mock(side_effect=_LoopReached)
    with (
        tempfile.TemporaryDirectory() as scratch,
        mock.patch.multiple(Run, __init__=borrow, remaining_updates=stop, say_once=mock.Mock()),
        suppress(_LoopReached),
    ):
        script.main(replace(tools.settings, out=scratch))
    return state
