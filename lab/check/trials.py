"""What lab check tries. Each trial returns what it found, or raises."""

import contextlib
import io
import math
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

import grpo
from agent_opd import passes
from agent_opd.runfolder import RunFolder, weights_fingerprint
from agent_opd.settings import make_settings
from common import Policy, Turn

# The mean gap in log-probability, and the relative gap in the gradient, that rounding explains.
_TOLERANCE = {"float32": (1e-3, 1e-2), "bfloat16": (0.1, 0.25)}
# Kernels work in tiles of 64 or 128 positions, and have failed just on and beside their edges.
_LENGTHS = (31, 63, 64, 65, 127, 128, 129, 192, 256, 320)
_SMALL: dict[str, Any] = {"tasks_per_update": 1, "group_size": 2, "max_turns": 2}
_SMALL |= {"minibatch_turns": 2, "max_new_tokens": 16, "eval_tasks": 1, "warmup_updates": 0}


def require(holds: bool, finding: str) -> str:
    if not holds:
        raise AssertionError(finding)
    return finding


def sampling_agrees(policy: Policy, turns: list[Turn]) -> str:
    replies = [turn.reply_ids for turn in turns]
    sampled = [reply.logprobs for reply in replies if isinstance(reply, passes._Sampled)]
    return _agree(policy, sampled, policy.score(turns))


def padding_changes_nothing(policy: Policy, turns: list[Turn]) -> str:
    with torch.no_grad():
        alone = [policy.forward([turn]).logprobs for turn in turns]
        return _agree(policy, alone, [policy.forward(turns).logprobs])


def _agree(policy: Policy, these: list[Tensor], those: list[Tensor]) -> str:
    gap = (torch.cat(these) - torch.cat(those)).abs().mean().item()
    limit, _ = _TOLERANCE[policy.settings.dtype]
    return require(gap < limit, f"a mean gap of {gap:.1e} in log-probability (limit {limit})")


def micro_batches_change_nothing(policy: Policy, turns: list[Turn]) -> str:
    def gradient(parts: list[list[Turn]]) -> Tensor:
        policy.optimizer.zero_grad()
        for part in parts:
            policy.forward(part).logprobs.sum().backward()
        gradients = [weight.grad.flatten() for weight in policy.weights if weight.grad is not None]
        return torch.cat([x[:: 1 + len(x) // 10_000] for x in gradients])  # all may not fit twice

    whole, split = gradient([turns]), gradient([[turn] for turn in turns])
    gap = ((whole - split).norm() / whole.norm()).item()
    _, limit = _TOLERANCE[policy.settings.dtype]
    return require(gap < limit, f"the gradients differ by {gap:.1e} of their size (limit {limit})")


def gradients_are_finite(policy: Policy, turns: list[Turn]) -> str:
    text = [token for turn in turns for token in turn.prompt.ids]
    limit, on_gpu = policy.settings.max_prompt_tokens, policy.model.device.type == "cuda"
    lengths = sorted({min(n, limit) for n in (*_LENGTHS, *(448, 704, limit) * on_gpu)})
    for length in lengths:
        prompt = replace(turns[0].prompt, ids=(text * length)[:length])
        policy.optimizer.zero_grad()
        policy.forward([replace(turns[0], prompt=prompt, reply_ids=text[:1])]).logprobs.backward()
        gradients = [weight.grad for weight in policy.weights if weight.grad is not None]
        norm = torch.nn.utils.get_total_norm(gradients).item()
        require(math.isfinite(norm), f"the gradient's norm is {norm} at {length} tokens")
    return f"at {len(lengths)} lengths, from {lengths[0]} to {lengths[-1]} tokens"


def script_trains(script: ModuleType, chosen: dict[str, Any], scratch: Path) -> str:
    with _short_run(scratch) as out, patch.object(RunFolder, "save_checkpoint"):
        return _stepped(script, chosen | {"out": out, "updates": 1})


def resume_continues(chosen: dict[str, Any], scratch: Path) -> str:
    """A GPU's sums come in no fixed order, so two runs may differ. What is loaded may not."""
    prints = []

    def noting(method: Callable) -> Callable:
        def call(folder: RunFolder, policy: Policy, *more: Any) -> Any:
            result = method(folder, policy, *more)
            state = [x for weight in policy.weights for x in policy.optimizer.state[weight].items()]
            moments = sorted((name, x.flatten()[:100].tolist()) for name, x in state)
            prints.append((weights_fingerprint(policy), moments))
            return result

        return call

    with _short_run(scratch) as out:
        with patch.object(RunFolder, "save_checkpoint", noting(RunFolder.save_checkpoint)):
            _stepped(grpo, chosen | {"out": out, "updates": 1})
        loading = noting(RunFolder.load_checkpoint)
        with patch.multiple(RunFolder, load_checkpoint=loading, save_checkpoint=lambda *_: None):
            _stepped(grpo, chosen | {"out": out, "updates": 2, "resume": True})
    require(prints[-2] == prints[-1], "the weights or AdamW's state differ from those saved")
    return "the saved weights and AdamW's state came back, and the next update ran"


@contextlib.contextmanager
def _short_run(scratch: Path) -> Iterator[str]:
    """A folder for a run that is silent, and spends no time on writing its final model."""
    with (
        tempfile.TemporaryDirectory(dir=scratch) as out,
        contextlib.redirect_stdout(io.StringIO()),
        patch.object(RunFolder, "save_model"),
    ):
        try:
            yield out
        finally:
            RunFolder(Path(out)).unlock()


def _stepped(script: ModuleType, chosen: dict[str, Any]) -> str:
    # The entropy term gives a gradient even where all rewards tie, as they do with random weights.
    script.main(make_settings(script.Settings, **_SMALL | chosen, entropy_coef=0.001))
    last = RunFolder(Path(chosen["out"])).read("metrics.jsonl")[-1]
    norm, skipped = last["train/grad_norm"], last["train/skipped_share"]
    finding = f"update {last['update']}: gradient norm {norm:.2g}, {skipped:.0%} of steps skipped"
    return require(last["update"] == chosen["updates"] and norm > 0 and not skipped, finding)
