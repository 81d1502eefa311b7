"""UniOPSD: give each turn a second opinion, from hindsight, and fuse it with GiGPO's.

UniOPSD, arXiv 2609.34810, and its code, Zenghuang-Fu/Uniopsd. That code credits StepOPSD for the
peer teacher, and RLSD for the token weights.

GiGPO gives a turn an *outcome* credit: its return, minus the mean of its *anchor*, the group's
turns that saw the same observation. Where a task has wins and losses, the policy also scores the
lost turns again while it sees a winning *peer*'s actions, and the change in log-probability becomes
a *hindsight* credit on the same scale. The two are averaged: overall by how well they agreed in
earlier batches, and per turn by which looks less noisy. That *fused* credit is added to
the turn's GRPO advantage, and GRPO's loss does the rest: there is no distillation loss.

    python uniopsd.py --env alfworld

Departures from that code:
1. The peer is the win of lowest rollout index. Theirs depends on how rows fell across devices.
2. Statistics use float64, and an anchor's returns differ if their maximum exceeds their minimum.
3. The carried agreement and the update count are in the checkpoint, so fusion survives a resume.
4. The logged agreement and global share are this batch's. Theirs belong to the next.
5. The context is in our own words, and the teacher's prompt is never cut.
6. --context other_task is our control: agreement alone does not prove a useful teacher.
   It teaches the same turns, unless no other task of the batch has a win.
7. Their additive forms, sign test and skill teacher, all off in the released runs, are left out.
8. The laptop preset has its own decay_updates, beta and kappa. In the workshop it also has a
   smaller u, and a frozen teacher.
Those that all scripts share, as in batching and prompts, are listed in grpo.py. You need neither
that file nor the shared settings to follow this one; --help shows their values.

The eleven steps follow in order, and `credit` joins them. Arrays have an entry per turn of a batch.
"""

import math
import re
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, Literal

import numpy as np
from torch import Tensor

import common
from agent_opd import experiment
from agent_opd.experiment import State, note_diagnostics
from agent_opd.settings import Settings as SharedSettings
from common import Credit, Credits, Episode, Score, Turn

EPS = 1e-6


@dataclass(frozen=True)
class Settings(SharedSettings):
    """Train an agent with UniOPSD."""

    gamma: float = 1.0  # γ, the discount
    omega: float = 1.0  # ω, the weight of the outcome credit
    similarity: float | None = None  # observations this much alike share an anchor; None is exact
    divide_by_std: bool = False  # both credits are only centred
    success_threshold: float = 1.0  # the reward from which an episode can be a peer
    peer_max_actions: int = 0  # show only the peer's last so many actions; 0 shows all
    hide_answer: bool = False  # leave the peer's <answer> out
    context: Literal["peer", "other_task"] = "peer"  # whose actions the teacher sees
    # fuse by agreement and precision (corr), by precision alone (invvar), or by rho_frozen
    weights: Literal["corr", "invvar", "frozen", "no_teacher"] = "corr"
    rho_frozen: float = 0.25  # the agreement that `frozen` assumes
    u: float = 0.5  # the smaller, the less agreement it takes to trust hindsight
    beta: float = 0.9  # β, the decay of the running agreement
    kappa: float = 2.33  # κ, standard errors taken off the running agreement
    lambda0: float = 0.5  # λ₀, the strength of token modulation at the start
    decay_updates: int = 100  # D, the updates over which it fades
    eps_w: float = 0.2  # a token's weight stays within 1 ± this

    BY_ENV: ClassVar[dict[str, dict[str, Any]]] = {"searchqa": {"similarity": 0.9}}
    # The run is a tenth as long, and its batches so small that κ would keep fusion mostly off.
    LAPTOP: ClassVar[dict[str, Any]] = {"decay_updates": 10, "beta": 0.7, "kappa": 0.0}
    LAPTOP_BY_ENV = {"workshop": {"teacher_rate": 0.0, "u": 0.1}}

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_within(0, 1, "gamma", "similarity", "rho_frozen", "beta", "lambda0", "eps_w")
        self.require_within(0, math.inf, "omega", "kappa", "peer_max_actions", "success_threshold")
        self.require("u", 0 < self.u <= 1, "above 0 and at most 1")
        self.require("beta", self.beta < 1, "below 1")
        self.require("decay_updates", self.decay_updates > 0, "above 0")
        self.require("divide_by_std", not self.divide_by_std, "off for this method")

    def refuse_unused_flags(self) -> None:
        super().refuse_unused_flags()
        where = f"with --weights {self.weights}"
        if self.weights != "frozen":
            self.require_defaults(where, "rho_frozen")
        if self.weights != "corr":
            self.require_defaults(where, "beta", "kappa")
        if self.weights in ("invvar", "no_teacher"):
            self.require_defaults(where, "u")
        if self.weights == "no_teacher":
            of_the_peer = ("success_threshold", "peer_max_actions", "hide_answer", "context")
            of_its_gaps = ("teacher_rate", "lambda0", "decay_updates", "eps_w")
            self.require_defaults(where, *of_the_peer, *of_its_gaps)
        if self.env in ("workshop", "alfworld", "webshop"):
            self.require_defaults("where replies have no <answer>", "hide_answer")
        if self.tasks_per_update == 1:
            self.require_defaults("with one task per update", "context")


# Step 1. The peer: the group's first win.


def peer_actions(group: list[Episode], settings: Settings) -> list[str]:
    peer = next((e for e in group if e.reward >= settings.success_threshold), None)
    entries = [action_in(turn, settings.hide_answer) for turn in peer.turns] if peer else []
    return [entry for entry in entries if entry][-settings.peer_max_actions :]  # [-0:] is all


def action_in(turn: Turn, hide_answer: bool) -> str:
    if actions := re.findall("<action>(.*?)</action>", turn.reply, re.DOTALL):
        return actions[-1].strip()
    tags = "search" if hide_answer else "search|answer"
    if calls := re.findall(rf"<({tags})>(.*?)</\1>", turn.reply, re.DOTALL):
        tag, content = calls[-1]
        return f"<{tag}>{content.strip()}</{tag}>"
    hidden = hide_answer and turn.action.startswith("<answer>")
    return turn.action if turn.valid and not hidden else ""  # ours: any other form of reply


# Step 2. The hindsight context, for every turn of the group's losses.


def hindsight_context(actions: list[str]) -> str:
    lines = ["[Privileged hindsight]", "Another attempt solved this task with these actions:"]
    return "\n".join(lines + [f"{number}. {action}" for number, action in enumerate(actions, 1)])


def contexts_for(batch: list[Episode], settings: Settings) -> dict[Turn, str]:
    tasks = {episode.group: episode.task for episode in batch}
    peers = {g: peer_actions([e for e in batch if e.group == g], settings) for g in tasks}
    contexts: dict[Turn, str] = {}
    for episode in batch:
        actions = peers[episode.group]
        if actions and settings.context == "other_task":  # the batch's next task with a peer
            order = [g for g in tasks if g > episode.group] + list(tasks)
            actions = next((peers[g] for g in order if peers[g] and tasks[g] != episode.task), [])
        if actions and episode.reward < settings.success_threshold:
            contexts |= dict.fromkeys(episode.turns, hindsight_context(actions))
    return contexts


# Steps 3 to 11. A turn is `taught` if it has a gap, `informative` if its anchor's returns differ,
# or `both`.


def token_gaps(turns: list[Turn], scored: dict[Turn, Tensor]) -> list[Tensor]:
    """Step 3: the teacher's log-probabilities minus the student's. They are exactly 0 without a
    context, where rounding would look like teaching."""
    return [scored.get(turn, turn.logprobs).double() - turn.logprobs for turn in turns]


def outcome_credit(
    batch: list[Episode], anchors: list[int], settings: Settings
) -> tuple[np.ndarray, np.ndarray]:
    """Steps 4 and 5: GiGPO's credit within the anchor, only centred, and the variance of the
    anchor's returns, which is exactly 0 where they tie."""
    returns = common.turn_returns(batch, settings.gamma, settings.invalid_penalty)
    centred = common.normalise(returns, anchors, divide=False)
    variance = np.bincount(anchors, centred**2) / np.maximum(np.bincount(anchors) - 1, 1)
    return settings.omega * centred, variance[anchors]


def hindsight_scale(outcome: np.ndarray, centred_gap: np.ndarray, taught: np.ndarray) -> float:
    """Step 6: s, which gives the hindsight credit the outcome credit's spread on taught turns."""
    if taught.sum() < 2 or (spread := centred_gap[taught].std(ddof=1)) <= EPS:
        return 0.0
    return float(outcome[taught].std(ddof=1) / (spread + EPS))


def relative_precision(
    variance: np.ndarray, count: np.ndarray | float, has: np.ndarray, both: np.ndarray
) -> np.ndarray:
    """Step 7: count / variance on the turns that have this credit, over its (lower) median, so
    that 1 is usual for either credit. As in the authors' code, a variance of 0 counts as EPS."""
    precision = np.where(has, count / np.maximum(variance, EPS), 0.0)
    typical = np.sort(precision[both if both.any() else has])
    return precision / (max(typical[(len(typical) - 1) // 2], EPS) if len(typical) else 1.0)


def global_share(state: State, settings: Settings) -> tuple[float, float]:
    """Step 8: ρ̂, the agreement of *earlier* batches minus its margin of error, and from it c̄,
    the outcome credit's global share. That is 1 at ρ̂ = 0 (no fusion), and falls as ρ̂ grows. It is
    1/2 at ρ̂ = u, and with u = 0.5 simply 1 - 2ρ̂²."""
    rho_hat = settings.rho_frozen if settings.weights == "frozen" else 0.0
    if settings.weights == "corr" and state.get("rho_bar") is not None:
        effective_count = max(state["n_prev"], 1) / (1 - settings.beta)
        rho_hat = max(0.0, state["rho_bar"] - settings.kappa / math.sqrt(effective_count))
    u = settings.u
    q = min(rho_hat**2, u * (1 - EPS))
    return rho_hat, u * (u - q) / (u**2 - 2 * u * q + q)


def turn_shares(
    outcome_precision: np.ndarray, hindsight_precision: np.ndarray, c_bar: float, settings: Settings
) -> np.ndarray:
    """Step 9: c, the outcome credit's share of each turn. A precision of 0 marks a credit that
    the turn lacks."""
    if settings.weights == "invvar":  # precisions alone, with no global share
        total = outcome_precision + hindsight_precision
        return np.where(total > 0, outcome_precision / np.maximum(total, EPS), 1.0)
    if c_bar >= 1 - EPS:
        return np.ones(len(outcome_precision))
    outcome = c_bar / (1 - c_bar) * outcome_precision
    shared = outcome / np.maximum(outcome + hindsight_precision, EPS)
    lacks = [hindsight_precision == 0, outcome_precision == 0]
    return np.select(lacks, [1.0, c_bar], default=shared)


def modulate(fused: float, gap: Tensor, strength: float, radius: float) -> Tensor:
    """Step 10: a little more of the fused credit to the tokens whose gap points the same way."""
    weights = (float(np.sign(fused)) * gap).exp().clamp(1 - radius, 1 + radius)
    return fused * (1 - strength + strength * weights)


def next_state(state: State, outcome: np.ndarray, hindsight: np.ndarray, beta: float) -> State:
    """Step 11: fold in ρ, the credits' correlation on the turns that have both."""
    if len(outcome) < 2 or np.ptp(outcome) == 0 or np.ptp(hindsight) == 0:
        return state | {"rho": None}
    rho = float(np.corrcoef(outcome, hindsight)[0, 1])
    before = state.get("rho_bar")
    rho_bar = rho if before is None else beta * before + (1 - beta) * rho
    return state | {"rho": rho, "rho_bar": rho_bar, "n_prev": len(outcome)}


def credit(
    batch: list[Episode], score: Score, settings: Settings, state: State
) -> tuple[Credits, State]:
    """Once per update: the eleven steps. `state` holds the update count and the agreement."""
    turns, update = common.turns_of(batch), state.get("update", 0) + 1
    # 1-3. Peers, contexts, and the teacher's pass.
    contexts = {} if settings.weights == "no_teacher" else contexts_for(batch, settings)
    scored = dict(zip(contexts, score(list(contexts), list(contexts.values())), strict=True))
    gaps = token_gaps(turns, scored)
    # 4-5. The outcome credit, and which turns have which credit.
    anchors = common.anchors(batch, settings.similarity)
    outcome, return_variance = outcome_credit(batch, anchors, settings)
    taught, informative = np.array([bool(gap.any()) for gap in gaps]), return_variance > 0
    both = taught & informative
    # 6. Hindsight credit: the mean gap, centred in the same anchors and scaled to match.
    # Untaught turns count as 0 in that mean, so a negative gap can give a positive credit.
    mean_gap = np.array([gap.mean().item() for gap in gaps])
    centred_gap = common.normalise(mean_gap, anchors, divide=False)
    scale = hindsight_scale(outcome, centred_gap, taught)
    hindsight = scale * centred_gap
    # 7. Precisions: of a mean over the anchor's returns, and of a mean over the reply's tokens.
    anchor_size = np.bincount(anchors)[anchors]
    variance_of_mean = np.array([gap.var(correction=0).item() / len(gap) for gap in gaps])
    outcome_precision = relative_precision(return_variance, anchor_size, informative, both)
    hindsight_precision = relative_precision(scale**2 * variance_of_mean, 1.0, taught, both)
    # 8-9. Fusion.
    rho_hat, c_bar = global_share(state, settings)
    share = turn_shares(outcome_precision, hindsight_precision, c_bar, settings)
    fused = share * outcome + (1 - share) * hindsight
    # 10. Each token gets its turn's GRPO advantage, plus its part of the turn's fused credit.
    strength = settings.lambda0 * max(1 - update / settings.decay_updates, 0)  # it fades out
    advantages, credits = common.group_advantages(batch, settings), {}
    for turn, value, gap in zip(turns, fused.tolist(), gaps, strict=True):
        per_token = advantages[turn] + modulate(value, gap, strength, settings.eps_w)
        credits[turn] = Credit(per_token.float(), importance=abs(value))
    # 11. Only now may this batch's agreement enter the state.
    state = next_state(state, outcome[both], hindsight[both], settings.beta) | {"update": update}

    # The method ends here. The rest is for the logs, where None or NaN means "does not exist".
    for turn, logprobs in scored.items():
        credits[turn].privileged, credits[turn].teacher_logprobs = contexts[turn], logprobs
    note = partial(note_diagnostics, credits)
    note(outcome=outcome, hindsight=hindsight, outcome_share=share, fused=fused)
    note(disagreement=np.where(both, np.sign(outcome) != np.sign(hindsight), np.nan))
    note(rescued=(outcome == 0) & (fused != 0), fusion_on=(share < 1).any())
    note(has_context=[turn in contexts for turn in turns], gap=np.where(taught, mean_gap, np.nan))
    note(centred_gap=centred_gap, taught=taught, informative=informative, both=both)
    note(z_outcome=outcome_precision, z_hindsight=hindsight_precision)
    note(anchor_size=anchor_size, alone=anchor_size == 1, scale=scale, **{"lambda": strength})
    note(rho=state["rho"], rho_bar=state.get("rho_bar"))
    note(gap_spread=mean_gap[taught].std() if taught.any() else None)
    if settings.weights != "invvar":
        note(rho_hat=rho_hat, c_bar=c_bar)
    return credits, state


def main(settings: Settings) -> None:
    watched = {"credit/taught": "share of turns with a teacher", "credit/fusion_on": "1 if fused"}
    run = experiment.Run(settings, __file__, watched)
    policy, state = run.policy, run.state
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
                loss.backward()
                run.log_loss(metrics)
            run.log_step(policy.step())
        run.log_update(batch, credits)
        run.evaluate_and_save(state)
    run.finish()


if __name__ == "__main__":
    experiment.launch(main, Settings)
