"""PPO with a critic: a turn's advantage is how much better things went than the critic expected.

Schulman et al., "Proximal Policy Optimization Algorithms", arXiv 1707.06347, whose equations 11
and 12 are generalised advantage estimation (GAE), from arXiv 1506.02438.

The critic predicts the reward that is still to come before each turn. A turn's *surprise* is its
reward, plus the prediction after it, minus the prediction before it. Its advantage is its own
surprise plus a fading sum of the later ones, so no two episodes need to share a task or a state.

    python -m recipes.ppo --env workshop

Departures from the paper, which is on control and Atari games:
1. A step is a whole turn, and a badly formed one pays the format penalty.
2. The critic is a linear layer on the student's hidden state at the end of the prompt. It has an
   optimiser of its own, and sends no gradient into the student.
3. Advantages are standardised over the batch. With --no-divide-by-std, they are only centred.
4. An episode that runs out of turns is over: nothing more is predicted for it.
5. The student makes one pass over each batch.
The departures listed in grpo.py hold here too.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

import common
from agent_opd import experiment
from agent_opd.experiment import State, Tools
from agent_opd.settings import Settings as SharedSettings
from common import Credits, Episode, Score


@dataclass(frozen=True)
class Settings(SharedSettings):
    """Train an agent with PPO and a critic."""

    gamma: float = 0.9  # the discount per turn
    gae_lambda: float = 0.8  # 0 trusts the critic after one turn, and 1 waits for the real rewards
    critic_steps: int = 30  # per update; with 0, every value stays at 0
    critic_rate: float = 0.01  # the critic's learning rate

    LAPTOP_BY_ENV = {"workshop": {"gamma": 0.7, "gae_lambda": 0.4}}  # tuned for the tiny model

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_within(0, 1, "gamma", "gae_lambda", "critic_rate")
        self.require_within(0, math.inf, "critic_steps")

    def refuse_unused_flags(self) -> None:
        super().refuse_unused_flags()
        if self.critic_steps == 0:
            self.require_defaults("with --critic-steps 0", "critic_rate")

    @property
    def needs_groups(self) -> bool:  # If not, --group-size 1 is allowed.
        return False


def gae(rewards: list[float], values: list[float], gamma: float, gae_lambda: float) -> list[float]:
    """Return the advantage of each turn of one episode. values[t] is predicted before turn t."""
    advantages = []
    next_value = 0.0  # After the last turn, no reward is to come.
    next_advantage = 0.0
    for reward, value in zip(reversed(rewards), reversed(values), strict=True):
        surprise = reward + gamma * next_value - value  # equation 12
        advantage = surprise + gamma * gae_lambda * next_advantage  # equation 11
        advantages.append(advantage)
        next_value = value
        next_advantage = advantage
    return advantages[::-1]


def new_critic(hidden_size: int) -> torch.nn.Module:
    """Return a critic that predicts 0 everywhere."""
    critic = torch.nn.Linear(hidden_size, 1)
    torch.nn.init.zeros_(critic.weight)
    torch.nn.init.zeros_(critic.bias)
    return critic


def fit_critic(state: State, hidden: Tensor, targets: Tensor, steps: int) -> None:
    """Move the critic's values of the [T, H] hidden states towards the [T] targets."""
    for _ in range(steps):
        values = state["critic"](hidden).squeeze(-1)  # [T]
        loss = (values - targets).square().mean()
        loss.backward()
        state["optimizer"].step()
        state["optimizer"].zero_grad()


def credit(
    batch: list[Episode], score: Score, settings: Settings, state: State, tools: Tools
) -> tuple[Credits, State]:
    """Give each of the batch's T turns its GAE, and only then fit the critic to the batch."""
    turns = common.turns_of(batch)
    hidden = tools.hidden_states(turns)  # [T, H]
    values = state["critic"](hidden).squeeze(-1).detach()  # [T]
    value_of = dict(zip(turns, values.tolist(), strict=True))

    advantages = []
    for episode in batch:
        rewards = []
        for turn in episode.turns:
            penalty = 0.0 if turn.valid else settings.invalid_penalty
            rewards.append(turn.outcome.reward - penalty)
        episode_values = [value_of[turn] for turn in episode.turns]
        advantages += gae(rewards, episode_values, settings.gamma, settings.gae_lambda)

    targets = values + torch.tensor(advantages)  # [T]
    fit_critic(state, hidden, targets, settings.critic_steps)

    one_group = [0] * len(turns)
    standardised = common.normalise(advantages, one_group, settings.divide_by_std)
    credits = {}
    for turn, advantage in zip(turns, standardised.tolist(), strict=True):
        credits[turn] = common.uniform_credit(turn, advantage)
        credits[turn].diagnostics["value"] = value_of[turn]
    return credits, state


def main(settings: Settings) -> None:
    """Train. `run` loads the model and the tasks, and it checks, logs, evaluates and saves."""
    run = experiment.Run(settings, __file__)
    policy = run.policy
    state = run.state  # whatever credit() carries from one update to the next
    # On a resume, the loop begins by loading the checkpoint's values into these two.
    state["critic"] = new_critic(run.tools.hidden_size)
    state["optimizer"] = torch.optim.Adam(state["critic"].parameters(), lr=settings.critic_rate)
    for update in run.remaining_updates():
        policy.warm_up(update)  # This sets the learning rate.
        batch = common.roll_out(policy, run.env, run.tasks(update), settings)
        run.lap("rollout")
        credits, state = credit(batch, policy.score, settings, state, run.tools)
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
