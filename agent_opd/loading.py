"""Find and load a chat model, or say in one message why it cannot be used."""

import json
import os
import re
import shutil
import subprocess
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import safe_open
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from agent_opd import console, env_loading, memory
from agent_opd.chat import Chat
from agent_opd.settings import AnySettings, Settings, model_folder
from agent_opd.worlds import InputError, user_path

TINY_MODELS = Path(__file__).parent.parent / "models"
_WIDE = 512  # the hidden size from which bfloat16 is faster on a CPU
_OTHER_TORCH = (
    "Install a build for your card and driver from pytorch.org (CUDA 13 needs driver 580, and a "
    "V100 or P100 needs CUDA 12.6), or give --device cpu."
)


def load_config(settings: Settings) -> Any:
    """Without the weights, so that what cannot work is refused before they are fetched."""
    name = locate(settings)
    config = _load(AutoConfig, name)
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise InputError(f"the model {name} is a {config.model_type}. Give --model a chat model.")
    needed = settings.max_prompt_tokens + settings.max_new_tokens
    if needed > (positions := getattr(config, "max_position_embeddings", needed)):
        raise InputError(
            f"the model {name} reads at most {positions} tokens, but --max-prompt-tokens and "
            f"--max-new-tokens add up to {needed}. Lower one of them."
        )
    return config


def load_model(settings: Settings, device: torch.device) -> tuple[Any, Any]:
    """The model on its device, and its tokenizer. Safetensors only, and no remote code."""
    name = locate(settings)
    transformers.logging.disable_progress_bar()
    tokenizer = open_chat(settings).tokenizer
    # float32 whatever the file holds: in bfloat16, steps of 1e-6 would be rounded away.
    options = {"dtype": torch.float32, "use_safetensors": True, "output_loading_info": True}
    narrowed = lora_rank(settings) and uses_bfloat16(settings, device)
    settings = replace(settings, dtype="bfloat16") if narrowed else settings
    first = torch.device("cpu") if narrowed else device  # it may fit the card only once narrowed
    model, report = _load(AutoModelForCausalLM, name, device_map={"": first}, **options)
    if missing := sorted(report["missing_keys"]):
        raise InputError(f"the model {name} lacks weights, such as {missing[0]}. Fetch it again.")
    _check_logits(model.eval(), name)
    # An H100 would choose cuDNN's attention: it plans anew for each shape, and can give NaN.
    torch.backends.cuda.enable_cudnn_sdp(False)
    return prepare(model, settings).to(device), tokenizer


def prepare(model: Any, settings: Settings) -> Any:
    if settings.gradient_checkpointing:
        memory.checkpoint_layers(model)
    if not lora_rank(settings):
        return model
    model = _with_adapter(model, settings)
    return memory.narrow(model) if uses_bfloat16(settings, model.device) else model


def logits_of(model: Any, hidden: Tensor) -> Tensor:
    """The model's last step, on its own, so that it can be taken for a few positions at a time."""
    logits, config = model.get_output_embeddings()(hidden), model.config.get_text_config()
    scale = (getattr(config, "logit_scale", None) or 1) / getattr(config, "logits_scaling", 1)
    logits = logits if scale == 1 else logits * scale  # Cohere, Granite
    cap = getattr(config, "final_logit_softcapping", None)  # Gemma
    return cap * (logits / cap).tanh() if cap else logits


@torch.no_grad()
def _check_logits(model: Any, name: str) -> None:
    ids = torch.arange(4, device=model.device)[None]
    ours = logits_of(model, model.get_decoder()(input_ids=ids).last_hidden_state)
    if not torch.allclose(ours, model(input_ids=ids).logits, atol=1e-3, rtol=1e-3):
        raise InputError(
            f"the model {name} gives logits that are not finite, or makes them in a way that "
            "logits_of() in loading.py does not know. Add it there, or use another model."
        )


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


def _with_adapter(model: Any, settings: Settings) -> Any:
    from peft import LoraConfig, PeftModel, get_peft_model

    if not settings.adapter:
        rank = settings.lora_rank
        config = LoraConfig(
            task_type="CAUSAL_LM", r=rank, lora_alpha=2 * rank, target_modules="all-linear"
        )
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(settings.seed)  # the same start in every process, and on a resume
            return get_peft_model(model, config)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("error", ".*missing adapter keys")  # peft would go on
            folder = user_path(settings.adapter)
            options = _adapter_options(folder, model)
            return PeftModel.from_pretrained(model, folder, is_trainable=True, **options)
    except Exception as error:
        raise InputError(
            f"--adapter {settings.adapter} does not fit --model {settings.model}: "
            f"{_reason(error)[:200]} Name the model that it was trained on."
        ) from error


def _adapter_options(folder: Path, model: Any) -> dict[str, Any]:
    """What peft needs to be told of two kinds of adapter. One that was made on a vision model has
    other names for the layers of its text part, which is all that we load. One that is shared by a
    tied embedding and head can be neither copied nor saved, so it goes on as two."""
    from peft import LoraConfig

    config = LoraConfig.from_pretrained(str(folder))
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
        return {}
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


def _tiny_model(settings: Settings) -> Path:
    """A subclass of a built-in environment gets its parent's."""
    return TINY_MODELS / Path(env_loading.family_of(settings.env)).name


def _local_folder(settings: Settings) -> Path:
    """Where --model would be on this machine. For a model on the hub, it does not exist."""
    return _tiny_model(settings) if settings.model == "tiny" else model_folder(settings.model)


def shipped_model(settings: Settings) -> Path | None:
    folder = _local_folder(settings)
    return folder if folder.resolve().parent == TINY_MODELS.resolve() else None


def locate(settings: Settings) -> str:
    name = settings.model
    if name == "tiny" and not _tiny_model(settings).is_dir():
        raise InputError(
            f"no tiny model knows {settings.env}. Give --model a chat model, or the folder made by "
            f"`python -m lab warmstart --env {settings.env}`."
        )
    folder = _local_folder(settings)
    if (folder / "script.py").is_file() and (folder / "metrics.jsonl").is_file():
        raise InputError(f"--model: {folder} is a run. Its model is {folder / 'model'}.")
    if (folder / "adapter_config.json").is_file():
        raise InputError(f"{folder} is an adapter. Give it to --adapter, and its base to --model.")
    if (folder / "config.json").is_file():
        return str(folder)
    if name == "tiny" or name.startswith((".", "~")) or folder.is_absolute() or folder.exists():
        raise InputError(
            f"--model: there is no {folder / 'config.json'}. Name a model's folder, such as a "
            "run's model/, or a model on the Hugging Face hub."
        )
    return name


def _load(loader: Any, name: str, **options: Any) -> Any:
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()  # its reports would bury our one message
    try:
        with _unicode_path(name) if loader is AutoTokenizer else nullcontext(name) as path:
            return loader.from_pretrained(path, trust_remote_code=False, **options)
    except Exception as error:  # the hub, JSON and safetensors each raise their own kinds
        if is_out_of_memory(error):
            raise
        raise InputError(
            f"cannot load the model {name}: {_reason(error)} Check the name and your connection, "
            "or give --model a folder with a tokenizer and safetensors weights."
        ) from error
    finally:
        transformers.logging.set_verbosity(verbosity)


@contextmanager
def _unicode_path(folder: str | Path) -> Iterator[str]:
    """Under the C locale a path with accents is not Unicode, and tokenizers takes no other. A link
    then stands in for it."""
    if not re.search("[\udc80-\udcff]", str(folder)):
        yield str(folder)
        return
    with tempfile.TemporaryDirectory() as links:
        (link := Path(links, "model")).symlink_to(Path(folder).absolute())
        yield str(link)


def _reason(error: Exception) -> str:
    return (str(error).strip().splitlines() or [repr(error)])[0]


def is_out_of_memory(error: BaseException) -> bool:
    said = ("out of memory", "can't allocate memory", "not enough memory", "ALLOC_FAILED")
    by_text = isinstance(error, RuntimeError) and any(words in str(error) for words in said)
    return by_text or isinstance(error, torch.OutOfMemoryError | MemoryError)


def uses_bfloat16(settings: Settings, device: torch.device) -> bool:
    """By default, only where the hardware has it. A T4 would emulate it slowly."""
    if settings.dtype != "auto":
        return settings.dtype == "bfloat16"
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 8


def with_dtype(settings: AnySettings, config: Any, device: torch.device) -> AnySettings:
    """With "auto" decided. On a CPU, bfloat16 pays only with its instructions and wide layers."""
    bfloat16 = uses_bfloat16(settings, device)
    if settings.dtype == "auto" and device.type == "cpu":
        bfloat16 = _has_bfloat16_instructions() and config.get_text_config().hidden_size >= _WIDE
    return replace(settings, dtype="bfloat16" if bfloat16 else "float32")


def _has_bfloat16_instructions() -> bool:
    return torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()


def open_chat(settings: Settings) -> Chat:
    """The tokenizer's side of a model, without its weights."""
    name = locate(settings)
    tokenizer = _load(AutoTokenizer, name)
    if not tokenizer.chat_template:
        raise InputError(f"the model {name} has no chat template. Use an instruction-tuned one.")
    return Chat(tokenizer, None, settings.plain_reasoning)


def choose_device(name: str) -> torch.device:
    if name != "cpu" and not torch.cuda.is_available():
        _warn_of_idle_card()
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    available = ["cpu", *(["cuda", *gpus] if gpus else [])]
    if name not in available:
        raise InputError(f"--device: this machine offers {', '.join(available)}, not {name}.")
    if name != "cpu":
        major, minor = torch.cuda.get_device_capability(name)
        built = [int(x) for x in re.findall(r"sm_(\d+)", " ".join(torch.cuda.get_arch_list()))]
        if 10 * major + minor < min(built, default=0):
            card = torch.cuda.get_device_name(name)
            raise InputError(f"this torch has no code for the {card}. {_OTHER_TORCH}")
    return torch.device(name)


@cache  # once is enough
def _warn_of_idle_card() -> None:
    if not shutil.which("nvidia-smi") or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return
    query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    found = subprocess.run(query, capture_output=True, text=True)
    if not found.returncode and (card := found.stdout.partition("\n")[0]):
        console.say(
            f"Warning: torch {torch.__version__} cannot use this machine's GPU (name and driver: "
            f"{card}). {_OTHER_TORCH}"
        )
