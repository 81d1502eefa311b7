"""A run's model/ can be handed over: it says how to prompt it, and plays as it was trained."""

import json
import re
import shlex
import shutil

import pytest
from huggingface_hub import ModelCard

import grpo
from agent_opd import card
from agent_opd.chat import Prompt
from agent_opd.runconfig import read_config
from agent_opd.settings import parse_settings
from agent_opd.worlds import InputError
from lab import evaluate, teacher
from tests.helpers import load_policy, read_log, small, train


def snippet_of(text):
    (code,) = re.findall(r"(?ms)^```python\n(.*?)^```$", text)
    return code


@pytest.mark.parametrize("architecture", ["tiny", "qwen3"])
def test_the_snippet_prompts_as_training_did(architecture, models, tmp_path, monkeypatch, capsys):
    train(grpo, run := tmp_path / "run", model=models.get(architecture, "tiny"), gigpo=True)
    monkeypatch.chdir(tmp_path)
    text, names = ModelCard.load(shutil.copytree(run / "model", "model") + "/README.md").text, {}
    assert str(tmp_path.parent) not in text + (run / "model/training.json").read_text()
    capsys.readouterr()
    exec(snippet_of(text), names)
    logged = Prompt(**read_log(run, "episodes.jsonl")[-1]["turns"][2]["prompt"])
    assert names["inputs"]["input_ids"][0].tolist() == logged.ids
    policy = load_policy(small(model="./model"))
    assert capsys.readouterr().out == policy.chat.decode(policy.sample([logged], 0)[0]) + "\n"
    if architecture == "tiny":
        again = parse_settings(
            grpo.Settings, shlex.split(re.search("python grpo.py (.*)", text)[1])
        )
        stored = read_config(run)["settings"]
        assert {name for name, x in vars(again).items() if x != stored[name]} == {"out", "device"}


def test_a_prompt_stays_text_in_the_card():
    situation = '```\n""" {x} \\ \u2028<script>\n```python'
    episode = {"turns": [{"prompt": {"situation": situation, "instruction": "Go."}}]}
    evaluation = {"update": 1, "tasks": [{"won": True}]}
    code = snippet_of(card.texts(small(), "rule", 1, evaluation, episode)["README.md"])
    exec(code.partition("tokenizer =")[0], names := {})
    assert names["prompt"] == f"{situation}\nGo."


@pytest.mark.parametrize("data", ["postgres://me:private@host/db", "~/private/tasks.jsonl"])
def test_the_card_keeps_secrets(data):
    settings = small(env="recipes/gym.py:Gym", data=data)
    episode = {"turns": [{"prompt": {"situation": "", "instruction": ""}}]}
    texts = card.texts(settings, "graphgpo", 1, {"update": 1, "tasks": [{"won": True}]}, episode)
    assert "private" not in str(texts) and "python -m recipes.graphgpo" in texts["README.md"]


def test_the_lab_plays_a_model_as_it_was_trained_unless_told_otherwise(tmp_path):
    train(grpo, tmp_path, env="searchqa", history=1, seed=5, stop_at_action=True)
    model = ["--model", str(tmp_path / "model")]

    def chosen(*flags):
        settings = evaluate.parse([*model, *flags])
        return settings.env, settings.history, settings.max_turns, settings.stop_at_action

    assert chosen() == chosen("--env=searchqa") == ("searchqa", 1, 3, True)
    assert chosen("--history", "0", "--no-stop-at-action") == ("searchqa", 0, 3, False)
    assert chosen("--env", "workshop") == ("workshop", 0, 10, False)
    assert evaluate.parse(model).seed == 5  # so it repeats the card's score
    assert len({file.stat().st_mode for file in (tmp_path / "model").iterdir()}) == 1

    assert teacher.parse(model).eval_split == "validation"

    record = json.loads((file := tmp_path / "model/training.json").read_text())
    for name, value in {"env": "own.py:Own", "data": "questions", "had_retriever": "URL"}.items():
        file.write_text(json.dumps(record | {"settings": record["settings"] | {name: value}}))
        with pytest.raises(InputError, match=f"trained with --{name.removeprefix('had_')} {value}"):
            chosen()
