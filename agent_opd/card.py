"""What travels with a trained model: a Hugging Face model card, and the settings that it played by.

A model plays well only after the very prompt that it was trained on, so both say what that was.
Models get shared, so neither holds a path of this machine, a retriever or a sandbox.
"""

import json
import re
import shlex
from dataclasses import fields
from pathlib import Path
from typing import Any

from agent_opd import console, presets, runconfig
from agent_opd.console import Record
from agent_opd.own_files import shipped_or_own
from agent_opd.settings import Settings
from agent_opd.worlds import InputError
from agent_opd.worlds.searchqa.retrievers import without_secrets

TASKS = ["data", "engine", "goals", "split_by", "max_turns", "eval_split", "eval_tasks"]
TASKS += ["tool_seconds", "tool_megabytes"]
PROMPTS = ["history", "max_prompt_tokens", "max_new_tokens", "eval_temperature", "skill_prompt"]
PROMPTS += ["plain_reasoning", "stop_at_action", "exact_actions", "strict_model", "seed"]
_RECORD = "training.json"
_CARD = """---
library_name: transformers
pipeline_tag: text-generation
tags: [agent-opd, reinforcement-learning]
{base}---

# An agent trained with agent-opd

It has had {updates} updates of this command, which gives folders by their last name alone:

    {command}

After update {update} it won {score} of the evaluation's tasks, with these settings:

{settings}

## Using it

Each turn is a conversation of its own, with one user message. **The model knows only this form of
prompt**, so copy its wording exactly. This one is from training. The snippet takes the likeliest
reply, where the score was sampled at `eval_temperature`.

```python
from transformers import AutoModelForCausalLM, AutoTokenizer

folder = "model"  # the one that holds this file
prompt = (
{prompt}
)
tokenizer = AutoTokenizer.from_pretrained(folder)
model = AutoModelForCausalLM.from_pretrained(folder)
inputs = tokenizer.apply_chat_template(
    [{{"role": "user", "content": prompt}}],
    add_generation_prompt=True,
    enable_thinking=False,
    return_tensors="pt",
)
output = model.generate(**inputs, max_new_tokens={tokens}, do_sample=False, repetition_penalty=1.0)
print(tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))
```

`python -m lab evaluate --model FOLDER --out RESULTS` plays it with the settings above, and
`python -m lab play --model FOLDER --prompts` shows every prompt of an episode. Both need agent-opd.
"""


def texts(
    settings: Settings, method: str, updates: int, evaluation: Record, episode: Record
) -> dict[str, str]:
    """By file name. `episode` is one of the run's log."""
    values = _shareable(runconfig.recorded(settings))
    played = {name: values[name] for name in ("env", *TASKS, *PROMPTS, "had_retriever")}
    turns = episode["turns"]
    prompt = turns[min(settings.history, len(turns) - 1)]["prompt"]  # one that shows a history
    lines = f"{prompt['situation']}\n{prompt['instruction']}".splitlines(keepends=True)
    shown = {name: played[name] for name in ("env", "data", "eval_split", "max_turns", *PROMPTS)}
    on_hub = re.fullmatch(r"[\w.-]+/[\w.-]+", values["model"])
    card = _CARD.format(
        base=f"base_model: {values['model']}\n" if on_hub else "",
        updates=updates,
        command=_command(settings, method, values),
        update=evaluation["update"],
        score=console.success_line(evaluation),
        settings="\n".join(f"    {name} = {value!r}" for name, value in shown.items()),
        prompt="\n".join(f"    {line!r}" for line in lines),
        tokens=settings.max_new_tokens,
    )
    record = json.dumps({"updates": updates, "settings": played}, indent=2)
    return {"README.md": card, _RECORD: f"{record}\n"}


def _shareable(stored: dict[str, Any]) -> dict[str, Any]:
    """A user's own setting, or their environment's --data, may be a path or a URL too."""
    values = runconfig.portable(stored) | {"had_retriever": bool(stored["retriever"])}
    for name, text in ((name, x) for name, x in values.items() if isinstance(x, str)):
        if "://" in text:
            values[name] = without_secrets(text)
        elif text.startswith("~") or Path(text).is_absolute():
            values[name] = Path(text).name
    return values


def _command(settings: Settings, method: str, values: dict[str, Any]) -> str:
    layers = presets.layers(cls := type(settings), Settings, settings.preset, vars(settings))
    usual = presets.merged([{field.name: field.default for field in fields(cls)}, *layers])
    named = ("preset", "env", "model")  # even as defaults, since they choose the others
    flags = (console.option(k, x) for k, x in values.items() if k in named or x != usual.get(k, x))
    is_recipe = shipped_or_own(f"recipes/{method}.py").is_file()
    script = ["-m", f"recipes.{method}"] if is_recipe else [f"{method}.py"]
    return shlex.join(["python", *script, *flags])


def record_of(model: Path) -> dict[str, Any]:
    """Its `updates` and `settings`. An earlier release's model has only its run's settings."""
    if (file := model / _RECORD).is_file():
        try:
            record = json.loads(file.read_bytes())
            return {"updates": record["updates"], "settings": dict(record["settings"])}
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise InputError(f"{file} is damaged ({error!r}). Restore it.") from error
    run = model.absolute().parent
    if model.name == "model" and all((run / x).is_file() for x in ("script.py", "config.json")):
        stored = runconfig.stored_settings(Settings, runconfig.read_config(run)["settings"])
        return {"settings": _shareable(stored)}
    return {}
