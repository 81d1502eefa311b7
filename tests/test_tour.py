"""docs/tour.ipynb runs, and what it works out by hand is what the scripts compute."""

import json
import re

import matplotlib.pyplot as plt
import pytest

import common
import graphopd
import smrc_sd
from agent_opd.settings import make_settings
from tests.helpers import ROOT

NOTEBOOK = ROOT / "docs" / "tour.ipynb"
CELLS = json.loads(NOTEBOOK.read_bytes())["cells"]
CODE = [cell for cell in CELLS if cell["cell_type"] == "code"]
SMALL = {"UPDATES": 1, "TASKS_PER_UPDATE": 1, "EVAL_TASKS": 2}


def test_every_cell_runs_and_agrees_with_the_scripts(monkeypatch):
    pictures, names = [], {}
    plt.switch_backend("agg")
    monkeypatch.setattr(plt, "show", lambda: (pictures.append(plt.gcf()), plt.close()))
    with plt.rc_context():
        for cell in CODE:
            exec("".join(cell["source"]), names)
            names |= SMALL
    saved = [x for cell in CODE for x in cell["outputs"] if "image/png" in x.get("data", {})]
    assert len(pictures) == len(saved) and [len(x) for x in names["results"].values()] == [2] * 3
    group, turns, policy = names["group"], names["turns"], names["policy"]
    assert names["Transcript"]()._repr_html_().count("<details") == len(turns)

    by_hand = (names["score"] - names["mean"]) / names["deviation"]
    assert by_hand == pytest.approx(names["advantages"][turns[0]], abs=1e-5) and by_hand < 0

    credits, _ = graphopd.credit(group, policy.score, names["graph_settings"], {})
    alone = common.MiniBatch([names["episode"]], [])
    graphopd.assign_masks(alone, credits, names["student"].score, True, names["graph_settings"])
    assert names["weights"] == pytest.approx([credits[t].weight for t in turns], abs=1e-4)

    credits, _ = smrc_sd.credit(group, policy.score, make_settings(smrc_sd.Settings), {})
    gaps = [credits[turn].diagnostics.get("gap", float("nan")) for turn in turns]
    assert names["path_gaps"] == pytest.approx(gaps, abs=1e-4, nan_ok=True)

    fused = [names["uni_credits"][turn].diagnostics["fused"] for turn in turns]
    assert names["fused"] == pytest.approx(fused, abs=1e-4)


def test_it_is_saved_after_one_clean_run_and_is_small():
    assert [cell["execution_count"] for cell in CODE] == list(range(1, len(CODE) + 1))
    outputs = [output for cell in CODE for output in cell["outputs"]]
    assert not [x for x in outputs if x["output_type"] == "error" or x.get("name") == "stderr"]
    assert NOTEBOOK.stat().st_size < 250_000


def test_its_links_lead_somewhere():
    text = "".join("".join(cell["source"]) for cell in CELLS if cell["cell_type"] == "markdown")
    files = re.findall(r"\]\(([^)#]+)", text)
    assert files and [x for x in files if not (NOTEBOOK.parent / x).is_file()] == []
