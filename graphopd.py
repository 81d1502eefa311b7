"""GraphOPD: distil most on the turns that later turns depended on.

Lin et al., "GraphOPD: Graph-Augmented On-Policy Distillation for LLM Agents", arXiv 2610.08959.

Read from the observations which turns enabled which later ones, and walk that graph at random:
where the walker spends its time is each turn's *graph credit*. Blend that with the turn's
*divergence* between student and teacher, and squash the blend into a soft mask. The mask weights a
KL to the teacher, which is added to GRPO's loss. The teacher is a snapshot of the policy that
sampled the batch: it knows nothing new, and acts as a brake on the turns that matter most.

    python graphopd.py --env alfworld

We had the paper's abstract and a reader's notes, but neither its body nor its code. [paper] marks
what those sources say. The rest is our reconstruction, and may differ from what the authors ran:
1. The rules for footprints, and the direction, definition and weight of each kind of edge.
2. The damping, the logarithm and weight in the blend, and the divergence as a mean absolute gap.
3. The KL estimators (none has beaten GRPO for us), and the mean over episodes in the loss.
4. A snapshot equals the student until an optimiser step is taken, so an update takes several.
5. The divergence takes one more pass without gradient, so that an episode may span micro-batches.
6. The definitions of the ablations, the privileged teacher (frozen), and the fading weight.
7. In the workshop, the laptop preset has ten times the paper's distill_coef.
Those that all scripts share, as in batching and prompts, are listed in grpo.py. You need neither
that file nor the shared settings to follow this one; --help shows their values.
"""

import math
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from torch import Tensor

import common
from agent_opd import experiment
from agent_opd.env_loading import env_member
from agent_opd.experiment import State
from agent_opd.footprints import Footprint
from agent_opd.settings import Settings as SharedSettings
from common import Credits, Episode, Metrics, MicroBatch, MiniBatch, Policy, Score, Scores


@dataclass(frozen=True)
class Settings(SharedSettings):
    """Train an agent with GraphOPD. Of its own settings, only λ and the teacher are the paper's."""

    distill_coef: float = 0.05  # λ, the weight of the distillation term
    fade_updates: int = 0  # ours: that weight falls to 0 over so many updates; with 0, it stays
    structure_weight: float = 0.7  # α, the graph credit's share of the aptitude
    damping: float = 0.85  # the chance that the walker follows an edge
    order_weight: float = 0.2  # weight of an edge from one kept turn to the next
    backtrack_weight: float = 2.0  # weight of an edge from a detour to where the task resumed
    std_floor: float = 1e-6  # a signal that varies less than this counts as constant

    # Variants and controls. A first reading can skip to section 1: section 6 has their code.

    # snapshot: the weights that sampled the batch. privileged (ours): a reader of the skills
    teacher: Literal["snapshot", "privileged"] = "snapshot"
    kl_estimator: Literal["auto", "k3", "k1", "exact"] = "auto"  # auto: k3; exact if privileged
    share_repeats: bool = False  # ours: a turn that occurs k times keeps 1/k of its graph credit
    # a control that changes the mask or its use
    ablation: Literal[
        "none", "divergence_only", "structure_only", "shuffled", "uniform", "topk_kl", "random_k",
        "topk_graph", "hard", "gepo_style",
    ] = "none"  # fmt: skip
    mask_turns: int = 5  # turns per episode under topk_kl, topk_graph and random_k

    LAPTOP_BY_ENV = {"workshop": {"distill_coef": 0.5}}  # ours, chosen on validation
    # A live teacher that reads the skills drifts with the student, until both write nonsense.
    BY_FLAG = {"teacher": {"privileged": {"teacher_rate": 0.0}}}

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require("damping", self.damping < 1, "below 1")
        self.require_within(0, 1, "damping", "structure_weight")
        self.require_within(
            0, math.inf, "distill_coef", "fade_updates", "order_weight", "backtrack_weight"
        )
        self.require("std_floor", self.std_floor > 0, "above 0")
        self.require("mask_turns", self.mask_turns > 0, "above 0")
        if self.teacher == "privileged":  # it did not sample the tokens, as k3 and k1 assume
            self.require("kl_estimator", self.estimator == "exact", "exact with this teacher")
        elif self.distils and self.estimator != "k1" and self.updates:
            most = self.tasks_per_update * self.group_size * self.max_turns
            rule = f"below {most}: with one step per update, the snapshot's term is always zero"
            self.require("minibatch_turns", self.minibatch_turns < most, rule)

    def refuse_unused_flags(self) -> None:
        super().refuse_unused_flags()
        ablation = f"with --ablation {self.ablation}"
        if self.teacher == "snapshot":
            self.require_defaults("without --teacher privileged", "teacher_rate")
        if self.ablation not in ("topk_kl", "topk_graph", "random_k"):
            self.require_defaults(ablation, "mask_turns")
        if self.ablation not in ("none", "shuffled", "hard"):
            self.require_defaults(ablation, "structure_weight")
        if self.ablation in ("uniform", "divergence_only", "topk_kl", "random_k"):
            of_the_graph = ("damping", "order_weight", "backtrack_weight", "share_repeats")
            self.require_defaults(ablation, *of_the_graph)
        of_the_term = ("teacher", "kl_estimator", "fade_updates", "structure_weight")
        if self.ablation == "gepo_style":
            self.require_defaults(ablation, *of_the_term, "distill_coef")
        elif self.distill_coef == 0:
            self.require_defaults("with --distill-coef 0", *of_the_term, "ablation")

    @property
    def estimator(self) -> str:
        default = "exact" if self.teacher == "privileged" else "k3"
        return default if self.kl_estimator == "auto" else self.kl_estimator

    @property
    def alpha(self) -> float:
        if self.ablation in ("structure_only", "topk_graph", "gepo_style"):
            return 1.0
        return 0.0 if self.ablation == "divergence_only" else self.structure_weight

    @property
    def distils(self) -> bool:
        return self.distill_coef > 0 and self.ablation != "gepo_style"


# 1. Footprints: the state that each turn read and wrote, found by rule from text alone [paper].
# A Footprint has two sets of "entity|attribute" keys, `reads` and `writes`, and a flag `goal` for a
# turn that acts on the task itself. Opening a fridge reads "agent|at" and writes "fridge 1|open";
# taking an egg from it then reads that key. The other environments' rules are in
# agent_opd/footprints.py.

OBJECT, PLACE = r"(?P<o>[a-z]+ \d+)", r"(?P<r>[a-z]+ \d+)"  # {r}: a receptacle, or the knife
ALFWORLD_RULES = [  # (the observation, which shows that the action worked; reads; writes)
    ("you arrive at", [], ["agent|at"]),
    (f"you open the {PLACE}", ["agent|at"], ["{r}|open"]),
    (f"you close the {PLACE}", ["agent|at", "{r}|open"], ["{r}|open"]),
    (
        f"you pick up the {OBJECT} from the {PLACE}",
        ["agent|at", "{r}|open", "{o}|seen", "{o}|place"],
        ["{o}|place"],
    ),
    (
        f"you move the {OBJECT} to the {PLACE}",
        ["agent|at", "{r}|open", "{o}|place", "{o}|state"],
        ["{o}|place"],
    ),
    (f"you (?:heat|cool|clean) the {OBJECT}", ["agent|at", "{o}|place"], ["{o}|state"]),
    (f"you sliced the {OBJECT} with the {PLACE}", ["agent|at", "{r}|place"], ["{o}|state"]),
    (f"you turn (?:on|off) the {OBJECT}", ["agent|at", "{o}|seen"], ["{o}|state"]),
]


def alfworld_footprints(task: str, start: str, steps: Sequence[tuple[str, str]]) -> list[Footprint]:
    """`steps` holds each turn's action and what it led to. Only other environments need `start`."""
    task_words = set(re.findall("[a-z]+", task.lower()))
    seen: set[str] = set()
    footprints = []
    for outcome in (text.lower() for _, text in steps):
        footprint = Footprint()
        for pattern, reads, writes in ALFWORLD_RULES:
            if match := re.search(pattern, outcome):
                names = match.groupdict()
                footprint.reads = {key.format(**names) for key in reads}
                footprint.writes = {key.format(**names) for key in writes}
                footprint.goal = "o" in names and names["o"].split()[0] in task_words
                break
        in_view = set(re.findall(OBJECT, outcome.partition("you see")[2]))
        footprint.writes |= {f"{name}|seen" for name in in_view - seen}
        seen |= in_view
        footprints.append(footprint)
    return footprints


def footprints_of(episode: Episode, env: str) -> list[Footprint]:
    steps = [(turn.action, turn.outcome.text) for turn in episode.turns]
    start = episode.turns[0].observation.text if steps else ""
    rules = env_member(env, "footprints") or alfworld_footprints  # only ALFWorld gives None
    return rules(episode.task.text, start, steps)


# 2. The graph. An edge (src, dst, weight) points the way that the walker, and so credit, moves.

Edge = tuple[int, int, float]


def dependency_edges(footprints: list[Footprint]) -> list[Edge]:
    """From each turn back to the turns that last wrote what it read. Rare entities weigh more
    [paper]: `agent` is touched almost everywhere, and says little."""
    n = len(footprints)
    touches = Counter(entity for f in footprints for entity in entities(f.reads | f.writes))
    rarity = {name: math.log(1 + n / turns) / math.log(1 + n) for name, turns in touches.items()}
    last_writer: dict[str, int] = {}
    edges = []
    for reader, footprint in enumerate(footprints):
        for writer in sorted({last_writer[key] for key in footprint.reads if key in last_writer}):
            links = entities(key for key in footprint.reads if last_writer.get(key) == writer)
            edges.append((reader, writer, math.fsum(rarity[entity] for entity in links)))
        last_writer |= dict.fromkeys(footprint.writes, reader)
    return edges


def entities(keys: Iterable[str]) -> set[str]:
    return {key.rpartition("|")[0] for key in keys}


def kept_turns(footprints: list[Footprint], dependencies: list[Edge]) -> list[int]:
    """The goal turns and all that they depend on. The rest are detours."""
    kept = {turn for turn, footprint in enumerate(footprints) if footprint.goal}
    for reader, writer, _ in sorted(dependencies, reverse=True):  # edges lead backwards in time
        if reader in kept:
            kept.add(writer)
    return sorted(kept)


def build_graph(footprints: list[Footprint], settings: Settings) -> list[Edge]:
    edges = dependency_edges(footprints)
    kept = kept_turns(footprints, edges)
    if not kept:
        return edges
    for turn in range(len(footprints)):
        next_kept = next((later for later in kept if later > turn), kept[-1])  # or the last
        if turn not in kept:  # a detour hands its credit to the turn that resumed the task
            edges.append((turn, next_kept, settings.backtrack_weight))
        elif turn != kept[-1]:  # nothing depends on the final action, so it needs this inflow
            edges.append((turn, next_kept, settings.order_weight))
    return edges


# 3. Graph credit: where a damped random walk on the graph spends its time [paper].


def stationary_distribution(n: int, edges: Iterable[Edge], damping: float) -> np.ndarray:
    """PageRank: the one credit c, of shape [n], with c = damping · Pᵀc + (1 - damping) / n."""
    if not 0 <= damping < 1:
        raise ValueError(f"damping must lie in [0, 1), not {damping}")
    if n == 0:
        return np.zeros(0)
    weights = np.zeros((n, n))
    for src, dst, weight in edges:
        if not (0 <= weight < math.inf and 0 <= src < n and 0 <= dst < n):
            raise ValueError(f"{src, dst, weight} needs nodes below {n} and a finite weight >= 0")
        weights[src, dst] += weight
    weights[weights.sum(axis=1) == 0] = 1  # from a turn without edges, the walker goes anywhere
    transitions = weights / weights.sum(axis=1, keepdims=True)  # P
    # The paper iterates that equation. It is linear, so solving it gives the limit at once.
    return np.linalg.solve(np.eye(n) - damping * transitions.T, np.full(n, (1 - damping) / n))


def graph_credit_of(episode: Episode, settings: Settings) -> np.ndarray:
    edges = build_graph(footprints_of(episode, settings.env), settings)
    graph_credit = stationary_distribution(len(episode.turns), edges, settings.damping)
    return shared_by_repeats(graph_credit, episode) if settings.share_repeats else graph_credit


def credit(
    batch: list[Episode], score: Score, settings: Settings, state: State
) -> tuple[Credits, State]:
    """Once per update: GRPO's advantages, with each turn's graph credit as its importance."""
    advantages, credits = common.group_advantages(batch, settings), {}
    for episode in batch:
        has_graph = bool(dependency_edges(footprints_of(episode, settings.env)))
        for turn, value in zip(episode.turns, graph_credit_of(episode, settings), strict=True):
            credits[turn] = common.uniform_credit(turn, advantages[turn])
            credits[turn].importance = float(value)
            credits[turn].weight = float(settings.distils)  # not 0, so not idle; see `assign_masks`
            credits[turn].diagnostics["has_graph"] = float(has_graph)
        vary_credit(episode, credits, settings)
    return credits, state


# 4. Divergence, aptitude and mask. Arrays have one entry per turn of one episode.


def divergence_of(gaps: list[Tensor], noise: float) -> np.ndarray:
    """The mean size of each turn's token gaps, teacher minus student. If these vary by less than
    the `noise` of rounding, they tell nothing, and count as 0."""
    divergence = np.array([gap.abs().mean().item() for gap in gaps])
    return divergence if divergence.std() >= noise else np.zeros(len(gaps))


def standardise(x: np.ndarray, floor: float) -> np.ndarray:
    return (x - x.mean()) / x.std() if x.std() >= floor else np.zeros(len(x))


def aptitude(graph_credit: np.ndarray, divergence: np.ndarray, settings: Settings) -> np.ndarray:
    """A blend of two z-scores. The logarithm stops one hub from flattening the rest."""
    z_graph_credit = standardise(np.log(graph_credit), settings.std_floor)
    z_divergence = standardise(divergence, settings.std_floor)
    return settings.alpha * z_graph_credit + (1 - settings.alpha) * z_divergence


def mask(graph_credit: np.ndarray, divergence: np.ndarray, settings: Settings) -> np.ndarray:
    """More weight above the episode's mean aptitude, but no turn left out [paper]."""
    z = standardise(aptitude(graph_credit, divergence, settings), settings.std_floor)
    soft = 1 / (1 + np.exp(-z))
    return ablate(soft, divergence, settings)  # which the method itself leaves as it is


# 5. The loss: L = L_GRPO + λ · mean over episodes of (Σ mask · KL / Σ mask), summing over turns.


def assign_masks(
    minibatch: MiniBatch,
    credits: Credits,
    score: Score,
    has_moved: bool,
    settings: Settings,
    noise: float = 0.0,
) -> None:
    """Note in `credits` each turn's weight in that loss. Once per mini-batch, as the divergence
    depends on the student of the moment, which `has_moved` after the update's first step."""
    turns = [turn for turn in common.turns_of(minibatch.episodes) if turn.reply_ids]
    of_teacher = [turn.logprobs for turn in turns]  # the snapshot is the policy that sampled them
    of_student = score(turns) if has_moved else of_teacher
    if settings.teacher == "privileged":
        of_teacher = score(turns, [credits[turn].privileged for turn in turns])
    gaps = {turn: t - s for turn, s, t in zip(turns, of_student, of_teacher, strict=True)}

    by_episode = [some for e in minibatch.episodes if (some := [t for t in e.turns if t in gaps])]
    for turns in by_episode:
        graph_credit = np.array([credits[turn].importance for turn in turns])
        divergence = divergence_of([gaps[turn] for turn in turns], noise)
        masks = mask(graph_credit, divergence, settings)
        for turn, d, m in zip(turns, divergence, masks, strict=True):
            credits[turn].weight = weight = m / masks.sum() / len(by_episode)
            credits[turn].diagnostics |= {"divergence": d, "mask": m, "weight": weight}


def sampled_kl(new: Tensor, old: Tensor, estimator: str) -> Tensor:
    """[N] estimates of KL(snapshot || student), from their log-probabilities of sampled tokens."""
    if estimator == "k1":  # a variant: even at new = old it has a gradient, and so imitates
        return old - new
    log_r = (new - old).clamp(-10, 10)
    return log_r.expm1() - log_r  # k3: never negative, and unbiased, as the snapshot did sample


def extra_loss(
    student: Scores, micro: MicroBatch, credits: Credits, teacher: Policy, settings: Settings
) -> tuple[Tensor, Metrics]:
    """This micro-batch's share of the distillation term. Only the student gets a gradient."""
    if settings.estimator == "exact":
        told = [teacher.tell(turn, credits[turn].privileged) for turn in micro.turns]
        kl = common.exact_kl(student, teacher, told)
    else:
        old = torch.cat([turn.logprobs for turn in micro.turns]).to(student.logprobs)
        kl = sampled_kl(student.logprobs, old, settings.estimator)
    weights = [credits[t].weight / len(t.reply_ids) for t in micro.turns for _ in t.reply_ids]
    loss = (kl.new_tensor(weights) * kl).sum()  # a turn's KL is the mean over its tokens
    return settings.distill_coef * loss, {"distill/loss": loss.item()}


# 6. Variants and controls, which are no part of the method. A first reading can skip to `main`.


def shared_by_repeats(graph_credit: np.ndarray, episode: Episode) -> np.ndarray:
    """A loop is a chain of dependencies too, and would collect credit."""
    steps = [(turn.action, turn.outcome.text) for turn in episode.turns]
    shared = graph_credit / [steps.count(step) for step in steps]
    return shared / shared.sum()


def vary_credit(episode: Episode, credits: Credits, settings: Settings) -> None:
    """The method itself changes nothing here."""
    for turn in episode.turns if settings.teacher == "privileged" else ():
        credits[turn].privileged = episode.skills
    if settings.ablation == "gepo_style" and episode.turns:  # the mask scales the advantages
        graph_credit = np.array([credits[turn].importance for turn in episode.turns])
        masks = mask(graph_credit, np.zeros(len(graph_credit)), settings)
        for turn, scale in zip(episode.turns, masks / masks.mean(), strict=True):
            credits[turn].advantages *= scale


def ablate(soft: np.ndarray, divergence: np.ndarray, settings: Settings) -> np.ndarray:
    """The method itself keeps the soft mask, and so do the controls that only set α."""
    n = len(soft)
    match settings.ablation:
        case "uniform":
            return np.ones(n)
        case "hard":  # only the turns of above-average aptitude
            return (soft > 0.5).astype(float) if (soft > 0.5).any() else np.ones(n)
        case "shuffled":  # the same mask, on the wrong turns
            return soft[torch.randperm(n).numpy()]
        case "topk_kl" | "topk_graph" | "random_k":  # only k turns: the top by that, or any
            order = torch.randperm(n).tolist()  # also breaks ties in the stable sort
            by = {"topk_kl": divergence, "topk_graph": soft, "random_k": np.zeros(n)}
            order.sort(key=lambda turn: -by[settings.ablation][turn])
            return np.isin(np.arange(n), order[: settings.mask_turns]).astype(float)
    return soft


def teacher_for(policy: Policy, settings: Settings) -> Policy:
    """Only the exact KL runs a teacher. To the snapshot, it needs a copy of the weights."""
    needs_copy = settings.teacher == "snapshot" and settings.estimator == "exact"
    return policy.frozen() if needs_copy else policy.teacher


def main(settings: Settings) -> None:
    watched = {"credit/has_graph": "share of turns in a graph with a dependency, from footprints"}
    watched |= {"credit/divergence": "mean gap between student and teacher"} | experiment.GRAD_RATIO
    run = experiment.Run(settings, __file__, watched if settings.distils else {})
    policy, state = run.policy, run.state
    for update in run.remaining_updates():
        policy.warm_up(update)
        batch = common.roll_out(policy, run.env, run.tasks(update), settings)
        run.lap("rollout")
        credits, state = credit(batch, policy.score, settings, state)
        run.check(batch, credits, state)
        teacher = teacher_for(policy, settings)  # for variants; the method needs only .logprobs
        noise = run.rounding_noise(batch)  # the divergence that equal weights show; 0 in float32
        idle = common.idle_turns(credits, settings)  # skipped; use set() if your loss needs them
        for step, minibatch in enumerate(common.minibatches(batch, settings, idle)):
            if settings.distils:
                assign_masks(minibatch, credits, policy.score, step > 0, settings, noise)
            for micro in minibatch.micro_batches:
                student = policy.forward(micro.turns)
                loss, metrics = common.grpo_loss(student, micro, credits, settings)
                if settings.distils:
                    extra, extra_metrics = extra_loss(student, micro, credits, teacher, settings)
                    extra = common.fade(update, settings.fade_updates) * extra
                    run.compare_gradients(loss, extra, micro)
                    loss, metrics = loss + extra, metrics | extra_metrics
                loss.backward()
                run.log_loss(metrics)
            run.log_step(policy.step())
        del teacher  # before the next copy is made
        run.log_update(batch, credits)
        run.evaluate_and_save(state)
    run.finish()


if __name__ == "__main__":
    experiment.launch(main, Settings)
