"""A preset's model without the network: its architecture at full size, with random weights."""

from pathlib import Path
from typing import Any

import torch
from tokenizers import ByteLevelBPETokenizer
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast, Qwen2Config, Qwen3Config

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
