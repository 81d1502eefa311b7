"""All that surrounds a script's training loop: set-up, tasks, evaluation, logging and saving."""

import copy
import hashlib
import math
import random
import signal
import statistics
import sys
import time
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

import common
from agent_opd import (
    console,
    credit_rule,
    estimate,
    loading,
    parallel,
    passes,
    signals,
    text,
    tracking,
)
from agent_opd.env_loading import make_env
from agent_opd.metrics import batch_metrics, note_diagnostics  # noqa: F401
from agent_opd.runfolder import RunFolder, episode_record, weights_fingerprint
from agent_opd.settings import AnySettings, Settings, parse_settings, read_config, replaced_defaults
from agent_opd.tasks import chosen_tasks, evaluation_subset, training_tasks
from agent_opd.tools import Tools
from agent_opd.worlds import InputError
from common import Credits, Episode, Metrics, MicroBatch, Policy
from envs import Env, Task

State = dict[str, Any]  # what a method carries from one update to the next; it must fit in JSON
GRAD_RATIO = {"distill/grad_ratio": "the distillation gradient over GRPO's"}
_TIED_UPDATES_BEFORE_WARNING = 3
_LOGGED_GROUPS = 4
_STOPPED = "Stopped. A script continues with --resume --out FOLDER, and a comparison if repeated."
_LIMIT_WARNINGS = {
    "train/shortened_share": "Warning: most prompts were shortened. Raise --max-prompt-tokens.",
    "train/cut_off_share": "Warning: most replies were cut off. Raise --max-new-tokens, or add "
    "--stop-at-action if they run on after their action (see episodes.jsonl).",
}


def launch(main: Callable[[AnySettings], None], settings_class: type[AnySettings]) -> None:
    """Run a script from the command line. Bad input ends in one message and exit status 2."""
    with input_errors_exit():
        main(parse_settings(settings_class))
    parallel.stop()


@contextmanager
def input_errors_exit() -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        with suppress(OSError):
            print(_STOPPED, file=sys.stderr)
        sys.exit(130)
    except Exception as error:
        if not (cause := _users_cause(error)):
            raise
        print(f"error: {cause}", file=sys.stderr)
        sys.exit(2)


def _users_cause(error: Exception) -> str:
    """Empty if the error is a bug, and deserves its traceback."""
    if isinstance(error, InputError):
        return str(error)
    if loading.is_out_of_memory(error):
        return f"out of memory. {estimate.LESS_MEMORY}"
    # A script unpacks what credit() returns before Run.check can see it.
    line = traceback.extract_tb(error.__traceback__)[-1].line or ""
    return credit_rule.RETURN_A_PAIR if "unpack" in str(error) and "= credit(" in line else ""


class Run:
    """One training run. `watched` maps metrics that show the method acting to their meanings."""

    def __init__(
        self, settings: Settings, script: str, watched: dict[str, str] | None = None
    ) -> None:
        self.settings, self._watched, self._started = settings, watched or {}, time.perf_counter()
        method = Path(script).stem
        # The cheap checks come first, and nothing is written until all has loaded.
        device = parallel.start(loading.choose_device(settings.device))
        self.folder = RunFolder.choose(settings, method)
        tracking.check_installed(settings.track)
        processes = f" in each of {parallel.size()} processes" if parallel.size() > 1 else ""
        console.say(
            f"{method}: preset {settings.preset}, model {settings.model}, env {settings.env}, "
            f"data {settings.data}, engine {settings.engine}, device {device}{processes}"
        )
        if settings.model == "tiny" and settings.data != "generated":
            console.say("Note: the tiny model knows only generated tasks. Real ones need --model.")
        if not settings.resume and (note := replaced_defaults(settings)):
            console.say(note)
        fingerprints = {"data": self._load_tasks()}
        if settings.resume:
            self.folder.check_unchanged("data", fingerprints["data"], "the tasks")
        self.policy = self._load_policy(device)
        fingerprints["start"] = weights_fingerprint(self.policy)
        self.tools = Tools(self.env, self.policy, self.settings)
        if getattr(settings, "teacher_model", ""):
            fingerprints["teacher"] = weights_fingerprint(self.tools.teacher)
            if settings.resume and "teacher" in read_config(settings.out):
                self.folder.check_unchanged(
                    "teacher", fingerprints["teacher"], "the teacher's weights"
                )

        self._update, self._tied_updates, self._warned = 0, 0, set[str]()
        self.state: State = {}
        self._stop_signals: set[int] = set()
        if settings.resume:
            self.folder.check_unchanged("start", fingerprints["start"], "the starting weights")
            self._update, self.state = self.folder.load_checkpoint(self.policy)
            self._restore_rollout_batch()
            reached = f"at least {self._update}, which this run has reached"
            settings.require("updates", settings.updates >= self._update, reached)
            console.say(f"Resuming after update {self._update}.")
        self._logged_state = copy.deepcopy(self.state)  # credit() may change its own in place
        parallel.gather(None)  # every process has read the folder before the first writes to it
        self.folder.begin(self.settings, Path(script), fingerprints, self.policy, self._update)
        self._tracker = None
        if settings.track != "none" and not parallel.rank():
            first = self._update + 1 if self._update else 0
            self._tracker = tracking.start(settings, self.folder.path, first)

    def _load_tasks(self) -> str:
        """Returns their fingerprint."""
        settings = self.settings
        self.env = make_env(settings, self.folder.data_name() if settings.resume else "")
        held_out = self.env.tasks(settings.eval_split)
        self._eval_tasks = evaluation_subset(held_out, settings.eval_tasks)
        for first in self.folder.read("evaluations.jsonl")[:1] if settings.resume else ():
            types = {task["type"] for task in first["tasks"]}
            if added := sorted({task.type for task in self._eval_tasks} - types):
                console.say(f"  not evaluated, as when this run began: {', '.join(added)}")
                held_out = [task for task in held_out if task.type in types]
                self._eval_tasks = evaluation_subset(held_out, settings.eval_tasks)
        trains = settings.updates or settings.resume
        self._train_tasks = chosen_tasks(self.env.tasks("train"), settings) if trains else []
        if trains and settings.train_tasks:
            console.say(f"Training on {len(self._train_tasks)} tasks.")
        tasks = [(task.id, task.text, task.digest) for task in self._train_tasks + self._eval_tasks]
        return hashlib.sha256(repr(tasks).encode()).hexdigest()

    def _load_policy(self, device: torch.device) -> Policy:
        config = loading.load_config(self.folder.starting_model(self.settings))
        if not self.settings.resume:  # config.json records the choice, and a resume keeps it
            self.settings = loading.with_dtype(self.settings, config, device)
        elif self.settings.dtype == "auto":
            stored = read_config(self.settings.out)["settings"]
            self.settings = replace(self.settings, dtype=stored["dtype"])
        start = self.folder.starting_model(self.settings)
        bfloat16, rank = loading.uses_bfloat16(start, device), loading.lora_rank(start)
        self._large = estimate.needs(config, start, bfloat16, rank).parameters >= estimate.LARGE
        chat = loading.open_chat(start)
        if not self.settings.resume:
            text.check_prompts_fit(chat, self.env, self._train_tasks + self._eval_tasks, start)
        rows = start.rollout_batch
        if self._large:
            real = estimate.with_real_prompts(start, chat, self.env, self._eval_tasks)
            rows = estimate.fitting_batch(config, real, bfloat16, rank, estimate.free_bytes(device))
            needs = estimate.needs(config, replace(real, rollout_batch=rows), bfloat16, rank)
            console.say("\n".join(estimate.report(needs, device, self.folder.path)))
        policy = Policy(*loading.load_model(start, device), self.settings)
        policy._sampler.limit = rows if rows < start.rollout_batch else None
        return policy

    def _restore_rollout_batch(self) -> None:
        """Samples depend on it, so it is the one that the run had reached, unless a flag says."""
        asked = read_config(self.settings.out)["settings"]["rollout_batch"]
        for logged in self.folder.read("metrics.jsonl") if self._update else ():
            if logged["update"] == self._update and asked == self.settings.rollout_batch:
                self.policy._sampler.limit = logged.get("train/rollout_batch")

    def updates(self) -> Iterator[list[Task]]:
        """`remaining_updates`, with the learning rate set and the tasks drawn."""
        for update in self.remaining_updates():
            self.policy.warm_up(update)
            yield self.tasks(update)

    def tasks(self, update: int) -> list[Task]:
        return training_tasks(self._train_tasks, update, self.settings)

    def remaining_updates(self) -> Iterator[int]:
        """Their numbers, from 1 or from where the run was stopped. Each gets a seed of its own.
        Before update 1, the starting model is evaluated."""
        settings, self._first_update = self.settings, self._update + 1
        if (rows := self.policy._sampler.batch(settings)) < settings.rollout_batch:
            console.say(f"To fit in memory, {rows} episodes play side by side.")
        if self._update == 0:
            self._record({"update": 0} | self._evaluate())
        hidden = True if parallel.rank() else None  # None: hidden unless on a terminal
        bar = tqdm(total=settings.updates, initial=self._update, leave=False, disable=hidden)
        with bar, signals.stop_requests() as self._stop_signals:
            while self._update < settings.updates:
                self._update += 1
                reseed(settings, f"update {self._update}")
                self._sums: Metrics = defaultdict(float)
                self._metrics: Metrics = {"train/steps": 0}
                self._lap_started = self._update_started = time.perf_counter()
                yield self._update
                bar.update()

    def check(self, batch: list[Episode], credits: Credits, state: State) -> None:
        """Stop the run if this batch must not be learnt from: the credit rule has slipped, or a
        signal to the whole job may have ended the worlds' processes, and so lost episodes."""
        if any(parallel.gather(self._stop_signals - {signal.SIGINT})):
            self._update -= 1
            self.folder.save_checkpoint(self.policy, self._update, self._logged_state)
            self._close()
            raise KeyboardInterrupt
        credit_rule.check_result(batch, credits, state)
        self.lap("credit")

    def lap(self, name: str) -> None:
        """Add the seconds since the last lap to time/<name>."""
        now, before = time.perf_counter(), self._metrics.get(f"time/{name}", 0)
        self._metrics[f"time/{name}"], self._lap_started = before + now - self._lap_started, now

    def rounding_noise(self, batch: list[Episode]) -> float:
        """The divergence that rounding alone can give a turn. Ask before the first step."""
        return passes._rounding_noise(self.policy, common.turns_of(batch))

    def say_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            console.say(message)

    def log_loss(self, metrics: Metrics) -> None:
        """A micro-batch's shares. They add up within a step, and are averaged over the steps."""
        for name, value in metrics.items():
            self._sums[name] += value

    def log_step(self, metrics: Metrics) -> None:
        self._metrics["train/steps"] += 1
        if not parallel.rank():  # every process has the same
            self.log_loss(metrics)

    def compare_gradients(self, grpo_loss: Tensor, extra_loss: Tensor, micro: MicroBatch) -> None:
        """On the update's probe, log how hard the extra loss pulls, relative to GRPO's. In a large
        model only the last eighth of the weights is measured, which saves two backward passes."""
        if micro.probe:
            weights = self.policy.weights
            weights = weights[-len(weights) // 8 :] if self._large else weights
            grpo, extra = (_gradient_norm(weights, loss) for loss in (grpo_loss, extra_loss))
            self._metrics |= {"distill/grad_norm": extra, "distill/grpo_grad_norm": grpo}
            if grpo:  # 0 if all of the probe's groups tie
                self._metrics["distill/grad_ratio"] = extra / grpo

    def log(self, batch: list[Episode], credits: Credits, state: State) -> None:
        """`log_update`, and then `evaluate_and_save`."""
        self.log_update(batch, credits)
        self.evaluate_and_save(state)

    def log_update(self, batch: list[Episode], credits: Credits) -> None:
        """Print the update's line, and note its metrics and, at intervals, its episodes."""
        self.lap("train")
        settings, update = self.settings, self._update
        metrics = {"update": update} | batch_metrics(batch, credits, self.policy) | self._metrics
        for sums in parallel.gather(self._sums):
            for name, total in sums.items():
                metrics[name] = metrics.get(name, 0) + total / metrics["train/steps"]
        metrics["train/learning_rate"] = self.policy.optimizer.param_groups[0]["lr"]
        metrics["time/update"] = time.perf_counter() - self._update_started
        console.say(console.update_line(metrics, self._watched))
        self._warn(metrics)
        if update == self._first_update < settings.updates:
            seconds = _seconds_left(settings, [*self.folder.read("metrics.jsonl"), metrics])
            console.say(console.end_line(seconds))
        if update == 1 or self._is_due(settings.eval_every):
            whole = update in (1, settings.updates)
            groups = [episode for episode in batch if whole or episode.group < _LOGGED_GROUPS]
            self.folder.append(
                "episodes.jsonl", [episode_record(update, e, credits) for e in groups]
            )
        self._metrics = metrics

    def _is_due(self, every: int) -> bool:
        return self._update == self.settings.updates or (every > 0 and self._update % every == 0)

    def evaluate_and_save(self, state: State) -> None:
        """Each when it is due. After a signal to stop, it saves and ends the run."""
        settings, update, metrics = self.settings, self._update, self._metrics
        if self._is_due(settings.eval_every):
            metrics |= self._evaluate()
        rows = min(parallel.gather(self.policy._sampler.batch(settings)))
        metrics["train/rollout_batch"] = self.policy._sampler.limit = rows
        self._record(metrics)
        self._logged_state = copy.deepcopy(state)
        stopping = any(parallel.gather(bool(self._stop_signals)))
        if stopping or self._is_due(settings.save_every):
            self.folder.save_checkpoint(self.policy, update, state)
        if stopping and update < settings.updates:
            self._close()
            raise KeyboardInterrupt

    def finish(self) -> None:
        evaluations = self.folder.read("evaluations.jsonl")
        # A run that was resumed only to stop between evaluations lacks its last one.
        if parallel.gather(bool(evaluations) and evaluations[-1]["update"] != self._update)[0]:
            self._evaluate()
        self._close()
        if parallel.rank():
            return
        evaluations = self.folder.read("evaluations.jsonl")
        if self._update:
            # The most telling episode is a taught one, and a long win that its group did not share.
            episode = max(self.folder.read("episodes.jsonl"), key=_interest)
            console.say("\n" + console.credit_table(episode))
        console.say("\n" + console.results(evaluations[0], evaluations[-1]))
        history = self.folder.read("metrics.jsonl")[1:]
        for name, meaning in self._watched.items() if history else ():
            console.say(console.activity_line(name, meaning, history))
        seconds = time.perf_counter() - self._started
        console.say(f"Took {seconds:.0f} s. The results are in {self.folder.path}")

    def _record(self, metrics: Metrics) -> None:
        finite = {name: value for name, value in metrics.items() if math.isfinite(value)}
        self.folder.append("metrics.jsonl", [finite])  # JSON has no NaN
        if self._tracker:
            self._tracker.log(finite, step=self._update)

    def _close(self) -> None:
        if self._update:
            self.folder.save_model(self.policy)
        if self._tracker:
            self._tracker.finish()
        self.folder.unlock()

    def _evaluate(self) -> Metrics:
        settings, started = self.settings, time.perf_counter()
        reseed(settings, "evaluation")
        episodes = play_once(self.policy, self.env, self._eval_tasks, settings)
        evaluation = {
            "update": self._update,
            "split": settings.eval_split,
            "temperature": settings.eval_temperature,
            "tasks": [_result(episode) for episode in episodes],
        }
        self.folder.append("evaluations.jsonl", [evaluation])
        console.say(f"evaluation after {self._update} updates: {console.success_line(evaluation)}")
        metrics = {
            "eval/success": statistics.fmean(episode.won for episode in episodes),
            "eval/episodes": len(episodes),
            "eval/valid_share": statistics.fmean(turn.valid for turn in common.turns_of(episodes)),
        }
        self._warn_of_format(metrics["eval/valid_share"])
        by_type = console.success_by_type(evaluation)
        metrics |= {f"eval/success/{name}": success for name, success in by_type.items()}
        metrics["eval/mean_of_types"] = statistics.fmean(by_type.values())
        if (score := console.mean_score(e.turns[-1].outcome.score for e in episodes)) is not None:
            metrics["eval/score"] = score
        return metrics | {"time/eval": time.perf_counter() - started}

    def _warn_of_format(self, valid_share: float) -> None:
        if "format" not in self._warned and (
            warning := text.format_warning(valid_share, self.settings)
        ):
            self._warned.add("format")
            console.say(warning)

    def _warn(self, metrics: Metrics) -> None:
        self._warn_of_format(metrics["train/valid_share"])
        if skipped := round(metrics["train/skipped_share"] * metrics["train/steps"]):
            console.say(f"Warning: {skipped} optimiser steps skipped for a non-finite gradient.")
        for name, warning in _LIMIT_WARNINGS.items():
            if metrics[name] > 0.5:
                self.say_once(warning)
        tied = metrics["train/tied_share"] == 1 and self.settings.needs_groups
        self._tied_updates = self._tied_updates + 1 if tied else 0
        if self._tied_updates == _TIED_UPDATES_BEFORE_WARNING:
            advice = "Try a stronger --model, more --max-turns or a larger --group-size."
            if metrics["train/success"] > 0.5:
                advice = "The model may have mastered these tasks."
            console.say(
                f"Warning: for {self._tied_updates} updates, every group's episodes have tied in "
                f"reward, which gives GRPO nothing to learn from. {advice}"
            )


def _seconds_left(settings: Settings, history: list[Metrics]) -> float:
    """If updates and evaluations go on taking as long as the latest."""
    latest = {name: value for metrics in history for name, value in metrics.items()}
    coming = range(int(latest["update"]), settings.updates)
    evaluations = 1 + sum(settings.eval_every > 0 and n % settings.eval_every == 0 for n in coming)
    return len(coming) * latest["time/update"] + evaluations * latest.get("time/eval", 0)


def play_once(policy: Policy, env: Env, tasks: list[Task], settings: Settings) -> list[Episode]:
    """An evaluation's episodes: every task exactly once."""
    episodes = [Episode(task, group) for group, task in enumerate(tasks)]
    for episode in episodes if settings.skill_prompt == "always" else ():
        episode.skills = env.skills(episode.task)
    return parallel.spread(
        lambda mine: common.play(policy, env, mine, settings.eval_temperature, settings), episodes
    )


def reseed(settings: Settings, purpose: str) -> None:
    """Fresh seeds, so that evaluating does not disturb training and resuming needs no state."""
    torch.manual_seed(random.Random(f"{settings.seed} {purpose}").getrandbits(63))


def gradient_norm(policy: Policy, loss: Tensor) -> float:
    """Leaves the accumulated gradient as it is."""
    return _gradient_norm(policy.weights, loss)


def _gradient_norm(weights: list[Tensor], loss: Tensor) -> float:
    gradients = torch.autograd.grad(loss, weights, retain_graph=True, allow_unused=True)
    return torch.nn.utils.get_total_norm(x for x in gradients if x is not None).item()


def _result(episode: Episode) -> dict[str, Any]:
    result = {"id": episode.task.id, "type": episode.task.type, "won": episode.won}
    score = episode.turns[-1].outcome.score
    return result if score is None else result | {"score": score}


def _interest(episode: dict[str, Any]) -> tuple[bool, bool, bool, int, int]:
    has_signal = any(abs(turn["advantages"][0]) > 0.1 for turn in episode["turns"])
    has_teacher = any(turn["privileged"] for turn in episode["turns"])
    return has_teacher, episode["won"], has_signal, episode["update"], len(episode["turns"])
