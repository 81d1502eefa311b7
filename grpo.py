"""GRPO for multi-turn agents: the baseline, and the file to copy for a credit rule of your own.

Shao et al., "DeepSeekMath", arXiv 2402.03300, in the multi-turn form of the ZJU-REAL/SDAR code.

Play each task several times. Make every turn of an episode more likely if the episode earned more
than the rest of its group, and less likely if it earned less. No turn is told from another, which
is what the other scripts set out to change.

    python grpo.py --env alfworld

With --gigpo (Feng et al., arXiv 2505.10978), a turn is also compared with the turns of its group
that acted on the same observation: its *anchor*.

Departures from that code, shared by every script (common.py explains the terms):
1. A mini-batch holds whole episodes, shuffled. Theirs are cut anywhere, in order.
2. One token mean covers a mini-batch, so the micro-batch size cannot change the gradient.
3. Group statistics use float64 and no duplicated rows, and a tie gives exactly 0.
4. A prompt that is too long is shortened, history first. Theirs ends the run.
5. Evaluation plays each task once. Theirs draws tasks with replacement.
6. The prompts are in our own words, and do not number the turns.
7. Where the chat template closes an empty thought, as Qwen3's does, the prompt asks for reasoning
   without tags. SMRC-SD's code does so too.
8. The gpu preset ends a reply with its action.
"""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

import common
from agent_opd import experiment
from agent_opd.experiment import State
from agent_opd.settings import Settings as SharedSettings
from common import Credits, Episode, Score


@dataclass(frozen=True)
class Settings(SharedSettings):
    """Train an agent with GRPO or GiGPO."""

    gigpo: bool = False  # add GiGPO's step advantage
    gamma: float = 0.95  # GiGPO's discount
    omega: float = 1.0  # the weight of GiGPO's step advantage
    similarity: float | None = None  # observations this much alike share an anchor; None is exact

    # Other defaults, by environment. LAPTOP_BY_ENV is ours, and was tuned for the tiny model.
    BY_ENV: ClassVar[dict[str, dict[str, Any]]] = {"searchqa": {"similarity": 0.9}}
    LAPTOP_BY_ENV = {"workshop": {"gamma": 0.85}}

    def __post_init__(self) -> None:  # refuses bad flags
        super().__post_init__()
        self.require_within(0, 1, "gamma", "similarity")
        self.require_within(0, math.inf, "omega")

    def refuse_unused_flags(self) -> None:
        super().refuse_unused_flags()
        if not self.gigpo:
            self.require_defaults("without --gigpo", "gamma", "omega", "similarity")


def credit(
    batch: list[Episode], score: Score, settings: Settings, state: State
) -> tuple[Credits, State]:
    """Give each turn its advantages, once per update. `score` asks a teacher for log-probabilities,
    and `state` carries numbers from one update to the next. GRPO needs neither."""
    advantages = common.group_advantages(batch, settings)  # turn -> (reward - mean) / std
    if settings.gigpo:
        returns = common.turn_returns(batch, settings.gamma, settings.invalid_penalty)
        anchors = common.anchors(batch, settings.similarity)
        steps = common.normalise(returns, anchors, settings.divide_by_std)
        for turn, step_advantage in zip(common.turns_of(batch), steps, strict=True):
            advantages[turn] += settings.omega * step_advantage
    return {turn: common.uniform_credit(turn, value) for turn, value in advantages.items()}, state


def main(settings: Settings) -> None:
    """Train. `run` loads the model and the tasks, and it checks, logs, evaluates and saves."""
    run = experiment.Run(settings, __file__)
    policy = run.policy
    state = run.state  # whatever credit() carries from one update to the next
    for update in run.remaining_updates():
        policy.warm_up(update)  # This sets the learning rate.
        batch = common.roll_out(policy, run.env, run.tasks(update), settings)
        run.lap("rollout")
        credits, state = credit(batch, policy.score, settings, state)
        run.check(batch, credits, state)
        idle = common.idle_turns(credits, settings)  # These get no forward pass.
        for minibatch in common.minibatches(batch, settings, idle):
            for micro in minibatch.micro_batches:
                student = policy.forward(micro.turns)
                loss, metrics = common.grpo_loss(student, micro, credits, settings)
                loss.backward()
                run.log_loss(metrics)
            step_metrics = policy.step()
            run.log_step(step_metrics)
        run.log_update(batch, credits)
        run.evaluate_and_save(state)
    run.finish()


if __name__ == "__main__":
    experiment.launch(main, Settings)
