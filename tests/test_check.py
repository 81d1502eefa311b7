"""lab check passes on sound code, and fails when sampling, a gradient or a resume is broken."""

import json
import socket

import pytest
import torch
from transformers import AutoModelForCausalLM, Qwen3Config

import common
import graphopd
from agent_opd import passes, presets
from agent_opd.runfolder import RunFolder
from agent_opd.worlds import InputError
from lab.__main__ import main as lab
from lab.check import stand_in


def check(folder, *flags):
    """The exit status and the record."""
    try:
        lab(["check", "--out", str(folder), "--device", "cpu", "--rollout-batch", "2", *flags])
        status = 0
    except SystemExit as stop:
        status = stop.code
    return status, json.loads((folder / "check.json").read_text())


def test_the_laptop_preset_holds(tmp_path, capsys):
    status, record = check(tmp_path, "--preset", "laptop")
    assert status == 0 and record["holds"] and not record["random_weights"]
    assert capsys.readouterr().out.count("\nok: ") == 3
    figures = ("peak_bytes", "projected_hours")
    assert all(record[name] > 0 for name in figures) and "CPU" in record["hardware"]
    assert [path.name for path in tmp_path.iterdir()] == ["check.json"]


@pytest.mark.parametrize("preset, dtype", [("gpu", "bfloat16"), ("paper", "float32")])
def test_without_weights_or_network_random_ones_stand_in(
    tmp_path, monkeypatch, capsys, preset, dtype
):
    narrow = stand_in.shape(Qwen3Config, 32, 32, 2, 2, 1, head_dim=16, vocab_size=2048)
    monkeypatch.setitem(presets._PRESETS[preset], "max_new_tokens", 2)
    monkeypatch.setitem(presets._PRESETS[preset], "tasks_per_update", 2)
    monkeypatch.setitem(stand_in.SHAPES, "Qwen/narrow", narrow)
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("it used the network"))
    status, record = check(tmp_path, "--preset", preset, "--model", "Qwen/narrow", "--dtype", dtype)
    assert status == 0 and record["random_weights"] and record["generated_tasks"]
    assert "Random ones of the same shape" in capsys.readouterr().out


def wrap(monkeypatch, owner, name, change):
    """change(result, *arguments) gives the new result."""
    sound = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *x: change(sound(*x), *x))


def sample_from_a_stale_cache(monkeypatch):
    def spoilt(made, *_):
        for layer in next(iter(made.values())).layers:
            layer.values = -layer.values
        return made

    wrap(monkeypatch, passes, "prompt_cache", spoilt)


def spoil_the_loss(monkeypatch):
    wrap(monkeypatch, graphopd, "extra_loss", lambda x, *_: (x[0] * torch.nan, x[1]))


def tear_the_checkpoint(monkeypatch):
    wrap(monkeypatch, RunFolder, "save_model", lambda _, x, *__: x._checkpoint.write_bytes(b"torn"))


def run_out_of_memory(monkeypatch):
    monkeypatch.setattr(common.Policy, "step", lambda _: torch.empty(1 << 60, dtype=torch.uint8))


@pytest.mark.parametrize(
    "fault, said",
    [
        (sample_from_a_stale_cache, "log-probabilities differ"),
        (spoil_the_loss, "100% of steps skipped"),
        (tear_the_checkpoint, "damaged"),
        (run_out_of_memory, "allocate"),
    ],
)
def test_it_can_fail(tmp_path, monkeypatch, capsys, fault, said):
    monkeypatch.setattr("gc.collect", lambda: 0)
    monkeypatch.setitem(presets._TINY_MODEL, "group_size", 2)
    fault(monkeypatch)
    status, record = check(tmp_path, "--preset", "laptop", "--env", "workshop")
    assert status == 1 and not record["holds"] and said in record["traceback"]
    assert "FAILED" in capsys.readouterr().out


@pytest.mark.parametrize("shard_size", ["20KB", "1GB"])
def test_a_downloaded_model_is_found_whole_or_in_shards(models, tmp_path, monkeypatch, shard_size):
    """As from_pretrained() leaves it in the hub's cache, without its README."""
    repository = tmp_path / "models--Qwen--Qwen3-1.7B"
    snapshot = repository / "snapshots" / ("a" * 40)
    model = AutoModelForCausalLM.from_pretrained(models["qwen3"])
    model.save_pretrained(snapshot, max_shard_size=shard_size)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(snapshot.name)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    assert stand_in.on_this_machine("Qwen/Qwen3-1.7B") == str(snapshot)


def test_what_cannot_be_checked_is_refused(tmp_path):
    with pytest.raises(InputError, match="hf download nobody/nothing"):
        check(tmp_path, "--model", "nobody/nothing")
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(InputError, match="--out"):
        check(tmp_path)
