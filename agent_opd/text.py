"""Tasks that the model cannot read, and replies that the environment cannot."""

import heapq
import shlex

from agent_opd.chat import Chat, Prompt
from agent_opd.settings import Settings
from agent_opd.stepping import Worlds
from envs import Env, Task


def check_prompts_fit(chat: Chat, env: Env, tasks: list[Task], settings: Settings) -> None:
    """Make the first prompt of the longest tasks, which raises if one cannot be made to fit."""
    limit = settings.max_prompt_tokens

    def first_prompt(task: Task) -> Prompt:
        with Worlds(env, settings.env_seconds) as worlds:
            (seen,) = worlds.reset({task: task})
            return chat.prompt(worlds[task], task, [], seen, limit)

    def tokens(task: Task) -> int:
        return len(chat.encode(task.text))

    # A token has at least one byte, so few tasks need to be tokenised.
    size = {task: len(task.text.encode(errors="replace")) for task in tasks}
    largest = max(tasks, key=size.__getitem__)
    room = limit - len(first_prompt(largest).ids) + tokens(largest)
    for task in heapq.nlargest(4, (task for task in tasks if size[task] > room), key=tokens):
        first_prompt(task)


def format_warning(valid_share: float, settings: Settings) -> str:
    if valid_share >= 0.5:
        return ""
    flags = ["--model", settings.model, "--env", settings.env, "--data", settings.data]
    return (
        f"Warning: only {valid_share:.0%} of the replies are well formed. Teach the model the "
        f"format with a warm start: python -m lab warmstart {shlex.join(flags)} --out FOLDER"
    )
