"""A run's first update stops for a planted fault, and for nothing else."""

import pytest
import torch
from transformers.models.qwen3 import modeling_qwen3

import common
import graphopd
import grpo
from agent_opd import passes
from agent_opd.worlds import InputError
from tests.helpers import read_log, train

each_dtype = pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
each_rank = pytest.mark.parametrize("lora_rank", [0, 2])


def wrap(monkeypatch, owner, name, change):
    sound = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *x, **named: change(sound(*x, **named)))


def sample_from_a_stale_cache(monkeypatch):
    def negated(arguments):
        (cache,) = arguments.values()
        for layer in cache.layers:
            layer.values = -layer.values
        return arguments

    wrap(monkeypatch, passes, "prompt_cache", negated)


def score_without_the_shift(monkeypatch):
    wrap(monkeypatch, passes, "pack", lambda x: (x[0], x[1] - 1, *x[2:]))


def detach_the_rotary_embedding(monkeypatch):
    """As a kernel without a backward pass would."""
    wrap(monkeypatch, modeling_qwen3, "apply_rotary_pos_emb", lambda x: [y.detach() for y in x])


def give_the_mlp_a_gradient_of_zero(monkeypatch):
    wrap(monkeypatch, modeling_qwen3.Qwen3MLP, "forward", lambda x: x.detach() + 0 * x)


@each_dtype
@pytest.mark.parametrize("fault", [sample_from_a_stale_cache, score_without_the_shift])
def test_a_mismatch_stops_the_run_before_any_step(tmp_path, monkeypatch, fault, dtype):
    fault(monkeypatch)
    monkeypatch.setattr(common.Policy, "step", lambda _: pytest.fail("it took a step"))
    with pytest.raises(InputError, match="sampled and scored log-probabilities differ"):
        train(graphopd, tmp_path, dtype=dtype)


@each_rank
@pytest.mark.parametrize(
    "fault, named",
    [(detach_the_rotary_embedding, "self_attn.q_proj"), (give_the_mlp_a_gradient_of_zero, "mlp")],
)
def test_a_weight_without_a_gradient_is_named(tmp_path, monkeypatch, fault, named, lora_rank):
    fault(monkeypatch)
    with pytest.raises(InputError, match=f"no gradient reaches layers.0.{named}"):
        train(grpo, tmp_path, lora_rank=lora_rank)


def test_a_resumed_run_checks_itself_again(tmp_path, monkeypatch):
    train(grpo, tmp_path)
    detach_the_rotary_embedding(monkeypatch)
    with pytest.raises(InputError, match="no gradient reaches"):
        train(grpo, tmp_path, updates=2, resume=True)


@each_rank
@each_dtype
@pytest.mark.parametrize("temperature", [0.02, 1.0])
def test_ties_and_rounding_pass(models, tmp_path, capsys, dtype, lora_rank, temperature):
    no_gradient = {"kl_coef": 0, "entropy_coef": 0, "invalid_penalty": 0}
    chosen = {"dtype": dtype, "lora_rank": lora_rank, "temperature": temperature}
    train(grpo, tmp_path, model=models["qwen3"], updates=2, **chosen, **no_gradient)
    first_update = read_log(tmp_path)[1]
    assert first_update["train/tied_share"] == 1 and first_update["train/grad_norm"] == 0
    assert capsys.readouterr().out.count("Self-check passed") == 1


def test_the_check_changes_nothing_that_is_learnt(tmp_path, monkeypatch):
    checked = train(graphopd, tmp_path / "checked", updates=2)
    monkeypatch.setattr("agent_opd.self_check.check_policy", lambda *_: 0.0)
    unchecked = train(graphopd, tmp_path / "unchecked", updates=2)
    assert all(torch.equal(checked[name], unchecked[name]) for name in checked)
