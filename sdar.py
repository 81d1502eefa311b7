"""SDAR: gated self-distillation from skill notes. GraphOPD, SMRC-SD and UniOPSD compare with it.

It follows the ZJU-REAL/SDAR code; we did not consult the paper.

A teacher, the same model with advice for the task's type in front of its prompt, scores the
student's replies again. A small loss raises the probability of each sampled token, most where the
teacher likes that token better than the student does. It acts on every turn, won or lost.

    python sdar.py --env alfworld

--pg-coef 0 is that code's OPSD, which ignores rewards, and --gate-beta 0 its GRPO+OPSD.

Departures from that code:
1. The skills are short texts of our own. Theirs are longer, and were drawn from past episodes.
2. The teacher's prompt is never cut. Theirs loses its beginning, the skills, at the prompt limit.
3. The laptop preset has ten times their distill_coef and, in the workshop, a frozen teacher.
4. WebShop's skills are picked once, from the task. Theirs are picked per turn, from the prompt.
The departures listed in grpo.py hold here too.
"""

import math
from dataclasses import dataclass
from typing import Any, ClassVar, cast

import torch
from torch import Tensor

import common
from agent_opd import experiment
from agent_opd.experiment import State
from agent_opd.settings import Settings as SharedSettings
from common import Credits, Episode, Metrics, MicroBatch, Policy, Score, Scores


@dataclass(frozen=True)
class Settings(SharedSettings):
    """Train an agent with SDAR."""

    distill_coef: float = 0.01  # the weight of the distillation term
    fade_updates: int = 0  # ours: that weight falls to 0 over so many updates; with 0, it stays
    gate_beta: float = 5.0  # how sharply the gate opens as the teacher's lead grows
    pg_coef: float = 1.0  # the weight of GRPO's clipped term; 0 is OPSD

    # On the tiny model their weight gives about 1% of GRPO's gradient, too little to see.
    LAPTOP: ClassVar[dict[str, Any]] = {"distill_coef": 0.1}
    LAPTOP_BY_ENV = {"workshop": {"teacher_rate": 0.0}}

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_within(0, math.inf, "distill_coef", "fade_updates", "gate_beta", "pg_coef")

    def refuse_unused_flags(self) -> None:
        super().refuse_unused_flags()
        if self.distill_coef == 0:
            self.require_defaults(
                "with --distill-coef 0", "fade_updates", "gate_beta", "teacher_rate"
            )
        if self.pg_coef == 0:
            of_grpo = ("invalid_penalty", "divide_by_std", "clip", "dual_clip")
            self.require_defaults("with --pg-coef 0", *of_grpo)


def credit(
    batch: list[Episode], score: Score, settings: Settings, state: State
) -> tuple[Credits, State]:
    """Once per update: GRPO's advantages, and the teacher's log-probabilities of every turn."""
    advantages = common.group_advantages(batch, settings)
    credits = {t: common.uniform_credit(t, settings.pg_coef * x) for t, x in advantages.items()}
    turns = common.turns_of(batch)
    contexts = [episode.skills for episode in batch for _ in episode.turns]
    for turn, context, logprobs in zip(turns, contexts, score(turns, contexts), strict=True):
        credits[turn].privileged, credits[turn].teacher_logprobs = context, logprobs
        credits[turn].diagnostics["gap"] = (logprobs - turn.logprobs).mean().item()
    return credits, state


def extra_loss(
    student: Scores, micro: MicroBatch, credits: Credits, teacher: Policy, settings: Settings
) -> tuple[Tensor, Metrics]:
    """This micro-batch's share of mean(gate · gap), where gap = log π_teacher - log π_student.
    `teacher` is for a script that runs its teacher again. Here `credit` has already done that."""
    targets = [credits[turn].teacher_logprobs for turn in micro.turns]
    gap = torch.cat(cast(list[Tensor], targets)).to(student.logprobs) - student.logprobs  # [N]
    # With the gate held constant, the gradient is -gate · ∇log π: imitation of the sampled tokens.
    gate = torch.sigmoid(settings.gate_beta * gap.detach())
    loss = gate * gap
    terms = {"loss": loss, "gate_mean": gate, "gate_open_share": gate > 0.5, "gap_mean": gap}
    metrics = {f"distill/{name}": x.sum().item() / micro.token_count for name, x in terms.items()}
    return settings.distill_coef * loss.sum() / micro.token_count, metrics


def main(settings: Settings) -> None:
    run = experiment.Run(settings, __file__, experiment.GRAD_RATIO)
    policy, state = run.policy, run.state
    teacher = policy.teacher
    for update in run.remaining_updates():
        policy.warm_up(update)
        batch = common.roll_out(policy, run.env, run.tasks(update), settings)
        run.lap("rollout")
        credits, state = credit(batch, policy.score, settings, state)
        run.check(batch, credits, state)
        idle = common.idle_turns(credits, settings)  # skipped; use set() if your loss needs them
        for minibatch in common.minibatches(batch, settings, idle):
            for micro in minibatch.micro_batches:
                student = policy.forward(micro.turns)
                loss, metrics = common.grpo_loss(student, micro, credits, settings)
                if settings.distill_coef:
                    extra, extra_metrics = extra_loss(student, micro, credits, teacher, settings)
                    extra = common.fade(update, settings.fade_updates) * extra
                    run.compare_gradients(loss, extra, micro)
                    loss, metrics = loss + extra, metrics | extra_metrics
                loss.backward()
                run.log_loss(metrics)
            run.log_step(policy.step())
        run.log_update(batch, credits)
        run.evaluate_and_save(state)
    run.finish()


if __name__ == "__main__":
    experiment.launch(main, Settings)
