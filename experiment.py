"""All that surrounds a script's training loop: set-up, tasks, evaluation, logging and saving."""

import hashlib
import json
import math
import random
import statistics
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

import common
import console
from common import Credits, Episode, Metrics, MicroBatch, Policy
from env_loading import make_env
from envs import Task
from loading import choose_device, load_model
from runfolder import RunFolder, episode_record, weights_fingerprint
from settings import AnySettings, Settings, parse_settings
from worlds import InputError

State = dict[str, Any]  # what a method carries from one update to the next; it must fit in JSON
GRAD_RATIO = {"distill/grad_ratio": "the distillation gradient over GRPO's"}
_TIED_UPDATES_BEFORE_WARNING = 3
_LOGGED_GROUPS = 4
_LIMIT_WARNINGS = {
    "train/shortened_share": "Warning: most prompts were shortened. Raise --max-prompt-tokens.",
    "train/cut_off_share": "Warning: most replies were cut off. Raise --max-new-tokens.",
}


def launch(main: Callable[[AnySettings], None], settings_class: type[AnySettings]) -> None:
    """Run a script from the command line. Bad input ends in one message and exit status 2."""
    with input_errors_exit():
        main(parse_settings(settings_class))


@contextmanager
def input_errors_exit() -> Iterator[None]:
    try:
        yield
    except InputError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt:
        print("Stopped. A training run continues with --resume --out FOLDER.", file=sys.stderr)
        sys.exit(130)


class Run:
    """One training run. `watched` maps metrics that show the method acting to their meanings."""

    def __init__(
        self, settings: Settings, script: str, watched: dict[str, str] | None = None
    ) -> None:
        self.settings, self._watched, self._started = settings, watched or {}, time.perf_counter()
        method = Path(script).stem
        # The cheap checks come first, and nothing is written until all has loaded.
        self.folder = RunFolder.choose(settings, method)
        device = choose_device(settings.device)
        console.say(
            f"{method}: preset {settings.preset}, model {settings.model}, env {settings.env}, "
            f"data {settings.data}, engine {settings.engine}, device {device}"
        )
        if settings.model == "tiny" and settings.data != "generated":
            console.say("Note: the tiny model knows only generated tasks. Real ones need --model.")
        self.env = make_env(settings)
        self._eval_tasks = evaluation_subset(
            self.env.tasks(settings.eval_split), settings.eval_tasks
        )
        self._train_tasks = self.env.tasks("train") if settings.updates or settings.resume else []
        tasks = [(task.id, task.text, task.digest) for task in self._train_tasks + self._eval_tasks]
        fingerprint = hashlib.sha256(repr(tasks).encode()).hexdigest()
        if settings.resume:
            self.folder.check_unchanged("data", fingerprint, "the tasks")
        self.policy = Policy(*load_model(self.folder.starting_model(settings), device), settings)
        fingerprints = {"data": fingerprint, "start": weights_fingerprint(self.policy)}

        self._update, self._tied_updates, self._warned = 0, 0, set[str]()
        self.state: State = {}
        if settings.resume:
            self.folder.check_unchanged("start", fingerprints["start"], "the starting weights")
            self._update, self.state = self.folder.load_checkpoint(self.policy)
            reached = f"at least {self._update}, which this run has reached"
            settings.require("updates", settings.updates >= self._update, reached)
            self.folder.forget_after(self._update or -1)
            console.say(f"Resuming after update {self._update}.")
        self.folder.write_config(settings, method, fingerprints)
        if changed := self.folder.keep_script(Path(script), self._update):
            console.say(f"Warning: the script has changed since the run began. See {changed}.")
        if not settings.resume:
            self.folder.save_checkpoint(self.policy, 0, {})

    def updates(self) -> Iterator[list[Task]]:
        """Yields each remaining update's tasks."""
        settings = self.settings
        if self._update == 0:
            self.folder.append("metrics.jsonl", [{"update": 0} | self._evaluate()])
        with tqdm(total=settings.updates, initial=self._update, leave=False, disable=None) as bar:
            while self._update < settings.updates:
                self._update += 1
                self._seed(f"update {self._update}")
                self._sums: Metrics = defaultdict(float)
                self._metrics: Metrics = {"train/steps": 0}
                self._lap_started = self._update_started = time.perf_counter()
                yield training_tasks(self._train_tasks, self._update, settings)
                bar.update()

    def check(self, batch: list[Episode], credits: Credits, state: State) -> None:
        """Catch the usual slips in a new credit rule at once, not at the first checkpoint."""
        for turn in common.turns_of(batch):
            credit, tokens = credits.get(turn), len(turn.reply_ids)
            if credit is None or getattr(credit.advantages, "shape", None) != (tokens,):
                raise InputError(
                    "credit() must give every turn a Credit whose advantages are a tensor with one "
                    "value per reply token. common.uniform_credit(turn, advantage) makes one."
                )
            for name, value in credit.diagnostics.items():
                if not hasattr(value, "__float__"):
                    raise InputError(f"credit(): the diagnostic {name} must be a number.")
        try:
            survives = json.loads(json.dumps(state)) == state
        except TypeError:
            survives = False
        if not survives:
            raise InputError(
                "credit(): the state is saved as JSON, so it needs text keys and plain Python "
                "values. Convert tensors and arrays with .tolist(), and use lists, not tuples."
            )

    def lap(self, name: str) -> None:
        """Log the seconds since the last lap as time/<name>."""
        now = time.perf_counter()
        self._metrics[f"time/{name}"], self._lap_started = now - self._lap_started, now

    def add(self, metrics: Metrics) -> None:
        """A micro-batch's shares. They add up within a step, and are averaged over the steps."""
        for name, value in metrics.items():
            self._sums[name] += value

    def add_step(self, metrics: Metrics) -> None:
        self._metrics["train/steps"] += 1
        self.add(metrics)

    def compare_gradients(self, grpo_loss: Tensor, extra_loss: Tensor, micro: MicroBatch) -> None:
        """On the update's probe, log how hard the extra loss pulls, relative to GRPO's."""
        if micro.probe:
            grpo, extra = map(self.policy.gradient_norm, (grpo_loss, extra_loss))
            self._metrics |= {"distill/grad_norm": extra, "distill/grpo_grad_norm": grpo}
            self._metrics["distill/grad_ratio"] = extra / max(grpo, 1e-12)

    def log(self, batch: list[Episode], credits: Credits, state: State) -> None:
        """End an update: print and log it and, when they are due, evaluate and save."""
        settings, update = self.settings, self._update
        metrics = {"update": update} | batch_metrics(batch, credits, self.policy) | self._metrics
        metrics |= {name: total / metrics["train/steps"] for name, total in self._sums.items()}
        metrics["time/update"] = time.perf_counter() - self._update_started
        console.say(console.update_line(metrics, self._watched))
        self._warn(metrics)

        def due(every: int) -> bool:
            return update == settings.updates or (every > 0 and update % every == 0)

        if update == 1 or due(settings.eval_every):
            groups = [episode for episode in batch if episode.group < _LOGGED_GROUPS]
            self.folder.append(
                "episodes.jsonl", [episode_record(update, e, credits) for e in groups]
            )
        if due(settings.eval_every):
            metrics |= self._evaluate()
        finite = {name: value for name, value in metrics.items() if math.isfinite(value)}
        self.folder.append("metrics.jsonl", [finite])  # JSON has no NaN
        if due(settings.save_every):
            self.folder.save_checkpoint(self.policy, update, state)

    def finish(self) -> None:
        evaluations = self.folder.read("evaluations.jsonl")
        if evaluations[-1]["update"] != self._update:  # resumed only to stop between evaluations
            self._evaluate()
            evaluations = self.folder.read("evaluations.jsonl")
        if self._update:
            self.folder.save_model(self.policy)
            # The most telling episode is a taught one, and a long win that its group did not share.
            episode = max(self.folder.read("episodes.jsonl"), key=_interest)
            console.say("\n" + console.credit_table(episode))
        console.say("\n" + console.results(evaluations[0], evaluations[-1]))
        history = self.folder.read("metrics.jsonl")[1:]
        for name, meaning in self._watched.items() if history else ():
            console.say(console.activity_line(name, meaning, history))
        seconds = time.perf_counter() - self._started
        console.say(f"Took {seconds:.0f} s. The results are in {self.folder.path}")

    def _evaluate(self) -> Metrics:
        settings, started = self.settings, time.perf_counter()
        self._seed("evaluation")
        episodes = common.evaluate(self.policy, self.env, self._eval_tasks, settings)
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
        by_type = console.success_by_type(evaluation)
        metrics |= {f"eval/success/{name}": success for name, success in by_type.items()}
        metrics["eval/mean_of_types"] = statistics.fmean(by_type.values())
        if (score := console.mean_score(evaluation)) is not None:
            metrics["eval/score"] = score
        return metrics | {"time/eval": time.perf_counter() - started}

    def _seed(self, purpose: str) -> None:
        """Fresh seeds, so that evaluating does not disturb training and resuming needs no state."""
        torch.manual_seed(random.Random(f"{self.settings.seed} {purpose}").getrandbits(63))

    def _warn(self, metrics: Metrics) -> None:
        if skipped := round(metrics["train/skipped_share"] * metrics["train/steps"]):
            console.say(f"Warning: {skipped} optimiser steps skipped for a non-finite gradient.")
        for name, warning in _LIMIT_WARNINGS.items():
            if metrics[name] > 0.5 and name not in self._warned:
                self._warned.add(name)
                console.say(warning)
        self._tied_updates = self._tied_updates + 1 if metrics["train/tied_share"] == 1 else 0
        if self._tied_updates == _TIED_UPDATES_BEFORE_WARNING:
            advice = "Try a stronger --model, more --max-turns or a larger --group-size."
            if metrics["train/success"] > 0.5:
                advice = "The model may have mastered these tasks."
            console.say(
                f"Warning: for {self._tied_updates} updates, every group's episodes have tied in "
                f"reward, which gives GRPO nothing to learn from. {advice}"
            )


def training_tasks(tasks: list[Task], update: int, settings: Settings) -> list[Task]:
    """Update after update, go through all tasks, in a new order on each pass."""
    first = (update - 1) * settings.tasks_per_update
    places = [divmod(first + i, len(tasks)) for i in range(settings.tasks_per_update)]
    orders = {
        epoch: random.Random(f"{settings.seed} pass {epoch}").sample(tasks, len(tasks))
        for epoch in {epoch for epoch, _ in places}
    }
    return [orders[epoch][index] for epoch, index in places]


def evaluation_subset(tasks: list[Task], size: int) -> list[Task]:
    """`size` tasks (all, if it is 0), drawn evenly from the types and the same for every seed."""
    drawn: Counter[str] = Counter()
    rank = {}
    for task in sorted(tasks, key=lambda task: hashlib.sha256(task.id.encode()).digest()):
        drawn[task.type] += 1
        rank[task] = (drawn[task.type], task.type)
    ranked = sorted(tasks, key=rank.__getitem__)
    return sorted(ranked[: size or None], key=lambda task: task.id)


def _result(episode: Episode) -> dict[str, Any]:
    result = {"id": episode.task.id, "type": episode.task.type, "won": episode.won}
    score = episode.turns[-1].outcome.score
    return result if score is None else result | {"score": score}


def batch_metrics(batch: list[Episode], credits: Credits, policy: Policy) -> Metrics:
    turns = common.turns_of(batch)
    rewards = defaultdict(set)
    for episode in batch:
        rewards[episode.group].add(episode.reward)
    values: dict[str, Sequence[float]] = {
        "train/success": [episode.won for episode in batch],
        "train/reward": [episode.reward for episode in batch],
        "train/turns": [len(episode.turns) for episode in batch],
        "train/tied_share": [len(distinct) == 1 for distinct in rewards.values()],
        "train/valid_share": [turn.valid for turn in turns],
        "train/admissible_share": [
            turn.action in map(str.lower, turn.observation.admissible)
            for turn in turns
            if turn.observation.admissible
        ],
        "train/prompt_tokens": [len(turn.prompt.ids) for turn in turns],
        "train/reply_tokens": [len(turn.reply_ids) for turn in turns],
        "train/shortened_share": [turn.prompt.shortened for turn in turns],
        "train/cut_off_share": [turn.reply_ids[-1] not in policy.chat.end_ids for turn in turns],
    }
    metrics = {name: statistics.fmean(column) for name, column in values.items() if column}
    diagnostics = [credit.diagnostics for credit in credits.values()]
    for name in sorted({name for noted in diagnostics for name in noted}):
        column = [float(noted[name]) for noted in diagnostics if name in noted]
        metrics[f"credit/{name}"] = statistics.fmean(column)
        metrics[f"credit/{name}/median"] = statistics.median(column)
    return metrics


def _interest(episode: dict[str, Any]) -> tuple[bool, bool, bool, int, int]:
    has_signal = any(abs(turn["advantages"][0]) > 0.1 for turn in episode["turns"])
    has_teacher = any(turn["privileged"] for turn in episode["turns"])
    return has_teacher, episode["won"], has_signal, episode["update"], len(episode["turns"])
