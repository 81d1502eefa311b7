import gc
import os
import sys
import tarfile
from pathlib import Path

import pytest
import torch

import graphopd
from agent_opd import experiment
from tests.helpers import FLAGS, files_in, save_random_model

torch.set_num_threads(1)


def pytest_collection_finish():
    gc.freeze()  # or each collection of garbage walks all that torch and transformers imported


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """Folders of small random chat models, by architecture."""
    root = tmp_path_factory.mktemp("models")
    return {name: save_random_model(root / name, name) for name in ("qwen2", "qwen3", "gpt2")}


@pytest.fixture
def refusal(monkeypatch, capsys, tmp_path):
    """Runs a script in tmp_path, expects exit status 2 with no file changed, returns stderr."""

    def run(*flags, script=graphopd):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", ["script.py", *FLAGS, *map(str, flags)])
        before = files_in(tmp_path), sorted(tmp_path.iterdir())
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            experiment.launch(script.main, script.Settings)
        assert stop.value.code == 2 and (files_in(tmp_path), sorted(tmp_path.iterdir())) == before
        return capsys.readouterr().err

    return run


def unpack(name, tmp_path_factory):
    archive = Path(os.environ.get("OPD_DATA", "")) / f"{name}.tar.xz"
    if "OPD_DATA" not in os.environ or not archive.is_file():
        pytest.skip(f"needs $OPD_DATA, a folder with {archive.name}")
    folder = tmp_path_factory.mktemp(name)
    with tarfile.open(archive) as tar:
        tar.extractall(folder, filter="data")
    return folder


@pytest.fixture(scope="session")
def real_games(tmp_path_factory):
    return unpack("alfworld", tmp_path_factory)


@pytest.fixture(scope="session")
def real_shop(tmp_path_factory):
    return unpack("webshop", tmp_path_factory) / "webshop"


@pytest.fixture(scope="session")
def real_questions(tmp_path_factory):
    return unpack("searchqa", tmp_path_factory) / "searchqa"


@pytest.fixture(scope="session")
def pool():
    pytest.importorskip("alfworld", reason="needs the alfworld package")
    from agent_opd.worlds.alfworld.official import Pool

    pool = Pool()
    yield pool
    pool.close()
