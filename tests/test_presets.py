"""The tables of defaults, and which of them a run uses."""

import re
from dataclasses import dataclass, fields, replace

import pytest
import torch
from safetensors.torch import load_file

import graphopd
import grpo
import sdar
import smrc_sd
import uniopsd
from agent_opd import memory, presets
from agent_opd.command_line import parse_settings
from agent_opd.errors import InputError
from agent_opd.settings import Settings, describe_defaults, make_settings
from envs import BUILT_IN
from lab import evaluate
from tests.helpers import ROOT, SCRIPTS, read_log, small, train
from tests.user_env_helpers import empty_subclass

TABLES = {name: x for name, x in vars(presets).items() if name.isupper() and isinstance(x, dict)}


@pytest.mark.parametrize("name", TABLES)
def test_each_row_names_a_setting_and_fills_every_column(name):
    assert set(TABLES[name]) <= {field.name for field in fields(Settings)}
    lengths = {len(row) for row in TABLES[name].values() if isinstance(row, tuple)}
    assert lengths <= {len(presets.COLUMNS)}


def test_every_built_in_environment_has_a_column():
    assert set(presets.COLUMNS) == {*BUILT_IN, "other"}


@pytest.mark.parametrize(
    "preset, flags, tables, rate",
    [
        ("laptop", {}, "PAPER, then LAPTOP, then GENERATED_TASKS", 2e-4),
        ("laptop", {"env": "workshop"}, "PAPER, then LAPTOP, then GENERATED_TASKS", 1e-3),
        ("laptop", {"data": "official"}, "PAPER, then LAPTOP_REAL_DATA", 1e-4),
        ("laptop", {"model": "a/b"}, "then LAPTOP_PRETRAINED", 3e-5),
        ("laptop", {"model": "a/b", "lora_rank": 8}, "then PRETRAINED_WITH_LORA", 3e-4),
        ("gpu", {}, "PAPER, then GPU", 1e-5),
        ("gpu", {"lora_rank": 0}, "PAPER, then GPU, then GPU_WITHOUT_LORA", 1e-6),
        ("gpu", {"model": "tiny"}, "PAPER, then GPU, then TINY_OUTSIDE_LAPTOP", 1e-4),
        ("paper", {}, "PAPER", 1e-6),
        ("paper", {"lora_rank": 8}, "PAPER, then PAPER_WITH_LORA", 1e-5),
    ],
)
def test_a_run_names_the_tables_that_gave_its_learning_rate(preset, flags, tables, rate):
    settings = make_settings(grpo.Settings, preset, **flags)
    assert settings.learning_rate == rate
    assert f"{tables}, in agent_opd/presets.py" in describe_defaults(settings)


def test_the_learning_rates_that_common_py_quotes_are_the_presets():
    quoted = re.findall(r"(\de-\d) \((laptop|gpu|paper)\)", (ROOT / "common.py").read_text("utf-8"))
    assert len(quoted) == 3
    for rate, preset in quoted:
        assert make_settings(Settings, preset).learning_rate == float(rate)


def test_only_the_gpu_preset_stops_replies_and_only_in_our_environments():
    def stops(preset, env):
        return make_settings(Settings, preset, env=env).stop_at_action

    assert stops("gpu", "webshop")
    assert not stops("paper", "webshop")
    assert not stops("gpu", "a.py:B")


def test_graphopd_refuses_a_batch_that_fits_one_step_and_names_a_size_that_works():
    with pytest.raises(InputError, match="--minibatch-turns must be below the 240 .* such as 60"):
        make_settings(graphopd.Settings, tasks_per_update=4)
    make_settings(graphopd.Settings, tasks_per_update=4, minibatch_turns=60)


@pytest.mark.parametrize("preset", ["laptop", "gpu", "paper"])
@pytest.mark.parametrize("env", BUILT_IN)
def test_an_empty_subclass_has_its_parents_defaults(env, preset, tmp_path):
    subclass = empty_subclass(tmp_path, env)
    for script in SCRIPTS:
        parents = make_settings(script.Settings, preset, env=env)
        assert make_settings(script.Settings, preset, env=subclass) == replace(
            parents, env=subclass
        )


def test_a_scripts_default_beats_every_preset_but_not_a_flag():
    @dataclass(frozen=True)
    class Mine(grpo.Settings):
        updates: int = 3
        learning_rate: float = 5e-4

    for preset in ("laptop", "gpu", "paper"):
        settings = parse_settings(Mine, ["--preset", preset])
        assert (settings.updates, settings.learning_rate) == (3, 5e-4)
    assert parse_settings(Mine, ["--updates", "4"]).updates == 4


def test_a_run_says_where_the_preset_replaced_a_scripts_default(tmp_path, capsys):
    train(smrc_sd, tmp_path, env="workshop")
    assert "--distill-coef 0.3 (not 0.01)" in capsys.readouterr().out
    flagged = small(smrc_sd.Settings, env="workshop", distill_coef=0.7)
    assert "--distill-coef" not in describe_defaults(flagged)


def test_the_labs_hidden_flags_follow_the_preset():
    usual = make_settings(Settings, env="searchqa")
    assert vars(usual).items() <= vars(evaluate.parse(["--env", "searchqa"])).items()


def test_a_small_batch_keeps_the_minibatch_which_graphopd_then_refuses(refusal):
    usual = parse_settings(grpo.Settings, ["--env", "webshop"])
    flags = ["--env", "webshop", "--tasks-per-update", "2", "--group-size", "2"]
    assert parse_settings(grpo.Settings, flags).minibatch_turns == usual.minibatch_turns
    assert "--minibatch-turns" in refusal("--minibatch-turns", "64", script=graphopd)


PAPER = {
    "model": "Qwen/Qwen2.5-3B-Instruct",
    "lora_rank": 0,
    "updates": 150,
    "group_size": 8,
    "temperature": 1,
    "max_new_tokens": 512,
    "learning_rate": 1e-6,
    "clip": 0.2,
    "dual_clip": 3,
    "entropy_coef": 0.001,
    "weight_decay": 0.01,
    "max_grad_norm": 1,
}
ENVS = ("alfworld", "webshop", "searchqa", "python")
BY_ENV = {
    "tasks_per_update": (16, 16, 128, 128),
    "max_turns": (50, 15, 4, 6),
    "history": (2, 2, 4, 6),
    "max_prompt_tokens": (2048, 4096, 4096, 4096),
    "minibatch_turns": (256, 64, 256, 256),
    "invalid_penalty": (0.1, 0.1, 0.01, 0.01),
    "kl_coef": (0.01, 0.01, 0.001, 0.001),
    "warmup_updates": (0, 0, 15, 0),
    "eval_temperature": (0.4, 0.4, 0, 0),
}
BY_SCRIPT = {
    grpo: {"gamma": 0.95, "omega": 1, "divide_by_std": True},
    graphopd: {"distill_coef": 0.05, "teacher": "snapshot", "estimator": "k3"},
    sdar: {"distill_coef": 0.01, "gate_beta": 5},
    smrc_sd: {"distill_coef": 0.01, "kl_coef": 0, "routing": "matched", "context": "full"},
    uniopsd: {
        "gamma": 1,
        "u": 0.5,
        "beta": 0.9,
        "kappa": 2.33,
        "lambda0": 0.5,
        "eps_w": 0.2,
        "decay_updates": 100,
        "divide_by_std": False,
    },
}


@pytest.mark.parametrize("env", ENVS)
@pytest.mark.parametrize("script", SCRIPTS, ids=lambda script: script.__name__)
def test_the_paper_preset(script, env):
    for_env = {name: row[ENVS.index(env)] for name, row in BY_ENV.items()}
    expected = {**PAPER, **for_env, **BY_SCRIPT[script]}
    if script in (grpo, uniopsd):
        expected["similarity"] = 0.9 if env == "searchqa" else None
    if script is smrc_sd and env == "alfworld":
        expected["max_new_tokens"] = 1024
    settings = make_settings(script.Settings, "paper", env=env)
    assert {name: getattr(settings, name) for name in expected} == expected


def test_only_the_paper_preset_needs_the_official_engine():
    assert make_settings(Settings, "laptop").engine == "builtin"
    assert make_settings(Settings, "gpu").engine == "builtin"
    assert make_settings(Settings, "paper").engine == "official"


@pytest.mark.parametrize(
    "flags, preset, lora_rank, learning_rate",
    [
        ("", "gpu", 16, 1e-5),
        ("--lora-rank 0", "gpu", 0, 1e-6),
        ("--device cpu", "laptop", 0, 8e-4),
        ("--model tiny", "laptop", 0, 8e-4),
    ],
)
def test_cuda_brings_the_gpu_preset(monkeypatch, flags, preset, lora_rank, learning_rate):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    settings = parse_settings(graphopd.Settings, flags.split())
    assert settings.preset == preset
    assert settings.lora_rank == lora_rank
    assert settings.learning_rate == learning_rate


@pytest.mark.parametrize(
    "flags, rollout_batch",
    [
        ("--preset gpu", 128),
        ("--preset laptop", 128),
        ("--preset gpu --device cpu", 16),
        ("--preset laptop --model some/model", 16),
        ("--preset gpu --device cpu --rollout-batch 64", 64),
    ],
)
def test_a_pretrained_model_plays_few_episodes_at_once_on_a_cpu(flags, rollout_batch):
    assert parse_settings(grpo.Settings, flags.split()).rollout_batch == rollout_batch


def test_the_gpu_preset_is_refused_without_a_gpu(refusal, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr("tests.fixtures.FLAGS", [])  # They hold --device cpu.
    assert "--device cpu" in refusal("--preset", "gpu", "--env", "workshop", "--model", "tiny")


@pytest.mark.parametrize("script, dtype", [(graphopd, "bfloat16"), (sdar, "float32")])
def test_the_gpu_preset_trains_and_stores_only_adapters(
    models, tmp_path, monkeypatch, script, dtype
):
    monkeypatch.setattr(memory, "CHUNK_LOGITS", 2000)
    train(script, tmp_path, preset="gpu", env="workshop", model=models["qwen3"], dtype=dtype)
    stored = load_file(tmp_path / "checkpoint" / "state.safetensors")
    assert all("lora_" in name for name in stored)
    assert {tensor.dtype for tensor in stored.values()} == {torch.float32}
    weights = [tensor for name, tensor in stored.items() if name.startswith("weight/")]
    assert weights and all(weight.any() for weight in weights)
    assert read_log(tmp_path)[1]["train/skipped_share"] == 0


@pytest.mark.parametrize("env", ["webshop", "searchqa", "python"])
@pytest.mark.parametrize("model", ["tiny", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_the_longest_real_prompts_fit_a_laptop(env, model, tmp_path):
    settings = make_settings(Settings, preset="laptop", env=env, model=model, data=str(tmp_path))
    prompts_at_once = max(settings.rollout_batch, settings.micro_batch)
    mask_bytes = prompts_at_once * settings.max_prompt_tokens**2 * 4
    assert mask_bytes <= 2**30
