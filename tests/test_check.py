"""lab check passes on sound code, and each of its trials fails when its subject is broken."""

import json
import socket

import pytest
import torch
from transformers import Qwen3Config

import common
import graphopd
import grpo
from agent_opd import passes
from agent_opd.runfolder import RunFolder
from agent_opd.worlds import InputError
from lab.__main__ import main as lab
from lab.check import speed, stand_in, trials
from tests.helpers import small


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
    assert len(record["trials"]) == capsys.readouterr().out.count("  ok  ") == 11
    figures = ("estimated_bytes", "projected_hours", "decoded_tokens_a_second")
    assert all(record[name] > 0 for name in figures) and "CPU" in record["hardware"]
    assert [path.name for path in tmp_path.iterdir()] == ["check.json"]


@pytest.mark.parametrize("preset, dtype", [("gpu", "bfloat16"), ("paper", "float32")])
def test_without_weights_or_network_random_ones_stand_in(
    tmp_path, monkeypatch, capsys, preset, dtype
):
    narrow = stand_in.shape(Qwen3Config, 32, 32, 2, 2, 1, head_dim=16, vocab_size=2048)
    monkeypatch.setitem(stand_in.SHAPES, "Qwen/narrow", narrow)
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("it used the network"))
    monkeypatch.setattr("lab.check.command._REAL_PROMPT", 100)
    status, record = check(tmp_path, "--preset", preset, "--model", "Qwen/narrow", "--dtype", dtype)
    assert status == 0 and record["random_weights"] and record["generated_tasks"]
    assert "Random ones of the same shape" in capsys.readouterr().out


def wrap(monkeypatch, owner, name, change):
    """change(result, *arguments) gives the new result."""
    sound = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *x: change(sound(*x), *x))


def sample_at_another_temperature(monkeypatch):
    wrap(monkeypatch, passes._Recorder, "__init__", lambda _, x, t: vars(x).update(_temperature=9))


def let_turns_see_each_other(monkeypatch):
    def unmasked(tree, model, sequences):
        if len(sequences) > 1:
            tree.inputs["attention_mask"] = tree.inputs["attention_mask"].clamp(min=0)
        return tree

    wrap(monkeypatch, passes, "_tree", unmasked)


def scale_gradients(monkeypatch, factor):
    def scaled(scores, policy, turns):
        if scores.logprobs.requires_grad:
            scores.logprobs.register_hook(lambda gradient: gradient * factor(turns))
        return scores

    wrap(monkeypatch, common.Policy, "forward", scaled)


def average_over_the_micro_batch(monkeypatch):
    scale_gradients(monkeypatch, lambda turns: 1 / len(turns))


def give_nan_at_one_length(monkeypatch):
    scale_gradients(monkeypatch, lambda turns: torch.nan if len(turns[0].prompt.ids) == 192 else 1)


def spoil_one_scripts_loss(monkeypatch):
    wrap(monkeypatch, graphopd, "extra_loss", lambda x, *_: (x[0] * torch.nan, x[1]))


def forget_the_optimiser(monkeypatch):
    def forgetful(result, folder, policy):
        policy.optimizer.state.clear()
        return result

    wrap(monkeypatch, RunFolder, "load_checkpoint", forgetful)


def run_out_of_memory(monkeypatch):
    monkeypatch.setattr(speed, "measure", lambda *_: torch.empty(1 << 60, dtype=torch.uint8))


@pytest.mark.parametrize(
    "fault, trial",
    [
        (sample_at_another_temperature, "sampling agrees"),
        (let_turns_see_each_other, "padding changes nothing"),
        (average_over_the_micro_batch, "micro batches change nothing"),
        (give_nan_at_one_length, "gradients are finite"),
        (spoil_one_scripts_loss, "graphopd.py"),
        (forget_the_optimiser, "resume"),
        (run_out_of_memory, "passes"),
    ],
)
def test_each_trial_can_fail(tmp_path, monkeypatch, capsys, fault, trial):
    trains = trials.script_trains  # no fault is in the other three scripts
    monkeypatch.setattr(
        trials, "script_trains", lambda x, *rest: trains(x, *rest) if x in (grpo, graphopd) else ""
    )
    monkeypatch.setattr("gc.collect", lambda: 0)
    fault(monkeypatch)
    status, record = check(tmp_path, "--preset", "laptop", "--env", "searchqa")
    assert status == 1 and not record["holds"] and not record["trials"][trial]["holds"]
    assert f"FAILED {trial}" in capsys.readouterr().out and record["trials"]["grpo.py"]["holds"]


def test_what_cannot_be_checked_is_refused(tmp_path):
    with pytest.raises(InputError, match="hf download nobody/nothing"):
        check(tmp_path, "--model", "nobody/nothing")
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(InputError, match="--out"):
        check(tmp_path)


def test_the_projection():
    speed = {"decode_step_seconds": 2, "scored_tokens_a_second": 10, "trained_tokens_a_second": 5}
    settings = small(updates=4, eval_every=2)  # 6 episodes of 3 turns of 6 tokens, with a KL term
    update = 3 * (2 * 6 * 2 + 6 * 100 / 10) + 18 * 106 * (1 / 10 + 1 / 5)
    evaluation = 3 * (6 * 2 + 2 * 100 / 10)
    hours = speed.hours(speed, settings, rows=4, length=100, tasks=2)
    assert hours * 3600 == pytest.approx(4 * update + 3 * evaluation)
