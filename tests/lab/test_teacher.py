"""lab teacher, on the workshop's model and on pretend ones whose way of reading is known."""

import json

import pytest
import torch

from agent_opd.errors import InputError
from agent_opd.workshop import Workshop
from common import Policy
from lab import teacher
from lab.__main__ import main as lab
from tests.helpers import ROOT

FLAGS = ["--env", "workshop", "--preset", "laptop", "--tasks", "8"]


def judge(script):
    content = teacher.teacher(teacher.parse([*FLAGS, "--scripts", script]))
    (result,) = content["scripts"].values()
    return result


def edited_sdar(folder, hint):
    source = (ROOT / "sdar.py").read_text("utf-8").replace("[episode.skills for", f"[{hint} for")
    (folder / "my_rule.py").write_text(source, "utf-8")
    return str(folder / "my_rule.py")


def test_our_three_rules_are_judged_without_sampling(tmp_path, monkeypatch, capsys):
    monkeypatch.delattr(Policy, "sample_with_logprobs")
    lab(["teacher", *FLAGS, "--out", str(tmp_path)])
    results = json.loads((tmp_path / "teacher.json").read_text())["scripts"]
    assert list(results) == ["sdar.py", "smrc_sd.py", "uniopsd.py"]
    for result in results.values():
        chance = {name: estimate[0] for name, estimate in result["chance"].items()}
        for control in (teacher.NONE, teacher.OTHER):
            lead = chance[teacher.OWN] - chance[control]
            assert result["lead"][control][0] == pytest.approx(lead)
        assert (
            0 < result["matched"]["turns"] + result["unmatched"]["turns"] == result["turns"] <= 16
        )
    printed = capsys.readouterr().out
    assert "lab compare grpo.py smrc_sd.py --env workshop" in printed
    example = results["smrc_sd.py"]["example"]
    assert example["right"] in example["hint"] and example["wrong"] not in example["hint"]
    assert f"right {example['right']}\n    wrong {example['wrong']}\n" in printed


def test_matched_turns_are_those_that_smrc_sd_routes_and_no_prompt_is_read_twice(monkeypatch):
    read = []

    def score(_policy, turns):
        read.extend((tuple(turn.prompt.ids), turn.reply) for turn in turns)
        return [torch.zeros(len(turn.reply_ids)) for turn in turns]

    def judge_all(*scripts):
        read.clear()
        flags = ["--env", "alfworld", "--preset", "laptop", "--tasks", "3", "--scripts", *scripts]
        return list(teacher.teacher(teacher.parse(flags))["scripts"].values())

    monkeypatch.setattr(Policy, "score", score)
    results = judge_all("smrc_sd.py", "smrc_sd.py --routing unmatched", "smrc_sd.py --routing all")
    assert [bool(result["matched"]["turns"]) for result in results] == [True, False, True]
    assert [bool(result["unmatched"]["turns"]) for result in results] == [False, True, True]
    assert results[2]["matched"]["lead"] and results[2]["unmatched"]["lead"]

    judge_all("sdar.py")
    alone = len(read)
    judge_all("sdar.py", "sdar.py --gate-beta 2")
    assert len(read) == alone


@pytest.mark.parametrize(
    "reader, verdict",
    [
        ("obeys", "Useful"),
        ("defies", "Harmful"),
        ("ignores", "No use shown"),
        ("wakes at any text", "Not shown to be read"),
        ("knows, but obeys", "Read, but no use shown"),
    ],
)
def test_the_verdict_tells_readers_apart(monkeypatch, reader, verdict):
    def logprob(turn):
        situation = turn.prompt.situation
        hinted = situation.partition("next action:\n")[2].partition("\n")[0]
        is_hinted = turn.action == hinted
        is_right = turn in right_turns
        return {
            "obeys": is_hinted,
            "defies": -is_hinted,
            "ignores": 0,
            "wakes at any text": bool(hinted) and is_right,
            "knows, but obeys": is_hinted if hinted else is_right,
        }[reader]

    def score(_policy, turns):
        right_turns.update(turns[::2])  # The command scores each right reply before the wrong one.
        return [torch.full([len(turn.reply_ids)], float(logprob(turn))) for turn in turns]

    right_turns = set()
    monkeypatch.setattr(Policy, "score", score)
    assert judge("smrc_sd.py")["verdict"].startswith(f"{verdict}:")


def test_unknown_words_are_named_with_the_cure_and_the_scripts_flags(tmp_path):
    script = edited_sdar(tmp_path, '"Whisper: " + episode.reference.actions[0]')
    result = judge(f"'{script}' --gate-beta 2")
    assert result["unknown_words"] == ["Whisper"] and result["lead"]
    assert "spell: Whisper." in result["verdict"]
    assert "my_rule.py --gate-beta=2.0' --env workshop --out FOLDER" in result["verdict"]


def test_a_rule_without_hints_and_one_with_a_single_hint(tmp_path):
    assert judge("grpo.py")["verdict"].startswith("Nothing to judge")
    assert list(judge(edited_sdar(tmp_path, '"get clay"'))["lead"]) == [teacher.NONE]


def test_a_shared_flag_inside_a_scripts_quotes_is_refused():
    with pytest.raises(InputError, match="--history is for all scripts"):
        judge("sdar.py --history 5")


def test_tasks_without_paths_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(Workshop, "reference_path", lambda *_: [])
    with pytest.raises(InputError, match="reference path"):
        lab(["teacher", *FLAGS, "--out", str(tmp_path / "check")])
    assert not (tmp_path / "check").exists()


def test_each_script_is_judged_on_the_paths_that_it_trains_with():
    scripts = ["smrc_sd.py", "smrc_sd.py --paths searching", "smrc_sd.py --paths straight"]
    flags = ["--env", "alfworld", "--preset", "laptop", "--tasks", "4", "--scripts", *scripts]
    default, searching, straight = teacher.teacher(teacher.parse(flags))["scripts"].values()
    assert default["chance"] == searching["chance"] != straight["chance"]
