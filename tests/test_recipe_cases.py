"""The papers' other baselines and plain distillation, against worked cases."""

from types import SimpleNamespace

import pytest
import torch

import common
import sdar
from common import Scores
from recipes import opd, rlsd, skill_sd, vine
from tests.helpers import (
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
