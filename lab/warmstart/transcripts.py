"""Won episodes from a run folder or a transcript file, checked by playing them again."""

from dataclasses import dataclass

from agent_opd.worlds import InputError, user_path
from agent_opd.worlds.tables import Row, read_rows
from envs import Env, Observation, Task
from lab.privileged import replay


@dataclass
class Shown:
    """An episode to imitate."""

    task: Task
    seen: list[Observation]  # the first, then the reply to each action
    actions: list[str]  # as played
    replies: list[str | None]  # per turn: "" is its action with no reasoning, None is not shown


def read_wins(name: str, env: Env, tasks: list[Task], prefill: str) -> dict[Task, list[Shown]]:
    path = user_path(name)
    if path.is_dir():
        path /= "episodes.jsonl" if (path / "config.json").exists() else "transcripts.jsonl"
    if not path.is_file():
        raise InputError(f"--episodes: there is no file {path}.")
    by_id, wins = {task.id: task for task in tasks}, dict[Task, list[Shown]]()
    for row in read_rows(path):
        task_id = row.text("task.id" if isinstance(row.get("task"), dict) else "task")
        won, turns = row.get("won"), row.get("turns")
        if not isinstance(won, bool | None):
            raise row.error(f'its "won" is {won!r}, not true or false')
        if not isinstance(turns, list) or not turns:
            raise row.error('it has no list of "turns"')
        if task_id not in by_id:
            raise row.error(
                f"{task_id} is no training task of this --env and --data (`lab evaluate "
                "--eval-split train` plays those)"
            )
        if not all(isinstance(turn, dict) for turn in turns):
            raise row.error('each turn must be an object with a "reply" or an "action"')
        actions, replies = zip(
            *(_turn(Row(row.where, x), env, prefill) for x in turns), strict=True
        )
        if won is False:
            continue
        seen = replay(env, by_id[task_id], actions)
        if len(seen) <= len(actions) or not seen[-1].won:
            raise row.error("played again, its actions do not win with the last one")
        if any(reply is not None for reply in replies):
            shown = Shown(by_id[task_id], seen, list(actions), list(replies))
            wins.setdefault(shown.task, []).append(shown)
    if not wins:
        raise InputError(f"--episodes: {path} has no won episode with a well-formed reply.")
    return wins


def _turn(turn: Row, env: Env, prefill: str) -> tuple[str, str | None]:
    """A badly formed reply is played, and never shown."""
    reply, action = (turn.get(name) for name in ("reply", "action"))
    if reply is None and action is None and turn.get("valid") is False:
        return "", None  # a model that wrote nothing
    if reply is None:
        return turn.text("action"), ""
    reply = turn.as_text(reply, "reply")
    parsed, valid = env.parse(reply, prefill)
    # Without a thought, a reply is well formed only after a chat template that closed one.
    return parsed, reply if valid else "" if turn.get("valid") is True else None
