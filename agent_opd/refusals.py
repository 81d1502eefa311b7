"""The models that are refused before their weights load. docs/models.md lists the causes."""

import re
from typing import Any

import transformers

from agent_opd import chat, passes
from agent_opd.settings import Settings
from agent_opd.worlds import InputError

# Such as [THINK], <seed:think>, <|begin_of_thought|> and <|channel|>.
_THOUGHT_MARK = re.compile(r"[<\[◁][\w|:/]*(?:think|thought|channel)[\w|:/]*[>\]▷]", re.IGNORECASE)


def check_architecture(name: str, config: Any) -> None:
    kind = config.model_type
    if kind == "rwkv":
        raise InputError(
            f"the model {name} is an RWKV, whose layers read padding as text and, on a GPU, run "
            "code from the hub. Use another family."
        )
    if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return
    if type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        raise InputError(
            f"the model {name} is a {kind}, which transformers loads only as a vision-language "
            "model. We train text models, so give --model a text-only version."
        )
    raise InputError(
        f"the model {name} is a {kind}, which transformers cannot load as a causal language model. "
        "Give --model a decoder-only text model."
    )


def check_length(name: str, config: Any, settings: Settings) -> None:
    needed = settings.max_prompt_tokens + settings.max_new_tokens
    fault = passes.length_fault(config, needed, settings.strict_model)
    if fault:
        raise InputError(
            f"the model {name} {fault}, but --max-prompt-tokens and --max-new-tokens add up to "
            f"{needed}. Lower one of them."
        )


def check_template(name: str, tokenizer: Any) -> None:
    """Every prompt is one user message, which the template must write out as it is."""
    if not tokenizer.chat_template:
        raise InputError(f"the model {name} has no chat template. Use an instruction-tuned one.")
    try:
        frame = chat.render(tokenizer, [{"role": "user", "content": "\0"}])
    except Exception as error:  # a template is a program, and can raise anything
        raise InputError(
            f"the chat template of {name} fails on a single user message: {error}. Edit the "
            "template, or use another model."
        ) from error
    if "\0" not in frame:
        raise InputError(
            f"the chat template of {name} drops or escapes a user's message that is plain text. "
            "Edit the template, or use another model."
        )


def check_thoughts(name: str, tokenizer: Any) -> None:
    """A draft must not be played, and we can only tell one that stands between think tags."""
    template = tokenizer.get_chat_template()
    if "</think>" in template:
        return
    question = {"role": "user", "content": "\0"}
    thinking_on = chat.render(tokenizer, [question], enable_thinking=True)
    if thinking_on != chat.render(tokenizer, [question]):
        return  # the template has a switch, and we turn thinking off

    thought = "\1"
    reply = {"role": "assistant", "content": "\2"}
    for field in ("thinking", "reasoning", "reasoning_content"):  # as templates call it
        reply[field] = thought
    writes_thoughts = thought in chat.render_history(tokenizer, [question, reply])
    marks = set(_THOUGHT_MARK.findall(template)) - {"<think>"}
    if "tool_plan" in template:  # Cohere's marks hold the plan of a tool call, and we offer no tool
        marks = set()
    if writes_thoughts or marks:
        named = " and ".join(sorted(marks)) or "marks of its own"
        raise InputError(
            f"the model {name} sets its thoughts apart with {named}, not with think tags, so a "
            "draft in a thought would be played as its action. Use a model that does not think "
            "so or, if your environment's parse() knows these marks, add --no-strict-model."
        )
