"""A run says when it is wasting its time."""

import pytest
import torch
from safetensors.torch import load_file

import common
import grpo
import smrc_sd
from agent_opd.errors import InputError
from agent_opd.model.loading import TINY_MODELS
from agent_opd.run.run_checks import update_warnings
from agent_opd.settings import make_settings
from tests.helpers import ROOT, distance, read_log, train, write_rows


def test_trouble_is_counted_and_announced_once(models, tmp_path, capsys):
    train(smrc_sd, tmp_path, model=models["qwen2"], updates=3, max_turns=1, max_prompt_tokens=140)
    printed = capsys.readouterr().out
    assert "have tied in reward" in printed
    assert "no update had matched_later" in printed
    assert printed.count("Raise --max-prompt-tokens") == 1
    assert printed.count("Raise --max-new-tokens, or add --stop-at-action") == 1
    assert printed.count("most replies are badly formed") == 1

    last = read_log(tmp_path)[-1]
    assert last["train/tied_share"] == 1
    assert last["train/shortened_share"] == 1
    assert last["train/valid_share"] == 0


def test_a_skipped_step_is_announced(tmp_path, capsys, monkeypatch):
    real_loss = common.grpo_loss

    def poisoned_loss(student, *arguments):
        student.logprobs = student.logprobs * torch.nan
        return real_loss(student, *arguments)

    monkeypatch.setattr(common, "grpo_loss", poisoned_loss)
    weights = train(grpo, tmp_path, max_turns=1)
    assert "skipped in update 1 for a non-finite gradient" in capsys.readouterr().out
    assert distance(weights, load_file(TINY_MODELS / "alfworld-early/model.safetensors")) == 0
    assert "NaN" not in (tmp_path / "metrics.jsonl").read_text()


TOO_LONG = "needs .* Raise --max-prompt-tokens"


def test_an_overlong_task_is_found_before_anything_is_written(tmp_path):
    data = ROOT / "tests" / "faults" / "data" / "long-question"
    with pytest.raises(InputError, match=TOO_LONG):
        train(grpo, tmp_path / "run", env="python", data=str(data), seed=2)
    assert not (tmp_path / "run").exists()


def test_an_overlong_task_is_found_beside_one_with_more_bytes_but_fewer_tokens(tmp_path):
    data = tmp_path / "data"
    write_rows(data / "test.jsonl", [{"question": "test", "answer": 1}])
    questions = ["the " * 400, "¿" * 700, "short"]
    write_rows(data / "train.jsonl", [{"question": text, "answer": 1} for text in questions])
    with pytest.raises(InputError, match=TOO_LONG):
        train(grpo, tmp_path / "run", env="python", data=str(data), seed=2, max_prompt_tokens=1300)
    assert not (tmp_path / "run").exists()


def test_a_model_that_loses_its_format_is_not_sent_to_a_warm_start():
    shares = ("shortened", "cut_off", "skipped", "tied")
    quiet = {f"train/{name}_share": 0 for name in shares}
    good, bad = ({**quiet, "train/valid_share": share} for share in (0.9, 0.1))
    settings = make_settings(smrc_sd.Settings)
    (warning,) = update_warnings([good, bad], settings)
    assert "--teacher-rate 0" in warning
    (warning,) = update_warnings([bad, bad], settings)
    assert "lab warmstart" in warning
