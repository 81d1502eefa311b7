"""Everything around a script's training loop: set-up, tasks, checks, logs, evaluation and saving.

Nothing here changes what a method learns from its batch. A script calls a Run in this order:

    run = Run(settings, __file__)             load the environment, the tasks and the model
    for update in run.remaining_updates():
        run.tasks(update)                     the tasks to play
        run.check(batch, credits, state)      stop before a faulty batch is trained on
        run.log_loss(metrics)                 after each micro-batch
        run.log_step(metrics)                 after each optimiser step
        run.log_update(batch, credits)        print the update's row
        run.evaluate_and_save(state)          do each of the two when it is due
    run.finish()                              save the model, and print the results

The details are in agent_opd/run/. With several GPUs, every process makes all of these calls, and
only the first prints and writes. With one, parallel.gather(value) is simply [value].
"""

import math
import random
import signal
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NoReturn
from weakref import WeakSet

import torch
from torch import Tensor
from tqdm import tqdm

import common
from agent_opd import console, parallel
from agent_opd.command_line import parse_settings
from agent_opd.errors import InputError
from agent_opd.run import (
    credit_checks,
    next_steps,
    progress,
    readability,
    rule_state,
    run_checks,
    self_check,
    set_up,
    signals,
    summaries,
    tracking,
    trained_settings,
)
from agent_opd.run.credit_tools import Tools
from agent_opd.run.episode_log import episode_record
from agent_opd.run.exit_status import input_errors_exit
from agent_opd.run.folder import RunFolder, unlock
from agent_opd.run.metrics import (
    UpdateLog,
    batch_metrics,
    evaluation_metrics,
    evaluation_record,
    note_diagnostics,
)
from agent_opd.run.self_check import rounding_noise
from agent_opd.run.task_order import evaluation_subset, training_tasks
from agent_opd.run.unused_flags import refuse_foreign_loop
from agent_opd.settings import AnySettings, Settings
from agent_opd.user_files import is_tiny, user_path
from common import Credits, Episode, Metrics, MicroBatch, Policy
from envs import Env, Task

__all__ = [  # A script may import these from here.
    "GRAD_RATIO",
    "Run",
    "State",
    "Tools",
    "evaluation_subset",
    "launch",
    "note_diagnostics",
    "play_once",
    "reseed",
    "training_tasks",
]

State = dict[str, Any]  # what a method carries from one update to the next; checkpoints hold it
GRAD_RATIO = {  # for `watched`
    "distill/grad_ratio": "distillation's gradient over GRPO's on a few turns; a dash if they tied"
}

_LOGGED_GROUPS = 4  # how many groups go into episodes.jsonl, except in the first and last updates
_LARGE_MODEL = 100_000_000  # parameters


def launch(main: Callable[[AnySettings], None], settings_class: type[AnySettings]) -> None:
    """Run a script from the command line. Bad input ends in one message and exit status 2."""
    with input_errors_exit():
        settings = parse_settings(settings_class)
        if not settings.resume:
            refuse_foreign_loop(main)
            if settings.updates == 0:  # It only evaluates a model, so play as that was trained.
                settings = trained_settings.parse(settings_class, sys.argv[1:])

        # With --requeue, a scheduler may repeat the command of a run that has already finished.
        folder = RunFolder(user_path(settings.out))
        script = Path(main.__code__.co_filename)
        if settings.requeue and settings.resume and folder.is_done(settings, script):
            console.say(f"{settings.out} is finished.")
        else:
            reseed(settings, "launch")
            main(settings)
    parallel.stop()


def reseed(settings: Settings, purpose: str) -> None:
    """Seed the global generators for one purpose, such as "update 3". So an evaluation does not
    disturb training, and a checkpoint need not hold any RNG state."""
    seed = random.Random(f"{settings.seed} {purpose}").getrandbits(63)
    parallel.seed(seed)


def play_once(policy: Policy, env: Env, tasks: list[Task], settings: Settings) -> list[Episode]:
    """Play each task exactly once, as an evaluation does."""
    episodes = [Episode(task, group) for group, task in enumerate(tasks)]
    if settings.skill_prompt == "always":
        for episode in episodes:
            episode.skills = env.skills(episode.task)
    temperature = settings.eval_temperature
    play_episodes = partial(common.play, policy, env, temperature=temperature, settings=settings)
    return parallel.spread(play_episodes, episodes)


class Run:
    """One training run, new or resumed. `script` is the path of the script's file. `watched` maps
    the metrics that show whether the method acts to their meanings, and the run prints them."""

    def __init__(
        self, settings: Settings, script: str, watched: dict[str, str] | None = None
    ) -> None:
        self._started = time.perf_counter()
        loaded = set_up.load(settings, Path(script))

        self.settings: Settings = loaded.tools.settings
        self.folder = loaded.folder
        self.env = loaded.tools.env
        self.policy = loaded.tools.policy
        self.tools = loaded.tools
        self.state = rule_state.without_objects(loaded.state)  # main() makes its modules itself.
        self._train_tasks = loaded.train_tasks
        self._eval_tasks = loaded.eval_tasks
        self._update = loaded.update  # the number of the current update, or 0 before the first

        self._watched = watched or {}
        self._history: list[Metrics] = []  # one entry per update since this command began
        self._said: set[str] = set()
        self._stop_signals: set[int] = set()  # those that have arrived, such as Ctrl-C's
        self._script = Path(script)
        self._has_checked_policy = False
        self._stored_state = loaded.state
        self._has_checked_hints = False
        self._tracker = tracking.start(settings, self.folder.path, self._update)
        reseed(settings, "set-up")  # This covers whatever a script draws before its loop.

    # Beginning an update.

    def remaining_updates(self) -> Iterator[int]:
        """Yield the updates' numbers, from 1 or from where the run was stopped."""
        rule_state.restore(self.state, self._stored_state)
        self._stored_state = {}
        self._last_saveable_state = rule_state.snapshot(self.state)
        self._made_by_main = rule_state.object_types(self.state)

        if self._update == 0:  # Evaluate the starting model.
            self._record({"update": 0, **self._evaluate()})

        updates = self.settings.updates
        hide_bar = parallel.rank() > 0 or not sys.stderr.isatty()
        bar = tqdm(total=updates, initial=self._update, leave=False, disable=hide_bar)
        with bar, signals.stop_requests() as stop_signals:
            self._stop_signals = stop_signals
            while self._update < updates:
                self._update += 1
                reseed(self.settings, f"update {self._update}")
                self._older_copies = WeakSet(self.policy.frozen_copies)
                self._log = UpdateLog()
                yield self._update
                bar.update()

    def tasks(self, update: int) -> list[Task]:
        return training_tasks(self._train_tasks, update, self.settings)

    def check(self, batch: list[Episode], credits: Credits, state: State) -> None:
        """Stop the run if it must not train on this batch."""
        # A signal to the whole job may have killed the environment's processes, and so spoilt the
        # episodes. Ctrl-C is the exception: it lets the update finish.
        was_terminated = bool(self._stop_signals - {signal.SIGINT})
        if any(parallel.gather(was_terminated)):
            self._update -= 1
            self.folder.save_checkpoint(self.policy, self._update, self._last_saveable_state)
            self._stop_early()

        credit_checks.check_result(batch, credits)
        rule_state.check_resumable(state, self._made_by_main, self.policy)
        self.lap("credit")

        if not self._has_checked_policy:  # A resumed run checks again: it may have changed machine.
            gap = self_check.check_policy(self.policy, batch)
            console.say(f"Self-check passed: sampling and training agree to {gap:.1g} per token.")
            self._has_checked_policy = True
            self._log.discard_lap()  # The run's end is predicted from the time of this update.

    def _check_hints(self, batch: list[Episode]) -> None:
        """Refuse a user's new run whose hint a tiny model cannot read. Other runs get a warning."""
        settings = self.settings
        if not is_tiny(settings.model):
            return
        hints = list(self.policy.chat.hints)
        if getattr(settings, "teacher_model", ""):
            hints += self.tools.teacher.chat.hints
        hints = [hint for of_process in parallel.gather(hints) for hint in of_process]
        self._has_checked_hints = bool(hints)  # A rule may have nothing to say until later.
        words = readability.unknown_words(self.policy.chat, hints, batch)
        if not words:
            return

        complaint = readability.complaint(words)
        cure = readability.cure(self._script, settings)
        is_new = self._update == 1 and not settings.resume
        if not is_new or settings.allow_unreadable_hints or readability.is_ours(self._script):
            console.say(f"Warning: {complaint} {cure}")
            return

        if self._tracker:
            self._tracker.finish()
        set_up.undo_start(self.folder)
        # This is one line, because `lab compare` shows the last line of a run that fails.
        raise InputError(
            f"{complaint} {cure} To train on noise as a control, add --allow-unreadable-hints."
        )

    def rounding_noise(self, batch: list[Episode]) -> float:
        """Return the divergence that rounding alone can give a turn. Ask before the first step."""
        return rounding_noise(self.policy, batch)

    # Logging.

    def lap(self, name: str) -> None:
        """Add the seconds since the last lap to the metric time/<name>."""
        self._log.lap(name)

    def log_loss(self, metrics: Metrics) -> None:
        """Log a micro-batch's metrics. They add up within a step, and the steps are averaged."""
        self._log.add(metrics)

    def log_step(self, metrics: Metrics) -> None:
        """Count an optimiser step, and log its metrics."""
        self._log.steps += 1
        if parallel.rank() == 0:  # All processes have the same metrics, which must count once.
            self._log.add(metrics)

    def compare_gradients(self, grpo_loss: Tensor, extra_loss: Tensor, micro: MicroBatch) -> None:
        """On one micro-batch per update, log the size of the extra loss's gradient and GRPO's."""
        if not micro.probe:
            return
        weights = self.policy.weights
        if self.policy.model.num_parameters() > _LARGE_MODEL:
            # With only the last eighth of the weights, the two backward passes can end early.
            count = math.ceil(len(weights) / 8)
            weights = weights[-count:]
        grpo_norm = _gradient_norm(weights, grpo_loss)
        extra_norm = _gradient_norm(weights, extra_loss)

        sizes = {"distill/grad_norm": extra_norm, "distill/grpo_grad_norm": grpo_norm}
        if grpo_norm != 0:  # It is 0 if all of the micro-batch's groups tie.
            sizes["distill/grad_ratio"] = extra_norm / grpo_norm
        self._log.gradient_sizes = sizes

    def log_update(self, batch: list[Episode], credits: Credits) -> None:
        """Print the update's row and any warnings, and at intervals write down its episodes."""
        self.lap("train")
        if not self._has_checked_hints:  # By now, extra_loss() too has told its teacher.
            self._check_hints(batch)
        settings = self.settings
        batch = self.tools.without_added(batch)  # The logs describe what this update played.
        metrics: Metrics = {"update": self._update}
        metrics.update(batch_metrics(batch, credits, self.policy))
        metrics.update(self._log.totals())
        metrics["train/learning_rate"] = self.policy.optimizer.param_groups[0]["lr"]
        metrics["time/update"] = self._log.seconds()
        self._history.append(metrics)

        is_first = len(self._history) == 1
        if is_first:
            self._begin_table(metrics)
        if is_first or progress.has_row(self._update, settings.updates):
            console.say(progress.row(metrics, self._watched))
        for warning in run_checks.update_warnings(self._history, settings):
            self.say_once(warning)

        if self._update in (1, settings.updates):
            self._write_episodes(batch, credits)
        elif self._is_due(settings.eval_every):
            first_groups = [episode for episode in batch if episode.group < _LOGGED_GROUPS]
            self._write_episodes(first_groups, credits)

    def _begin_table(self, metrics: Metrics) -> None:
        """Say when the run will end, now that one update has been timed, and head the table."""
        settings = self.settings
        if self._update < settings.updates:
            whole_history = [*self.folder.read("metrics.jsonl"), metrics]
            console.say(progress.end_line(whole_history, settings.updates, settings.eval_every))
        if not settings.resume and not settings.requeue:
            console.say(f"\n{progress.legend(self._watched, settings.updates)}")
        console.say(f"\n{progress.heading(metrics, self._watched)}")

    def say_once(self, message: str) -> None:
        """Print the message, unless it is empty or has been printed before."""
        if message and message not in self._said:
            self._said.add(message)
            console.say(message)

    def _write_episodes(self, episodes: list[Episode], credits: Credits) -> None:
        records = [episode_record(self._update, episode, credits) for episode in episodes]
        self.folder.append("episodes.jsonl", records)

    def _record(self, metrics: Metrics) -> None:
        """Write a line of metrics.jsonl. JSON has no NaN or infinity, so those are left out."""
        finite = {name: value for name, value in metrics.items() if math.isfinite(value)}
        self.folder.append("metrics.jsonl", [finite])
        if self._tracker:
            self._tracker.log(finite, step=self._update)

    # Ending an update, and ending the run.

    def evaluate_and_save(self, state: State) -> None:
        """Evaluate and save a checkpoint, each if it is due. After Ctrl-C, save and stop."""
        settings = self.settings
        rule_state.check_resumable(state, self._made_by_main, self.policy)
        self._last_saveable_state = rule_state.snapshot(state)
        credit_checks.check_copies(self.policy, self._older_copies, state)

        metrics = self._history[-1]
        metrics.update(self._log.times)  # The script may have called lap() since log_update().
        if self._is_due(settings.eval_every):
            metrics.update(self._evaluate())
        # If one process ran out of memory and halved its rollout batch, the others follow it.
        self.policy.rollout_batch = min(parallel.gather(self.policy.rollout_batch))
        metrics["train/rollout_batch"] = self.policy.rollout_batch
        self._record(metrics)

        must_stop = any(parallel.gather(bool(self._stop_signals)))
        if must_stop or self._is_due(settings.save_every):
            self.folder.save_checkpoint(self.policy, self._update, state)
        if must_stop and self._update < settings.updates:
            self._stop_early()

    def finish(self) -> None:
        """Save the model, and print the results."""
        # A run that was resumed with no updates left may lack an evaluation of its last one.
        evaluations = self.folder.read("evaluations.jsonl")
        lacks_evaluation = bool(evaluations) and evaluations[-1]["update"] != self._update
        if parallel.gather(lacks_evaluation)[0]:  # Only the first process is sure of the file.
            self._evaluate()
        self._close()

        if parallel.rank() == 0:
            self._sum_up()

    def _sum_up(self) -> None:
        # The author of a new rule needs to see its credit at once. For ours, the report shows it.
        show_credit = not readability.is_ours(self._script)
        console.say(f"\n{summaries.closing_text(self.folder, self._watched, show_credit)}\n")

        # With --requeue, the run is a job of a scheduler or of `lab compare`, and needs no advice.
        gives_advice = self._update > 0 and not self.settings.requeue
        if gives_advice:
            console.say(f"{next_steps.against_grpo(self.folder, self.settings, self._script)}\n")
        seconds = time.perf_counter() - self._started
        console.say(f"Took {seconds:.0f} s. The results are in {self.folder.path}")
        if gives_advice:
            console.say(next_steps.next_command(self.folder, self.settings))

    def _is_due(self, every: int) -> bool:
        """Say whether this update is the last, or a multiple of `every`."""
        if self._update == self.settings.updates:
            return True
        return every > 0 and self._update % every == 0

    def _evaluate(self) -> Metrics:
        """Play the held-out tasks, then write down and print the result."""
        started = time.perf_counter()
        reseed(self.settings, "evaluation")
        episodes = play_once(self.policy, self.env, self._eval_tasks, self.settings)

        record = evaluation_record(self._update, episodes, self.settings)
        self.folder.append("evaluations.jsonl", [record])
        if progress.prints_evaluation(self._update, self.settings):
            updates = console.counted(self._update, "update")
            console.say(f"evaluation after {updates}: {console.success_line(record)}")

        metrics = evaluation_metrics(episodes, record)
        self.say_once(run_checks.format_warning(metrics["eval/valid_share"], self.settings))
        metrics["time/eval"] = time.perf_counter() - started
        return metrics

    def _stop_early(self) -> NoReturn:
        self._close()
        raise KeyboardInterrupt

    def _close(self) -> None:
        if self._update > 0:
            self.folder.save_model(self.policy, self._update)
        if self._tracker:
            self._tracker.finish()
        unlock()


def _gradient_norm(weights: list[Tensor], loss: Tensor) -> float:
    """Return the norm of the loss's gradient, and leave each weight's .grad as it is."""
    gradients = torch.autograd.grad(loss, weights, retain_graph=True, allow_unused=True)
    present = [gradient for gradient in gradients if gradient is not None]
    return torch.nn.utils.get_total_norm(present).item()
