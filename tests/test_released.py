"""Programs written for earlier releases work after the changelog's one step, and what those
releases stored opens and resumes.

released/run is one update of fe29582's graphopd.py, with a random model of 8,000 parameters in the
tiny model's place. released/edited is one of an edited copy of f5297dc's grpo.py, and
released/comparison holds f5297dc's `lab compare`, both from that model. released/scripts are
f5297dc's five.
"""

import json
import shutil
import subprocess

import pytest
from transformers import AutoModelForCausalLM

import graphopd
import smrc_sd
from agent_opd.run_config import read_config
from lab import evaluate
from lab.__main__ import main as lab
from lab.compare import command, jobs
from lab.saved_run import SavedRun
from lab.scripts import load_script
from tests.helpers import ROOT, SCRIPTS, distance, files_in, read_log, train
from tests.run.folder_helpers import QUICK, resume
from tests.test_docs import blocks

RELEASED = ROOT / "tests" / "released"
# What each commit logged when it resumed its own run.
SECOND_UPDATE = {
    "train/entropy": 6.142459,
    "train/grad_norm": 2.57870e-4,
    "credit/divergence": 1.9592e-4,
    "train/cut_off_share": 0.875,
}
SECOND_OF_EDITED = {"train/entropy": 6.141998, "credit/is_new": 0.5, "train/learning_rate": 3e-5}
# The footprints and the matcher that two of the scripts hold are for ALFWorld.
ON_ALFWORLD = {"max_turns": 8, "max_new_tokens": 16, "group_size": 4, "minibatch_turns": 16}
needs_sed = pytest.mark.skipif(not shutil.which("sed"), reason="needs sed")


@pytest.fixture
def run(tmp_path):
    return shutil.copytree(RELEASED / "run", tmp_path / "run")


def assert_last_update_logged(run, expected):
    last = read_log(run)[-1]
    assert {name: last[name] for name in expected} == pytest.approx(expected, rel=0.01)


def upgraded(script, folder, name="my_rule.py"):
    """Apply the changelog's one step to a copy of the script, and import that."""
    shutil.copy(script, folder / "my_rule.py")
    subprocess.run(["bash", "-c", blocks(ROOT / "CHANGELOG.md", "sh")[0]], cwd=folder, check=True)
    return load_script(str((folder / "my_rule.py").rename(folder / name)))


@needs_sed
@pytest.mark.parametrize("script", SCRIPTS, ids=lambda script: script.__name__)
def test_a_copy_of_a_released_script_learns_what_todays_does(script, tmp_path):
    copied = upgraded(RELEASED / "scripts" / f"{script.__name__}.py", tmp_path)
    as_released = {}
    if script is smrc_sd:
        as_released = {"skip_special_tokens": True, "paths": "straight", "loss": "sampled"}
    sizes = ON_ALFWORLD if script in (graphopd, smrc_sd) else QUICK
    todays = train(script, tmp_path / "todays", **sizes, **as_released)
    assert read_log(tmp_path / "todays")[-1]["train/tied_share"] < 1  # There was a signal to learn.
    used = read_config(tmp_path / "todays")["settings"]
    same = {name: used[name] for name in vars(copied.Settings()) if name != "out"}
    assert distance(train(copied, tmp_path / "copied", **same), todays) == 0


@needs_sed
def test_a_stored_run_resumes_as_it_began_with_todays_script_or_its_own(run, tmp_path, monkeypatch):
    # With these two, a new run would compute in bfloat16.
    monkeypatch.setattr("agent_opd.model.precision._has_bfloat16_instructions", lambda: True)
    monkeypatch.setattr("agent_opd.model.precision._MIN_CPU_HIDDEN_SIZE", 1)
    before = read_config(run)["settings"]
    for script in (graphopd, upgraded(run / "script.py", tmp_path, "graphopd.py")):
        folder = shutil.copytree(run, tmp_path / script.__name__)
        resume(script, folder, "--updates", 2)
        assert_last_update_logged(folder, SECOND_UPDATE)
        after = read_config(folder)["settings"]
        changed = {name for name in before if before[name] != after[name]}
        assert changed == {"resume", "out", "updates"}


@needs_sed
def test_a_run_of_an_edited_script_resumes_though_its_shipped_model_has_gone(tmp_path):
    run = shutil.copytree(RELEASED / "edited", tmp_path / "run")
    script = upgraded(run / "script.py", tmp_path, "novelty.py")
    resume(script, run, "--updates", 2)
    assert_last_update_logged(run, SECOND_OF_EDITED)


@pytest.mark.parametrize("name", ["run", "edited"])
def test_a_stored_run_opens_in_the_lab_and_its_model_in_transformers(name, tmp_path, capsys):
    run = shutil.copytree(RELEASED / name, tmp_path / name)
    lab(["report", str(run), "--warm-batches", "0"])
    assert read_log(run, "episodes.jsonl")[0]["task"]["text"] in (run / "report.html").read_text()
    lab(["audit", str(run), "--rollouts", "2", "--scripts", str(run / "script.py")])
    assert json.loads((run / "audit.json").read_text())["rollouts"] == 2
    assert "is not run" not in capsys.readouterr().out
    assert AutoModelForCausalLM.from_pretrained(run / "model").config.hidden_size == 8


def test_a_stored_comparison_trains_nothing_again(tmp_path, monkeypatch):
    folder = shutil.copytree(RELEASED / "comparison", tmp_path / "comparison")
    (run,) = folder.glob("arms/*/seed0")
    before = files_in(run)
    asked = []
    (stored,) = json.loads((folder / "comparison.json").read_text())["arms"]
    flags = ["--env=searchqa", "--preset=laptop", "--tasks-per-update=2", "--updates=1"]
    monkeypatch.setattr(jobs, "launch", lambda waiting, *_: asked.extend(waiting))
    for arms in (["grpo.py", "--seeds", "1", *flags], [str(folder)]):
        lab(["compare", *arms, "--out", str(folder)])
        (row,) = json.loads((folder / "comparison.json").read_text())["arms"]
        assert {name: row[name] for name in stored} == stored | {"gain": row["gain"]}
    assert not asked and files_in(run) == before
    other = command.build_arms([("", "grpo.py")], [], None)  # of ALFWorld
    assert jobs.plan(other, 1, folder / "arms")[1][0].run.path.parent.name == "grpo~2"


def test_a_stored_model_is_evaluated_as_it_was_trained():
    settings = evaluate.parse(["--model", str(RELEASED / "comparison/arms/grpo/seed0/model")])
    assert (settings.env, settings.max_turns) == ("searchqa", 2)


def test_a_stored_log_gets_keys_that_join_only_equal_histories():
    ((batch, _),) = SavedRun(str(RELEASED / "run")).logged_batches().values()
    reached = {}
    for episode in batch:
        for count, turn in enumerate(episode.turns, 1):
            history = [earlier.action for earlier in episode.turns[:count]]
            assert reached.setdefault(turn.outcome.key, history) == history
    assert len(reached) > 1
