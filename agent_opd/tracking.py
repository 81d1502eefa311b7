"""Weights & Biases or TensorBoard, through accelerate. metrics.jsonl is written either way."""

import importlib.util
import secrets
from pathlib import Path
from typing import Any

from agent_opd import parallel, runconfig
from agent_opd.settings import Settings
from agent_opd.worlds import InputError


def check_installed(name: str) -> None:
    if name != "none" and importlib.util.find_spec(name) is None:
        raise InputError(f"--track {name} needs that package: pip install {name}")


def start(settings: Settings, folder: Path, update: int) -> Any:
    """A tracker with log(metrics, step) and finish(), or None. Its curves go on after `update`."""
    if settings.track == "none" or parallel.rank():
        return None
    from accelerate import PartialState
    from accelerate.tracking import TensorBoardTracker, WandBTracker

    PartialState(cpu=settings.device == "cpu")  # the trackers' loggers need it to exist
    if settings.track == "tensorboard":
        tracker = TensorBoardTracker("tensorboard", folder, purge_step=update and update + 1)
    else:
        if not (folder / "wandb-id").exists():
            (folder / "wandb-id").write_text(secrets.token_hex(8), encoding="utf-8")
        identity = (folder / "wandb-id").read_text(encoding="utf-8")
        options = {"id": identity, "resume": "allow", "name": folder.name, "dir": folder}
        tracker = WandBTracker("agent-opd", config=runconfig.recorded(settings), **options)
    try:
        tracker.start()
    except Exception as error:  # a missing login, or no network
        raise InputError(
            f"--track {settings.track} did not start: {error}. Mend that, then use --resume."
        ) from error
    return tracker
