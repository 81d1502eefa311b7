"""The memory and disk that a run will need at its peak, from the model's configuration."""

import shutil
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import pairwise
from os.path import commonprefix
from pathlib import Path
from typing import Any

import psutil
import torch
from transformers import AutoModelForCausalLM

from agent_opd import loading, memory
from agent_opd.chat import Chat
from agent_opd.settings import Settings
from agent_opd.stepping import Worlds
from envs import Env, Task

GIB = 1 << 30
LARGE = 100_000_000  # parameters from which a run prints its estimate
LESS_MEMORY = (
    "Lower --rollout-batch (generation) or --micro-batch (training), or add "
    "--gradient-checkpointing; --resume accepts these. In a new run, you can also lower "
    "--max-prompt-tokens and --max-new-tokens, or train adapters with --lora-rank 16."
)


@dataclass(frozen=True)
class Needs:
    """In bytes, per process."""

    parameters: int
    rows: int  # the rollout batch
    resident: int  # weights, the reference and AdamW's two moments
    generation: int
    training: int
    checkpoint: int  # it passes through the main memory, whole

    @property
    def peak(self) -> int:
        return self.resident + max(self.generation, self.training)

    @property
    def disk(self) -> int:
        """The old checkpoint stays until the new one is whole; the final model is float32."""
        return 2 * self.checkpoint + 4 * self.parameters


def needs(config: Any, settings: Settings, bfloat16: bool, rank: int, unshared: int = 0) -> Needs:
    """With every reply at its limit. A pass reads `unshared` tokens of each prompt, or all."""
    with torch.device("meta"):  # shapes without storage
        model = AutoModelForCausalLM.from_config(config, trust_remote_code=False)
    total, head = model.num_parameters(), model.get_output_embeddings()
    inner = [x for x in model.modules() if isinstance(x, torch.nn.Linear) and x is not head]
    tied = head.weight is model.get_input_embeddings().weight
    linear = sum(layer.weight.numel() for layer in inner) + head.weight.numel() * (not tied)
    c = 2 if bfloat16 else 4  # bytes of a computed value
    frozen = 4 * total - (4 - c) * linear
    trained = sum(rank * (x.in_features + x.out_features) for x in inner) if rank else total
    reference = (4 * trained if rank else frozen) if settings.kl_coef else 0
    reference += 4 * trained * (settings.teacher_rate < 1)
    resident = (frozen if rank else 0) + 12 * trained + reference
    casts = (2 * (head.weight.numel() if rank else total)) * bfloat16  # autocast's copies

    text = config.get_text_config()
    width, layers = text.hidden_size, text.num_hidden_layers
    feed = max((layer.in_features for layer in inner), default=4 * width)
    heads = getattr(text, "num_attention_heads", None) or 1
    head_size = getattr(text, "head_dim", None) or width // heads
    query, key = heads * head_size, (getattr(text, "num_key_value_heads", 0) or heads) * head_size
    length = settings.max_prompt_tokens + settings.max_new_tokens
    prompt = unshared or settings.max_prompt_tokens

    # Generation: keys and values of every layer, and one layer's values while it reads the prompts.
    rows = settings.rollout_batch
    cache = rows * length * layers * 2 * key * c
    prefill = rows * prompt * (16 * width + c * feed * (4 if rank else 3) + prompt)
    generation = cache + prefill + casts + 5 * 4 * rows * text.vocab_size

    # Training: gradients, what each layer keeps for the backward pass, and a chunk of logits.
    layer = 24 * width + 4 * c * (feed + query) + 8 * (query + key) + c * length
    kept = layers * 4 * width + 2 * layer if settings.gradient_checkpointing else layers * layer
    logits = min(
        settings.micro_batch * settings.max_new_tokens * text.vocab_size, memory.CHUNK_LOGITS
    )
    head_gradient = 0 if rank else 2 * 4 * head.weight.numel()  # a chunk's, and their sum
    training = (
        4 * trained + settings.micro_batch * (prompt + settings.max_new_tokens) * kept + casts
    )
    training += 5 * 4 * logits + head_gradient

    return Needs(total, rows, resident, generation, training, checkpoint=12 * trained)


def plan(settings: Settings, device: torch.device, env: Env, tasks: list[Task]) -> Needs | None:
    """For these tasks, with the largest rollout batch that fits. None for a small model."""
    config = loading.load_config(settings)
    precision = loading.uses_bfloat16(settings, device), loading.lora_rank(settings)
    if needs(config, settings, *precision).parameters < LARGE:
        return None
    prompts = _real_prompts(settings, loading.open_chat(settings), env, tasks)
    if prompts:  # a quarter more, for other tasks and a teacher's text
        longest = min(max(map(len, prompts)) * 5 // 4, settings.max_prompt_tokens)
        settings = replace(settings, max_prompt_tokens=longest)
    own = [len(b) - len(commonprefix([a, b])) for a, b in pairwise([[], *sorted(prompts)])]
    size = settings.micro_batch
    unshared = max((sum(own[k : k + size]) for k in range(len(own))), default=0)
    unshared //= min(size, len(own) or 1)  # in the costliest micro-batch

    def with_batch(rows: int) -> Needs:
        return needs(config, replace(settings, rollout_batch=rows), *precision, unshared)

    rows = fitting_batch(with_batch, settings.rollout_batch, free_bytes(device))
    most = max(settings.tasks_per_update * settings.group_size, len(tasks))  # episodes at a time
    return replace(with_batch(min(rows, most)), rows=rows)


def _real_prompts(settings: Settings, chat: Chat, env: Env, tasks: list[Task]) -> list[list[int]]:
    """Those along a few tasks' reference paths, if they have any."""
    sample, prompts = tasks[:: len(tasks) // 8 + 1], []
    with Worlds(env, settings.env_seconds) as worlds:
        pairs = zip(sample, worlds.privileged(sample), strict=True)
        paths = {task: reference.actions for task, (reference, _) in pairs if reference}
        for task, now in zip(paths, worlds.reset({task: task for task in paths}), strict=True):
            history: list[tuple[str, str]] = []
            for action in paths[task]:
                recent = history[max(len(history) - settings.history, 0) :]
                prompts.append(chat.prompt(env, task, recent, now, settings.max_prompt_tokens).ids)
                history.append((now.text, action))
                (now,) = worlds.step([task], [action])
    return prompts


def fitting_batch(with_batch: Callable[[int], Needs], asked: int, free: float) -> int:
    """The largest rollout batch, up to the one asked for, that leaves a tenth of `free` bytes."""
    one, two = with_batch(1), with_batch(2)
    more = (0.9 * free - one.resident - one.generation) // (two.generation - one.generation)
    return min(1 + max(int(more), 0), asked)


def free_bytes(device: torch.device) -> int:
    on_gpu = device.type == "cuda"
    return torch.cuda.mem_get_info(device)[0] if on_gpu else psutil.virtual_memory().available


def report(expected: Needs, device: torch.device, folder: Path) -> str:
    lines = [
        f"Expected peak, for {expected.parameters / 1e9:.2f}B parameters: "
        f"{expected.peak / GIB:.1f} GiB of memory ({expected.resident / GIB:.1f} resident, and "
        f"{expected.generation / GIB:.1f} to generate or {expected.training / GIB:.1f} to train), "
        f"and {expected.disk / GIB:.1f} GiB of disk."
    ]
    if expected.peak > (free := free_bytes(device)):
        lines.append(f"Warning: {device} has only {free / GIB:.1f} GiB free. {LESS_MEMORY}")
    if device.type == "cuda" and expected.checkpoint > (main := psutil.virtual_memory().available):
        lines.append(
            f"Warning: saving takes {expected.checkpoint / GIB:.1f} GiB of main memory, and only "
            f"{main / GIB:.1f} are free. Train adapters with --lora-rank 16."
        )
    existing = next(path for path in (folder.resolve() / "x").parents if path.exists())
    if expected.disk > (space := shutil.disk_usage(existing).free):
        lines.append(f"Warning: {existing} has only {space / GIB:.1f} GiB free. Change --out.")
    return "\n".join(lines)
