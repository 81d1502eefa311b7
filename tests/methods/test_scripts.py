"""Whole runs of the scripts: each method acts when it is on, and only its teacher is told more."""

import json
from dataclasses import replace

import pytest
import torch

import common
import graphopd
import grpo
import sdar
import smrc_sd
import uniopsd
from agent_opd.command_line import parse_settings
from agent_opd.settings import make_settings
from envs import Reference
from recipes import skill_sd
from tests.helpers import (
    distance,
    load_policy,
    make_episode,
    make_turn,
    read_log,
    sample_batch,
    scores_of,
    small,
    take_gradient,
    train,
    whole,
)

# This is large enough for the tiny model to win some episodes and lose others.
LEARNS = {
    "env": "searchqa",
    "max_turns": 4,
    "max_new_tokens": 16,
    "group_size": 4,
    "tasks_per_update": 8,
    "minibatch_turns": 8,
    "learning_rate": 3e-4,
}


def train_with_untied_groups(script, out, **chosen):
    weights = train(script, out, **LEARNS, **chosen)
    assert read_log(out)[1]["train/tied_share"] < 1
    return weights


@pytest.fixture(scope="module")
def grpo_weights(tmp_path_factory):
    return train_with_untied_groups(grpo, tmp_path_factory.mktemp("grpo"))


@pytest.mark.parametrize(
    "script, active_metrics",
    [
        (graphopd, ["distill/grad_ratio", "credit/divergence"]),
        (sdar, ["distill/grad_ratio"]),
        (smrc_sd, ["distill/grad_ratio"]),
    ],
)
def test_a_method_is_grpo_only_when_switched_off(tmp_path, grpo_weights, script, active_metrics):
    assert distance(train(script, tmp_path / "off", **LEARNS, distill_coef=0), grpo_weights) < 1e-7
    assert distance(train(script, tmp_path / "on", **LEARNS), grpo_weights) > 1e-5
    for name in active_metrics:
        assert read_log(tmp_path / "on")[1][name] > 1e-4  # This is far above rounding.


def test_the_loop_carries_uniopsds_state_from_one_update_to_the_next(tmp_path):
    train(uniopsd, tmp_path, env="workshop", updates=3, lambda0=0.4, decay_updates=4)
    strengths = [metrics["credit/lambda"] for metrics in read_log(tmp_path)[1:]]
    assert strengths == pytest.approx([0.3, 0.2, 0.1])


def test_uniopsd_is_gigpo_only_without_its_teacher(tmp_path):
    as_uniopsd = {"gigpo": True, "gamma": 1, "divide_by_std": False}
    gigpo = train_with_untied_groups(grpo, tmp_path / "gigpo", **as_uniopsd)
    assert distance(train(uniopsd, tmp_path / "off", **LEARNS, weights="no_teacher"), gigpo) < 1e-7
    with_teacher = train(uniopsd, tmp_path / "on", **LEARNS, decay_updates=10)
    assert distance(with_teacher, gigpo) > 1e-5


@pytest.mark.parametrize(
    "script, chosen",
    [(sdar, {}), (smrc_sd, {}), (uniopsd, {}), (graphopd, {"teacher": "privileged"})],
)
def test_privileged_text_reaches_no_student_and_no_evaluation(
    tmp_path, monkeypatch, script, chosen
):
    real_sample = common.Policy.sample_with_logprobs
    real_forward = common.Policy.forward
    student_prompts = []

    def sample(policy, prompts, temperature):
        student_prompts.extend(policy.chat.decode(prompt.ids) for prompt in prompts)
        return real_sample(policy, prompts, temperature)

    def forward(policy, turns):
        if torch.is_grad_enabled():
            student_prompts.extend(policy.chat.decode(turn.prompt.ids) for turn in turns)
        return real_forward(policy, turns)

    monkeypatch.setattr(common.Policy, "sample_with_logprobs", sample)
    monkeypatch.setattr(common.Policy, "forward", forward)
    train(script, tmp_path, **LEARNS, **chosen)

    first_lines = set()
    for episode in read_log(tmp_path, "episodes.jsonl"):
        for turn in episode["turns"]:
            first_lines.update(turn["privileged"].splitlines()[:1])
    assert first_lines and student_prompts
    for line in first_lines:
        assert line not in "\n".join(student_prompts)


@pytest.mark.parametrize(
    "script, chosen",
    [(sdar, {}), (smrc_sd, {}), (skill_sd, {}), (graphopd, {"teacher": "privileged"})],
)
def test_extra_loss_gets_the_teacher_that_credit_had(tmp_path, monkeypatch, script, chosen):
    real_score = common.Policy.score
    real_extra_loss = script.extra_loss
    teachers_that_scored = set()
    teachers_passed = set()

    def score(policy, turns, privileged=None, inside=False):
        if privileged is not None:
            teachers_that_scored.add(policy.ema_teacher)
        return real_score(policy, turns, privileged, inside)

    def extra_loss(student, micro, credits, teacher, settings):
        teachers_passed.add(teacher)
        return real_extra_loss(student, micro, credits, teacher, settings)

    monkeypatch.setattr(common.Policy, "score", score)
    monkeypatch.setattr(script, "extra_loss", extra_loss)
    train(script, tmp_path, env="workshop", teacher_rate=0.0, **chosen)
    assert len(teachers_passed) == 1
    assert teachers_passed == teachers_that_scored


@pytest.mark.parametrize("preset", ["laptop", "gpu", "paper"])
def test_the_defaults_that_keep_a_student_from_collapsing(preset):
    def parse(script, flags=""):
        return parse_settings(script.Settings, f"--preset {preset} {flags}".split())

    assert parse(graphopd, "--teacher privileged").teacher_rate == 0
    assert parse(graphopd, "--teacher privileged --teacher-rate 1").teacher_rate == 1
    assert parse(graphopd).teacher_rate == 1  # Otherwise the model would be copied for nothing.
    assert parse(smrc_sd).skip_special_tokens == (preset == "paper")
    assert parse(smrc_sd).teacher_rate == (preset == "paper")


# GraphOPD.


@pytest.mark.parametrize(
    "chosen", [{"kl_estimator": "exact"}, {"kl_estimator": "k1"}, {"ablation": "hard"}]
)
def test_graphopds_other_forms_act(tmp_path, chosen):
    train(graphopd, tmp_path, env="workshop", **chosen)
    assert read_log(tmp_path)[1]["distill/grad_ratio"] > 1e-3


def test_graphopd_warns_when_short_episodes_left_one_step_per_update(tmp_path, capsys):
    train(graphopd, tmp_path, env="searchqa", max_turns=4, max_new_tokens=16, minibatch_turns=23)
    assert read_log(tmp_path)[1]["train/steps"] == 1
    warning = "Warning: divergence (mean gap between student and teacher) was always 0"
    assert warning in capsys.readouterr().out


# SMRC-SD.


@pytest.mark.parametrize("skips", [False, True])
def test_smrc_sd_pushes_an_empty_reply_down_unless_it_has_the_authors_mask(skips):
    settings = small(smrc_sd.Settings, env="workshop", skip_special_tokens=skips)
    policy = load_policy(settings)
    turn = make_turn([-1.0])
    turn.reply_ids = [policy.chat.end_id]
    credit = common.Credit(torch.zeros(1), 0, teacher_logprobs=torch.tensor([-3.0]))
    student = scores_of([-1.0])
    loss, _ = smrc_sd.extra_loss(student, whole([turn]), {turn: credit}, policy, settings)
    loss.backward()
    assert student.logprobs.grad.item() == pytest.approx(0 if skips else 2 * settings.distill_coef)


def test_a_run_from_before_the_setting_resumes_with_the_authors_mask(tmp_path):
    train(smrc_sd, tmp_path, env="workshop", skip_special_tokens=True, teacher_rate=1.0)
    config = json.loads((tmp_path / "config.json").read_text())
    del config["settings"]["skip_special_tokens"]
    (tmp_path / "config.json").write_text(json.dumps(config))
    resumed = make_settings(smrc_sd.Settings, resume=True, out=str(tmp_path))
    assert resumed.skip_special_tokens
    assert resumed.teacher_rate == 1


def test_another_tasks_path_is_never_the_own_where_all_tasks_have_one_text():
    batch = [make_episode([], group, task="Win.") for group in range(3)]
    for episode, action in zip(batch, ["left", "left", "right"], strict=True):
        episode.reference = Reference([action])
    others = [smrc_sd.other_reference(episode, batch).actions for episode in batch]
    assert others == [["right"], ["right"], ["left"]]
    assert smrc_sd.other_reference(batch[0], batch[:2]) is None


@pytest.mark.parametrize(
    "variant, skips",
    [
        ({}, True),
        ({"kl_estimator": "exact"}, True),
        ({"kl_estimator": "k1"}, False),
        ({"teacher": "privileged"}, False),
        ({"entropy_coef": 0.01}, False),
    ],
)
def test_graphopds_first_step_skips_turns_only_if_its_gradient_stays(models, variant, skips):
    chosen = {"model": models["qwen3"], "kl_coef": 0, "entropy_coef": 0, "distill_coef": 1.0}
    settings = small(graphopd.Settings, **chosen | variant)
    policy = load_policy(settings)
    batch = sample_batch(policy)
    tied = common.turns_of(batch[settings.group_size :])
    for turn in tied:
        turn.outcome = replace(turn.outcome, reward=0.0)
    credits, _ = graphopd.credit(batch, policy.score, settings, {})
    idle_at_first = graphopd.idle_in_first_step(credits, settings)
    assert idle_at_first == (set(tied) if skips else set())

    teacher = graphopd.teacher_for(policy, settings)
    gradients = []
    for skipped in (idle_at_first, set()):
        for micro in common.split_minibatch(common.turns_of(batch), skipped, size=8):
            student = policy.forward(micro.turns)
            loss, _ = common.grpo_loss(student, micro, credits, settings)
            extra, _ = graphopd.extra_loss(student, micro, credits, teacher, settings)
            (loss + extra).backward()
        gradients.append(take_gradient(policy))
    assert (gradients[0] - gradients[1]).norm() < 1e-4 * gradients[1].norm()
