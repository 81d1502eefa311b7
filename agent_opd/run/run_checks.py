"""Signs that a run will waste its time: prompts that cannot fit, a full disk, nothing to learn."""

import heapq
import shlex
import shutil
from pathlib import Path

from agent_opd.model.chat import Chat, Prompt
from agent_opd.rollout.env_pool import EnvPool
from agent_opd.settings import Settings
from common import Metrics, Policy
from envs import Env, Task

_LONGEST_TASKS = 4  # how many are tried, of those that may be too long
_TIED_UPDATES = 3  # how many updates in a row must tie before we warn


def check_prompts_fit(chat: Chat, env: Env, tasks: list[Task], settings: Settings) -> None:
    """Build the first prompts of the longest tasks, which raises if one cannot be made to fit."""

    def count_bytes(task: Task) -> int:
        return len(task.text.encode(errors="replace"))

    def count_tokens(task: Task) -> int:
        return len(chat.encode(task.text))

    largest = max(tasks, key=count_bytes)
    prompt = _first_prompt(chat, env, largest, settings)
    other_tokens = len(prompt.ids) - count_tokens(largest)
    room_for_task = settings.max_prompt_tokens - other_tokens

    # A token has at least one byte, so most tasks are seen to fit without being tokenised.
    doubtful = [task for task in tasks if count_bytes(task) > room_for_task]
    for task in heapq.nlargest(_LONGEST_TASKS, doubtful, key=count_tokens):
        _first_prompt(chat, env, task, settings)


def _first_prompt(chat: Chat, env: Env, task: Task, settings: Settings) -> Prompt:
    with EnvPool(env, settings.env_seconds) as pool:
        observation = pool.reset({task: task})[0]
        return chat.prompt(pool[task], task, [], observation, settings.max_prompt_tokens)


def disk_warning(policy: Policy, folder: Path) -> str:
    """Return a warning if the run's files will not fit on the disk, and otherwise ""."""
    checkpoint = 3 * sum(weight.nbytes for weight in policy.weights)  # with AdamW's two moments
    final_model = 4 * policy.model.num_parameters()  # in float32
    needed = 2 * checkpoint + final_model  # The old checkpoint stays until the new one is whole.

    existing = folder.resolve()
    while not existing.exists():
        existing = existing.parent
    free = shutil.disk_usage(existing).free
    if needed <= free:
        return ""
    return (
        f"Warning: the run needs {needed / 2**30:.1f} GiB of disk, and {existing} has only "
        f"{free / 2**30:.1f} free. Make room, or change --out."
    )


def format_warning(valid_share: float, settings: Settings) -> str:
    """Return a warning if most replies are badly formed, and otherwise ""."""
    if valid_share >= 0.5:
        return ""
    flags = ["--model", settings.model, "--env", settings.env, "--data", settings.data]
    return (
        "Warning: most replies are badly formed. Teach the model the format with a warm start:\n"
        f"  python -m lab warmstart {shlex.join(flags)} --out FOLDER"
    )


def update_warnings(history: list[Metrics], settings: Settings) -> list[str]:
    """Return the warnings about the latest update."""
    latest = history[-1]
    warnings = []
    about_format = format_warning(latest["train/valid_share"], settings)
    if about_format and history[0]["train/valid_share"] >= 0.5:
        warnings.append(
            "Warning: most replies are badly formed, though at first they were not. The model has\n"
            "collapsed. Lower --learning-rate or, if a teacher reads a hint, set --teacher-rate 0."
        )
    elif about_format:
        warnings.append(about_format)
    if latest["train/shortened_share"] > 0.5:
        warnings.append("Warning: most prompts were shortened. Raise --max-prompt-tokens.")
    if latest["train/cut_off_share"] > 0.5:
        warnings.append(
            "Warning: most replies were cut off. Raise --max-new-tokens, or add --stop-at-action\n"
            "if they run on after their action (see episodes.jsonl)."
        )

    with_skips = [metrics["update"] for metrics in history if metrics["train/skipped_share"] > 0]
    if with_skips:
        warnings.append(
            f"Warning: optimiser steps were skipped in update {with_skips[0]} for a non-finite "
            "gradient.\nFor later updates, see train/skipped_share in metrics.jsonl."
        )

    tied_updates = sum(metrics["train/tied_share"] == 1 for metrics in history[-_TIED_UPDATES:])
    if tied_updates == _TIED_UPDATES and settings.needs_groups:
        if latest["train/success"] > 0.5:
            advice = "The model may have mastered these tasks."
        else:
            advice = "Try a stronger --model, more --max-turns or a larger --group-size."
        warnings.append(
            f"Warning: for {_TIED_UPDATES} updates, every group's episodes have tied in reward, "
            f"which gives GRPO nothing\nto learn from. {advice}"
        )
    return warnings
