"""UniOPSD: give each turn a second opinion, from hindsight, and fuse it with GiGPO's.

UniOPSD, arXiv 2609.34810, and its code, Zenghuang-Fu/Uniopsd. That code credits StepOPSD for the
peer teacher, and RLSD for the token weights.

UniOPSD changes only the advantages, and GRPO's loss does the rest: there is no distillation loss.
On top of its GRPO advantage, each turn gets a weighted mean of two credits.

- The *outcome* credit is GiGPO's. A turn's *anchor* is the set of turns in its group that saw the
  same observation, and the credit is the turn's return minus the mean return of its anchor.
- The *hindsight* credit comes from a teacher. Where a group has wins and losses, the teacher is
  shown the actions of a winning *peer*, and scores the lost episodes' replies again. A reply that
  becomes likelier with that knowledge was probably a good one.

Hindsight gets more weight the better the two credits agreed in earlier batches, and more on turns
where it is unusually precise. The weighted mean is called the *fused* credit.

    python uniopsd.py --env alfworld

These are our departures from the authors' code. Skip the list until you have read this file.
1. The peer is the group's first win. Theirs depends on how the episodes were split among GPUs.
2. Statistics use float64, and an anchor's returns tie only if they are exactly equal.
3. The running agreement and the update count are in the checkpoint, so fusion survives a resume.
4. We log the agreement and the global share that this batch used. They log the next batch's.
5. The teacher's text is in our own words, and its prompt is never cut.
6. --context other_task is our control, since agreement alone does not prove a useful teacher.
   It shows the teacher a win of another task, if the batch has one.
7. Their additive forms, sign test and skill teacher, all off in the released runs, are left out.
8. Outside the paper preset, decay_updates is two thirds of the run, as the paper's 100 of 150 is.
9. The laptop preset has its own beta and kappa. In the workshop, which is our toy game, it also
   has a smaller u, a frozen teacher, and the discount that we tuned for GiGPO.
grpo.py lists the departures that all scripts share. You need not read it to follow this one.

The method's eleven steps follow in order, and credit() then calls them one after another.
Unless a comment says otherwise, each NumPy array has one entry per turn of the batch.
"""

import math
import re
import statistics
from collections import defaultdict
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import numpy as np
import torch
from torch import Tensor

import common
from agent_opd import experiment
from agent_opd.experiment import State, note_diagnostics
from agent_opd.settings import Settings as SharedSettings
from common import Credit, Credits, Episode, Score, Turn

EPS = 1e-6  # It keeps divisions away from 0.


@dataclass(frozen=True)
class Settings(SharedSettings):
    """Train an agent with UniOPSD."""

    # Each setting belongs to a step below, which explains it. So you can skip to step 1. All that
    # you need from here is that, by default, `context` is "peer" and `weights` is "corr".

    success_threshold: float = 1.0  # step 1: an episode with at least this reward counts as a win
    peer_max_actions: int = 0  # step 1: show only this many of the peer's last actions; 0 shows all
    hide_answer: bool = False  # step 1: leave the peer's <answer> out
    context: Literal["peer", "other_task"] = "peer"  # step 2: whose actions the teacher sees
    gamma: float = 1.0  # step 4: γ, the discount in a turn's return
    omega: float = 1.0  # step 4: ω, which scales the outcome credit, and with it the fused credit
    similarity: float | None = None  # step 4: observations this much alike share an anchor
    divide_by_std: bool = False  # this method does not divide rewards by their deviation
    # step 8: corr is the method, which weights the credits by agreement and precision. The rest are
    # controls: by precision alone (invvar), by a fixed agreement (frozen), or without hindsight
    weights: Literal["corr", "invvar", "frozen", "no_teacher"] = "corr"
    rho_frozen: float = 0.25  # step 8: the agreement that --weights frozen assumes
    u: float = 0.5  # step 8: the agreement at which both credits get equal weight
    kappa: float = 2.33  # step 8: κ, how many standard errors are taken off the agreement
    lambda0: float = 0.5  # step 10: λ₀, how much the tokens of one turn may differ at first
    decay_updates: int = 100  # step 10: D, the updates over which that difference fades
    eps_w: float = 0.2  # step 10: a token's weight stays within 1 ± this
    beta: float = 0.9  # step 11: β, the decay of the running mean of the agreement

    # The paper's other defaults, by environment.
    BY_ENV: ClassVar[dict[str, dict[str, Any]]] = {"searchqa": {"similarity": 0.9}}
    # The paper's D is 100 of its 150 updates. Our other presets keep that share of the run.
    SHARE_OF_UPDATES = {"decay_updates": 2 / 3}
    # Our defaults for the tiny model. Its runs are short, and its batches are so small that the
    # paper's κ would leave hindsight almost no weight.
    LAPTOP: ClassVar[dict[str, Any]] = {"beta": 0.7, "kappa": 0.0}
    LAPTOP_BY_ENV = {"workshop": {"teacher_rate": 0.0, "u": 0.1, "gamma": 0.85}}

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


# Step 1. The peer is the group's first win.


def peer_actions(group: list[Episode], settings: Settings) -> list[str]:
    """Return the peer's actions, or none if the group has no win."""
    wins = [episode for episode in group if episode.reward >= settings.success_threshold]
    if not wins:
        return []
    actions = [action_in(turn, settings.hide_answer) for turn in wins[0].turns]
    actions = [action for action in actions if action]
    if settings.peer_max_actions > 0:
        return actions[-settings.peer_max_actions :]
    return actions


def action_in(turn: Turn, hide_answer: bool) -> str:
    """Return the last action in the turn's reply, without the reasoning, or "" if there is none."""
    actions = re.findall("<action>(.*?)</action>", turn.reply, re.DOTALL)
    if actions:
        return actions[-1].strip()

    # In Search-QA, an action is <search>query</search> or <answer>text</answer>.
    tags = "search" if hide_answer else "search|answer"
    calls = re.findall(rf"<({tags})>(.*?)</\1>", turn.reply, re.DOTALL)
    if calls:
        tag, content = calls[-1]
        return f"<{tag}>{content.strip()}</{tag}>"

    # The paper has no other environments. For ours, we take the action that they parsed.
    is_hidden = hide_answer and turn.action.startswith("<answer>")
    if is_hidden or not turn.valid:
        return ""
    return turn.action


# Step 2. The *context* is the privileged text that the teacher reads: a list of the peer's actions.


def hindsight_context(actions: list[str]) -> str:
    lines = ["[Privileged hindsight]", "Another attempt solved this task with these actions:"]
    for number, action in enumerate(actions, start=1):
        lines.append(f"{number}. {action}")
    return "\n".join(lines)


def contexts_for(batch: list[Episode], settings: Settings) -> dict[Turn, str]:
    """Give a context to every turn of a lost episode whose group has a peer."""
    groups = defaultdict(list)
    for episode in batch:
        groups[episode.group].append(episode)
    peers = {group: peer_actions(episodes, settings) for group, episodes in groups.items()}

    contexts = {}
    for episode in batch:
        actions = peers[episode.group]
        if actions and settings.context == "other_task":  # This control is defined further down.
            actions = other_tasks_peer(episode, groups, peers)
        is_lost = episode.reward < settings.success_threshold
        if actions and is_lost:
            context = hindsight_context(actions)
            for turn in episode.turns:
                contexts[turn] = context
    return contexts


# Step 3. A token's *gap* is the teacher's log-probability of it minus the student's.


def token_gaps(turns: list[Turn], teacher_logprobs: dict[Turn, Tensor]) -> list[Tensor]:
    """Return each turn's gaps. They are 0 for a turn that the teacher did not score."""
    gaps = []
    for turn in turns:
        if turn in teacher_logprobs:
            gaps.append(teacher_logprobs[turn].double() - turn.logprobs)
        else:
            gaps.append(torch.zeros(len(turn.logprobs), dtype=torch.float64))
    return gaps


# Steps 4 and 5. The outcome credit, and how much the returns vary in each anchor.


def outcome_credit(
    batch: list[Episode], anchors: list[int], settings: Settings
) -> tuple[np.ndarray, np.ndarray]:
    """Return each turn's outcome credit, and the variance of the returns in its anchor.
    anchors[i] is the number of turn i's anchor."""
    returns = common.turn_returns(batch, settings.gamma, settings.invalid_penalty)
    centred = common.normalise(returns, anchors, divide=False)  # return - the anchor's mean return

    # These three have one entry per anchor.
    sizes = np.bincount(anchors)
    sums_of_squares = np.bincount(anchors, weights=centred**2)
    variances = sums_of_squares / np.maximum(sizes - 1, 1)
    return settings.omega * centred, variances[anchors]  # By default, omega is 1.


# Step 6. The hindsight credit is built like the outcome credit, from a turn's mean gap in place of
# its return. credit() subtracts the anchor's average, and multiplies by the scale found here.


def hindsight_scale(outcome: np.ndarray, centred_gap: np.ndarray, taught: np.ndarray) -> float:
    """Find the scale that gives both credits the same standard deviation. Gaps are in nats, and
    returns are in rewards. `taught` marks the turns that the teacher scored. Over those turns,
    the scale is std(outcome) / std(centred_gap)."""
    if taught.sum() < 2:
        return 0.0
    gap_std = centred_gap[taught].std(ddof=1)
    if gap_std <= EPS:
        return 0.0
    return float(outcome[taught].std(ddof=1) / (gap_std + EPS))


# Step 7. A credit's *precision* says how little noise it has. The mean of `count` numbers that vary
# by `variance` has a precision of count / variance.


def relative_precision(
    variance: np.ndarray, count: np.ndarray | float, has: np.ndarray, both: np.ndarray
) -> np.ndarray:
    """Divide each turn's precision by the median one, so that 1 is typical for either credit.

    `has` marks the turns that have this credit, and the others get a precision of 0.
    `both` marks the turns that have both credits. The median is theirs, if there are any.
    """
    precision = count / np.maximum(variance, EPS)
    precision[~has] = 0.0
    compared = precision[both] if both.any() else precision[has]
    if len(compared) == 0:
        return precision
    median = statistics.median_low(compared)
    return precision / max(median, EPS)


def precision_of_outcome(
    return_variance: np.ndarray, anchors: list[int], both: np.ndarray
) -> np.ndarray:
    """The outcome credit rests on the mean of an anchor's returns. If they tie, the credit is 0,
    and says nothing. So we count such a turn as having no outcome credit."""
    anchor_size = np.bincount(anchors)[anchors]  # For each turn, this is the size of its anchor.
    return relative_precision(return_variance, anchor_size, has=return_variance > 0, both=both)


def precision_of_hindsight(
    gaps: list[Tensor], scale: float, taught: np.ndarray, both: np.ndarray
) -> np.ndarray:
    """The hindsight credit rests on the mean of a reply's gaps, times the scale."""
    token_count = np.array([len(gap) for gap in gaps])
    variance = scale**2 * np.array([gap.var(correction=0).item() for gap in gaps])
    variance = np.maximum(variance, EPS * token_count)  # This caps the precision at 1 / EPS.
    return relative_precision(variance, token_count, has=taught, both=both)


# Step 8. The *agreement* ρ is the correlation between the two credits, on turns that have both.
# It sets the *global share* c̄, which is the outcome credit's weight on a typical turn.


def global_share(state: State, settings: Settings) -> tuple[float, float]:
    """Return a cautious estimate ρ̂ of the agreement in earlier batches, and c̄. `state` is a
    dictionary that lasts from one update to the next."""
    rho_hat = 0.0
    if settings.weights == "corr" and state.get("rho_bar") is not None:
        # From step 11, rho_bar is the running mean of ρ. It spans about 1 / (1 - β) batches, and
        # the last of them had n_prev turns with both credits. A correlation over n turns has a
        # standard error of about 1 / √n.
        turn_count = max(state["n_prev"], 1) / (1 - settings.beta)
        margin = settings.kappa / math.sqrt(turn_count)
        rho_hat = max(0.0, state["rho_bar"] - margin)
    elif settings.weights == "frozen":  # This is a control.
        rho_hat = settings.rho_frozen

    return rho_hat, share_at(rho_hat, settings.u)


def share_at(rho_hat: float, u: float) -> float:
    """Give c̄ by the authors' curve, which you can take as given. It falls as the agreement grows:

    ρ̂    0     u (0.5 by default)    √u or more
    c̄    1     1/2                   almost 0
    """
    rho_squared = min(rho_hat**2, u * (1 - EPS))
    outcome_weight = u * (u - rho_squared)
    hindsight_weight = (1 - u) * rho_squared
    return outcome_weight / (outcome_weight + hindsight_weight)


# Step 9. On each turn, the share moves from c̄ towards the credit that is more precise there.


def turn_shares(
    outcome_precision: np.ndarray, hindsight_precision: np.ndarray, c_bar: float, settings: Settings
) -> np.ndarray:
    """Return the outcome credit's share on each turn. Hindsight gets the rest.

    share = c̄ · outcome_precision / (c̄ · outcome_precision + (1 - c̄) · hindsight_precision)
    """
    if settings.weights == "invvar":  # This control ignores c̄.
        total = outcome_precision + hindsight_precision
        return np.where(total > 0, outcome_precision / np.maximum(total, EPS), 1.0)
    if c_bar >= 1 - EPS:
        return np.ones(len(outcome_precision))

    # The odds c̄ / (1 - c̄) tilt the comparison, so that equal precisions give a share of c̄.
    outcome_weight = c_bar / (1 - c_bar) * outcome_precision
    share = outcome_weight / np.maximum(outcome_weight + hindsight_precision, EPS)
    # Where a turn has no outcome credit, there are no two precisions to compare. It keeps the
    # global share, and so gets (1 - c̄) · hindsight.
    share[outcome_precision == 0] = c_bar
    # Where the teacher did not score the turn, hindsight gets nothing.
    share[hindsight_precision == 0] = 1.0
    return share


# Step 10. Each token gets its turn's fused credit, times a factor near 1.


def modulate(fused: float, gap: Tensor, strength: float, radius: float) -> Tensor:
    """Return the fused credit of each token. A positive credit goes a little more to the tokens
    that the teacher prefers, and a negative one to those that it dislikes. Each token's weight
    stays within 1 ± radius, and `strength`, from 0 to 1, says how far the weights count.

        weight = clip(exp(sign(fused) · gap), 1 - radius, 1 + radius)
        credit = fused · (1 - strength + strength · weight)
    """
    direction = float(np.sign(fused))
    weights = (direction * gap).exp().clamp(1 - radius, 1 + radius)
    return fused * (1 - strength + strength * weights)


# Step 11. This batch's agreement goes into the state, for step 8 of the next update.


def next_state(state: State, outcome: np.ndarray, hindsight: np.ndarray, beta: float) -> State:
    """`outcome` and `hindsight` hold the credits of only those turns that have both."""
    state = dict(state)
    if len(outcome) < 2 or np.ptp(outcome) == 0 or np.ptp(hindsight) == 0:
        state["rho"] = None  # A correlation needs values that vary.
        return state

    rho = float(np.corrcoef(outcome, hindsight)[0, 1])
    state["rho"] = rho
    state["n_prev"] = len(outcome)
    if state.get("rho_bar") is None:
        state["rho_bar"] = rho
    else:
        state["rho_bar"] = beta * state["rho_bar"] + (1 - beta) * rho
    return state


def credit(
    batch: list[Episode], score: Score, settings: Settings, state: State
) -> tuple[Credits, State]:
    """Run the eleven steps, once per update. `score` is Policy.score. `state` is a dictionary that
    carries the update count and the agreement from one update to the next."""
    turns = common.turns_of(batch)
    update = state.get("update", 0) + 1

    # Steps 1 to 3. The teacher scores each turn that has a context, with that text in front of the
    # prompt. It has the student's current weights, unless --teacher-rate is below 1.
    contexts = {} if settings.weights == "no_teacher" else contexts_for(batch, settings)
    lost_turns = list(contexts)
    scored = score(lost_turns, [contexts[turn] for turn in lost_turns])
    teacher_logprobs = dict(zip(lost_turns, scored, strict=True))
    gaps = token_gaps(turns, teacher_logprobs)

    # Steps 4 and 5. The outcome credit, and which turns have which credit.
    anchors = common.anchors(batch, settings.similarity)
    outcome, return_variance = outcome_credit(batch, anchors, settings)
    # A turn is `informative` if its anchor's returns differ, and `taught` if it has a gap.
    informative = return_variance > 0
    taught = np.array([bool(gap.any()) for gap in gaps])
    both = informative & taught

    # Step 6. The hindsight credit. Untaught turns enter their anchor's mean with a gap of 0.
    # The array holds a value for them too, but step 9 ignores it.
    mean_gap = np.array([gap.mean().item() for gap in gaps])
    centred_gap = common.normalise(mean_gap, anchors, divide=False)
    scale = hindsight_scale(outcome, centred_gap, taught)
    hindsight = scale * centred_gap

    # Step 7. The two precisions.
    outcome_precision = precision_of_outcome(return_variance, anchors, both)
    hindsight_precision = precision_of_hindsight(gaps, scale, taught, both)

    # Steps 8 and 9. The fused credit.
    rho_hat, c_bar = global_share(state, settings)
    share = turn_shares(outcome_precision, hindsight_precision, c_bar, settings)
    fused = share * outcome + (1 - share) * hindsight

    # Step 10. A token's advantage is its turn's GRPO advantage, plus its own fused credit.
    # The strength starts just below lambda0, and reaches 0 at update number decay_updates.
    strength = settings.lambda0 * max(1 - update / settings.decay_updates, 0)
    grpo_advantages = common.group_advantages(batch, settings)
    credits = {}
    for turn, turn_fused, gap in zip(turns, fused.tolist(), gaps, strict=True):
        token_fused = modulate(turn_fused, gap, strength, radius=settings.eps_w)
        advantages = grpo_advantages[turn] + token_fused
        credits[turn] = Credit(advantages.float(), importance=abs(turn_fused))

    # Step 11. This comes last, so that a batch's own agreement never sets its weights.
    state = next_state(state, outcome[both], hindsight[both], settings.beta)
    state["update"] = update

    # The method ends here. The rest of this function changes no gradient, so you can skip it.
    for turn in lost_turns:
        credits[turn].privileged = contexts[turn]
        credits[turn].teacher_logprobs = teacher_logprobs[turn]
    anchor_size = np.bincount(anchors)[anchors]
    note_credits(credits, outcome, hindsight, share, fused, taught, informative, mean_gap)
    note_diagnostics(
        credits,
        centred_gap=centred_gap,
        z_outcome=outcome_precision,
        z_hindsight=hindsight_precision,
        anchor_size=anchor_size,
        alone=anchor_size == 1,
        scale=scale,
        rho=state["rho"],
        rho_bar=state.get("rho_bar"),
        **{"lambda": strength},  # `lambda` is a keyword of Python's.
    )
    if settings.weights != "invvar":
        note_diagnostics(credits, rho_hat=rho_hat, c_bar=c_bar)
    return credits, state


# The logs and a control. They are no part of the method, so you can skip to main().


def note_credits(
    credits: Credits,
    outcome: np.ndarray,
    hindsight: np.ndarray,
    share: np.ndarray,
    fused: np.ndarray,
    taught: np.ndarray,
    informative: np.ndarray,
    mean_gap: np.ndarray,
) -> None:
    """Log the two credits and how they compare. None and NaN stand for "does not exist"."""
    both = taught & informative
    signs_differ = np.sign(outcome) != np.sign(hindsight)
    note_diagnostics(
        credits,
        outcome=outcome,
        hindsight=hindsight,
        outcome_share=share,
        fused=fused,
        disagreement=np.where(both, signs_differ, np.nan),
        rescued=(outcome == 0) & (fused != 0),
        fusion_on=(share < 1).any(),
        has_context=[bool(credit.privileged) for credit in credits.values()],
        gap=np.where(taught, mean_gap, np.nan),
        gap_spread=mean_gap[taught].std() if taught.any() else None,
        taught=taught,
        informative=informative,
        both=both,
    )


def other_tasks_peer(
    episode: Episode, groups: dict[int, list[Episode]], peers: dict[int, list[str]]
) -> list[str]:
    """Return the peer's actions from the next group that has a peer and another task."""
    later_groups = [group for group in groups if group > episode.group]
    for group in later_groups + list(groups):
        if peers[group] and groups[group][0].task != episode.task:
            return peers[group]
    return []


# The training loop. It is GRPO's, line for line.

# The run prints these metrics on each update's line.
WATCHED = {
    "credit/taught": "share of turns with a teacher",
    "credit/fusion_on": "1 if hindsight had any weight",
}


def main(settings: Settings) -> None:
    """Train. `run` loads the model and the tasks, and it checks, logs, evaluates and saves."""
    run = experiment.Run(settings, __file__, WATCHED)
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
