"""The default value of every setting that depends on the preset or on the environment.

A table has one row per setting. A row is either one value, or a tuple with one for each of
COLUMNS, where `...` keeps the papers' value. tables_for() says which tables a run uses, and the run
prints their names as it starts.

A setting in none of them keeps the default of its field in Settings, and a flag overrides all.
"""

from dataclasses import dataclass
from typing import Any

import psutil

from agent_opd.worlds import ENV_VERSION

Table = dict[str, Any]

# fmt: off
# A subclass of a built-in environment gets its parent's column, and any other gets the last one.
COLUMNS =                ("alfworld",   "webshop",  "searchqa", "python",   "workshop",  "other")

# The papers' values. Every run starts from these, and --preset paper keeps them. The papers have
# only the first three environments, so the other columns are ours.
PAPER: Table = {
    "model":             "Qwen/Qwen2.5-3B-Instruct",
    "learning_rate":     1e-6,
    "updates":           150,
    "group_size":        8,
    "data":              ("official",   "official", "official", "official", "generated", "generated"),
    "engine":            ("official",   "builtin",  "builtin",  "builtin",  "builtin",   "builtin"),
    "tasks_per_update":  (16,           16,         128,        128,        16,          16),
    "max_turns":         (50,           15,         4,          6,          10,          15),
    "history":           (2,            2,          4,          6,          0,           2),
    "max_prompt_tokens": (2048,         4096,       4096,       4096,       2048,        2048),
    "invalid_penalty":   (0.1,          0.1,        0.01,       0.01,       0.1,         0.1),
    "kl_coef":           (0.01,         0.01,       0.001,      0.001,      0.01,        0.01),
    "warmup_updates":    (0,            0,          15,         0,          0,           0),
    "minibatch_turns":   (256,          64,         256,        256,        256,         256),
    "exact_actions":     (False,        False,      False,      False,      False,       True),
    "eval_split":        ("valid_seen", "test",     "test",     "test",     "test",      "test"),
    "eval_tasks":        (0,            0,          512,        512,        0,           0),
    "eval_temperature":  (0.4,          0.4,        0.0,        0.0,        0.4,         0.4),
    # The rest are ours.
    "rollout_batch":     128,
    "plain_reasoning":   True,
    "strict_model":      True,
    "env_version":       ENV_VERSION,
}

# --preset gpu fits 16 GB, even without bfloat16.
GPU: Table = {
    "model":             "Qwen/Qwen3-1.7B",
    "lora_rank":         16,
    "learning_rate":     1e-5,
    "updates":           50,
    "tasks_per_update":  (8,            8,          16,         16,         8,           8),
    "max_turns":         (30,           ...,        ...,        ...,        ...,         ...),
    "max_prompt_tokens": (1024,         2048,       2048,       2048,       2048,        2048),
    "stop_at_action":    (True,         True,       True,       True,       ...,         ...),
    "eval_tasks":        (0,            128,        128,        128,        128,         128),
    "max_new_tokens":    256,
    "minibatch_turns":   64,
    "warmup_updates":    0,
    "eval_every":        10,
    "save_every":        1,          # Adapters are small, so saving often costs little.
    "device":            "cuda",     # With "auto", a missing GPU would go unnoticed.
    "engine":            "builtin",  # ALFWorld's official engine needs a compiler to install.
}

# --preset laptop trains a tiny model on generated tasks. We chose these values on validation tasks.
LAPTOP: Table = {
    "model":             "tiny",
    "data":              "generated",
    "learning_rate":     (2e-4,         1e-4,       1e-4,       2e-4,       1e-3,        1e-4),
    "updates":           (36,           20,         60,         50,         40,          15),
    # Where most groups tie, more tasks teach more than more attempts at each task do.
    "tasks_per_update":  (32,           12,         16,         32,         32,          8),
    "group_size":        (4,            ...,        ...,        4,          4,           ...),
    "minibatch_turns":   (256,          128,        128,        256,        256,         64),
    "micro_batch":       (32,           32,         32,         32,         256,         32),
    "max_new_tokens":    (16,           16,         16,         16,         2,           16),
    # Three of the tiny models are unsure of every token, and would never win at temperature 1.
    "temperature":       (...,          0.4,        0.4,        0.4,        ...,         ...),
    # In a group that loses every episode, any penalty is scaled up until it drowns the wins.
    "invalid_penalty":   (...,          0.0,        0.0,        0.0,        0.0,         ...),
    # Without these two terms, a group whose rewards tie needs no forward pass.
    "kl_coef":           (0.0,          0.0,        0.0,        0.0,        0.0,         0.01),
    "entropy_coef":      (0.0,          0.0,        0.0,        0.0,        0.0,         ...),
    "eval_every":        (12,           10,         20,         25,         10,          ...),
    "save_every":        (6,            ...,        ...,        ...,        20,          ...),
    "warmup_updates":    0,
    "engine":            "builtin",
    "gradient_checkpointing": False,
}

# --preset laptop with any other --data. These values are not tuned.
LAPTOP_REAL_DATA: Table = {
    "model":             "tiny",
    "learning_rate":     1e-4,
    "updates":           (15,           10,         10,         10,         15,          15),
    "tasks_per_update":  (8,            12,         16,         16,         8,           8),
    "max_turns":         (25,           ...,        ...,        ...,        ...,         ...),
    "minibatch_turns":   64,
    # Real pages, passages and tool output make long prompts. Attention's memory grows with the
    # square of a prompt's length, so these environments read fewer prompts at a time.
    "rollout_batch":     (...,          16,         16,         16,         ...,         ...),
    "micro_batch":       (32,           8,          8,          8,          32,          32),
    "max_new_tokens":    16,
    "kl_coef":           0.01,
    "warmup_updates":    0,
    "engine":            "builtin",
    "gradient_checkpointing": False,
}

# --preset laptop with a pretrained --model, such as SmolLM2-135M.
LAPTOP_PRETRAINED: Table = {
    "data":              "generated",
    "learning_rate":     3e-5,
    "updates":           8,
    "tasks_per_update":  4,
    "minibatch_turns":   48,
    "micro_batch":       (8,            8,          12,         8,          8,           8),
    "rollout_batch":     16,
    "max_new_tokens":    32,
    "kl_coef":           0.0,
    "entropy_coef":      0.0,
    "eval_tasks":        96,
    "eval_every":        0,
    "save_every":        4,
    "warmup_updates":    0,
    "engine":            "builtin",
    "gradient_checkpointing": psutil.virtual_memory().total < 12 * 2**30,
}

# --data generated, under any preset. These tasks are shorter, and have splits of their own.
GENERATED_TASKS: Table = {
    "max_turns":         (15,           8,          ...,        ...,        ...,         ...),
    "split_by":          (...,          "product",  ...,        ...,        ...,         ...),
    "eval_split":        "test",
    "eval_tasks":        (256,          256,        256,        256,        0,           256),
    "eval_temperature":  (0.4,          0.4,        0.4,        0.4,        1.0,         0.4),
}
# fmt: on

# The small tables below adjust a preset to another --data, --model, --lora-rank or --device.

PRETRAINED_REAL_DATA: Table = {"kl_coef": 0.01, "entropy_coef": 0.001, "micro_batch": 8}

TINY_OUTSIDE_LAPTOP: Table = {
    "learning_rate": 1e-4,
    "max_new_tokens": 16,
    "micro_batch": 32,
    "gradient_checkpointing": False,
}

# LoRA adapters need larger steps than a model's own weights do.
PAPER_WITH_LORA: Table = {"learning_rate": 1e-5}
GPU_WITHOUT_LORA: Table = {"learning_rate": 1e-6}
PRETRAINED_WITH_LORA: Table = {"learning_rate": 3e-4}

# A GPU that runs out of memory halves its rollout batch, but a process on a CPU is simply killed.
LARGE_MODEL_ON_CPU: Table = {"rollout_batch": 16}


@dataclass
class Situation:
    """The facts about a run that choose among the tables."""

    tiny: bool  # --model is a tiny model
    generated: bool  # --data is "generated"
    lora: bool  # --lora-rank or --adapter is set
    cpu: bool  # --device is "cpu"


def tables_for(preset: str, run: Situation) -> dict[str, Table]:
    """Return the tables that a run puts on top of PAPER, by name. A later one wins."""
    if preset == "laptop":
        return _laptop_tables(run)
    return _gpu_or_paper_tables(preset, run)


def _laptop_tables(run: Situation) -> dict[str, Table]:
    if run.tiny and run.generated:
        return {"LAPTOP": LAPTOP, "GENERATED_TASKS": GENERATED_TASKS}
    if run.tiny:
        return {"LAPTOP_REAL_DATA": LAPTOP_REAL_DATA}

    if run.generated:  # LAPTOP_PRETRAINED comes last, so that its smaller eval_tasks wins.
        tables = {"GENERATED_TASKS": GENERATED_TASKS, "LAPTOP_PRETRAINED": LAPTOP_PRETRAINED}
    else:
        tables = {
            "LAPTOP_PRETRAINED": LAPTOP_PRETRAINED,
            "PRETRAINED_REAL_DATA": PRETRAINED_REAL_DATA,
        }
    if run.lora:
        tables["PRETRAINED_WITH_LORA"] = PRETRAINED_WITH_LORA
    return tables


def _gpu_or_paper_tables(preset: str, run: Situation) -> dict[str, Table]:
    tables = {}
    if preset == "gpu":
        tables["GPU"] = GPU
    if run.generated:
        tables["GENERATED_TASKS"] = GENERATED_TASKS
    if run.tiny:
        tables["TINY_OUTSIDE_LAPTOP"] = TINY_OUTSIDE_LAPTOP
        return tables

    if preset == "gpu" and not run.lora:
        tables["GPU_WITHOUT_LORA"] = GPU_WITHOUT_LORA
    if preset == "paper" and run.lora:
        tables["PAPER_WITH_LORA"] = PAPER_WITH_LORA
    if run.cpu:
        tables["LARGE_MODEL_ON_CPU"] = LARGE_MODEL_ON_CPU
    return tables


def column(table: Table, env: str) -> dict[str, Any]:
    """Return a table's values for one environment."""
    if env not in COLUMNS:
        env = "other"
    index = COLUMNS.index(env)
    values = {}
    for name, row in table.items():
        value = row[index] if isinstance(row, tuple) else row
        if value is not ...:
            values[name] = value
    return values
