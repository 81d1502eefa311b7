"""A preset's model without the network: its architecture at full size, with random weights."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import try_to_load_from_cache
from tokenizers import ByteLevelBPETokenizer
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast, Qwen2Config, Qwen3Config

from agent_opd.own_files import shipped_or_own
from agent_opd.worlds import InputError
from envs import Env
from lab.privileged import replay
from lab.warmstart.tokenizer import CHAT_TEMPLATE, SPECIAL


def shape(kind: Any, width: int, feed: int, layers: int, heads: int, keys: int, **more: Any) -> Any:
    sizes = {"hidden_size": width, "intermediate_size": feed, "num_hidden_layers": layers}
    sizes |= {"num_attention_heads": heads, "num_key_value_heads": keys}
    return kind(**{"vocab_size": 151_936, "tie_word_embeddings": True} | sizes | more)


SHAPES = {
    "Qwen/Qwen3-1.7B": shape(Qwen3Config, 2048, 6144, 28, 16, 8, head_dim=128),
    "Qwen/Qwen2.5-3B-Instruct": shape(Qwen2Config, 2048, 11008, 36, 16, 2),
    "Qwen/Qwen2.5-7B-Instruct": shape(
        Qwen2Config, 3584, 18944, 28, 28, 4, vocab_size=152_064, tie_word_embeddings=False
    ),
}


def on_this_machine(model: str) -> str | None:
    """What --model must be to load without the network. None if only a stand-in can be had."""
    if model == "tiny" or shipped_or_own(model).exists():
        return model
    for weights in ("model.safetensors", "model.safetensors.index.json"):  # whole, or in shards
        with suppress(ValueError):  # no name that the hub allows
            if isinstance(cached := try_to_load_from_cache(model, weights), str):
                return str(Path(cached).parent)
    if model not in SHAPES:
        raise InputError(
            f"the model {model} is not on this machine, and the check downloads nothing. Give "
            f"--model a folder, or fetch it first: hf download {model}"
        )
    return None


def build(model: str, env: Env, folder: Path) -> str:
    """The tokenizer is made from the tasks' text, so that prompts have about their real length."""
    texts = [env.describe(x, [], replay(env, x, [])[0]) for x in env.tasks("train")[:50]]
    texts.append(env.instruction)
    pieces = ByteLevelBPETokenizer()
    pieces.train_from_iterator(texts, 2000, 1, show_progress=False, special_tokens=[*SPECIAL])
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=pieces._tokenizer, eos_token=SPECIAL[1], chat_template=CHAT_TEMPLATE
    )
    tokenizer.save_pretrained(folder)
    torch.manual_seed(0)
    weights = AutoModelForCausalLM.from_config(SHAPES[model], dtype=torch.bfloat16)
    weights.save_pretrained(folder)
    return str(folder)
