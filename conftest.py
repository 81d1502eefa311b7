import os
import tarfile
from pathlib import Path

import pytest
import torch

from tests.helpers import save_random_model

torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """Folders of small random chat models, by architecture."""
    root = tmp_path_factory.mktemp("models")
    return {name: save_random_model(root / name, name) for name in ("qwen2", "qwen3", "gpt2")}


@pytest.fixture(scope="session")
def real_games(tmp_path_factory):
    archive = Path(os.environ.get("OPD_DATA", "")) / "alfworld.tar.xz"
    if "OPD_DATA" not in os.environ or not archive.is_file():
        pytest.skip("needs $OPD_DATA, a folder with alfworld.tar.xz")
    folder = tmp_path_factory.mktemp("alfworld")
    with tarfile.open(archive) as tar:
        tar.extractall(folder, filter="data")
    return folder


@pytest.fixture(scope="session")
def pool():
    pytest.importorskip("alfworld", reason="needs the alfworld package")
    from worlds.alfworld.official import Pool

    pool = Pool()
    yield pool
    pool.close()
