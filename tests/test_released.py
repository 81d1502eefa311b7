"""Programs written for fe29582 go on working, and what it stored opens and resumes.

released/interface.txt is what interface.py printed of that commit. released/run is one update of
its graphopd.py, with a random model of 8,000 parameters in the tiny model's place.
"""

import json
import shutil

import pytest
from transformers import AutoModelForCausalLM

import graphopd
from agent_opd.settings import parse_settings
from lab.__main__ import main as lab
from lab.scripts import load_script
from tests.helpers import ROOT, distance, read_log, train

RELEASED = ROOT / "tests" / "released"
# What that commit logged when it resumed the run.
SECOND_UPDATE = {"train/entropy": 6.142459, "train/grad_norm": 2.57870e-4}
SECOND_UPDATE |= {"credit/divergence": 1.9592e-4, "train/cut_off_share": 0.875}


@pytest.fixture
def run(tmp_path):
    return shutil.copytree(RELEASED / "run", tmp_path / "run")


def test_a_copy_of_a_released_script_learns_what_todays_does(run, tmp_path):
    copied = load_script(str(run / "script.py"))
    chosen = {"max_turns": 8, "max_new_tokens": 16, "group_size": 4, "minibatch_turns": 16}
    chosen |= {"kl_estimator": "k3", "distill_coef": 0.5}
    weights = train(copied, tmp_path / "copied", **chosen)
    assert distance(weights, train(graphopd, tmp_path / "todays", **chosen)) == 0
    assert read_log(tmp_path / "copied")[-1]["distill/loss"] > 0


def test_a_stored_run_resumes_as_it_began(run, monkeypatch):
    monkeypatch.setattr("agent_opd.loading._has_bfloat16_instructions", lambda: True)
    monkeypatch.setattr("agent_opd.loading._WIDE", 1)  # so a new run would now compute in bfloat16
    before = json.loads((run / "config.json").read_text())["settings"]
    flags = ["--resume", "--out", str(run), "--updates", "2"]
    graphopd.main(parse_settings(graphopd.Settings, flags))
    last, after = read_log(run)[-1], json.loads((run / "config.json").read_text())["settings"]
    assert {name: last[name] for name in SECOND_UPDATE} == pytest.approx(SECOND_UPDATE, rel=0.01)
    assert {name for name in before if before[name] != after[name]} == {"resume", "out", "updates"}


def test_a_stored_run_opens_in_the_lab_and_its_model_in_transformers(run):
    lab(["report", str(run), "--warm-batches", "0"])
    assert read_log(run, "episodes.jsonl")[0]["task"]["text"] in (run / "report.html").read_text()
    assert AutoModelForCausalLM.from_pretrained(run / "model").config.hidden_size == 8
