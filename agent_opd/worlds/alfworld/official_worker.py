"""The child process of official.Pool: plays games in the alfworld package until its input ends."""

import json
import os
import signal
import sys
from typing import Any


def _answer(request: dict, seats: dict[int, Any]) -> dict:
    import textworld
    from alfworld.agents.environment.alfred_tw_env import AlfredDemangler
    from textworld.envs import PddlEnv

    seat = request["seat"]
    if seat not in seats:
        # No expert plan is asked for: the planner can run for minutes, and the expert can raise.
        wanted = textworld.EnvInfos(won=True, admissible_commands=True)
        seats[seat] = AlfredDemangler(PddlEnv(wanted))
    if "game" in request:
        seats[seat].load(request["game"])
        state = seats[seat].reset()
    else:
        state, _, _ = seats[seat].step(request["command"])
    return {"text": state.feedback, "admissible": state.admissible_commands, "won": state.won}


def _serve() -> None:
    for name in {"SIGINT", "SIGTERM", "SIGHUP"} & set(dir(signal)):  # the parent first saves
        signal.signal(getattr(signal, name), signal.SIG_IGN)
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # what the planner prints must not mix with them
    seats: dict[int, Any] = {}
    for line in sys.stdin:
        try:
            answer = _answer(json.loads(line), seats)
        except (Exception, SystemExit) as error:  # the PDDL translator exits on bad input
            answer = {"error": f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"}
        print(json.dumps(answer), file=answers, flush=True)


if __name__ == "__main__":
    try:
        _serve()
    except BrokenPipeError:  # the parent was killed
        os._exit(1)
