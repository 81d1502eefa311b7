"""Fetch the official games on first use."""

import os
import shutil
import tempfile
import urllib.request
import zipfile
import zlib
from http.client import HTTPException
from pathlib import Path

from agent_opd.worlds import InputError, user_path
from agent_opd.worlds.alfworld.games import SPLITS

GAMES_URL = "https://github.com/alfworld/alfworld/releases/download/0.4.2/json_2.1.3_tw-pddl.zip"


def official_folder() -> Path:
    """The folder that the alfworld package also uses, with the games downloaded if it has none."""
    folder = user_path(os.environ.get("ALFWORLD_DATA") or "~/.cache/alfworld")
    games = folder / "json_2.1.1"
    if any(games.glob("*/*/*/game.tw-pddl")):
        return folder
    if games.exists():
        raise InputError(
            f"{games} exists but holds no game.tw-pddl files. Unzip {GAMES_URL} into {folder}, "
            "or set ALFWORLD_DATA to a new folder."
        )
    print(f"Downloading ALFWorld's games to {folder} ...", flush=True)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            _fetch(Path(scratch)).rename(games)  # all at once: half a download never looks whole
    except (OSError, HTTPException, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(
            f"could not download ALFWorld's games: {error}. "
            f"Unzip {GAMES_URL} into a folder, and give that folder to --data."
        ) from error
    return folder


def _fetch(scratch: Path) -> Path:
    archive_path, games = scratch / "games.zip", scratch / "games"
    with urllib.request.urlopen(GAMES_URL, timeout=60) as reply, archive_path.open("wb") as file:
        shutil.copyfileobj(reply, file)
    with zipfile.ZipFile(archive_path) as archive:
        for member in archive.infolist():
            parts = member.filename.split("/")[-4:]  # split, task, trial, file
            if len(parts) == 4 and parts[0] in SPLITS and parts[3] == "game.tw-pddl":
                member.filename = "/".join(parts)
                archive.extract(member, games)
    if not games.is_dir():
        raise zipfile.BadZipFile("the archive holds no games")
    return games
