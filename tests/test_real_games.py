"""The warm start for the official games."""

import random

import pytest
import torch
from transformers import AutoModelForCausalLM

from envs import AlfWorld, Task
from lab.warmstart import command as warmstart
from lab.warmstart import real_warmstart
from lab.warmstart.muon import Muon
from tests.helpers import write_games


def test_the_player_wins_every_type_of_task_from_the_prompt_alone():
    env, rng, won = AlfWorld(), random.Random(0), set()
    for task in env.tasks("validation")[:60]:
        seen = [env.reset(task)]
        while not seen[-1].won and len(seen) <= 100:
            recent, offered = [x.text for x in seen[-3:]], seen[-1].admissible
            thought, action = real_warmstart.decide(task, recent, offered, rng)
            assert action in offered and thought.split()[2] in task.text.rstrip(".").split()[2:]
            seen.append(env.step(action))
        won |= {task.type} if seen[-1].won else set()
    assert len(won) == 6


def test_the_player_guesses_every_appliance_whatever_the_task():
    offered = ["examine mug 1", *(f"go to {x} 1" for x in ("fridge", "microwave", "shelf"))]
    recent, rng = ["You pick up the mug 1 from the cabinet 1."], random.Random(0)
    for kind in ("heat", "cool"):
        task = Task("0", f"{kind} some mug and put it in shelf.", kind)
        actions = {real_warmstart.decide(task, recent, offered, rng)[1] for _ in range(50)}
        assert actions == set(offered[1:])


@pytest.mark.parametrize(
    "here, onward",
    [
        ("cabinet 1", {"cabinet 2", "desk 1"}),
        ("cabinet 2", {"desk 1"}),
        ("desk 1", {"cabinet 1"}),
    ],
)
def test_the_search_goes_round_the_room(here, onward):
    offered = [f"go to {x}" for x in ("cabinet 1", "cabinet 2", "desk 1") if x != here]
    task, rng = Task("0", "put a mug in desk.", "place"), random.Random(0)
    recent = [f"You arrive at {here}.", "Nothing happens."]
    actions = {real_warmstart.decide(task, recent, offered, rng)[1] for _ in range(50)}
    assert actions == {f"go to {x}" for x in onward}


def test_the_saved_model_is_a_plain_one_that_equals_the_trained_one(tmp_path, monkeypatch):
    write_games(tmp_path)
    ids, trained, imitate = torch.arange(260, 290)[None], [], warmstart.imitate

    def watched(*arguments, **named):
        policy = imitate(*arguments, **named)
        trained.append(policy.model(ids).logits.detach())
        return policy

    monkeypatch.setattr(warmstart, "imitate", watched)
    monkeypatch.setattr(real_warmstart, "_SAMPLE", 200)
    real_warmstart.build(str(tmp_path), tmp_path / "model", steps=2, seed=0)
    saved = AutoModelForCausalLM.from_pretrained(tmp_path / "model", dtype=torch.float32)
    assert (saved(ids).logits - trained[0]).abs().max() < 0.02 * trained[0].abs().max()


@pytest.mark.parametrize("shape", [(8, 32), (32, 8)])
def test_muon_steps_about_equally_in_every_direction_of_the_gradient(shape):
    weight = torch.zeros(shape, requires_grad=True)
    weight.grad = gradient = 100 * torch.randn(shape)
    Muon([weight]).step(rate=1)
    sizes = torch.linalg.svdvals(weight.detach())
    assert 0.6 < sizes.min() <= sizes.max() < 1.3 and (weight * gradient).sum() < 0
    assert weight.grad is None
