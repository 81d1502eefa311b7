"""Lay out episodes for the credit viewer: a row per turn, and a lane of cells per method."""

import math
import re
from collections import defaultdict
from dataclasses import dataclass
from itertools import zip_longest
from types import SimpleNamespace
from typing import Any, cast

import numpy as np

import graphopd
from common import Credit, Episode, Turn
from lab.report.columns import Column
from lab.scripts import BUILT_IN


@dataclass
class Cell:
    """One method's word on one turn."""

    turn: Turn
    credit: Credit
    tokenizer: Any  # without one, a token is drawn as a dot

    def gaps(self) -> list[tuple[str, float]]:
        """Per token: its text, and the teacher's log-probability minus the student's."""
        if self.credit.teacher_logprobs is None:
            return []
        gaps = (self.credit.teacher_logprobs - self.turn.logprobs).tolist()
        return list(zip(map(self._text, self.turn.reply_ids), gaps, strict=True))

    def _text(self, token: int) -> str:
        if self.tokenizer is None:
            return "•"
        return "¶" if token == self.tokenizer.eos_token_id else self.tokenizer.decode([token])

    @property
    def advantage(self) -> float:
        return self.credit.advantages.mean().item()

    @property
    def hint(self) -> str:
        """The action that SMRC-SD's teacher was pointed to."""
        return self.credit.hint


@dataclass
class Arc:
    src: int
    dst: int
    weight: float
    is_need: bool  # src read what dst wrote; else src only hands its credit on


@dataclass
class Lane:
    """One method's word on one episode."""

    column: Column
    cells: list[Cell]
    arcs: list[Arc] | None  # GraphOPD's graph
    top_advantage: float  # of the whole batch, so that episodes can be compared

    def values(self, name: str) -> list[float]:
        noted = (cell.credit.diagnostics for cell in self.cells)
        return [diagnostics[name] for diagnostics in noted if name in diagnostics]

    def top(self, *names: str) -> float:
        """What a full bar stands for."""
        return _largest([x for name in names for x in self.values(name)])

    @property
    def told(self) -> str:
        return next((cell.credit.privileged for cell in self.cells if cell.credit.privileged), "")

    @property
    def gist(self) -> str:
        """What the teacher was told, without the lines in brackets that frame it."""
        return re.sub(r"(?m)^\[.*\]$", "", self.told).strip()

    @property
    def lacks_drift(self) -> bool:
        return set(self.values("divergence")) == {0}


@dataclass
class EpisodeView:
    number: int  # in its batch, from 1
    episode: Episode
    lanes: list[Lane]


def episode_views(columns: list[Column], tokenizer: Any, most: int) -> list[EpisodeView]:
    """The most telling episodes first, losses and wins in turn, and no play twice."""
    order = {name: place for place, name in enumerate(BUILT_IN)}
    columns = sorted(columns, key=lambda column: order.get(column.method, -1))
    lanes = zip(*(_lanes(column, tokenizer) for column in columns), strict=True)
    pairs = enumerate(zip(columns[0].batch, lanes, strict=True), 1)
    views = [EpisodeView(number, episode, list(lanes)) for number, (episode, lanes) in pairs]

    plays: dict[Any, EpisodeView] = {}
    for view in sorted(views, key=_interest, reverse=True):
        plays.setdefault((view.episode.group, *(turn.reply for turn in view.episode.turns)), view)
    by_result = defaultdict(list)
    for view in plays.values():
        by_result[view.episode.won].append(view)
    return [view for pair in zip_longest(*by_result.values()) for view in pair if view][:most]


def _interest(view: EpisodeView) -> tuple[float, ...]:
    """Every method acts, tells the turns apart, and the agent does not just repeat itself."""
    lanes, turns = view.lanes, view.episode.turns
    return (
        sum(bool(lane.told) for lane in lanes) - sum(lane.lacks_drift for lane in lanes),
        any(cell.advantage for lane in lanes for cell in lane.cells),
        len(turns) > 2,
        sum(len(set(lane.values("matched_later"))) for lane in lanes),
        sum(np.ptp([cell.credit.importance for cell in lane.cells]) > 1e-6 for lane in lanes),
        len({turn.action for turn in turns if turn.valid}),
    )


def _lanes(column: Column, tokenizer: Any) -> list[Lane]:
    top = _largest([credit.advantages.mean().item() for credit in column.credits.values()])
    return [
        Lane(
            column,
            [Cell(turn, column.credits[turn], tokenizer) for turn in episode.turns],
            _graph(episode, column) if column.kind == "graphopd" else None,
            top,
        )
        for episode in column.batch
    ]


def _graph(episode: Episode, column: Column) -> list[Arc] | None:
    """None if it does not give the column's graph credit: the script's rules were edited."""
    settings, turns = column.settings, episode.turns
    if not hasattr(settings, "damping"):
        return None
    # A copy of the script may lack settings that ours has.
    ours = cast(graphopd.Settings, SimpleNamespace(**vars(graphopd.Settings()) | vars(settings)))
    graph_credit = graphopd.graph_credit_of(episode, ours)
    if not np.allclose(graph_credit, [column.credits[turn].importance for turn in turns]):
        return None
    footprints = graphopd.footprints_of(episode, ours.env)
    edges = graphopd.build_graph(footprints, ours)
    needs = len(graphopd.dependency_edges(footprints))  # they come first
    return [Arc(*edge, is_need=place < needs) for place, edge in enumerate(edges) if edge[2]]


def _largest(values: list[float]) -> float:
    return max((abs(x) for x in values if math.isfinite(x)), default=0) or 1
