"""The docs' figures are those of benchmarks/results.csv, which are those of `lab compare`."""

import csv
import json
import random
import shutil

import pytest

import grpo
from agent_opd import run_config
from agent_opd.errors import InputError
from agent_opd.run_config import read_config
from agent_opd.settings import make_settings
from benchmarks import receipt, tables, tables_csv
from lab.__main__ import main as lab
from lab.compare import arms, figure
from tests.helpers import ROOT, files_in, train

ARMS = {
    "GRPO": {},
    "+G 1": {"gigpo": True, "gamma": 0.5},  # A spreadsheet would take this name for a formula.
    "+G 2": {"gigpo": True, "gamma": 0.7},
}


def test_redrawing_would_change_no_page():
    texts, plots = tables.redrawn(ROOT)
    for file, text in texts.items():
        stored = file.read_text(encoding="utf-8")
        assert stored == text, f"{file.name} is out of date: python -m benchmarks.tables redraw"
    assert all(file.is_file() for file in plots)


def copy_with_random_wins(source, run, seed, settings):
    shutil.copytree(source, run, ignore=shutil.ignore_patterns("model", "checkpoint"))
    config = read_config(run)
    config["settings"].update(settings, seed=seed, updates=3, model=str(source))
    (run / "config.json").write_text(json.dumps(config))

    chance = random.Random(f"{seed} {settings}")
    with (run / "evaluations.jsonl").open("w") as file:
        for update in (0, 2, 3):
            tasks = []
            for index in range(21):
                won = chance.random() < 0.2 + 0.2 * update
                tasks.append(
                    {"id": str(index), "type": "easy" if index % 3 else "hard", "won": won}
                )
            line = {"update": update, "split": "test", "temperature": 1.0, "tasks": tasks}
            print(json.dumps(line), file=file)

    command = ["grpo.py", "--model", str(source), f"--adapter={source}"]
    receipt = {"command": command, "commit": "12e4567", "cpu_seconds": 45}
    arms.receipts_of(run).write_text(f"{json.dumps(receipt)}\n" * 2)  # It was resumed once.


@pytest.fixture(scope="module")
def comparison(tmp_path_factory):
    root = tmp_path_factory.mktemp("tables")
    train(grpo, root / "source", env="workshop")
    folders = []
    for number, (name, settings) in enumerate(ARMS.items()):
        folder = root / f"c/arms/{number}"
        folders.append(f"{name}: {folder}")
        for seed in (9, 10):
            copy_with_random_wins(root / "source", folder / f"seed{seed}", seed, settings)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(figure, "save", lambda *_: None)
        lab(["compare", *folders, "--out", str(root / "c")])
    return (root / "c").rename(root / "moved")


@pytest.fixture
def project(comparison, tmp_path):
    tables_csv.collect({"toy": comparison}, tmp_path / tables.CSV)
    return tmp_path


def draw(project, request):
    return tables.draw(request, tables_csv.read(project / tables.CSV))


def test_the_csv_alone_gives_the_comparisons_numbers(comparison, project):
    def shown(estimate):
        text = "{mean:+z.1%} ({low:+z.1%} to {high:+z.1%})".format(**estimate)
        return text.replace("%", "").replace("-", "−")

    first, second, _ = json.loads((comparison / "comparison.json").read_text())["arms"]
    assert draw(project, "success toy: GRPO") == f"{100 * first['last']['mean']:.1f}"
    assert draw(project, "success toy: GRPO@2") == f"{50 * sum(x[1] for x in first['curves']):.1f}"
    assert draw(project, "start toy: GRPO") == f"{50 * sum(x[0] for x in first['curves']):.1f}"
    assert draw(project, "gain toy: GRPO") == shown(first["gain"])
    assert draw(project, "lead toy: +G 1 - GRPO") == shown(second["difference"])
    gains = [f"{100 * (curve[-1] - curve[0]):.1f}" for curve in first["curves"]]
    assert draw(project, "gains toy: GRPO") == ", ".join(gains)
    hard_gain = f"{100 * first['gain_by_type']['hard']:+.1f} ("
    assert draw(project, "gain toy/hard: GRPO").startswith(hard_gain)
    assert draw(project, "tasks toy/hard: GRPO") == "7"
    assert draw(project, "seeds toy: GRPO") == "2"
    assert draw(project, "minutes toy: GRPO") == "1.5"


def test_arms_are_paired_only_on_shared_seeds_and_tasks(project):
    results = tables_csv.read(project / tables.CSV)
    first, second = results["toy"]["GRPO"]
    results["toy"]["short"] = [second]
    assert tables.draw("seeds toy: GRPO; short", results) == "1"
    assert tables.draw("lead toy: short - GRPO", results).startswith("+0.0 ")
    results["toy"]["unseen"] = [{**first, "split": "valid_unseen"}]
    with pytest.raises(InputError, match="different tasks"):
        tables.draw("lead toy: unseen - GRPO", results)
    with pytest.raises(InputError, match="no seed in common"):
        tables.draw("lead toy: unseen - short", results)


def test_evaluations_and_judged_hints_are_stored_with_their_receipts(tmp_path, monkeypatch):
    monkeypatch.setattr(receipt.subprocess, "call", lambda command: lab(command[3:]) or 0)
    evaluated = tmp_path / "toy/evaluated/start/seed3"
    judged = tmp_path / "toy/judged/path"
    receipt.main(f"evaluate --env workshop --eval-tasks 30 --seed 3 --out {evaluated}".split())
    receipt.main(f"teacher --env workshop --scripts smrc_sd.py --tasks 4 --out {judged}".split())
    tables_csv.collect({"toy": tmp_path / "toy"}, tmp_path / tables.CSV)

    success = json.loads((evaluated / "evaluation.json").read_text())["success"]
    assert draw(tmp_path, "success toy: start") == f"{100 * success:.1f}"
    figures = json.loads((judged / "teacher.json").read_text())["scripts"]["smrc_sd.py"]["matched"]
    chance = 100 * figures["chance"]["its hint"][0]
    lead = 100 * figures["lead"]["no hint"][0]
    line = f"| path | {figures['turns']} matched | {chance:.1f} | {lead:+.1f} ("
    assert draw(tmp_path, "hints toy: path").splitlines()[-1].startswith(line)
    assert draw(tmp_path, "reading toy: path/no hint").startswith(f"{lead:+.1f} (")

    (row,) = tables_csv.read(tmp_path / tables.CSV)["toy"]["start"]
    assert row["command"] == "lab evaluate --env workshop --eval-tasks 30 --seed 3 --out seed3"
    assert row["seed"] == "3"


def test_only_grpo_with_its_defaults_is_quoted_by_runs(project):
    results = tables_csv.read(project / tables.CSV)
    assert json.loads(tables._grpo_gains(results)) == []

    for run in results["toy"]["GRPO"]:
        defaults = run_config.portable(vars(make_settings(grpo.Settings, env="workshop")))
        run["settings"] = json.dumps(defaults)
    (entry,) = json.loads(tables._grpo_gains(results))
    assert draw(project, "gain toy: GRPO").startswith(f"{100 * entry['gain']['mean']:+.1f} (")
    assert entry["start"] == run["weights"]


def test_the_csv_has_no_paths_and_its_texts_stay_texts(comparison, project):
    text = (project / tables.CSV).read_text()
    assert str(comparison.parent) not in text
    row = list(csv.DictReader(text.splitlines()))[-1]
    assert row["arm"] == "'+G 2"
    assert row["command"] == "grpo.py --model source --adapter=source"
    assert row["commit"] == "git:12e4567"
    assert row["outcomes"].startswith("0=")


def test_collecting_again_replaces_only_that_experiment(comparison, project):
    file = project / tables.CSV
    tables_csv.collect({"other": comparison}, file)
    before = file.read_text()
    assert before.count("\n") == 1 + 2 * 6
    tables_csv.collect({"toy": comparison}, file)
    with pytest.raises(InputError, match="Repeat its `lab compare`"):
        tables_csv.collect({"toy": project}, file)
    assert file.read_text() == before


def test_the_tuning_table_marks_each_methods_best(project):
    successes = [draw(project, f"success toy: +G {number}") for number in (1, 2)]
    cells = [f"{successes[0]} (0.5)", f"{successes[1]} (0.7)"]
    best = successes.index(max(successes, key=float))
    cells[best] = f"**{cells[best]}**"
    assert draw(project, "tuning toy").endswith(f"| +G | `gamma` | {cells[0]} | {cells[1]} |")


def test_redrawing_rewrites_figures_and_keeps_the_prose(project):
    (project / "README.md").write_text(
        "It has <!-- seeds toy: GRPO -->99<!-- end --> seeds.\n\n"
        "<!-- table toy: +G 2 as a|b; GRPO --><!-- end -->\n\n"
        '<!-- plot toy --><img src="a.png" width="42"><!-- end -->\n'
    )
    tables.redraw(project)
    text = (project / "README.md").read_text()
    assert text.startswith("It has <!-- seeds toy: GRPO -->2<!-- end --> seeds.\n")
    assert f"\n| a\\|b | {draw(project, 'success toy: +G 2')} |  | " in text
    assert f" | {draw(project, 'lead toy: GRPO - +G 2')} | " in text
    assert f"GRPO {draw(project, 'success toy: GRPO')}%" in text  # the plot's alt text
    assert (project / "a.png").is_file()
    assert tables.redrawn(project)[0][project / "README.md"] == text


@pytest.mark.parametrize(
    "page, message",
    [
        ("a <!-- success toy: PPO --><!-- end -->", "toy has no arm PPO"),
        ("a <!-- success absent: GRPO --><!-- end -->", "has no experiment absent"),
        ("a <!-- success toy/odd: GRPO --><!-- end -->", "no task has the type odd"),
        ("a <!-- success toy: GRPO@1 --><!-- end -->", "only after 0, 2, 3 updates"),
        ("a <!-- sucess toy: GRPO --><!-- end -->", "there is no sucess"),
        ("a <!-- gain toy: GRPO --> prose <!-- gain toy: GRPO --><!-- end -->", "its partner"),
        ("a\n- <!-- success toy: GRPO --><!-- end -->", "begins with a comment"),
        ("<!-- plot toy --><!-- end -->", "between the comments"),
    ],
)
def test_a_bad_request_is_named_and_nothing_is_written(project, page, message):
    (project / "README.md").write_text(page)
    before = files_in(project)
    with pytest.raises(InputError, match=f"README.md.*{message}"):
        tables.redraw(project)
    assert files_in(project) == before
