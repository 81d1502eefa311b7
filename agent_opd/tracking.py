"""Weights & Biases or TensorBoard, through accelerate. metrics.jsonl is written either way."""

import importlib.util
import secrets
from dataclasses import asdict
from pathlib import Path
from typing import Any

from agent_opd.settings import Settings
from agent_opd.worlds import InputError


def check_installed(name: str) -> None:
    if name != "none" and importlib.util.find_spec(name) is None:
        raise InputError(f"--track {name} needs that package: pip install {name}")


def start(settings: Settings, folder: Path, first_update: int) -> Any:
    """A tracker with log(metrics, step) and finish(). A resumed run continues its curves."""
    from accelerate import PartialState
    from accelerate.tracking import TensorBoardTracker, WandBTracker

    PartialState(cpu=settings.device == "cpu")  # the trackers' loggers need it to exist
    if settings.track == "tensorboard":
        tracker = TensorBoardTracker("tensorboard", folder, purge_step=first_update)
    else:
        if not (folder / "wandb-id").exists():
            (folder / "wandb-id").write_text(secrets.token_hex(8), encoding="utf-8")
        identity = (folder / "wandb-id").read_text(encoding="utf-8")
        options = {"id": identity, "resume": "allow", "name": folder.name, "dir": folder}
        config = {name: x for name, x in asdict(settings).items() if name != "retriever"}
        tracker = WandBTracker("agent-opd", config=config, **options)
    try:
        tracker.start()
    except Exception as error:  # a missing login, or no network
        raise InputError(
            f"--track {settings.track} did not start: {error}. Mend that, then use --resume."
        ) from error
    return tracker
