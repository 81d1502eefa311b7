"""GRPO with a replay buffer: keep each task's shortest win, and train on it again.

After Oh et al., "Self-Imitation Learning", arXiv 1806.05635.

GRPO uses a win once and throws it away, although on a hard task the next one may be long in coming.
Here some of the stored wins join every batch, with a fixed positive advantage. They are the agent's
own, so it needs no teacher and no reference path.

    python -m recipes.replay --env workshop

Departures from the paper, which is on control and Atari games:
1. The buffer holds one episode per task: the win with the fewest turns. The paper keeps them all.
2. A replayed turn has a fixed advantage. The paper's is the return minus a critic's value, if that
   is positive.
3. Wins are drawn uniformly, and not by their advantage.
4. They go through GRPO's clipped loss with the fresh episodes, as if just sampled.
The departures listed in grpo.py hold here too.
"""

import math
import random
from dataclasses import dataclass

import common
from agent_opd import experiment
from agent_opd.experiment import State, Tools
from agent_opd.settings import Settings as SharedSettings
from common import Credits, Episode, Score


@dataclass(frozen=True)
class Settings(SharedSettings):
    """Train an agent with GRPO, and replay its shortest wins."""

    replays: int = 32  # the most stored wins that join a batch; 0 is plain GRPO
    replay_advantage: float = 1.0  # of every replayed turn

    LAPTOP_BY_ENV = {"workshop": {"replays": 64}}  # tuned for the tiny model

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_within(0, math.inf, "replays", "replay_advantage")

    def refuse_unused_flags(self) -> None:
        super().refuse_unused_flags()
        if self.replays == 0:
            self.require_defaults("with --replays 0", "replay_advantage")


def keep_shortest_wins(wins: dict[str, Episode], batch: list[Episode]) -> None:
    """Update `wins`, which maps a task's id to its shortest win so far."""
    for episode in batch:
        if not episode.won:
            continue
        best = wins.get(episode.task.id)
        if best is None or len(episode.turns) < len(best.turns):
            wins[episode.task.id] = episode


def credit(
    batch: list[Episode], score: Score, settings: Settings, state: State, tools: Tools
) -> tuple[Credits, State]:
    """Give the fresh episodes GRPO's advantages, and then add stored wins to the batch."""
    credits = {}
    for turn, advantage in common.group_advantages(batch, settings).items():
        credits[turn] = common.uniform_credit(turn, advantage)
        credits[turn].diagnostics["replayed"] = 0.0

    wins = state.setdefault("wins", {})
    keep_shortest_wins(wins, batch)
    drawn = random.sample(list(wins.values()), min(settings.replays, len(wins)))

    replayed = tools.add_to_batch(batch, drawn)  # These are copies, which the student scores anew.
    for turn in common.turns_of(replayed):
        credits[turn] = common.uniform_credit(turn, settings.replay_advantage)
        credits[turn].diagnostics["replayed"] = 1.0
    return credits, state


def main(settings: Settings) -> None:
    """Train. `run` loads the model and the tasks, and it checks, logs, evaluates and saves."""
    run = experiment.Run(settings, __file__)
    policy = run.policy
    state = run.state  # whatever credit() carries from one update to the next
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
