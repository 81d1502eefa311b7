"""A run quotes GRPO only on equal terms, and the commands that it suggests do what it says."""

import json
import shlex
from dataclasses import fields, replace
from pathlib import Path

import pytest

import graphopd
import grpo
import sdar
import smrc_sd
import uniopsd
from agent_opd import run_config
from agent_opd.command_line import parse_settings
from agent_opd.run import next_steps
from agent_opd.run.folder import RunFolder
from agent_opd.settings import Settings
from lab.compare import command
from recipes import vine
from tests.helpers import ROOT


def stored(path, script, flags, **changes):
    """Return what next_steps needs of a finished run, without training one."""
    settings = parse_settings(script.Settings, shlex.split(flags))
    config = {"format": 1, "method": "any", "data": "tasks", "start": "weights", **changes}
    config["settings"] = run_config.recorded(settings)
    path.mkdir()
    (path / "config.json").write_text(json.dumps(config))
    return RunFolder(path), settings, Path(script.__file__)


def pasted(text):
    """Return the words that a shell gives to `python -m lab`."""
    words = shlex.split(text.partition(":\n")[2].replace("\\\n", ""))
    return words[words.index("lab") + 1 :]


@pytest.fixture
def measured(tmp_path, monkeypatch):
    gain = {"mean": 0.2, "low": 0.1, "high": 0.3}
    entry = {"seeds": 7, "updates": 9, "data": "tasks", "start": "weights", "gain": gain}
    monkeypatch.setattr(next_steps, "GRPO_GAINS", tmp_path / "gains.json")
    next_steps.GRPO_GAINS.write_text(json.dumps([entry]))


@pytest.mark.parametrize("script", [graphopd, smrc_sd, uniopsd, sdar])
@pytest.mark.parametrize("env", ["alfworld", "webshop", "searchqa", "python", "workshop"])
def test_a_run_with_its_scripts_defaults_quotes_grpo(tmp_path, measured, script, env):
    run = stored(tmp_path / "run", script, f"--env {env} --seed 5 --eval-every 3")
    text = " ".join(next_steps.against_grpo(*run).split())
    assert "gained +20.0 points (95% interval +10.0 to +30.0)" in text
    assert "7 runs of grpo.py, with 9 updates each" in text


@pytest.mark.parametrize(
    "flags, changes",
    [
        ("--updates 3", {}),
        ("--learning-rate 0.0123", {}),
        ("--eval-split validation", {}),
        ("--tasks-per-update 3", {}),
        ("--preset paper", {}),
        ("", {"data": "other tasks"}),
        ("", {"start": "other weights"}),
    ],
)
def test_no_figure_is_quoted_on_other_terms(tmp_path, measured, flags, changes):
    run = stored(tmp_path / "run", uniopsd, f"--env workshop {flags}", **changes)
    text = next_steps.against_grpo(*run)
    assert text.startswith("This run alone cannot tell") and "points" not in text


def test_grpo_is_not_sent_to_race_itself(tmp_path):
    run = stored(tmp_path / "run", grpo, "--env workshop --updates 1")
    assert next_steps.against_grpo(*run).startswith("This was plain GRPO")


@pytest.mark.parametrize(
    "script, flags",
    [
        (grpo, "--env workshop --gigpo --gamma 0.7 --train-tasks 'easy, 9'"),
        (graphopd, "--env alfworld --teacher privileged --learning-rate 0.0123"),
        (smrc_sd, "--env webshop --preset paper --model tiny --data generated --lora-rank 2"),
        (uniopsd, "--env searchqa --model Qwen/Qwen2.5-3B-Instruct --invalid-penalty 0.3"),
        (vine, "--env workshop"),
    ],
)
def test_the_comparison_repeats_the_run_beside_grpo(tmp_path, monkeypatch, script, flags):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "grpo.py").write_text("raise RuntimeError('This is not the baseline.')")
    folder, settings, file = stored(tmp_path / "it's: $a run", script, f"{flags} --updates 3")
    name, *words = pasted(next_steps.against_grpo(folder, settings, file))
    assert name == "compare"

    options, shared = command._parse(words)
    baseline, arm = command.build_arms(list(map(command.split_name, options.arms)), shared, "")
    assert options.out == "it's: $a run-vs-grpo"
    assert (baseline.script, arm.script) == (ROOT / "grpo.py", file)
    assert vars(arm.settings) == vars(settings)
    for name in {field.name for field in fields(Settings)} - next_steps.METHOD_SETTINGS:
        if name != "group_size" or settings.group_size > 1:
            assert getattr(baseline.settings, name) == getattr(settings, name), name


def test_the_report_gets_what_a_folder_cannot_name_and_no_secret(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder, settings, _file = stored(tmp_path / "-a run", grpo, "--env searchqa")
    settings = replace(settings, env="my env.py:Env", retriever="http://me:hunter2@localhost:1/r")
    text = next_steps.next_command(folder, settings)
    flags = ["--env", "my env.py:Env", "--retriever", "http://localhost:1/r"]
    assert pasted(text) == ["report", "./-a run", *flags]
    assert "PYTHONPATH=" in text  # Outside the clone, Python would not find the lab.

    monkeypatch.chdir(ROOT)
    assert "PYTHONPATH=" not in next_steps.next_command(folder, settings)
