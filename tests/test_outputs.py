"""Every command claims and writes its output in the same way."""

import errno

import pytest
import transformers

import grpo
from agent_opd import outputs
from agent_opd.worlds import InputError
from lab.__main__ import main as lab
from tests.helpers import FLAGS, files_in, train

WORKSHOP = "--env workshop --preset laptop"
FOLDER_COMMANDS = {
    "evaluate": f"{WORKSHOP} --eval-tasks 2",
    "teacher": f"{WORKSHOP} --tasks 2",
    "check": WORKSHOP,
    "warmstart": "--env workshop --model models/workshop --steps 1 --eval-tasks 2",
    "compare": f"grpo.py {WORKSHOP} {' '.join(FLAGS)} --seeds 1",
}
FILE_COMMANDS = {"report": "--own-only", "audit": "--rollouts 1 --branches 1"}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    train(grpo, folder := tmp_path_factory.mktemp("run"), env="workshop")
    return folder


def command(name, out, run):
    words = FOLDER_COMMANDS.get(name) or f"{run} {FILE_COMMANDS[name]}"
    lab([name, *words.split(), "--out", str(out)])


@pytest.mark.parametrize("name", [*FOLDER_COMMANDS, *FILE_COMMANDS])
def test_an_output_in_use_or_of_the_users_is_refused(name, tmp_path, run):
    out = tmp_path if name in FOLDER_COMMANDS else tmp_path / "notes.txt"
    with outputs.locked(out), pytest.raises(InputError, match="in use"):
        command(name, out, run)
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(InputError, match="Choose another --out"):
        command(name, out, run)
    assert files_in(tmp_path) == {tmp_path / "notes.txt": b"mine"}


def test_a_run_is_refused_a_folder_that_another_command_holds(tmp_path):
    with outputs.new_folder(tmp_path), pytest.raises(InputError, match="in use"):
        train(grpo, tmp_path, env="workshop")


@pytest.mark.parametrize("name", ["evaluate", "teacher", "warmstart", *FILE_COMMANDS])
def test_a_full_disk_leaves_nothing_and_the_same_command_then_works(name, tmp_path, run):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left")

    with pytest.MonkeyPatch.context() as patch, pytest.raises(InputError, match="No space left"):
        patch.setattr(outputs, "flush", full)
        command(name, tmp_path / "out", run)
    assert not list(tmp_path.iterdir())
    command(name, tmp_path / "out", run)
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


def test_a_tokenizer_that_cannot_be_written_ends_in_one_message(tmp_path, monkeypatch):
    def full(*_, **__):
        raise Exception("No space left on device (os error 28)")

    monkeypatch.setattr(transformers.PreTrainedTokenizerBase, "save_pretrained", full)
    with pytest.raises(InputError, match="No space left.*--resume"):
        train(grpo, tmp_path, env="workshop")
    assert not (tmp_path / "model").exists() and not list(tmp_path.rglob("*.partial"))


@pytest.mark.parametrize("name", ["metrics.jsonl", "script.py", "model/config.json", "adapter"])
def test_a_runs_own_names_are_kept_for_it(run, name):
    with pytest.raises(InputError, match="belongs to a run"):
        outputs.require_own(run / name, b"")
    with pytest.raises(InputError, match="belongs to a run|not an empty"):
        outputs.require_new(run / name)


def test_a_path_that_a_tokenizer_could_not_be_saved_to_is_refused_at_once(tmp_path):
    with pytest.raises(InputError, match="not Unicode"):
        outputs.require_new(tmp_path / "gr\udcf6\udcdfe")
