"""The papers' other baselines and plain distillation, against worked cases."""

import os
from dataclasses import replace
from itertools import pairwise
from types import SimpleNamespace

import pytest
import torch

import common
import sdar
from common import Scores
from envs import Observation
from lab.scripts import load_script
from recipes import graphgpo, opd, rlsd, skill_sd, vine
from tests.helpers import (
    ROOT,
    assert_matches,
    batch_from_rows,
    each,
    load_cases,
    make_episode,
    make_turn,
    scores_of,
    teacher_from,
    whole,
)

MORE = load_cases("more_baselines")["cases"]
WITH_SKILLS = {"opsd": sdar, "grpo_opsd": sdar, "skill_sd": skill_sd, "rlsd": rlsd}


@pytest.mark.cases
@each([case for case in MORE if case["method"] in WITH_SKILLS])
def test_cases_with_a_skill_teacher(case):
    rows, script = case["rows"], WITH_SKILLS[case["method"]]
    config = {name.replace("sdar_coef", "distill_coef"): x for name, x in case["config"].items()}
    state = {"update": config.pop("update", 1) - 1}
    settings, batch = script.Settings(**config), batch_from_rows(rows)
    turns, score = common.turns_of(batch), teacher_from(rows, batch)
    student = scores_of(*([x for row in rows for x in row[key]] for key in ("logp_new", "entropy")))

    def gradient(loss):
        (each_token,) = torch.autograd.grad(loss, student.logprobs, retain_graph=True)
        return (each_token * len(each_token)).split([len(turn.reply_ids) for turn in turns])

    credits, _ = script.credit(batch, score, settings, state)
    loss, metrics = common.grpo_loss(student, whole(turns), credits, settings)
    if config.get("pg_coef") == 0:  # the case gives the clipped term before its coefficient
        advantages = common.group_advantages(batch, settings)
        unweighted = {turn: common.uniform_credit(turn, x) for turn, x in advantages.items()}
        _, metrics = common.grpo_loss(student, whole(turns), unweighted, settings)
    got = {name.removeprefix("train/"): value for name, value in metrics.items()}
    if script is not rlsd:
        extra, metrics = script.extra_loss(student, whole(turns), credits, None, settings)
        got |= {name.removeprefix("distill/"): value for name, value in metrics.items()}
        got["distill_loss"], loss = metrics["distill/loss"], loss + extra
        got["distill_grad_times_tokens"] = gradient(extra / settings.distill_coef)
    got["loss"], got["grad_times_tokens"] = loss.item(), gradient(loss)
    got["score"] = common.turn_scores(batch, settings.invalid_penalty)
    got["advantage"] = list(common.group_advantages(batch, settings).values())
    got["token_advantage"] = [credits[turn].advantages for turn in turns]
    got["lambda"] = max(credit.diagnostics.get("lambda", 0) for credit in credits.values())
    assert_matches(got, case["expected"], absolute=1e-5)


@pytest.mark.cases
@each([case for case in MORE if case["method"] == "opd"])
def test_opd_cases(case, monkeypatch):
    turns = [make_turn(row["logp_old"]) for row in case["rows"]]
    batch, settings = [make_episode(turns)], opd.Settings(**case["config"], rewards=True)
    base = {turn: row["base_advantage"] for turn, row in zip(turns, case["rows"], strict=True)}
    monkeypatch.setattr(common, "group_advantages", lambda *_: base)
    tools = SimpleNamespace(teacher=SimpleNamespace(score=teacher_from(case["rows"], batch)))
    credits, _ = opd.credit(batch, None, settings, {}, tools)
    gaps = torch.cat([credits[turn].teacher_logprobs - turn.logprobs for turn in turns])
    got = {"token_advantage": [credits[t].advantages for t in turns], "teacher_kl": -gaps.mean()}
    assert_matches(got, case["expected"], absolute=1e-5)


@pytest.mark.cases
@each([case for case in MORE if case["method"] == "gkd"])
def test_gkd_cases(case):
    rows, settings = case["rows"], opd.Settings(**case["config"], gkd=True)
    ours, theirs = (
        torch.tensor([x for row in rows for x in row[key]], requires_grad=True)
        for key in ("student_logits", "teacher_logits")
    )

    def scores(logits):
        logprobs = (logits / settings.temperature).log_softmax(dim=-1)
        return Scores(logprobs[:, 0], None, lambda some: logprobs[some])

    teacher = SimpleNamespace(forward=lambda _: scores(theirs), vocabulary=theirs.shape[1])
    turns = [make_turn([0.0] * len(row["student_logits"])) for row in rows]
    loss, _ = opd.extra_loss(scores(ours), whole(turns), {}, teacher, settings)
    loss.backward()
    gradient = (ours.grad * len(ours)).split([len(turn.reply_ids) for turn in turns])
    got = {"loss": loss.item(), "logit_grad_times_tokens": gradient}
    assert_matches(got, case["expected"], absolute=1e-5)
    assert theirs.grad is None


GRAPHS = load_cases("graph_baselines")["cases"]


def batch_on_a_graph(case):
    """The states are keys alone. For HGPO, which goes by what was seen, they are texts too."""
    batch, groups = [], list({played["group"]: 0 for played in case["episodes"]})
    for played in case["episodes"]:
        seen = [Observation(x * (case["method"] == "hgpo"), key=x) for x in played["states"]]
        seen[-1] = replace(seen[-1], won=played["won"], reward=10.0 * played["won"])
        turns = [
            replace(make_turn(valid=t not in played["invalid_turns"]), observation=a, outcome=b)
            for t, (a, b) in enumerate(pairwise(seen))
        ]
        batch.append(make_episode(turns, groups.index(played["group"])))
    return batch, groups


@pytest.mark.cases
@each([case for case in GRAPHS if case["method"] == "graphgpo"])
def test_graphgpo_cases(case):
    (batch, groups), chosen = batch_on_a_graph(case), dict(case["settings"])
    settings = graphgpo.Settings(divide_by_std=chosen.pop("mode") == "mean_std_norm", **chosen)
    credits, _ = graphgpo.credit(batch, None, settings, {})
    edges = graphgpo.state_graph(batch)
    distance = graphgpo.distances(list(edges.values()))
    per_turn = {
        "step_return_before_penalty": lambda t: graphgpo.step_return(
            *map(distance.get, edges[t]), settings
        ),
        "step_advantage": lambda t: credits[t].diagnostics["step"],
        "episode_advantage": common.group_advantages(batch, settings).get,
        "advantage": lambda t: credits[t].advantages.item(),
    }
    got = {name: [list(map(f, e.turns)) for e in batch] for name, f in per_turn.items()}
    got["distance"] = {
        name: {key or "success": d for (group, key), d in distance.items() if group == number}
        for number, name in enumerate(groups)
    }
    assert_matches(got, case["expected"])


@pytest.mark.cases
@each([case for case in GRAPHS if case["method"] == "hgpo"])
def test_hgpo_cases(case):
    """Of a reader's own script, if $HGPO names one."""
    script = load_script(os.environ.get("HGPO", str(ROOT / "tests" / "hgpo.py")))
    (batch, _), chosen = batch_on_a_graph(case), dict(case["settings"])
    chosen["history"] = chosen.pop("history_length")
    settings = script.Settings(divide_by_std=chosen.pop("mode") == "mean_std_norm", **chosen)
    credits, _ = script.credit(batch, None, settings, {})
    returns = iter(common.turn_returns(batch, settings.gamma, settings.invalid_penalty))
    got = {"advantage": [[credits[t].advantages.item() for t in e.turns] for e in batch]}
    got["step_return_after_penalty"] = [[next(returns) for _ in e.turns] for e in batch]
    assert_matches(got, case["expected"])


def test_graphgpo_keeps_groups_apart_and_can_keep_far_turns_from_fading():
    far = "s0 s1 s2 s3 s4 s5 s6 s7 s8 s9 end"
    plays = [("a", far, True), ("a", "s0 x", False), ("b", "s0 s9", False), ("b", "s0 x", False)]
    episodes = [
        {"group": g, "states": x.split(), "won": w, "invalid_turns": []} for g, x, w in plays
    ]
    batch, _ = batch_on_a_graph({"method": "graphgpo", "episodes": episodes})
    for normalised, step in ((False, 0.005), (True, 0.707)):
        credits, _ = graphgpo.credit(
            batch, None, graphgpo.Settings(normalize_distance=normalised), {}
        )
        steps = [credits[episode.turns[0]].diagnostics["step"] for episode in batch]
        assert steps == pytest.approx([step, -step, 0, 0], abs=1e-3)


def test_vine_credits_the_turn_that_changed_the_chance_to_win():
    """From before turns 0, 1 and 2, continuations earn 5, 5 and 10. The episode earned 10."""
    episode = make_episode(make_turn(action=str(n), reward=10.0 * (n == 2)) for n in range(3))
    tools = SimpleNamespace(
        play_from=lambda points: [
            make_episode([make_turn(reward=[5, 5, 10][i])]) for _, i in points
        ]
    )
    credits, _ = vine.credit([episode], None, vine.Settings(divide_by_std=False), {}, tools)
    assert [credits[turn].advantages.item() for turn in episode.turns] == [0, 5, 0]
