"""The memory estimate: checked against measured peaks, then applied to the Qwen models with a
rollout batch of 8.

python -m benchmarks.memory

Each check takes random weights through two updates' passes, with every prompt and reply at its
limit, in a new process. On a CPU the peak is that of the process, as Linux counts it.
"""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from typing import Any

import tyro
from lab.check.speed import bytes_in_use
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig, Qwen3Config

import common
import graphopd
from agent_opd import loading
from agent_opd.chat import Prompt
from agent_opd.estimate import GIB, needs
from agent_opd.settings import ENVS, Settings, make_settings
from envs import Observation
from lab.check.stand_in import SHAPES, shape

QWEN = {name.removeprefix("Qwen/").removesuffix("-Instruct"): x for name, x in SHAPES.items()}
SMALL = {
    "Qwen3, 48M": shape(Qwen3Config, 256, 768, 12, 4, 2, head_dim=64),
    "SmolLM2-135M": shape(LlamaConfig, 576, 1536, 30, 9, 3, vocab_size=49_152),
}
_SIZES = {"max_prompt_tokens": 512, "max_new_tokens": 64, "rollout_batch": 8, "micro_batch": 2}
_SHORT = {"max_prompt_tokens": 96, "max_new_tokens": 8, "micro_batch": 1}  # CPUs emulate bfloat16
_CHECKS: list[tuple[str, dict[str, Any]]] = [
    ("Qwen3, 48M", {"micro_batch": 8}),
    ("Qwen3, 48M", {"micro_batch": 8, "gradient_checkpointing": False}),
    ("Qwen3, 48M", {"micro_batch": 1, "rollout_batch": 48, "lora_rank": 16}),
    ("Qwen3, 48M", {"dtype": "bfloat16"} | _SHORT),
    ("SmolLM2-135M", {"micro_batch": 1, "rollout_batch": 4}),
    ("SmolLM2-135M", {"micro_batch": 1, "rollout_batch": 8, "lora_rank": 16}),
]


def measure(config: Any, settings: Settings) -> int:
    import peft  # noqa: F401  (its code is not the model's memory)

    device = loading.choose_device(settings.device)
    tokenizer = AutoTokenizer.from_pretrained(loading.TINY_MODELS / "alfworld")
    before = bytes_in_use(device, peak=False)
    with device:
        model = loading.prepare(AutoModelForCausalLM.from_config(config), settings)
    policy = common.Policy(model, tokenizer, settings)
    lengths = [settings.max_prompt_tokens - (row % 2) for row in range(settings.rollout_batch)]
    prompts, seen = [Prompt("", "", [row] * n) for row, n in enumerate(lengths)], Observation("")
    for update in range(2):  # the second has AdamW's moments
        if update:
            policy.sample(prompts, 1.0)
        reply = [5] * settings.max_new_tokens
        turns = [common.Turn(seen, p, reply, "", "", True, seen) for p in prompts]
        for _ in range(1 + update):  # the second micro-batch has the first's gradients
            scores = policy.forward(turns[: settings.micro_batch])
            (scores.logprobs + scores.entropy).mean().backward()
        policy.step()
    return bytes_in_use(device, peak=True) - before


def main(check: bool = True) -> None:
    """Args:
    check: measure the small models first.
    """
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "65536"  # so that freed tensors leave the process
    with ProcessPoolExecutor(
        1, multiprocessing.get_context("spawn"), max_tasks_per_child=1
    ) as pool:
        for name, chosen in _CHECKS if check else ():
            settings = make_settings(Settings, "paper", **{"dtype": "float32"} | _SIZES | chosen)
            expected = needs(
                SMALL[name], settings, settings.dtype == "bfloat16", settings.lora_rank
            )
            measured = pool.submit(measure, SMALL[name], settings).result()
            print(
                f"{name} {chosen}: measured {measured / GIB:.2f} GiB, "
                f"{measured / expected.peak:.2f} of the estimate",
                flush=True,
            )
    for name, config in QWEN.items():
        for preset, rank, bfloat16 in (
            ("gpu", 16, False),
            ("gpu", 16, True),
            ("paper", 16, True),
            ("paper", 0, True),
        ):
            every = (
                replace(make_settings(graphopd.Settings, preset, env=env), lora_rank=rank)
                for env in ENVS
            )
            least = (replace(settings, rollout_batch=8) for settings in every)
            found = [needs(config, settings, bfloat16, rank) for settings in least]
            print(
                f"{name} {preset}, rank {rank}, bfloat16 {bfloat16}: "
                f"{found[0].peak / GIB:.1f} GiB on ALFWorld, at most "
                f"{max(x.peak for x in found) / GIB:.1f}; disk {found[0].disk / GIB:.0f}"
            )


if __name__ == "__main__":
    tyro.cli(main)
