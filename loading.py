"""Find and load a chat model, or say in one message why it cannot be used."""

from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import AutoModelForCausalLM, AutoTokenizer

from settings import ENVS, Settings
from worlds import InputError, user_path

TINY_MODELS = Path(__file__).parent / "models"


def load_model(settings: Settings, device: torch.device) -> tuple[Any, Any]:
    """The model, in float32 on its device, and its tokenizer. Safetensors only, no remote code."""
    name = settings.model
    if name == "tiny" and settings.env not in ENVS:
        raise InputError(
            f"no tiny model knows {settings.env}. Give --model a chat model, or the folder made by "
            f"`python -m lab warmstart --env {settings.env}`."
        )
    folder = TINY_MODELS / settings.env if name == "tiny" else user_path(name)
    if (folder / "script.py").is_file() and (folder / "metrics.jsonl").is_file():
        raise InputError(f"--model: {folder} is a run. Its model is {folder / 'model'}.")
    if (folder / "config.json").is_file():
        name = str(folder)
    elif name == "tiny" or name.startswith((".", "~")) or folder.is_absolute() or folder.exists():
        raise InputError(
            f"--model: there is no {folder / 'config.json'}. Name a model's folder, such as a "
            "run's model/, or a model on the Hugging Face hub."
        )

    transformers.logging.disable_progress_bar()
    tokenizer = _load(AutoTokenizer, name)
    if not tokenizer.chat_template:
        raise InputError(f"the model {name} has no chat template. Use an instruction-tuned one.")
    # float32 whatever the file holds: in bfloat16, steps of 1e-6 would be rounded away.
    options = {"dtype": torch.float32, "use_safetensors": True, "output_loading_info": True}
    model, report = _load(AutoModelForCausalLM, name, **options)
    if missing := sorted(report["missing_keys"]):
        raise InputError(f"the model {name} lacks weights, such as {missing[0]}. Fetch it again.")
    needed = settings.max_prompt_tokens + settings.max_new_tokens
    if needed > (positions := getattr(model.config, "max_position_embeddings", needed)):
        raise InputError(
            f"the model {name} reads at most {positions} tokens, but --max-prompt-tokens and "
            f"--max-new-tokens add up to {needed}. Lower one of them."
        )
    return model.to(device), tokenizer


def _load(loader: Any, name: str, **options: Any) -> Any:
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()  # its reports would bury our one message
    try:
        return loader.from_pretrained(name, trust_remote_code=False, **options)
    except Exception as error:  # the hub, JSON and safetensors each raise their own kinds
        reason = (str(error).strip().splitlines() or [repr(error)])[0]
        raise InputError(
            f"cannot load the model {name}: {reason} Check the name and your connection, or give "
            "--model a folder with a tokenizer and safetensors weights."
        ) from error
    finally:
        transformers.logging.set_verbosity(verbosity)


def choose_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    available = ["cpu", *(["cuda", *gpus] if gpus else [])]
    if name not in available:
        raise InputError(f"--device: this machine offers {', '.join(available)}, not {name}.")
    return torch.device(name)
