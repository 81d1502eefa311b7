"""Short digests of what a run is made from, by which a change is noticed and a move is not."""

import hashlib
from collections.abc import Iterator
from pathlib import Path

import common
from agent_opd import env_loading, loading
from agent_opd.own_files import shipped_or_own
from agent_opd.settings import Settings
from common import Policy
from envs import BUILT_IN, Task


def of_bytes(*parts: bytes) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:12]


def of_tasks(tasks: list[Task]) -> str:
    return hashlib.sha256(repr([(x.id, x.text, x.digest) for x in tasks]).encode()).hexdigest()


def of_weights(policy: Policy) -> str:
    """Of about a thousand values from each tensor: enough to notice another model, and quick."""
    digest = hashlib.sha256()
    for weight in policy.model.parameters():
        sample = weight.data.flatten()[:: 1 + weight.numel() // 1000].cpu()
        if not weight.requires_grad:  # it may be stored narrowed, and --dtype may change
            sample = sample.bfloat16().float()
        digest.update(sample.numpy().tobytes())
    return digest.hexdigest()


def input_files(settings: Settings) -> dict[str, list[Path]]:
    """Beside its script, what a user is likely to change between two runs."""
    folders = {"model": loading.local_folder(settings)}
    for name in ("adapter", "teacher_model"):
        if value := getattr(settings, name, ""):
            folders[name] = shipped_or_own(value)
    files = {f"{name}_files": sorted(x.glob("*.safetensors")) for name, x in folders.items()}
    if settings.env not in BUILT_IN:
        files["env_file"] = [env_loading.file_and_class(settings.env)[0]]
    return files


def of_inputs(settings: Settings) -> dict[str, str]:
    """Known without loading anything. A model on the hub has only its name."""
    files = input_files(settings) | {"common_file": [Path(common.__file__)]}
    return {
        name: of_bytes(*(part for file in some for part in _samples(file)))
        if some
        else getattr(settings, name.removesuffix("_files"))
        for name, some in files.items()
    }


def _samples(file: Path) -> Iterator[bytes]:
    """All of a file of up to 4 MB, and as much of a larger one, evenly spread."""
    size = file.stat().st_size
    with file.open("rb") as opened:
        for start in range(0, size, max(size // 1024, 4096)):
            opened.seek(start)
            yield opened.read(4096)
