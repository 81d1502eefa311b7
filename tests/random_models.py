"""Small random models of any family, with a tokenizer of one token per byte."""

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tests.helpers import TEMPLATES

MARKS = ("<|endoftext|>", "<|im_start|>", "<|im_end|>")
SIZES = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 8192,
    "initializer_range": 0.2,
    "vocab_size": 259,
    "bos_token_id": None,
    "eos_token_id": 258,
    "pad_token_id": None,
}
EXPERTS = {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
GATED_DELTA = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
}
_QWEN_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}


def new_tokenizer(special=MARKS, template=TEMPLATES["gpt2"], eos="<|im_end|>"):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({letter: i for i, letter in enumerate(alphabet)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(list(special))
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token=eos, chat_template=template
    )


def new_config(family="qwen3", **options):
    """Qwen3.5 comes in the vision wrapper that it is published in."""
    if family.startswith("qwen3_5"):
        text = SIZES | GATED_DELTA | options
        return transformers.AutoConfig.for_model(
            family, text_config=text, vision_config=_QWEN_VISION
        )
    return transformers.AutoConfig.for_model(family, **SIZES | options)


def new_model(family="qwen3", **options):
    torch.manual_seed(0)
    config = new_config(family, **options)
    if family.startswith("qwen3_5"):
        return transformers.AutoModelForImageTextToText.from_config(config).eval()
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def save(folder, model_or_config, tokenizer=None):
    """With only a config there are no weights, so a refusal must come before they load."""
    model_or_config.save_pretrained(folder)
    (tokenizer or new_tokenizer()).save_pretrained(folder)
    return str(folder)


def long_rope(switch):
    """RoPE parameters that change their frequencies past `switch` tokens."""
    return {
        "rope_type": "longrope",
        "original_max_position_embeddings": switch,
        "short_factor": [1.0] * 8,
        "long_factor": [8.0] * 8,
    }
