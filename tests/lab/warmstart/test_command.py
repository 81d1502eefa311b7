"""lab warmstart from end to end: what it saves, what it says, and what it refuses."""

import re
import shlex
from dataclasses import replace

import pytest
from safetensors.torch import load_file
from transformers import AutoTokenizer

import graphopd
import grpo
from agent_opd.command_line import parse_settings
from agent_opd.errors import InputError
from agent_opd.model.loading import TINY_MODELS
from agent_opd.settings import UnusedFlag
from agent_opd.user_files import is_tiny
from agent_opd.workshop import Workshop
from envs import SearchQA
from lab.__main__ import main as lab
from lab.warmstart import assessment, imitation
from lab.warmstart.command import warmstart
from tests.helpers import FLAGS, distance, read_log, train, write_games, write_rows
from tests.lab.warmstart.warmstart_helpers import lessons_for, winning_transcript


@pytest.fixture(autouse=True)
def evaluated_tasks(monkeypatch):
    """Note the tasks of the evaluation at the end, and cut it short, since a random model would
    use up every turn and token."""
    played = []
    play_once = assessment.play_once

    def play_briefly(policy, env, tasks, settings):
        policy.settings = replace(settings, max_turns=1, max_new_tokens=2)
        played.extend(tasks)
        return play_once(policy, env, tasks, policy.settings)

    monkeypatch.setattr(assessment, "play_once", play_briefly)
    return played


def test_without_a_validation_split_tasks_that_were_never_reached_are_played(
    models, tmp_path, monkeypatch, capsys, evaluated_tasks
):
    training_tasks = SearchQA().tasks("train")
    trained_on = set()
    as_turn = imitation.as_turn

    def only_training_tasks(_env, split):
        if split != "train":
            raise InputError(f"no {split} split")
        return training_tasks

    def noting_as_turn(env, policy, example):
        trained_on.add(example.task)
        return as_turn(env, policy, example)

    monkeypatch.setattr(SearchQA, "tasks", only_training_tasks)
    monkeypatch.setattr(imitation, "as_turn", noting_as_turn)
    monkeypatch.setattr(assessment, "_SCORED_TURNS", 2)
    warmstart("searchqa", str(tmp_path), steps=1, model=models["qwen3"], eval_tasks=4)
    assert "On training tasks that were not shown" in capsys.readouterr().out
    assert len(evaluated_tasks) == 4
    assert trained_on and trained_on.isdisjoint(evaluated_tasks)


@pytest.mark.parametrize("lora_rank", [0, 2])
def test_a_tiny_model_is_taught_with_its_thought_and_never_on_validation_games(
    tmp_path, monkeypatch, evaluated_tasks, lora_rank
):
    write_games(tmp_path, count=14)
    taught = []
    as_turn = imitation.as_turn

    def noting_as_turn(env, policy, example):
        taught.append(example)
        return as_turn(env, policy, example)

    monkeypatch.setattr(imitation, "as_turn", noting_as_turn)
    monkeypatch.setattr(imitation, "shuffled", lambda stream, *_, **__: stream)  # for speed
    out = tmp_path / "teacher"
    options = {"model": "models/alfworld-real", "data": str(tmp_path), "lora_rank": lora_rank}
    warmstart("alfworld", str(out), steps=1, reading=False, **options)

    assert len(taught) >= 32
    assert all(example.reply.startswith(f"<think> {example.task.type} ") for example in taught)
    assert [task.id for task in evaluated_tasks] == ["train/task13/trial"]
    assert evaluated_tasks[0] not in {example.task for example in taught}
    assert is_tiny(str(out))


@pytest.mark.parametrize("steps, is_learnt", [(1, False), (40, True)])
def test_it_says_whether_the_demonstrations_were_learnt(models, tmp_path, capsys, steps, is_learnt):
    options = {"demonstrations": 1, "reading": False, "learning_rate": 1e-2, "eval_tasks": 1}
    warmstart("workshop", str(tmp_path), steps, model=models["qwen3"], **options)
    pattern = r"of (\d+) demonstrated .* (\d+)% on .* (\d+)% .*, '(.*)'"
    count, average, lowest, reply = re.search(pattern, capsys.readouterr().out).groups()

    lessons = lessons_for("workshop", demonstrations=1)
    path = lessons.env.reference_path(lessons.tasks[0])
    assert int(count) == len(path)
    assert lessons.env.parse(reply)[0] in path
    assert int(average) >= int(lowest)
    assert (int(average) > 30) == is_learnt


@pytest.mark.parametrize("lora_rank", [0, 2])
def test_a_chat_model_is_warmed_and_the_printed_command_trains_it(
    models, tmp_path, capsys, lora_rank
):
    episodes = write_rows(tmp_path / "wins.jsonl", [winning_transcript(Workshop())])
    out = tmp_path / "a start"
    options = {"model": models["qwen3"], "episodes": str(episodes), "lora_rank": lora_rank}
    warmstart("workshop", str(out), steps=2, eval_tasks=2, **options)
    printed = capsys.readouterr().out
    assert "won episodes on 1 training task" in printed
    assert "On validation tasks: 0.0% valid replies, success 0.0% (0 of 2" in printed
    assert "little without wins" in printed
    weights = load_file(out / "model.safetensors")
    assert distance(weights, load_file(f"{models['qwen3']}/model.safetensors")) > 1e-5

    flags = shlex.split(printed.split("python -m graphopd")[1])
    flags += [*FLAGS, "--max-turns", "2", "--max-new-tokens", "2", "--out", f"{out}-run"]
    graphopd.main(parse_settings(graphopd.Settings, flags))
    assert read_log(f"{out}-run")[-1]["update"] == 1


def test_a_reader_of_walks_is_to_be_trained_on_real_goals(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(imitation, "shuffled", lambda stream, *_, **__: stream)  # for speed
    warmstart("workshop", str(tmp_path / "reader"), steps=1, data="walks", eval_tasks=2)
    command = capsys.readouterr().out.rpartition("Train it with")[2]
    assert "--env workshop" in command
    assert "--data" not in command


def test_a_held_out_task_is_never_imitated(tmp_path):
    env = Workshop()
    transcript = {**winning_transcript(env), "task": env.tasks("test")[0].id}
    episodes = write_rows(tmp_path / "wins.jsonl", [transcript])
    with pytest.raises(InputError, match="wins.jsonl, line 1.*no training task"):
        warmstart("workshop", str(tmp_path / "start"), episodes=str(episodes))
    assert not (tmp_path / "start").exists()


def test_an_observation_is_never_cut(models, tmp_path):
    out = tmp_path / "start"
    options = {"model": models["qwen2"], "demonstrations": 1, "max_prompt_tokens": 99}
    with pytest.raises(InputError, match="observation .* too long .* --max-prompt-tokens"):
        warmstart("alfworld", str(out), steps=1, **options)
    assert not out.exists()


def test_warmstart_builds_a_model_that_trains_and_spells_any_text(tmp_path, monkeypatch):
    model = tmp_path / "tiny"
    monkeypatch.setattr("lab.warmstart.tiny_model._TOKENIZER_SAMPLE", 1000)
    warmstart(out=str(model), steps=2, eval_tasks=2)

    tokenizer = AutoTokenizer.from_pretrained(model)
    text = "go to shelf 12, é中🙂\t\r\n"
    assert tokenizer.decode(tokenizer.encode(text)) == text
    shipped = AutoTokenizer.from_pretrained(TINY_MODELS / "alfworld-early").get_vocab()
    assert tokenizer.get_vocab().keys() <= shipped.keys()
    assert len(tokenizer) > 0.8 * len(shipped)

    weights = train(grpo, tmp_path / "run", model=str(model), max_turns=1)
    assert distance(weights, load_file(model / "model.safetensors")) > 0
    with pytest.raises(InputError, match="not an empty folder"):
        warmstart(out=str(model), steps=2)


@pytest.mark.parametrize("flag, value", [("--learning-rate", "0.01"), ("--lora-rank", "4")])
def test_a_new_tiny_model_refuses_the_flags_for_a_pretrained_one(flag, value, tmp_path):
    with pytest.raises(UnusedFlag, match=flag):
        lab(["warmstart", flag, value, "--out", str(tmp_path / "model")])


RULE = """
import common
from grpo import Settings, main

def credit(batch, score, settings, state):
    texts = []
    for episode in batch:
        first_action = episode.reference.actions[0]
        texts.append(f"Psst, begin with {first_action}" if settings.gigpo else "Hardly ever")
    score([episode.turns[0] for episode in batch], texts)
    return {}, state
"""


def test_a_tiny_model_learns_a_scripts_wording_and_stays_tiny(tmp_path, capsys):
    script = tmp_path / "rule.py"
    script.write_text(RULE)
    out = tmp_path / "start"
    command = f"{script} --gigpo --max-turns 1"
    flags = ["--env", "workshop", "--steps", "2", "--eval-tasks", "2", "--out", str(out)]
    lab(["warmstart", "--scripts", command, *flags])

    printed = capsys.readouterr().out
    assert "such as 'Psst, begin with " in printed
    assert "Before, without a hint" in printed and "After, without a hint" in printed
    assert f"--scripts '{command}' --env workshop --model {out}\n" in printed
    assert is_tiny(str(out))
    tokenizer = AutoTokenizer.from_pretrained(out)
    assert len(tokenizer.encode("Hardly ever Psst")) == 3
    train(grpo, tmp_path / "run", env="workshop", model=str(out), max_turns=1)


def test_scripts_refuse_a_pretrained_model_and_the_flags_of_imitation(models, tmp_path):
    options = {"env": "workshop", "out": str(tmp_path / "start"), "scripts": ("sdar.py",)}
    with pytest.raises(InputError, match="only tiny models"):
        warmstart(model=models["qwen3"], **options)
    with pytest.raises(UnusedFlag, match="--no-reading has no effect with --scripts"):
        warmstart(reading=False, **options)


@pytest.mark.parametrize("script, searches", [("smrc_sd.py", True), ("sdar.py", False)])
def test_hints_are_taught_on_the_paths_that_the_script_trains_with(
    tmp_path, monkeypatch, script, searches
):
    def stop_with_paths(_rules, _policy, env, *_):
        raise InputError(f"searches: {env.has_searching_paths}")

    monkeypatch.setattr("lab.warmstart.hint_training.HintLessons", stop_with_paths)
    with pytest.raises(InputError, match=f"searches: {searches}"):
        warmstart(env="alfworld", scripts=(script,), eval_tasks=2, out=str(tmp_path / "reader"))
