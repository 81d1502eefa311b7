"""The crafting game keeps its promises: paths win, footprints are exact, and a match is sound."""

import random

import pytest

import graphopd
from agent_opd.workshop import ACTIONS, Workshop, held, moves
from tests.helpers import play

ENV = Workshop()
TASKS = [task for split in ("train", "validation", "test") for task in ENV.tasks(split)]


def test_no_task_is_in_two_splits_and_every_goal_is_in_each():
    assert len({task.id for task in TASKS}) == len(TASKS) == 18 * 42
    assert {
        len({x.text for x in ENV.tasks(split)}) for split in ("train", "validation", "test")
    } == {18}


@pytest.mark.parametrize("data", ["generated", "walks"])
def test_every_path_wins_with_its_last_action(data):
    env = Workshop(data)
    for task in env.tasks("train")[:: 1 if data == "generated" else 50]:
        *before, last = env.reference(task).observations
        assert last.won and not any(seen.won for seen in before)


def test_difficulty_rises_by_type():
    from_nothing = (task for task in TASKS if task.id.endswith("nothing"))
    lengths = {(task.type, len(ENV.reference_path(task))) for task in from_nothing}
    assert lengths == {("easy", 3), ("medium", 5), ("hard", 7)}


def test_a_walk_does_not_know_its_goal():
    env = Workshop("walks")
    tasks = [x for x in env.tasks("train")[::10] if x.type == "easy"]
    making = [
        sum(
            f"make {x.text[6:]}" in env.reference_path(y)
            for x, y in zip(tasks, others, strict=True)
        )
        for others in (tasks, tasks[::-1])
    ]
    assert abs(making[0] - making[1]) < 0.08 * len(tasks)


def test_from_any_match_the_rest_of_the_path_wins():
    rng, matched = random.Random(0), []
    for task in rng.sample(TASKS, 300):
        reference, actions, hand = ENV.reference(task), [], held(ENV.reset(task).text)
        for _ in range(rng.randrange(8)):
            actions.append(rng.choice([*moves(hand), rng.choice([*ACTIONS])]))
            hand = moves(hand).get(actions[-1], hand)
        match = ENV.match_state(reference, seen := play(ENV, task, actions), actions)
        if not any(each.won for each in seen):
            matched.append(match.position is not None)
            if matched[-1]:
                assert play(ENV, task, actions + reference.actions[match.position :])[-1].won
    assert 0.5 < sum(matched) / len(matched) < 1


def test_the_graph_tells_a_detour_from_the_way():
    task = next(task for task in TASKS if task.id == "kiln from nothing")
    actions = [
        "get sand",
        "get ore",
        "get clay",
        "make kiln",
        "make brick",
        "get coal",
        "make kiln",
    ]
    first, *seen = play(ENV, task, actions)
    prints = ENV.footprints(
        task.text, first.text, [(a, x.text) for a, x in zip(actions, seen, strict=True)]
    )
    assert graphopd.kept_turns(prints, graphopd.dependency_edges(prints)) == [0, 2, 4, 5, 6]
