"""LoRA adapters: load a user's, save a run's, and merge one into its base."""

import json
import re
import warnings
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open

from agent_opd.loading import first_line
from agent_opd.settings import Settings
from agent_opd.worlds import InputError, user_path


def lora_rank(settings: Settings) -> int:
    """That of --adapter, if there is one. 0 means that all weights are trained."""
    if not settings.adapter:
        return settings.lora_rank
    folder = user_path(settings.adapter)
    try:
        config = json.loads((folder / "adapter_config.json").read_bytes())
        if config["peft_type"] == "LORA" and (folder / "adapter_model.safetensors").is_file():
            return int(config["r"])
    except (OSError, ValueError, KeyError, TypeError):
        pass
    raise InputError(
        f"--adapter: {folder} must hold a LoRA adapter's adapter_config.json and "
        "adapter_model.safetensors, as peft saves them."
    )


def with_adapter(model: Any, settings: Settings) -> Any:
    """The user's own, from --adapter, to go on training."""
    from peft import PeftModel

    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("error", ".*missing adapter keys")  # peft would go on
            folder = user_path(settings.adapter)
            options = _adapter_options(folder, model)
            return PeftModel.from_pretrained(model, folder, is_trainable=True, **options)
    except Exception as error:
        raise InputError(
            f"--adapter {settings.adapter} does not fit --model {settings.model}: "
            f"{first_line(error)[:200]} Name the model that it was trained on."
        ) from error


def _adapter_options(folder: Path, model: Any) -> dict[str, Any]:
    """What peft needs to be told of two kinds of adapter. One that was made on a vision model has
    other names for the layers of its text part, which is all that we load. One that is shared by a
    tied embedding and head can be neither copied nor saved, so it goes on as two."""
    from peft import LoraConfig

    config = LoraConfig.from_pretrained(str(folder))
    config.megatron_config = None  # with it, peft would import a module that the file names
    with safe_open(folder / "adapter_model.safetensors", "pt") as file:
        names = " ".join(file.keys())
    inner, options = "language_model.", dict[str, Any]()
    if inner in names and not any(inner in name for name, _ in model.named_modules()):
        names, options["key_mapping"] = names.replace(inner, ""), {re.escape(inner): ""}
        config.rank_pattern, config.alpha_pattern = (
            {name.replace(inner, ""): value for name, value in (pattern or {}).items()}
            for pattern in (config.rank_pattern, config.alpha_pattern)
        )
    if config.ensure_weight_tying and ".lora_embedding_" in names:
        config.ensure_weight_tying = False
    elif not options:
        return {"config": config}
    config.target_modules = re.findall(r"base_model\.model\.(\S+)\.lora_", names)
    return options | {"config": config}


def with_adapters_merged(model: Any) -> Any:
    """The base with its adapters added in, in float32: in bfloat16, small changes would vanish.
    It goes to the CPU first, since it may not fit the card so."""
    model = model.cpu().float()
    ends = model.get_input_embeddings(), model.get_output_embeddings()
    embedding, head = (getattr(layer, "base_layer", layer) for layer in ends)
    if (embedding, head) != ends and head.weight is embedding.weight:
        # Tied, each would also get the other's adapter.
        head.weight = torch.nn.Parameter(head.weight.clone(), requires_grad=False)
        model.config.tie_word_embeddings = False
        model.config.get_text_config().tie_word_embeddings = False
    return model.merge_and_unload()
